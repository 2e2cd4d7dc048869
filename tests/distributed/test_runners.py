import os
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import wayfold
from wayfold.algorithms.episodes import announce
from wayfold.distributed.runners import start_runners
from wayfold.envs.experts import numbering
from wayfold.envs.factory import EnvSource

pytestmark = pytest.mark.usefixtures("local_ray")


class Slow(gym.Wrapper):
    """A small slippery grid that sleeps, and says in which process and when each step ran."""

    def __init__(self, sleep=0.0, ignores_seed=False):
        grid = {"size": 3, "targets": [(0, 0), (2, 2)], "jitter": 0.01 * ignores_seed, "slip": 0.2}
        super().__init__(gym.make("wayfold/SparseGrid-v0", max_episode_steps=20, **grid))
        self.sleep, self.ignores_seed = sleep, ignores_seed

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=None if self.ignores_seed else seed)

    def step(self, action):
        began = time.monotonic()
        time.sleep(self.sleep)
        *results, info = self.env.step(action)
        return *results, info | {"process": os.getpid(), "span": (began, time.monotonic())}


def runners(count, **options):
    env = Slow(**options)
    return start_runners(
        EnvSource.of(Slow, options), (env.observation_space, env.action_space), count
    )


def test_a_fast_environment_gets_none():
    with runners(None) as source:
        assert source.runner_count == 0


def test_announced_steps_overlap():
    with runners(2, sleep=0.5) as source:
        envs = [source.make(), source.make()]
        for env in envs:
            env.reset(seed=0)
        announce(envs, "step", [0, 1])
        starts, ends = np.transpose([env.step(i)[-1]["span"] for i, env in enumerate(envs)])
    assert starts.max() < ends.min()


@pytest.mark.parametrize("ignores_seed", [False, True])
def test_a_killed_runners_episode_goes_on_or_is_cut_short(ignores_seed):
    with runners(1, ignores_seed=ignores_seed) as source:
        remote, local = source.make(), Slow()
        for env in local, remote:
            env.reset(seed=3)
            info = [env.step(action) for action in (0, 1, 1)][-1][-1]
        os.kill(info["process"], signal.SIGKILL)
        observation, _, _, truncated, _ = remote.step(2)
    assert truncated == ignores_seed
    assert ignores_seed or observation.tolist() == local.step(2)[0].tolist()


@pytest.mark.slow
def test_the_number_of_runners_changes_no_result(tmp_path):
    config = {"learner": {"batch_steps": 400, "held_out_steps": 400, "max_rounds": 2}}
    config["dqn"] = {"max_steps": 2_048, "evaluation_episodes": 6, "test_episodes": 6}
    train = partial(wayfold.train, Slow, numbering, config=config)
    runs = [train(runners=count, out=tmp_path / str(count)) for count in (1, 3)]
    assert [(run.runners, run.task_accuracy) for run in runs] == [(1, 1), (3, 1)]
    assert len({(run.path / "policy.safetensors").read_bytes() for run in runs}) == 1
