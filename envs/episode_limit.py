"""Finding out how long an environment's episodes can be."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from ..errors import WayfoldError
from ..progress import log

MAX_EPISODE_STEPS = 20_000
ENDLESS_EPISODE_STEPS = 1_000
"""Where an episode is cut if the environment has no time limit of its own."""
_RANDOM_TRIALS, _HELD_ACTIONS = 2, 8


def own_limit(env: gym.Env[Any, Any], name: str) -> int:
    """Its declared time limit, or else what trial episodes show.

    `env` must cut its episodes at MAX_EPISODE_STEPS.
    """
    declared = min(_declared_limits(env), default=None)
    if declared and declared <= MAX_EPISODE_STEPS:
        return declared
    lengths, truncations = [], []
    for seed, choose in enumerate(_trial_policies(env.action_space)):
        length, was_truncated = _play(env, seed, choose)
        if length == MAX_EPISODE_STEPS and was_truncated:
            return _endless(name, declared)
        lengths.append(length)
        truncations += [length] * was_truncated
        if truncations.count(max(lengths)) > 1:
            break
    else:
        if len(set(lengths)) > 1 or declared:
            # Every episode ended by itself, and a better policy's may end much later.
            return MAX_EPISODE_STEPS
    return max(ENDLESS_EPISODE_STEPS, *lengths)


def layers(env: gym.Env[Any, Any]) -> Iterator[gym.Env[Any, Any]]:
    """Each wrapper from the outermost in, and then the environment itself."""
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)


def _declared_limits(env: gym.Env[Any, Any]) -> Iterator[int]:
    # `env.spec` shows a TimeLimit only around an environment that gym.make made.
    return (layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit))


def _trial_policies(space: gym.Space[Any]) -> Iterator[Callable[[], Any]]:
    """Random actions, and then each of a few actions held, which often outlives random play."""
    space.seed(0)
    yield from [space.sample] * _RANDOM_TRIALS
    if isinstance(space, gym.spaces.Discrete):
        held = [int(space.start) + at for at in range(min(int(space.n), _HELD_ACTIONS))]
    else:
        held = [space.sample() for _ in range(_HELD_ACTIONS)]
    yield from (repeat(action).__next__ for action in held)


def _play(env: gym.Env[Any, Any], seed: int, choose: Callable[[], Any]) -> tuple[int, bool]:
    """One episode's length, and whether it was truncated."""
    env.reset(seed=seed)
    length, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        _, _, terminated, truncated, _ = env.step(choose())
        length += 1
    return length, truncated


def _endless(name: str, declared: int | None) -> int:
    if declared:
        raise WayfoldError(
            f"The episodes of {name} last up to {declared:,} steps, and wayfold takes at most "
            f"{MAX_EPISODE_STEPS:,}. Say where to cut them: set max_episode_steps in a "
            "--config file."
        )
    log.warning(
        f"An episode of {name} did not end within {MAX_EPISODE_STEPS:,} steps, so episodes are cut "
        f"at {ENDLESS_EPISODE_STEPS:,}. For another length, set max_episode_steps in a "
        "--config file."
    )
    return ENDLESS_EPISODE_STEPS
