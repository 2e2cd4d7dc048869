"""The gate: the one rule on what may be shared, which is a threshold on the number of people.

Nothing may be shown that fewer than `min_tracks` people support. Every table, figure and model
count of a movement run asks a `Gate`, and no other code compares a count with that threshold.
The gate counts people, not tracks, despite the option's name. Where the rows do not say which
tracks are one person's, it uses a lower bound on their number. With fewer than twice that many
people in all, it hides nothing, and the output is personal. `movement/sharing.py` applies it to a
run.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Gate:
    """Decides what may be shown of N rows, such as visits or steps.

    An *item* is anything that a row supports: its cell, its move or its destination.
    """

    sources: tuple["VisitSource", ...]
    """Whose the rows are. They are those of each source, one source after another."""
    min_tracks: int = 1
    """The threshold that the user asked for. 1 hides nothing."""
    is_personal: bool = False
    """Whether the people are too few to hide anyone, so that outputs are for their owner alone."""

    @classmethod
    def of(cls, sources: "tuple[VisitSource, ...] | NDArray", min_tracks: int) -> Self:
        """Make the gate for some sources, or for an (N,) array of each row's person.

        With fewer than twice `min_tracks` people, it is personal and hides nothing.
        """
        if isinstance(sources, np.ndarray):
            sources = (VisitSource(len(sources), PeopleCounts(sources)),)
        return cls(sources, min_tracks, min_tracks > 1 and cls(sources).people < 2 * min_tracks)

    @property
    def min_people(self) -> int:
        """The threshold in force: how many people anything that is shown needs."""
        return 1 if self.is_personal else self.min_tracks

    @property
    def hides(self) -> bool:
        """Whether anything can be hidden at all."""
        return self.min_people > 1

    @property
    def n_rows(self) -> int:
        return sum(source.rows for source in self.sources)

    @property
    def people(self) -> int:
        """A lower bound on the number of people behind all the rows."""
        return int(self.count(np.zeros(self.n_rows, np.int64), 1)[0])

    def is_enough(self, people: Any) -> Any:
        """Return whether a number of people, or each in an array, reaches the threshold."""
        return people >= self.min_people

    def allowed_items(self, items: NDArray, size: int) -> NDArray[np.bool_]:
        """Return (size,) whether each item occurs and may be shown, given (N,) each row's item."""
        counts = self.count(items, size) if self.hides else np.bincount(items, minlength=size)
        return self.is_enough(counts)

    def allowed_rows(self, items: NDArray) -> NDArray[np.bool_]:
        """Return (N,) whether each row's item may be shown. The items may be any integers."""
        distinct, item_of_row = np.unique(items, return_inverse=True)
        return self.allowed_items(item_of_row, len(distinct))[item_of_row]

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """Return the same rule for the rows where the (N,) mask `keep` is true."""
        sources = (
            VisitSource(int(mask.sum()), source.people.select(mask), source.may_overlap)
            for source, mask in zip(self.sources, self._split_by_source(keep), strict=True)
        )
        return replace(self, sources=tuple(sources))

    def take(self, rows: NDArray) -> Self:
        """Return the same rule for the rows with these indices, which must strictly ascend."""
        return self.select(np.bincount(rows, minlength=self.n_rows) > 0)

    def count(self, items: NDArray, size: int) -> NDArray[np.int64]:
        """Return (size,) a lower bound on the people who have a row of each item."""
        disjoint, overlapping = np.zeros((2, size), np.int64)
        for source, part in zip(self.sources, self._split_by_source(items), strict=True):
            people = source.people.per_item(part, size)
            if source.may_overlap:
                np.maximum(overlapping, people, out=overlapping)
            else:
                disjoint += people
        return disjoint + overlapping

    def _split_by_source(self, values: NDArray) -> list[NDArray]:
        return np.split(values, np.cumsum([source.rows for source in self.sources])[:-1])


class VisitSource(NamedTuple):
    """The rows that came from one file."""

    rows: int
    people: "PeopleCounts"
    may_overlap: bool = False
    """Whether its people may be among those of other such sources, under other numbers."""


class PeopleCounts(NamedTuple):
    """Whose each of N rows is, as far as that is known."""

    owners: NDArray  # (N,) from 0: a person or, if `routes` is given, a track
    routes: "RouteSupport | None" = None

    def select(self, rows: NDArray | slice) -> Self:
        routes = self.routes and self.routes._replace(of_row=self.routes.of_row[rows])
        return type(self)(self.owners[rows], routes)

    def per_item(self, items: NDArray, size: int) -> NDArray[np.int64]:
        """Return (size,) a lower bound on the people who have a row of each item."""
        if self.routes is None or not len(items):
            return count_distinct(items, self.owners, size)
        # Each route that an item's rows lie on gives a bound, and the highest one holds.
        people, n_routes = np.zeros(size, np.int64), len(self.routes.people)
        for routes in self.routes.of_row.T:
            pairs, pair_of_row = np.unique(items * np.int64(n_routes) + routes, return_inverse=True)
            item, route = np.divmod(pairs, n_routes)
            tracks = count_distinct(pair_of_row, self.owners)
            np.maximum.at(people, item, self.routes.lower_bound(route, tracks))
        return people


class RouteSupport(NamedTuple):
    """The R short routes that N rows lie on, and how many people took each.

    This bounds the number of people behind any set of tracks, without linking any two of them.
    """

    of_row: NDArray[np.int32]  # (N, kinds of route) the routes that each row lies on
    people: NDArray[np.int64]  # (R,)
    surplus: NDArray[np.int64]  # (R,) how many more tracks than people took it
    max_tracks: NDArray[np.int64]  # (R,) the most tracks of one person that took it

    def lower_bound(self, routes: NDArray, tracks: NDArray) -> NDArray[np.int64]:
        """Return the fewest people who could have made `tracks[i]` tracks on `routes[i]`."""
        bound = np.maximum(tracks - self.surplus[routes], -(-tracks // self.max_tracks[routes]))
        return np.minimum(bound, self.people[routes])


def count_distinct(items: NDArray, owners: NDArray, size: int = 0) -> NDArray[np.int64]:
    """Return how many different owners each item has, for at least `size` items from 0."""
    n_owners = int(owners.max(initial=0)) + 1
    pairs = np.sort(items.astype(np.int64) * n_owners + owners)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] // n_owners, minlength=size)
