"""Gaussian features with a full covariance and a normal-inverse-Wishart prior.

A visit's log density is `statistics @ coefficients`, so one matrix product scores every state.
The statistics are those of the features *blurred* by a little noise. That bounds each state's
variance from below, so none collapses onto a value that repeats, and it stays conjugate.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import kernel


class Prior(NamedTuple):
    """For scaled features. Each covariance has the prior mean `variance` times the identity."""

    variance: float = 0.2
    covariance_visits: float = 1.0  # how many visits that belief is worth
    mean_visits: float = 0.2  # and how many the belief that the mean is 0


def statistics(features: NDArray, blur: NDArray, dtype: type = np.float64) -> NDArray:
    """(N, D) features and (D,) variances to (N, P): 1, each feature, each product of two."""
    size = features.shape[1]
    found: NDArray = np.ones((len(features), n_statistics(size)), dtype=dtype)
    found[:, 1 : 1 + size], at = features, 1 + size
    for row in range(size):
        found[:, at : at + size - row] = features[:, row, None] * features[:, row:]
        found[:, at] += blur[row]
        at += size - row
    return found


def n_statistics(n_features: int) -> int:
    return (n_features + 1) * (n_features + 2) // 2


@kernel
def totals_by_state(statistics: NDArray, states: NDArray, n_states: int) -> NDArray:
    totals = np.zeros((n_states, statistics.shape[1]))
    for visit in range(len(states)):
        state = states[visit]
        for column in range(statistics.shape[1]):
            totals[state, column] += statistics[visit, column]
    return totals


def draw_coefficients(totals: NDArray, prior: Prior, rng: np.random.Generator) -> NDArray:
    """(K, P) totals to the (P, K) coefficients of one draw from the posterior."""
    mean, scatter, mean_visits, freedom = _posterior(totals, prior)
    n_states, size = mean.shape
    # Bartlett's decomposition of a Wishart draw.
    bartlett = np.tril(rng.standard_normal((n_states, size, size)), -1)
    diagonal = np.arange(size)
    bartlett[:, diagonal, diagonal] = np.sqrt(rng.chisquare(freedom[:, None] - diagonal))
    root = np.linalg.cholesky(np.linalg.inv(scatter)) @ bartlett
    noise = np.linalg.solve(root.mT, rng.standard_normal((n_states, size, 1)))[..., 0]
    return _coefficients(mean + noise / np.sqrt(mean_visits)[:, None], root)


def expected_coefficients(totals: NDArray, prior: Prior) -> NDArray:
    """(P, K) coefficients of the Gaussians with the posterior predictive mean and covariance."""
    mean, scatter, mean_visits, freedom = _posterior(totals, prior)
    widening = (1 + 1 / mean_visits) / (freedom - mean.shape[1] - 1)
    return _coefficients(mean, np.linalg.cholesky(np.linalg.inv(scatter * widening[:, None, None])))


def gaussians(coefficients: NDArray) -> tuple[NDArray, NDArray]:
    """(..., P, K) coefficients back to (..., K, D) means and (..., K, D, D) covariances."""
    by_state, size = coefficients.mT, _n_features(coefficients.shape[-2])
    precision = np.zeros((*by_state.shape[:-1], size, size))
    precision[..., *np.triu_indices(size)] = -by_state[..., 1 + size :]
    covariance = np.linalg.inv(precision + precision.mT)
    return (covariance @ by_state[..., 1 : 1 + size, None])[..., 0], covariance


def _n_features(n_statistics: int) -> int:
    return (round(np.sqrt(8 * n_statistics + 1)) - 3) // 2


def _posterior(totals: NDArray, prior: Prior) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    size = _n_features(totals.shape[1])
    count, first = totals[:, 0], totals[:, 1 : 1 + size]
    second = np.empty((len(totals), size, size))
    rows, columns = np.triu_indices(size)
    second[:, rows, columns] = second[:, columns, rows] = totals[:, 1 + size :]
    mean_visits = prior.mean_visits + count
    mean = first / mean_visits[:, None]
    scatter = second - first[:, :, None] * mean[:, None, :]
    scatter += prior.variance * prior.covariance_visits * np.eye(size)
    return mean, scatter, mean_visits, size + 1 + prior.covariance_visits + count


def _coefficients(mean: NDArray, root: NDArray) -> NDArray:
    """From (K, D) means and the (K, D, D) lower Cholesky factors of the precisions."""
    size = mean.shape[1]
    precision = root @ root.mT
    linear = (precision @ mean[..., None])[..., 0]
    constant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
    constant -= ((linear * mean).sum(axis=1) + size * np.log(2 * np.pi)) / 2
    rows, columns = np.triu_indices(size)
    quadratic = precision[:, rows, columns] * np.where(rows == columns, -0.5, -1.0)
    return np.ascontiguousarray(np.column_stack([constant, linear, quadratic]).T)
