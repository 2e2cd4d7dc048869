"""The codec for vectors: one-hot codes for categories, and soft bins for real numbers.

A soft bin is a triangular basis function. It is 1 at its own knot and falls to 0 at the knots on
either side, so a number is shared between its two nearest bins. The knots come from the data, so
units do not matter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Tuple

from ..spaces import Layout
from .codec import Codec

MAX_BINS = 16
MAX_EXACT_BINS = 32
"""A real column with at most this many distinct values gets a bin for each, like a category."""
TOTAL_BINS = 512
"""The real columns share this many bins, so wide observations get fewer per column."""
_SCALED_LIMIT = 4.0
"""Where a scaled value is clipped. The range that was seen in fitting is -1 to 1."""
_STORED_ARRAYS = "column", "centre", "rise", "fall", "peak", "low"
"""These field names are also the file format."""


class LearntFeatures(Box):
    """The outputs of a network. They get two bins each, since finer ones would only fit noise."""


@dataclass(frozen=True)
class SoftBinCodec(Codec):
    """Each feature is `min(rise * d, fall * d) + peak`, clipped below at `low`.

    Here `d` is how far the feature's `column` lies past its `centre`, and each array is (size,).
    Triangles at the whole numbers give a one-hot code. A real column also gets its scaled value,
    as a feature whose two slopes are equal.
    """

    kind = "soft_bins"

    column: np.ndarray
    centre: np.ndarray
    rise: np.ndarray
    fall: np.ndarray
    peak: np.ndarray
    low: np.ndarray

    @classmethod
    def accepts(cls, space: Space[Any]) -> bool:
        """Accept any space, as the last resort. `layout_for` explains why one is unusable."""
        return True

    @classmethod
    def layout_for(cls, space: Space[Any]) -> Layout:
        return Layout.of(space)

    @classmethod
    def fit(cls, space: Space[Any], rows: np.ndarray) -> Self:
        layout = cls.layout_for(space)
        leaves = space if isinstance(space, Tuple) else ()
        learnt = [[index] for index, leaf in enumerate(leaves) if isinstance(leaf, LearntFeatures)]
        is_learnt = np.array([part.path in learnt for part in layout.parts for _ in part.sizes])
        max_bins = np.where(
            is_learnt, 2, _bins_per_column(rows[:, (layout.sizes == 0) & ~is_learnt])
        )
        features: list[tuple[float, ...]] = []
        for column, categories in enumerate(layout.sizes):
            values, bins = rows[:, column], max_bins[column]
            knots = np.arange(categories) if categories else _knots(values, bins)
            slopes = 1 / np.diff(knots.astype(np.float64))
            for centre, rise, fall in zip(knots, [0, *slopes], [*-slopes, 0], strict=True):
                features.append((column, centre, rise, fall, 1, 0))
            if not categories:
                low, high = float(knots[0]), float(knots[-1])
                slope = 2 / ((high - low) or 1)
                features.append((column, (low + high) / 2, slope, slope, 0, -_SCALED_LIMIT))
        table = np.array(features).T
        return cls(layout, table[0].astype(np.int64), *(row.astype("f4") for row in table[1:]))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        distance = rows[..., self.column] - self.centre
        unclipped = np.minimum(self.rise * distance, self.fall * distance) + self.peak
        return np.minimum(np.maximum(unclipped, self.low), _SCALED_LIMIT)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low, np.full_like(self.low, _SCALED_LIMIT)

    def binned_columns(self) -> np.ndarray:
        has_many = np.bincount(self.column, self.peak) > 2
        columns = [column for column in self.column[self.low < 0] if has_many[column]]
        return np.equal.outer(columns, self.column).astype(np.float32)

    def share_out_of_range(self, rows: np.ndarray) -> float:
        """Return the share of rows that lie clearly past the knots, in the worst real column."""
        is_scaled = self.low < 0
        scaled = (rows[:, self.column[is_scaled]] - self.centre[is_scaled]) * self.rise[is_scaled]
        return float((np.abs(scaled) > 1.05).mean(axis=0).max(initial=0))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in _STORED_ARRAYS}

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(layout, **arrays)


def _bins_per_column(rows: np.ndarray) -> int:
    """Share out TOTAL_BINS. A column with few values leaves the rest of its share to the others."""
    distinct = [len(np.unique(column)) for column in rows.T]
    totals = np.minimum.outer(np.arange(1, MAX_EXACT_BINS + 1), np.array(distinct, int)).sum(axis=1)
    return int((totals <= TOTAL_BINS).sum())


def _knots(values: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the centres of one real column's bins, in rising order."""
    distinct = np.unique(values)
    if len(distinct) <= min(MAX_EXACT_BINS, max(2, max_bins)):
        return distinct
    # Quantiles of the distinct values, so that one common value does not take most bins.
    levels = np.linspace(0, 1, int(np.clip(max_bins, 2, MAX_BINS)))
    return np.unique(np.quantile(distinct, levels).astype(np.float32))
