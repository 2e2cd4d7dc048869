"""What the move achieves. `test_geweke.py` tests that it keeps the posterior."""

import numpy as np
import pytest
from scipy import stats

from wayfold.algorithms.phmm import emissions
from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.sampler import Hyperparameters, new_chain, run_sweeps
from wayfold.algorithms.phmm.sequences import Sequences

VISITS, FEATURES = 600, 8


def test_the_evidence_for_a_split_is_a_product_of_students_densities():
    points, prior = np.random.default_rng(0).normal(size=(7, 2)), emissions.NiwPrior()

    def log_evidence(points):
        mean, scatter = np.zeros(2), prior.variance * prior.covariance_weight * np.eye(2)
        weight, dof, total = prior.mean_weight, 2 + prior.covariance_weight, 0.0
        for point in points:
            shape = scatter * (weight + 1) / (weight * dof)
            total += stats.multivariate_t(mean, shape, dof).logpdf(point)
            scatter = scatter + weight / (weight + 1) * np.outer(point - mean, point - mean)
            mean, weight, dof = (weight * mean + point) / (weight + 1), weight + 1, dof + 1
        return total

    parts = points[:3], points[3:]
    totals = np.array([emissions.statistics(part, np.zeros(2)).sum(axis=0) for part in parts])
    expected = sum(map(log_evidence, parts)) - log_evidence(points)
    assert emissions.log_split_evidence(totals, prior) == pytest.approx(expected)


def sweeps_to_the_true_number(n_true, rate, seed, limit=60):
    rng = np.random.default_rng(seed)
    true = rng.integers(n_true, size=VISITS)
    features = rng.normal(size=(n_true, FEATURES))[true] + rng.normal(0, 0.4, (VISITS, FEATURES))
    data = Sequences.of_tracks(rng.integers(3, size=VISITS), features, np.full(60, 10), 3)
    visits = index_corpus(data, 2, np.zeros(FEATURES)).visits
    hyper = Hyperparameters(split_merge_rate=rate)
    chain = new_chain(visits, np.zeros(VISITS, int), hyper, rng)
    for sweep in range(1, limit):
        chain = run_sweeps(visits, chain, hyper, 1).chain
        # The posterior itself has small states that come and go.
        if np.count_nonzero(np.bincount(chain.draw.seating.states) > VISITS / 10) == n_true:
            return sweep
    return limit


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_that_starts_from_one_state_finds_three_only_with_the_move(seed):
    assert sweeps_to_the_true_number(3, 0.5, seed) < sweeps_to_the_true_number(3, 0, seed) == 60
