"""`wayfold fit`: movement patterns and a next-cell model, from visits or raw tracks.

A fit has three steps. `prepare_fit` turns visits into arrays and decides what may be shared,
`fit_phmm` (in `algorithms/phmm/training.py`) samples the model, and `write_run` stores it.
`MovementModel` takes the same steps, with the chains in its own process instead of on Ray.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..algorithms.phmm.emissions import n_statistics
from ..algorithms.phmm.evaluation import disagreeing
from ..algorithms.phmm.habits import DWELL
from ..algorithms.phmm.sequences import Sequences
from ..algorithms.phmm.sharing import ModelCells, without_rare_stays
from ..algorithms.phmm.training import PhmmData, PhmmFit, fit_phmm
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..storage.run import Record, RunFolder, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.options import SummaryOptions
from ..tracks.readers.base import Source
from ..tracks.stages.tally import Tally
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_all_visits
from ..tracks.visits import Visits
from .model_file import FittedPhmm, write_fit
from .options import FitOptions
from .reports.fit import movement_report
from .reports.maps import FloorPlans, read_floor_plans
from .reports.pattern_words import describe_patterns
from .sharing import GatedResult, nothing_to_share, restrict_if_personal, shared_spec
from .summarise import summarise_inputs

PATTERNS_FILE = "patterns.parquet"
MIN_VISITS = 10
MAX_FEATURES = 32
MAX_STATISTICS = 10**9  # 4 GB of sufficient statistics: 22 million visits of 8 features


class HorizonScores(Record):
    """One model's scores on the held-out visits, for horizons 1 to 5."""

    top1: list[float]
    """How often the likeliest cell is right."""
    log_loss: list[float]
    """In nats. It leaves out moves into hidden cells."""
    particle_share: list[float]
    """The share of 100 samples from the forecast that are right."""


class PatternSummary(Record):
    """One movement pattern."""

    pattern: int
    """Its number, from 1 for the commonest."""
    description: str
    """The pattern in plain words."""
    share: float
    """Its share of the visits."""
    stability: float
    """How often a posterior draw agrees on its visits."""
    means: dict[str, float]
    """The mean of each feature."""


class ChainDiagnostics(Record):
    """Whether the chains agree on one quantity. Both are None if it never changed."""

    r_hat: float | None
    """The rank-normalised R-hat. Above 1.1, the chains disagree."""
    ess: float | None
    """The effective sample size."""


class FitResult(GatedResult):
    """What `fit` found, as `result.json` holds it."""

    states: int
    """The number of patterns in use."""
    order: int
    """How many cells the next one depends on."""
    tracks: int
    """How many tracks were fitted."""
    visits: int
    """How many visits were fitted."""
    cells: int
    """How many distinct cells those have."""
    hidden_cells: int = 0
    """How many of the cells have too few people, and are in no file of the run."""
    features: list[str]
    """The names of the features."""
    scored_visits: int
    """How many held-out visits were scored."""
    scores: dict[str, HorizonScores]
    """The scores of the PHMM, such as `PHMM-2`, and of the Markov baselines `MM-1` to `MM-3`."""
    diagnostics: dict[str, ChainDiagnostics]
    """The convergence of each traced quantity."""
    patterns: list[PatternSummary]
    """The patterns, the commonest first."""
    fixes: Tally | None
    """How many fixes were read and dropped in making the visits, if they record that."""


@command(FitOptions)
def fit(options: FitOptions) -> FitResult:
    """Fit the partially hidden Markov model on Ray, and write a run folder with a report.

    Each of `inputs` is a file, an Arrow table or a data frame. `MovementModel` fits the same model
    in memory, without Ray.

    Returns
    -------
    FitResult
        The patterns and scores. It also stands for the folder, as in `wayfold.load(result)`.

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> run = wayfold.fit(simulate_store(12), cell=20, chains=1, sweeps=4, out="runs/store")
    >>> list(run.scores)
    ['PHMM-2', 'MM-1', 'MM-2', 'MM-3']
    """
    from ..distributed.chains import ray_chain_runner  # `MovementModel` must not import Ray.

    with new_run("fit", options) as run:
        prepared = prepare_fit(_read_inputs(options), options.min_tracks)
        floor_plans = read_floor_plans(options, prepared.visits.spec, prepared.data.cell_names)
        sharing = restrict_if_personal(run, prepared.data.gate, shows_paths=options.examples)
        if finished := run.begin(_input_identity(prepared.visits), FitResult):
            return finished
        runner = ray_chain_runner(options, options.at_once)
        fitted = fit_phmm(prepared.data, options, runner, run.log, run.checkpointer)
        result = write_run(run, prepared, fitted, options, sharing, floor_plans)
    _report_result(result)
    return result


class PreparedVisits(NamedTuple):
    """The visits as they were read, and as the sampler takes them."""

    visits: Visits
    data: PhmmData


def prepare_fit(visits: Visits, min_tracks: int) -> PreparedVisits:
    """Number the cells, check the size, and find out which cells the gate lets the model name.

    Long stays that too few people make in a cell get the features of a usual visit there.
    """
    cell_names, sequences = _to_sequences(visits)
    _check_size(sequences)
    gate = visits.gate(min_tracks)
    model_cells = ModelCells.of(cell_names, sequences.cells, gate)
    if not model_cells.named:
        raise nothing_to_share("cell", gate)
    if gate.hides and DWELL in visits.features:
        sequences = without_rare_stays(sequences, visits.table[DWELL].to_numpy(), gate)
    data = PhmmData(sequences, tuple(cell_names), tuple(visits.features), gate, model_cells)
    return PreparedVisits(visits, data)


def fitted_model(prepared: PreparedVisits, fitted: PhmmFit) -> FittedPhmm:
    """Return the part of a fit that forecasts need, which is what the model file holds."""
    visits, data = prepared
    cells = data.model_cells
    return FittedPhmm(
        cells=cells.named,
        border=cells.border,
        cell_type=visits.table["cell"].type,
        features=data.features,
        spec=shared_spec(
            visits.spec, hides_cells=len(cells.named) < len(data.cell_names), cells=cells.named
        ),
        scaling=fitted.scaling,
        posterior=fitted.posterior,
        habits=fitted.habits,
    )


def write_run(
    run: RunFolder,
    prepared: PreparedVisits,
    fitted: PhmmFit,
    options: FitOptions,
    sharing: dict[str, Any],
    floor_plans: FloorPlans | None = None,
) -> FitResult:
    """Write the model, each cell's patterns, the report and the result."""
    model = fitted_model(prepared, fitted)
    write_fit(run.path, model)
    cell_names = pa.array(prepared.data.cell_names, model.cell_type)
    write_table(run.path / PATTERNS_FILE, _patterns_by_cell(cell_names, fitted))
    result = _summarise_fit(prepared, fitted, options, sharing)
    return run.finish(result, movement_report(result, fitted, *prepared, floor_plans))


def save_run(
    prepared: PreparedVisits, fitted: PhmmFit, metrics: list[dict[str, Any]], options: FitOptions
) -> FitResult:
    """Write a fit that was made in memory as the run folder that `fit` would have written."""
    with new_run("fit", options) as run:
        sharing = restrict_if_personal(run, prepared.data.gate)
        run.begin(_input_identity(prepared.visits), FitResult)
        for row in metrics:
            run.log(row)
        return write_run(run, prepared, fitted, options, sharing)


def read_visits_to_fit(sources: Sequence[Source]) -> Visits:
    if not sources:
        raise WayfoldError("There is nothing to fit. Name a visits file, or tracks and `cell=`.")
    return read_all_visits(sources, _max_visits(n_features=0))


def _read_inputs(options: FitOptions) -> Visits:
    """Read visits or, if an option says how to make cells, summarise raw tracks."""
    if options.inputs and (options.n_kinds_of_cells or options.zone_column):
        # Keep person numbers in memory for the gate, and drop the ids. A run stores neither.
        linked = options.model_copy(update={"keep_ids": False, "keep_people": True})
        return summarise_inputs(options.inputs, linked, with_paths=options.examples)
    for name in (*SummaryOptions.model_fields, "examples") if options.inputs else ():
        if value := getattr(options, name):
            option = f"`{name}=True`" if value is True else f"`{name}=`"
            raise WayfoldError(f"{option} is for raw tracks. Drop it, or add `cell=` or `zones=`.")
    return read_visits_to_fit(options.inputs)


def _to_sequences(visits: Visits) -> tuple[list[Any], Sequences]:
    """Return the distinct cells in ascending order, and the visits with cells numbered so."""
    names, numbers = visits.numbered_cells()
    features = visits.feature_matrix(visits.features)
    return names.to_pylist(), Sequences.of_tracks(numbers, features, visits.lengths, len(names))


def _input_identity(visits: Visits) -> object:
    """Return what must be the same for a fit to be resumed."""
    cell_names, sequences = _to_sequences(visits)
    return [sequences, [*map(str, cell_names)], visits.features]


def _max_visits(n_features: int) -> int:
    return MAX_STATISTICS // n_statistics(max(n_features, 8))


def _check_size(sequences: Sequences) -> None:
    n_visits, n_features = sequences.features.shape
    if n_visits < MIN_VISITS:
        raise WayfoldError(
            f"A fit needs at least {MIN_VISITS} visits, and there are {n_visits}. "
            "Add tracks, or use smaller cells."
        )
    if n_features > MAX_FEATURES:
        raise WayfoldError(
            f"Each numeric column but track_id, step, cell and person is a feature. There are "
            f"{n_features}, and a fit takes {MAX_FEATURES}. Drop some."
        )
    if n_visits > (limit := _max_visits(n_features)):
        raise WayfoldError(
            f"There are {n_visits:,} visits, and a fit takes {limit:,} with these features. "
            "Fit a sample of the tracks."
        )


def _patterns_by_cell(cell_names: pa.Array, fitted: PhmmFit) -> pa.Table:
    """Return each pattern's share of each cell's visits."""
    visits = fitted.patterns.visits
    cell, pattern = np.nonzero(visits)
    shares = visits[cell, pattern] / visits.sum(axis=1)[cell]
    return pa.table({"cell": cell_names.take(cell), "pattern": pattern + 1, "share": shares})


def _summarise_fit(
    prepared: PreparedVisits, fitted: PhmmFit, options: FitOptions, sharing: dict[str, Any]
) -> FitResult:
    (visits, data), patterns = prepared, fitted.patterns
    words = describe_patterns(patterns.means, data.sequences.features, data.features, visits.spec)
    warnings = []
    if quantities := disagreeing(fitted.diagnostics):
        warnings.append(
            f"The chains disagree on {', '.join(quantities)}. Forecasts average over them and are "
            "scored as such, but trust only the stable patterns. More `sweeps=` may help."
        )
    if len(words) >= 0.9 * options.max_states > 1:
        warnings.append(
            f"Nearly all {options.max_states} states are in use. For finer patterns, "
            "raise max_states in a `config=` file."
        )
    return FitResult(
        states=len(words),
        order=options.order,
        tracks=len(visits.lengths),
        visits=len(data.sequences),
        cells=len(data.cell_names),
        hidden_cells=len(data.cell_names) - len(data.model_cells.named),
        features=visits.features,
        scored_visits=fitted.scored_visits,
        scores={name: HorizonScores(**own._asdict()) for name, own in fitted.scores.items()},
        diagnostics={
            name: ChainDiagnostics(**own._asdict()) for name, own in fitted.diagnostics.items()
        },
        patterns=[
            PatternSummary(
                pattern=index + 1,
                description=description,
                share=patterns.shares[index],
                stability=patterns.stability[index],
                means=dict(zip(data.features, patterns.means[index], strict=True)),
            )
            for index, description in enumerate(words)
        ],
        fixes=visits.tally,
        warnings=warnings,
        **sharing,
    )


def _report_result(result: FitResult) -> None:
    features = ", ".join(result.features) or "none"
    report_result(f"Patterns in use: {result.states}. Features: {features}.")
    if hidden := result.hidden_cells:
        log.info(f"Hidden: {hidden:,} cells that fewer than {result.min_tracks} people use.")
    if result.scores:
        top1 = ", ".join(f"{name} {scores.top1[0]:.1%}" for name, scores in result.scores.items())
        report_result(f"Next cell right on {result.scored_visits:,} held-out visits: {top1}.")
    report_finished_run(result)
