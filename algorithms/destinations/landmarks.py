"""What a destination model that may be shared learns from: only places that enough people use.

Visits bring their cells. Raw positions are replaced by the centres of clusters that each hold
enough people, which is microaggregation.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .steps import Trips, distances

# The site as the encoder knows it: landmarks to read positions by, and places to go to.

LANDMARKS = 64
PLACES = 192
CELL_LANDMARKS = 256
CELL_PLACES = 512
SAMPLE = 20_000  # spots for K-means
FINEST = 0.01  # of the site: no place is sharper


class Landmarks(NamedTuple):
    """Its spots are local: from `centre`, in units of `extent`."""

    centre: NDArray[np.float64]  # (3,) with level 0
    extent: NDArray[np.float64]  # (3,) with 1 for the level
    landmarks: NDArray[np.float64]  # (L, 3)
    reach: NDArray[np.float64]  # (L,) how far each landmark is seen
    places: NDArray[np.float64]  # (M, 3)
    spread: NDArray[np.float64]  # (M,) of the destinations around each place
    trips: NDArray[np.float64]  # (M,) how many ended there

    def local(self, spots: NDArray) -> NDArray:
        return (spots - self.centre) / self.extent

    def metres(self, spots: NDArray) -> NDArray:
        return spots * self.extent + self.centre


def find_landmarks(trips: Trips, extent: float, cells: bool, rng: np.random.Generator) -> Landmarks:
    """With `cells`, landmarks and places are the commonest spots, and else cluster centres."""
    centre, units = (
        np.append(np.median(trips.steps.spots[:, :2], 0), 0),
        np.array([extent] * 2 + [1]),
    )
    spots, goals = ((it - centre) / units for it in (trips.steps.spots, trips.goals[trips.ends]))
    if cells:
        landmarks = _commonest(spots, np.ones(len(spots)), CELL_LANDMARKS)
        votes = np.repeat([1, 0.5 / len(spots)], [len(goals), len(spots)])
        places = _commonest(np.vstack([goals, spots]), votes, CELL_PLACES)
    else:
        landmarks, places = clustered(spots, LANDMARKS, rng), clustered(goals, PLACES, rng)
    ended = np.bincount(nearest(_sample(goals, rng), places), minlength=len(places)).astype(float)
    spread = _spacing(places) * (0.1 if cells else 0.7)
    reach = _spacing(landmarks) * (0.5 if cells else 0.8)
    return Landmarks(centre, units, landmarks, reach, places, spread.clip(min=FINEST), ended)


def _commonest(spots: NDArray, votes: NDArray, most: int) -> NDArray:
    distinct, which = np.unique(spots, axis=0, return_inverse=True)
    return distinct[np.argsort(-np.bincount(which, votes), kind="stable")[:most]]


def clustered(spots: NDArray, most: int, rng: np.random.Generator) -> NDArray:
    from sklearn.cluster import KMeans  # slow to import, and a prediction does without

    spots = _sample(spots, rng)
    # No more centres than there are spots that can be told apart.
    count = min(most, len(np.unique((spots / FINEST).round(), axis=0)))
    stretch = [1, 1, 1000]  # so that no cluster spans two floors
    found = KMeans(count, n_init=1, random_state=int(rng.integers(2**31))).fit(spots * stretch)
    centres = found.cluster_centers_ / stretch
    centres[:, 2] = centres[:, 2].round()
    return centres


def nearest(spots: NDArray, among: NDArray) -> NDArray[np.int64]:
    """For each of `spots`, the number of the nearest in `among`."""
    chunks = np.array_split(spots, len(spots) // 5_000 + 1)
    return np.concatenate([distances(it[:, None], among).argmin(axis=1) for it in chunks])


def _sample(spots: NDArray, rng: np.random.Generator) -> NDArray:
    return spots if len(spots) <= SAMPLE else rng.choice(spots, SAMPLE, replace=False)


def _spacing(spots: NDArray) -> NDArray:
    """How far each is from its second nearest neighbour, up to half the site."""
    apart = np.sort(distances(spots[:, None], spots), axis=1)
    return apart[:, min(2, len(spots) - 1)].clip(FINEST, 0.5)


JOINS_THIN, JOINS_ANY = 0.15, 0.03
"""As shares of the site: a cluster of too few people joins another such, or any, this near."""


class Supported(NamedTuple):
    """For each of N steps."""

    teaches: NDArray[np.bool_]  # (N,) whether enough people use both its spot and its goal
    spots: NDArray[np.float64]  # (N, 3) as a run may hold them, where the step teaches
    goals: NDArray[np.float64]  # (N, 3)

    @classmethod
    def as_they_are(cls, trips: Trips, teaches: NDArray[np.bool_]) -> Self:
        return cls(teaches, trips.steps.spots, trips.goals)

    @classmethod
    def aggregated(
        cls, trips: Trips, people: NDArray, fewest: int, extent: float, rng: np.random.Generator
    ) -> Self:
        """`people` has each step's person."""
        units, ends = np.array([extent, extent, 1]), trips.ends
        spots = _aggregate(trips.steps.spots / units, people, fewest, LANDMARKS, rng)
        goals = _aggregate(trips.goals[ends] / units, people[ends], fewest, PLACES, rng)
        goals = goals[trips.numbers]
        return cls(~np.isnan(spots + goals).any(axis=1), spots * units, goals * units)

    def select(self, keep: NDArray[np.bool_]) -> Self:
        return type(self)._make(column[keep] for column in self)

    def to_learn_from(self, trips: Trips) -> Trips:
        """A step that has arrived keeps its goal, which teaches only that it is there."""
        is_replaced = self.teaches & ~trips.arrived
        return trips._replace(goals=np.where(is_replaced[:, None], self.goals, trips.goals))

    def to_show(self, trips: Trips, keep: NDArray[np.bool_]) -> Trips:
        """Those of the steps to `keep` that teach, with no position of their own."""
        at = np.flatnonzero(keep & self.teaches)
        begins = np.diff(trips.numbers[at], prepend=-1) != 0
        steps = trips.steps.select(at)._replace(spots=self.spots[at], begins=begins)
        return trips.select(at)._replace(steps=steps, goals=self.goals[at])


def _aggregate(
    points: NDArray, people: NDArray, fewest: int, most: int, rng: np.random.Generator
) -> NDArray:
    """For each point, the centre of its cluster of `fewest` people or more, or else NaN."""
    _, cluster = np.unique(nearest(points, clustered(points, most, rng)), return_inverse=True)
    # In a centre each person counts once, or it would lie at the home of whoever comes most.
    pairs, pair_of = np.unique(cluster * (people.max() + 1) + people, return_inverse=True)
    cluster_of_pair, person = np.divmod(pairs, people.max() + 1)
    own_means = _means(points, pair_of)
    centres = _means(own_means, cluster_of_pair)
    members = [set(person[cluster_of_pair == one].tolist()) for one in range(len(centres))]
    merged_into = np.arange(len(centres))
    while True:
        sizes = np.array(list(map(len, members)))
        is_thin, apart = (sizes > 0) & (sizes < fewest), distances(centres[:, None], centres)
        np.fill_diagonal(apart, np.inf)
        may_join = (
            is_thin[:, None] & (sizes > 0) & (apart < np.where(is_thin, JOINS_THIN, JOINS_ANY))
        )
        if not may_join.any():
            break
        one, other = np.unravel_index(np.where(may_join, apart, np.inf).argmin(), apart.shape)
        centres[other] = np.average(centres[[one, other]], axis=0, weights=sizes[[one, other]])
        members[other], members[one] = members[other] | members[one], set()
        merged_into[merged_into == one] = other
    centres[:, 2] = centres[:, 2].round()
    return np.where((sizes >= fewest)[:, None], centres, np.nan)[merged_into[cluster]]


def _means(points: NDArray, groups: NDArray) -> NDArray:
    sums = np.column_stack([np.bincount(groups, axis) for axis in points.T])
    return sums / np.bincount(groups)[:, None]
