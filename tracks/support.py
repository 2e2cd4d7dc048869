"""The support record: how many people took each route, without saying which tracks are whose.

With it, the gate can count people in a visits file in which one person has several tracks.

A *route* is up to three cells in a row, where "outside" stands before a track's first cell and
after its last. Each visit lies on five routes: the empty route, which all tracks take, its cell,
the move in, the move out, and both moves together.

What `Support.to_json` and `Support.to_column` write is part of the visits file.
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
"""The record's key in a table's metadata, and its column in a CSV file, which has no metadata."""
OUTSIDE, ABSENT, UNRECORDED = -1, -2, -3
"""What a route may hold in place of a cell: outside, nothing, or a cell that the record lacks."""
_ROUTE_KINDS = np.array([(0, 0, 0), (0, 1, 0), (1, 1, 0), (0, 1, 1), (1, 1, 1)], dtype=bool)
"""(5, 3) whether each kind of route has the previous, the current and the next cell."""
_SEPARATOR = "/"


class CellSequences(NamedTuple):
    """The cells of whole tracks, one track after another."""

    cells: NDArray
    """(visits,) the number of each visit's cell."""
    lengths: NDArray
    """(tracks,) each track's number of visits."""

    @property
    def numbers(self) -> NDArray[np.int64]:
        """(visits,) the number of each visit's track."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def routes(self) -> tuple[NDArray, NDArray]:
        """Return the (routes, 3) distinct routes, and (visits, 5) those that each visit is on."""
        around = np.column_stack([np.roll(self.cells, 1), self.cells, np.roll(self.cells, -1)])
        ends = np.cumsum(self.lengths)
        around[ends - self.lengths, 0] = around[ends - 1, 2] = OUTSIDE
        triples, triple_of = _distinct(around)
        of_triples = np.where(_ROUTE_KINDS, triples[:, None], ABSENT)
        routes, route_of = _distinct(of_triples.reshape(-1, 3))
        return routes, route_of.astype(np.int32).reshape(len(triples), -1)[triple_of]


@dataclass(frozen=True)
class Support:
    """The record that `summarise` stores with visits, unless each track is a separate person."""

    names_people: bool
    """Whether the tracks said whose they are. Such people may be in other files too."""
    cells: Sequence[str] = ()
    """The names of the cells that `counts` has the numbers of."""
    counts: NDArray | None = None
    """(routes, 5): a route's three cells, its people, and the most tracks of any one of them.

    Routes that only one person took are left out. It is None if nobody has two tracks.
    """

    def bounds(self, cells: Sequence[Cell], tracks: CellSequences) -> RouteSupport | None:
        """Return what bounds the people on each route, for all or some of the counted tracks."""
        if self.counts is None:
            return None
        routes, route_of = tracks.routes()
        number_of = {name: number for number, name in enumerate(self.cells)}
        recorded = np.array([number_of.get(cell_key(cell), UNRECORDED) for cell in cells])
        routes = np.where(routes < 0, routes, recorded[routes.clip(min=0)])
        distinct, index = _distinct(np.vstack([self.counts[:, :3], routes]))
        # Any other route was taken by one person, or arose when the table was edited.
        known = np.ones((len(distinct), 2), np.int64)
        known[index[: len(self.counts)]] = self.counts[:, 3:]
        people, max_tracks = known[index[len(self.counts) :]].T
        n_tracks = sum(count_distinct(kind, tracks.numbers, len(routes)) for kind in route_of.T)
        return RouteSupport(route_of, people, (n_tracks - people).clip(min=0), max_tracks)

    def to_json(self) -> dict[str, Any]:
        """Return the record as Parquet metadata holds it, with the counts compressed."""
        if self.counts is None:
            return {"names_people": self.names_people}
        packed = base64.b64encode(zlib.compress(self.counts.T.astype("<i4").tobytes())).decode()
        return {"names_people": self.names_people, "cells": list(self.cells), "counts": packed}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read what `to_json` returned."""
        if "counts" not in stored:
            return cls(stored["names_people"])
        counts = np.frombuffer(zlib.decompress(base64.b64decode(stored["counts"])), "<i4")
        return cls(stored["names_people"], stored["cells"], counts.reshape(5, -1).T)

    def to_column(self, cells: Sequence[Cell], tracks: CellSequences) -> pa.Array:
        """Return the record as a CSV column.

        Each visit's text has `names_people`, then the people and the most tracks of its routes.
        """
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
        """Read what `to_column` returned."""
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
    """Return the `counts` of a `Support`.

    Each part has all the tracks of some people, and the (tracks,) person of each.
    """
    total = np.zeros((0, 5), np.int64)
    for tracks, people in parts:
        routes, route_of = tracks.routes()
        size = len(people)  # A pair of a route and a track or person is `route * size + other`.
        route_tracks = np.unique(route_of * np.int64(size) + tracks.numbers[:, None])
        person = np.unique(people, return_inverse=True)[1][route_tracks % size]
        route_people, n_tracks = np.unique(route_tracks // size * size + person, return_counts=True)
        rows = np.column_stack([routes[route_people // size], np.ones_like(n_tracks), n_tracks])
        # Keep a row for each route, with the sum of its people and the maximum of its tracks.
        rows = np.vstack([total, rows])
        distinct, index = _distinct(rows[:, :3])
        n_people, max_tracks = np.bincount(index, rows[:, 3]), np.zeros(len(distinct), np.int64)
        np.maximum.at(max_tracks, index, rows[:, 4])
        total = np.column_stack([distinct, n_people.astype(np.int64), max_tracks])
    return total[total[:, 3] > 1]


def _distinct(routes: NDArray) -> tuple[NDArray, NDArray]:
    """Return the distinct rows and each row's index among them, far faster than `np.unique`."""
    number = np.zeros(len(routes), np.int64)
    for column in routes.T - UNRECORDED:
        number = np.unique(number * (int(column.max()) + 1) + column, return_inverse=True)[1]
    distinct = np.empty((number.max() + 1, 3), np.int64)
    distinct[number] = routes
    return distinct, number
