"""Putting any features on one scale, on which Gaussians fit them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Tracks as flat arrays, so that memory follows the number of visits.

UNSEEN = -1
"""The outcome of a visit whose sequel was cut off."""
HIDDEN = -2
"""The outcome of a visit that led to a cell which the model lacks."""

FEW_TRACKS = 10


def sample_tracks(tracks: NDArray, size: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Which rows to keep, of whole tracks but for the last. `tracks` numbers each row's, from 0."""
    order = np.argsort(rng.permutation(tracks[-1] + 1)[tracks], kind="stable")
    keep = np.zeros(len(tracks), dtype=bool)
    keep[order[:size]] = True
    return keep


@dataclass(frozen=True)
class Sequences:
    """N visits to `n_cells` cells, one track after another. Outcome `n_cells` is leaving."""

    cells: NDArray[np.int32]  # (N,)
    outcomes: NDArray[np.int32]  # (N,) the next cell, leaving, or UNSEEN
    steps: NDArray[np.int32]  # (N,) from 0 in each track
    features: NDArray[np.float64]  # (N, D)
    n_cells: int

    @classmethod
    def of_tracks(cls, cells: NDArray, features: NDArray, lengths: NDArray, n_cells: int) -> Self:
        """Whole tracks, each of which ends by leaving."""
        ends = np.cumsum(lengths)
        outcomes = np.roll(cells, -1).astype(np.int32)
        outcomes[ends - 1] = n_cells
        steps = (np.arange(len(cells)) - np.repeat(ends - lengths, lengths)).astype(np.int32)
        features = np.ascontiguousarray(features, dtype=np.float64)
        return cls(np.asarray(cells, dtype=np.int32), outcomes, steps, features, n_cells)

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def tracks(self) -> NDArray[np.int64]:
        """(N,) each visit's track, from 0."""
        return np.cumsum(self.steps == 0) - 1

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Whole tracks or their beginnings. A track that is cut short loses its last outcome."""
        cut = np.roll(~keep & (self.steps > 0), -1)
        outcomes = np.where(cut, UNSEEN, self.outcomes).astype(np.int32)
        return replace(
            self,
            cells=self.cells[keep],
            outcomes=outcomes[keep],
            steps=self.steps[keep],
            features=self.features[keep],
        )

    def held_out(self, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
        """(N,) that share of the tracks or, if they are few, of the end of each track."""
        tracks = self.tracks
        lengths = np.bincount(tracks)
        if len(lengths) < FEW_TRACKS:
            return self.steps >= np.ceil((1 - share) * lengths)[tracks]
        return (rng.permutation(len(lengths)) < round(share * len(lengths)))[tracks]

    def sample(self, size: int, rng: np.random.Generator) -> Self:
        """At most `size` visits: tracks picked at random, the last of them cut short."""
        return self.select(sample_tracks(self.tracks, size, rng))

    def ahead(self, horizon: int) -> NDArray[np.int32]:
        """(N,) where each track is `horizon` visits later. Who has left stays gone."""
        last = np.flatnonzero(np.roll(self.steps == 0, -1))[self.tracks]
        return self.outcomes[np.minimum(np.arange(len(self)) + horizon - 1, last)]


LIMIT = 8.0  # standard deviations. A wilder value would get a state to itself.
LEAST_BLUR = 0.05  # in standard deviations
STEP_BLUR = 0.25  # of the step between the values of a rounded feature
FEW_VALUES = 24
SKEWED = 1.5


class Scaling(NamedTuple):
    """Each array has one entry per feature."""

    knee: NDArray[np.float64]  # above this a long tail is made logarithmic. 0: never.
    mean: NDArray[np.float64]
    deviation: NDArray[np.float64]
    blur: NDArray[np.float64]  # the least variance that a state can have, once scaled

    @classmethod
    def of(cls, features: NDArray) -> Self:
        knee = np.array([_knee(column) for column in features.T])
        bent = _bend(features, knee)
        deviation = np.where(np.ptp(bent, axis=0) > 0, bent.std(axis=0), np.inf)
        steps = np.array([_step(column) for column in bent.T]) / deviation
        return cls(
            knee, bent.mean(axis=0), deviation, np.maximum(STEP_BLUR * steps, LEAST_BLUR) ** 2
        )

    def apply(self, features: NDArray) -> NDArray:
        """A feature that was constant in training becomes 0."""
        return ((_bend(features, self.knee) - self.mean) / self.deviation).clip(-LIMIT, LIMIT)


def _knee(column: NDArray) -> float:
    if column.min() < 0 or np.ptp(column) == 0:
        return 0.0
    centred = (column - column.mean()) / np.ptp(column)
    skewed = np.mean(centred**3) > SKEWED * np.mean(centred**2) ** 1.5
    return float(np.quantile(column[column > 0], 0.75)) if skewed else 0.0


def _bend(features: NDArray, knee: NDArray) -> NDArray:
    return np.where(knee > 0, np.arcsinh(features / np.where(knee > 0, knee, 1)), features)


def _step(column: NDArray) -> float:
    values = np.unique(column)
    return float(np.median(np.diff(values))) if 1 < len(values) <= FEW_VALUES else 0.0
