"""Wrappers that write steps down, so that an expert can pay for them later, many at a time."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.experts.episode import Walk
from ..algorithms.experts.reward import Claim


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode to `walks` at its reset, which must have a seed."""

    def __init__(self, env: gym.Env[Any, Any], walks: list[Walk]) -> None:
        super().__init__(env)
        self._walks = walks

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        self._walk = Walk.begin(self.env, seed)
        self._walks.append(self._walk)
        return self._walk.episode.observations[0], self._walk.episode.infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (walk := self._walk).step(self.env, action)
        ends = walk.terminated, walk.ended and not walk.terminated
        return walk.episode.observations[-1], walk.rewards[-1], *ends, walk.episode.infos[-1]


class Ledger(gym.Wrapper[Any, Any, Any, Any]):
    """Every step pays 0 and is written down. The environment alone still ends episodes."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._claims: list[Claim] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._claims.append(Claim([deepcopy(observation)], [], 0))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._claims[-1].observations.append(deepcopy(observation))
        self._claims[-1].actions.append(action)
        return observation, 0.0, terminated, truncated, info

    def take_claims(self) -> list[Claim]:
        """For the steps since the last call."""
        claims, last = self._claims, self._claims[-1]
        self._claims = [Claim(last.observations[:], last.actions[:], len(last.actions))]
        return claims


def settle(pay: Callable[[list[Claim]], list[np.ndarray]], envs: Sequence[Any]) -> list[np.ndarray]:
    """For each environment with a `Ledger` inside, the rewards of its steps since the last call."""
    claims = [env.get_wrapper_attr("take_claims")() for env in envs]
    paid = iter(pay([claim for some in claims for claim in some]))
    return [np.concatenate([next(paid) for _ in some]) for some in claims]
