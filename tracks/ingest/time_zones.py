"""Time zones, and local times across a change of the clocks.

Names, abbreviations and changes come from the IANA time zone database. When clocks go back, they
make two *passes* through the same hour. With a known zone, each row of that hour is assigned to a
pass: by the order of the rows if that shows it, and otherwise by which path its position continues.
With no zone, signs of a change are an error that asks for one.
"""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import ROW_NUMBER, Relation, aggregate_row

DAY_SECONDS = 86_400
PERIOD = 28 * DAY_SECONDS  # in which no zone changes its clocks twice

# Hours east of UTC. These are in use, although the database has another meaning or none for them.
_EXTRA_OFFSETS = dict(MEZ=1, MESZ=2, BST=6, AST=3, GST=4, ICT=7, SGT=8, BRT=-3, ART=-3)  # noqa: C408

_zone_info = cache(ZoneInfo)  # its own cache holds only eight


class ClockChange(NamedTuple):
    """A change of a zone's offset from UTC, as for daylight saving. All fields are seconds."""

    moment: int  # since 1970 in UTC
    before: int  # east of UTC
    after: int


def resolve_time_zone(given: str) -> str:
    """Return the database's spelling of what was given as `time_zone=`."""
    names = {name.lower(): name for name in _zone_names()}
    if (key := given.strip().lower().replace(" ", "_")) not in names:
        near = [name for name in names if name.endswith(f"/{key}")] or get_close_matches(key, names)
        example = names[near[0]] if near else "Europe/Helsinki or UTC"
        raise WayfoldError(f"`time_zone=` cannot be {given}. Give a name such as {example}.")
    return names[key]


def format_offset(seconds: int) -> str:
    """Return seconds east of UTC as text such as +05:30."""
    return f"{'-' if seconds < 0 else '+'}{abs(seconds) // 3600:02}:{abs(seconds) // 60 % 60:02}"


def abbreviation_offsets(abbreviation: str, year: int, zone: str | None) -> set[int]:
    """Return the seconds east of UTC that it can mean. If `zone` uses some of them, only those."""
    local = _abbreviations(year, zone) if zone else set()
    if offsets := {offset for name, offset in local if name == abbreviation}:
        return offsets
    offsets = {offset for name, offset in _abbreviations(year, None) if name == abbreviation}
    if abbreviation in _EXTRA_OFFSETS:
        offsets.add(3600 * _EXTRA_OFFSETS[abbreviation])
    return offsets & {offset for _, offset in local} or offsets


def clock_changes_near(moments: Iterable[float], zone: str | None) -> list[ClockChange]:
    """Return the changes within some weeks of any of the moments, in that zone or else in any."""
    periods = {int(moment // PERIOD) for moment in moments if PERIOD < moment < 2**32}
    return sorted({change for period in periods for change in _changes_in(period, zone)})


@cache
def _zone_names() -> list[str]:
    """Return the zones' names, without abbreviations such as EST, which have no summer time."""
    return sorted(name for name in available_timezones() if "/" in name or name in ("UTC", "GMT"))


@cache
def _changes_in(period: int, zone: str | None) -> set[ClockChange]:
    changes = set()
    seconds = range(period * PERIOD - DAY_SECONDS, (period + 1) * PERIOD + DAY_SECONDS)
    for name in [zone] if zone else _zone_names():
        before, after = _offset(name, seconds[0]), _offset(name, seconds[-1])
        if before != after:
            index = bisect_left(seconds, True, key=lambda second: _offset(name, second) == after)
            changes.add(ClockChange(seconds[index], before, after))
    return changes


@cache
def _abbreviations(year: int, zone: str | None) -> set[tuple[str, int]]:
    """Return the abbreviations and offsets, in winter and summer, of that zone or else of all."""
    moments = [datetime(year, month, 15, tzinfo=UTC).timestamp() for month in (1, 7, 12)]
    return {
        (str(datetime.fromtimestamp(t, _zone_info(name)).tzname()).upper(), _offset(name, t))
        for name in ([zone] if zone else _zone_names())
        for t in moments
    }


def _offset(zone: str, moment: float) -> int:
    offset = datetime.fromtimestamp(moment, _zone_info(zone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0


CONTEXT_SECONDS = 3 * 3600  # on either side of a change, which show how the tracks usually run
JITTER_SECONDS = 60  # by which rows may be out of order for other reasons
ZIGZAG_FIXES = 5  # in a row that alternate between two paths


class LocalTimes(NamedTuple):
    """A source's rows, and SQL expressions on them."""

    rows: Relation
    seconds: str  # in the database's zone, which takes a repeated time for the second pass
    is_local: str  # whether a row's time names no zone of its own
    track: str
    east: str  # NULL if there are no coordinates
    north: str


class _NearbyRows(NamedTuple):
    """The rows around a change, at first in the source's order. Arrays have shape (n_rows,)."""

    track: NDArray[np.uint64]
    time: NDArray[np.float64]
    position: NDArray[np.complex128]  # x + iy
    row_number: NDArray[np.int64]  # in the source

    def select(self, index: NDArray | slice) -> "_NearbyRows":
        return _NearbyRows._make(column[index] for column in self)


def check_no_clock_change(times: LocalTimes, source: str) -> None:
    """Raise an error if times in no known zone repeat or skip an hour when some country does."""
    occupied = _occupied_half_hours(times)
    jumps = {(c.moment + c.before, c.moment + c.after) for c in clock_changes_near(occupied, None)}
    jumps = {j for j in jumps if _covers(occupied, min(j), max(j), skipped=j[0] < j[1])}
    nearby = _read_nearby_rows(times, [min(jump) for jump in jumps])
    for old, new in sorted(jumps):
        rows = nearby.select(np.abs(nearby.time - min(old, new)) < CONTEXT_SECONDS)
        if _repeats(rows, new, old) if new < old else _skips(rows, old, new):
            raise WayfoldError(
                f"In {source}, the times {'repeat' if new < old else 'skip'} the hour from "
                f"{_format_time(min(old, new))}, as local time does when the clocks change. Add "
                "`time_zone=` with their zone, such as Europe/London, or `time_zone='UTC'` if "
                "their clock did not change."
            )


def seconds_in_zone_sql(times: LocalTimes, zone: str, source: str) -> str:
    """Return `times.seconds`, with the first pass through a repeated hour put before the second."""
    occupied, seconds = _occupied_half_hours(times), times.seconds
    near = clock_changes_near(occupied, zone)
    changes = [c for c in near if _covers(occupied, c.moment, c.moment + abs(c.after - c.before))]
    nearby = _read_nearby_rows(times, [change.moment for change in changes])
    for change in changes:
        rows = nearby.select(np.abs(nearby.time - change.moment) < CONTEXT_SECONDS)
        if change.after < change.before:
            seconds += f" - {_first_pass_shift_sql(rows, change, source)}"
        # The database moves a skipped time on by an hour, among the real times of that hour.
        elif _repeats(rows, change.moment, change.moment + change.after - change.before):
            start = _format_time(change.moment + change.before)
            raise WayfoldError(
                f"{source} has times in the hour from {start}, which the clocks of {zone} "
                "skipped. Give `time_zone=` the zone of the times, such as UTC."
            )
    return f"({seconds})"


def _occupied_half_hours(times: LocalTimes) -> NDArray[np.float64]:
    """Return the start of each half hour that has a row."""
    start = f"floor(({times.seconds}) / 1800) * 1800"
    (starts,) = aggregate_row(times.rows.project(f"{start} AS start"), "list(DISTINCT start)")
    return np.array([value for value in starts or [] if value is not None], dtype=float)


def _covers(occupied: NDArray, start: int, end: int, *, skipped: bool = False) -> bool:
    """Return whether there are rows in the interval or, if it was `skipped`, just around it."""
    has_rows = bool(((occupied >= start) & (occupied < end)).any())
    return not has_rows and {start - 1800, end} <= set(occupied) if skipped else has_rows


def _read_nearby_rows(times: LocalTimes, moments: list[int]) -> _NearbyRows:
    is_near = " OR ".join(f"abs(time - {t}) < {CONTEXT_SECONDS}" for t in moments) or "false"
    rows = times.rows.project(
        f"""hash({times.track}) AS track, {times.seconds} AS time,
            coalesce({times.east}, 'nan') AS east, coalesce({times.north}, 'nan') AS north,
            {ROW_NUMBER}, {times.is_local} AS is_local"""
    )
    table = rows.filter(f"({is_near}) AND is_local").to_arrow_table()
    track, time, east, north, row_number = (table[i].to_numpy() for i in range(5))
    return _NearbyRows(track, time, east + 1j * north, row_number)


def _repeats(rows: _NearbyRows, start: int, end: int) -> bool:
    """Return whether tracks pass through the interval twice, and do nothing like it elsewhere."""
    rows = rows.select(np.argsort(rows.track, kind="stable"))
    same, steps = rows.track[1:] == rows.track[:-1], np.diff(rows.time)
    direction = -1 if np.sign(steps[same]).sum() < 0 else 1  # some exports run backwards
    inside = (rows.time >= start) & (rows.time < end)
    goes_back = same & (direction * steps < -JITTER_SECONDS)
    n_back = (goes_back & inside[1:] & inside[:-1]).sum()
    n_tracks = len(np.unique(rows.track[inside]))
    by_order = same.sum() >= 4 * n_back and 4 * (goes_back.sum() - n_back) < n_back <= n_tracks
    return by_order or _interleaved(rows.select(np.lexsort((rows.time, rows.track))), start, end)


def _interleaved(rows: _NearbyRows, start: int, end: int) -> bool:
    """Return whether rows sorted by track and time mix two passes: equal times, or a zigzag."""
    inside, same = (rows.time >= start) & (rows.time < end), rows.track[1:] == rows.track[:-1]
    tied = np.append(same & (np.diff(rows.time) == 0), False)
    step, two_steps = np.abs(np.diff(rows.position)), np.abs(rows.position[2:] - rows.position[:-2])
    reverses = same[1:] & same[:-1] & (two_steps > 0) & (10 * two_steps < step[1:])
    n_reversals = np.convolve(np.append(reverses, [False, False]), np.ones(ZIGZAG_FIXES))
    return not inside.all() and any(
        signs[inside].sum() >= 3 and signs[inside].mean() > 10 * signs[~inside].mean()
        for signs in (tied, n_reversals[: len(tied)] == ZIGZAG_FIXES)
    )


def _skips(rows: _NearbyRows, start: int, end: int) -> bool:
    """Return whether some track keeps its usual rate across the interval, if that took no time."""
    rows = rows.select(np.lexsort((rows.time, rows.track)))
    same, steps = rows.track[1:] == rows.track[:-1], np.diff(rows.time)
    across = same & (rows.time[:-1] < start) & (rows.time[1:] >= end)
    usual = steps[same & ~across & (steps > 0)]
    limit = 3 * np.median(usual) if len(usual) >= 3 else 0
    return limit < end - start and bool((steps[across] - (end - start) <= limit).any())


def _first_pass_shift_sql(rows: _NearbyRows, change: ClockChange, source: str) -> str:
    """Return SQL for the seconds to subtract: the shift in the first pass, or NULL if unknown."""
    shift = change.before - change.after
    start, end = change.moment, change.moment + shift
    rows = rows._replace(time=rows.time + shift * (rows.time < start))  # as the clock showed
    inside = (rows.time >= start) & (rows.time < end)
    # A log of all the tracks in order of time shows the pass of even the shortest.
    is_first = _first_pass_by_order(rows.time, inside, is_log=True)
    if is_first is None:
        is_first, order = np.zeros(len(inside)), np.argsort(rows.track, kind="stable")
        for track_rows in np.split(order, np.flatnonzero(np.diff(rows.track[order])) + 1):
            if inside[track_rows].any():
                is_first[track_rows] = _first_pass_of_track(rows.select(track_rows), start, end)
    if count := np.isnan(is_first[inside]).sum():
        log.warning(
            f"In {source}, {count:,} times in the repeated hour from "
            f"{_format_time(start + change.after)} could be in either pass, and are not read."
        )
    # The two passes can hold identical rows, so only its number identifies a row.
    first, unknown = (
        f"{ROW_NUMBER} IN (SELECT unnest('{rows.row_number[inside & mask].tolist()}'::BIGINT[]))"
        for mask in (is_first == 1, np.isnan(is_first))
    )
    return f"CASE WHEN {first} THEN {shift} WHEN {unknown} THEN NULL ELSE 0 END"


def _first_pass_of_track(rows: _NearbyRows, start: int, end: int) -> NDArray[np.float64]:
    """Return, for each row of one track, 1 if it is before the change, 0 if after, or NaN."""
    inside = (rows.time >= start) & (rows.time < end)
    if (by_order := _first_pass_by_order(rows.time, inside)) is not None:
        return by_order
    order = np.argsort(rows.time, kind="stable")
    rows, is_first = rows.select(order), np.empty(len(order))
    if _interleaved(rows, start, end):
        is_first[order] = _first_pass_by_position(rows, inside[order], end - start)
        return is_first
    # There is one pass, or the fixes are sparse. The extra hour goes in the track's longest gap.
    edges = np.concatenate([[-np.inf], rows.time, [np.inf]])
    low, high = np.searchsorted(rows.time, [start, end])
    n_first = high - np.diff(edges)[low : high + 1][::-1].argmax()
    is_first[order] = np.arange(len(order)) < n_first
    return is_first


def _first_pass_by_order(
    time: NDArray, inside: NDArray, *, is_log: bool = False
) -> NDArray[np.float64] | None:
    """Mark the rows before the only step back in time, if that is within the repeated hour."""
    direction = -1 if np.sign(np.diff(time)).sum() < 0 else 1
    steps, inside = np.diff(time[::direction]), inside[::direction]
    back = np.flatnonzero(steps < -JITTER_SECONDS)
    if not len(back) and inside.sum() == 2 and not is_log:  # hourly fixes
        back = np.flatnonzero((steps == 0) & inside[1:])
    if len(back) != 1 or not inside[back[0] : back[0] + 2].all():
        return None
    return (np.arange(len(time)) <= back[0])[::direction].astype(float)


def _first_pass_by_position(rows: _NearbyRows, inside: NDArray, shift: int) -> NDArray[np.float64]:
    """Assign each fix of the hour to the nearer of two paths, and mark the path that comes first.

    That is the one which leaves no step too long, or else the shorter gap. NaN if neither fits.
    """
    seconds, metres = np.diff(rows.time), np.abs(np.diff(rows.position))
    usual = ~inside[1:] & ~inside[:-1] & (seconds > 0)
    max_step = 3 * metres[usual].max(initial=0)
    max_speed = 3 * (metres[usual] / seconds[usual]).max(initial=0)

    def relative_length(steps: NDArray, durations: NDArray) -> NDArray:
        """Return the steps as a share of the longest that are plausible."""
        return np.abs(steps) / np.maximum(max(max_step, 1e-12), max_speed * durations)

    paths: tuple[list[int], list[int]] = [], []
    for row in np.flatnonzero(inside).tolist():
        costs = [1.0, 1.0]  # of beginning a path
        for number, path in enumerate(paths):
            if path:
                elapsed = rows.time[row] - rows.time[path[-1]]
                step = rows.position[row] - rows.position[path[-1]]
                costs[number] = float(relative_length(step, elapsed)) if elapsed else np.inf
        paths[int(np.argmin(costs))].append(row)

    best, best_gap = np.full(len(inside), np.nan), np.inf
    for first_path in paths:
        is_first = np.arange(len(inside)) < inside.argmax()
        is_first[first_path] = True
        order = np.argsort(time := rows.time - shift * is_first, kind="stable")
        gaps, affected = np.diff(time[order]), inside[order][1:] | inside[order][:-1]
        is_continuous = (relative_length(np.diff(rows.position[order]), gaps)[affected] <= 1).all()
        if is_continuous and gaps[affected].max() < best_gap:
            best, best_gap = is_first.astype(float), gaps[affected].max()
    return best


def _format_time(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"
