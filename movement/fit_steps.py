"""The steps before and after sampling, which `wayfold fit` and `MovementModel` share.

`prepare_fit` turns visits into arrays and decides what may be shared, `fit_phmm` (in
`algorithms/phmm/training.py`) samples the model, and `write_run` stores it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..algorithms.cells import cell_key
from ..algorithms.phmm.emissions import n_statistics
from ..algorithms.phmm.habits import DWELL
from ..algorithms.phmm.sequences import Sequences
from ..algorithms.phmm.sharing import ModelCells, without_rare_stays
from ..algorithms.phmm.training import PhmmData, PhmmFit
from ..core.errors import WayfoldError
from ..storage.run import RunFolder
from ..storage.run_folder import new_run
from ..tracks.ingest.sources import ELSEWHERE
from ..tracks.options import StopOptions, SummaryOptions
from ..tracks.readers.base import Source
from ..tracks.stops import StopRule, choose_stop_rule, find_stops
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_all_visits
from ..tracks.visits import Visits
from .fit_result import FitResult, summarise_fit
from .journey_routes import journey_routes
from .label import mark_stops
from .model_file import FittedPhmm, Labeller, write_fit
from .options import FitOptions, MovementModelOptions
from .reports.fit import movement_report
from .reports.maps import FloorPlans
from .sharing import nothing_to_share, restrict_if_personal, shared_spec
from .summarise import summarise_inputs

PATTERNS_FILE = "patterns.parquet"
MIN_VISITS = 10
MAX_FEATURES = 32
MAX_STATISTICS = 10**9  # 4 GB of sufficient statistics: 22 million visits of 8 features


class PreparedVisits(NamedTuple):
    """The visits as they were read, as they are fitted, and as the sampler takes them."""

    given: Visits
    visits: Visits
    data: PhmmData
    model_rule: StopRule | None  # what the user asked the model to pass over
    report_rule: StopRule  # which of the fitted visits are stops, for journeys and flows


def prepare_fit(given: Visits, options: MovementModelOptions) -> PreparedVisits:
    """Number the cells, check the size, and find out which cells the gate lets the model name.

    Long stays that too few people make in a cell get the features of a usual visit there.
    """
    rule = choose_stop_rule(given, options)
    model_rule = rule if rule.group or rule.skip or rule.min_stay else None
    visits = find_stops(given, rule).visits if model_rule else given
    _check_size(visits)
    cell_names, sequences = _to_sequences(visits)
    gate = visits.gate(options.min_tracks)
    model_cells = ModelCells.of(cell_names, sequences.cells, gate)
    if not model_cells.named:
        raise nothing_to_share("cell", gate)
    if gate.hides and DWELL in visits.features:
        sequences = without_rare_stays(sequences, visits.table[DWELL].to_numpy(), gate)
        column = visits.table.column_names.index(DWELL)
        log_dwell = [sequences.features[:, visits.features.index(DWELL)]]
        visits = replace(visits, table=visits.table.set_column(column, DWELL, log_dwell))
    report_rule = _choose_report_rule(visits, options, model_cells)
    is_stop = mark_stops(visits, report_rule)
    names = tuple(cell_names), tuple(visits.features)
    data = PhmmData(sequences, *names, gate, model_cells, is_stop, *visits.by_person())
    return PreparedVisits(given, visits, data, model_rule, report_rule)


def fitted_model(prepared: PreparedVisits, fitted: PhmmFit) -> FittedPhmm:
    """Return the part of a fit that forecasts and labels need, which the model file holds."""
    visits, data = prepared.visits, prepared.data
    cells, rule = data.model_cells, prepared.model_rule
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
        stop_rule=rule,
        labeller=Labeller(fitted.patterns.rule, fitted.journeys.types, prepared.report_rule),
        returns=fitted.returns.networks if fitted.returns else None,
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
    visits, data = prepared.visits, prepared.data
    rules = prepared.model_rule, prepared.report_rule
    routes = journey_routes(data, fitted.journeys.labels)
    result = summarise_fit(visits, data, fitted, routes, options, sharing)
    report = movement_report(result, fitted, routes, visits, data, rules, floor_plans)
    return run.finish(result, report)


def save_run(
    prepared: PreparedVisits, fitted: PhmmFit, metrics: list[dict[str, Any]], options: FitOptions
) -> FitResult:
    """Write a fit that was made in memory as the run folder that `fit` would have written."""
    with new_run("fit", options) as run:
        sharing = restrict_if_personal(run, prepared.data.gate)
        run.begin(input_identity(prepared.given), FitResult)
        for row in metrics:
            run.log(row)
        return write_run(run, prepared, fitted, options, sharing)


def read_visits_to_fit(sources: Sequence[Source]) -> Visits:
    if not sources:
        raise WayfoldError("There is nothing to fit. Name a visits file, or tracks and `cell=`.")
    return read_all_visits(sources, _max_visits(n_features=0))


def read_inputs(options: FitOptions) -> Visits:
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


def _choose_report_rule(visits: Visits, options: StopOptions, cells: ModelCells) -> StopRule:
    """Choose what the report passes over. What the user has set is applied to `visits` already."""
    skip, min_stay = ("none",) if options.skip else (), None if options.min_stay is None else 0
    unset = StopOptions(skip=skip, min_stay=min_stay, flicker=options.flicker)
    rule, shown = choose_stop_rule(visits, unset, for_report=True), map(cell_key, cells.named)
    return rule.model_copy(update={"skip": tuple(sorted({ELSEWHERE, *shown} & {*rule.skip}))})


def _to_sequences(visits: Visits) -> tuple[list[Any], Sequences]:
    """Return the distinct cells in ascending order, and the visits with cells numbered so."""
    names, numbers = visits.numbered_cells()
    features = visits.feature_matrix(visits.features)
    return names.to_pylist(), Sequences.of_tracks(numbers, features, visits.lengths, len(names))


def input_identity(visits: Visits) -> object:
    """Return what must be the same for a fit to be resumed."""
    cell_names, sequences = _to_sequences(visits)
    return [sequences, [*map(str, cell_names)], visits.features]


def _max_visits(n_features: int) -> int:
    return MAX_STATISTICS // n_statistics(max(n_features, 8))


def _check_size(visits: Visits) -> None:
    n_visits, n_features = len(visits.table), len(visits.features)
    if n_visits < MIN_VISITS:
        raise WayfoldError(
            f"A fit needs at least {MIN_VISITS} visits, and there are {n_visits}. "
            "Add tracks, use smaller cells, or pass over fewer visits."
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
