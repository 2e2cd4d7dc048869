"""The model's input: tracks as flat arrays, and the scaling of their features.

Tracks lie end to end without padding, so memory is proportional to the number of visits.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

UNSEEN = -1
"""The outcome of a visit whose track was cut short there, so that its next cell is not known."""
HIDDEN = -2
"""The outcome of a visit that led to a cell which the model lacks."""

FEW_TRACKS = 10  # With fewer, the ends of tracks are held out instead of whole tracks.


def sample_tracks(tracks: NDArray, size: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return an (N,) mask of at most `size` rows: random whole tracks, the last one cut short.

    `tracks` (N,) is each row's track, numbered from 0 in ascending order.
    """
    order = np.argsort(rng.permutation(tracks[-1] + 1)[tracks], kind="stable")
    keep = np.zeros(len(tracks), dtype=bool)
    keep[order[:size]] = True
    return keep


@dataclass(frozen=True)
class Sequences:
    """N visits with D features each, one track after another. Cells are numbered from 0."""

    cells: NDArray[np.int32]  # (N,)
    outcomes: NDArray[np.int32]  # (N,) the next cell, `n_cells` for leaving, or UNSEEN
    steps: NDArray[np.int32]  # (N,) from 0 in each track
    features: NDArray[np.float64]  # (N, D)
    n_cells: int

    @classmethod
    def of_tracks(cls, cells: NDArray, features: NDArray, lengths: NDArray, n_cells: int) -> Self:
        """Build sequences from whole tracks of the given `lengths`. Each ends by leaving."""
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
        """The (N,) track of each visit, numbered from 0."""
        return np.cumsum(self.steps == 0) - 1

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Keep whole tracks or their beginnings. The last outcome of a cut track becomes UNSEEN."""
        cut = np.roll(~keep & (self.steps > 0), -1)
        outcomes = np.where(cut, UNSEEN, self.outcomes).astype(np.int32)
        columns = self.cells[keep], outcomes[keep], self.steps[keep], self.features[keep]
        return type(self)(*columns, self.n_cells)

    def held_out(self, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
        """Return an (N,) mask of that share of the tracks or, if they are few, of their ends."""
        tracks = self.tracks
        lengths = np.bincount(tracks)
        if len(lengths) < FEW_TRACKS:
            return self.steps >= np.ceil((1 - share) * lengths)[tracks]
        return (rng.permutation(len(lengths)) < round(share * len(lengths)))[tracks]

    def sample(self, size: int, rng: np.random.Generator) -> Self:
        """Return at most `size` visits: tracks picked at random, the last of them cut short."""
        return self.select(sample_tracks(self.tracks, size, rng))

    def ahead(self, horizon: int) -> NDArray[np.int32]:
        """Return the (N,) outcome `horizon` visits later. A track that has left stays gone."""
        last = np.flatnonzero(np.roll(self.steps == 0, -1))[self.tracks]
        return self.outcomes[np.minimum(np.arange(len(self)) + horizon - 1, last)]


MAX_Z_SCORE = 8.0  # Scaled features are clipped here, or an outlier would get a state to itself.
MIN_BLUR = 0.05  # in standard deviations
ROUNDING_BLUR = 0.25  # as a share of the step between the values of a rounded feature
MAX_ROUNDED_VALUES = 24  # A feature with no more distinct values than this counts as rounded.
MIN_SKEWNESS = 1.5  # A non-negative feature that is more skewed has its tail compressed.


class Scaling(NamedTuple):
    """Standardises features, after an inverse hyperbolic sine for the skewed ones.

    The field names are part of the format of stored models.
    """

    knee: NDArray[np.float64]  # (D,) the tail above this value is made logarithmic. 0: none is.
    mean: NDArray[np.float64]  # (D,)
    deviation: NDArray[np.float64]  # (D,) infinite for a constant feature
    blur: NDArray[np.float64]  # (D,) the smallest variance that a state can have, after scaling

    @classmethod
    def of(cls, features: NDArray) -> Self:
        """Estimate the scaling of (N, D) features."""
        knee = np.array([_knee(column) for column in features.T])
        compressed = _compress_tails(features, knee)
        deviation = np.where(np.ptp(compressed, axis=0) > 0, compressed.std(axis=0), np.inf)
        steps = np.array([_rounding_step(column) for column in compressed.T]) / deviation
        blur = np.maximum(ROUNDING_BLUR * steps, MIN_BLUR) ** 2
        return cls(knee, compressed.mean(axis=0), deviation, blur)

    def apply(self, features: NDArray) -> NDArray:
        """Scale (N, D) features. One that was constant in training becomes 0."""
        z_scores = (_compress_tails(features, self.knee) - self.mean) / self.deviation
        return z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)


def _knee(column: NDArray) -> float:
    """Return the upper quartile of a skewed, non-negative feature's positive values, or else 0."""
    if column.min() < 0 or np.ptp(column) == 0:
        return 0.0
    centred = (column - column.mean()) / np.ptp(column)
    skewed = np.mean(centred**3) > MIN_SKEWNESS * np.mean(centred**2) ** 1.5
    return float(np.quantile(column[column > 0], 0.75)) if skewed else 0.0


def _compress_tails(features: NDArray, knee: NDArray) -> NDArray:
    return np.where(knee > 0, np.arcsinh(features / np.where(knee > 0, knee, 1)), features)


def _rounding_step(column: NDArray) -> float:
    """Return the usual gap between the values of a rounded feature, or 0 if it is not rounded."""
    values = np.unique(column)
    return float(np.median(np.diff(values))) if 1 < len(values) <= MAX_ROUNDED_VALUES else 0.0
