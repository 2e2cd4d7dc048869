"""`wayfold fit`: journey types, patterns and a next-cell model, from visits or raw tracks."""

from typing import TYPE_CHECKING

from ..algorithms.phmm.compiling import compiling_sampler
from ..core.options import command
from ..storage.run_folder import new_run
from .options import FitOptions

if TYPE_CHECKING:
    from .fit_result import FitResult


@command(FitOptions)
def fit(options: FitOptions) -> "FitResult":
    """Fit the partially hidden Markov model on Ray, and write a run folder with a report.

    Each of `inputs` is a file, an Arrow table or a data frame. `MovementModel` fits the same model
    in memory, without Ray.

    Returns
    -------
    FitResult
        What it found, and the scores. It also stands for the folder, as in `wayfold.load(result)`.

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> run = wayfold.fit(simulate_store(12), cell=20, chains=1, sweeps=4, out="runs/store")
    >>> list(run.scores)
    ['PHMM-2', 'MM-1', 'MM-2', 'MM-3']
    """
    with compiling_sampler(), new_run("fit", options) as run:
        # These take seconds to import, so the compiling begins first.
        from ..algorithms.phmm.training import fit_phmm
        from ..distributed.chains import ray_chain_runner
        from .fit_result import FitResult, report_fit
        from .fit_steps import input_identity, prepare_fit, read_inputs, write_run
        from .reports.maps import read_floor_plans
        from .sharing import restrict_if_personal

        prepared = prepare_fit(read_inputs(options), options)
        floor_plans = read_floor_plans(options, prepared.visits.spec, prepared.data.cell_names)
        sharing = restrict_if_personal(run, prepared.data.gate, shows_paths=options.examples)
        if finished := run.begin(input_identity(prepared.given), FitResult):
            return finished
        runner = ray_chain_runner(options, options.at_once)
        fitted = fit_phmm(prepared.data, options, runner, run.log, run.checkpointer)
        result = write_run(run, prepared, fitted, options, sharing, floor_plans)
    report_fit(result)
    return result
