"""The destinations of an `embed` run and of its groups of trips, as far as they may be shown."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.destinations.evaluation import Findings
from ..algorithms.gate import count_distinct


class Stops(NamedTuple):
    """D destinations and G groups. A count that too few people support is 0."""

    spots: NDArray[np.float64]  # (D, 3)
    tracks: NDArray[np.int64]  # (D,) with a trip that leads there
    is_stay: NDArray[np.bool_]  # (D,) whether most of those trips end in a stay
    by_group: NDArray[np.int64]  # (G, D) tracks
    sizes: NDArray[np.int64]  # (G,) in trips
    halfway: NDArray[np.float64]  # (G, 3) the mean spot of a group's shown trips at halfway


def count_stops(found: Findings) -> Stops:
    trips, supported = found.trips, found.supported
    taught = np.flatnonzero(supported.teaches)
    spots, stop_of_taught = np.unique(supported.goals[taught], axis=0, return_inverse=True)
    stop_of = np.full(len(supported.teaches), -1)
    stop_of[taught] = stop_of_taught
    lasts = taught[np.diff(trips.numbers[taught], append=-1) != 0]
    stays = np.bincount(stop_of[lasts], trips.arrived[trips.ends][trips.numbers[lasts]])

    sizes, by_group, halfway = np.bincount(found.groups), [], []
    for group in range(len(sizes)):
        is_own = np.bincount(found.halfway[found.groups == group], minlength=len(stop_of)) > 0
        is_own &= supported.teaches
        allowed = found.gate.select(is_own).allowed(stop_of[is_own], len(spots))
        is_own &= allowed[stop_of]
        by_group.append(count_distinct(stop_of[is_own], trips.steps.tracks[is_own], len(spots)))
        halfway.append(supported.spots[is_own].sum(axis=0) / max(is_own.sum(), 1))
    tracks = count_distinct(stop_of_taught, trips.steps.tracks[taught])
    is_stay = 2 * stays > np.bincount(stop_of[lasts])
    return Stops(spots, tracks, is_stay, np.array(by_group), sizes, np.array(halfway))
