"""Visits with their exact lengths and clock times, for commands that report only totals.

Such visits exist only in memory. They are never rounded, reordered or written to a file.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..core.errors import WayfoldError
from ..core.progress import counted, log
from . import database as db
from .ingest.fixes import FixStore
from .ingest.rows import DAY_MS
from .ingest.site_clock import HOUR_MS, WEEKDAYS, SiteClock, weekday_of
from .options import SummaryOptions
from .readers.base import Source, is_path, source_name
from .readers.data_frame import as_arrow
from .readers.registry import open_table
from .stages.segmentation import DWELL_STEPS, SECONDS
from .stops import DWELL, dwell_seconds
from .summary import open_pipeline
from .support import Support
from .visit_files import MAX_VISITS, column_for, has_keys
from .visit_spec import VisitSpec
from .visits import PERSON, Visits

CALENDAR = ("weekday", "hour", "date")
"""Attributes of a track that come from when it began, unless a column has that name."""
NO_CLOCK = SiteClock(None, is_dated=False)


class TimedVisits(NamedTuple):
    """Visits, and what is known of them beyond what a visits file keeps."""

    visits: Visits
    span: NDArray[np.int64] | None = None
    """(visits, 2) the milliseconds on the site's clock at which each began and ended."""
    clock: SiteClock = NO_CLOCK
    attribute: pa.Array | None = None
    """(tracks,) each track's value, as text, of a column that was asked for."""

    def journey_seconds(self) -> NDArray | None:
        """Return (tracks,) the time from each track's start to its end, if that is known."""
        if self.span is not None:
            ends = np.cumsum(lengths := self.visits.lengths)
            return (self.span[ends - 1, 1] - self.span[ends - lengths, 0]) / 1000
        if DWELL in self.visits.features:
            return np.bincount(self.visits.tracks, dwell_seconds(self.visits))
        return None


def time_visits(
    sources: Sequence[Source],
    options: SummaryOptions,
    spec: VisitSpec | None = None,
    *,
    by: str | None = None,
    on_site_clock: bool = True,
) -> TimedVisits:
    """Cut raw tracks into visits as `summarise` does, and read each track's value of `by`."""
    with db.scratch_database() as database:
        pipeline = open_pipeline(database, sources, options, spec)
        store, spec, tables, spans, n_visits = pipeline.store, pipeline.spec, [], [], 0
        columns = [_find_column(it.header, by, it.name, CALENDAR) for it in store.sources if by]
        for visits in pipeline:
            if (n_visits := n_visits + len(visits.first)) > MAX_VISITS:
                raise WayfoldError(f"There are over {MAX_VISITS:,} visits. Give fewer days.")
            names, cell_of = spec.name_cells(visits, store.floors)
            log_dwell = np.log(visits.measures[:, SECONDS].clip(min=1e-6))
            cells = pa.array(names).take(cell_of)
            tables.append(pa.table({"first": visits.first, "cell": cells, DWELL: log_dwell}))
            spans.append(store.began[visits.track, None] + 1000 * visits.span)
        table, span = pa.concat_tables(tables), np.concatenate(spans).round().astype(np.int64)
        is_first = table["first"].to_numpy()
        clock = NO_CLOCK
        if on_site_clock:
            clock = SiteClock.of(store, sources, options, spec.time_zone)
        local = span + (clock.local(span[:, 0]) - span[:, 0])[:, None]
        attribute = None
        if by and any(columns):
            middles = (span[is_first, 0] + span[np.roll(is_first, -1), 1]) // 2
            attribute = _attribute_of_trips(store, columns, pipeline.trips()[0], middles)
        elif by:
            attribute = _calendar(by.strip().casefold(), local[is_first, 0], clock)
    tracks = np.cumsum(is_first) - 1
    keys = {"track_id": tracks, "step": np.arange(len(tracks)) - np.flatnonzero(is_first)[tracks]}
    table = pa.table(keys | {"cell": table["cell"], DWELL: table[DWELL]})
    table = table.append_column(PERSON, [pipeline.people()[tracks]])
    tally = pipeline.tally()
    made = f"{counted(len(table), 'visit')}, in {counted(tracks[-1] + 1, 'track')}"
    log.info(f"{tally.fixes:,} fixes gave {made}.")
    tally.log_losses()
    pipeline.warn_if_end_zone_unused()
    support = Support(names_people=store.people is not None)
    exact = Visits(table, spec.with_found_places_among(), tally, support=support)
    return TimedVisits(exact, local, clock, attribute)


def dwell_warnings(timed: TimedVisits) -> list[str]:
    """Return a warning if the visits' lengths are unknown or rounded."""
    visits = timed.visits
    if DWELL not in visits.features:
        return [f"The visits have no {DWELL}, so no length is known. Give the raw tracks."]
    for step in sorted(DWELL_STEPS.values(), reverse=True) if timed.span is None else ():
        powers = visits.table[DWELL].to_numpy() / np.log(step)
        if np.allclose(powers, powers.round(), atol=1e-4):
            return [
                f"These visits round each dwell to a power of {step}, so lengths are rough. "
                "For exact ones, give the raw tracks."
            ]
    return []


def attribute_of_visits(source: Source, visits: Visits, by: str) -> pa.Array:
    """Return (tracks,) the value of a column on each track's first row that has one."""
    name = source_name(source)
    with db.scratch_database() as database, db.explain_read_errors(name):
        if is_path(source):
            rows = open_table(database, Path(source), has_keys)
        else:
            rows = database.from_arrow(as_arrow(source))
        value = f"nullif({db.label_sql(rows, str(_find_column(rows.columns, by, name)))}, '')"
        known = {column_for(column): column for column in rows.columns}
        step = f"try_cast({db.quote_name(known['step'])} AS DOUBLE)"
        track = db.quote_name(known["track_id"])
        values = rows.aggregate(f"{track}, arg_min({value}, {step})", track).to_arrow_table()
    ids = visits.table["track_id"].take(np.cumsum(visits.lengths) - 1)
    return values.column(1).take(pc.index_in(ids, values.column(0).cast(ids.type))).combine_chunks()


def _find_column(
    names: Sequence[str], by: str, source: str, also: Sequence[str] = ()
) -> str | None:
    """Return the column that `by` names, or None if it is one of `also`."""
    wanted = by.strip().casefold()
    column = next((name for name in names if name.casefold() == wanted), None)
    if column is None and wanted not in also:
        choices = ", ".join([*names, *also])[:500]
        raise WayfoldError(f"{source} has no column {by} for `by=`. Give one of: {choices}.")
    return column


def _attribute_of_trips(
    store: FixStore, columns: Sequence[str | None], tracks: NDArray, middles: NDArray
) -> pa.Array:
    """Return each trip's value: its track's only one, or else the latest one at the trip's middle.

    `columns` has the column's name in each source. A reused tag has a value for each of its trips.
    """
    labelled = [
        source.rows(f"nullif({db.label_sql(source.raw, column)}, '') AS attribute")
        .filter("fault = 0 AND attribute IS NOT NULL")
        .project("track, time, attribute")
        for source, column in zip(store.sources, columns, strict=True)
        if column
    ]
    names = pa.array(store.tracks).take(tracks)
    with db.explain_read_errors(store.sources[0].name):
        pairs = [rows.project("track, attribute").distinct().to_arrow_table() for rows in labelled]
        values = pa.concat_tables(pairs).group_by(["track", "attribute"]).aggregate([])
        if len(values["track"].unique()) == len(values):
            return values["attribute"].take(pc.index_in(names, values["track"])).combine_chunks()
        trips = pa.table({"trip": np.arange(len(names)), "track": names, "middle": middles})
        store.database.register("trips", trips)
        join = """SELECT trip, time, attribute FROM trips ASOF JOIN labelled
                  ON trips.track = labelled.track AND middle >= time"""
        latest = pa.concat_tables(pa.table(rows.query("labelled", join)) for rows in labelled)
    latest = latest.sort_by([("time", "descending")])
    return latest["attribute"].take(pc.index_in(trips["trip"], latest["trip"])).combine_chunks()


def _calendar(name: str, began: NDArray, clock: SiteClock) -> pa.Array:
    """Return one of `CALENDAR` for tracks that began at these milliseconds of the site's clock."""
    if name == "hour":
        return pa.array([f"{hour:02}:00" for hour in range(24)]).take(began % DAY_MS // HOUR_MS)
    if not clock.is_dated:
        raise WayfoldError(f"The times have no dates, so `by='{name}'` is unknown. Name a column.")
    if name == "weekday":
        return pa.array(WEEKDAYS).take(weekday_of(began // DAY_MS))
    return pa.array((began // DAY_MS).astype("datetime64[D]")).cast(pa.string())
