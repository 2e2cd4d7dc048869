"""The site as the model knows it: landmarks and candidate destinations.

The encoder reads a position as its nearness to each *landmark*, a radial basis function. The head
gives a probability to each *candidate* destination. Both are K-means centres for raw tracks, and
the commonest cells for visits.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .steps import Trips, distances, nearest

MAX_LANDMARKS, MAX_CANDIDATES = 64, 192
MAX_CELL_LANDMARKS, MAX_CELL_CANDIDATES = 256, 512
MAX_CLUSTERED = 20_000  # positions that K-means sees
RESOLUTION = 0.01  # of the site: no landmark or candidate is sharper


class SiteMap(NamedTuple):
    """L landmarks and M candidates, in *local* coordinates: from `centre`, in units of `extent`."""

    centre: NDArray[np.float64]  # (3,) with level 0
    extent: NDArray[np.float64]  # (3,) with 1 for the level
    landmarks: NDArray[np.float64]  # (L, 3)
    landmark_widths: NDArray[np.float64]  # (L,) of each radial basis function
    candidates: NDArray[np.float64]  # (M, 3)
    candidate_widths: NDArray[np.float64]  # (M,) the spread of the destinations around each
    trip_counts: NDArray[np.float64]  # (M,) how many trips ended nearest to each

    def to_local(self, positions: NDArray) -> NDArray:
        return (positions - self.centre) / self.extent

    def to_metres(self, positions: NDArray) -> NDArray:
        return positions * self.extent + self.centre


def map_site(trips: Trips, extent: float, by_cell: bool, rng: np.random.Generator) -> SiteMap:
    """Choose the landmarks and the candidates for a site that is `extent` long."""
    centre = np.append(np.median(trips.steps.positions[:, :2], 0), 0)
    units = np.array([extent, extent, 1])
    positions = (trips.steps.positions - centre) / units
    destinations = (trips.destinations[trips.ends] - centre) / units
    if by_cell:
        landmarks = _commonest(positions, np.ones(len(positions)), MAX_CELL_LANDMARKS)
        # A cell that is only passed through is a candidate too, after every real destination.
        votes = np.repeat([1, 0.5 / len(positions)], [len(destinations), len(positions)])
        candidates = _commonest(np.vstack([destinations, positions]), votes, MAX_CELL_CANDIDATES)
    else:
        landmarks = cluster_centres(positions, MAX_LANDMARKS, rng)
        candidates = cluster_centres(destinations, MAX_CANDIDATES, rng)
    counts = np.bincount(nearest(_sample(destinations, rng), candidates), minlength=len(candidates))
    radii = _spacing(landmarks) * (0.5 if by_cell else 0.8)
    spreads = (_spacing(candidates) * (0.1 if by_cell else 0.7)).clip(min=RESOLUTION)
    return SiteMap(centre, units, landmarks, radii, candidates, spreads, counts.astype(float))


def cluster_centres(positions: NDArray, max_count: int, rng: np.random.Generator) -> NDArray:
    """Return (at most `max_count`, 3) K-means centres of local positions."""
    from sklearn.cluster import KMeans  # slow to import, and a prediction does without

    positions = _sample(positions, rng)
    # No more centres than there are positions that can be told apart.
    count = min(max_count, len(np.unique((positions / RESOLUTION).round(), axis=0)))
    scale = [1, 1, 1000]  # so that no cluster spans two floors
    k_means = KMeans(count, n_init=1, random_state=int(rng.integers(2**31)))
    centres = k_means.fit(positions * scale).cluster_centers_ / scale
    centres[:, 2] = centres[:, 2].round()
    return centres


def _commonest(positions: NDArray, votes: NDArray, max_count: int) -> NDArray:
    distinct, inverse = np.unique(positions, axis=0, return_inverse=True)
    return distinct[np.argsort(-np.bincount(inverse, votes), kind="stable")[:max_count]]


def _sample(positions: NDArray, rng: np.random.Generator) -> NDArray:
    if len(positions) <= MAX_CLUSTERED:
        return positions
    return rng.choice(positions, MAX_CLUSTERED, replace=False)


def _spacing(positions: NDArray) -> NDArray:
    """Return each position's distance from its second nearest neighbour, up to half the site."""
    ascending = np.sort(distances(positions[:, None], positions), axis=1)
    return ascending[:, min(2, len(positions) - 1)].clip(RESOLUTION, 0.5)
