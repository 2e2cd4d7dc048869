"""The HTML reports of `train`, `compare`, `sweep` and `export`, and the plots in them."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from ..algorithms.batches import SimilarityBatch
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.observed_switches import ObservedSwitches, SwitchFrames
from ..core.pages import new_figure, render
from ..distributed.filming import Film
from ..storage.run import RunFolder
from .results import AgentResult, CompareResult, ExportResult, SweepResult, TrialScore

if TYPE_CHECKING:
    from .encoding import TrainedEncoder

PLOTTED_STEPS = 3_000
MAX_DRAWN_TASKS, MAX_DRAWN_LABELS = 16, 10
PREFERRED_AXES = ["learner.margin", "learner.dimension"]
"""The heat map's rows and columns, if these options were swept."""
MAX_ANNOTATED_COLUMNS = 12
FRAMES_PER_ROW = 6

MetricRows = Sequence[Mapping[str, Any]]
"""Rows of `metrics.jsonl`."""


def agent_page(
    result: AgentResult, trained: "TrainedEncoder", run: RunFolder, episode: Film = ()
) -> str:
    """Return the report of `train`, `compare` or `sweep`, by the type of the result."""
    is_comparison = isinstance(result, CompareResult)
    name = getattr(result, "policy", "").upper()
    curves: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for row in run.logged("policy"):
        label = result.arms[row["arm"]].label if isinstance(result, CompareResult) else name
        curves[label][row.get("seed", 0)].append(row)
    arms = {label: list(by_seed.values()) for label, by_seed in curves.items()}
    scores = isinstance(result, SweepResult) and heat_map(result)
    encoder, batch, encoder_rows = trained.encoder, trained.plotted_batch, run.logged("encoder")
    template = "compare.html" if is_comparison else "sweep.html" if scores else "train.html"
    contents = {
        "heat_map": scores,
        "run": result,
        "snaps": any(block.snaps for block in encoder.blocks),
        "embeddings": batch and embedding_plot(encoder, batch),
        "encoder_curves": encoder_rows and encoder_plot(encoder_rows),
        **_machine_contents(trained.machines, encoder),
        "switch_frames": trained.switch_frames and switch_plot(trained.switch_frames),
        "episode": episode and frames_plot(episode),
        "returns": arms and return_plot(arms, result.optimum),
    }
    return render(__package__, template, contents)


def export_page(
    result: ExportResult, machines: Sequence[ObservedSwitches], encoder: Encoder
) -> str:
    contents = {"run": result, **_machine_contents(machines, encoder)}
    return render(__package__, "export.html", contents)


def _machine_contents(machines: Sequence[ObservedSwitches], encoder: Encoder) -> dict[str, Any]:
    """Return what `machines.html` shows."""
    names = encoder.inputs.layout.names
    return {"machines": [(each, machine_plot(each, names)) for each in machines], "names": names}


def embedding_plot(encoder: Encoder, batch: SimilarityBatch) -> Figure:
    """Plot held-out embeddings in the colours of an expert's groups, as in the paper's figure 1."""
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(batch.groups == group) for group in range(batch.group_count)]
    drawn = [rng.choice(rows, max(PLOTTED_STEPS // len(members), 3)) for rows in members]
    chosen = rng.permutation(np.concatenate(drawn))
    rows, groups = encoder.inputs.batch_rows(batch), batch.groups[chosen]
    previous = batch.previous(encoder.embed_rows(rows, batch.lengths), 0)
    points = encoder.step_unsnapped(rows[chosen], previous[chosen]).astype(np.float64)
    # Both projections divide by the variance, which a perfect or a collapsed encoder lacks.
    jittered = points + rng.normal(0, 1e-4, points.shape)
    views = {
        "First two dimensions": points,
        "PCA": PCA(svd_solver="full").fit_transform(jittered),
        "LDA": LinearDiscriminantAnalysis().fit_transform(jittered, groups),
    }
    palette = colormaps["tab10" if batch.group_count <= 10 else "tab20"]
    figure = new_figure()
    for axes, (title, view) in zip(figure.subplots(1, 3), views.items(), strict=True):
        x, y = np.pad(view, ((0, 0), (0, 1))).T[:2]
        axes.scatter(x, y, s=9, color=palette(groups % palette.N), alpha=0.6, linewidths=0)
        axes.set_title(title)
    return figure


def machine_plot(machine: ObservedSwitches, names: Sequence[str] = ()) -> Figure | None:
    """Draw the tasks on a ring, and the switches as arrows in the colour of their trigger.

    Returns None if the drawing would be too crowded.
    """
    reset_switches = sum(switch.source is None for switch in machine.switches)
    labelled = [each for each in machine.switches if each.source is not None or reset_switches > 1]
    labels = [*dict.fromkeys(switch.describe(names) for switch in labelled)]
    if machine.tasks > MAX_DRAWN_TASKS or not 0 < len(labels) <= MAX_DRAWN_LABELS:
        return None
    colours = dict(zip(labels, map(colormaps["tab10"], range(MAX_DRAWN_LABELS)), strict=False))
    points = _ring(machine)

    figure = new_figure(7.5, 2.4 if machine.tasks < 6 else 4.2)
    axes = figure.subplots()
    axes.set(xlim=(-2.0, 1.2), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    circle = {"boxstyle": "circle,pad=0.5", "facecolor": "#e3edf9", "edgecolor": "#2b5c9b"}
    for task, (x, y) in points.items():
        text, box = ("reset", None) if task is None else (str(task), circle)
        axes.text(x, y, text, ha="center", va="center", bbox=box, zorder=3)
    arrow: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 14, "linewidth": 1.5}
    arrow |= {"shrinkA": 18, "shrinkB": 15}
    for switch in machine.switches:
        ends = points[switch.source], points[switch.target]
        curve = f"arc3,rad={-0.12 * (switch in labelled)}"
        colour = colours[switch.describe(names)] if switch in labelled else "#566173"
        axes.add_patch(FancyArrowPatch(*ends, connectionstyle=curve, color=colour, **arrow))
    keys = [Line2D([], [], color=colour) for colour in colours.values()]
    texts = [textwrap.fill(label, 32) for label in labels]
    figure.legend(keys, texts, loc="outside right center", title="On", frameon=False)
    return figure


def switch_plot(switches: Sequence[SwitchFrames]) -> Figure:
    """Show the frame before each switch, beside the one that made it."""
    titled: list[tuple[str, np.ndarray]] = []
    for switch in switches:
        titles = f"Task {switch.source}", f"to task {switch.target}"
        titled += zip(titles, switch.frames, strict=True)
    return frames_plot(titled)


def frames_plot(frames: Film) -> Figure:
    """Show titled frames in rows. Symbols and dim frames are stretched to the full brightness."""
    rows = -(-len(frames) // FRAMES_PER_ROW)
    figure = new_figure(height=1.7 * rows)
    grid = figure.subplots(rows, FRAMES_PER_ROW, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    brightest = max(int(frame.max()) for _, frame in frames) or 1
    for axes, (title, frame) in zip(grid, frames, strict=False):
        shown = frame if frame.shape[-1] == 3 else frame[..., -1]
        axes.imshow(shown / brightest, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title, fontsize=8)
    return figure


def _ring(machine: ObservedSwitches) -> dict[int | None, tuple[float, float]]:
    """Place the tasks in breadth-first order, so that a chain or a cycle has no crossing."""
    order: list[int | None] = [None]
    for task in order:
        targets = [switch.target for switch in machine.switches if switch.source == task]
        order += [target for target in targets if target not in order]
    ring = [*order[1:], *(task for task in range(machine.tasks) if task not in order)]
    turns = np.pi - 2 * np.pi * np.arange(machine.tasks) / machine.tasks
    points = zip(np.cos(turns), np.sin(turns), strict=True)
    return {None: (-1.7, 0.0), **dict(zip(ring, points, strict=True))}


def encoder_plot(rows: MetricRows) -> Figure:
    """Plot the loss and the agreement and, for `em` and `triplet`, the paper's figure 5."""
    updates = [row for row in rows if "loss" in row]
    rounds = [row for row in rows if "round" in row]
    is_contrastive = any("p_hard" in row for row in updates)
    figure = new_figure(height=5.2 if is_contrastive else 2.8)
    loss, agreement, *others = figure.subplots(1 + is_contrastive, 2).flat

    def draw(axes: Axes, title: str, *names: str) -> None:
        for name in names:
            axes.plot(_column(updates, "update"), _column(updates, name), label=name)
        axes.set(title=title, xlabel="Updates")

    draw(loss, "Loss", "loss")
    loss.set_yscale("linear" if is_contrastive else "log")
    agreement.plot(_column(rounds, "round"), _column(rounds, "agreement"), marker="o")
    agreement.set(title="Agreement on the next batches", xlabel="Round", ylim=(0, 1.05))
    agreement.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    agreement.yaxis.set_major_formatter(PercentFormatter(1))
    agreement.set_visible(bool(rounds))
    if is_contrastive:
        draw(others[0], "Mean distance from the anchor", "positive", "negative")
        others[0].legend(frameon=False)
        draw(others[1], "Share of hardest triplets (p_hard)", "p_hard")
        others[1].set_ylim(-0.02, 1.02)
    return figure


def return_plot(arms: Mapping[str, Sequence[MetricRows]], optimum: float | None) -> Figure:
    """Plot each arm's median return over its trainings, in a band from the worst to the best."""
    figure = new_figure(height=3.6)
    axes = figure.subplots()
    for number, (label, trainings) in enumerate(arms.items()):
        curves = [(_column(rows, "steps"), _column(rows, "return")) for rows in trainings]
        steps = np.unique(np.concatenate([own_steps for own_steps, _ in curves]))
        returns = [np.interp(steps, *curve) for curve in curves]
        # Dashes keep an arm in sight when it lies on the one before.
        style = "--" if number == 2 else "-"
        (line,) = axes.plot(steps, np.median(returns, axis=0), style, label=label)
        band = np.min(returns, axis=0), np.max(returns, axis=0)
        axes.fill_between(steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    if optimum is not None:
        axes.axhline(optimum, color="black", linestyle=":", linewidth=1, label="Optimum")
    axes.set(xlabel="Environment steps", ylabel="Mean return of the greedy policy")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _column(rows: MetricRows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def heat_map(result: SweepResult) -> Figure:
    """Plot the scores over two swept options. Each cell shows the best trial with its values."""
    space, trials = result.space, result.trials
    names = sorted(space, key=lambda name: (len(space[name]) < 2, name not in PREFERRED_AXES))[:2]
    names.sort(key=lambda name: name != PREFERRED_AXES[0])
    down, across = names[0] if len(names) > 1 else "", names[-1]
    rows, columns = space[down] if down else [None], space[across]
    cells: dict[tuple[int, int], TrialScore] = {}
    for trial in trials:  # The best comes first.
        values = trial.settings
        cells.setdefault((rows.index(values.get(down)), columns.index(values[across])), trial)
    scores = np.full((len(rows), len(columns)), np.nan)
    for cell, trial in cells.items():
        scores[cell] = trial.score

    is_share = result.scored_by == "agreement"
    figure = new_figure(height=min(1.4 + 0.7 * len(rows), 9))
    axes = figure.subplots()
    image = axes.imshow(scores, aspect="auto", origin="lower")
    bar = figure.colorbar(image, label=result.scored_by.capitalize())
    if is_share:
        bar.formatter = PercentFormatter(1)
    axes.set(xlabel=across, ylabel=down)
    axes.set_xticks(range(len(columns)), map(str, columns))
    axes.set_yticks(range(len(rows) if down else 0), map(str, rows if down else []))
    for (row, column), trial in cells.items() if max(scores.shape) <= MAX_ANNOTATED_COLUMNS else ():
        text = format(trial.score, ".1%" if is_share else ".4g") + "*" * trial.stopped
        colour = "black" if trial.score > np.mean(image.get_clim()) else "white"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    row, column = next(iter(cells))
    corner = column - 0.5, row - 0.5
    axes.add_patch(Rectangle(corner, 1, 1, fill=False, color="red", lw=2, clip_on=False))
    return figure
