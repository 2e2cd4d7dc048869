"""Episodes as experts see them, and rollouts: episodes that are recorded while they are played."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .actions import allowed_env_action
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
        """Take the action or, if it is masked, an allowed one, and record the step."""
        action = self.allowed(env, action)
        observation, reward, terminated, truncated, info = env.step(action)
        self.episode.observations.append(deepcopy(observation))
        self.episode.actions.append(action)
        self.episode.infos.append(deepcopy(info))
        self.rewards.append(float(reward))
        self.terminated, self.ended = terminated, terminated or truncated

    def allowed(self, env: gym.Env[Any, Any], action: Any) -> Any:
        """Return the action that `step` would take."""
        seed = self.seed, self.steps
        return allowed_env_action(env.action_space, action, self.episode.infos[-1], seed)

    @property
    def steps(self) -> int:
        return len(self.episode.actions)

    def with_observation_rows(self, rows: np.ndarray, layouts: tuple[Layout, Layout]) -> "Rollout":
        """Return a copy whose `rows` are these in place of its own observations'."""
        return replace(self, _rows=(rows, self.rows(layouts)[1]))

    def rows(self, layouts: tuple[Layout, Layout]) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat observations and the actions that led to them, T + 1 rows of each.

        The first action is a row of zeros. The result is cached, so the rollout must be finished.
        """
        self._rows = self._rows or (
            layouts[0].rows(self.episode.observations),
            np.pad(layouts[1].rows(self.episode.actions), ((1, 0), (0, 0))),
        )
        return self._rows


class AsyncEnv(gym.Env[Any, Any], ABC):
    """An environment in another process. It can start on a call before the result is asked for."""

    @abstractmethod
    def announce(self, method: str, argument: Any) -> None:
        """Start on the `step` with this action, or the `reset` with this seed, that comes next."""


def announce(envs: Sequence[Any], method: str, arguments: Sequence[Any]) -> None:
    """Let environments of one kind work at the same time on their next calls, if they can."""
    if envs and isinstance(envs[0].unwrapped, AsyncEnv):
        for env, argument in zip(envs, arguments, strict=True):
            env.unwrapped.announce(method, argument)


class Script(NamedTuple):
    """An episode to be played."""

    seed: int
    actions: Callable[[Rollout], Iterator[Any]]
    """Yields each action as the rollout grows. If it stops, the episode is abandoned."""


def play_together(
    envs: Sequence[gym.Env[Any, Any]], next_script: Callable[[], Script | None]
) -> Iterator[Rollout]:
    """Keep each environment playing while there are scripts, and yield each rollout at its end."""
    playing: dict[int, tuple[Rollout, Iterator[Any]]] = {}
    while True:
        for index, env in enumerate(envs):
            if index not in playing and (script := next_script()):
                rollout = Rollout.begin(env, script.seed)
                playing[index] = rollout, script.actions(rollout)
        if not playing:
            return
        chosen = {}
        for index, (rollout, actions) in [*playing.items()]:
            if rollout.ended or (action := next(actions, None)) is None:
                yield playing.pop(index)[0]
            else:
                chosen[index] = rollout.allowed(envs[index], action)
        announce([envs[index] for index in chosen], "step", [*chosen.values()])
        for index, action in chosen.items():
            playing[index][0].step(envs[index], action)


def new_seed(rng: np.random.Generator) -> int:
    """Draw a seed for an environment's reset."""
    return int(rng.integers(2**31))
