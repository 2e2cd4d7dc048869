from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from wayfold import TaskAwareObservation
from wayfold.algorithms.control.evaluation import (
    EarlyStopping,
    evaluate,
    is_contextual_bandit,
    observations_repeat,
)


def test_episodes_side_by_side_equal_episodes_one_by_one(grid_encoder):
    def make(steps):
        return gym.make("wayfold/Grid-v0", max_episode_steps=steps)

    def stay(rows, memories, masks):
        return np.full(len(rows), 4), memories

    limits, seeds = [3, 9, 5], range(40)
    envs = [TaskAwareObservation(make(steps), grid_encoder) for steps in limits]
    evaluation = evaluate(envs, stay, 0, seeds)
    for seed in seeds:
        env = make(steps := limits[seed % 3])
        start, _ = env.reset(seed=seed)
        assert evaluation.returns[seed] == sum(env.step(4)[1] for _ in range(steps))
        assert evaluation.switches[seed] == (start.tolist() == [1, 1])


def test_long_episodes_are_fewer(grid_encoder):
    env = TaskAwareObservation(gym.make("wayfold/Grid-v0", max_episode_steps=1_000), grid_encoder)
    evaluation = evaluate([env], lambda rows, memories, masks: ([0], memories), 0, range(30))
    assert (len(evaluation.returns), evaluation.steps) == (3, 3_000)


def test_stopping_needs_a_rise_and_then_half_as_long_again_without_a_gain():
    stopping = EarlyStopping(baseline=0, patience=10)
    for steps, mean_return, tasks, cells, expected in [
        (10, 0, 1, 100, False),
        (50, 0, 1, 100, False),
        (60, 5, 1, 100, False),
        (89, 5.01, 1, 100, False),
        (90, 5, 1, 105, True),
        (91, 5, 2, 105, False),
        (300, 5, 2, 150, False),
        (450, 5, 2, 150, True),
    ]:
        stops = stopping.should_stop(steps, mean_return, noise=0, tasks=tasks, cells=cells)
        assert stops == expected


@pytest.mark.parametrize(
    ("later", "noise", "is_gain"), [(101, 0.5, True), (101, 2, False), (104, 3, True)]
)
def test_a_small_gain_counts_only_if_it_exceeds_the_standard_error(later, noise, is_gain):
    stopping = EarlyStopping(baseline=0, patience=10)
    stopping.should_stop(10, 100, noise=noise, tasks=1, cells=1)
    assert stopping.should_stop(20, later, noise=noise, tasks=1, cells=1) != is_gain


@pytest.mark.parametrize(
    ("later", "noise", "end"),
    [(99, 1, 20), (50, 1, 35), (100, 10, 35)],
    ids=["settled", "swings", "fails at times"],
)
def test_it_waits_longer_until_the_returns_settle(later, noise, end):
    stopping = EarlyStopping(baseline=0, patience=10)
    stop = partial(stopping.should_stop, noise=noise, tasks=1, cells=1)
    stop(10, 100)
    assert next(steps for steps in range(11, 99) if stop(steps, later)) == end


def test_a_test_ends_once_it_is_precise_enough(grid_encoder):
    envs = [TaskAwareObservation(gym.make("wayfold/Grid-v0"), grid_encoder) for _ in range(4)]

    def upward(rows, memories, masks):
        return [0] * len(rows), memories

    whole = evaluate(envs, upward, 0, range(200))
    short = evaluate(envs, upward, 0, range(200), precision=1.5 * whole.standard_error)
    assert 60 < len(short.returns) < 130  # The error falls as a square root, so about 200 / 1.5**2.
    assert short.standard_error < 1.5 * whole.standard_error


class Quiz(gym.Env):
    """Repeat the symbol that is shown. The `twist` lets an answer matter for later steps."""

    observation_space = action_space = gym.spaces.Discrete(3)

    def __init__(self, twist):
        self.twist = twist

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbol, self.time, self.was_right = 0, 0, False
        return self.symbol, {}

    def step(self, action):
        is_right, self.time = action == self.symbol, self.time + 1
        reward = is_right * (self.twist != "no reward") + self.was_right * (self.twist == "bonus")
        self.symbol = (self.np_random.integers(3) + is_right * (self.twist == "steering")) % 3
        self.was_right, is_out = is_right, self.twist == "ending" and not is_right
        return self.symbol, float(reward), is_out, self.time == 20, {}


@pytest.mark.parametrize("twist", [None, "bonus", "steering", "ending", "no reward"])
def test_only_actions_that_decide_their_own_reward_alone_make_a_bandit(twist):
    assert is_contextual_bandit(Quiz(twist), np.random.default_rng(0)) == (twist is None)


def test_a_bandit_is_recognised_though_few_of_its_many_actions_earn_anything():
    quiz = Quiz(None)
    quiz.action_space = gym.spaces.Discrete(60)
    assert all(is_contextual_bandit(quiz, np.random.default_rng(seed)) for seed in range(10))


@pytest.mark.parametrize(("name", "repeat"), [("SparseGrid", True), ("PixelGrid", False)])
def test_whether_observations_repeat(name, repeat):
    assert observations_repeat(gym.make(f"wayfold/{name}-v0"), np.random.default_rng(0)) == repeat
