"""The baseline for destinations: nearest neighbours on position plus heading, tuned."""

from itertools import product

import numpy as np
from scipy.spatial import KDTree

MOST_KEPT = 60_000  # fixes to look up
TUNED_ON = 400  # fixes of each of four folds
COUNTS = (10, 30, 100, 300, 1000)


def nearest_neighbours(training, test, extent, rng):
    """Two forecasts for `test`, each with the settings that did best on the training tracks.

    `plain` is the neighbours' mean destination. `strong` may take their geometric median instead,
    and may go by the way that each still had to go. Each argument has `track`, `xy` and `headings`
    (lags, fixes), with points as complex numbers. `training` has `goal` too.
    """
    kept = rng.permutation(len(training["xy"]))[:MOST_KEPT]
    xy, goal, headings = training["xy"][kept], training["goal"][kept], training["headings"][:, kept]
    fold = rng.integers(4, size=training["track"].max() + 1)[training["track"][kept]]

    def forecast(near, at, shift, rounds):
        goals = goal[near] + shift * (at[:, None] - xy[near])
        found = goals.mean(axis=1, keepdims=True)
        for _ in range(rounds):
            pull = 1 / (np.abs(goals - found) + 1e-6)
            found = (pull * goals).sum(axis=1, keepdims=True) / pull.sum(axis=1, keepdims=True)
        return found[:, 0]

    errors = {}
    for lag, weight in product(range(len(headings)), extent * np.array([0.01, 0.03, 0.1, 0.3, 1])):
        points = _points(xy, weight * headings[lag])
        for held in (fold == number for number in range(4)):
            asked = np.flatnonzero(held)[:TUNED_ON]
            near = np.flatnonzero(~held)[KDTree(points[~held]).query(points[asked], COUNTS[-1])[1]]
            for count, shift, rounds in product(COUNTS, (False, True), (0, 8)):
                misses = forecast(near[:, :count], xy[asked], shift, rounds) - goal[asked]
                errors.setdefault((lag, weight, count, shift, rounds), []).extend(np.abs(misses))
    ranked = sorted(errors, key=lambda key: np.mean(errors[key]))
    chosen = {"plain": next(key for key in ranked if not any(key[3:])), "strong": ranked[0]}
    found = {}
    for name, (lag, weight, count, shift, rounds) in chosen.items():
        tree = KDTree(_points(xy, weight * headings[lag]))
        near = tree.query(_points(test["xy"], weight * test["headings"][lag]), count)[1]
        found[name] = forecast(near, test["xy"], shift, rounds)
    return found


def _points(xy, heading):
    return np.column_stack([xy.real, xy.imag, heading.real, heading.imag])
