"""Putting any features on one scale, on which Gaussians fit them."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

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
