"""OpenDP's noise takes no seed, so each limit here fails by chance under once in a million runs."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import norm

from wayfold.algorithms.privacy.curator import FIXED_ONE, MAX_SELECTED, Curator, selection_weights


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-9), (1, 1e-7), (10, 1e-5)])
def test_the_whole_budget_meets_the_exact_curve_of_the_gaussian_mechanism(epsilon, delta):
    def exact_delta(sigma):  # Balle and Wang 2018, theorem 8
        a, b = 1 / (2 * sigma), epsilon * sigma
        return norm.cdf(a - b) - np.exp(epsilon) * norm.cdf(-a - b)

    sigma = Curator(1, epsilon, delta).deviation(1)
    assert exact_delta(sigma) < delta / 2 < exact_delta(0.85 * sigma)


def test_the_noise_has_its_stated_size_and_the_intervals_hold():
    curator = Curator(2, 1, 1e-7)
    noisy = curator.sums("zeros", csr_array((2, 4000)), 3, 0.5)
    assert noisy.deviation == pytest.approx(3 * 2**0.5 * curator.deviation(1), rel=1e-3)
    assert noisy.values.std() == pytest.approx(noisy.deviation, rel=0.06)
    assert np.mean(np.abs(noisy.values) < noisy.margin) == pytest.approx(0.95, abs=0.02)


def test_a_large_row_is_scaled_to_the_bound_and_a_small_one_is_whole():
    counts = csr_array([[3000.0, 4000, 0], [0, 1, 2]])
    assert Curator(2, 1000, 1e-7).sums("all", counts, 5, 1).values == pytest.approx(
        [3, 5, 2], abs=0.8
    )


def test_no_question_is_answered_past_the_budget():
    from opendp.mod import OpenDPException

    curator, counts = Curator(2, 1, 1e-7), csr_array(np.ones((2, 1)))
    curator.sums("first", counts, 1, 0.6)
    curator.choose_bound("second", counts, 1, 0.39)
    with pytest.raises(OpenDPException, match=r"ordering|budget"):
        curator.sums("third", counts, 1, 0.02)


def test_one_person_selects_nothing_however_much_they_visit():
    counts = np.zeros((400, 1002))
    counts[:, 0], counts[0, 1:1001], counts[1] = 1, 1, 1e6 * (np.arange(1002) == 1001)
    weights = selection_weights(csr_array(counts)).toarray()
    assert np.linalg.norm(weights, axis=1).max() <= FIXED_ONE
    assert np.count_nonzero(weights[0]) == MAX_SELECTED
    curator = Curator(400, 1, 1e-7)
    assert curator.select("cells", csr_array(counts), 1, 1).tolist() == [0]
    chance = norm.sf(curator.threshold(1, 1), 1, curator.deviation(1))
    assert 1e-8 < MAX_SELECTED * chance <= 5.01e-8


def test_the_bound_leaves_most_people_whole():
    sizes = np.r_[np.full(9000, 3.0), np.full(1000, 500.0)]
    assert (
        3 <= Curator(10_000, 1, 1e-7).choose_bound("it", csr_array(sizes[:, None]), 1000, 1) < 500
    )
