"""An environment with continuous actions and inertia."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TARGETS = ((0.0, 0.6), (-0.6, -0.4), (0.0, 0.6), (0.6, -0.4))
RADIUS, FORCE, DRAG = 0.2, 0.04, 0.2


class PointMass(gym.Env[np.ndarray, np.ndarray]):
    """Push a mass to some targets in turn, again and again. By default, one of three comes twice.

    Observation: a Box with x and y, from -1 to 1, and the velocity. `info["task"]` is the index of
        the target to touch next.
    Actions: a Box with the force along x and y, from -1 to 1.
    Reward: 1 for touching the right target.
    Start: task 0, at rest anywhere.
    Ending: none, apart from the registered time limit.
    """

    def __init__(self, *, targets: Sequence[Sequence[float]] = TARGETS) -> None:
        self._targets = np.array(targets)
        self.observation_space, self.action_space = spaces.Box(-1, 1, (4,)), spaces.Box(-1, 1, (2,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._position = self.np_random.uniform(-1, 1, 2)
        self._velocity, self._task = np.zeros(2), 0
        return self._observation(), {"task": self._task}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        velocity = (1 - DRAG) * self._velocity + FORCE * np.clip(action, -1, 1)
        position = (self._position + velocity).clip(-1, 1)
        self._position, self._velocity = position, position - self._position  # A wall stops it.
        touched = bool(np.hypot(*position - self._targets[self._task]) < RADIUS)
        self._task = (self._task + touched) % len(self._targets)
        return self._observation(), float(touched), False, False, {"task": self._task}

    def _observation(self) -> np.ndarray:
        return np.concatenate([self._position, self._velocity], dtype=np.float32)
