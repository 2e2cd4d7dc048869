"""Makes a visit of each stay at one of the places that `tracks/places.py` has found.

The way from one stay to the next is in no visit, so passing a place does not count as a visit.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..geometry.cells import FoundPlaces
from .reused_tags import find_stays, still_since
from .segmentation import MEAN_X, N_MEASURES, PAUSES, SECONDS
from .stage import MeasuredVisits, Pieces, StreamState


@dataclass
class CutIntoStays:
    """Finds the stays of each trip, and gives each the place that is nearest to its centre."""

    places: FoundPlaces
    rows_are_stays: bool
    """Whether the fixes come in pairs, each of which is a stay however short it is."""

    def step(self, state: StreamState, pieces: Pieces) -> MeasuredVisits | None:
        fixes, (first, last) = pieces.fixes, self._stays(pieces)
        trip_of_fix = np.cumsum(pieces.begins)
        centres = _means(np.column_stack([fixes.x, fixes.y]), first, last)
        codes = self.places.locate(centres[:, 0], centres[:, 1], fixes.floor[first], ())

        # A stay goes on after a brief absence, such as a stray fix.
        is_first = np.diff(trip_of_fix[first], prepend=0) != 0
        is_back = (codes == np.roll(codes, 1)) & (codes >= 0) & ~is_first
        is_back &= fixes.floor[first] == fixes.floor[np.roll(first, 1)]
        is_back &= fixes.time[first] - fixes.time[np.roll(last, 1)] <= self.places.stay
        first, last = first[~is_back], last[~np.roll(is_back, -1)]
        is_first, codes, centres = is_first[~is_back], codes[~is_back], centres[~is_back]

        steps = np.diff(fixes.time, prepend=0) * ((pieces.lost == 0) & ~pieces.begins)
        measures, rows = np.zeros((len(first), N_MEASURES)), _sums(pieces.rows, first, last)
        measures[:, SECONDS] = _sums(steps, first + 1, last)
        measures[:, MEAN_X:PAUSES] = centres - self.places.corners_and_sizes(codes)[:, :2]
        state.dropped["between_places"] += int(pieces.rows.sum() - rows.sum())
        state.lost_time.add("between_places", np.append(steps, -measures[:, SECONDS]))
        if not len(first):
            return None
        people = np.full(len(first), -1)
        if len(fixes.person):
            people = np.maximum.reduceat(fixes.person, np.flatnonzero(pieces.begins))
            people = people[trip_of_fix[first] - 1]
        return MeasuredVisits(
            track=fixes.track[first],
            first=is_first,
            code=codes,
            floor=fixes.floor[first],
            measures=measures,
            paths=np.zeros((len(first), 0, 2), np.float32),
            person=people,
            rows=rows.astype(np.int32),
            span=np.column_stack([fixes.time[first], fixes.time[last]]),
        )

    def _stays(self, pieces: Pieces) -> tuple[NDArray, NDArray]:
        """Return the first and the last fix of each stay."""
        if self.rows_are_stays:
            return (first := np.arange(0, len(pieces.begins), 2)), first + 1
        radius, stay = self.places.radius, self.places.stay
        since = still_since(pieces.fixes, pieces.begins, radius, 2 * radius, stay)
        first, last, *_ = find_stays(pieces.fixes.time, since, stay)
        # After a gap, a halt may have begun among the strays of the one before.
        return np.maximum(first, np.append(0, last + 1)[:-1]), last


def _sums(values: NDArray, first: NDArray, last: NDArray) -> NDArray:
    """Return the sum of the values from each `first` to its `last`, both included."""
    totals = np.insert(np.cumsum(values, axis=0, dtype=float), 0, 0, axis=0)
    return totals[last + 1] - totals[first]


def _means(points: NDArray, first: NDArray, last: NDArray) -> NDArray:
    return points[0] + _sums(points - points[0], first, last) / (last + 1 - first)[:, None]
