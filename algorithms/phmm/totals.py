"""How many of some independent tracks arrive."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.signal import convolve

from ...errors import WayfoldError


class Arrivals(NamedTuple):
    """A number of tracks, and the interval that holds it."""

    expected: float
    low: int
    high: int


def expected_arrivals(probabilities: ArrayLike, *, confidence: float = 0.9) -> Arrivals:
    """From one probability for each track. The interval is exact if they are."""
    chances = np.asarray(probabilities, dtype=float)
    if chances.ndim != 1 or not ((chances >= 0) & (chances <= 1)).all():
        raise WayfoldError("Give one probability, from 0 to 1, for each track.")
    if not 0 < confidence < 1:
        raise WayfoldError(f"The confidence cannot be {confidence!r}. Give a share, such as 0.9.")
    tail = (1 - confidence) / 2
    low, high = np.searchsorted(np.cumsum(_distribution(chances)), [tail, 1 - tail])
    return Arrivals(float(chances.sum()), int(low), min(int(high), len(chances)))


def _distribution(chances: np.ndarray) -> np.ndarray:
    """The Poisson binomial, by halves."""
    if len(chances) <= 1:
        return np.append(1 - chances.sum(), chances)
    return convolve(*map(_distribution, np.array_split(chances, 2)))
