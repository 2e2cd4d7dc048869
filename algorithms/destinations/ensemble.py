"""Trained blocks and their heads, in NumPy alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from ..compiled import fast
from ..encoder.block import Block
from ..phmm.scaling import Scaling
from .atlas import Atlas
from .head import scores
from .inputs import Described, describe, relations
from .steps import Steps, distances

CHUNK = 20_000  # steps whose inputs are held at once. A longer track is a chunk of its own.
READ_AT_ONCE = 1_000
MEDIAN_ROUNDS = 30


class Member(NamedTuple):
    """Parameters by their torch names."""

    cell: Mapping[str, NDArray]
    head: Mapping[str, NDArray]

    def states(self, inputs: NDArray, lengths: NDArray) -> NDArray:
        no_tasks = np.zeros((1, len(self.cell["proposal.bias"])))
        return Block(self.cell, no_tasks, snaps=False).run(lambda rows: rows, inputs, lengths)


class Belief(NamedTuple):
    """Of some steps in a row."""

    spots: NDArray  # (steps, 3) local
    embeddings: NDArray  # (steps, blocks * dimension)
    chances: NDArray  # (steps, places + 1). The last is for the step's own spot.


@dataclass(frozen=True, eq=False)
class Ensemble:
    atlas: Atlas
    scaling: Scaling
    cells: bool
    """Whether a destination is one of the places, as opposed to any point."""
    members: tuple[Member, ...] = ()

    def with_members(self, members: Sequence[Member]) -> "Ensemble":
        return replace(self, members=tuple(members))

    def beliefs(self, steps: Steps) -> Iterator[Belief]:
        starts = np.flatnonzero(steps.begins)
        cuts = starts[np.unique(starts // CHUNK, return_index=True)[1]]
        for start, end in zip(cuts, [*cuts[1:], None], strict=True):
            part = steps.select(slice(start, end))
            yield from self._run(describe(part, self.atlas, self.scaling), part.lengths)

    def destinations(self, steps: Steps) -> NDArray:
        """(steps, 3) the likeliest cell, or the point with the least expected error."""
        return self.atlas.metres(np.concatenate(list(map(self._best, self.beliefs(steps)))))

    def embed(self, steps: Steps) -> NDArray:
        return np.concatenate([belief.embeddings for belief in self.beliefs(steps)])

    def losses(self, described: Described, lengths: NDArray, goals: NDArray) -> NDArray:
        """The error in metres or, for cells, the log loss. `goals` are local."""
        belief = Belief(*map(np.concatenate, zip(*self._run(described, lengths), strict=True)))
        if not self.cells:
            return distances(self._best(belief), goals) * self.atlas.extent[0]
        right = distances(goals[:, None], self.atlas.places) < 1e-5
        return -np.log(np.sum(belief.chances[:, :-1] * right, axis=1) + 1e-4)

    def _best(self, belief: Belief) -> NDArray:
        if self.cells:
            return self.atlas.places[belief.chances.argmax(axis=1)]
        return medians(self.atlas.places, belief.spots.astype(float), belief.chances)

    def _run(self, described: Described, lengths: NDArray) -> Iterator[Belief]:
        states = [member.states(described.inputs, lengths) for member in self.members]
        for first in range(0, len(described.inputs), READ_AT_ONCE):
            at = slice(first, first + READ_AT_ONCE)
            yield self._read([one[at] for one in states], described.bearings[at])

    def _read(self, states: list[NDArray], bearings: NDArray) -> Belief:
        lie = relations(bearings, self.atlas.places)
        # In double precision, so that the other tracks in a file change nothing that shows.
        odds = np.array(
            [
                scores(it.head, own.astype(float), lie)
                for it, own in zip(self.members, states, strict=True)
            ]
        )
        if self.cells:
            odds[..., -1] = -np.inf
        return Belief(bearings[:, :3], np.hstack(states), softmax(odds, axis=2).mean(axis=0))


@fast
def medians(places: NDArray, spots: NDArray, chances: NDArray) -> NDArray:
    """Each row's geometric median on its likeliest level, by Weiszfeld's method."""
    found = np.empty((len(spots), 3))
    options = np.ascontiguousarray(np.vstack((places, spots[:1])).T)
    xs, ys, levels = options[0], options[1], options[2]
    for at in range(len(spots)):
        options[:, -1] = spots[at]
        level = np.bincount(levels.astype(np.int64) + 1, chances[at]).argmax() - 1
        weights = chances[at] * (levels == level)
        x, y = np.sum(weights * xs) / weights.sum(), np.sum(weights * ys) / weights.sum()
        for _ in range(MEDIAN_ROUNDS):
            total = east = north = 0.0
            for one in range(len(xs)):
                pull = weights[one] / np.sqrt((xs[one] - x) ** 2 + (ys[one] - y) ** 2 + 1e-8)
                total, east, north = total + pull, east + pull * xs[one], north + pull * ys[one]
            x, y = east / total, north / total
        found[at] = x, y, float(level)
    return found
