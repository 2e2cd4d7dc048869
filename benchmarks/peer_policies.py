"""RecurrentPPO and frame-stacked DQN: their settings to search, and training one to a target."""

import time
from functools import partial

import numpy as np
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from rewards import FIRST_SEED
from wayfold.core.seeds import repeatable_torch

ENVS, TEST_EPISODES, STEPS_PER_TEST = 16, 32, 4_096


def recurrent_ppo(make, seed, steps, learning_rate, ent_coef, n_steps, gamma):
    def flat():
        return FlattenObservation(make())

    envs = VecNormalize(make_vec_env(flat, ENVS, seed), norm_obs=False, gamma=gamma)
    return RecurrentPPO(
        "MlpLstmPolicy",
        envs,
        learning_rate=learning_rate,
        ent_coef=ent_coef,
        n_steps=n_steps,
        batch_size=ENVS * n_steps // 2,
        n_epochs=6,
        gamma=gamma,
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64]},
        seed=seed,
    ), flat


def stacked_dqn(make, seed, steps, frames, learning_rate):
    def stacked():
        return FlattenObservation(FrameStackObservation(FlattenObservation(make()), frames))

    return DQN(
        "MlpPolicy",
        make_vec_env(stacked, ENVS, seed),
        learning_rate=learning_rate,
        buffer_size=steps,
        learning_starts=1_000,
        batch_size=128,
        gamma=0.95,
        train_freq=1,
        target_update_interval=500,
        exploration_fraction=0.3,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
    ), stacked


PEERS = {
    "RecurrentPPO": [
        partial(recurrent_ppo, learning_rate=3e-3, ent_coef=0.01, n_steps=32, gamma=0.95),
        partial(recurrent_ppo, learning_rate=3e-3, ent_coef=0.05, n_steps=64, gamma=0.9),
        partial(recurrent_ppo, learning_rate=1e-3, ent_coef=0.01, n_steps=64, gamma=0.99),
    ],
    "Frame-stacked DQN": [
        partial(stacked_dqn, frames=2, learning_rate=2e-3),
        partial(stacked_dqn, frames=4, learning_rate=1e-3),
        partial(stacked_dqn, frames=16, learning_rate=1e-3),
    ],
}


def tested(model, envs):
    """PPO may act greedily or draw its actions, whichever earns more."""
    returns = []
    for greedy in (True, False) if isinstance(model, RecurrentPPO) else (True,):
        envs.seed(FIRST_SEED % 2**31)
        returns.append(evaluate_policy(model, envs, TEST_EPISODES, deterministic=greedy)[0])
    return max(returns)


def train_peer(build, contest, seed, budget):
    """Only its training counts: no imports and no tests. It stops at the first test that passes."""
    with repeatable_torch(seed):
        model, make = build(contest.make, seed, budget)
        envs, curve, testing = make_vec_env(make, TEST_EPISODES), [], 0.0

        def goes_on(*_):
            nonlocal testing
            # Long episodes make tests costly, and late ones need not be so close together.
            last = curve[-1]["steps"] if curve else 0
            if model.num_timesteps < min(budget, max(last + STEPS_PER_TEST, 1.1 * last)):
                return True
            now = time.perf_counter()
            share = float(tested(model, envs) / contest.optimum)
            seconds = now - began - testing
            curve.append({"steps": model.num_timesteps, "seconds": seconds, "share": share})
            testing += time.perf_counter() - now
            return share < contest.target and model.num_timesteps < budget

        began = time.perf_counter()
        model.learn(budget, callback=goes_on)
    return curve[-1] | {"share": float(np.max([point["share"] for point in curve]))}
