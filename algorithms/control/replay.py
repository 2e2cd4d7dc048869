"""Experience replay in NumPy rings, in which a rare step counts as much as a common one."""

from typing import NamedTuple
from zlib import crc32

import numpy as np

MAX_BYTES = 256 * 2**20
MAX_STEPS = 200_000
BALANCE = 0.7
"""At 1 every kind of step would be drawn equally often, and at 0 every distinct step."""


class Steps(NamedTuple):
    """Every field has the same leading axes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    """Terminated or truncated."""
    tasks: np.ndarray
    next_tasks: np.ndarray
    memories: np.ndarray
    """A recurrent policy's state before the observation. Other policies have no columns here."""
    next_memories: np.ndarray


class Replay:
    """The latest steps of several environments, as (time, environment, ...) arrays."""

    def __init__(self, example: Steps) -> None:
        self._envs = len(example.actions)
        self._span = min(MAX_STEPS // self._envs, MAX_BYTES // sum(a.nbytes for a in example))
        self._rings = Steps(*(np.zeros((self._span, *a.shape), a.dtype) for a in example))
        self._keys = np.zeros((self._span, self._envs), dtype=np.uint32)
        self._kinds = np.zeros_like(self._keys)
        self._kind_numbers: dict[tuple[int, int, bool], int] = {}
        self._added = 0

    def add(self, steps: Steps) -> None:
        """One step of every environment."""
        slot = self._added % self._span
        for ring, values in zip(self._rings, steps, strict=True):
            ring[slot] = values
        pairs = zip(steps.observations, steps.actions.tolist(), strict=True)
        self._keys[slot] = [crc32(seen.data, action) for seen, action in pairs]
        kinds = zip(steps.tasks, steps.next_tasks, steps.terminated, strict=True)
        numbers = self._kind_numbers
        self._kinds[slot] = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._added += 1

    def sample(
        self, shape: tuple[int, ...], length: int, rng: np.random.Generator
    ) -> tuple[Steps, np.ndarray]:
        """Runs of steps, (*shape, length, ...), and a mask of those within the first's episode."""
        weights = self._weights()
        slots, envs = np.divmod(rng.choice(len(weights), shape, p=weights), self._envs)
        later = (slots[..., None] + np.arange(length)) % self._span
        steps = Steps(*(ring[later, envs[..., None]] for ring in self._rings))
        recorded = np.arange(length) <= (self._added - 1 - slots[..., None]) % self._span
        return steps, recorded & (steps.ended.cumsum(axis=-1) == steps.ended)

    def _weights(self) -> np.ndarray:
        """Distinct steps weigh alike within a kind: a task, the next one, and whether it ends.

        Rare kinds weigh more. Only the few switches tie one task's values to the next one's, and
        under uniform replay those values drift apart until the policy collapses.
        """
        keys, kinds = self._keys[: self._added].ravel(), self._kinds[: self._added].ravel()
        buckets = keys % (4 * len(keys) + 1)
        repeats = np.bincount(buckets)[buckets]
        weights = 1 / repeats
        weights /= np.bincount(kinds, weights)[kinds] ** BALANCE
        # Outcomes of one observation and action share a weight, which keeps their true odds.
        weights = np.bincount(buckets, weights)[buckets] / repeats
        return weights / weights.sum()
