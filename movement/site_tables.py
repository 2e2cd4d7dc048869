"""The tables of `wayfold describe`. Each has only the rows that the gate allows.

Time in cells, journeys and occupancy count every visit. Flows and routes count only the stops.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.privacy.gate import Gate, count_distinct
from ..core.errors import WayfoldError
from ..tracks.ingest.site_clock import HOUR_MS, WEEKDAYS, weekday_of
from ..tracks.stops import (
    DWELL,
    StopRule,
    dwell_seconds,
    find_stops,
    group_cells,
    is_skipped,
    join_stays,
)
from ..tracks.timed_visits import TimedVisits
from ..tracks.visits import PERSON

MAX_ROUTES = 1000
MAX_HOURS = 100_000_000  # that the visits may add up to, since each is counted by itself
N_BINS = 12  # of the histogram of journeys, at most
_BIN_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21_600, 86_400)


class SiteRows(NamedTuple):
    """N visits of whole tracks, as arrays. Tracks are numbered from 0, in ascending order."""

    names: pa.Array  # of the cells, after grouping
    gate: Gate
    cell: NDArray  # (N,)
    track: NDArray  # (N,)
    seconds: NDArray  # (N,) NaN if the visits have no dwell
    journey: NDArray  # (N,) the seconds of the visit's whole track, or NaN
    begins_stay: NDArray  # (N,) False where a stay goes on, or for flicker within it
    begins_stop: NDArray  # (N,) likewise, and False for what is passed over
    is_skipped: NDArray  # (N,)
    person: NDArray  # (N,) this and the next are empty unless the visits have clock times
    span: NDArray  # (N, 2)

    @classmethod
    def of(cls, timed: TimedVisits, rule: StopRule, gate: Gate) -> Self:
        visits, journeys, span = timed.visits, timed.journey_seconds(), timed.span
        grouped, tracks = group_cells(visits, rule.group), visits.tracks
        names, cells = grouped.numbered_cells()
        unknown = np.full(len(cells), np.nan)
        return cls(
            names,
            gate,
            cells,
            tracks,
            seconds=dwell_seconds(visits) if DWELL in visits.features else unknown,
            journey=unknown if journeys is None else journeys[tracks],
            begins_stay=join_stays(visits, rule).begins(),
            begins_stop=find_stops(visits, rule).begins(),
            is_skipped=is_skipped(grouped, rule.skip),
            person=np.zeros(0) if span is None else visits.table[PERSON].to_numpy(),
            span=np.zeros((0, 2)) if span is None else span,
        )

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return some of the rows, with their tracks numbered afresh."""
        arrays = (column[keep] if len(column) else column for column in self[2:])
        rows = type(self)(self.names, self.gate.select(keep), *arrays)
        return rows._replace(track=np.cumsum(rows.is_first) - 1)

    @property
    def is_first(self) -> NDArray[np.bool_]:
        return np.diff(self.track, prepend=-1) != 0

    @property
    def is_last(self) -> NDArray[np.bool_]:
        return np.roll(self.is_first, -1)

    @property
    def n_tracks(self) -> int:
        return int(self.track.max(initial=-1)) + 1


def cell_table(rows: SiteRows) -> pa.Table:
    """Return who gets to each cell, and for how long. The most time comes first."""
    n_cells, n_tracks = len(rows.names), rows.n_tracks
    pairs, pair_of = np.unique(rows.cell * np.int64(n_tracks) + rows.track, return_inverse=True)
    cell, seconds = pairs // n_tracks, np.bincount(pair_of, rows.seconds)
    tracks, people = np.bincount(cell, minlength=n_cells), rows.gate.count(rows.cell, n_cells)
    total = np.bincount(cell, seconds, n_cells)
    columns = {"cell": rows.names, "tracks": tracks, "total_seconds": total}
    columns |= _median_and_p90(seconds, cell, n_cells)
    columns |= {"people": people, "reach": tracks / n_tracks, "time_share": total / total.sum()}
    columns["stays"] = np.bincount(rows.cell[rows.begins_stay], minlength=n_cells)
    return _ranked(columns, rows.gate.is_enough(people), tracks if np.isnan(total).any() else total)


def flow_table(rows: SiteRows) -> pa.Table:
    """Return each move from one stop to the next, the commonest first. Null is for leaving."""
    stops, leaves = rows.select(rows.begins_stop), len(rows.names)
    following = np.where(stops.is_last, leaves, np.roll(stops.cell, -1))
    keys, move = np.unique(stops.cell * np.int64(leaves + 1) + following, return_inverse=True)
    (cell, next_cell), counts = np.divmod(keys, leaves + 1), np.bincount(move)
    columns = {"cell": rows.names.take(cell)}
    columns["next_cell"] = rows.names.take(pa.array(next_cell, mask=next_cell == leaves))
    columns |= {"count": counts, "share": counts / np.bincount(stops.cell)[cell]}
    columns["tracks"] = count_distinct(move, stops.track)
    return _ranked(columns, stops.gate.allowed_items(move, len(keys)), counts)


def entry_table(rows: SiteRows) -> pa.Table:
    """Return each pair of a first and a last cell that is not skipped, the commonest first."""
    kept, n_cells = rows.select(~rows.is_skipped), np.int64(len(rows.names))
    pairs = kept.cell[kept.is_first] * n_cells + kept.cell[kept.is_last]
    keys, pair_of_track = np.unique(pairs, return_inverse=True)
    ends = {"entry": rows.names.take(keys // n_cells), "exit": rows.names.take(keys % n_cells)}
    return _by_kind_of_track(kept, pair_of_track, ends, rows.n_tracks)


def route_table(rows: SiteRows) -> pa.Table:
    """Return the commonest whole routes, each as a list of its stops."""
    stops, number_of = rows.select(rows.begins_stop), dict[bytes, int]()
    edges = np.append(np.flatnonzero(stops.is_first), len(stops.cell))
    routes = [stops.cell[start:end].tobytes() for start, end in pairwise(edges)]
    route_of_track = np.array([number_of.setdefault(it, len(number_of)) for it in routes], int)
    cells = np.frombuffer(b"".join(number_of), stops.cell.dtype)
    offsets = np.cumsum([0, *map(len, number_of)]) // stops.cell.itemsize
    lists = pa.ListArray.from_arrays(offsets.astype(np.int32), rows.names.take(cells))
    return _by_kind_of_track(stops, route_of_track, {"route": lists}, rows.n_tracks)[:MAX_ROUTES]


def journey_table(rows: SiteRows) -> pa.Table:
    """Return a histogram of the journeys' lengths. Its last bin has no upper end."""
    known = rows.select(np.isfinite(rows.journey))
    longest = np.quantile(known.journey[known.is_first], 0.98) if known.n_tracks else 0
    width = next((it for it in _BIN_SECONDS if it * N_BINS > longest), longest // N_BINS + 1)
    bins, edges = (known.journey // width).clip(max=N_BINS).astype(int), np.arange(N_BINS + 2.0)
    tracks = np.bincount(bins[known.is_first], minlength=N_BINS + 1)
    edges[-1] = np.nan
    columns = {"from_seconds": width * edges[:-1], "to_seconds": width * edges[1:]}
    columns |= {"tracks": tracks, "share": tracks / rows.n_tracks}
    return _ranked(columns, known.gate.allowed_items(bins, N_BINS + 1), -edges[:-1])


def open_days(rows: SiteRows) -> NDArray[np.int64]:
    """Return (7,) on how many days of each weekday anybody was there."""
    if not len(rows.span):
        return np.zeros(7, np.int64)
    hours = _by_hour(_track_spans(rows))[1]
    return np.bincount(weekday_of(np.unique(hours // 24)), minlength=7)


def occupancy_table(rows: SiteRows, days: NDArray, *, is_dated: bool) -> pa.Table:
    """Return the mean number of tracks `present` in each hour, over the (7,) `days`.

    A null `cell` is the whole site, and a null `weekday` is all the days.
    """
    site, firsts = len(rows.names), np.flatnonzero(rows.is_first)
    spans = np.vstack([rows.span, _track_spans(rows)])
    # A visit of several rows may have time between them, which is not spent in its cell.
    density = (1000 * rows.seconds / np.diff(rows.span)[:, 0].clip(min=1)).clip(max=1)
    row, hours, shares = _by_hour(spans)
    shares *= np.append(density, np.ones(len(firsts)))[row]
    cell = np.append(rows.cell, np.full(len(firsts), site))[row]
    people = np.append(rows.person, rows.person[firsts])[row]
    gate = replace(rows.gate, sources=Gate.of(people, 1).sources)

    tables, every_day = [], len(WEEKDAYS)
    groupings = [np.full(len(row), every_day)]
    if is_dated:
        groupings.append(weekday_of(hours // 24))
    for weekday in groupings:
        keys, slot = np.unique((cell * 8 + weekday) * 24 + hours % 24, return_inverse=True)
        of_cell, of_day = keys // 24 // 8, keys // 24 % 8
        columns = {"cell": rows.names.take(pa.array(of_cell, mask=of_cell == site))}
        columns["weekday"] = pa.array(WEEKDAYS).take(pa.array(of_day, mask=of_day == every_day))
        columns["hour"] = keys % 24
        columns["present"] = np.bincount(slot, shares) / np.append(days, days.sum())[of_day]
        tables.append(pa.table(columns).filter(gate.allowed_items(slot, len(keys))))
    return pa.concat_tables(tables)


def _by_kind_of_track(rows: SiteRows, kinds: NDArray, keys: dict, n_tracks: int) -> pa.Table:
    """Return the tracks of each kind and their journeys. `kinds` is (tracks,), from 0."""
    tracks = np.bincount(kinds)
    columns = keys | {"tracks": tracks, "share": tracks / n_tracks}
    columns |= _median_and_p90(rows.journey[rows.is_first], kinds, len(tracks))
    return _ranked(columns, rows.gate.allowed_items(kinds[rows.track], len(tracks)), tracks)


def _median_and_p90(seconds: NDArray, groups: NDArray, size: int) -> dict[str, NDArray]:
    """Return each group's quantiles, interpolated as NumPy's are."""
    ordered = np.append(seconds[np.lexsort((seconds, groups))], 0)
    counts = np.bincount(groups, minlength=size)
    starts, index = np.cumsum(counts) - counts, np.arange(len(ordered))
    return {
        name: np.interp(starts + share * (counts - 1), index, ordered)
        for name, share in (("median_seconds", 0.5), ("p90_seconds", 0.9))
    }


def _ranked(columns: dict, allowed: NDArray, size: NDArray) -> pa.Table:
    """Return the allowed rows, the largest first. NaN becomes null."""
    order = np.argsort(-size, kind="stable")
    arrays = {name: pa.array(column, from_pandas=True) for name, column in columns.items()}
    return pa.table(arrays).take(order[allowed[order]])


def _track_spans(rows: SiteRows) -> NDArray:
    return np.column_stack([rows.span[rows.is_first, 0], rows.span[rows.is_last, 1]])


def _by_hour(spans: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Cut (n, 2) spans at every full hour. Return each part's span, hour and share of that hour."""
    first = spans[:, 0] // HOUR_MS
    counts = ((spans[:, 1] - 1) // HOUR_MS - first).clip(min=0) + 1
    if counts.sum() > MAX_HOURS:
        raise WayfoldError(f"The visits touch over {MAX_HOURS:,} hours. Give fewer days.")
    row = np.repeat(np.arange(len(spans)), counts)
    hours = first[row] + np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    inside = (spans[row] / HOUR_MS - hours[:, None]).clip(0, 1)
    return row, hours, inside[:, 1] - inside[:, 0]
