"""New tracks or visits, read as a saved run read its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..algorithms.destinations.steps import Steps
from ..core.errors import WayfoldError
from ..core.progress import log
from ..tracks.database import explain_read_errors, scratch_database
from ..tracks.ingest.load import load_fixes
from ..tracks.ingest.sources import original_keys
from ..tracks.options import ReadOptions, SummaryOptions
from ..tracks.readers.base import Source, source_name
from ..tracks.stages.tally import CAUSES, log_tally
from ..tracks.summary import summarise_tracks
from ..tracks.trips import TripSpec, live_steps
from ..tracks.visit_files import column_for, is_visits, read_visits
from ..tracks.visit_spec import VisitSpec, in_metres
from ..tracks.visit_trips import VisitTripSpec
from ..tracks.visits import Visits


class PredictionRows(NamedTuple):
    """A row for each fix or visit, in order of track and time."""

    keys: pa.Table
    step_of: NDArray[np.int64]  # the latest step at each row
    steps: Steps


def read_visits_for_model(
    source: Source, recipe: VisitSpec | None, features: Sequence[str], settings: ReadOptions
) -> Visits:
    """Raw tracks are summarised by the run's recipe, and keep their ids."""
    if is_visits(source):
        visits = read_visits(source)
    elif recipe is None:
        raise WayfoldError(
            f"{source_name(source)} lacks track_id, step or cell, and the run has no grid to "
            "summarise raw tracks with. Give visits like those that it was fitted to."
        )
    else:
        keeping = SummaryOptions(**settings.model_dump(), keep_ids=True)
        visits = summarise_tracks([source], keeping, recipe)
    if recipe and visits.spec and not recipe.matches(visits.spec):
        raise WayfoldError(
            f"{source_name(source)} has another grid or other features than the run. "
            "Summarise the tracks with `grid=RUN`."
        )
    table = visits.table
    for name in features:  # a stored model may spell one otherwise, or have taken a person for one
        column = column_for(name)
        if name != column and column in table.column_names:
            table = table.append_column(name, table[column])
    numeric = {it.name for it in table.schema if it.type not in (pa.string(), pa.large_string())}
    if missing := [name for name in features if name not in numeric]:
        raise WayfoldError(
            f"{source_name(source)} has no numbers for {', '.join(missing)}. "
            "Give visits with the features that the run was fitted to."
        )
    return replace(visits, table=table)


def visit_rows(source: Source, chart: VisitTripSpec, settings: ReadOptions) -> PredictionRows:
    visits = read_visits_for_model(source, chart.visit_spec, chart.features, settings)
    keys = visits.table.select(["track_id", "step"]).replace_schema_metadata()
    return PredictionRows(keys, np.arange(len(keys)), chart.steps(visits))


def fix_rows(source: Source, preparation: TripSpec, settings: ReadOptions) -> PredictionRows:
    name = source_name(source)
    if is_visits(source):
        raise WayfoldError(
            f"{name} holds visits, and the run learnt from raw tracks. "
            "Give raw tracks, or run `wayfold embed` on visits."
        )
    with scratch_database() as database:
        store = load_fixes(database, [source], settings)
        if store.geographic != (preparation.crs is not None):
            now, then = ("degrees", "metres") if store.geographic else ("metres", "degrees")
            raise WayfoldError(f"{name} is in {now}, and the run in {then}. Give tracks like its.")
        if store.has_stays != preparation.has_stays:
            now, then = ("stays", "fixes") if store.has_stays else ("fixes", "stays")
            raise WayfoldError(
                f"The rows of {name} are {now}, and the run learnt from {then}. "
                "Give tracks like its, or check `end_column=` and `duration_column=`."
            )
        known = preparation.floors
        levels = np.array([known.index(it) if it in known else -1 for it in store.floors], np.int32)
        if (levels < 0).all():
            raise WayfoldError(
                f"{name} is on none of the run's floors. Give it the same floor column, "
                "or none if the run had none."
            )
        parts, step_of, outside = list[Steps](), [], 0
        for batch in store.batches():
            batch = in_metres(batch, preparation.crs)._replace(floor=levels[batch.floor])
            steps, latest, inside = live_steps(batch, preparation)
            step_of.append(latest + sum(len(part.begins) for part in parts))
            parts.append(steps)
            outside += int(np.count_nonzero(~inside))
        with explain_read_errors(name):
            keys = original_keys(store.sources[0])
    if outside == len(keys):
        raise WayfoldError(f"No fix of {name} is in the run's window. Give tracks of that place.")
    if outside:
        log.warning(
            f"{outside:,} fixes are {CAUSES['outside_window']}, and keep the last forecast."
        )
    log_tally(store.rows_read, store.dropped)
    order = pc.sort_indices(keys["track_id"]).to_numpy()
    return PredictionRows(keys.take(order), np.concatenate(step_of)[order], Steps.joined(parts))
