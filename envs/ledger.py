"""An environment whose steps an expert pays for later, many at a time."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.experts.reward import Claim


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
