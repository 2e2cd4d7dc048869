"""The K-means task classifier of equation 7."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

MAX_POINTS_PER_GROUP = 500


def task_centroids(states: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One centroid per group of a batch: (groups, dimension).

    Groups weigh alike and seed the search, or K-means would split a common task in two sooner
    than give a rare one a cluster.
    """
    members = [states[groups == group] for group in range(groups.max() + 1)]
    means = np.array([points.mean(axis=0) for points in members])
    sample = np.concatenate([rng.choice(points, MAX_POINTS_PER_GROUP) for points in members])
    if len(np.unique(sample, axis=0)) < len(means):
        return means
    # It warns when tasks all but coincide, which the encoder's agreement shows better.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(len(means), init=means, n_init=1).fit(sample).cluster_centers_
