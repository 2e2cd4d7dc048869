"""From the user's `env=` to an `EnvSource`, which makes checked copies of it in any process."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import repeat
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from ..algorithms.actions import MASK_KEY, ActionMap, allowed_env_action, given_mask, read_mask
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.episodes import MAX_EPISODE_STEPS
from ..core.errors import WayfoldError, blame, blaming
from ..core.fingerprint import fingerprint
from ..core.progress import log
from ..core.user_modules import search_current_folder
from .deadline import HangError, within

Env: TypeAlias = gym.Env[Any, Any]
EnvFactory: TypeAlias = Callable[..., Env]

_REMEDY = "Fix the environment, or check `env=` and env_options."
ENDLESS_EPISODE_STEPS = 1_000
"""Where an episode is cut if the environment has no time limit of its own."""
_RANDOM_TRIALS, _HELD_ACTIONS = 2, 8


@dataclass(frozen=True)
class EnvSource:
    """A picklable description of an environment, from which each process makes its own copies."""

    name: str
    factory: EnvFactory
    max_episode_steps: int
    deadline: float | None = None
    """Seconds that one call of the environment may take. Unset, there is no limit."""
    fingerprint: str = ""
    """A hash of the code of its factory, its wrappers and its class."""
    can_play: bool = True
    """False if only the spaces are known, as for logged episodes."""
    renders: bool = False
    """Whether the environment declares that it can render an RGB array."""
    on_runners: EnvFactory | None = None
    """If there are runners, this makes a copy that one of them steps."""
    runner_count: int = 0

    @classmethod
    def of(
        cls,
        env: str | EnvFactory,
        options: Mapping[str, Any],
        max_episode_steps: int | None = None,
        deadline: float | None = None,
    ) -> "EnvSource":
        """Resolve an id, a `module:factory` or a factory, and try it out."""
        if not isinstance(env, str) and not callable(env):
            raise WayfoldError(
                "Each expert needs its own copy of the environment. Pass `env` as a Gymnasium "
                f"id, or as a function that makes one, not as a {type(env).__name__} object."
            )
        name = env if isinstance(env, str) else factory_name(env)
        resolved = _find_factory(env, deadline) if isinstance(env, str) else env
        factory = partial(resolved, **options)
        with cls(name, factory, MAX_EPISODE_STEPS, deadline).make() as trial:
            layout_for(trial.observation_space)  # It raises for a space that is not supported.
            layout_for(trial.action_space)
            classes = [type(layer) for layer in _layers(trial)]
            modules = [name.rpartition(":")[0], *(each.__module__ for each in classes)]
            code = fingerprint((resolved, *classes), modules)
            limit = max_episode_steps or _episode_limit(trial, name)
            renders = "rgb_array" in (trial.metadata or {}).get("render_modes", ())
            return cls(name, factory, limit, deadline, code, renders=renders)

    @classmethod
    def of_spaces(cls, name: str, spaces: tuple[gym.Space, gym.Space], limit: int) -> "EnvSource":
        """Describe an environment of which there is no simulator."""
        return cls(name, partial(_SpacesOnly, *spaces), limit, can_play=False)

    def make(self) -> "CheckedEnv":
        """Return a new copy of the environment."""
        if self.on_runners:  # The runner keeps the deadline.
            return CheckedEnv(self.on_runners(), self.max_episode_steps, deadline=None)
        what = f"Making the environment {self.name}"
        with blaming(what, _REMEDY):
            env = within(self.deadline, what, self.factory)
        if not isinstance(env, gym.Env):
            raise WayfoldError(
                f"{self.name} returned a {type(env).__name__}. Have it return one gymnasium.Env."
            )
        for name in ("observation_space", "action_space"):
            with blaming(f"The environment's {name}", _REMEDY):
                space = getattr(env, name, None)
            if not isinstance(space, gym.Space):
                fault = f"no {name}" if space is None else f"{space!r:.50} as its {name}"
                raise WayfoldError(
                    f"The environment {self.name} has {fault}. Set self.{name} in its constructor "
                    "to a space from gymnasium.spaces, such as Discrete(4)."
                )
        return CheckedEnv(env, self.max_episode_steps, self.deadline)

    def without_runners(self) -> "EnvSource":
        return replace(self, on_runners=None, runner_count=0)

    def optimum(self) -> float | None:
        """Return the environment's `optimal_return`, or None if it has none or a wrapper hides it.

        Only Gymnasium's standard wrappers are looked through, since others may alter the rewards.
        """
        with self.make() as checked:
            env, horizon = checked.env, self.max_episode_steps
            while isinstance(env, TimeLimit | OrderEnforcing | PassiveEnvChecker):
                horizon = min(horizon, getattr(env, "_max_episode_steps", horizon))
                env = env.env
            solve = getattr(env, "optimal_return", None)
            with blaming("The environment's optimal_return", _REMEDY):
                return float(solve(horizon)) if solve else None


class _SpacesOnly(gym.Env[Any, Any]):
    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        raise WayfoldError("This job must play episodes, and has no environment. Add `env=ENV`.")


class CheckedEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Cuts endless episodes, and turns the environment's faults and hangs into messages.

    It also copies any action mask into the `info`, from there, the observation or `action_masks()`.
    """

    def __init__(self, env: Env, max_episode_steps: int, deadline: float | None) -> None:
        super().__init__(env)
        self._limit, self._deadline, self._steps = max_episode_steps, deadline, 0
        self._is_hung, self._choices = False, None
        if isinstance(env.action_space, Discrete | MultiDiscrete):
            with suppress(WayfoldError):
                self._choices = ActionMap.of(env.action_space)
        has_method = self._choices and env.has_wrapper_attr("action_masks")
        self._action_masks = env.get_wrapper_attr("action_masks") if has_method else None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        with blaming(what := "The environment's reset", _REMEDY):
            observation, info = self._call(what, lambda: self.env.reset(**arguments))
        return observation, self._with_mask(observation, info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        what = "The environment's step"
        try:  # `blaming` would take as long as a small environment's whole step.
            result = self._call(what, self.env.step, action)
            observation, reward, terminated, truncated, info = result
            reward, terminated, truncated = float(reward), bool(terminated), bool(truncated)
        except WayfoldError:
            raise
        except (Exception, SystemExit) as error:
            raise blame(what, error, _REMEDY) from error
        if not math.isfinite(reward):
            raise WayfoldError(f"The environment gave a reward of {reward}. Make it finite.")
        self._steps, info = self._steps + 1, self._with_mask(observation, info)
        return observation, reward, terminated, truncated or self._steps >= self._limit, info

    def close(self) -> None:
        if not self._is_hung:  # Closing would wait for whatever the hung call waits for.
            with blaming(what := "The environment's close", _REMEDY):
                self._call(what, self.env.close)

    def _with_mask(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        mask = given_mask(info, observation) if self._choices else None
        if mask is None and callable(self._action_masks):
            with blaming(what := "The environment's action_masks", _REMEDY):
                mask = self._call(what, self._action_masks)
        if mask is None or self._choices is None:
            return info
        return {**info, MASK_KEY: read_mask(mask, self._choices)}

    def _call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return within(self._deadline, what, function, *arguments)
        except HangError:
            self._is_hung = True
            raise


def factory_name(factory: Callable[..., Any]) -> str:
    """Return `module:name`, which finds the factory again if it is at the top of a module."""
    named = factory if hasattr(factory, "__qualname__") else type(factory)
    return f"{named.__module__}:{named.__qualname__}"


def _find_factory(name: str, deadline: float | None) -> EnvFactory:
    """Resolve `module:factory`, `module:id` or an id. An id without a version means the newest."""
    module_name, _, attribute = name.rpartition(":")
    remedy = "Give a registered Gymnasium id, module:id, or module:factory."
    if module_name:
        search_current_folder()
        with blaming(what := f"Importing the environment {name}", remedy):
            module = within(deadline, what, import_module, module_name)
        if callable(factory := getattr(module, attribute, None)):
            return factory
    versions = [spec for spec in gym.registry.values() if spec.id.rpartition("-v")[0] == attribute]
    newest = max(versions, key=lambda spec: spec.version or 0, default=None)
    try:
        spec = newest or gym.spec(attribute)
    except gym.error.Error as error:
        raise WayfoldError(f"Unknown environment {name}. {error} {remedy}") from None
    # The spec travels, so that workers need not repeat whatever registered it.
    return partial(gym.make, spec, disable_env_checker=True)


def _episode_limit(env: Env, name: str) -> int:
    """Return the environment's declared time limit, or else the one that trial episodes show.

    `env` must cut its episodes at MAX_EPISODE_STEPS.
    """
    # `env.spec` shows a TimeLimit only around an environment that gym.make made.
    limits = [layer._max_episode_steps for layer in _layers(env) if isinstance(layer, TimeLimit)]
    declared = min(limits, default=None)
    if declared and declared <= MAX_EPISODE_STEPS:
        return declared
    lengths, truncations = [], []
    for seed, choose in enumerate(_trial_policies(env.action_space)):
        length, was_truncated = _play(env, seed, choose)
        if length == MAX_EPISODE_STEPS and was_truncated:
            return _limit_for_endless(name, declared)
        lengths.append(length)
        truncations += [length] * was_truncated
        if truncations.count(max(lengths)) > 1:
            break
    else:
        if len(set(lengths)) > 1 or declared:
            # Every episode ended by itself, and a better policy's may end much later.
            return MAX_EPISODE_STEPS
    return max(ENDLESS_EPISODE_STEPS, *lengths)


def _layers(env: Env) -> Iterator[Env]:
    """Yield each wrapper from the outermost in, and then the environment itself."""
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)


def _trial_policies(space: gym.Space[Any]) -> Iterator[Callable[[], Any]]:
    """Yield random policies, then constant ones, whose episodes often last longer."""
    space.seed(0)
    yield from [space.sample] * _RANDOM_TRIALS
    if isinstance(space, gym.spaces.Discrete):
        held = [int(space.start) + index for index in range(min(int(space.n), _HELD_ACTIONS))]
    else:
        held = [space.sample() for _ in range(_HELD_ACTIONS)]
    yield from (repeat(action).__next__ for action in held)


def _play(env: Env, seed: int, choose: Callable[[], Any]) -> tuple[int, bool]:
    """Play one episode, and return its length and whether it was truncated."""
    _, info = env.reset(seed=seed)
    length, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        action = allowed_env_action(env.action_space, choose(), info, (seed, length))
        _, _, terminated, truncated, info = env.step(action)
        length += 1
    return length, truncated


def _limit_for_endless(name: str, declared: int | None) -> int:
    """Warn and return the default limit, or raise if a longer one was declared on purpose."""
    if declared:
        raise WayfoldError(
            f"The episodes of {name} last up to {declared:,} steps, and wayfold takes at most "
            f"{MAX_EPISODE_STEPS:,}. Say where to cut them: set max_episode_steps in a "
            "`config=` file."
        )
    log.warning(
        f"An episode of {name} did not end within {MAX_EPISODE_STEPS:,} steps, so episodes are cut "
        f"at {ENDLESS_EPISODE_STEPS:,}. For another length, set max_episode_steps in a "
        "`config=` file."
    )
    return ENDLESS_EPISODE_STEPS
