"""Gaussian emissions with a full covariance and a normal-inverse-Wishart (NIW) prior.

A Gaussian is kept in exponential-family form. A visit's log density is `statistics @ coefficients`,
so one matrix product scores every state.

The statistics are the expected ones of the features *blurred* by a little noise. That bounds each
state's variance from below, so that none collapses onto a repeated value, and it keeps the prior
conjugate.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from ..kernels import kernel


class NiwPrior(NamedTuple):
    """The NIW prior for scaled features. A covariance's prior mean is `variance` x the identity."""

    variance: float = 0.2
    covariance_weight: float = 1.0  # how many visits the prior on the covariance is worth
    mean_weight: float = 0.2  # how many visits the prior mean of 0 is worth (kappa)


def statistics(features: NDArray, blur: NDArray, dtype: type = np.float64) -> NDArray:
    """Return the (N, P) sufficient statistics: 1, each feature, and each product of two features.

    `features` is (N, D), and `blur` (D,) holds the variances that are added to the squares.
    """
    size = features.shape[1]
    result: NDArray = np.ones((len(features), n_statistics(size)), dtype=dtype)
    result[:, 1 : 1 + size], column = features, 1 + size
    for row in range(size):
        result[:, column : column + size - row] = features[:, row, None] * features[:, row:]
        result[:, column] += blur[row]
        column += size - row
    return result


def n_statistics(n_features: int) -> int:
    """Return P, the number of sufficient statistics."""
    return (n_features + 1) * (n_features + 2) // 2


@kernel
def totals_by_state(statistics: NDArray, states: NDArray, n_states: int) -> NDArray:
    """Sum the (N, P) statistics over the visits of each state, into (K, P) totals."""
    totals = np.zeros((n_states, statistics.shape[1]))
    for visit in range(len(states)):
        state = states[visit]
        for column in range(statistics.shape[1]):
            totals[state, column] += statistics[visit, column]
    return totals


def draw_coefficients(totals: NDArray, prior: NiwPrior, rng: np.random.Generator) -> NDArray:
    """Draw each state's Gaussian from its posterior. (K, P) totals give (P, K) coefficients."""
    mean, scatter, mean_weight, dof = _niw_posterior(totals, prior)
    n_states, size = mean.shape
    # Bartlett's decomposition of a Wishart draw.
    bartlett = np.tril(rng.standard_normal((n_states, size, size)), -1)
    diagonal = np.arange(size)
    bartlett[:, diagonal, diagonal] = np.sqrt(rng.chisquare(dof[:, None] - diagonal))
    root = np.linalg.cholesky(np.linalg.inv(scatter)) @ bartlett
    noise = np.linalg.solve(root.mT, rng.standard_normal((n_states, size, 1)))[..., 0]
    return _coefficients(mean + noise / np.sqrt(mean_weight)[:, None], root)


def expected_coefficients(totals: NDArray, prior: NiwPrior) -> NDArray:
    """Return (P, K) coefficients of Gaussians with the posterior predictive mean and covariance."""
    mean, scatter, mean_weight, dof = _niw_posterior(totals, prior)
    widening = (1 + 1 / mean_weight) / (dof - mean.shape[1] - 1)
    return _coefficients(mean, np.linalg.cholesky(np.linalg.inv(scatter * widening[:, None, None])))


def log_split_evidence(totals: NDArray, prior: NiwPrior) -> float:
    """Return the log Bayes factor of two Gaussians against one, for their (2, P) totals."""
    rows = np.vstack([totals, totals.sum(axis=0), np.zeros(totals.shape[1])])
    mean, scatter, mean_weight, dof = _niw_posterior(rows, prior)
    size = mean.shape[1]
    log_normaliser = gammaln((dof[:, None] - np.arange(size)) / 2).sum(axis=1)
    log_normaliser -= (dof * np.linalg.slogdet(scatter)[1] + size * np.log(mean_weight)) / 2
    return float(log_normaliser @ [1, 1, -1, -1])


def gaussians(coefficients: NDArray) -> tuple[NDArray, NDArray]:
    """Convert (..., P, K) coefficients to (..., K, D) means and (..., K, D, D) covariances."""
    by_state, size = coefficients.mT, n_features(coefficients.shape[-2])
    precision = np.zeros((*by_state.shape[:-1], size, size))
    rows, columns = _upper_triangle(size)
    precision[..., rows, columns] = -by_state[..., 1 + size :]
    covariance = np.linalg.inv(precision + precision.mT)
    return (covariance @ by_state[..., 1 : 1 + size, None])[..., 0], covariance


def n_features(n_statistics: int) -> int:
    """Return D, given P."""
    return (round(np.sqrt(8 * n_statistics + 1)) - 3) // 2


@cache
def _upper_triangle(size: int) -> tuple[NDArray, ...]:
    return np.triu_indices(size)


def _niw_posterior(totals: NDArray, prior: NiwPrior) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return each state's NIW mean, scatter matrix, weight of the mean and degrees of freedom."""
    size = n_features(totals.shape[1])
    count, first = totals[:, 0], totals[:, 1 : 1 + size]
    second = np.empty((len(totals), size, size))
    rows, columns = _upper_triangle(size)
    second[:, rows, columns] = second[:, columns, rows] = totals[:, 1 + size :]
    mean_weight = prior.mean_weight + count
    mean = first / mean_weight[:, None]
    scatter = second - first[:, :, None] * mean[:, None, :]
    scatter += prior.variance * prior.covariance_weight * np.eye(size)
    return mean, scatter, mean_weight, size + 1 + prior.covariance_weight + count


def _coefficients(mean: NDArray, root: NDArray) -> NDArray:
    """Return (P, K) coefficients from (K, D) means and (K, D, D) Cholesky factors of precisions."""
    size = mean.shape[1]
    precision = root @ root.mT
    linear = (precision @ mean[..., None])[..., 0]
    constant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
    constant -= ((linear * mean).sum(axis=1) + size * np.log(2 * np.pi)) / 2
    rows, columns = _upper_triangle(size)
    quadratic = precision[:, rows, columns] * np.where(rows == columns, -0.5, -1.0)
    return np.ascontiguousarray(np.column_stack([constant, linear, quadratic]).T)
