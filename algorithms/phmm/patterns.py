"""Movement patterns: hidden states that are matched across draws, and only then averaged.

Each draw numbers its states in its own way (label switching). So each draw's states are matched to
those of one reference draw, by the Hungarian algorithm on the visits that they share.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from .sampler import IN_USE_SHARE


@dataclass(frozen=True)
class Patterns:
    """The patterns of a fit, the commonest first."""

    visits: NDArray[np.float64]  # (S, patterns) expected visits
    shares: NDArray[np.float64]  # (patterns,) of all visits
    means: NDArray[np.float64]  # (patterns, D) in the features' own units
    stability: NDArray[np.float64]  # (patterns,) the share of its visits that a draw agrees on
    labels: NDArray[np.int64]  # (N,) each visit's pattern in the reference draw, or -1
    agreement: NDArray[np.float64]  # (N,) the share of draws that agree with that label

    def select(self, cells: NDArray[np.bool_], patterns: NDArray[np.bool_]) -> "Patterns":
        """Keep the patterns in the mask `patterns`, and the visits to the cells in `cells`."""
        number = np.append(np.where(patterns, np.cumsum(patterns) - 1, -1), -1)
        visits = self.visits[:, patterns] * cells[:, None]
        by_pattern = self.shares[patterns], self.means[patterns], self.stability[patterns]
        return Patterns(visits, *by_pattern, number[self.labels], self.agreement)


def find_patterns(paths: NDArray, cells: NDArray, n_cells: int, features: NDArray) -> Patterns:
    """Find the patterns in `paths`, the (draws, N) states of visits to the (N,) `cells`.

    The reference is the latest draw that has the median number of states in use.
    """
    in_use = [np.flatnonzero(np.bincount(path) >= IN_USE_SHARE * len(path)) for path in paths]
    sizes = np.array([max(len(states), 1) for states in in_use])
    chosen = np.flatnonzero(sizes == np.sort(sizes)[len(sizes) // 2])[-1]
    n_patterns, commonest = sizes[chosen], np.argsort(-np.bincount(paths[chosen]), kind="stable")
    number = np.full(len(commonest), -1)
    number[commonest[:n_patterns]] = np.arange(n_patterns)
    reference = number[paths[chosen]]

    visits, sums = np.zeros(n_cells * n_patterns), np.zeros((n_patterns, features.shape[1]))
    agreed = np.zeros(len(cells))
    for path in paths:
        matched = match_states(path, reference, n_patterns)[path]
        kept = matched >= 0
        visits += np.bincount(cells[kept] * n_patterns + matched[kept], minlength=len(visits))
        for column, values in enumerate(features.T):
            sums[:, column] += np.bincount(matched[kept], values[kept], minlength=n_patterns)
        agreed += matched == reference

    by_cell = visits.reshape(n_cells, n_patterns)
    agreement, known = agreed / len(paths), reference >= 0
    stability = np.bincount(reference[known], agreement[known]) / np.bincount(reference[known])
    order = np.argsort(-by_cell.sum(axis=0), kind="stable")
    expected = by_cell[:, order] / len(paths)
    shares, means = expected.sum(axis=0) / expected.sum(), sums / by_cell.sum(axis=0)[:, None]
    labels = np.where(known, np.argsort(order)[reference], -1)
    return Patterns(expected, shares, means[order], stability[order], labels, agreement)


def match_states(path: NDArray, reference: NDArray, n_patterns: int) -> NDArray:
    """Return the pattern of each state of `path`, or -1. `reference` is -1 at visits with none.

    States and patterns are paired so as to share the most visits. A state that is left over, or is
    paired with a pattern that it hardly overlaps, joins whatever holds most of its visits.
    """
    n_states = int(path.max()) + 1
    pairs = path.astype(np.int64) * (n_patterns + 1) + reference + 1
    shared = np.bincount(pairs, minlength=n_states * (n_patterns + 1)).reshape(n_states, -1)
    matched = shared.argmax(axis=1) - 1
    states, patterns = linear_sum_assignment(shared[:, 1:], maximize=True)
    close = 2 * shared[states, patterns + 1] >= shared[states].max(axis=1)
    matched[states[close]] = patterns[close]
    return matched
