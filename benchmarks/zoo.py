"""Environments unlike the reference grid, for checking that the default settings adapt."""

import os
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TimeLimit, TransformObservation, TransformReward
from step_log import StepLog

from wayfold.envs.grid import Courier, ReferenceGrid

SLEEP_SECONDS = 0.02
EIGHT_TARGETS = [(1, 1), (8, 8), (1, 8), (8, 1), (4, 4), (6, 2), (2, 6), (7, 5)]


def three_tasks():
    return TimeLimit(ReferenceGrid(size=4, targets=[(0, 0), (3, 3), (0, 3)]), 40)


def large():
    return TimeLimit(ReferenceGrid(size=10, targets=EIGHT_TARGETS, reward="sparse"), 200)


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
    return Noisy(TimeLimit(ReferenceGrid(reward="sparse"), 100))


def arena():
    return gym.make("wayfold/Arena-v0")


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


def office():
    return gym.make("wayfold/Office3-v0")


def noisy_courier():
    """Slips and sensor noise together, so that no step repeats and outcomes vary."""
    return Noisy(TimeLimit(Courier(), 150))


class CueSeen(gym.Wrapper):
    """Tells the expert the start room's object, from the moment that it has come into view."""

    def reset(self, **options):
        self.cue = ""
        observation, _ = self.env.reset(**options)
        return observation, self.info()

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, self.info()

    def info(self):
        world = self.unwrapped
        place = 1, world.height // 2 - 1
        if not self.cue and world.agent_sees(*place):
            self.cue = world.grid.get(*place).type
        return {"task": self.cue}


def memory():
    """MiniGrid's MemoryS7: its 7x7 view as 147 numbers, and 1 for the right object however late."""
    from minigrid.wrappers import ImgObsWrapper

    env = FlattenObservation(ImgObsWrapper(gym.make("minigrid:MiniGrid-MemoryS7-v0")))
    return CueSeen(TransformReward(env, lambda reward: float(reward > 0)))


class Sleepy(gym.Wrapper):
    def step(self, action):
        time.sleep(SLEEP_SECONDS)
        return self.env.step(action)


def sleepy():
    """Its steps are logged in the file that STEPS names."""
    grid = partial(gym.make, "wayfold/SparseGrid-v0")
    return Sleepy(StepLog(grid, Path(os.environ["STEPS"])))
