"""Wrappers that write steps down, so that an expert can pay for them later, many at a time."""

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

# The wrapper that makes a problem Markov, for any RL library.

REMEMBERED_NUMBERS = 250_000
"""Where observations repeat and states snap, a wrapper works out each step only once."""


class TaskAwareObservation(gym.Wrapper[np.ndarray, Any, Any, Any], RecordConstructorArgs):
    """Observations become one flat float32 Box: the observation, then the episode's embedding.

    The observation is flattened as Gymnasium does it, so categories are one-hot. With `binned`,
    it is given as the encoder reads it, with real numbers scaled and spread over soft bins.
    Each wrapper keeps its own episode, so copies may share one encoder.
    """

    def __init__(self, env: gym.Env[Any, Any], encoder: Encoder, *, binned: bool = False) -> None:
        RecordConstructorArgs.__init__(self, encoder=encoder, binned=binned, _disable_deepcopy=True)
        super().__init__(env)
        encoder.check_spaces(env.observation_space, env.action_space)
        self._encoder, self._binned = encoder, binned
        self._embedding = np.zeros(encoder.dimension, dtype=np.float32)
        self._task = int(encoder.classify(self._embedding))
        self._known: dict[bytes, tuple[np.ndarray, np.ndarray, int]] = {}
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
        observation, info = self.env.reset(seed=seed, options=options)
        self._embedding = np.zeros_like(self._embedding)
        return self._observe(observation, None), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(observation, action), reward, terminated, truncated, info

    def _observe(self, observation: Any, action: Any) -> np.ndarray:
        row = self._encoder.inputs.row(observation, action)
        if not (found := self._known.get(key := self._embedding.tobytes() + row.tobytes())):
            seen, embedding = self._encoder.step_row(self._embedding, row)
            found = seen, embedding, int(self._encoder.classify(embedding))
            if len(self._known) * (len(seen) + len(key)) < REMEMBERED_NUMBERS:
                self._known[key] = found
        seen, self._embedding, self._task = found
        if not self._binned:
            seen = np.asarray(spaces.flatten(self.env.observation_space, observation))
        return np.concatenate([seen, self._embedding], dtype=np.float32)


class RolloutRecorder(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode to `walks` at its reset, which must have a seed."""

    def __init__(self, env: gym.Env[Any, Any], walks: list[Rollout]) -> None:
        super().__init__(env)
        self._walks = walks

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        self._walk = Rollout.begin(self.env, seed)
        self._walks.append(self._walk)
        return self._walk.episode.observations[0], self._walk.episode.infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (walk := self._walk).step(self.env, action)
        ends = walk.terminated, walk.ended and not walk.terminated
        return walk.episode.observations[-1], walk.rewards[-1], *ends, walk.episode.infos[-1]


class DeferredReward(gym.Wrapper[Any, Any, Any, Any]):
    """Every step pays 0 and is written down. The environment alone still ends episodes."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._claims: list[RewardQuery] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._claims.append(RewardQuery([deepcopy(observation)], [], 0))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._claims[-1].observations.append(deepcopy(observation))
        self._claims[-1].actions.append(action)
        return observation, 0.0, terminated, truncated, info

    def take_claims(self) -> list[RewardQuery]:
        """For the steps since the last call."""
        claims, last = self._claims, self._claims[-1]
        self._claims = [RewardQuery(last.observations[:], last.actions[:], len(last.actions))]
        return claims


def fetch_rewards(
    pay: Callable[[list[RewardQuery]], list[np.ndarray]], envs: Sequence[Any]
) -> list[np.ndarray]:
    """For each environment with a `DeferredReward` inside, the rewards of its steps since the last call."""
    claims = [env.get_wrapper_attr("take_claims")() for env in envs]
    paid = iter(pay([claim for some in claims for claim in some]))
    return [np.concatenate([next(paid) for _ in some]) for some in claims]
