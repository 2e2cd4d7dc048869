"""How long a visit lasts in each state: the `log_dwell` margin of the state's Gaussian."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri

from .emissions import gaussians
from .posterior import Posterior
from .scaling import Scaling

DWELL = "log_dwell"
QUANTILES = 64
LEAST_DEVIATION = 1e-3  # of log seconds
_LOG_RANGE = 25.0


class Dwell(NamedTuple):
    """Normal in log seconds, once bent at `knee` as `Scaling` bends a feature."""

    mean: NDArray[np.float64]  # (M, K)
    deviation: NDArray[np.float64]  # (M, K)
    knee: float

    @classmethod
    def of(cls, model: Posterior, scaling: Scaling, feature: int) -> Self:
        means, covariances = gaussians(model.coefficients)
        unit = scaling.deviation[feature] if np.isfinite(scaling.deviation[feature]) else 0.0
        # The blur kept the sampler's states from collapsing, and is no part of a visit.
        variance = (covariances[..., feature, feature] - scaling.blur[feature]).clip(min=0)
        return cls(
            scaling.mean[feature] + unit * means[..., feature],
            (unit * np.sqrt(variance)).clip(min=LEAST_DEVIATION),
            float(scaling.knee[feature]),
        )

    def quantiles(self) -> NDArray:
        """(M, K, QUANTILES) equally likely seconds."""
        scores = ndtri((np.arange(QUANTILES) + 0.5) / QUANTILES)
        return self._seconds(self.mean[..., None] + self.deviation[..., None] * scores)

    def medians(self) -> NDArray:
        return self._seconds(self.mean)

    def _seconds(self, bent: NDArray) -> NDArray:
        logs = self.knee * np.sinh(bent.clip(-_LOG_RANGE, _LOG_RANGE)) if self.knee else bent
        return np.exp(logs.clip(-_LOG_RANGE, _LOG_RANGE))

    def log_outlasts(self, seconds: NDArray) -> NDArray:
        """Log p(dwell > seconds). `seconds` has a last axis of its own, or none at all."""
        logs = np.log(seconds.clip(min=np.exp(-2 * _LOG_RANGE)))
        bent = np.arcsinh(logs / self.knee) if self.knee else logs
        return log_ndtr((self.mean[..., None] - bent) / self.deviation[..., None])
