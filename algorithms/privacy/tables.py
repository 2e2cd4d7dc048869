"""The tables of counts that a release measures, each as a rule that can count any tracks.

A rule counts the real tracks for the curator, and later the synthetic ones, which are made to agree
with its noisy answer. Rules are built from public or already private facts alone. Each counts a
track by itself, so that a person's counts depend on nobody else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.spatial import KDTree

NONE = -1
"""In place of an item's number: the table has no such item."""


@dataclass(frozen=True)
class CellTracks:
    """N visits of T tracks, one track after another. The cell `n_cells` stands for outside."""

    cells: NDArray[np.int64]  # (N,)
    tracks: NDArray[np.int64]  # (N,) ascending. A track may have no visits.
    n_cells: int
    n_tracks: int

    @cached_property
    def is_first(self) -> NDArray[np.bool_]:
        return np.diff(self.tracks, prepend=-1) != 0

    @cached_property
    def is_last(self) -> NDArray[np.bool_]:
        return np.roll(self.is_first, -1)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """(T,) each track's number of visits."""
        return np.bincount(self.tracks, minlength=self.n_tracks)

    @property
    def previous(self) -> NDArray[np.int64]:
        """(N,) the cell before each visit."""
        return np.where(self.is_first, self.n_cells, np.roll(self.cells, 1))

    @property
    def following(self) -> NDArray[np.int64]:
        """(N,) the cell after each visit."""
        return np.where(self.is_last, self.n_cells, np.roll(self.cells, -1))

    @cached_property
    def moves(self) -> tuple[NDArray, NDArray]:
        """The track and the `pair` of every move in order, with those from and to outside."""
        starts = np.flatnonzero(self.is_first)
        entering = pair(self.n_cells, self.cells[starts], self.n_cells + 1)
        onward = pair(self.cells, self.following, self.n_cells + 1)
        tracks = np.insert(self.tracks, starts, self.tracks[starts])
        return tracks, np.insert(onward, starts, entering)

    def renumbered(self, numbers: NDArray, n_cells: int) -> tuple[Self, NDArray]:
        """Give cell c the number `numbers[c]`, and pass over the visits to those with NONE.

        Returns also the indices of the visits that are kept. A return to the cell that was left
        for a passed one is no new visit.
        """
        cells = numbers[self.cells]
        kept = np.flatnonzero(cells != NONE)
        is_same = (np.diff(cells[kept]) == 0) & (np.diff(self.tracks[kept]) == 0)
        kept = np.delete(kept, 1 + np.flatnonzero(is_same & (np.diff(kept) > 1)))
        return type(self)(cells[kept], self.tracks[kept], n_cells, self.n_tracks), kept

    def take(self, tracks: NDArray) -> Self:
        """Return these tracks, which may repeat, numbered from 0."""
        lengths = self.lengths[tracks]
        shifts = np.cumsum(self.lengths)[tracks] - np.cumsum(lengths)
        cells = self.cells[np.arange(lengths.sum()) + shifts.repeat(lengths)]
        return type(self)(cells, np.arange(len(tracks)).repeat(lengths), self.n_cells, len(tracks))


Rule = Callable[[CellTracks], csr_array]
"""Gives the (tracks, items) counts of a table."""
Classifier = Callable[[CellTracks], NDArray[np.int64]]
"""Gives each visit a number."""


class RouteLevel(NamedTuple):
    """The routes of one length that are counted.

    A route is a pair of overlapping routes of the level below, or in the first level a pair of
    cells. So the first level has moves, and the second has two moves in a row.
    """

    keys: NDArray[np.int64]  # ascending: each route's `pair`
    width: int  # the number of routes in the level below, or of cells with outside

    @property
    def heads(self) -> NDArray[np.int64]:
        """Each route without its last cell, as a number in the level below."""
        return self.keys // self.width

    @property
    def tails(self) -> NDArray[np.int64]:
        """Each route without its first cell."""
        return self.keys % self.width


def pair(first: NDArray | int, second: NDArray | int, width: int) -> NDArray[np.int64]:
    """Return one number for each pair, of which the second is under `width`."""
    return np.asarray(first, np.int64) * width + second


def look_up(keys: NDArray, wanted: NDArray) -> NDArray[np.int64]:
    """Return the index of each of `wanted` in the ascending `keys`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.where(keys[found] == wanted, found, NONE)


def count_items(owners: NDArray, items: NDArray, shape: tuple[int, int]) -> csr_array:
    """Return how often each owner has each item. NONE is not counted."""
    known = items != NONE
    return csr_array((np.ones(known.sum()), (owners[known], items[known])), shape)


def count_visits(tracks: CellTracks) -> csr_array:
    """Count the visits to each cell."""
    return count_items(tracks.tracks, tracks.cells, (tracks.n_tracks, tracks.n_cells))


def count_reach(tracks: CellTracks) -> csr_array:
    """Count each track once in every cell that it enters."""
    return count_visits(tracks).sign()


def count_routes(levels: Sequence[RouteLevel], tracks: CellTracks) -> csr_array:
    """Count the routes of the last of `levels`."""
    owners, keys = tracks.moves
    routes = look_up(levels[0].keys, keys)
    for level in levels[1:]:
        goes_on = (routes[:-1] != NONE) & (routes[1:] != NONE) & (owners[:-1] == owners[1:])
        found = look_up(level.keys, pair(routes[:-1], routes[1:], level.width))
        owners, routes = owners[:-1], np.where(goes_on, found, NONE)
    return count_items(owners, routes, (tracks.n_tracks, len(levels[-1].keys)))


def count_lengths(edges: NDArray, tracks: CellTracks) -> csr_array:
    """Count the tracks in bins of length, each from one of `edges` up to the next."""
    bins = np.searchsorted(edges, tracks.lengths, "right") - 1
    return count_items(np.arange(tracks.n_tracks), bins, (tracks.n_tracks, len(edges)))


def count_ends(origins: NDArray, destinations: NDArray, tracks: CellTracks) -> csr_array:
    """Count the tracks by the groups of their first and last cells. Each array is (cells,).

    Round trips, which end in the cell where they began, have a destination of their own.
    """
    first, last = tracks.cells[tracks.is_first], tracks.cells[tracks.is_last]
    width = int(destinations.max()) + 2
    items = pair(origins[first], np.where(first == last, width - 1, destinations[last]), width)
    shape = tracks.n_tracks, (int(origins.max()) + 1) * width
    return count_items(tracks.tracks[tracks.is_first], items, shape)


def neighbours(positions: NDArray) -> NDArray[np.int64]:
    """Return the (pairs, 2) cells of a grid that share a side or a corner, in both orders."""
    pairs = KDTree(positions).query_pairs(1.5, output_type="ndarray")
    return np.vstack([pairs, pairs[:, ::-1]])


def contexts(tracks: CellTracks) -> NDArray[np.int64]:
    """Return (N,) one number for each visit's cell with those before and after it."""
    width = tracks.n_cells + 1
    return pair(pair(tracks.previous, tracks.cells, width), tracks.following, width)


def turns(positions: NDArray | None, tracks: CellTracks) -> NDArray[np.int64]:
    """Return (N,) one number for the directions from which each visit comes and in which it goes.

    Off a grid, that is just whether it is the first, is the last, or goes back where it came from.
    """
    key = (tracks.previous == tracks.following).astype(np.int64)
    for other in tracks.previous, tracks.following:
        is_outside, direction = other == tracks.n_cells, 0
        if positions is not None:
            offsets = positions[other % tracks.n_cells] - positions[tracks.cells]
            direction = np.sign(offsets) @ [3, 1]  # from -4 to 4
        key = pair(key, np.where(is_outside, 9, direction + 4), 10)
    return key


def classes_of(tracks: CellTracks, key_of: Classifier) -> tuple[NDArray, Classifier]:
    """Return the visits' keys numbered from 0, and a classifier that numbers others alike."""
    keys, classes = np.unique(key_of(tracks), return_inverse=True)
    return classes, lambda others: look_up(keys, key_of(others))
