import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

from wayfold import WayfoldError
from wayfold.envs.grid import Grid
from wayfold.envs.source import EnvSource


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        ("wayfold/Grid-v0", 100),
        ("wayfold.envs:wayfold/Grid", 100),
        ("wayfold.envs.grid:Grid", 1_000),
        (lambda: TimeLimit(Grid(), 1_500), 1_500),
    ],
)
def test_episodes_end_at_their_own_limit_or_else_at_the_cut(env, steps, random_episode):
    assert len(random_episode(EnvSource.of(env, {}).make())[1]) == steps


def test_the_optimum_follows_the_time_limit_and_is_unknown_behind_other_wrappers():
    assert EnvSource.of("wayfold/Grid-v0", {}, 10).optimum() == Grid().optimal_return(10)
    assert EnvSource.of(lambda: TransformReward(Grid(), abs), {}).optimum() is None


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("Nowhere-v0", "Unknown environment Nowhere-v0"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        (Grid(), "own copy"),
        (dict, "returned a dict"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: TransformReward(Grid(), lambda _: np.nan), "paid nan"),
        (lambda: gym.wrappers.TransformAction(Grid(), lambda _: 9, None), "step raised IndexError"),
    ],
)
def test_faults_are_explained(env, cause):
    with pytest.raises(WayfoldError, match=cause):
        EnvSource.of(env, {})
