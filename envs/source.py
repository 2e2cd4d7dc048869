"""From the user's `--env` to something that makes checked copies of it, in any process."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ..algorithms.layout import Layout
from ..errors import WayfoldError, blame, blaming

Env: TypeAlias = gym.Env[Any, Any]
EnvFactory: TypeAlias = Callable[..., Env]

ENDLESS_EPISODE_STEPS = 1_000
"""Where an episode is cut if the environment has no time limit of its own."""
MAX_EPISODE_STEPS = 20_000
_MEND = "Mend the environment, or check --env and env_options."


@dataclass(frozen=True)
class EnvSource:
    name: str
    factory: EnvFactory
    max_episode_steps: int

    @classmethod
    def of(
        cls, env: str | EnvFactory, options: Mapping[str, Any], max_episode_steps: int | None = None
    ) -> "EnvSource":
        """Resolve an id, a `module:factory` or a factory, and try it out."""
        if not isinstance(env, str) and not callable(env):
            raise WayfoldError(
                "Each expert needs its own copy of the environment. Pass `env` as a Gymnasium "
                f"id, or as a function that makes one, not as a {type(env).__name__} object."
            )
        name = env if isinstance(env, str) else factory_name(env)
        factory = partial(_find(env) if isinstance(env, str) else env, **options)
        with cls(name, factory, MAX_EPISODE_STEPS).make() as trial:
            Layout.of(trial.observation_space)
            Layout.of(trial.action_space)
            return cls(name, factory, max_episode_steps or _own_limit(trial))

    def make(self) -> "Checked":
        with blaming(f"Making the environment {self.name}", _MEND):
            env = self.factory()
        if not isinstance(env, gym.Env):
            raise WayfoldError(
                f"{self.name} returned a {type(env).__name__}. Have it return one gymnasium.Env."
            )
        return Checked(env, self.max_episode_steps)

    def optimum(self) -> float | None:
        """What the environment's `optimal_return(horizon)` gives, unless wrappers may alter it."""
        with self.make() as checked:
            env, horizon = checked.env, self.max_episode_steps
            while isinstance(env, TimeLimit | OrderEnforcing | PassiveEnvChecker):
                horizon = min(horizon, getattr(env, "_max_episode_steps", horizon))
                env = env.env
            solve = getattr(env, "optimal_return", None)
            with blaming("The environment's optimal_return", _MEND):
                return float(solve(horizon)) if solve else None


class Checked(gym.Wrapper[Any, Any, Any, Any]):
    """Cuts endless episodes, and turns the environment's faults into messages."""

    def __init__(self, env: Env, max_episode_steps: int) -> None:
        super().__init__(env)
        self._limit, self._steps = max_episode_steps, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        with blaming("The environment's reset", _MEND):
            observation, info = self.env.reset(seed=seed, options=options)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            reward = float(reward)
        except Exception as error:
            raise blame("The environment's step", error, _MEND) from error
        if not math.isfinite(reward):
            raise WayfoldError(f"The environment paid {reward}. Have it return finite rewards.")
        self._steps += 1
        cut = self._steps >= self._limit
        return observation, reward, bool(terminated), bool(truncated) or cut, info


def factory_name(factory: Callable[..., Any]) -> str:
    """`module:name`, which finds the factory again if it lives at the top of a module."""
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}:{named.__qualname__}"


def search_current_folder() -> None:
    """Let users name modules that lie beside them, as `python -m` would."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _find(name: str) -> EnvFactory:
    module_name, _, attribute = name.rpartition(":")
    remedy = "Give a registered Gymnasium id, module:id, or module:factory."
    if module_name:
        search_current_folder()
        with blaming(f"Importing the environment {name}", remedy):
            module = import_module(module_name)
        if callable(factory := getattr(module, attribute, None)):
            return factory
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == attribute]
    try:
        spec = (
            max(versions, key=lambda spec: spec.version or 0) if versions else gym.spec(attribute)
        )
    except gym.error.Error as error:
        raise WayfoldError(f"Unknown environment {name}. {error} {remedy}") from None
    # The spec travels, so that workers need not repeat whatever registered it.
    return partial(gym.make, spec, disable_env_checker=True)


def _own_limit(env: Checked) -> int:
    """The registered time limit, else a length at which random episodes end, else the cut."""
    if env.spec and env.spec.max_episode_steps:
        return min(env.spec.max_episode_steps, MAX_EPISODE_STEPS)
    lengths = set()
    for seed in range(2):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        length, terminated, truncated = 0, False, False
        while not (terminated or truncated):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            length += 1
        if length == MAX_EPISODE_STEPS:
            return ENDLESS_EPISODE_STEPS
        lengths.add(length)
    return max(ENDLESS_EPISODE_STEPS, *lengths) if len(lengths) == 1 else ENDLESS_EPISODE_STEPS
