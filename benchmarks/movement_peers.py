"""The next cell by the PHMM, hmmlearn, a Markov model and an MLP, on the same held-out tracks.

OMP_NUM_THREADS=1 python benchmarks/movement_peers.py [TRACKS] --cell METRES [--features paper]

Without TRACKS, it uses the simulated store. It prints rows of the manual's table.
"""

import argparse
import logging
import tempfile
import warnings
from functools import partial
from itertools import product

import numpy as np
from hmmlearn.hmm import GaussianHMM
from hmmlearn.stats import log_multivariate_normal_density
from phmm_real import Split
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tabling import spread, timed

import wayfold
from wayfold.algorithms.cells import grid_addresses
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store

NONE = 10**9  # as a move: the track began, or left
LEAST_CHANCE = 1e-4  # No model pays more than this for an outcome that it never saw.


def phmm(split):
    """Each method gives, for each held-out visit, whether it was right and the truth's chance."""
    with tempfile.TemporaryDirectory() as out:
        model = wayfold.load(
            wayfold.fit(split.table.filter(~split.held), seed=split.seed, min_tracks=1, out=out)
        )
    rows, truths = [], np.array([*split.names, None])[split.truth[:, 0]]
    for visit, truth in zip(split.table.filter(split.held).to_pylist(), truths, strict=True):
        if visit["step"] == 0:
            track = model.filter()
        track.update(visit)
        chances = track.forecast()
        rows.append((next(iter(chances)) == truth, chances.get(truth, 0)))
    return np.transpose(rows)


def markov(split):
    found = split.markov_forecasts(2, 1)
    return found.likeliest[:, 0] == split.truth[:, 0], found.probability_of_truth[:, 0]


def beliefs(data, features, train, states):
    """hmmlearn's own posteriors look ahead, so its fitted model is filtered here."""
    ridge = np.tile(0.1 * np.eye(features.shape[1]), (states, 1, 1))
    # Without these, a state that loses its last visit makes the whole model NaN.
    priors = {"covars_prior": ridge, "means_weight": 0.01, "transmat_prior": 1.01}
    priors["covars_weight"] = features.shape[1] + 1
    model = GaussianHMM(states, "full", n_iter=30, random_state=0, **priors)
    model.fit(features[train], np.unique(data.tracks[train], return_counts=True)[1])
    spreads = model.covars_ + 0.01 * np.eye(features.shape[1])
    found = log_multivariate_normal_density(features, model.means_, spreads, "full")
    for at, step in enumerate(data.steps):
        prior = found[at - 1] @ model.transmat_ if step else model.startprob_
        found[at] = softmax(found[at] + np.log(prior + 1e-6))
    return found


def tuned(split, views, classifiers):
    """Every candidate sees the last two cells. It may name the next cell or the move to it."""
    data, train, place = split.data, ~split.held, grid_addresses(split.names)
    before = np.where(data.steps > 0, np.roll(data.cells, 1), -1)
    entry = np.where(data.steps > 0, place[data.cells] - place[before], NONE)
    labels = OneHotEncoder(sparse_output=False).fit_transform(np.c_[data.cells, before, entry])
    scaled = StandardScaler().fit(data.features[train]).transform(data.features)
    moves = np.append(place, 0)[data.outcomes] - place[data.cells]
    targets = data.outcomes, np.where(data.outcomes == data.n_cells, NONE, moves)
    inputs = [np.float32(np.c_[labels, view(data, scaled, train)]) for view in views]
    checking = np.isin(data.tracks, np.unique(data.tracks[train])[::5])

    def tested(seen, make, target, fitted=train & ~checking, scored=checking):
        model = make().fit(seen[fitted], target[fitted])
        chances = model.predict_proba(seen[scored])
        is_true = model.classes_ == target[scored, None]
        return model.classes_[chances.argmax(axis=1)] == target[scored], (chances * is_true).sum(1)

    best = max(product(inputs, classifiers, targets), key=lambda it: tested(*it)[0].mean())
    return tested(*best, fitted=train, scored=split.held)


MLP = partial(MLPClassifier, (128,), learning_rate_init=0.003, max_iter=80, random_state=0)
METHODS = {
    "PHMM-2": phmm,
    "MM-2": markov,
    "hmmlearn": partial(
        tuned,
        views=[partial(beliefs, states=states) for states in (8, 16, 32)],
        classifiers=[partial(LogisticRegression, C=strength) for strength in (0.3, 3)],
    ),
    "MLP": partial(
        tuned,
        views=[lambda data, features, train: features],
        classifiers=[partial(MLP, alpha=alpha) for alpha in (0.01, 0.1, 0.5)],
    ),
}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks", nargs="?")
    parser.add_argument("--cell", type=float, required=True)
    parser.add_argument("--features", default="rough")
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=METHODS, choices=METHODS)
    given = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    logging.disable(logging.WARNING)
    tracks = given.tracks or simulate_store(200)
    visits = wayfold.summarise(tracks, cell=given.cell, features=given.features)
    splits = [Split(visits, seed) for seed in range(given.splits)]
    with ray_running():
        for name in given.models:
            seconds, found = zip(*(timed(METHODS[name], split) for split in splits), strict=True)
            top1 = [100 * np.mean(right) for right, _ in found]
            loss = [-np.log(np.maximum(chance, LEAST_CHANCE)).mean() for _, chance in found]
            print(f"| | {name} | {spread(top1, 1)} | {spread(loss, 3)} | {spread(seconds)} |")
