"""Gymnasium wrappers: one that shows the task to any RL library, and two that record steps.

`RolloutRecorder` keeps whole episodes. `DeferredReward` keeps steps until an expert is asked for
their rewards, many at a time.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from ..algorithms.encoder.encoder import Encoder
from ..algorithms.episodes import Rollout
from ..experts.reward import RewardQuery

MAX_CACHED_NUMBERS = 250_000
"""The size of a wrapper's cache of encoder steps, which helps where the same steps repeat."""


class TaskAwareObservation(gym.Wrapper[np.ndarray, Any, Any, Any], RecordConstructorArgs):
    """Adds the episode's embedding to each observation, which makes the problem Markov.

    Observations become one flat float32 Box: the observation, then the embedding. Any RL library
    can train on the result. Each wrapper follows its own episode, so copies may share one encoder.

    Parameters
    ----------
    env : gymnasium.Env
        An environment with the spaces that the encoder was trained on.
    encoder : Encoder
        The `encoder` of an agent that `wayfold.load` returned.
    binned : bool
        By default the observation is flattened as Gymnasium does it, so categories are one-hot.
        If true, it is given as the encoder reads it: real numbers are scaled and spread over soft
        bins.

    Examples
    --------
    >>> import gymnasium as gym
    >>> office, expert = "wayfold/Office1-v0", "wayfold.envs.experts:numbering"
    >>> run = wayfold.train(office, expert, policy="none", out="office")
    >>> encoder = wayfold.load(run).encoder
    >>> env = wayfold.TaskAwareObservation(gym.make(office), encoder)
    >>> observation, info = env.reset(seed=0)
    >>> observation.shape == (12 + 9 + encoder.dimension,)  # One-hot x and y, then the embedding.
    True
    """

    def __init__(self, env: gym.Env[Any, Any], encoder: Encoder, *, binned: bool = False) -> None:
        RecordConstructorArgs.__init__(self, encoder=encoder, binned=binned, _disable_deepcopy=True)
        super().__init__(env)
        encoder.check_spaces(env.observation_space, env.action_space)
        self._encoder, self._binned = encoder, binned
        self._embedding = np.zeros(encoder.dimension, dtype=np.float32)
        self._task = int(encoder.classify(self._embedding))
        self._cache: dict[bytes, tuple[np.ndarray, np.ndarray, int]] = {}
        flat = spaces.flatten_space(env.observation_space)
        assert isinstance(flat, spaces.Box)
        low, high = encoder.inputs.observation.bounds if binned else (flat.low, flat.high)
        ones = np.ones(encoder.dimension)
        with np.errstate(over="ignore"):  # Bounds past float32 become infinite.
            low, high = np.append(low, -ones).astype("f4"), np.append(high, ones).astype("f4")
        self.observation_space = spaces.Box(low, high)

    @property
    def task(self) -> int:
        """The encoder's number for the current task."""
        return self._task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the environment and the embedding. The arguments and results are Gymnasium's."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._embedding = np.zeros_like(self._embedding)
        return self._observe(observation, None), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step and update the embedding. The argument and results are Gymnasium's."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(observation, action), reward, terminated, truncated, info

    def _observe(self, observation: Any, action: Any) -> np.ndarray:
        """Advance the embedding and the task, and return the wrapped observation."""
        row = self._encoder.inputs.row(observation, action)
        if not (entry := self._cache.get(key := self._embedding.tobytes() + row.tobytes())):
            features, embedding = self._encoder.step_row(self._embedding, row)
            entry = features, embedding, int(self._encoder.classify(embedding))
            if len(self._cache) * (len(features) + len(key)) < MAX_CACHED_NUMBERS:
                self._cache[key] = entry
        features, self._embedding, self._task = entry
        if not self._binned:
            features = np.asarray(spaces.flatten(self.env.observation_space, observation))
        return np.concatenate([features, self._embedding], dtype=np.float32)


class SelectedColumns(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    """Keeps only some columns of a `TaskAwareObservation`."""

    env: TaskAwareObservation

    def __init__(self, env: TaskAwareObservation, columns: np.ndarray) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self.observation_space = spaces.Box(whole.low[columns], whole.high[columns])
        self._columns = columns

    @property
    def task(self) -> int:
        return self.env.task

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._columns]


class RolloutRecorder(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode to `rollouts` at its reset, which must have a seed."""

    def __init__(self, env: gym.Env[Any, Any], rollouts: list[Rollout]) -> None:
        super().__init__(env)
        self._rollouts = rollouts

    def reset(self, *, seed: int | None = None, **_: Any) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        self._rollout = Rollout.begin(self.env, seed)
        self._rollouts.append(self._rollout)
        return self._rollout.episode.observations[0], self._rollout.episode.infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rollout, episode = self._rollout, self._rollout.episode
        rollout.step(self.env, action)
        ends = rollout.terminated, rollout.ended and not rollout.terminated
        return episode.observations[-1], rollout.rewards[-1], *ends, episode.infos[-1]


class DeferredReward(gym.Wrapper[Any, Any, Any, Any]):
    """Gives a reward of 0 and records the step for `fetch_rewards`. Episodes end as before."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._queries: list[RewardQuery] = []

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._queries.append(RewardQuery([deepcopy(observation)], [], 0))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._queries[-1].observations.append(deepcopy(observation))
        self._queries[-1].actions.append(action)
        return observation, 0.0, terminated, truncated, info

    def take_queries(self) -> list[RewardQuery]:
        """Return one query per episode, for the steps since the last call."""
        queries, last = self._queries, self._queries[-1]
        self._queries = [RewardQuery(last.observations[:], last.actions[:], len(last.actions))]
        return queries


def fetch_rewards(
    ask_expert: Callable[[list[RewardQuery]], list[np.ndarray]], envs: Sequence[Any]
) -> list[np.ndarray]:
    """Return each environment's rewards since the last call. Each must hold a `DeferredReward`."""
    by_env = [env.get_wrapper_attr("take_queries")() for env in envs]
    rewards = iter(ask_expert([query for queries in by_env for query in queries]))
    return [np.concatenate([next(rewards) for _ in queries]) for queries in by_env]
