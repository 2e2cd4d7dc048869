"""RecurrentPPO and frame-stacked DQN: their settings to search, and training one to a target.

peers.py runs it as a command, so that it is timed as wayfold is.
"""

import json
import sys
from functools import partial

from contests import CONTESTS
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from wayfold.core.seeds import repeatable_torch

ENVS, TEST_EPISODES, STEPS_PER_TEST = 16, 32, 4_096
TEST_SEED = 10**10 % 2**31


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
    "RecurrentPPO": (
        recurrent_ppo,
        [
            {"learning_rate": 3e-3, "ent_coef": 0.01, "n_steps": 32, "gamma": 0.95},
            {"learning_rate": 3e-3, "ent_coef": 0.05, "n_steps": 64, "gamma": 0.9},
            {"learning_rate": 1e-3, "ent_coef": 0.01, "n_steps": 64, "gamma": 0.99},
        ],
    ),
    "Frame-stacked DQN": (
        stacked_dqn,
        [
            {"frames": 2, "learning_rate": 2e-3},
            {"frames": 4, "learning_rate": 1e-3},
            {"frames": 16, "learning_rate": 1e-3},
        ],
    ),
}


def tested(model, envs):
    """PPO may act greedily or draw its actions, whichever earns more."""
    returns = []
    for greedy in (True, False) if isinstance(model, RecurrentPPO) else (True,):
        envs.seed(TEST_SEED)
        returns.append(evaluate_policy(model, envs, TEST_EPISODES, deterministic=greedy)[0])
    return max(returns)


def train_peer(build, contest, seed):
    """It stops at the first test that passes."""
    with repeatable_torch(seed):
        budget = contest.peer_steps
        model, make = build(contest.make, seed, budget)
        envs, shares = make_vec_env(make, TEST_EPISODES), {}

        def goes_on(*_):
            # Long episodes make tests costly, and late ones need not be so close together.
            steps, last = model.num_timesteps, max(shares, default=0)
            if steps < min(budget, max(last + STEPS_PER_TEST, 1.1 * last)):
                return True
            shares[steps] = float(tested(model, envs) / contest.optimum)
            return shares[steps] < contest.target and steps < budget

        model.learn(budget, callback=goes_on)
    return {"steps": max(shares), "share": max(shares.values())}


if __name__ == "__main__":
    name, peer, setting, seed = sys.argv[1:]
    build = partial(PEERS[peer][0], **json.loads(setting))
    print(json.dumps(train_peer(build, CONTESTS[name], int(seed))))
