"""How many people support each cell and move, recorded without saying which tracks are whose.

A *route* is up to three cells in a row, where "outside" stands before a track's first cell and
after its last. Each visit lies on five: the empty route, which all tracks take, its cell, the move
in, the move out, and both moves.
"""

import base64
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..algorithms.cells import Cell, cell_key
from ..algorithms.privacy.gate import RouteSupport, count_distinct

SUPPORT = "wayfold_support"
"""The record's key in a table's metadata, and its column in a CSV file, which has none."""
OUTSIDE, ABSENT, UNRECORDED = -1, -2, -3
_KINDS = np.array([(0, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)], dtype=bool)
"""Which of the cell before, the cell and the next cell each kind of route has."""
_SEPARATOR = "/"


class CellSequences(NamedTuple):
    """Whole tracks, one after another."""

    cells: NDArray  # (visits,) numbers
    lengths: NDArray  # (tracks,)

    @property
    def numbers(self) -> NDArray[np.int64]:
        """Each visit's track."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def routes(self) -> tuple[NDArray, NDArray]:
        """(R, 3) the distinct routes, and (visits, kinds) those that each visit lies on."""
        around = np.column_stack([np.roll(self.cells, 1), self.cells, np.roll(self.cells, -1)])
        ends = np.cumsum(self.lengths)
        around[ends - self.lengths, 0] = around[ends - 1, 2] = OUTSIDE
        triples, triple_of = _distinct(around)
        routes, route_of = _distinct(np.where(_KINDS, triples[:, None], ABSENT).reshape(-1, 3))
        return routes, route_of.astype(np.int32).reshape(len(triples), -1)[triple_of]


@dataclass(frozen=True)
class Support:
    """The record that `summarise` leaves with visits, if their tracks are not simply people."""

    names_people: bool
    """Whether the tracks said whose they are. Such people may be in other files too."""
    cells: Sequence[str] = ()
    counts: NDArray | None = None
    """(R, 5) a route, its people, and the most tracks of one. None: nobody has two tracks.

    Routes that only one person took are left out.
    """

    def bounds(self, cells: Sequence[Cell], tracks: CellSequences) -> RouteSupport | None:
        """For tracks that are all or some of those that were counted."""
        if self.counts is None:
            return None
        routes, route_of = tracks.routes()
        number_of = {name: number for number, name in enumerate(self.cells)}
        recorded = np.array([number_of.get(cell_key(cell), UNRECORDED) for cell in cells])
        routes = np.where(routes < 0, routes, recorded[routes.clip(min=0)])
        distinct, which = _distinct(np.vstack([self.counts[:, :3], routes]))
        # Any other route was taken by one person, or arose when the table was edited.
        known = np.ones((len(distinct), 2), np.int64)
        known[which[: len(self.counts)]] = self.counts[:, 3:]
        people, most = known[which[len(self.counts) :]].T
        taken = sum(count_distinct(kind, tracks.numbers, len(routes)) for kind in route_of.T)
        return RouteSupport(route_of, people, (taken - people).clip(min=0), most)

    def to_json(self) -> dict[str, Any]:
        if self.counts is None:
            return {"names_people": self.names_people}
        packed = base64.b64encode(zlib.compress(self.counts.T.astype("<i4").tobytes())).decode()
        return {"names_people": self.names_people, "cells": list(self.cells), "counts": packed}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if "counts" not in stored:
            return cls(stored["names_people"])
        counts = np.frombuffer(zlib.decompress(base64.b64decode(stored["counts"])), "<i4")
        return cls(stored["names_people"], stored["cells"], counts.reshape(5, -1).T)

    def to_column(self, cells: Sequence[Cell], tracks: CellSequences) -> pa.Array:
        """For each visit: `names_people`, then the people and the most tracks of its routes."""
        flag = str(int(self.names_people))
        if (routes := self.bounds(cells, tracks)) is None:
            return pa.repeat(flag + _SEPARATOR, len(tracks.cells))
        pairs = np.column_stack([routes.people, routes.max_tracks])[routes.of_row].reshape(-1, 10)
        columns = (pa.array(column).cast(pa.string()) for column in pairs.T)
        return pc.binary_join_element_wise(flag, *columns, _SEPARATOR)

    @classmethod
    def from_column(
        cls, column: pa.ChunkedArray, cells: Sequence[Cell], tracks: CellSequences
    ) -> Self:
        texts = pc.utf8_rtrim(column.cast(pa.string()), _SEPARATOR)
        numbers = pc.list_flatten(pc.split_pattern(texts, _SEPARATOR)).cast(pa.int64())
        numbers = numbers.to_numpy().reshape(len(column), -1)
        if numbers.shape[1] == 1:
            return cls(bool(numbers.any()))
        routes, route_of = tracks.routes()
        known = np.ones((len(routes), 2), np.int64)
        known[route_of] = numbers[:, 1:].reshape(*route_of.shape, 2).clip(min=1)
        return cls(bool(numbers[:, 0].any()), [*map(cell_key, cells)], np.hstack([routes, known]))


def count_support(parts: Iterable[tuple[CellSequences, NDArray]]) -> NDArray:
    """The `counts` of a `Support`. A part has all the tracks of some people, and whose each is."""
    total = np.zeros((0, 5), np.int64)
    for tracks, people in parts:
        routes, route_of = tracks.routes()
        size = len(people)
        taken = np.unique(route_of * np.int64(size) + tracks.numbers[:, None])
        person = np.unique(people, return_inverse=True)[1][taken % size]
        pairs, repeats = np.unique(taken // size * size + person, return_counts=True)
        rows = np.column_stack([routes[pairs // size], np.ones_like(repeats), repeats])
        total = _merged(np.vstack([total, rows]))
    return total[total[:, 3] > 1]


def _distinct(routes: NDArray) -> tuple[NDArray, NDArray]:
    """As `np.unique` along the first axis, which is many times slower."""
    number = np.zeros(len(routes), np.int64)
    for column in routes.T - UNRECORDED:
        number = np.unique(number * (int(column.max()) + 1) + column, return_inverse=True)[1]
    distinct = np.empty((number.max() + 1, 3), np.int64)
    distinct[number] = routes
    return distinct, number


def _merged(rows: NDArray) -> NDArray:
    """One row for each route, with the sum of its people and the highest of its tracks."""
    routes, route_of = _distinct(rows[:, :3])
    most = np.zeros(len(routes), np.int64)
    np.maximum.at(most, route_of, rows[:, 4])
    return np.column_stack([routes, np.bincount(route_of, rows[:, 3]).astype(np.int64), most])
