"""Cleans input whose rows are stays, with a start and an end.

Each stay becomes two fixes, one at its start and one at its end. Where rows overlap in time the
shortest one wins, so a stay in an inner zone interrupts the stay in the zone around it.
"""

import heapq
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..geometry.window import Box
from ..ingest.fixes import Fixes
from .cleaning import is_inside
from .lost_time import BETWEEN_STAYS, OUTSIDE
from .stage import Pieces, StreamState


@dataclass
class SplitStays:
    """Applies `split_stays` to each batch. `window` is None for stays that name their zones."""

    window: Box | None
    absence: float
    floor_seconds: NDArray | None

    def step(self, state: StreamState, stays: Fixes) -> Pieces:
        inside = is_inside(stays, self.window) if self.window else np.ones(len(stays.time), bool)
        pieces, _ = split_stays(stays, inside, self.absence, self.floor_seconds, state.dropped)
        state.lost_time.record_inside(pieces.fixes)
        return pieces


class SkipTimeBetweenStays:
    """Applies `without_time_between`, so that the time between two stays is nobody's dwell.

    The fixes keep their true times in `end`.
    """

    def step(self, state: StreamState, pieces: Pieces) -> Pieces:
        return pieces._replace(fixes=without_time_between(pieces)._replace(end=pieces.fixes.time))


def split_stays(
    stays: Fixes,
    inside: NDArray,
    absence: float,
    floor_seconds: NDArray | None,
    dropped: Counter[str],
) -> tuple[Pieces, NDArray[np.int64]]:
    """Turn the stays that are `inside` the window into pieces, and return each fix's row too.

    Over `absence` seconds between two stays begin a new piece. `floor_seconds` is the total time
    spent in each zone: of two zones with the same start and end, the one with less is the inner.
    """
    zone_sizes = np.zeros(len(inside)) if floor_seconds is None else floor_seconds[stays.floor]
    rows, starts, ends = _resolve_overlaps(stays, zone_sizes)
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
    return Pieces(fixes, begins, lost, counts, np.zeros_like(begins)), rows.repeat(2)


def without_time_between(pieces: Pieces) -> Fixes:
    """Return the fixes on a clock that stops between two stays."""
    steps = np.diff(pieces.fixes.time, prepend=0) * (pieces.lost == 0)
    return pieces.fixes._replace(time=np.cumsum(steps))


@kernel
def _resolve_overlaps(stays: Fixes, zone_sizes: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the row, start and end of each interval in which one row wins, in order of time."""
    track, time, end = stays.track, stays.time, stays.end
    rows = np.empty(2 * len(time), np.int64)
    starts, ends = np.empty(len(rows)), np.empty(len(rows))
    open_rows = [(0.0, 0.0, 0.0, 0) for _ in range(0)]  # an empty heap whose type numba can infer
    count = 0
    for i in range(len(time)):
        duration = np.round(end[i] - time[i], 3)
        heapq.heappush(open_rows, (duration, -time[i], zone_sizes[i], i))
        has_next = i + 1 < len(time) and track[i + 1] == track[i]
        now, until = time[i], time[i + 1] if has_next else np.inf
        while open_rows and now < until:
            row = open_rows[0][3]
            if end[row] > now or time[row] == end[row]:
                if not (count and rows[count - 1] == row):
                    rows[count], starts[count], count = row, now, count + 1
                now = ends[count - 1] = min(end[row], until)
            if end[row] <= now:
                heapq.heappop(open_rows)
    return rows[:count], starts[:count], ends[:count]
