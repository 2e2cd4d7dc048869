"""`wayfold export`: one expert's block as a run of its own, without the others' machines."""

from dataclasses import replace

from ..algorithms.encoder.encoder import Encoder
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.agents import read_encoder, read_machines, write_encoder, write_machines
from ..storage.run import RunResult
from ..storage.run_folder import new_run
from .options import ExportOptions


@command(ExportOptions)
def export(options: ExportOptions) -> RunResult:
    """`expert` is a name from the run's report. The result serves `load` and ``encoder=``."""
    run, expert = options.run, options.expert
    from .report import export_page

    encoder = read_encoder(run)
    if (at := encoder.block_of(expert)) is None:
        known = ", ".join(name for block in encoder.blocks for name in block.experts)
        remedy = (
            f"Choose from: {known}." if known else "Train it again with `encoder=` and `expert=`."
        )
        raise WayfoldError(f"No block of {run} holds the tasks of {expert}. {remedy}")
    block = replace(encoder.blocks[at], experts=(expert,))
    machines = [replace(machine, experts=[expert]) for machine in read_machines(run)[at : at + 1]]
    with new_run("export", options) as folder:
        write_encoder(folder.path, Encoder(encoder.inputs, [block]))
        write_machines(folder.path, machines)
        figures = {"expert": expert, "tasks": block.task_count}
        result = folder.finish(RunResult.model_validate(figures), export_page(figures, machines))
    report_result(f"Report: {result.report.resolve()}")
    return result
