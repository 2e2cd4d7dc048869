"""Choosing the action that has been tried least, which covers ground sooner than chance does."""

from zlib import crc32

import numpy as np

_COUNTERS = 2**20


class LeastTried:
    def __init__(self, action_count: int, rng: np.random.Generator) -> None:
        self._tries = np.zeros((_COUNTERS // action_count, action_count), np.int32)
        self._rng = rng

    def choose(self, row: np.ndarray, last: list[int]) -> int:
        """Actions count from 0. `last` holds the one before, unless the episode has just begun."""
        tries = self._tries[crc32(row.data) % len(self._tries)]
        ranks = tries + self._rng.random(len(tries)) / 2
        # Among equals it tends to keep going, which carries it further than a random walk.
        ranks[last] -= 0.15
        action = int(ranks.argmin())
        tries[action] += 1
        return action
