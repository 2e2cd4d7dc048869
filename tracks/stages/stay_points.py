"""Stay-point detection: finds where a track spent a long time near one point.

A *halt* is a run of fixes near their own mean, and a *stay* is a halt that lasts long enough. The
device may go on reporting during a stay, or fall silent.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..ingest.fixes import Fixes

GRACE = 0.1  # Stray fixes do not end a halt until they last for this share of the shortest stay.


class Stays(NamedTuple):
    """The stays in order of time. Each array is (stays,)."""

    first: NDArray[np.int64]
    """The index of the stay's first fix."""
    last: NDArray[np.int64]
    seconds: NDArray[np.float64]
    silent: NDArray[np.bool_]
    """Whether it contains a gap that is itself long enough for a stay."""


def find_stays(time: NDArray, since: NDArray, stay: float) -> Stays:
    """Return the halts that last for over `stay` seconds. `since` is from `still_since`."""
    long = np.flatnonzero(time - time[since] > stay)
    last = long[np.diff(since[long], append=-1) != 0]
    first = since[last]
    gaps = np.cumsum(np.diff(time, prepend=0) > stay)
    return Stays(first, last, time[last] - time[first], gaps[last] > gaps[first])


@kernel
def still_since(
    fixes: Fixes, begins: NDArray, radius: float, resume_radius: float, stay: float
) -> NDArray:
    """Return for each fix the first fix of its halt, without looking ahead.

    A fix joins a halt if it is within `radius` of the halt's mean, or within `resume_radius` after
    a gap of over `stay` seconds.
    """
    since = np.empty(len(begins), dtype=np.int64)
    # Entry 0 is the current halt. Entry 1 is a candidate that began where the track strayed.
    first, last = np.zeros(2, np.int64), np.zeros(2, np.int64)
    x, y, count = np.zeros(2), np.zeros(2), np.zeros(2)
    for i in range(len(begins)):
        limit = resume_radius if fixes.time[i] - fixes.time[i - 1] > stay else radius
        if begins[i]:
            count[0] = count[1] = 0
        k = -1  # the entry that this fix joins
        for halt in (1, 0):
            is_near = (fixes.x[i] - x[halt]) ** 2 + (fixes.y[i] - y[halt]) ** 2 <= limit**2
            if count[halt] and is_near and fixes.floor[i] == fixes.floor[first[halt]]:
                k = halt
        if k < 0:
            k = 1 if count[0] else 0
            first[k], count[k], x[k], y[k] = i, 0, 0.0, 0.0
        last[k], count[k] = i, count[k] + 1
        x[k] += (fixes.x[i] - x[k]) / count[k]
        y[k] += (fixes.y[i] - y[k]) / count[k]
        since[i] = first[k]
        halt_seconds = fixes.time[last[0]] - fixes.time[first[0]]
        if k and fixes.time[i] - fixes.time[last[0]] <= min(halt_seconds, GRACE * stay):
            continue
        first[0], last[0], x[0], y[0], count[0] = first[k], last[k], x[k], y[k], count[k]
        count[1] = 0
    return since
