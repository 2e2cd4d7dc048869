"""Rows that are stays, as fixes: one where a place begins to be held, and one where that ends.

Where rows overlap in time the shortest holds, so an inner zone interrupts the zone around it.
"""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..ingest.fixes import Fixes
from .cleaning import BETWEEN_STAYS, OUTSIDE, Pieces

# Stays: time spent near one point, whether the fixes go on or the device falls silent.

GRACE = 0.1  # of a stay's least length: stray fixes for this long do not end it


class Stays(NamedTuple):
    """One entry per stay, in order."""

    first: NDArray[np.int64]  # fix
    last: NDArray[np.int64]
    seconds: NDArray[np.float64]
    silent: NDArray[np.bool_]  # whether a gap in time is itself long enough for a stay


@kernel
def still_since(
    fixes: Fixes, begins: NDArray, radius: float, resume_radius: float, stay: float
) -> NDArray:
    """For each fix, the fix since which the track has kept near one point, from the past alone."""
    since = np.empty(len(begins), dtype=np.int64)
    # The halt so far, and a rival that begins where the track strays from it.
    first, last = np.zeros(2, np.int64), np.zeros(2, np.int64)
    x, y, count = np.zeros(2), np.zeros(2), np.zeros(2)
    for at in range(len(begins)):
        silent = fixes.time[at] - fixes.time[at - 1] > stay
        reach = resume_radius if silent else radius
        if begins[at]:
            count[0] = count[1] = 0
        own = -1
        for halt in (1, 0):
            near = (fixes.x[at] - x[halt]) ** 2 + (fixes.y[at] - y[halt]) ** 2 <= reach**2
            if count[halt] and near and fixes.floor[at] == fixes.floor[first[halt]]:
                own = halt
        if own < 0:
            own = 1 if count[0] else 0
            first[own], count[own], x[own], y[own] = at, 0, 0.0, 0.0
        last[own], count[own] = at, count[own] + 1
        x[own] += (fixes.x[at] - x[own]) / count[own]
        y[own] += (fixes.y[at] - y[own]) / count[own]
        since[at] = first[own]
        held = fixes.time[last[0]] - fixes.time[first[0]]
        strayed = fixes.time[at] - fixes.time[last[0]]
        if own and strayed <= min(held, GRACE * stay):
            continue
        first[0], last[0], x[0], y[0], count[0] = first[own], last[own], x[own], y[own], count[own]
        count[1] = 0
    return since


def find_stays(time: NDArray, since: NDArray, stay: float) -> Stays:
    """The halts that lasted for over `stay` seconds."""
    long = np.flatnonzero(time - time[since] > stay)
    last = long[np.diff(since[long], append=-1) != 0]
    first = since[last]
    gaps = np.cumsum(np.diff(time, prepend=0) > stay)
    return Stays(first, last, time[last] - time[first], gaps[last] > gaps[first])


def split_stays(
    stays: Fixes,
    inside: NDArray,
    absence: float,
    floor_seconds: NDArray | None,
    dropped: Counter[str],
) -> tuple[Pieces, NDArray[np.int64]]:
    """The pieces of the stays that are `inside` the window, and the row behind each fix.

    Of two zones with the same start and end, the inner is the one with fewer `floor_seconds`.
    """
    sizes = np.zeros(len(inside)) if floor_seconds is None else floor_seconds[stays.floor]
    rows, starts, ends = _segments(stays, sizes)
    outside_before = np.cumsum(~inside[rows])[kept := inside[rows]]
    rows, starts, ends = rows[kept], starts[kept], ends[kept]
    firsts = np.unique(rows, return_index=True)[1]
    dropped["outside_window"] += int(np.count_nonzero(~inside))
    dropped["overlapped"] += int(np.count_nonzero(inside)) - len(firsts)

    time = np.column_stack([starts, ends]).ravel()
    fixes = stays.select(rows.repeat(2))._replace(time=time, end=np.zeros(0))
    lost, counts = np.zeros((2, len(time)), np.int8)
    lost[::2] = np.where(np.diff(outside_before, prepend=0), OUTSIDE, BETWEEN_STAYS)
    counts[2 * firsts] = 1
    begins = np.diff(fixes.track, prepend=-1) != 0
    begins[2::2] |= starts[1:] - ends[:-1] > absence
    return Pieces(fixes, begins, lost, counts), rows.repeat(2)


def without_time_between(pieces: Pieces) -> Fixes:
    """The fixes on a clock that stops between two stays."""
    steps = np.diff(pieces.fixes.time, prepend=0) * (pieces.lost == 0)
    return pieces.fixes._replace(time=np.cumsum(steps))


@kernel
def _segments(stays: Fixes, size: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The row, start and end of each time during which one row holds, in order."""
    track, time, end = stays.track, stays.time, stays.end
    rows = np.empty(2 * len(time), np.int64)
    starts, ends = np.empty(len(rows)), np.empty(len(rows))
    begun = [(0.0, 0.0, 0.0, 0) for _ in range(0)]  # a heap, typed for numba
    count = 0
    for at in range(len(time)):
        length = np.round(end[at] - time[at], 3)
        heapq.heappush(begun, (length, -time[at], size[at], at))
        goes_on = at + 1 < len(time) and track[at + 1] == track[at]
        now, until = time[at], time[at + 1] if goes_on else np.inf
        while begun and now < until:
            row = begun[0][3]
            if end[row] > now or time[row] == end[row]:
                if not (count and rows[count - 1] == row):
                    rows[count], starts[count], count = row, now, count + 1
                now = ends[count - 1] = min(end[row], until)
            if end[row] <= now:
                heapq.heappop(begun)
    return rows[:count], starts[:count], ends[:count]
