"""Local times over a change of the clocks, when an hour is repeated or skipped."""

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
from ..database import POSITION, Relation, aggregate_row

# What the time zone database says: the offset of an abbreviation, and when clocks change.

DAY = 86_400
PERIOD = 28 * DAY  # in which no zone changes its clocks twice

# Hours east of UTC. These are in use, although the database has another meaning or none for them.
_ALSO_MEANS = {
    "MEZ": [1],
    "MESZ": [2],
    "BST": [6],
    "AST": [3],
    "GST": [4],
    "ICT": [7],
    "SGT": [8],
    "BRT": [-3],
    "ART": [-3],
}


class Change(NamedTuple):
    """Of a zone's clocks. All are seconds."""

    moment: int  # since 1970 in UTC
    before: int  # east of UTC
    after: int


@cache
def _zone_names() -> list[str]:
    """Without abbreviations such as EST, which have no summer time."""
    return sorted(it for it in available_timezones() if "/" in it or it in ("UTC", "GMT"))


def zone_named(given: str) -> str:
    """The database's spelling of what was given to `time_zone=`."""
    names = {name.lower(): name for name in _zone_names()}
    if (typed := given.strip().lower().replace(" ", "_")) not in names:
        near = [it for it in names if it.endswith(f"/{typed}")] or get_close_matches(typed, names)
        example = names[near[0]] if near else "Europe/Helsinki or UTC"
        raise WayfoldError(f"`time_zone=` cannot be {given}. Give a name such as {example}.")
    return names[typed]


def offsets_of(abbreviation: str, year: int, zone: str | None) -> set[int]:
    """The seconds east of UTC that it can mean. `zone` settles the matter if it has one of them."""
    own = _clocks([zone], year) if zone else set()
    if named := {offset for name, offset in own if name == abbreviation}:
        return named
    offsets = {offset for name, offset in _all_clocks(year) if name == abbreviation}
    offsets |= {3600 * hours for hours in _ALSO_MEANS.get(abbreviation, [])}
    return offsets & {offset for _, offset in own} or offsets


def changes_near(moments: Iterable[float], zone: str | None) -> list[Change]:
    """The changes within some weeks of any of the moments, in that zone or else in any."""
    periods = {int(moment // PERIOD) for moment in moments if PERIOD < moment < 2**32}
    return sorted({change for period in periods for change in _changes_in(period, zone)})


@cache
def _changes_in(period: int, zone: str | None) -> set[Change]:
    changes, seconds = set(), range(period * PERIOD - DAY, (period + 1) * PERIOD + DAY)
    for name in [zone] if zone else _zone_names():
        before, after = _offset(name, seconds[0]), _offset(name, seconds[-1])
        if before != after:
            at = bisect_left(seconds, True, key=lambda it: _offset(name, it) == after)
            changes.add(Change(seconds[at], before, after))
    return changes


@cache
def _all_clocks(year: int) -> set[tuple[str, int]]:
    return _clocks(_zone_names(), year)


def _clocks(zones: list[str], year: int) -> set[tuple[str, int]]:
    """Their abbreviations and offsets, in winter and in summer."""
    moments = [datetime(year, month, 15, tzinfo=UTC).timestamp() for month in (1, 7, 12)]
    return {
        (str(datetime.fromtimestamp(moment, _zone(name)).tzname()).upper(), _offset(name, moment))
        for name in zones
        for moment in moments
    }


def _offset(zone: str, moment: float) -> int:
    offset = datetime.fromtimestamp(moment, _zone(zone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0


_zone = cache(ZoneInfo)  # its own cache holds only eight


AROUND = 3 * 3600  # seconds on either side of a change, which show how the tracks usually run
JITTER = 60  # seconds by which rows may be out of order for other reasons
ZIGZAG = 5  # fixes in a row that alternate between two paths


class LocalTimes(NamedTuple):
    """A source's rows, and SQL on them."""

    rows: Relation
    seconds: str  # on the database's clock, which takes a repeated time for the later one
    is_local: str  # whether a row's time names no zone of its own
    track: str
    east: str  # NULL if there are no coordinates
    north: str


class _Near(NamedTuple):
    """The rows around a change, in the source's order."""

    track: NDArray[np.uint64]
    time: NDArray[np.float64]
    place: NDArray[np.complex128]
    position: NDArray[np.int64]  # among all the rows

    def select(self, index: NDArray | slice) -> "_Near":
        return _Near._make(column[index] for column in self)


def check_no_change(times: LocalTimes, source: str) -> None:
    """For times in no known zone: stop if they repeat or skip an hour when some country does."""
    hours = _hours(times)
    changed = {(it.moment + it.before, it.moment + it.after) for it in changes_near(hours, None)}
    changed = {it for it in changed if _is_within(hours, min(it), max(it), skipped=it[0] < it[1])}
    near = _rows_near(times, [min(it) for it in changed])
    for old, new in sorted(changed):
        rows = near.select(np.abs(near.time - min(old, new)) < AROUND)
        if _repeats(rows, new, old) if new < old else _skips(rows, old, new):
            raise WayfoldError(
                f"In {source}, the times {'repeat' if new < old else 'skip'} the hour from "
                f"{_spelt(min(old, new))}, as local time does when the clocks change. Add "
                "`time_zone=` with their zone, such as Europe/London, or `time_zone='UTC'` if "
                "their clock did not change."
            )


def seconds_in_zone(times: LocalTimes, zone: str, source: str) -> str:
    """`times.seconds`, with the first pass through a repeated hour put before the second."""
    hours, seconds = _hours(times), times.seconds
    changes = [
        change
        for change in changes_near(hours, zone)
        if _is_within(hours, change.moment, change.moment + abs(change.after - change.before))
    ]
    near = _rows_near(times, [change.moment for change in changes])
    for change in changes:
        rows = near.select(np.abs(near.time - change.moment) < AROUND)
        if change.after < change.before:
            seconds += f" - {_first_pass_sql(rows, change, source)}"
        # The database moves a skipped time on by an hour, among the real times of that hour.
        elif _repeats(rows, change.moment, change.moment + change.after - change.before):
            raise WayfoldError(
                f"{source} has times in the hour from {_spelt(change.moment + change.before)}, "
                f"which the clocks of {zone} skipped. Give `time_zone=` the zone of the times, "
                "such as UTC."
            )
    return f"({seconds})"


def _hours(times: LocalTimes) -> NDArray[np.float64]:
    """The start of each half hour that has a row."""
    start = f"floor(({times.seconds}) / 1800) * 1800"
    (found,) = aggregate_row(times.rows.project(f"{start} AS start"), "list(DISTINCT start)")
    return np.array([it for it in found or [] if it is not None], dtype=float)


def _is_within(hours: NDArray, start: int, end: int, *, skipped: bool = False) -> bool:
    """Whether there are rows in the interval or, if it was `skipped`, only just around it."""
    has_rows = bool(((hours >= start) & (hours < end)).any())
    return not has_rows and {start - 1800, end} <= set(hours) if skipped else has_rows


def _rows_near(times: LocalTimes, moments: list[int]) -> _Near:
    is_near = " OR ".join(f"abs(time - {moment}) < {AROUND}" for moment in moments) or "false"
    place = f"coalesce({times.east}, 'nan') AS east, coalesce({times.north}, 'nan') AS north"
    chosen = f"hash({times.track}) AS track, {times.seconds} AS time, {place}"
    rows = times.rows.project(f"{chosen}, {POSITION}, {times.is_local} AS is_local")
    found = rows.filter(f"({is_near}) AND is_local").to_arrow_table()
    track, time, east, north, position = (found[at].to_numpy() for at in range(5))
    return _Near(track, time, east + 1j * north, position)


def _repeats(rows: _Near, start: int, end: int) -> bool:
    """Whether tracks pass through the interval twice, and show nothing like it at other times."""
    rows = rows.select(np.argsort(rows.track, kind="stable"))
    same, steps = rows.track[1:] == rows.track[:-1], np.diff(rows.time)
    direction = -1 if np.sign(steps[same]).sum() < 0 else 1  # some exports run backwards
    inside = (rows.time >= start) & (rows.time < end)
    goes_back = same & (direction * steps < -JITTER)
    within = (goes_back & inside[1:] & inside[:-1]).sum()
    tracks = len(np.unique(rows.track[inside]))
    in_order = same.sum() >= 4 * within and 4 * (goes_back.sum() - within) < within <= tracks
    return in_order or _interleaved(rows.select(np.lexsort((rows.time, rows.track))), start, end)


def _interleaved(rows: _Near, start: int, end: int) -> bool:
    """Whether rows in order of track and time hold two passes: equal times, or a zigzag."""
    inside, same = (rows.time >= start) & (rows.time < end), rows.track[1:] == rows.track[:-1]
    tied = np.append(same & (np.diff(rows.time) == 0), False)
    step, skip = np.abs(np.diff(rows.place)), np.abs(rows.place[2:] - rows.place[:-2])
    turns = same[1:] & same[:-1] & (skip > 0) & (10 * skip < step[1:])
    zigzags = np.convolve(np.append(turns, [False, False]), np.ones(ZIGZAG))[: len(tied)] == ZIGZAG
    return not inside.all() and any(
        signs[inside].sum() >= 3 and signs[inside].mean() > 10 * signs[~inside].mean()
        for signs in (tied, zigzags)
    )


def _skips(rows: _Near, start: int, end: int) -> bool:
    """Whether some track keeps its usual rate across the interval, if that took no time."""
    rows = rows.select(np.lexsort((rows.time, rows.track)))
    same, steps = rows.track[1:] == rows.track[:-1], np.diff(rows.time)
    across = same & (rows.time[:-1] < start) & (rows.time[1:] >= end)
    usual = steps[same & ~across & (steps > 0)]
    limit = 3 * np.median(usual) if len(usual) >= 3 else 0
    return limit < end - start and bool((steps[across] - (end - start) <= limit).any())


def _first_pass_sql(rows: _Near, change: Change, source: str) -> str:
    """The seconds to take off each row: the shift, 0, or NULL if its pass cannot be told."""
    shift = change.before - change.after
    start, end = change.moment, change.moment + shift
    rows = rows._replace(time=rows.time + shift * (rows.time < start))  # as the clock showed
    inside = (rows.time >= start) & (rows.time < end)
    # In a log of all tracks in order of time, even the shortest has its pass.
    is_first = _first_by_order(rows.time, inside, is_log=True)
    if is_first is None:
        is_first, order = np.zeros(len(inside)), np.argsort(rows.track, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(rows.track[order])) + 1):
            if inside[own].any():
                is_first[own] = _first_pass(rows.select(own), start, end)
    if count := np.isnan(is_first[inside]).sum():
        log.warning(
            f"In {source}, {count:,} times in the repeated hour from "
            f"{_spelt(start + change.after)} could be in either pass, and are not read."
        )
    # The two passes can hold identical rows, so only its position identifies a row.
    first, unknown = (
        f"{POSITION} IN (SELECT unnest('{rows.position[inside & it].tolist()}'::BIGINT[]))"
        for it in (is_first == 1, np.isnan(is_first))
    )
    return f"CASE WHEN {first} THEN {shift} WHEN {unknown} THEN NULL ELSE 0 END"


def _first_pass(rows: _Near, start: int, end: int) -> NDArray[np.float64]:
    """For each row of one track, whether it is before the change. NaN if that cannot be told."""
    inside = (rows.time >= start) & (rows.time < end)
    if (found := _first_by_order(rows.time, inside)) is not None:
        return found
    order = np.argsort(rows.time, kind="stable")
    rows, is_first = rows.select(order), np.empty(len(order))
    if _interleaved(rows, start, end):
        is_first[order] = _first_by_position(rows, inside[order], end - start)
        return is_first
    # One pass, or sparse fixes. The extra hour goes where the track was unseen the longest.
    edges = np.concatenate([[-np.inf], rows.time, [np.inf]])
    low, high = np.searchsorted(rows.time, [start, end])
    cut = high - np.diff(edges)[low : high + 1][::-1].argmax()
    is_first[order] = np.arange(len(order)) < cut
    return is_first


def _first_by_order(
    time: NDArray, inside: NDArray, *, is_log: bool = False
) -> NDArray[np.float64] | None:
    """The rows before the only step back in time, if that is within the repeated hour."""
    direction = -1 if np.sign(np.diff(time)).sum() < 0 else 1
    steps, inside = np.diff(time[::direction]), inside[::direction]
    back = np.flatnonzero(steps < -JITTER)
    if not len(back) and inside.sum() == 2 and not is_log:  # hourly fixes
        back = np.flatnonzero((steps == 0) & inside[1:])
    if len(back) != 1 or not inside[back[0] : back[0] + 2].all():
        return None
    return (np.arange(len(time)) <= back[0])[::direction].astype(float)


def _first_by_position(rows: _Near, inside: NDArray, shift: int) -> NDArray[np.float64]:
    """Give each fix to the nearer of two paths, and join those if no step is then too long."""
    seconds, metres = np.diff(rows.time), np.abs(np.diff(rows.place))
    usual = ~inside[1:] & ~inside[:-1] & (seconds > 0)
    reach, speed = (3 * it.max(initial=0) for it in (metres[usual], metres[usual] / seconds[usual]))

    def strain(metres: NDArray, seconds: NDArray) -> NDArray:
        """Steps as a share of the longest that are possible."""
        return np.abs(metres) / np.maximum(max(reach, 1e-12), speed * seconds)

    paths: tuple[list[int], list[int]] = [], []
    for at in np.flatnonzero(inside).tolist():
        costs = [1.0, 1.0]  # of beginning a path
        for number, path in enumerate(paths):
            if path:
                since = rows.time[at] - rows.time[path[-1]]
                step = rows.place[at] - rows.place[path[-1]]
                costs[number] = float(strain(step, since)) if since else np.inf
        paths[int(np.argmin(costs))].append(at)

    best, least_wait = np.full(len(inside), np.nan), np.inf
    for first in paths:
        is_first = np.arange(len(inside)) < inside.argmax()
        is_first[first] = True
        order = np.argsort(time := rows.time - shift * is_first, kind="stable")
        waits, touches = np.diff(time[order]), inside[order][1:] | inside[order][:-1]
        is_joined = (strain(np.diff(rows.place[order]), waits)[touches] <= 1).all()
        if is_joined and waits[touches].max() < least_wait:
            best, least_wait = is_first.astype(float), waits[touches].max()
    return best


def _spelt(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M}"
