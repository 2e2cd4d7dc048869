"""What the encoder reads at each step: the observation, and optionally the previous action."""

from dataclasses import dataclass

import numpy as np

from ..batches import SimilarityBatch
from ..spaces import Layout

# Soft bins: rows of categories and real numbers as inputs that a small network learns from.

MAX_BINS = 16
MAX_EXACT_BINS = 32
"""A real column with this few distinct values gets a bin for each, like a category."""
BINS_IN_ALL = 512
"""Wide observations get fewer bins per column."""
_REACH = 4.0
"""How far past the seen range, in half-widths, a scaled value still changes."""


@dataclass(frozen=True)
class Features:
    """Each feature is a clipped tent over one column: min(rise * d, fall * d) + peak.

    Here d is the distance past the feature's centre. Tents on whole numbers are a one-hot code.
    A real column also gets its scaled value, as a tent whose sides have the same slope.
    """

    column: np.ndarray
    centre: np.ndarray
    rise: np.ndarray
    fall: np.ndarray
    peak: np.ndarray
    low: np.ndarray

    @classmethod
    def fit(cls, layout: Layout, rows: np.ndarray) -> "Features":
        """Scale the bins of the real columns from sample rows, (steps, columns)."""
        budget = _bins_per_column(rows[:, layout.sizes == 0])
        tents: list[tuple[float, ...]] = []
        for column, size in enumerate(layout.sizes):
            knots = np.arange(size) if size else _knots(rows[:, column], budget)
            slopes = 1 / np.diff(knots.astype(np.float64))
            for centre, rise, fall in zip(knots, [0, *slopes], [*-slopes, 0], strict=True):
                tents.append((column, centre, rise, fall, 1, 0))
            if not size:
                low, high = float(knots[0]), float(knots[-1])
                slope = 2 / ((high - low) or 1)
                tents.append((column, (low + high) / 2, slope, slope, 0, -_REACH))
        columns, *shapes = np.array(tents).T
        return cls(columns.astype(np.int64), *(shape.astype(np.float32) for shape in shapes))

    @property
    def size(self) -> int:
        return len(self.column)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low, np.full_like(self.low, _REACH)

    def share_outside(self, rows: np.ndarray) -> float:
        """The largest share of rows that lie clearly past the range of one real column's bins."""
        scaled = self.low < 0
        offsets = (rows[:, self.column[scaled]] - self.centre[scaled]) * self.rise[scaled]
        return float((np.abs(offsets) > 1.05).mean(axis=0).max(initial=0))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """(..., columns) -> (..., size)."""
        distance = rows[..., self.column] - self.centre
        tent = np.minimum(self.rise * distance, self.fall * distance) + self.peak
        return np.minimum(np.maximum(tent, self.low), _REACH)


def _bins_per_column(rows: np.ndarray) -> int:
    """A column with few values leaves the rest of its share to the others."""
    distinct = [len(np.unique(column)) for column in rows.T]
    totals = np.minimum.outer(np.arange(1, MAX_EXACT_BINS + 1), distinct).sum(axis=1)
    return int((totals <= BINS_IN_ALL).sum())


def _knots(values: np.ndarray, budget: int) -> np.ndarray:
    distinct = np.unique(values)
    if len(distinct) <= min(MAX_EXACT_BINS, max(2, budget)):
        return distinct
    # Quantiles of the distinct values, so that one common value does not take most bins.
    shares = np.linspace(0, 1, int(np.clip(budget, 2, MAX_BINS)))
    return np.unique(np.quantile(distinct, shares).astype(np.float32))


@dataclass(frozen=True)
class Channel:
    layout: Layout
    features: Features

    @classmethod
    def fit(cls, layout: Layout, rows: np.ndarray) -> "Channel":
        return cls(layout, Features.fit(layout, rows))


@dataclass(frozen=True)
class Inputs:
    """Steps travel as compact rows, and become features only as they enter a cell.

    With actions, a row is the observation, the action, and a 1 unless the step is a reset.
    """

    observation: Channel
    action: Channel | None = None

    @property
    def size(self) -> int:
        return self.observation.features.size + (self.action.features.size if self.action else 0)

    def rows(self, observations: np.ndarray, actions: np.ndarray, acted: np.ndarray) -> np.ndarray:
        if self.action is None:
            return observations
        return np.concatenate([observations, actions, acted[..., None]], axis=-1, dtype=np.float32)

    def batch_rows(self, batch: SimilarityBatch) -> np.ndarray:
        return self.rows(batch.observations, batch.actions, batch.times > 0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """(..., row) -> (..., size)."""
        seen = self.observation.features(rows)
        if self.action is None:
            return seen
        done = self.action.features(rows[..., len(self.observation.layout.sizes) :])
        return np.concatenate([seen, done * rows[..., -1:]], axis=-1)
