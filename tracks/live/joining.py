"""The live stage that joins a new track to one which has just fallen silent.

The rule is that of `stages/joining.py`. It learns from the latest few hundred starts and ends.
"""

import numpy as np

from ..ingest.fixes import Fixes, concatenate_fixes
from ..stages.calibration import Cleaning
from ..stages.joining import BLOCK, Endpoints, choose_joins, endpoints, velocity_seconds
from .state import LiveState, is_first, last_of, no_fixes

WAIT = 4.0  # seconds for which a new track is held, in case a better continuation follows


class LiveJoin:
    """Holds each new track for a few seconds, and then passes it on in its own slot or another."""

    def __init__(self, state: LiveState, cleaning: Cleaning) -> None:
        self._cleaning, self._is_decided = cleaning, state.per_track(False)
        self._waiting = self._tails = no_fixes()
        self._past_starts = self._past_ends = endpoints(no_fixes(), cleaning, at_end=False)

    def step(self, state: LiveState, new: Fixes) -> Fixes:
        fixes = _by_track(self._waiting, new)
        tails = _by_track(self._tails, new)
        age = tails.time[last_of(is_first(tails.track))] - tails.time
        self._tails = tails.select(age <= velocity_seconds(self._cleaning))

        young = fixes.select(~self._is_decided[fixes.track])
        starts, target = self._endpoints(state, young, at_end=False), np.arange(state.n_slots)
        is_due = (state.watermark[starts.track] >= starts.time + WAIT) | state.ending[starts.track]
        if is_due.any():
            self._decide(state, starts, is_due, target)
        if state.ending.values.any():
            is_over = state.ending[self._tails.track]
            self._remember_ends(self._endpoints(state, self._tails.select(is_over), at_end=True))
            self._tails = self._tails.select(~is_over)

        is_decided = self._is_decided[fixes.track]
        self._waiting, fixes = fixes.select(~is_decided), fixes.select(is_decided)
        fixes = fixes._replace(track=target[fixes.track].astype(np.int32))
        return fixes.select(np.lexsort((fixes.time, fixes.track)))

    def _decide(
        self, state: LiveState, starts: Endpoints, is_due: np.ndarray, target: np.ndarray
    ) -> None:
        """Decide the starts that are due. A joined slot's `target` becomes the one it continues."""
        ends = self._endpoints(state, self._tails, at_end=True)
        is_silent = ends.time < state.watermark[ends.track] - 2 * self._cleaning.interval
        ends = ends.select(is_silent | state.ending[ends.track])
        all_ends = Endpoints.concatenate([ends, self._past_ends])
        all_starts = Endpoints.concatenate([starts, self._past_starts])
        chosen, continued = choose_joins(all_ends, all_starts, self._cleaning), list[int]()
        for start in np.flatnonzero(is_due)[np.argsort(starts.time[is_due])]:
            slot, end = starts.track[start], chosen[start]
            self._is_decided[slot] = True
            if 0 <= end < len(ends.track) and self._is_decided[ends.track[end]]:
                target[slot] = earlier = target[ends.track[end]]
                state.ending[earlier], state.ending[slot] = state.ending[slot], False
                state.joins.append((int(slot), int(earlier)))
                continued.append(end)
        self._remember_ends(ends.select(np.array(continued, int)))
        tails = self._tails.select(~np.isin(self._tails.track, ends.track[continued]))
        self._tails = _by_track(tails._replace(track=target[tails.track].astype(np.int32)))
        decided = Endpoints.concatenate([self._past_starts, starts.select(is_due)])
        self._past_starts = decided.select(slice(-BLOCK, None))

    def _remember_ends(self, ends: Endpoints) -> None:
        self._past_ends = Endpoints.concatenate([self._past_ends, ends]).select(slice(-BLOCK, None))

    def _endpoints(self, state: LiveState, fixes: Fixes, *, at_end: bool) -> Endpoints:
        points = endpoints(fixes, self._cleaning, at_end=at_end)
        return points._replace(scope=points.scope ^ state.scope[points.track])


def _by_track(*parts: Fixes) -> Fixes:
    """Return the fixes by track, in the order of the parts within each."""
    fixes = concatenate_fixes(list(parts))
    return fixes.select(np.argsort(fixes.track, kind="stable"))
