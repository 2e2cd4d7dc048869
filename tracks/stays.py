"""Stays: time spent near one point, whether the fixes go on or the device falls silent."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from .fixes import Fixes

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
