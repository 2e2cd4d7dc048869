"""The stages, other than parking, that decide where a trip ends and what counts as a trip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.cells import match_cells
from .features import SECONDS
from .stage import MeasuredVisits, Pieces, StreamState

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
