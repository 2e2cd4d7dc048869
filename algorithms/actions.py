"""Actions as a policy gives them, and the masks that say which of them are allowed.

A policy counts each choice from 0, and gives each real number from -1 to 1. A mask is a flat array
of booleans: one for each action of a Discrete space, or for each choice of each column in turn.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from ..core.errors import WayfoldError

MASK_KEY = "wayfold_mask"
"""Where wayfold's own wrapper puts a step's mask in the `info`, wherever the environment had it."""
MAX_ACTION_COLUMNS, MAX_JOINT_ACTIONS = 128, 1_024
MAX_HOLD_STEPS = 64
FORBIDDEN = -1e8
"""The score of a masked choice. It is finite, so that multiplying it by 0 gives 0."""


@dataclass(frozen=True)
class ActionMap:
    """Turns a policy's actions into those of the environment's space."""

    low: np.ndarray
    high: np.ndarray
    """The bounds of the space, in its own shape and type. Whole numbers are choices."""
    is_joint: bool = False
    """Whether the policy takes all the columns as one choice among their combinations."""

    @classmethod
    def of(cls, space: Space[Any], *, is_joint: bool = False) -> Self:
        """Describe the space, or raise WayfoldError if no policy can act in it."""
        low: Any
        high: Any
        match space:
            case spaces.Discrete():
                low, high, is_joint = int(space.start), int(space.start) + int(space.n) - 1, False
            case spaces.MultiDiscrete():
                low, high = space.start, space.start + space.nvec - 1
            case spaces.MultiBinary():
                low, high = np.zeros(space.shape), np.ones(space.shape)
            case spaces.Box() if space.is_bounded():
                low, high = space.low, space.high
                is_joint = is_joint and low.dtype.kind != "f"
            case _:
                raise WayfoldError(
                    "A policy needs actions that are Discrete, MultiDiscrete, MultiBinary or a Box "
                    f"with finite bounds, and not {space!s:.200}. Give the environment such a "
                    "space, or learn the encoder alone with `policy='none'`."
                )
        actions = cls(np.array(low, space.dtype), np.array(high, space.dtype), is_joint)
        if actions.low.size > MAX_ACTION_COLUMNS:
            raise WayfoldError(
                f"An action has {actions.low.size:,} numbers, and a policy gives up to "
                f"{MAX_ACTION_COLUMNS}. Wrap the environment so that it takes fewer, or learn the "
                "encoder alone with `policy='none'`."
            )
        if is_joint and math.prod(actions.column_sizes) > MAX_JOINT_ACTIONS:
            raise WayfoldError(
                f"The actions {space!s:.200} have over {MAX_JOINT_ACTIONS:,} combinations, which "
                "is more than this policy can list. Use `policy='ppo'`."
            )
        return actions

    @classmethod
    def discrete(cls, first: int, count: int) -> Self:
        return cls(np.array(first), np.array(first + count - 1))

    @cached_property
    def is_continuous(self) -> bool:
        return self.low.dtype.kind == "f"

    @cached_property
    def column_sizes(self) -> list[int]:
        """The number of choices in each of the environment's columns. Empty for real numbers."""
        sizes = self.high.astype(np.int64) - self.low + 1
        return [] if self.is_continuous else np.ravel(sizes).astype(int).tolist()

    @cached_property
    def space(self) -> Any:
        """The space in which the policy acts."""
        if self.is_continuous:
            return spaces.Box(-1, 1, (self.low.size,))
        if self.is_joint or not self.low.ndim:
            return spaces.Discrete(math.prod(self.column_sizes))
        return spaces.MultiDiscrete(self.column_sizes)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of choices in each of the policy's columns."""
        return [math.prod(self.column_sizes)] if self.is_joint else self.column_sizes

    @cached_property
    def _full_mask(self) -> np.ndarray:
        return np.ones(sum(self.sizes), bool)

    def to_env(self, action: Any) -> Any:
        """Return the environment's own action for one of the policy's."""
        if self.is_continuous:
            share = (np.clip(action, -1, 1).reshape(self.low.shape) + 1) / 2
            scaled = self.low + share * (self.high - self.low)
            return np.clip(scaled.astype(self.low.dtype), self.low, self.high)
        if not self.low.ndim:
            return int(self.low) + int(action)
        choices = np.unravel_index(action, self.column_sizes) if self.is_joint else action
        return (self.low + np.reshape(choices, self.low.shape)).astype(self.low.dtype)

    def policy_mask(self, mask: np.ndarray | None) -> np.ndarray:
        """Return the mask of the policy's choices, for one of the environment's or for none."""
        if mask is None or not self.is_joint:
            return self._full_mask if mask is None else mask
        columns = np.split(mask, np.cumsum(self.column_sizes)[:-1])
        return np.logical_and.reduce(np.meshgrid(*columns, indexing="ij")).ravel()

    def best(self, scores: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Return the allowed choice with the best score in each column, for (..., choices)."""
        if masks is not None:
            scores = np.where(masks, scores, FORBIDDEN)
        if isinstance(self.space, spaces.Discrete):
            return scores.argmax(axis=-1)
        columns = np.split(scores, np.cumsum(self.sizes)[:-1], axis=-1)
        return np.stack([column.argmax(axis=-1) for column in columns], axis=-1)

    def allowed(self, action: Any, mask: np.ndarray | None, rng: np.random.Generator) -> Any:
        """Return one of the policy's actions, with a random allowed choice for any that is not."""
        if mask is None or mask is self._full_mask:
            return action
        scores = rng.random(len(mask))
        scores[np.cumsum(self.sizes) - self.sizes + np.ravel(action)] = 1
        return self.best(scores, mask).tolist()

    def held_actions(self, rng: np.random.Generator) -> Iterator[Any]:
        """Yield random actions for ever, each held for a while (Dabney et al., 2021).

        Independent draws cancel out in anything with inertia. Half of the real numbers are extreme.
        """
        while True:
            # No one time scale suits every environment, so it changes now and then.
            longest = MAX_HOLD_STEPS ** rng.uniform(0.3, 1) if self.is_continuous else 4
            for _ in range(8):
                if self.is_continuous:
                    action = rng.uniform(-2, 2, self.low.size).clip(-1, 1).astype(np.float32)
                else:
                    action = self.best(rng.random(sum(self.sizes))).tolist()
                yield from [action] * round(longest ** rng.random())


def read_mask(given: Any, actions: ActionMap) -> np.ndarray:
    """Check an environment's mask. One that allows nothing, as at an episode's end, allows all."""
    sizes = actions.column_sizes
    try:
        mask = np.hstack([np.ravel(part) for part in given]).astype(bool)
    except (TypeError, ValueError):
        mask = np.zeros(0, bool)
    if len(mask) != sum(sizes):
        raise WayfoldError(
            f"The action mask {given!r:.100} does not fit the actions. Give {sum(sizes):,} "
            "booleans: one for each action, or for each choice of each column in turn."
        )
    is_stuck = ~np.logical_or.reduceat(mask, np.cumsum(sizes) - sizes)
    return mask | is_stuck.repeat(sizes)


def given_mask(*places: Any) -> Any:
    """Return the `action_mask` of the first of these observations or infos to have one."""
    for place in places:
        if isinstance(place, dict):
            for key in "action_mask", "action_masks":
                if key in place:
                    return place[key]
    return None


def allowed_env_action(space: Any, action: Any, info: Mapping[str, Any], seed: Any) -> Any:
    """Return the environment's own `action`, with a random choice for any that `info` masks."""
    mask = info.get(MASK_KEY)
    if mask is None or (isinstance(space, spaces.Discrete) and mask[action - space.start]):
        return action
    actions, rng = ActionMap.of(space), np.random.default_rng(seed)
    return actions.to_env(actions.allowed(np.subtract(action, actions.low), mask, rng))
