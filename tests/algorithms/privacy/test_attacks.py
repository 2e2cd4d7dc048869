import numpy as np
import pytest

from wayfold.algorithms.privacy.attacks import (
    AttackErrors,
    SharedVisits,
    TradeOff,
    TruePositions,
    attack,
    recommend,
    sum_distances,
)


def test_summing_worked_by_hand():
    """The entrance is guessed a metre off on each axis, and each border corrects one of them."""
    low = np.array([[0.0, 0], [10, 0], [10, 10]])
    visits = SharedVisits(np.arange(3), np.array([True, False, False]), low, low + 10)
    moves, entrance = np.array([[8.0, 1], [3, 6], [1, 2]]), np.full((3, 2), [3.0, 4])
    assert sum_distances(visits, moves, entrance).tolist() == [[10, 5], [13, 10], [14, 12]]


@pytest.mark.parametrize("n_visits", [600, 6000], ids=["with boosting", "without"])
def test_the_regressor_recovers_what_features_determine_despite_outliers(n_visits):
    """The mean is linear in one feature and the exit is a step in another, but for a tenth."""
    rng, low = np.random.default_rng(0), np.zeros((n_visits, 2))
    visits = SharedVisits(np.zeros(n_visits, np.int64), np.ones(n_visits, bool), low, low + 10)
    features = {"a": rng.random(n_visits), "b": rng.integers(3, size=n_visits)}
    mean, exits = low + 10 * features["a"][:, None], low + 9 * (features["b"] == 1)[:, None]
    is_outlier = rng.random((n_visits, 1)) < 0.1
    truth = TruePositions(*(np.where(is_outlier, 10, each) for each in (low, mean, exits)))
    errors = attack(visits, features, truth, np.arange(n_visits) % 4 == 0, seed=0)
    assert errors.regressor_mean < 0.01
    assert errors.regressor_exit < 0.01
    assert attack(visits, {}, truth, np.arange(n_visits) % 4 == 0, seed=0).regressor_mean > 3


def test_advice_wants_features_that_gain_and_do_not_leak():
    def option(cell, features, share, lead):
        return TradeOff(cell, features, AttackErrors(1, 1, cell * share), share, 0.5 + lead, lead)

    bare = [option(cell, "none", 1, 0) for cell in (2, 4)]
    leaking, idle = option(2, "coarse", 0.5, 0.2), option(2, "rough", 0.9, 0.01)
    larger, asked = option(4, "rough", 0.7, 0.1), option(2, "rough", 0.7, 0.1)
    assert recommend([*bare, leaking, idle], 2) is bare[0]
    assert recommend([*bare, leaking, idle, larger], 2) is larger
    assert recommend([*bare, leaking, larger, asked], 2) is asked
