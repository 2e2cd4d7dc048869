"""Singling out: how often a few known cells, or a whole route, fit one person alone."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from .gate import Gate

MAX_KNOWN_CELLS = 4
TRIALS = 2_000


class Uniqueness(NamedTuple):
    """The shares of people who are singled out. Each is tried on a random one of their tracks."""

    known_cells: list[float]  # by 1 to MAX_KNOWN_CELLS cells of the track, in any order
    routes: float  # by its whole sequence of cells
    routes_without_rare_cells: float


def measure_uniqueness(
    cells: NDArray, tracks: NDArray, people: NDArray, min_tracks: int, rng: np.random.Generator
) -> Uniqueness:
    """Measure it on N visits, given (N,) the cell, track and person of each.

    A cell is rare if a gate at `min_tracks` would hide it, however few the people are in all.
    """
    starts = np.flatnonzero(np.diff(tracks, prepend=-1))
    owners = np.unique(people[starts], return_inverse=True)[1]
    weights = 1 / np.bincount(owners)[owners] / (owners.max() + 1)  # equal for every person
    is_common = replace(Gate.of(people, min_tracks), is_personal=False).allowed_rows(cells)
    routes, masks = np.split(cells, starts[1:]), np.split(is_common, starts[1:])
    thinned = [_without_repeats(route[mask]) for route, mask in zip(routes, masks, strict=True)]

    track_of_visit = np.repeat(np.arange(len(starts)), list(map(len, routes)))
    passed = csr_array((np.ones(len(cells), dtype=bool), (cells, track_of_visit)))
    is_singled_out = np.zeros((TRIALS, MAX_KNOWN_CELLS), dtype=bool)
    for trial, track in enumerate(rng.choice(len(starts), TRIALS, p=weights)):
        matches = None
        for count, cell in enumerate(rng.permutation(np.unique(routes[track]))[:MAX_KNOWN_CELLS]):
            visitors = passed.indices[passed.indptr[cell] : passed.indptr[cell + 1]]
            matches = visitors if matches is None else np.intersect1d(matches, visitors, True)
            is_singled_out[trial, count:] = (owners[matches] == owners[track]).all()
    shares = (float(weights @ _is_unique(version, owners)) for version in (routes, thinned))
    return Uniqueness(is_singled_out.mean(axis=0).tolist(), *shares)


def _without_repeats(route: NDArray) -> NDArray:
    return route[np.diff(route, prepend=-1) != 0]


def _is_unique(routes: list[NDArray], owners: NDArray) -> NDArray:
    """Return whether each route is taken by one person alone. An empty route is not."""
    people_of = defaultdict(set)
    for route, owner in zip(routes, owners, strict=True):
        people_of[route.tobytes()].add(owner)
    return np.array([len(route) and len(people_of[route.tobytes()]) == 1 for route in routes])
