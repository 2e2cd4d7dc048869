"""Episodes as experts see them, and rollouts: episodes that are recorded while they are played."""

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
    """One episode of T steps as an expert's judge receives it, in the environment's own values.

    Parameters
    ----------
    observations : list
        The T + 1 observations, from the reset on.
    actions : list
        The T actions. `actions[t]` led to `observations[t + 1]`.
    infos : list of dict
        The `info` that came with each of the T + 1 observations.

    Examples
    --------
    A judge that gives one task for each observation: whether the key at 3 has been found.

    >>> def has_key(episode):
    ...     return [3 in episode.observations[: t + 1] for t in range(len(episode.observations))]
    >>> has_key(wayfold.Episode([2, 3, 2], [1, 0], [{}, {}, {}]))
    [False, True, True]
    """

    observations: list[Any]
    actions: list[Any]
    infos: list[dict[str, Any]]


@dataclass
class Rollout:
    """An episode, or the start of one, with the reset seed that reproduces it."""

    seed: int
    episode: Episode
    rewards: list[float] = field(default_factory=list)
    """The environment's own reward for each step."""
    terminated: bool = False
    ended: bool = False
    """Whether it terminated or was truncated. A rollout may also be abandoned before that."""
    tasks: list[Hashable] | None = None
    """The task at each observation, once the expert that holds this copy has judged it."""
    probed: bool = False
    """Whether the expert that holds this copy has probed its reward function on it."""
    _rows: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def begin(cls, env: gym.Env[Any, Any], seed: int) -> "Rollout":
        """Reset the environment with this seed, and start recording."""
        # Copied, because an environment may hand out one array or dict and keep changing it.
        observation, info = deepcopy(env.reset(seed=seed))
        return cls(seed, Episode([observation], [], [info]))

    def step(self, env: gym.Env[Any, Any], action: Any) -> None:
        """Take the action in the environment, and record the step."""
        observation, reward, terminated, truncated, info = env.step(action)
        self.episode.observations.append(deepcopy(observation))
        self.episode.actions.append(action)
        self.episode.infos.append(deepcopy(info))
        self.rewards.append(float(reward))
        self.terminated, self.ended = terminated, terminated or truncated

    @property
    def steps(self) -> int:
        return len(self.episode.actions)

    def rows(self, layouts: tuple[Layout, Layout]) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat observations and the actions that led to them, T + 1 rows of each.

        The first action is a row of zeros. The result is cached, so the rollout must be finished.
        """
        self._rows = self._rows or (
            layouts[0].rows(self.episode.observations),
            np.pad(layouts[1].rows(self.episode.actions), ((1, 0), (0, 0))),
        )
        return self._rows


def new_seed(rng: np.random.Generator) -> int:
    """Draw a seed for an environment's reset."""
    return int(rng.integers(2**31))
