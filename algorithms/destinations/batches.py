"""The track expert, which holds a share of the trips and draws PK batches from them.

A PK batch has P distant stops and K approaches to each: the classes and samples of the triplet
loss. Every step is in a *fold*, so that a batch can leave out the steps that score the model.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..phmm.sequences import FEW_TRACKS
from .features import StepFeatures, step_features
from .model import BlockWeights, Ensemble
from .steps import Trips, distances

SEGMENT_STEPS = 6  # T, the steps through which gradients pass
SEGMENTS = 96  # B, in a batch
ARRIVED_WEIGHT = 0.3  # of a typical step's. A stay has many fixes, and little to learn from.
VALIDATION_STEPS = 2_500  # about how many of a fold are scored

TEST_FOLD = -1  # scores the model for the report. Fold b, from 0, tells block b when to stop.
HIDDEN_FOLD = -2  # the steps that too few people support, which nothing learns from
MIN_FOLDS = 4


@dataclass(frozen=True)
class BatchSpec:
    """The shape of a PK batch. Distances are shares of the site."""

    stops: int  # P, at most
    approaches: int  # K
    separation: float  # between two stops, at least
    vicinity: float  # a trip that ends this near a stop approaches it


class ApproachBatch(NamedTuple):
    """B segments of tracks, each T steps long. They hold positions."""

    inputs: NDArray[np.float32]  # (T, B, inputs)
    geometry: NDArray[np.float32]  # (T, B, 11) as in `StepFeatures`
    destinations: NDArray[np.float32]  # (T, B, 3) local
    weights: NDArray[np.float64]  # (T, B), and 0 for padding and for excluded folds
    approaches: NDArray[np.int64]  # (at most P, K) indices into the first two axes, flattened


class TrackExpert:
    """Draws batches from its trips, and scores blocks on them. It keeps nothing between calls.

    Segments are drawn uniformly, and not by stop, so that the head learns how common each stop is.
    """

    def __init__(self, trips: Trips, folds: NDArray, untrained: Ensemble, spec: BatchSpec) -> None:
        """`folds` is (N,), and `untrained` gives the site map and the scaling."""
        features = step_features(trips.steps, untrained.site, untrained.scaling, np.float32)
        self._columns = *features, untrained.site.to_local(trips.destinations).astype(np.float32)
        typical = np.median(trips.weights)
        on_the_way = trips.weights.clip(max=10 * typical)
        self._weights = np.where(trips.arrived, ARRIVED_WEIGHT * typical, on_the_way)
        self._trips, self._folds, self._untrained, self._spec = trips, folds, untrained, spec
        lengths = trips.steps.lengths
        self._track_end = np.repeat(np.cumsum(lengths) - 1, lengths)
        self._track_start = self._track_end + 1 - np.repeat(lengths, lengths)

    def draw(self, excluded: list[int], count: int, rng: Generator) -> list[ApproachBatch]:
        """Return `count` batches, in which no step of the `excluded` folds has any weight."""
        included = ~np.isin(self._folds, excluded)
        middles = rng.choice(np.flatnonzero(included), (count, SEGMENTS))
        return [self._batch(row, included, rng) for row in middles]

    def validate(self, block: BlockWeights, fold: int) -> tuple[float, float]:
        """Return the sum of a block's weighted losses on a fold, and the sum of the weights."""
        rows = np.flatnonzero(self._folds == fold)
        # Of a large fold, only every nth run of consecutive steps is scored.
        runs = np.cumsum(self._trips.steps.begins[rows] | (np.diff(rows, prepend=-2) > 1))
        stride = len(rows) // VALIDATION_STEPS + 1
        kept = np.flatnonzero(runs % stride == 0)[: 2 * VALIDATION_STEPS]
        if not len(rows := rows[kept]):
            return 0.0, 0.0
        inputs, geometry, destinations = (column[rows] for column in self._columns)
        lengths = np.unique(runs[kept], return_counts=True)[1]
        model = self._untrained.with_blocks([block])
        losses = model.losses(StepFeatures(inputs, geometry), lengths, destinations)
        weights = self._weights[rows] * ~self._trips.arrived[rows]
        return float(losses @ weights), float(weights.sum())

    def _batch(self, middles: NDArray, included: NDArray, rng: Generator) -> ApproachBatch:
        first, last = self._track_start[middles], self._track_end[middles]
        starts = np.minimum(middles - SEGMENT_STEPS // 2, last + 1 - SEGMENT_STEPS)
        wanted = np.maximum(starts, first) + np.arange(SEGMENT_STEPS)[:, None]
        rows = np.minimum(wanted, last)  # a short track is padded with its last step
        is_used = (rows == wanted) & included[rows]
        inputs, geometry, destinations = (column[rows] for column in self._columns)
        on_the_way = np.flatnonzero(is_used & ~self._trips.arrived[rows])
        chosen = draw_approaches(destinations.reshape(-1, 3)[on_the_way], self._spec, rng)
        weights = self._weights[rows] * is_used
        return ApproachBatch(inputs, geometry, destinations, weights, on_the_way[chosen])


def draw_approaches(destinations: NDArray, spec: BatchSpec, rng: Generator) -> NDArray:
    """Return (at most P, K) indices into `destinations`. Each row lies in one stop's vicinity."""
    is_free, rows = np.ones(len(destinations), dtype=bool), list[NDArray]()
    while is_free.any() and len(rows) < spec.stops:
        to_stop = distances(destinations, destinations[rng.choice(np.flatnonzero(is_free))])
        near = np.flatnonzero(to_stop <= spec.vicinity)
        rows.append(rng.choice(near, spec.approaches, replace=len(near) < spec.approaches))
        is_free &= to_stop >= spec.separation
    return np.array(rows, dtype=np.int64).reshape(-1, spec.approaches)


def assign_folds(trips: Trips, test_share: float, blocks: int, rng: Generator) -> NDArray:
    """Return (N,) a fold for each step, by whole tracks.

    With few tracks it goes by trips, and the last trips of each track are the test fold.
    """
    tracks, n_folds = trips.steps.tracks, max(blocks, MIN_FOLDS)
    if tracks[-1] + 1 >= FEW_TRACKS:
        ranks = rng.permutation(tracks[-1] + 1)
        return np.where(ranks < round(test_share * len(ranks)), TEST_FOLD, ranks % n_folds)[tracks]
    trip = trips.numbers
    earlier_trips = trip - trip[trips.steps.begins][tracks]
    is_late = earlier_trips >= np.ceil((1 - test_share) * np.bincount(tracks, trips.ends))[tracks]
    return np.where(is_late, TEST_FOLD, rng.permutation(trip[-1] + 1)[trip] % n_folds)
