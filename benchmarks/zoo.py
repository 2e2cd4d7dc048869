"""Environments unlike the reference grid, for checking that the default settings adapt."""

from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation

from wayfold.envs.branching import Courier
from wayfold.envs.grid import Grid

EIGHT_TARGETS = [(1, 1), (8, 8), (1, 8), (8, 1), (4, 4), (6, 2), (2, 6), (7, 5)]


def three_tasks():
    return TimeLimit(Grid(size=4, targets=[(0, 0), (3, 3), (0, 3)]), 40)


def large():
    return TimeLimit(Grid(size=10, targets=EIGHT_TARGETS, reward="sparse"), 200)


def millimetres():
    space = spaces.Box(0, 9_000, (2,))
    return TransformObservation(large(), lambda cell: np.float32(cell * 1_000), space)


class Noisy(gym.ObservationWrapper):
    """A Dict of the position with sensor noise, and readings that mean nothing."""

    def __init__(self, env):
        super().__init__(env)
        unbounded = partial(spaces.Box, -np.inf, np.inf)
        self.observation_space = spaces.Dict(
            position=unbounded((2,)), weather=spaces.Discrete(3), hum=unbounded((3,))
        )

    def observation(self, cell):
        return {
            "position": np.float32(cell + self.np_random.normal(0, 0.1, 2)),
            "weather": self.np_random.integers(3),
            "hum": np.float32(self.np_random.normal(0, 50, 3)),
        }


def noisy():
    return Noisy(TimeLimit(Grid(reward="sparse"), 100))


class Arena(gym.Env):
    """Touch four discs in turn, with continuous positions and noisy moves."""

    DISCS = np.array([(0.2, 0.2), (0.8, 0.8), (0.2, 0.8), (0.8, 0.2)])
    MOVES = 0.1 * np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])
    observation_space = spaces.Box(0, 1, (2,))

    def __init__(self):
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.task = self.np_random.random(2), 0
        return np.float32(self.position), {"task": self.task}

    def step(self, action):
        moved = self.position + self.MOVES[action] + self.np_random.normal(0, 0.01, 2)
        self.position = moved.clip(0, 1)
        touched = np.linalg.norm(self.position - self.DISCS[self.task]) < 0.15
        self.task = (self.task + int(touched)) % len(self.DISCS)
        return np.float32(self.position), float(touched), False, False, {"task": self.task}


def arena():
    return TimeLimit(Arena(), 150)


class Buttons(gym.Env):
    """Press buttons along a corridor in order. Only the action shows a press. Steps cost 10."""

    ORDER = (2, 7, 4)
    observation_space = spaces.Discrete(7, start=1)

    def __init__(self):
        self.action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.task = 4, 0
        return self.position, {"task": self.task}

    def step(self, action):
        self.position = min(max(self.position + int(action), 1), 7)
        self.task += int(action == 0 and self.position == self.ORDER[self.task])
        return self.position, -10.0, self.task == len(self.ORDER), False, {"task": self.task}

    def optimal_return(self, horizon):
        return -10.0 * (np.abs(np.diff([4, *self.ORDER])).sum() + len(self.ORDER))


def buttons():
    return TimeLimit(Buttons(), 120)


class TMaze(gym.Env):
    """A cue at the reset says which way to turn at the far end of a corridor."""

    LENGTH = 12
    observation_space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(LENGTH + 1)])

    def __init__(self):
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.cue = 0, int(self.np_random.integers(2))
        return (self.cue, self.position), {"task": self.cue}

    def step(self, action):
        turned = self.position == self.LENGTH and action < 2
        reward = (1.0 if action == self.cue else -1.0) if turned else 0.0
        self.position = min(
            max(self.position + int(action == 2) - int(action == 3), 0), self.LENGTH
        )
        return (2, self.position), reward, turned, False, {"task": self.cue}

    def optimal_return(self, horizon):
        return 1.0


def t_maze():
    return TimeLimit(TMaze(), 60)


class Office(gym.Env):
    """Office World's third task (Toro Icarte, Klassen, Valenzano and McIlraith, ICML 2018).

    Fetch coffee and mail in either order, then reach the office. A plant ends the episode.
    """

    PLANTS = frozenset({(4, 1), (7, 1), (4, 7), (7, 7), (1, 4), (10, 4)})
    observation_space = spaces.MultiDiscrete([12, 9])

    def __init__(self):
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.task = (2, 1), 0
        return np.array(self.cell), {"task": self.task}

    def step(self, action):
        (x, y), (right, up) = self.cell, [(0, 1), (1, 0), (0, -1), (-1, 0)][action]
        to_x, to_y = x + right, y + up
        doors = (1, 4, 7, 10) if min(y, to_y) == 5 else (1, 10)
        same_room = (x // 3, y // 3) == (to_x // 3, to_y // 3)
        if 0 <= to_x < 12 and 0 <= to_y < 9 and (same_room or (x in doors if up else y in (1, 7))):
            self.cell = to_x, to_y
        self.task |= (self.cell in [(3, 6), (8, 2)]) + 2 * (self.cell == (7, 4))
        done = self.task == 3 and self.cell == (4, 4)
        ended = done or self.cell in self.PLANTS
        return np.array(self.cell), float(done), ended, False, {"task": self.task}

    def optimal_return(self, horizon):
        return 1.0


def office():
    return TimeLimit(Office(), 1_000)


def noisy_courier():
    """Slips and sensor noise together, so that no step repeats and outcomes vary."""
    return Noisy(TimeLimit(Courier(), 150))
