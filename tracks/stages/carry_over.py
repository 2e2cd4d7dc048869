"""Carries an unfinished trip over to the next batch, so that memory is bounded on any track.

The stages before `HoldBack` look ahead: whether a fix is a spike, or parked, depends on later
fixes. So the end of a track that continues is held back, and `Resume` puts it in front of the next
batch. The stages after `HoldBack` see each fix once, and only in whole trips. On a live stream, a
trip's visits therefore appear once the next trip has begun.

Only a batch's last track may continue, and rows that are stays must come in whole tracks.
"""

from dataclasses import dataclass

import numpy as np

from ..ingest.fixes import Fixes, concatenate_fixes
from .lost_time import GAP, PARKED
from .stage import Pieces, StreamState

MAX_TRIP_FIXES = 8_000_000
"""A trip that is still going on after this many fixes is split."""


class Resume:
    """Puts the fixes that were held back in front of the new ones."""

    def step(self, state: StreamState, fixes: Fixes) -> Fixes:
        return concatenate_fixes([*state.held_back, fixes]) if state.held_back else fixes


@dataclass
class HoldBack:
    """Holds back the fixes that later ones may affect, and counts the lost time of the rest."""

    by_zone: bool

    def step(self, state: StreamState, pieces: Pieces) -> Pieces | None:
        end, state.held_back = len(pieces.begins), []
        if state.track_continues:
            end = _count_final_fixes(pieces)
            state.held_back = [pieces.fixes.select(end + np.flatnonzero(pieces.rows[end:]))]
        self._count_lost(state, pieces, end)
        # A row of zones lasts until the next, so the held fixes stay visible, but in no trip.
        pieces.parked[end:] = True
        if pieces.parked.all():
            return None
        return pieces if self.by_zone else pieces.select(slice(end))

    def _count_lost(self, state: StreamState, pieces: Pieces, end: int) -> None:
        """Count the parked fixes before `end`, and the lost steps that start before it."""
        lost, parked = pieces.lost.copy(), pieces.parked
        if not self.by_zone:  # The step after a row of zones is that row's dwell.
            lost[pieces.begins & (lost == 0)] = GAP
            lost[parked & (lost == 0)] = PARKED
        lost[1:][parked[:-1]] = PARKED
        state.lost_time.record_kept(pieces.fixes.select(slice(end + 1)), lost[: end + 1])
        state.dropped["parked"] += int(pieces.rows[:end][parked[:end]].sum())


def _count_final_fixes(pieces: Pieces) -> int:
    """Return how many fixes no later fix can affect: all up to the end of the last trip but one."""
    starts, size = np.flatnonzero(pieces.trip_begins()), len(pieces.begins)
    end = np.flatnonzero(~pieces.parked[: starts[-1]])[-1] + 1 if len(starts) > 1 else 0
    return int(end) if size - end < MAX_TRIP_FIXES else size
