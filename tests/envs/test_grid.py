from copy import deepcopy
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from wayfold import WayfoldError
from wayfold.envs.grid import Courier, ReferenceGrid, Workshop

UP, RIGHT, DOWN, LEFT, STAY = range(5)


def started_at(env, cell):
    seed = next(seed for seed in range(1_000) if tuple(env.reset(seed=seed)[0]) == cell)
    env.reset(seed=seed)
    return env


@pytest.mark.parametrize("name", ["Grid", "SparseGrid", "Workshop", "Courier"])
def test_registered_environments_follow_gymnasiums_rules(name):
    check_env(gym.make(f"wayfold/{name}-v0").unwrapped, skip_render_check=True)


@pytest.mark.parametrize(("reward", "optimum"), [("dense", 53.50), ("sparse", 35.32)])
def test_the_reference_optimum(reward, optimum):
    assert ReferenceGrid(reward=reward).optimal_return(100) == pytest.approx(optimum, abs=0.005)


def test_the_optimum_equals_the_best_of_all_action_sequences():
    env = ReferenceGrid(
        size=(3, 2), targets=[(0, 0), (2, 1), (1, 0)], successors={0: 2, 1: 0, 2: 1}
    )

    def best(env, steps):
        futures = [deepcopy(env) for _ in range(5 * bool(steps))]
        return max((e.step(a)[1] + best(e, steps - 1) for a, e in enumerate(futures)), default=0)

    starts = [best(started_at(env, cell), 4) for cell in product(range(3), range(2))]
    assert env.optimal_return(4) == pytest.approx(np.mean(starts))


def test_the_reward_is_by_the_target_before_the_move():
    env = started_at(ReferenceGrid(), (1, 0))
    assert env.step(UP)[1::3] == (1.0, {"task": 1})
    assert env.step(STAY)[1] == pytest.approx(np.exp(-np.sqrt(8)))


def test_the_long_job_earns_more_per_step_than_the_short_one():
    def reward_per_step(start, lap):
        env = started_at(Workshop(), start)
        return sum(env.step(action)[1] for action in lap * 3) / (3 * len(lap))

    long = [RIGHT] * 2 + [DOWN] * 2 + [RIGHT] + [UP] * 5 + [LEFT] * 3 + [DOWN] * 3
    assert reward_per_step((0, 2), [DOWN, DOWN, UP, UP]) == 1 / 4
    assert reward_per_step((2, 2), long) == 5 / 16


def test_the_pond_loses_every_parcel():
    env = started_at(Courier(slip=0), (1, 4))
    tasks = [env.step(action)[4]["task"] for action in [UP, RIGHT, RIGHT, DOWN, DOWN]]
    assert tasks == [1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 3}, "outside"),
        ({"successors": [0, 1, 2, 3, 9]}, "successors"),
        ({"reward": "x"}, "dense"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(WayfoldError, match=cause):
        ReferenceGrid(**options)
