"""Tracks as the encoder reads them, whether they came as fixes or as visits.

A *position* is x, y and a level. Levels are floors or, for cells that have no map, the cells.
A *step* is a position at which the encoder is updated. A *trip* is the run of a track's steps that
have one destination.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Steps(NamedTuple):
    """The N steps of tracks that are laid end to end. Nothing at a step depends on later ones."""

    positions: NDArray[np.float64]  # (N, 3)
    motion: NDArray[np.float64]  # (N, features)
    staying: NDArray[np.bool_]  # (N,) already known to be at a stay
    begins: NDArray[np.bool_]  # (N,) the first of a track

    @property
    def tracks(self) -> NDArray[np.int64]:
        """(N,) each step's track, from 0."""
        return np.cumsum(self.begins) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        """(tracks,) the number of steps in each track."""
        return np.bincount(self.tracks)

    def select(self, index: NDArray | slice) -> "Steps":
        return Steps._make(column[index] for column in self)

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Trips(NamedTuple):
    """Steps with their labels, which are known only once the whole track has been seen."""

    steps: Steps
    destinations: NDArray[np.float64]  # (N, 3)
    arrived: NDArray[np.bool_]  # (N,) already at the destination
    progress: NDArray[np.float64]  # (N,) the share of the trip that has been seen
    weights: NDArray[np.float64]  # (N,) how many fixes the step stands for

    @property
    def ends(self) -> NDArray[np.bool_]:
        """(N,) whether each step is the last of its trip."""
        changes = (self.destinations != np.roll(self.destinations, -1, axis=0)).any(axis=1)
        return changes | np.roll(self.steps.begins, -1)

    @property
    def numbers(self) -> NDArray[np.int64]:
        """(N,) each step's trip, from 0."""
        return np.cumsum(self.ends) - self.ends

    def select(self, index: NDArray | slice) -> "Trips":
        return Trips._make([self.steps.select(index), *(column[index] for column in self[1:])])

    @classmethod
    def joined(cls, parts: Sequence["Trips"]) -> "Trips":
        steps, *columns = zip(*parts, strict=True)
        return cls(Steps.joined(steps), *map(np.concatenate, columns))


def distances(first: NDArray, second: NDArray) -> NDArray:
    """Return the distances between (..., 3) positions that broadcast. Another level adds 1."""
    east, north = first[..., 0] - second[..., 0], first[..., 1] - second[..., 1]
    flat = np.sqrt(east * east + north * north)
    return np.add(flat, 1.0, out=flat, where=first[..., 2] != second[..., 2])


def nearest(positions: NDArray, among: NDArray) -> NDArray[np.int64]:
    """Return, for each of the (N, 3) `positions`, the index of the nearest in `among`."""
    chunks = np.array_split(positions, len(positions) // 5_000 + 1)
    return np.concatenate([distances(chunk[:, None], among).argmin(axis=1) for chunk in chunks])
