"""The peers on control.py's pixels and continuous actions, each with a budget of processor time.

OMP_NUM_THREADS=1 python benchmarks/control_peers.py [pixels_ppo pixels_dqn ...] --seeds 1

Three settings each train for a quarter of the budget, and the best goes on to the end. Its best
checkpoint is scored as control.py scores wayfold's agent.
"""

import sys
import time
from copy import deepcopy
from functools import partial

import numpy as np
from control import PROBLEMS, score
from gymnasium.wrappers import RescaleObservation
from peer_policies import PEERS, TEST_EPISODES, recurrent_ppo, stacked_dqn, stacked_sac, tested
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from tabling import over_seeds

from wayfold.core.seeds import repeatable_torch

SECONDS, ROUNDS, SEARCH_ROUNDS = 180, 8, 2
STEPS = 100_000  # DQN's replay buffer. Its exploration decays over 30% of as many steps.

PPO = PEERS["RecurrentPPO"][1]
CNN_PPO = [
    {"learning_rate": rate, "ent_coef": 0.01, "n_steps": 32, "gamma": 0.95}
    for rate in (3e-4, 1e-3, 3e-3)
]
SETTINGS = {
    ("pixels", "ppo"): CNN_PPO,
    ("memory7", "ppo"): CNN_PPO,
    ("pixels", "dqn"): [
        {"frames": frames, "learning_rate": rate, "batch_size": 32}
        for frames, rate in ((2, 1e-3), (4, 1e-3), (4, 3e-4))
    ],
    ("point_mass", "ppo"): [setting | {"ent_coef": 0} for setting in PPO],
    ("point_mass", "sac"): [{"frames": frames, "gamma": 0.95} for frames in (4, 8, 16)],
    # Independent noise at each step seldom takes the car up a hill, so gSDE explores here.
    ("mountain_car", "ppo"): [
        {"learning_rate": rate, "ent_coef": 0, "n_steps": steps, "gamma": 0.995, "use_sde": True}
        for rate, steps in ((1e-4, 64), (3e-4, 64), (3e-4, 256))
    ],
    ("mountain_car", "sac"): [
        {"frames": frames, "gamma": gamma, "use_sde": True}
        for frames, gamma in ((2, 0.99), (2, 0.999), (16, 0.99))
    ],
}
BUILDERS = {"ppo": recurrent_ppo, "dqn": stacked_dqn, "sac": stacked_sac}


class Trial:
    """One setting in training, with its best checkpoint. `reset` and `act` are for `score`."""

    def __init__(self, build, make, seed, setting):
        self.model, self.make = build(make, seed, STEPS, **setting)
        self.setting, self.best = setting, -np.inf
        self.test_envs = make_vec_env(self.make, TEST_EPISODES)

    def train(self, rounds, seconds):
        """Each round takes these seconds of processor time, and then a test."""
        for _ in range(rounds):
            end = time.process_time() + seconds

            def has_time(*_, end=end):
                return time.process_time() < end

            while has_time():
                self.model.learn(STEPS, has_time, reset_num_timesteps=False)
            mean, greedy = tested(self.model, self.test_envs)
            print(" ", self.setting, self.model.num_timesteps, mean, file=sys.stderr, flush=True)
            if mean > self.best:
                self.best, self.greedy = mean, greedy
                self.weights = deepcopy(self.model.policy.state_dict())
        return self

    def reset(self):
        self.state = None

    def act(self, observation):
        action, self.state = self.model.predict(observation, self.state, deterministic=self.greedy)
        return action


def scaled(name):
    """Vectors run from -1 to 1, since wayfold scales its inputs too. SB3 scales images itself."""
    env = PROBLEMS[name]()
    if is_image_space(env.observation_space):
        return env
    return RescaleObservation(env, np.float32(-1), np.float32(1))


def measure(name, peer, seed, _folder):
    start, seconds = (
        partial(Trial, BUILDERS[peer], partial(scaled, name), seed),
        SECONDS / ROUNDS,
    )
    with repeatable_torch(seed):
        trials = (start(setting).train(SEARCH_ROUNDS, seconds) for setting in SETTINGS[name, peer])
        trial = max(trials, key=lambda it: it.best).train(ROUNDS - SEARCH_ROUNDS, seconds)
        trial.model.policy.load_state_dict(trial.weights)
        return score(trial, trial.make()) | {"steps": trial.model.num_timesteps} | trial.setting


if __name__ == "__main__":
    over_seeds(__doc__, {"_".join(pair): partial(measure, *pair) for pair in SETTINGS})
