"""`export`: copy one expert's block of an encoder into a run of its own."""

from dataclasses import replace

from ..algorithms.encoder.encoder import Encoder
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.agents import read_encoder, read_machines, write_encoder, write_machines
from ..storage.run_folder import new_run
from .options import ExportOptions
from .results import ExportResult


@command(ExportOptions)
def export(options: ExportOptions) -> ExportResult:
    """Copy one expert's block of an encoder into the folder `out`, without the others' tasks.

    Returns
    -------
    ExportResult
        The new run, which serves `wayfold.load` and `encoder=`.

    Examples
    --------
    >>> small = {"env_options": {"size": 3, "targets": [[0, 0], [2, 2]]}, "max_episode_steps": 20}
    >>> expert = "wayfold.envs.experts:numbering"
    >>> run = wayfold.train(expert=expert, policy="plan", config=small, out="run")
    >>> wayfold.export(run, expert, out="exported").tasks
    2
    """
    from .report import export_page

    encoder, expert = read_encoder(options.run), options.expert
    if (index := encoder.block_of(expert)) is None:
        known = ", ".join(name for block in encoder.blocks for name in block.experts)
        retrain = "Train it again with `encoder=` and `expert=`."
        remedy = f"Choose from: {known}." if known else retrain
        raise WayfoldError(f"No block of {options.run} holds the tasks of {expert}. {remedy}")
    block = replace(encoder.blocks[index], experts=(expert,))
    stored = read_machines(options.run)[index : index + 1]  # The oldest runs have none.
    machines = [replace(machine, experts=[expert]) for machine in stored]
    with new_run("export", options) as run:
        write_encoder(run.path, Encoder(encoder.inputs, [block]))
        write_machines(run.path, machines, encoder.inputs.layout.names)
        result = ExportResult(expert=expert, tasks=block.task_count)
        result = run.finish(result, export_page(result, machines, encoder))
    report_result(f"Report: {result.report.resolve()}")
    return result
