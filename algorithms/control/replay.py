"""Experience replay for DQN and SAC.

It keeps steps in NumPy ring buffers, and samples a rare step as often as a common one. A
step's kind is its task, its next task and whether it terminates. Within a kind, each distinct
observation and action weighs the same, and rare kinds weigh more. Only the few task switches tie
one task's values to the next one's: under uniform replay those drift apart until the policy fails.
"""

from typing import NamedTuple
from zlib import crc32

import numpy as np

from .chance import are_moves_random, have_several_outcomes
from .denoising import are_noisy, denoised

MAX_BYTES = 512 * 2**20
MAX_STEPS = 200_000
_STEPS_TESTED_FOR_NOISE = 2_048
_STEPS_TESTED_FOR_CHANCE = 512
_MIN_DISTINCT_SHARE = 0.75
"""If more than this share of the tested steps are distinct, neighbours are compared too."""
BALANCE = 0.7
"""At 1 every kind of step would be drawn equally often, and at 0 every distinct step."""


class ReplayBatch(NamedTuple):
    """Environment steps. Every field has the same leading axes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    """Whether the episode terminated or was cut off."""
    tasks: np.ndarray
    next_tasks: np.ndarray
    memories: np.ndarray
    """A recurrent policy's state before the observation. Other policies have no columns here."""
    next_memories: np.ndarray
    masks: np.ndarray
    """Which choices were allowed. Real-valued actions have no columns here."""
    next_masks: np.ndarray


class ReplayBuffer:
    """The latest steps of several environments, as (time, environment, ...) arrays."""

    def __init__(self, example: ReplayBatch) -> None:
        """Take the shapes and types from `example`, which is one step of every environment."""
        self._envs = len(example.actions)
        self._slots = min(MAX_STEPS // self._envs, MAX_BYTES // sum(a.nbytes for a in example))
        self._rings = ReplayBatch(*(np.zeros((self._slots, *a.shape), a.dtype) for a in example))
        self._keys = np.zeros((self._slots, self._envs), dtype=np.uint32)
        """A checksum of each step's observation and action."""
        self._move_keys = np.zeros_like(self._keys)
        """The same with its next observation."""
        self._draw_keys = np.zeros_like(self._keys)
        """The same with its episode's seed and its number, which decide what chance does."""
        self._kinds = np.zeros_like(self._keys)
        self._kind_ids: dict[tuple[int, int, bool], int] = {}
        self._added = 0
        self._cache: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
        """`_weights`, `_denoised_rewards` and `_are_random`, until the next `add`."""

    def add(self, steps: ReplayBatch, seeds_and_times: np.ndarray) -> None:
        """Store one step of every environment, over the oldest if the buffer is full.

        `seeds_and_times`, (envs, 2), has the seed of each step's episode, and the step's number.
        """
        slot = self._added % self._slots
        for ring, values in zip(self._rings, steps, strict=True):
            ring[slot] = values
        actions = steps.actions.tolist() if steps.actions.ndim == 1 else map(crc32, steps.actions)
        self._keys[slot] = keys = [*map(crc32, steps.observations, actions)]
        self._move_keys[slot] = [*map(crc32, steps.next_observations, keys)]
        self._draw_keys[slot] = [*map(crc32, seeds_and_times, keys)]
        kinds = zip(steps.tasks, steps.next_tasks, steps.terminated, strict=True)
        self._kinds[slot] = [self._kind_ids.setdefault(kind, len(self._kind_ids)) for kind in kinds]
        self._added += 1
        self._cache = None

    def sample(
        self, shape: tuple[int, ...], length: int, rng: np.random.Generator
    ) -> tuple[ReplayBatch, np.ndarray, np.ndarray]:
        """Draw sequences of consecutive steps: (*shape, length, ...) in each field.

        Two masks follow, each (*shape, length). The first marks the steps that are in the episode
        of a sequence's first, and the second those whose outcome chance decides.
        """
        self._cache = self._cache or (self._weights(), self._denoised_rewards(), self._are_random())
        weights, rewards, are_random = self._cache
        first_slots, envs = np.divmod(rng.choice(len(weights), shape, p=weights), self._envs)
        slots = (first_slots[..., None] + np.arange(length)) % self._slots
        rings = self._rings._replace(rewards=rewards)
        steps = ReplayBatch(*(ring[slots, envs[..., None]] for ring in rings))
        recorded = np.arange(length) <= (self._added - 1 - first_slots[..., None]) % self._slots
        are_valid = recorded & (steps.ended.cumsum(axis=-1) == steps.ended)
        return steps, are_valid, are_valid & are_random[slots, envs[..., None]]

    def _latest(self, count: int) -> np.ndarray:
        """Return where up to `count` of the latest steps are in a flattened ring."""
        end = self._added * self._envs
        stored = min(end, self._keys.size)
        return np.arange(end - min(count, stored), end) % stored

    def _are_random(self) -> np.ndarray:
        """Return a ring that says of each step whether chance decides its outcome."""
        rings = self._rings
        arrays = self._keys, self._move_keys, rings.terminated
        keys, move_keys, terminated = (array[: self._added].ravel() for array in arrays)
        found = have_several_outcomes(keys, move_keys ^ terminated)
        latest = np.divmod(self._latest(_STEPS_TESTED_FOR_CHANCE), self._envs)
        moves = rings.observations, rings.actions, rings.next_observations
        are_distinct = len(np.unique(self._keys[latest])) > _MIN_DISTINCT_SHARE * len(latest[0])
        if are_distinct and are_moves_random(*(ring[latest] for ring in moves)):
            # Terminations keep Huber's loss, because they are then drawn above their true odds.
            found |= ~terminated
        are_random = np.zeros(self._keys.shape, bool)
        are_random[: self._added] = found.reshape(-1, self._envs)
        return are_random

    def _denoised_rewards(self) -> np.ndarray:
        """Return the ring of rewards, without their noise if the latest steps have any."""
        arrays = self._rings.rewards, self._move_keys, self._kinds
        rewards, keys, kinds = (array[: self._added].ravel() for array in arrays)
        latest = self._latest(_STEPS_TESTED_FOR_NOISE)
        if not are_noisy(rewards[latest], keys[latest]):
            return self._rings.rewards
        expected = np.zeros(self._keys.shape)
        expected[: self._added] = denoised(rewards, keys, kinds).reshape(-1, self._envs)
        return expected

    def _weights(self) -> np.ndarray:
        """Return the probability of drawing each stored step: (slots * environments,)."""
        arrays = self._keys, self._draw_keys, self._kinds
        keys, draw_keys, kinds = (array[: self._added].ravel() for array in arrays)
        buckets, draws = (each % (4 * len(keys) + 1) for each in (keys, draw_keys))
        # Exploring replays a few seeds very often. Their luck must count only once.
        shares = 1 / np.bincount(draws)[draws]
        shares /= np.bincount(buckets, shares)[buckets]
        weights = shares / np.bincount(kinds, shares)[kinds] ** BALANCE
        # Outcomes of one observation and action share a weight, which keeps their true odds.
        weights = np.bincount(buckets, weights)[buckets] * shares
        return weights / weights.sum()
