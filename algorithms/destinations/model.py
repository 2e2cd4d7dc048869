"""Places that lie together as one destination, and tracks that are heading alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import softmax

from ..encoder.gated_cell import GatedCellMemory
from ..kernels import fast, kernel
from ..phmm.sequences import Scaling
from .landmarks import Landmarks
from .steps import Steps, distances

# What the cell reads at each step, and how each place lies from there. All of it is the past.

LAGS = (1, 4)  # steps over which a heading is taken
SHORT = 0.01  # of the site: a move this short has only half a heading
FADING = 0.9  # of the trail, at each step
MEMORIES = 3  # of landmarks: at the origin, passed of late, and stayed at
RELATIONS = 9


class Described(NamedTuple):
    """One row per step."""

    inputs: NDArray  # (N, inputs)
    bearings: NDArray  # (N, 11) the local spot, the trip's origin from there, and three headings


def input_count(atlas: Landmarks, scaling: Scaling) -> int:
    return (1 + MEMORIES) * len(atlas.landmarks) + 4 + 3 * (len(LAGS) + 1) + len(scaling.mean) + 1


def describe(
    steps: Steps, atlas: Landmarks, scaling: Scaling, dtype: type = np.float64
) -> Described:
    spots, at = atlas.local(steps.spots), np.arange(len(steps.spots))
    first = np.maximum.accumulate(at * steps.begins)
    origin = np.maximum.accumulate(at * (steps.begins | steps.staying))
    earlier = [*(np.maximum(at - lag, first) for lag in LAGS), origin]
    moves = np.stack([spots[:, :2] - spots[then, :2] for then in earlier], axis=1)
    lengths = np.linalg.norm(moves, axis=2, keepdims=True)
    headings = (moves / (lengths + SHORT)).reshape(len(at), -1)
    near = np.exp(-0.5 * (distances(spots[:, None], atlas.landmarks) / atlas.reach) ** 2)
    near = np.where(near > 1e-6, near, 0).astype(dtype)
    inputs = [
        near,
        near[origin],
        *_trails(near, steps.staying, steps.begins),
        2 * spots[:, :2].clip(-2, 2),
        2 * spots[origin, :2].clip(-2, 2),
        headings,
        np.log1p(10 * lengths[..., 0]),
        scaling.apply(steps.motion),
        steps.staying[:, None],
    ]
    bearings = [spots, -moves[:, -1], headings]
    return Described(np.hstack(inputs, dtype=dtype), np.hstack(bearings, dtype=dtype))


@fast
def relations(bearings: NDArray, places: NDArray) -> NDArray:
    """(steps, RELATIONS, places): how far each place is, whether it is ahead, and by what detour.

    These mean the same all over the site, so a few tracks teach them.
    """
    found = np.empty((len(bearings), RELATIONS, len(places)), dtype=bearings.dtype)
    place_x, place_y, levels = np.ascontiguousarray(places.T)
    for at in range(len(bearings)):
        x, y, level, back_x, back_y, now_x, now_y, late_x, late_y, trip_x, trip_y = bearings[at]
        come = np.sqrt(back_x**2 + back_y**2)
        for place in range(len(places)):
            east, north = place_x[place] - x, place_y[place] - y
            flat = np.sqrt(east**2 + north**2)
            way = flat + (levels[place] != level)
            whole = np.sqrt((east - back_x) ** 2 + (north - back_y) ** 2)
            ahead = (east * now_x + north * now_y) / (flat + SHORT)
            found[at, 0, place] = ahead
            found[at, 1, place] = max(ahead, 0) ** 4
            found[at, 2, place] = (east * late_x + north * late_y) / (flat + SHORT)
            found[at, 3, place] = (east * trip_x + north * trip_y) / (flat + SHORT)
            found[at, 4, place] = min(way, 2)
            found[at, 5, place] = 0.6 / (way + 0.3)
            found[at, 6, place] = 0.1 / (way + 0.05)
            found[at, 7, place] = 0.4 / (come + flat - whole + 0.2)
            found[at, 8, place] = 0.4 / (whole + 0.2)
    return found


@kernel
def _trails(near: NDArray, staying: NDArray, begins: NDArray) -> tuple[NDArray, NDArray]:
    """The landmarks that the track passed of late, and all those at which it has stayed."""
    passed, stayed = near.copy(), np.zeros_like(near)
    for at in range(len(near)):
        for mark in range(near.shape[1]):
            if not begins[at]:
                passed[at, mark] = max(near[at, mark], FADING * passed[at - 1, mark])
                stayed[at, mark] = stayed[at - 1, mark]
            if staying[at]:
                stayed[at, mark] = max(stayed[at, mark], near[at, mark])
    return passed, stayed


# The head: from an embedding to the odds of each place, and of being there already.


Array: TypeAlias = Any
"""A NumPy array or a torch tensor, so that training and prediction share these lines."""


def head_shapes(dimension: int, width: int, places: int) -> dict[str, tuple[int, int]]:
    """Each layer's inputs and outputs."""
    return {
        "hidden": (dimension, width),
        "options": (width, places + 1),
        "pull": (width, RELATIONS),
    }


def scores(head: Mapping[str, Array], states: Array, relations: Array) -> Array:
    """(steps, places + 1) log odds. The last is for the spot where the track is now."""

    def linear(layer: str, inputs: Array) -> Array:
        return inputs @ head[f"{layer}.weight"].T + head[f"{layer}.bias"]

    hidden = linear("hidden", states).clip(min=0)
    options = linear("options", hidden)
    options[:, :-1] += (linear("pull", hidden)[:, None] @ relations)[:, 0]
    return options


# Trained blocks and their heads, in NumPy alone.

CHUNK = 20_000  # steps whose inputs are held at once. A longer track is a chunk of its own.
READ_AT_ONCE = 1_000
MEDIAN_ROUNDS = 30


class Member(NamedTuple):
    """Parameters by their torch names."""

    cell: Mapping[str, NDArray]
    head: Mapping[str, NDArray]

    def states(self, inputs: NDArray, lengths: NDArray) -> NDArray:
        no_tasks = np.zeros((1, len(self.cell["proposal.bias"])))
        return GatedCellMemory(self.cell, no_tasks, snaps=False).run(
            lambda rows: rows, inputs, lengths
        )


class Belief(NamedTuple):
    """Of some steps in a row."""

    spots: NDArray  # (steps, 3) local
    embeddings: NDArray  # (steps, blocks * dimension)
    chances: NDArray  # (steps, places + 1). The last is for the step's own spot.


@dataclass(frozen=True, eq=False)
class Ensemble:
    atlas: Landmarks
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


SITE_RADIUS = 0.05  # of the whole site


def likeliest(belief: Belief, atlas: Landmarks, cells: bool, count: int) -> tuple[NDArray, NDArray]:
    """(steps, count, 3) local spots and (steps, count) their chances, the likeliest first."""
    site_of = np.arange(len(atlas.places)) if cells else _sites(atlas)
    members = np.eye(site_of.max() + 1)[site_of]
    weights = members * (atlas.trips + 1e-3)[:, None]
    sites = weights.T @ atlas.places / weights.sum(axis=0)[:, None]
    chances = np.column_stack([belief.chances[:, :-1] @ members, belief.chances[:, -1]])
    # The track's own spot is a destination apart, unless it is at one of the others.
    apart = distances(belief.spots[:, None], sites)
    at_one = np.flatnonzero(apart.min(axis=1) <= SITE_RADIUS)
    chances[at_one, apart[at_one].argmin(axis=1)] += chances[at_one, -1]
    chances[at_one, -1] = 0
    ranked = np.argsort(-chances, axis=1, kind="stable")[:, : min(count, len(sites))]
    own = (ranked == len(sites))[..., None]
    spots = np.where(own, belief.spots[:, None], sites[ranked.clip(max=len(sites) - 1)])
    return spots, np.take_along_axis(chances, ranked, axis=1)


def closest_steps(embedding: NDArray, others: NDArray, tracks: NDArray) -> tuple[NDArray, NDArray]:
    """Each other track's step that is nearest to `embedding`, and how near. The nearest first."""
    apart = cdist(embedding[None], others)[0]
    order = np.argsort(apart, kind="stable")
    steps = order[np.sort(np.unique(tracks[order], return_index=True)[1])]
    return steps, apart[steps]


def _sites(atlas: Landmarks) -> NDArray:
    """For each place, the number of the busiest one near it."""
    site_of, count = np.full(len(atlas.places), -1), 0
    for place in np.argsort(-atlas.trips, kind="stable"):
        if site_of[place] < 0:
            near = distances(atlas.places, atlas.places[place]) <= SITE_RADIUS
            site_of[near & (site_of < 0)], count = count, count + 1
    return site_of
