"""A grid with a hidden task machine, and its exact optimum."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0), (0, 0))


class TaskGrid(gym.Env[np.ndarray, int]):
    """An agent walks on a grid, and the cells that it enters drive a task that it cannot see.

    Observation: `MultiDiscrete`, the agent's x and y. `info["task"]` is the hidden task.
    Actions: 0 up (y + 1), 1 right, 2 down, 3 left, 4 stay. A wall costs the step. With
        probability `slip`, a random action is taken instead.
    Reward: `pay[task, x, y]`, for the task before the move and the cell after it. The task then
        becomes `successor[task, x, y]`.
    Start: task 0, in a uniformly random cell.
    Ending: none, apart from the registered time limit.
    """

    def __init__(self, *, successor: np.ndarray, pay: np.ndarray, slip: float = 0.0) -> None:
        self._successor, self._pay, self._slip = successor, pay, slip
        _, self._width, self._height = successor.shape
        self.observation_space = spaces.MultiDiscrete([self._width, self._height])
        self.action_space = spaces.Discrete(len(MOVES))
        self._task = self._x = self._y = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._x, self._y = self.np_random.integers([self._width, self._height]).tolist()
        self._task = 0
        return np.array([self._x, self._y]), {"task": self._task}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._slip and self.np_random.random() < self._slip:
            action = int(self.np_random.integers(len(MOVES)))
        right, up = MOVES[action]
        self._x = min(max(self._x + right, 0), self._width - 1)
        self._y = min(max(self._y + up, 0), self._height - 1)
        place = self._task, self._x, self._y
        self._task, reward = int(self._successor[place]), float(self._pay[place])
        return np.array([self._x, self._y]), reward, False, False, {"task": self._task}

    def optimal_return(self, horizon: int) -> float:
        """The best expected undiscounted return over `horizon` steps, by value iteration."""
        x, y = np.indices((self._width, self._height))
        targets = [
            ((x + right).clip(0, self._width - 1), (y + up).clip(0, self._height - 1))
            for right, up in MOVES
        ]
        value = np.zeros(self._pay.shape)
        for _ in range(horizon):
            on_entering = self._pay + value[self._successor, x, y]
            by_move = np.stack([on_entering[:, to_x, to_y] for to_x, to_y in targets])
            value = (1 - self._slip) * by_move.max(axis=0) + self._slip * by_move.mean(axis=0)
        return float(value[0].mean())


def unchanging_tasks(task_count: int, width: int, height: int) -> np.ndarray:
    """A successor table in which no cell changes the task yet."""
    return np.indices((task_count, width, height))[0]
