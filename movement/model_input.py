"""A prediction's input, read as the model's own data was, and its output as the user's frame.

These functions take a model's specs as arguments and import no model, so any model can call them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..algorithms.destinations.steps import Steps
from ..core.errors import WayfoldError
from ..core.progress import log
from ..tracks.database import explain_read_errors, scratch_database
from ..tracks.ingest.fixes import FixStore
from ..tracks.ingest.load import load_fixes
from ..tracks.ingest.sources import original_keys
from ..tracks.options import ReadOptions, SummaryOptions
from ..tracks.readers.base import Source, source_name
from ..tracks.readers.data_frame import as_arrow
from ..tracks.stages.cleaning import in_metres
from ..tracks.stages.tally import CAUSES, log_tally
from ..tracks.summary import summarising
from ..tracks.trips import TripSpec, live_steps
from ..tracks.visit_files import column_for, is_visits, read_visits
from ..tracks.visit_spec import VisitSpec
from ..tracks.visit_trips import VisitTripSpec
from ..tracks.visits import Visits


class PredictionRows(NamedTuple):
    """The input of a destination model, with a row for each fix or visit, by track and time."""

    keys: pa.Table
    """The columns that identify each row to the user."""
    step_of: NDArray[np.int64]
    """(rows,) the latest of `steps` at each row."""
    steps: Steps
    """What the encoder reads."""


def read_visits_for_model(
    source: Source,
    spec: VisitSpec | None,
    features: Sequence[str],
    options: ReadOptions,
    *,
    keep_people: bool = False,
) -> Visits:
    """Return visits with the model's `features`. Raw tracks are summarised by its `spec`.

    The tracks keep their ids. With `keep_people`, raw tracks also keep whose they are.
    """
    if is_visits(source):
        visits = read_visits(source)
    elif spec is None:
        raise WayfoldError(
            f"{source_name(source)} lacks track_id, step or cell, and the run has no grid to "
            "summarise raw tracks with. Give visits like those that it was fitted to."
        )
    else:
        reading = options.model_dump(include={*ReadOptions.model_fields})
        keeping = SummaryOptions(**reading, keep_ids=True, keep_people=keep_people)
        with summarising([source], keeping, spec) as summary:
            visits = summary.whole()
    if spec and visits.spec and not spec.matches(visits.spec):
        raise WayfoldError(
            f"{source_name(source)} has another grid or other features than the run. "
            "Summarise the tracks with `grid=RUN`."
        )
    table = visits.table
    # A stored model may spell a feature differently, or have taken a person column for a feature.
    for name in features:
        column = column_for(name)
        if name != column and column in table.column_names:
            table = table.append_column(name, table[column])
    numeric = {col.name for col in table.schema if col.type not in (pa.string(), pa.large_string())}
    if missing := [name for name in features if name not in numeric]:
        raise WayfoldError(
            f"{source_name(source)} has no numbers for {', '.join(missing)}. "
            "Give visits with the features that the run was fitted to."
        )
    return replace(visits, table=table)


def visit_rows(source: Source, spec: VisitTripSpec, options: ReadOptions) -> PredictionRows:
    """Read the input of a destination model that learnt from visits."""
    visits = read_visits_for_model(source, spec.visit_spec, spec.features, options)
    keys = visits.table.select(["track_id", "step"]).replace_schema_metadata()
    return PredictionRows(keys, np.arange(len(keys)), spec.steps(visits))


def fix_rows(source: Source, spec: TripSpec, options: ReadOptions) -> PredictionRows:
    """Read the input of a destination model that learnt from raw tracks."""
    name = source_name(source)
    if is_visits(source):
        raise WayfoldError(
            f"{name} holds visits, and the run learnt from raw tracks. "
            "Give raw tracks, or run `wayfold embed` on visits."
        )
    with scratch_database() as database:
        store = load_fixes(database, [source], options)
        floors = _match_model(store, spec, name)
        parts, step_of, outside = list[Steps](), [], 0
        for batch in store.batches():
            batch = in_metres(batch, spec.crs)._replace(floor=floors[batch.floor])
            steps, latest, inside = live_steps(batch, spec)
            step_of.append(latest + sum(len(part.begins) for part in parts))
            parts.append(steps)
            outside += int(np.count_nonzero(~inside))
        with explain_read_errors(name):
            keys = original_keys(store.sources[0])
    if outside == len(keys):
        raise WayfoldError(f"No fix of {name} is in the run's window. Give tracks of that place.")
    if outside:
        cause = CAUSES["outside_window"]
        log.warning(f"{outside:,} fixes are {cause}, and keep the last forecast.")
    log_tally(store.rows_read, store.dropped)
    order = pc.sort_indices(keys["track_id"]).to_numpy()
    return PredictionRows(keys.take(order), np.concatenate(step_of)[order], Steps.joined(parts))


def _match_model(store: FixStore, spec: TripSpec, name: str) -> NDArray[np.int32]:
    """Check that the fixes are of the model's kind, and return its number of each floor, or -1."""
    if store.geographic != (spec.crs is not None):
        given, saved = ("degrees", "metres") if store.geographic else ("metres", "degrees")
        raise WayfoldError(f"{name} is in {given}, and the run in {saved}. Give tracks like its.")
    if store.has_stays != spec.has_stays:
        given, saved = ("stays", "fixes") if store.has_stays else ("fixes", "stays")
        raise WayfoldError(
            f"The rows of {name} are {given}, and the run learnt from {saved}. "
            "Give tracks like its, or check `end_column=` and `duration_column=`."
        )
    if not set(store.floors) & set(spec.floors):
        raise WayfoldError(
            f"{name} is on none of the run's floors. Give it the same floor column, "
            "or none if the run had none."
        )
    numbers = [spec.floors.index(floor) if floor in spec.floors else -1 for floor in store.floors]
    return np.array(numbers, np.int32)


def as_frame_like(table: pa.Table, source: Source) -> Any:
    """Convert `table` to the library of `source`. If that is no data frame, it stays Arrow.

    If `source` holds visits, `track_id` gets back the type that it has there.
    """
    given = nw.from_native(source, eager_only=True, pass_through=True)
    if not isinstance(given, nw.DataFrame):
        return table
    frame = nw.from_arrow(table, backend=given.implementation)
    if given.implementation.is_pandas():
        integer_array = nw.get_native_namespace(given).arrays.IntegerArray
        for name, column in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_integer(column.type) and column.null_count:  # Floats would lose digits.
                values, is_null = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
                frame.to_native()[name] = integer_array(values, is_null, copy=True)
    if is_visits(source):
        # Reading turns categories and unusual types into plain ones, so take the user's own values.
        name = next(name for name in given.columns if column_for(str(name)) == "track_id")
        ids = as_arrow(given[:, [given.columns.index(name)]].to_native()).column(0)
        if pa.types.is_dictionary(ids.type):
            ids = ids.cast(ids.type.value_type)
        rows = pc.index_in(table["track_id"], ids.cast(table["track_id"].type))
        frame = frame.with_columns(track_id=given.get_column(name)[rows.to_numpy()])
    return frame.to_native()
