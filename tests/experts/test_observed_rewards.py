from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

from wayfold.algorithms.automata.agreement import agreement
from wayfold.envs.experts import observed
from wayfold.envs.grid import ReferenceGrid
from wayfold.experts.client import FindMemory, SampleBatch
from wayfold.experts.worker import ExpertWorker


def small_grid():
    return TimeLimit(ReferenceGrid(size=4, targets=[(0, 0), (3, 3), (0, 3)], reward="sparse"), 50)


def noisy(make):
    rng = np.random.default_rng(0)
    return TransformReward(make(), lambda reward: reward + rng.normal(0, 0.3))


def worker_in(env):
    return ExpertWorker.with_simulator(observed, env, np.random.default_rng(0))


def slow(make, name):
    return pytest.param(make, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "make",
    [
        small_grid,
        slow(partial(noisy, small_grid), "noisy"),
        slow(partial(gym.make, "wayfold/Grid-v0", slip=0.1), "dense and slippery"),
        slow(partial(gym.make, "wayfold/Courier-v0"), "courier"),
        slow(partial(noisy, partial(gym.make, "wayfold/Courier-v0")), "noisy courier"),
        slow(partial(gym.make, "wayfold/Arena-v0"), "arena"),
    ],
)
def test_it_finds_the_true_tasks(make):
    worker = worker_in(make())
    rollouts = worker.collect(2_000, explore=True)
    true = np.array([info["task"] for rollout in rollouts for info in rollout.episode.infos])
    assert agreement(worker.judge(rollouts).groups, true).balanced > 0.99


def test_its_batches_show_neither_the_values_of_the_rewards_nor_their_order():
    reversed_grid = TransformReward(small_grid(), lambda reward: 7 - 30 * reward)
    one, other = (
        worker_in(env).answer(SampleBatch(1_000, explore=True))
        for env in (small_grid(), reversed_grid)
    )
    assert one.group_count == 3
    for name, column in vars(one).items():
        np.testing.assert_array_equal(column, vars(other)[name])


@pytest.mark.parametrize(
    ("make", "finding"),
    [
        (partial(gym.make, "Taxi-v3"), "no memory"),
        pytest.param(partial(gym.make, "Pendulum-v1"), "no memory", marks=pytest.mark.slow),
        pytest.param(partial(gym.make, "CartPole-v1"), "constant", marks=pytest.mark.slow),
        pytest.param(
            partial(noisy, partial(gym.make, "Taxi-v3")), "unexplained", marks=pytest.mark.slow
        ),
    ],
    ids=["Taxi", "Pendulum", "CartPole", "noisy Taxi"],
)
def test_it_says_so_where_no_memory_helps(make, finding):
    assert worker_in(make()).answer(FindMemory()) == finding
