"""Counts the seconds of the tracks that end up in no visit, by cause."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..ingest.fixes import Fixes

GAP, JUMP, OUTSIDE, BETWEEN_STAYS, PARKED = range(1, 6)
"""The codes for why the step between two fixes is in no visit."""
_CAUSE_NAMES = ("gap", "impossible_speed", "outside_window", "between_stays", "parked")


class LostTime:
    """Adds up the time before a track's first usable fix, after its last, and on lost steps.

    Sums are in whole milliseconds, so that they do not depend on the size of a batch.
    `has_window` is False for input that names its zones, none of which can be outside.
    """

    def __init__(self, n_tracks: int, *, has_window: bool) -> None:
        # (2, tracks) the first and last time of each track: in the window, and after cleaning.
        self._inside, self._kept = np.full((2, 2, n_tracks), np.nan)
        self._has_window = has_window
        self._lost = Counter[str]()

    def add(self, cause: str, seconds: NDArray) -> None:
        """Count all of `seconds` as lost to `cause`."""
        self._lost[cause] += milliseconds(seconds)

    def record_inside(self, fixes: Fixes) -> None:
        """Record fixes that are inside the window."""
        _extend_spans(self._inside, fixes)

    def record_kept(self, fixes: Fixes, lost: NDArray) -> None:
        """Record cleaned fixes. `lost` has the code of the step to each, or 0 if it is kept."""
        if not len(lost):
            return
        lost_steps = np.flatnonzero((lost[1:] > 0) & (np.diff(fixes.track) == 0)) + 1
        for code, cause in enumerate(_CAUSE_NAMES, start=GAP):
            steps = lost_steps[lost[lost_steps] == code]
            self.add(cause, fixes.time[steps] - fixes.time[steps - 1])
        # A long track spans several batches, and may have a step from one to the next.
        self.add("gap", fixes.time[:1] - self._kept[1, fixes.track[:1]])
        _extend_spans(self._kept, fixes)

    def seconds_by_cause(self, durations: NDArray) -> dict[str, float]:
        """Return the lost seconds, given each track's duration before cleaning."""
        inside, kept = (np.nan_to_num(last - first) for first, last in (self._inside, self._kept))
        inside = inside if self._has_window else durations
        outside, lone = milliseconds(durations - inside), milliseconds(inside - kept)
        at_ends = Counter(outside_window=outside, lone_fix=lone)
        return {cause: lost / 1000 for cause, lost in sorted((self._lost + at_ends).items())}


def milliseconds(seconds: NDArray) -> int:
    """Return the sum of `seconds`, each rounded to whole milliseconds. NaN counts as 0."""
    return int(np.nansum(np.round(1000 * seconds)))


def _extend_spans(spans: NDArray, fixes: Fixes) -> None:
    """Widen the (2, tracks) first and last times in place, so that they cover `fixes`."""
    firsts = np.flatnonzero(np.diff(fixes.track, prepend=-1))
    lasts, tracks = np.flatnonzero(np.diff(fixes.track, append=-1)), fixes.track[firsts]
    spans[0, tracks] = np.fmin(spans[0, tracks], fixes.time[firsts])
    spans[1, tracks] = np.fmax(spans[1, tracks], fixes.time[lasts])
