"""The base of the grid environments: a grid with a hidden task machine, and its exact optimum."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..core.errors import WayfoldError

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0), (0, 0))
"""The change in x and y for up, right, down, left and stay."""


@dataclass(frozen=True)
class Sensor:
    """Turns a position into a noisy observation: a float32 Box of x and y, then the distractors."""

    jitter: float = 0.0
    """The standard deviation of the normal noise on each coordinate."""
    distractors: int = 0
    """How many standard normal readings follow the position."""

    def __post_init__(self) -> None:
        if self.jitter < 0 or self.distractors < 0:
            raise WayfoldError("`jitter` and `distractors` cannot be negative.")

    def space(self, right: float, top: float) -> spaces.Box:
        """Return the observation space for positions from (0, 0) to (`right`, `top`)."""
        low, high = np.full((2, 2 + self.distractors), [[-np.inf], [np.inf]], dtype=np.float32)
        if not self.jitter:
            low[:2], high[:2] = 0, (right, top)
        return spaces.Box(low, high)

    def read(self, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noisy = position + rng.normal(0, self.jitter, 2) if self.jitter else position
        return np.concatenate([noisy, rng.normal(size=self.distractors)], dtype=np.float32)


class TaskGrid(gym.Env[np.ndarray, int]):
    """An agent moves on a grid, and the cells that it enters switch a task that it cannot see.

    Observation: `MultiDiscrete`, the agent's x and y, or what a `sensor` makes of them.
        `info["task"]` is the hidden task.
    Actions: 0 up (y + 1), 1 right, 2 down, 3 left, 4 stay, or those of `floor`, a table like
        `open_floor`'s. A wall blocks the move. With probability `slip`, a random action is taken.
    Reward: `rewards[task, x, y]`, for the task before the move and the cell after it. The task then
        becomes `successor[task, x, y]`.
    Start: task 0, in the cell `start`, or else in a uniformly random one.
    Ending: where `terminal[task, x, y]`, and at the registered time limit.
    """

    def __init__(
        self,
        *,
        successor: np.ndarray,
        rewards: np.ndarray,
        slip: float = 0.0,
        terminal: np.ndarray | None = None,
        floor: np.ndarray | None = None,
        start: tuple[int, int] | None = None,
        sensor: Sensor | None = None,
    ) -> None:
        self._successor, self._rewards, self._slip = successor, rewards, slip
        _, width, height = successor.shape
        self._terminal = np.zeros(rewards.shape, dtype=bool) if terminal is None else terminal
        self._floor = open_floor(width, height) if floor is None else floor
        self._start, self._sensor = start, sensor
        self.observation_space = (
            sensor.space(width - 1, height - 1) if sensor else spaces.MultiDiscrete([width, height])
        )
        self.action_space = spaces.Discrete(len(self._floor))
        self._task = self._x = self._y = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._x, self._y = self._start or self.np_random.integers(self._rewards.shape[1:]).tolist()
        self._task = 0
        return self._observation(), {"task": self._task}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._slip and self.np_random.random() < self._slip:
            action = int(self.np_random.integers(len(self._floor)))
        self._x, self._y = self._floor[action, self._x, self._y].tolist()
        state = self._task, self._x, self._y
        self._task, terminated = int(self._successor[state]), bool(self._terminal[state])
        reward = float(self._rewards[state])
        return self._observation(), reward, terminated, False, {"task": self._task}

    def optimal_return(self, horizon: int) -> float:
        """Return the best expected undiscounted return over `horizon` steps, by value iteration.

        It is the optimum of an agent that sees its cell exactly, whatever the sensor.
        """
        x, y = np.indices(self._rewards.shape[1:])
        value = np.zeros(self._rewards.shape)
        for _ in range(horizon):
            on_entering = self._rewards + ~self._terminal * value[self._successor, x, y]
            q_values = on_entering[:, self._floor[..., 0], self._floor[..., 1]]
            value = (1 - self._slip) * q_values.max(axis=1) + self._slip * q_values.mean(axis=1)
        return float(value[0, *self._start] if self._start else value[0].mean())

    def _observation(self) -> np.ndarray:
        cell = np.array([self._x, self._y])
        return self._sensor.read(cell, self.np_random) if self._sensor else cell


def open_floor(width: int, height: int) -> np.ndarray:
    """Return the cell that each move leads to from each cell: (moves, width, height, 2)."""
    cells = np.indices((width, height)).transpose(1, 2, 0)
    return (cells + np.array(MOVES)[:, None, None]).clip(0, [width - 1, height - 1])


def unchanging_tasks(task_count: int, width: int, height: int) -> np.ndarray:
    """Return a successor table (tasks, width, height) in which no cell switches the task yet."""
    return np.indices((task_count, width, height))[0]
