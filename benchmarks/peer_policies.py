"""RecurrentPPO and frame-stacked DQN and SAC, settings to search, and training one to a target.

peers.py runs it as a command, so that it is timed as wayfold is.
"""

import json
import sys
from functools import partial

import numpy as np
from contests import CONTESTS
from gymnasium.spaces import Box
from gymnasium.wrappers import FlattenObservation, FrameStackObservation, TransformObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from wayfold.core.seeds import repeatable_torch

ENVS, TEST_EPISODES, STEPS_PER_TEST = 16, 32, 4_096
TEST_SEED = 10**10 % 2**31


def observed(make, frames=None):
    """Images stay images, with any stack along their channels. All else becomes one vector."""
    env = make()
    if not is_image_space(env.observation_space):
        env = FlattenObservation(env)
    if not frames:
        return env
    env, join = FrameStackObservation(env, frames), partial(np.concatenate, axis=-1)
    stack = env.observation_space
    return TransformObservation(
        env, join, Box(join(stack.low), join(stack.high), dtype=stack.dtype)
    )


def network(envs):
    """The prefix of the policy's name, and its options."""
    if is_image_space(envs.observation_space):
        return "Cnn", {"features_extractor_kwargs": {"features_dim": 128}}
    return "Mlp", {}


def recurrent_ppo(make, seed, steps, learning_rate, ent_coef, n_steps, gamma, use_sde=False):
    make = partial(observed, make)
    envs = VecNormalize(make_vec_env(make, ENVS, seed), norm_obs=False, gamma=gamma)
    kind, options = network(envs)
    return RecurrentPPO(
        f"{kind}LstmPolicy",
        envs,
        learning_rate=learning_rate,
        ent_coef=ent_coef,
        n_steps=n_steps,
        batch_size=ENVS * n_steps // 2,
        n_epochs=6,
        gamma=gamma,
        use_sde=use_sde,
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": [64], **options},
        seed=seed,
    ), make


def stacked_dqn(make, seed, steps, frames, learning_rate, batch_size=128):
    make = partial(observed, make, frames)
    kind, options = network(envs := make_vec_env(make, ENVS, seed))
    return DQN(
        f"{kind}Policy",
        envs,
        learning_rate=learning_rate,
        buffer_size=steps,
        learning_starts=1_000,
        batch_size=batch_size,
        gamma=0.95,
        train_freq=1,
        target_update_interval=500,
        exploration_fraction=0.3,
        policy_kwargs={"net_arch": [128, 128], **options},
        seed=seed,
    ), make


def stacked_sac(make, seed, steps, frames, gamma, use_sde=False):
    make = partial(observed, make, frames)
    return SAC(
        "MlpPolicy",
        make_vec_env(make, ENVS, seed),
        learning_rate=2e-3,
        learning_starts=1_000,
        batch_size=128,
        tau=0.04,
        gamma=gamma,
        train_freq=32,
        gradient_steps=64,
        use_sde=use_sde,
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
    ), make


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
    """The mean return, and whether it was greedy: PPO draws its actions if that earns more."""
    returns = []
    for greedy in (True, False) if isinstance(model, RecurrentPPO) else (True,):
        envs.seed(TEST_SEED)
        mean, _ = evaluate_policy(model, envs, TEST_EPISODES, deterministic=greedy)
        returns.append((float(mean), greedy))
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
            shares[steps] = tested(model, envs)[0] / contest.optimum
            return shares[steps] < contest.target and steps < budget

        model.learn(budget, callback=goes_on)
    return {"steps": max(shares), "share": max(shares.values())}


if __name__ == "__main__":
    name, peer, setting, seed = sys.argv[1:]
    build = partial(PEERS[peer][0], **json.loads(setting))
    print(json.dumps(train_peer(build, CONTESTS[name], int(seed))))
