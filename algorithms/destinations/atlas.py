"""The site as the encoder knows it: landmarks to read positions by, and places to go to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .steps import Trips, distances

LANDMARKS = 64
PLACES = 192
CELL_LANDMARKS = 256
CELL_PLACES = 512
SAMPLE = 20_000  # spots for K-means
FINEST = 0.01  # of the site: no place is sharper


class Atlas(NamedTuple):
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


def new_atlas(trips: Trips, extent: float, cells: bool, rng: np.random.Generator) -> Atlas:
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
    return Atlas(centre, units, landmarks, reach, places, spread.clip(min=FINEST), ended)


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
