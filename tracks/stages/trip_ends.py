"""The stages, other than parking, that decide where a trip ends and carry over one that has not.

An unfinished trip is carried over to the next batch, so that memory is bounded on any track. The
stages before `HoldBack` look ahead: whether a fix is a spike, or parked, depends on later fixes. So
the end of a track that continues is held back, and `Resume` puts it in front of the next batch. The
stages after `HoldBack` see each fix once, and only in whole trips. On a live stream, a trip's
visits therefore appear once the next trip has begun.

Only a batch's last track may continue, and rows that are stays must come in whole tracks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.cells import match_cells
from ..ingest.fixes import Fixes, concatenate_fixes
from .lost_time import GAP, PARKED
from .segmentation import SECONDS
from .stage import MeasuredVisits, Pieces, StreamState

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


DETOUR_VISITS, DETOUR_SECONDS = 2, 60  # Leaving the end zone for less than both ends no trip.


class SplitAtHandovers:
    """Ends a trip where its tag passes to another person."""

    def step(self, state: StreamState, pieces: Pieces) -> Pieces:
        if len(named := np.flatnonzero(pieces.fixes.person >= 0)):
            trips, people = np.cumsum(pieces.trip_begins())[named], pieces.fixes.person[named]
            pieces.begins[named[1:][(np.diff(trips) == 0) & (np.diff(people) != 0)]] = True
        return pieces


@dataclass
class SplitAtEndZone:
    """Ends a trip where it leaves the end zone, such as the tills, unless only to change tills.

    What follows the end zone and never returns to it, such as the way back to the cart park, is
    dropped.
    """

    end_zone: Sequence[str]
    """The names of its cells, or patterns."""
    name_cells: Callable[[MeasuredVisits], tuple[list[str], NDArray]]
    """Gives the names of the distinct cells, and each visit's index among them."""

    def step(self, state: StreamState, visits: MeasuredVisits) -> MeasuredVisits:
        first, seconds = visits.first, visits.measures[:, SECONDS]
        names, cells = self.name_cells(visits)
        in_zone = np.any([match_cells(names, name) for name in self.end_zone], 0)[cells]
        state.has_reached_end_zone |= bool(in_zone.any())

        # A run is a trip's consecutive visits that are all in the end zone, or all outside it.
        begins_run = first | (in_zone != np.roll(in_zone, 1))
        starts, run_of = np.flatnonzero(begins_run), np.cumsum(begins_run) - 1
        follows_zone = ~in_zone[starts] & ~first[starts]
        returns = np.append(~first[starts[1:]], False)
        is_detour = np.bincount(run_of) <= DETOUR_VISITS
        is_detour &= np.bincount(run_of, seconds) < DETOUR_SECONDS
        first = first | (begins_run & (follows_zone & ~is_detour)[run_of])
        kept = (returns | ~follows_zone)[run_of]

        state.dropped["after_end_zone"] += int(visits.rows[~kept].sum())
        state.lost_time.add("after_end_zone", seconds[~kept])
        return visits._replace(first=first).select(kept)


@dataclass
class EnsureDwell:
    """Drops the trips that take no time, and lengthens each visit to at least `min_seconds`.

    A cell in which a fix was seen cannot have been left in no time. The trip's longest visit gives
    up the difference, but at most half of its own seconds.
    """

    min_seconds: float

    def step(self, state: StreamState, visits: MeasuredVisits) -> MeasuredVisits | None:
        trip = np.cumsum(visits.first) - 1
        if not (kept := (np.bincount(trip, visits.measures[:, SECONDS]) > 0)[trip]).all():
            state.dropped["lone_fix"] += int(visits.rows[~kept].sum())
            visits = visits.select(kept)
        if not kept.any():
            return None
        seconds = visits.measures[:, SECONDS]  # a view, which is changed in place
        starts, trip = np.flatnonzero(visits.first), np.cumsum(visits.first) - 1
        longest = np.maximum.reduceat(seconds, starts)
        donors = np.flatnonzero(seconds == longest[trip])
        donors = donors[np.diff(trip[donors], prepend=-1) != 0]
        shortfall = (self.min_seconds - seconds).clip(min=0)
        shortfall[donors] = 0
        needed = np.add.reduceat(shortfall, starts)
        given = np.minimum(needed, longest / 2)
        seconds += shortfall * (given / needed.clip(min=1e-12))[trip]
        seconds[donors] -= given
        return visits
