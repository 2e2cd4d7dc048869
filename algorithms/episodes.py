"""Episodes as experts see them."""

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from .spaces import Layout

MAX_EPISODE_STEPS = 20_000


@dataclass(frozen=True)
class Episode:
    """What a judge sees: the environment's own values, from the reset on."""

    observations: list[Any]
    """T + 1 of them."""
    actions: list[Any]
    """T of them. `actions[t]` led to `observations[t + 1]`."""
    infos: list[dict[str, Any]]
    """T + 1 of them."""


@dataclass
class Rollout:
    """An episode as it is played, with the seed that repeats it."""

    seed: int
    episode: Episode
    rewards: list[float] = field(default_factory=list)
    """The environment's own."""
    terminated: bool = False
    ended: bool = False
    """Terminated or truncated. A walk may also be given up before that."""
    tasks: list[Hashable] | None = None
    probed: bool = False
    """Both are the notes of the expert that holds this copy."""
    _rows: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def begin(cls, env: gym.Env[Any, Any], seed: int) -> "Rollout":
        # Copied, because an environment may hand out one array or dict and keep changing it.
        observation, info = deepcopy(env.reset(seed=seed))
        return cls(seed, Episode([observation], [], [info]))

    @property
    def steps(self) -> int:
        return len(self.episode.actions)

    def rows(self, layouts: tuple[Layout, Layout]) -> tuple[np.ndarray, np.ndarray]:
        """A finished walk's observations, and the actions that led to them."""
        self._rows = self._rows or (
            layouts[0].rows(self.episode.observations),
            np.pad(layouts[1].rows(self.episode.actions), ((1, 0), (0, 0))),
        )
        return self._rows

    def step(self, env: gym.Env[Any, Any], action: Any) -> None:
        observation, reward, terminated, truncated, info = env.step(action)
        self.episode.observations.append(deepcopy(observation))
        self.episode.actions.append(action)
        self.episode.infos.append(deepcopy(info))
        self.rewards.append(float(reward))
        self.terminated, self.ended = terminated, terminated or truncated
