import numpy as np
import pytest

from wayfold.algorithms.control import replay
from wayfold.algorithms.control.replay import ReplayBatch, ReplayBuffer


def filled(rows, seeds=None):
    """One environment's steps, each as (observation, reward, next task, ended)."""
    made = []
    for observation, reward, next_task, ended in rows:
        row, none = np.float32([observation]), np.zeros(0)
        fields = row, 0, float(reward), row, False, ended, 0, next_task, *[none] * 4
        made.append(ReplayBatch(*(np.array([field]) for field in fields)))
    buffer = ReplayBuffer(made[0])
    for steps, seed in zip(made, seeds or range(len(made)), strict=True):
        buffer.add(steps, np.array([[seed, 0]]))
    return buffer


def draw(buffer, length=1):
    return buffer.sample((20_000,), length, np.random.default_rng(0))


def test_a_rare_step_is_drawn_as_often_as_a_common_one():
    steps, *_ = draw(filled([(0, 0, 0, False)] * 99 + [(1, 0, 0, False)]))
    assert steps.observations.mean() == pytest.approx(0.5, abs=0.02)


def test_a_switch_weighs_more_than_other_steps():
    steps, *_ = draw(
        filled([(observation, 0, int(observation == 0), False) for observation in range(101)])
    )
    assert steps.next_tasks.mean() == pytest.approx(1 / (1 + 100**0.3), abs=0.02)


def test_chance_outcomes_keep_their_odds():
    steps, *_ = draw(filled([(0, 0, 0, False)] * 90 + [(0, 1, 1, False)] * 10))
    assert steps.rewards.mean() == pytest.approx(0.1, abs=0.01)


def test_the_luck_of_a_seed_counts_once_however_often_it_is_replayed():
    rows, seeds = [(0, 0, 0, False)] * 9 + [(0, 1, 1, False)] * 991, [*range(9)] + [9] * 991
    assert draw(filled(rows, seeds))[0].rewards.mean() == pytest.approx(0.1, abs=0.01)


def test_only_a_step_that_has_had_two_outcomes_is_random():
    buffer = filled([(0, 0, 0, False), (1, 0, 0, False)] * 9)
    last = buffer.sample((1,), 1, np.random.default_rng(0))[0]
    accident = ReplayBatch(*(field[0] for field in last))._replace(terminated=np.array([True]))
    buffer.add(accident, np.array([[99, 0]]))
    steps, _, are_random = draw(buffer)
    np.testing.assert_array_equal(are_random, (steps.observations == last.observations)[..., 0])


def test_sequences_stop_at_the_episodes_end_and_at_the_rings_head(monkeypatch):
    monkeypatch.setattr(replay, "MAX_STEPS", 5)
    steps, mask, _ = draw(filled([(time, time, 0, time == 4) for time in range(7)]), length=3)
    sequences = {tuple(rewards[kept]) for rewards, kept in zip(steps.rewards, mask, strict=True)}
    assert sequences == {(2, 3, 4), (3, 4), (4,), (5, 6), (6,)}


@pytest.mark.parametrize("exact_steps", [0, 1_000], ids=["part full", "wrapped"])
def test_noise_in_the_latest_rewards_is_averaged_out(monkeypatch, exact_steps):
    monkeypatch.setattr(replay, "MAX_STEPS", 1_000)
    monkeypatch.setattr(replay, "_STEPS_TESTED_FOR_NOISE", 300)
    noisy = np.random.default_rng(0).normal(5, 1, 400)
    rows = [(0, 0, 0, False)] * exact_steps + [(1, reward, 0, False) for reward in noisy]
    steps, *_ = draw(filled(rows))
    np.testing.assert_allclose(steps.rewards[steps.observations[..., 0] == 1], noisy.mean(), 0.01)
