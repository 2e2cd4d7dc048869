"""Whether a policy has anything left to gain in a world whose every move is known and sure."""

from typing import NamedTuple

import numpy as np

MOST_FORGONE = 0.002
"""Of the range of the best values. More than that in any one state is worth more training."""
_TOLERANCE = 1e-6


class World(NamedTuple):
    observations: np.ndarray
    """(states, columns), as a policy sees them."""
    rewards: np.ndarray
    """(states, actions)."""
    following: np.ndarray
    """(states, actions): the next state, or -1 where the episode terminates."""


def is_optimal(world: World, actions: np.ndarray, gamma: float) -> bool:
    """`actions` has one for each state. A world without any reward proves nothing."""
    taken = np.arange(len(actions)), actions
    best = _values(world.rewards, world.following, gamma)
    own = _values(world.rewards[taken][:, None], world.following[taken][:, None], gamma)
    # The range, so that a constant added to every reward does not excuse more.
    return bool((best - own).max() < MOST_FORGONE * np.ptp(best))


def _values(rewards: np.ndarray, following: np.ndarray, gamma: float) -> np.ndarray:
    values = np.zeros(len(rewards) + 1)  # The last one is that of having terminated.
    while True:
        before, values[:-1] = values.copy(), (rewards + gamma * values[following]).max(axis=1)
        if np.abs(values - before).max() <= _TOLERANCE * np.abs(rewards).max():
            return values[:-1]
