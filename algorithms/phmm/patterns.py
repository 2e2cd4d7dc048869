"""Movement patterns: states that are matched across draws, and only then averaged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from .sampler import IN_USE


@dataclass(frozen=True)
class Patterns:
    """P patterns, the commonest first."""

    visits: NDArray[np.float64]  # (cells, P) expected visits
    shares: NDArray[np.float64]  # (P,) of all visits
    means: NDArray[np.float64]  # (P, features) in the features' own units
    stability: NDArray[np.float64]  # (P,) the share of its visits that a draw agrees on
    typical: NDArray[np.int64]  # (N,) each visit's pattern in the reference draw
    certainty: NDArray[np.float64]  # (N,) the share of draws that agree

    def select(self, cells: NDArray[np.bool_], patterns: NDArray[np.bool_]) -> "Patterns":
        """Only these patterns, and no visit to any other cell."""
        number = np.append(np.where(patterns, np.cumsum(patterns) - 1, -1), -1)
        return Patterns(
            self.visits[:, patterns] * cells[:, None],
            self.shares[patterns],
            self.means[patterns],
            self.stability[patterns],
            number[self.typical],
            self.certainty,
        )


def find_patterns(paths: NDArray, cells: NDArray, n_cells: int, features: NDArray) -> Patterns:
    """`paths` is (draws, N) states. The reference is the latest draw with the median number."""
    in_use = [np.flatnonzero(np.bincount(path) >= IN_USE * len(path)) for path in paths]
    sizes = np.array([max(len(states), 1) for states in in_use])
    chosen = np.flatnonzero(sizes == np.sort(sizes)[len(sizes) // 2])[-1]
    size, commonest = sizes[chosen], np.argsort(-np.bincount(paths[chosen]), kind="stable")
    number = np.full(len(commonest), -1)
    number[commonest[:size]] = np.arange(size)
    reference = number[paths[chosen]]

    visits, sums = np.zeros(n_cells * size), np.zeros((size, features.shape[1]))
    agreed = np.zeros(len(cells))
    for path in paths:
        matched = match_states(path, reference, size)[path]
        kept = matched >= 0
        visits += np.bincount(cells[kept] * size + matched[kept], minlength=len(visits))
        for column, values in enumerate(features.T):
            sums[:, column] += np.bincount(matched[kept], values[kept], minlength=size)
        agreed += matched == reference

    by_cell, certainty, known = visits.reshape(n_cells, size), agreed / len(paths), reference >= 0
    stability = np.bincount(reference[known], certainty[known]) / np.bincount(reference[known])
    order = np.argsort(-by_cell.sum(axis=0), kind="stable")
    expected = by_cell[:, order] / len(paths)
    return Patterns(
        visits=expected,
        shares=expected.sum(axis=0) / expected.sum(),
        means=(sums / by_cell.sum(axis=0)[:, None])[order],
        stability=stability[order],
        typical=np.where(known, np.argsort(order)[reference], -1),
        certainty=certainty,
    )


def match_states(path: NDArray, reference: NDArray, size: int) -> NDArray:
    """The pattern of each state of `path`, or -1. `reference` is -1 at visits that have none.

    States and patterns are paired so as to share the most visits. A state that is left over, or
    paired with a stranger, joins whatever holds most of its visits.
    """
    n_states = int(path.max()) + 1
    pairs = path.astype(np.int64) * (size + 1) + reference + 1
    shared = np.bincount(pairs, minlength=n_states * (size + 1)).reshape(n_states, size + 1)
    matched = shared.argmax(axis=1) - 1
    states, patterns = linear_sum_assignment(shared[:, 1:], maximize=True)
    close = 2 * shared[states, patterns + 1] >= shared[states].max(axis=1)
    matched[states[close]] = patterns[close]
    return matched
