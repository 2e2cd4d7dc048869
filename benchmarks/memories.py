"""Problems that need memory, and two that do not, for training from observed rewards alone."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import wayfold  # noqa: F401  It registers its environments.


class NoisyReward(gym.Wrapper):
    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.np_random.normal(0, 0.3), *rest


class Stream(gym.Env):
    """Random symbols go by, and `rule` names the right answer from all of them so far.

    A right answer earns as much as a wrong one costs, so returns lie between -1 and 1.
    """

    def __init__(self, rule, sizes, answers, length):
        self.rule, self.length = rule, length
        self.observation_space = spaces.MultiDiscrete(sizes)
        self.action_space = spaces.Discrete(answers)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = []
        return self.show(), {}

    def step(self, action):
        reward = (1 if action == self.rule(self.seen) else -1) / self.length
        return self.show(), reward, len(self.seen) > self.length, False, {}

    def show(self):
        self.seen.append(self.np_random.integers(self.observation_space.nvec))
        return self.seen[-1].copy()


def ago(seen, lag):
    return seen[-1 - lag][0] if lag < len(seen) else 0


def sum_of_lags(seen):
    """No single earlier symbol says anything about the answer."""
    return (ago(seen, 2) + ago(seen, 9) + seen[0][0]) % 3


def switch(seen):
    """The current flag asks for the symbol 11 steps ago, or for the number of 0s modulo 5."""
    return ago(seen, 11) if seen[-1][1] else sum(row[0] == 0 for row in seen) % 5


def shifted_lookup(seen):
    """The value that last came with the current key, plus the episode's first value."""
    earlier = [value for key, value in seen[:-1] if key == seen[-1][0]]
    return (earlier[-1] + seen[0][1]) % 4 if earlier else 0


class Higher(gym.Env):
    """Say whether the real number shown five steps ago was higher than the current one."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers, self.time = self.np_random.normal(0, 30, (61, 1)).astype(np.float32), 0
        return self.numbers[0], {}

    def step(self, action):
        answer = self.time >= 5 and self.numbers[self.time - 5, 0] > self.numbers[self.time, 0]
        self.time += 1
        reward = (1 if action == answer else -1) / 60
        return self.numbers[self.time], reward, self.time == 60, False, {}


class Tiger(gym.Env):
    """The tiger problem (Kaelbling et al., 1998), which ends when a door is opened.

    Action 0 listens, at a cost of 1, and hears the right side 85% of the time. Actions 1 and 2 open
    a door, for 10 or -100.
    """

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)
    ACCURACY, HORIZON = 0.85, 30

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.safe, self.steps = int(self.np_random.integers(2)), 0
        return 2, {"task": self.safe}

    def step(self, action):
        self.steps += 1
        if action:
            return 2, 10.0 if action == 1 + self.safe else -100.0, True, False, {"task": self.safe}
        heard = self.safe ^ int(self.np_random.random() > self.ACCURACY)
        return heard, -1.0, False, self.steps == self.HORIZON, {"task": self.safe}

    def optimal_return(self, horizon):
        """Value iteration over beliefs, which depend on the lead of one side in what was heard."""
        leads = np.arange(-self.HORIZON, self.HORIZON + 1)
        belief = 1 / (1 + ((1 - self.ACCURACY) / self.ACCURACY) ** leads)
        opening = 110 * np.maximum(belief, 1 - belief) - 100
        rises = belief * self.ACCURACY + (1 - belief) * (1 - self.ACCURACY)
        values = np.zeros(len(leads))
        for _ in range(min(horizon, self.HORIZON)):
            listening = -1 + rises * np.roll(values, -1) + (1 - rises) * np.roll(values, 1)
            values = np.maximum(opening, listening)
        return values[self.HORIZON]


def noisy(name):
    return NoisyReward(gym.make(name))


GRIDS = {"grid": "Grid", "sparse": "SparseGrid", "workshop": "Workshop", "courier": "Courier"}
POPGYM = "RepeatFirst", "RepeatPrevious", "CountRecall", "Autoencode"
PROBLEMS = {
    **{name: partial(gym.make, f"wayfold/{env}-v0") for name, env in GRIDS.items()},
    **{f"noisy_{name}": partial(noisy, f"wayfold/{env}-v0") for name, env in GRIDS.items()},
    "arena": partial(gym.make, "wayfold/Arena-v0"),
    "office": partial(gym.make, "wayfold/Office3-v0"),
    **{
        game + level: partial(gym.make, f"popgym.envs:popgym-{game}{level}-v0")
        for game in POPGYM
        for level in ("Easy", "Medium", "Hard")
    },
    "sum_of_lags": partial(Stream, sum_of_lags, [3], 3, 60),
    "switch": partial(Stream, switch, [5, 2], 5, 80),
    "shifted_lookup": partial(Stream, shifted_lookup, [6, 4], 4, 50),
    "higher": Higher,
    "tiger": Tiger,
    "cartpole": partial(gym.make, "CartPole-v1"),
    "taxi": partial(gym.make, "Taxi-v3"),
}
