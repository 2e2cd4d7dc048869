import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

from wayfold import WayfoldError
from wayfold.envs.factory import EnvSource
from wayfold.envs.grid import ReferenceGrid


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        ("wayfold/Grid-v0", 100),
        ("wayfold.envs:wayfold/Grid", 100),
        ("wayfold.envs.grid:ReferenceGrid", 1_000),
        (lambda: TimeLimit(ReferenceGrid(), 1_500), 1_500),
    ],
)
def test_episodes_end_at_their_own_limit_or_else_at_the_cut(env, steps, random_episode):
    assert len(random_episode(EnvSource.of(env, {}).make())[1]) == steps


class Tightrope(gym.Env):
    """An episode lasts for as long as the actions alternate, or until its own clock runs out."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, limit=None, rest=None):
        self.limit, self.rest = limit, rest

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return 0, {}

    def step(self, action):
        self.clock += 1
        fell = action not in (self.clock % 2, self.rest)
        return self.clock % 2, 1, fell, self.clock == self.limit, {}


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (lambda: TimeLimit(Tightrope(), 5_000), 5_000),
        (lambda: TransformReward(TimeLimit(TimeLimit(Tightrope(), 5_000), 6_000), abs), 5_000),
        (lambda: Tightrope(3_000), 3_000),
        (lambda: Tightrope(3_000, rest=1), 3_000),
        (lambda: Tightrope(rest=1), 1_000),
    ],
)
def test_a_good_policy_gets_the_whole_episode_although_random_play_ends_soon(env, steps):
    env, ends = EnvSource.of(env, {}).make(), ()
    (observation, _), length = env.reset(), 0
    while not any(ends):
        observation, _, *ends, _ = env.step(1 - observation)
        length += 1
    assert length == steps


def retrying(*_, **__):
    while True:
        with suppress(Exception):
            time.sleep(1_000)


def altered(**members):
    return type("Altered", (Tightrope,), members)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("method", ["__init__", "reset", "step", "close"])
def test_a_call_that_hangs_is_given_up(method, in_thread):
    arguments = altered(**{method: retrying}), {}, None, 0.2
    with ThreadPoolExecutor(1) as pool, pytest.raises(WayfoldError, match=r"within 0\.2 s"):
        pool.submit(EnvSource.of, *arguments).result() if in_thread else EnvSource.of(*arguments)


def test_the_deadline_is_for_one_call():
    def slow_step(self, action):
        time.sleep(0.05)
        return Tightrope.step(self, action)

    env = EnvSource.of(altered(step=slow_step), {}, 100, 0.6).make()
    env.reset()
    assert sum(env.step(0)[1] for _ in range(20)) == 20


@pytest.mark.slow
def test_a_hang_in_compiled_code_ends_the_command(run_wayfold, tmp_path):
    (tmp_path / "quick.toml").write_text("cluster.deadline = 1")
    (tmp_path / "stuck.py").write_text(
        "import ctypes\ndef make():\n    mutex = ctypes.create_string_buffer(64)\n"
        "    while True: ctypes.CDLL(None).pthread_mutex_lock(mutex)"
    )
    done = run_wayfold("train", "--env", "stuck:make", "--config", "quick.toml", "--out", "run")
    assert (done.returncode, done.stderr.count("\n"), "within 1 s" in done.stderr) == (2, 1, True)


def test_the_optimum_follows_the_time_limit_and_is_unknown_behind_other_wrappers():
    assert EnvSource.of("wayfold/Grid-v0", {}, 10).optimum() == ReferenceGrid().optimal_return(10)
    assert EnvSource.of(lambda: TransformReward(ReferenceGrid(), abs), {}).optimum() is None


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("Nowhere-v0", "Unknown environment Nowhere-v0"),
        ("no_such_module:make", "No module named 'no_such_module'"),
        (ReferenceGrid(), "own copy"),
        (dict, "returned a dict"),
        (gym.Env, "has no observation_space"),
        (altered(action_space=2), "has 2 as its action_space"),
        (lambda: TimeLimit(Tightrope(rest=1), 50_000), "50,000 steps.*max_episode_steps"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: TransformReward(ReferenceGrid(), lambda _: np.nan), "reward of nan"),
        (
            lambda: gym.wrappers.TransformAction(ReferenceGrid(), lambda _: 9, None),
            "step raised IndexError",
        ),
    ],
)
def test_faults_are_explained(env, cause):
    with pytest.raises(WayfoldError, match=cause):
        EnvSource.of(env, {})
