"""The reports of `train`, `compare` and `sweep`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from ..algorithms.control.task_machine import TaskMachine
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from .embedding_plot import embedding_plot
from .heat_map import heat_map
from .machine_plot import machine_plot
from .page import render
from .training_plots import Rows, encoder_plot, return_plot


def agent_page(
    figures: Mapping[str, Any],
    encoder: Encoder,
    held_out: SimilarityBatch | None,
    encoder_rows: Rows,
    policy_rows: Rows,
    machines: Sequence[TaskMachine] = (),
) -> str:
    """`figures` are those of `result.json`. `arms` mark a comparison, and `trials` a sweep."""
    trainings: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in policy_rows:
        label = figures["arms"][row["arm"]]["label"] if "arm" in row else "DQN"
        trainings[label][row.get("seed", 0)].append(row)
    arms = {label: list(by_seed.values()) for label, by_seed in trainings.items()}
    is_sweep = "trials" in figures
    return render(
        "compare.html" if "arms" in figures else "sweep.html" if is_sweep else "train.html",
        {
            "heat_map": is_sweep and heat_map(figures),
            "run": figures,
            "snaps": any(block.snaps for block in encoder.blocks),
            "embeddings": held_out and embedding_plot(encoder, held_out),
            "encoder_curves": encoder_rows and encoder_plot(encoder_rows),
            "machines": _drawn(machines),
            "returns": arms and return_plot(arms, figures["optimum"]),
        },
    )


def export_page(figures: Mapping[str, Any], machines: Sequence[TaskMachine]) -> str:
    return render("export.html", {"run": figures, "machines": _drawn(machines)})


def _drawn(machines: Sequence[TaskMachine]) -> list[tuple[TaskMachine, Figure | None]]:
    return [(machine, machine_plot(machine)) for machine in machines]
