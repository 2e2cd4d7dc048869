"""An environment with continuous positions, in which no observation repeats."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .task_grid import MOVES, Sensor

DISCS = np.array([(0.2, 0.2), (0.8, 0.8), (0.2, 0.8), (0.8, 0.2)])
RADIUS, STEP_LENGTH, STEP_NOISE = 0.15, 0.1, 0.01


class Arena(gym.Env[np.ndarray, int]):
    """Touch four discs in turn, again and again, on the unit square.

    Observation: a Box with x and y, and `jitter` and `distractors` as in `Sensor`.
        `info["task"]` is the disc to touch next.
    Actions: 0 up, 1 right, 2 down, 3 left, by 0.1 with normal noise of 0.01. With probability
        `slip`, a random action is taken instead.
    Reward: 1 for touching the right disc.
    Start: task 0, anywhere.
    Ending: none, apart from the registered time limit.
    """

    def __init__(self, *, slip: float = 0.0, jitter: float = 0.0, distractors: int = 0) -> None:
        self._slip, self._sensor = slip, Sensor(jitter, distractors)
        self.observation_space = self._sensor.space(1, 1)
        self.action_space = spaces.Discrete(4)
        self._position, self._task = np.zeros(2), 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._task = self.np_random.random(2), 0
        return self._sensor.read(self._position, self.np_random), {"task": self._task}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._slip and self.np_random.random() < self._slip:
            action = int(self.np_random.integers(4))
        move = STEP_LENGTH * np.array(MOVES[action]) + self.np_random.normal(0, STEP_NOISE, 2)
        self._position = (self._position + move).clip(0, 1)
        touched = bool(np.hypot(*self._position - DISCS[self._task]) < RADIUS)
        self._task = (self._task + touched) % len(DISCS)
        observation = self._sensor.read(self._position, self.np_random)
        return observation, float(touched), False, False, {"task": self._task}
