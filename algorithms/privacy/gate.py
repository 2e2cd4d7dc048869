"""The one rule on what may be shared: nothing that fewer than a given number of people support.

Every table, figure and model count of a movement run asks a `Gate`. It counts people, not tracks.
Where the rows do not say which tracks are one person's, it uses a lower bound on their number.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class RouteSupport(NamedTuple):
    """Short routes that N rows lie on, and what is known of the people who took each of the R.

    This bounds the number of people behind any set of tracks, without linking any two of them.
    """

    of_row: NDArray[np.int32]  # (N, kinds of route)
    people: NDArray[np.int64]  # (R,)
    surplus: NDArray[np.int64]  # (R,) how many more tracks than people took it
    most: NDArray[np.int64]  # (R,) the most tracks of one person that took it

    def fewest_people(self, routes: NDArray, tracks: NDArray) -> NDArray[np.int64]:
        """Behind so many of the `tracks` that took each of `routes`."""
        bound = np.maximum(tracks - self.surplus[routes], -(-tracks // self.most[routes]))
        return np.minimum(bound, self.people[routes])


class PeopleCounts(NamedTuple):
    """Whose each of N rows is, as far as that is known."""

    owners: NDArray  # (N,) from 0: a person or, if `routes` is given, a track
    routes: RouteSupport | None = None

    def select(self, rows: NDArray | slice) -> Self:
        routes = self.routes and self.routes._replace(of_row=self.routes.of_row[rows])
        return type(self)(self.owners[rows], routes)

    def per_item(self, items: NDArray, size: int) -> NDArray[np.int64]:
        """For each of `size` items, numbered from 0, at least how many people have a row of it."""
        if self.routes is None or not len(items):
            return count_distinct(items, self.owners, size)
        people, n_routes = np.zeros(size, np.int64), len(self.routes.people)
        for routes in self.routes.of_row.T:
            pairs, pair_of = np.unique(items * np.int64(n_routes) + routes, return_inverse=True)
            item, route = np.divmod(pairs, n_routes)
            tracks = count_distinct(pair_of, self.owners)
            np.maximum.at(people, item, self.routes.fewest_people(route, tracks))
        return people


class VisitSource(NamedTuple):
    """The rows that came from one file."""

    rows: int
    people: PeopleCounts
    may_overlap: bool = False
    """Whether its people may be among those of other such sources, under other numbers."""


@dataclass(frozen=True)
class Gate:
    """Decides what may be shown of some rows, which are those of `sources` one after another."""

    sources: tuple[VisitSource, ...]
    fewest: int = 1
    """How many people anything that is shown needs. 1 hides nothing."""
    is_personal: bool = False
    """Whether the people are too few to hide anyone, so that outputs are for their owner alone."""

    @classmethod
    def of(cls, sources: "tuple[VisitSource, ...] | NDArray", fewest: int) -> Self:
        """`sources` may also be each row's person. Under twice `fewest` people, none is hidden."""
        if isinstance(sources, np.ndarray):
            sources = (VisitSource(len(sources), PeopleCounts(sources)),)
        if fewest > 1 and cls(sources).people < 2 * fewest:
            return cls(sources, 1, is_personal=True)
        return cls(sources, fewest)

    @property
    def hides(self) -> bool:
        return self.fewest > 1

    @property
    def people(self) -> int:
        """At least how many there are in all."""
        return int(self.count(np.zeros(sum(it.rows for it in self.sources), np.int64), 1)[0])

    def select(self, keep: NDArray[np.bool_]) -> Self:
        """The same rule, for the rows to `keep`."""
        sources = (
            VisitSource(int(own.sum()), source.people.select(own), source.may_overlap)
            for source, own in zip(self.sources, self._split(keep), strict=True)
        )
        return replace(self, sources=tuple(sources))

    def count(self, items: NDArray, size: int) -> NDArray[np.int64]:
        """For each of `size` items, numbered from 0, at least how many people have a row of it."""
        apart, overlapping = np.zeros((2, size), np.int64)
        for source, own in zip(self.sources, self._split(items), strict=True):
            people = source.people.per_item(own, size)
            if source.may_overlap:
                np.maximum(overlapping, people, out=overlapping)
            else:
                apart += people
        return apart + overlapping

    def allowed(self, items: NDArray, size: int) -> NDArray[np.bool_]:
        """For each of `size` items, numbered from 0, whether it occurs and may be shown."""
        if not self.hides:
            return np.bincount(items, minlength=size) > 0
        return self.count(items, size) >= self.fewest

    def allows(self, items: NDArray) -> NDArray[np.bool_]:
        """For each row, whether its item may be shown. Items are any integers."""
        distinct, item_of = np.unique(items, return_inverse=True)
        return self.allowed(item_of, len(distinct))[item_of]

    def _split(self, values: NDArray) -> list[NDArray]:
        return np.split(values, np.cumsum([source.rows for source in self.sources])[:-1])


def count_distinct(items: NDArray, owners: NDArray, size: int = 0) -> NDArray[np.int64]:
    """For each of at least `size` items, numbered from 0, how many different owners have it."""
    n_owners = int(owners.max(initial=0)) + 1
    pairs = np.sort(items.astype(np.int64) * n_owners + owners)
    return np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] // n_owners, minlength=size)
