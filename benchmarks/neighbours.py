"""The baseline for destinations: nearest neighbours on position plus heading, well tuned."""

from itertools import product

import numpy as np
from scipy.spatial import KDTree

MOST_KEPT = 60_000  # fixes to look up
MOST_TUNED = 2_500


def nearest_neighbours(training, test, extent, rng):
    """Forecasts for `test`, and the settings that did best on four folds of the training tracks.

    Each is a mapping with `track`, `xy` and `headings` (lags, fixes, 2). `training` has `goal` too.
    """
    kept = rng.permutation(len(training["xy"]))[:MOST_KEPT]
    xy, goal, headings = training["xy"][kept], training["goal"][kept], training["headings"][:, kept]
    fold = rng.integers(4, size=training["track"].max() + 1)[training["track"][kept]]
    errors = {}
    for lag, weight in product(range(len(headings)), extent * np.array([0.01, 0.03, 0.1, 0.3])):
        points = np.hstack([xy, weight * headings[lag]])
        for held in (fold == number for number in range(4)):
            asked = np.flatnonzero(held)[: MOST_TUNED // 4]
            near = np.flatnonzero(~held)[KDTree(points[~held]).query(points[asked], 1000)[1]]
            for count, shift, rounds in product((10, 30, 100, 300, 1000), (0, 1), (0, 8)):
                found = _pooled(xy, goal, near[:, :count], xy[asked], shift, rounds)
                error = np.linalg.norm(found - goal[asked], axis=1).mean()
                errors.setdefault((lag, weight, count, shift, rounds), []).append(error)
    lag, weight, count, shift, rounds = best = min(errors, key=lambda key: np.mean(errors[key]))
    tree = KDTree(np.hstack([xy, weight * headings[lag]]))
    near = tree.query(np.hstack([test["xy"], weight * test["headings"][lag]]), count)[1]
    return _pooled(xy, goal, near, test["xy"], shift, rounds), best


def _pooled(xy, goal, near, at, shift, rounds):
    """The mean or, after some rounds, the geometric median of the goals or of the ways to them."""
    goals = (goal @ [1, 1j])[near]
    if shift:
        goals += (at @ [1, 1j])[:, None] - (xy @ [1, 1j])[near]
    found = goals.mean(axis=1, keepdims=True)
    for _ in range(rounds):
        pull = 1 / (np.abs(goals - found) + 1e-6)
        found = (pull * goals).sum(axis=1, keepdims=True) / pull.sum(axis=1, keepdims=True)
    return np.hstack([found.real, found.imag])
