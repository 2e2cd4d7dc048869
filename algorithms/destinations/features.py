"""What the destination model reads: the site's landmarks and candidates, and each step's inputs.

The encoder reads a position as its nearness to each *landmark*, a radial basis function. The head
gives a probability to each *candidate* destination. Both are K-means centres for raw tracks, and
the commonest cells for visits.

A step's inputs, and its way to each candidate, are computed from the track's past alone, in the
local coordinates of a `SiteMap`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import fast, kernel
from ..phmm.sequences import Scaling
from .steps import Steps, Trips, distances, nearest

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


LAGS = (1, 4)  # steps over which a heading is taken
SHORT_MOVE = 0.01  # of the site: the heading of a move this short has length one half
TRAIL_DECAY = 0.9  # at each step, of the nearness to a landmark that was passed
N_HISTORIES = 3  # of landmarks: near the trip's origin, recently passed, and stayed at
N_RELATIONS = 9


class StepFeatures(NamedTuple):
    """The features of N steps."""

    inputs: NDArray  # (N, inputs) for the cell, beginning with four blocks of L landmarks
    geometry: NDArray  # (N, 11) the position, the way back to the trip's origin, three headings


def input_count(site: SiteMap, scaling: Scaling) -> int:
    """Return the number of columns in `StepFeatures.inputs`."""
    n_headings = len(LAGS) + 1
    return (1 + N_HISTORIES) * len(site.landmarks) + 4 + 3 * n_headings + len(scaling.mean) + 1


def step_features(
    steps: Steps, site: SiteMap, scaling: Scaling, dtype: type = np.float64
) -> StepFeatures:
    """Compute the features of whole tracks. `scaling` is that of their motion."""
    positions, index = site.to_local(steps.positions), np.arange(len(steps.positions))
    track_start = np.maximum.accumulate(index * steps.begins)
    origin = np.maximum.accumulate(index * (steps.begins | steps.staying))
    earlier = [*(np.maximum(index - lag, track_start) for lag in LAGS), origin]
    moves = np.stack([positions[:, :2] - positions[then, :2] for then in earlier], axis=1)
    lengths = np.linalg.norm(moves, axis=2, keepdims=True)
    headings = (moves / (lengths + SHORT_MOVE)).reshape(len(index), -1)
    to_landmarks = distances(positions[:, None], site.landmarks)
    nearness = np.exp(-0.5 * (to_landmarks / site.landmark_widths) ** 2)
    nearness = np.where(nearness > 1e-6, nearness, 0).astype(dtype)
    inputs = [
        nearness,
        nearness[origin],
        *_landmark_histories(nearness, steps.staying, steps.begins),
        2 * positions[:, :2].clip(-2, 2),
        2 * positions[origin, :2].clip(-2, 2),
        headings,
        np.log1p(10 * lengths[..., 0]),
        scaling.apply(steps.motion),
        steps.staying[:, None],
    ]
    geometry = [positions, -moves[:, -1], headings]
    return StepFeatures(np.hstack(inputs, dtype=dtype), np.hstack(geometry, dtype=dtype))


@fast
def candidate_relations(geometry: NDArray, candidates: NDArray) -> NDArray:
    """Return (N, N_RELATIONS, M): whether each candidate is ahead, how far, and by what detour.

    These mean the same all over the site, so a few tracks are enough to learn their weights.
    """
    out = np.empty((len(geometry), N_RELATIONS, len(candidates)), dtype=geometry.dtype)
    xs, ys, levels = np.ascontiguousarray(candidates.T)
    for i in range(len(geometry)):
        x, y, level, back_x, back_y, lag1_x, lag1_y, lag4_x, lag4_y, trip_x, trip_y = geometry[i]
        travelled = np.sqrt(back_x**2 + back_y**2)
        for j in range(len(candidates)):
            east, north = xs[j] - x, ys[j] - y
            flat = np.sqrt(east**2 + north**2)
            remaining = flat + (levels[j] != level)
            from_origin = np.sqrt((east - back_x) ** 2 + (north - back_y) ** 2)
            ahead = (east * lag1_x + north * lag1_y) / (flat + SHORT_MOVE)
            out[i, 0, j] = ahead
            out[i, 1, j] = max(ahead, 0) ** 4
            out[i, 2, j] = (east * lag4_x + north * lag4_y) / (flat + SHORT_MOVE)
            out[i, 3, j] = (east * trip_x + north * trip_y) / (flat + SHORT_MOVE)
            out[i, 4, j] = min(remaining, 2)
            out[i, 5, j] = 0.6 / (remaining + 0.3)
            out[i, 6, j] = 0.1 / (remaining + 0.05)
            out[i, 7, j] = 0.4 / (travelled + flat - from_origin + 0.2)
            out[i, 8, j] = 0.4 / (from_origin + 0.2)
    return out


@kernel
def _landmark_histories(
    nearness: NDArray, staying: NDArray, begins: NDArray
) -> tuple[NDArray, NDArray]:
    """Return (N, L) twice: the landmarks recently passed, and all those stayed at so far."""
    passed, stayed = nearness.copy(), np.zeros_like(nearness)
    for i in range(len(nearness)):
        for j in range(nearness.shape[1]):
            if not begins[i]:
                passed[i, j] = max(nearness[i, j], TRAIL_DECAY * passed[i - 1, j])
                stayed[i, j] = stayed[i - 1, j]
            if staying[i]:
                stayed[i, j] = max(stayed[i, j], nearness[i, j])
    return passed, stayed
