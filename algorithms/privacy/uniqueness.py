"""How often a few cells, or a whole route, fit one person alone."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from ..gate import count_distinct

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
