"""DQN's steps, one step of a loaded agent and `--help`, each beside its yardstick in one run.

OMP_NUM_THREADS=1 python benchmarks/step_speed.py dqn act help --seeds 5
"""

import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from tabling import over_seeds, timed

import wayfold
from wayfold.algorithms.control.exploration import NUM_ENVS
from wayfold.algorithms.control.options import DqnOptions
from wayfold.core.seeds import repeatable_torch
from wayfold.distributed.rllib import UPDATES_PER_TARGET
from wayfold.envs.factory import EnvSource
from wayfold.rewards.policies.network import policy_training

GRID, STEPS, CALLS = "wayfold/Grid-v0", 20_480, 5_000
OURS = DqnOptions(evaluation_episodes=1, test_episodes=1)


def peer(seed):
    """With our network, batch, updates and environments, but on the bare grid, with no encoder."""
    return DQN(
        "MlpPolicy",
        make_vec_env(partial(gym.make, GRID), NUM_ENVS, seed),
        learning_rate=OURS.learning_rate,
        learning_starts=0,
        batch_size=OURS.batch_size,
        tau=OURS.tau,
        gamma=OURS.gamma,
        train_freq=OURS.steps_per_update // NUM_ENVS,
        target_update_interval=UPDATES_PER_TARGET * OURS.steps_per_update,
        policy_kwargs={"net_arch": [OURS.width] * 2},
        seed=seed,
    )


def dqn(seed, folder):
    encoder = wayfold.load(wayfold.train(policy="none", seed=seed, out=folder)).encoder
    training = replace(
        policy_training("dqn", EnvSource.of(GRID, {}), encoder, OURS, seed), budget=STEPS
    )
    ours, _ = timed(training.run, clock=time.process_time)
    with repeatable_torch(seed):
        theirs, _ = timed(lambda: peer(seed).learn(STEPS), clock=time.process_time)
    return {"our steps/s": STEPS / ours, "SB3's steps/s": STEPS / theirs, "ratio": theirs / ours}


def act(seed, folder):
    agent = wayfold.load(wayfold.train(seed=seed, config={"dqn": {"max_steps": 512}}, out=folder))
    space = gym.make(GRID).observation_space
    space.seed(seed)
    seen = [space.sample() for _ in range(CALLS)]
    ours, theirs = (
        timed(list, map(step, seen), clock=time.process_time)[0] / CALLS
        for step in (agent.act, partial(peer(seed).predict, deterministic=True))
    )
    return {"our microseconds": 1e6 * ours, "SB3's": 1e6 * theirs, "ratio": ours / theirs}


def help_time(seed, folder):
    ours, theirs = (
        timed(subprocess.check_output, command)[0]
        for command in (["wayfold", "--help"], [sys.executable, "-c", "import torch"])
    )
    return {"--help": ours, "import torch": theirs, "ratio": ours / theirs}


if __name__ == "__main__":
    over_seeds(__doc__, {"dqn": dqn, "act": act, "help": help_time})
