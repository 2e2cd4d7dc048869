"""Tracks as the encoder reads them, from fixes or from visits alike.

A *spot* is x, y and a level. Levels are floors or, for cells that have no map, the cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Steps(NamedTuple):
    """Tracks laid end to end. Nothing at a step depends on what comes after it."""

    spots: NDArray[np.float64]  # (N, 3)
    motion: NDArray[np.float64]  # (N, features)
    staying: NDArray[np.bool_]  # (N,) already known to be at a stay
    begins: NDArray[np.bool_]  # (N,) the first of a track

    @property
    def tracks(self) -> NDArray[np.int64]:
        """(N,) each step's track, from 0."""
        return np.cumsum(self.begins) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.bincount(self.tracks)

    def select(self, index: NDArray | slice) -> "Steps":
        return Steps._make(column[index] for column in self)

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Trips(NamedTuple):
    """Steps, and what hindsight knows of each."""

    steps: Steps
    goals: NDArray[np.float64]  # (N, 3) the destination
    arrived: NDArray[np.bool_]  # (N,) already there
    progress: NDArray[np.float64]  # (N,) the share of the trip that has been seen
    weights: NDArray[np.float64]  # (N,) how many fixes the step stands for

    def select(self, index: NDArray | slice) -> "Trips":
        return Trips._make([self.steps.select(index), *(column[index] for column in self[1:])])

    @classmethod
    def joined(cls, parts: Sequence["Trips"]) -> "Trips":
        steps, *columns = zip(*parts, strict=True)
        return cls(Steps.joined(steps), *map(np.concatenate, columns))

    @property
    def numbers(self) -> NDArray[np.int64]:
        """(N,) each step's trip, from 0."""
        return np.cumsum(self.ends) - self.ends

    @property
    def ends(self) -> NDArray[np.bool_]:
        """(N,) the last step toward each destination."""
        changes = (self.goals != np.roll(self.goals, -1, axis=0)).any(axis=1)
        return changes | np.roll(self.steps.begins, -1)


def distances(one: NDArray, other: NDArray, between_levels: float = 1.0) -> NDArray:
    """Between spots, (..., 3), that broadcast against each other."""
    east, north = one[..., 0] - other[..., 0], one[..., 1] - other[..., 1]
    flat = np.sqrt(east * east + north * north)
    return np.add(flat, between_levels, out=flat, where=one[..., 2] != other[..., 2])
