import math

import numpy as np
import pytest

from wayfold.algorithms.outcomes import (
    Outcomes,
    number_distinct,
    reward_levels,
    without_time_discount,
)


def test_the_gain_is_that_of_predicting_the_steps_in_turn():
    # Context 1 has one outcome, and is dropped. In context 0 the state settles the outcome.
    states, values = np.array([0, 1] * 4 + [0, 1]), np.array([5, 7] * 4 + [7, 7])
    outcomes = Outcomes.of(np.arange(10), np.array([0] * 8 + [1, 1]), values)
    one_state = (0.5 / 1) * (1.5 / 2) * (2.5 / 3) * (3.5 / 4)
    assert outcomes.rows.tolist() == [*range(8)]
    assert outcomes.gain(states) == pytest.approx(math.log(one_state**2 / 0.5**8) - 1)
    assert outcomes.are_determined_by(states)
    assert outcomes.gain(np.zeros(10, int)) == 0


def test_dependence_is_told_from_a_hint_at_the_context():
    rng = np.random.default_rng(0)
    contexts, memory = rng.integers(500, size=4_000), rng.integers(2, size=4_000)
    noise = rng.random(4_000) < 0.2

    def outcomes(values):
        return Outcomes.of(np.arange(4_000), contexts, values ^ noise)

    assert outcomes(memory).depend_on(memory)
    assert not outcomes(contexts % 2).depend_on(contexts % 2 ^ (rng.random(4_000) < 0.1))


def test_levels_show_ties_and_not_order():
    rewards = np.array([0.5, 0.5, -2, 9, -2])
    for other in rewards, -1_000 * rewards, np.array([1e-9, 1e-9, 3e-9, 2e-9, 3e-9]):
        levels, is_noisy = reward_levels(other)
        assert (levels.tolist(), is_noisy) == ([0, 0, 1, 2, 1], False)


def test_a_rare_reward_stands_out_of_noise():
    rng = np.random.default_rng(0)
    is_rewarded = rng.random(5_000) < 0.02
    levels, is_noisy = reward_levels(is_rewarded + rng.normal(0, 0.3, 5_000))
    is_usual = levels == np.bincount(levels).argmax()
    assert is_noisy
    assert is_usual[~is_rewarded].mean() > 0.85
    assert is_usual[is_rewarded].mean() < 0.1


def test_distinct_rows_are_numbered_in_sorted_order_however_wide_their_range():
    rows = np.random.default_rng(0).choice([-(2**31), -1, 0, 2**32], size=(500, 5))
    expected = np.unique(rows, axis=0, return_inverse=True)[1]
    np.testing.assert_array_equal(number_distinct(*rows.T), expected)


def test_only_a_bonus_that_depends_on_the_time_is_given_one_value():
    times, rng = np.tile(np.arange(1, 41), 20), np.random.default_rng(0)
    is_paid = times == np.arange(800) // 40 % 10 + 1  # Twice at each of the first ten steps.
    is_fined = np.arange(800) == 39
    for bonus in 1 - times / 50, 1 + times / 50, rng.permutation(41)[times] + 1.0:
        rewards = is_paid * bonus - is_fined
        expected = is_paid * rewards[0] - is_fined
        np.testing.assert_array_equal(without_time_discount(rewards, times), expected)
    by_chance = (is_paid & (np.arange(800) < 400)) * rng.random(800)
    by_episode = is_paid * rng.integers(1, 4, 20).repeat(40) * (100 + times)
    for rewards in by_chance, by_episode:
        np.testing.assert_array_equal(without_time_discount(rewards, times), rewards)
