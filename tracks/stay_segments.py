"""Rows that are stays, as fixes: one where a place begins to be held, and one where that ends.

Where rows overlap in time the shortest holds, so an inner zone interrupts the zone around it.
"""

import heapq
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from .cleaning import BETWEEN_STAYS, OUTSIDE, Pieces
from .fixes import Fixes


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
