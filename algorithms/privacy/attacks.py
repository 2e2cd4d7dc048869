"""Choosing among the audited cell sizes and features."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor

from ..kernels import kernel
from .gate import count_distinct

# Finding positions again from visits. The attacker has some tracks with their true positions.

NEIGHBOURS = (-2, -1, 1, 2)  # visits, whose cells and features the regressor also sees


class SharedVisits(NamedTuple):
    """What the cells alone tell. One row per visit, with each track's together and in order."""

    cells: NDArray[np.int64]
    first: NDArray[np.bool_]  # of its track
    low: NDArray[np.float64]  # (N, 2) the corners of the cell's bounds, in metres
    high: NDArray[np.float64]


class Secret(NamedTuple):
    """What the owner keeps. Each is (N, 2), in metres."""

    entry: NDArray[np.float64]
    mean: NDArray[np.float64]
    exit: NDArray[np.float64]


class Errors(NamedTuple):
    """Median metres, over the visits whose positions the attacker did not have."""

    summing: float  # to the exit
    regressor_exit: float
    regressor_mean: float

    @property
    def exit(self) -> float:
        return min(self.summing, self.regressor_exit)

    def share_of(self, alone: "Errors") -> float:
        """How much of the error from the cells alone is left, for the better found position."""
        pairs = (self.exit, alone.exit), (self.regressor_mean, alone.regressor_mean)
        return min(error / base if base > 1e-6 else 1.0 for error, base in pairs)


def attack(
    route: SharedVisits, features: Mapping[str, NDArray], secret: Secret, held: NDArray, seed: int
) -> Errors:
    """Learn from the visits that are not `held`, and locate those that are."""
    summed = sum_distances(route, _moves(route, features), _entrances(route, secret.entry, ~held))
    centre, size = (route.low + route.high) / 2, route.high - route.low
    own = np.column_stack([centre, *features.values()])
    seen = [own, route.cells, (summed - centre) / size]
    track = np.cumsum(route.first)
    for shift in NEIGHBOURS:
        at = np.arange(len(own)) + shift
        there = (at >= 0) & (at < len(own)) & (np.roll(track, -shift) == track)
        other = np.roll(own, -shift, axis=0)
        other[:, :2] -= centre
        seen += [there, other * there[:, None]]
    inputs = np.column_stack(seen)
    offsets = np.hstack([secret.exit - centre, secret.mean - centre])
    guesses = _regress(inputs[~held], offsets[~held], inputs[held], seed)
    misses = np.linalg.norm((guesses - offsets[held]).reshape(len(guesses), -1, 2, 2), axis=3)
    to_exit, to_mean = np.median(misses, axis=1).min(axis=0).tolist()
    summing = np.median(np.linalg.norm(summed - secret.exit, axis=1)[held])
    return Errors(float(summing), to_exit, to_mean)


@kernel
def sum_distances(route: SharedVisits, moves: NDArray, entrances: NDArray) -> NDArray:
    """Each visit's exit, by dead reckoning. It must lie in both the cell and the next one."""
    exits = np.empty_like(moves)
    for at in range(len(moves)):
        onward = at + 1 < len(moves) and not route.first[at + 1]
        for axis in range(2):
            place = (entrances[at] if route.first[at] else exits[at - 1])[axis] + moves[at, axis]
            low, high = route.low[at, axis], route.high[at, axis]
            if onward:
                next_low, next_high = route.low[at + 1, axis], route.high[at + 1, axis]
                # Where a cell was skipped, the bounds cross, and the exit lies between them.
                one, other = max(low, next_low), min(high, next_high)
                low, high = min(one, other), max(one, other)
            exits[at, axis] = min(max(place, low), high)
    return exits


def _moves(route: SharedVisits, features: Mapping[str, NDArray]) -> NDArray:
    """The way from entry to exit, as well as the features tell it."""
    if "right" in features:
        east, north = features["right"] - features["left"], features["up"] - features["down"]
        return np.column_stack([east, north])
    if "heading_x" in features:
        heading = np.column_stack([features["heading_x"], features["heading_y"]])
        return heading * (route.high - route.low) / np.abs(heading).sum(axis=1).clip(min=1)[:, None]
    return np.zeros_like(route.low)


def _entrances(route: SharedVisits, entries: NDArray, known: NDArray) -> NDArray:
    """For each cell, where the known tracks that begin in it usually do."""
    entrances = (route.low + route.high) / 2
    for cell in np.unique(route.cells[route.first & known]):
        here = route.first & (route.cells == cell)
        entrances[here] = np.median(entries[here & known], axis=0)
    return entrances


def _regress(inputs: NDArray, targets: NDArray, asked: NDArray, seed: int) -> NDArray:
    """(2, asked, targets): the guesses of a forest and of boosted trees."""
    forest = ExtraTreesRegressor(50, min_samples_leaf=2, max_features=0.5, random_state=seed)
    boosted = HistGradientBoostingRegressor(
        "absolute_error", learning_rate=0.15, max_iter=60, early_stopping=False, random_state=seed
    )
    by_boosting = [boosted.fit(inputs, target).predict(asked) for target in targets.T]
    return np.array([forest.fit(inputs, targets).predict(asked), np.transpose(by_boosting)])


# How often a few cells, or a whole route, fit one person alone.

MOST_KNOWN = 4  # cells
TRIALS = 2_000


class Uniqueness(NamedTuple):
    """Shares of people. Each is tried on one of their tracks, drawn at random."""

    known_cells: list[float]  # singled out by 1 to MOST_KNOWN cells of the track, in any order
    routes: float  # by its whole sequence of cells
    routes_without_rare_cells: float


def uniqueness(
    cells: NDArray, tracks: NDArray, people: NDArray, fewest: int, rng: np.random.Generator
) -> Uniqueness:
    """Each has one entry per visit. A cell is rare if under `fewest` people use it."""
    starts = np.flatnonzero(np.diff(tracks, prepend=-1))
    owners = np.unique(people[starts], return_inverse=True)[1]
    weights = 1 / np.bincount(owners)[owners] / (owners.max() + 1)
    common = count_distinct(cells, people)[cells] >= fewest
    routes, kept = np.split(cells, starts[1:]), np.split(common, starts[1:])
    thinned = [_without_repeats(route[keep]) for route, keep in zip(routes, kept, strict=True)]

    track_of = np.repeat(np.arange(len(starts)), list(map(len, routes)))
    passed = csr_array((np.ones(len(cells), dtype=bool), (cells, track_of)))
    alone = np.zeros((TRIALS, MOST_KNOWN), dtype=bool)
    for trial, track in enumerate(rng.choice(len(starts), TRIALS, p=weights)):
        fitting = None
        for count, cell in enumerate(rng.permutation(np.unique(routes[track]))[:MOST_KNOWN]):
            there = passed.indices[passed.indptr[cell] : passed.indptr[cell + 1]]
            fitting = there if fitting is None else np.intersect1d(fitting, there, True)
            alone[trial, count:] = (owners[fitting] == owners[track]).all()
    shares = (float(weights @ _only_theirs(it, owners)) for it in (routes, thinned))
    return Uniqueness(alone.mean(axis=0).tolist(), *shares)


def _without_repeats(route: NDArray) -> NDArray:
    return route[np.diff(route, prepend=-1) != 0]


def _only_theirs(routes: list[NDArray], owners: NDArray) -> NDArray:
    walkers = defaultdict(set)
    for route, owner in zip(routes, owners, strict=True):
        walkers[route.tobytes()].add(owner)
    return np.array([len(route) and len(walkers[route.tobytes()]) == 1 for route in routes])


LEAST_SHARE = 0.6  # of the attacker's error from the cells alone
LEAST_LEAD = 0.05  # in next-cell accuracy, over the cells alone


@dataclass(frozen=True)
class Option:
    cell: float | None
    """The side in metres, or None for zones."""
    features: str
    errors: Errors
    error_share: float
    top1: float
    lead: float

    @property
    def leaks(self) -> bool:
        return self.error_share < LEAST_SHARE


def recommend(options: Sequence[Option], asked: float | None) -> Option:
    """Features must earn their place without leaking. The size that was asked for comes first."""
    worthwhile = [it for it in options if not it.leaks and it.lead >= LEAST_LEAD]
    # Exact features are never advised: an attack that fails on them here may succeed elsewhere.
    rounded = [it for it in worthwhile if it.features != "paper"]
    bare = [it for it in options if it.features == "none"]
    return max(rounded or bare, key=lambda it: (it.cell == asked, it.errors.regressor_mean))
