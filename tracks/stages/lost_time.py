"""Counting the seconds of the tracks that are in no visit, by cause."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..ingest.fixes import Fixes, FixStore
from .cleaning import LOST_TO


class LostTime:
    """Time is lost before a track's first usable fix, after its last, and on steps between them.

    Sums are of whole milliseconds, so that they do not depend on the size of a batch.
    """

    def __init__(self, store: FixStore, last_row: float) -> None:
        """A track's last row lasts for `last_row` seconds, unless it has an end."""
        self._spans = (store.ended - store.began) / 1000 + last_row
        # The first and the last time of each track, in the window and in the cleaned pieces.
        self._inside, self._kept = np.full((2, 2, len(store.tracks)), np.nan)
        if store.by_zone:
            self._inside[:] = np.zeros_like(self._spans), self._spans
        self._lost = Counter[str]()

    def add(self, cause: str, seconds: NDArray) -> None:
        self._lost[cause] += _milliseconds(seconds)

    def note_inside(self, fixes: Fixes) -> None:
        _widen(self._inside, fixes)

    def note_kept(self, fixes: Fixes, lost: NDArray) -> None:
        """`lost` has the cause for the step to each fix, or 0 if that step is in a visit."""
        if not len(lost):
            return
        steps = np.flatnonzero((lost[1:] > 0) & (np.diff(fixes.track) == 0)) + 1
        for code, cause in LOST_TO.items():
            own = steps[lost[steps] == code]
            self.add(cause, fixes.time[own] - fixes.time[own - 1])
        # A long track comes in stretches, and may have a step from one to the next.
        self.add("gap", fixes.time[:1] - self._kept[1, fixes.track[:1]])
        _widen(self._kept, fixes)

    def seconds_read(self) -> float:
        return _milliseconds(self._spans) / 1000

    def seconds_dropped(self) -> dict[str, float]:
        inside, kept = (np.nan_to_num(last - first) for first, last in (self._inside, self._kept))
        at_ends = {"outside_window": self._spans - inside, "lone_fix": inside - kept}
        lost = self._lost + Counter({cause: _milliseconds(it) for cause, it in at_ends.items()})
        return {cause: lost[cause] / 1000 for cause in sorted(lost)}


def _milliseconds(seconds: NDArray) -> int:
    return int(np.nansum(np.round(1000 * seconds)))


def _widen(spans: NDArray, fixes: Fixes) -> None:
    firsts = np.flatnonzero(np.diff(fixes.track, prepend=-1))
    lasts, tracks = np.flatnonzero(np.diff(fixes.track, append=-1)), fixes.track[firsts]
    spans[0, tracks] = np.fmin(spans[0, tracks], fixes.time[firsts])
    spans[1, tracks] = np.fmax(spans[1, tracks], fixes.time[lasts])
