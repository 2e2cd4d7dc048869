"""What a destination model may learn from and show: only places that the gate allows.

Visits bring their cells. Raw positions are first replaced by the centres of clusters that each hold
enough people, which is microaggregation.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..privacy.gate import Gate, count_distinct
from .evaluation import TripGroups
from .features import MAX_CANDIDATES, MAX_LANDMARKS, cluster_centres
from .steps import Trips, distances, nearest

MERGE_WITH_SMALL, MERGE_WITH_ANY = 0.15, 0.03
"""As shares of the site: a cluster of too few people joins another such, or any, this near."""


class GatedTrips(NamedTuple):
    """Trips of N steps, and what a run that is shared may hold of them."""

    trips: Trips  # as they really were
    gate: Gate  # whose rows are the steps
    allowed: NDArray[np.bool_]  # (N,) whether enough people use both position and destination
    positions: NDArray[np.float64]  # (N, 3) as a run may hold them, where the step is allowed
    destinations: NDArray[np.float64]  # (N, 3) likewise

    @classmethod
    def of_cells(cls, trips: Trips, gate: Gate, cells: NDArray, destination_steps: NDArray) -> Self:
        """Gate visits, given (N,) each one's cell, and (N,) the visit that is its destination."""
        size = cells.max() + 1
        is_shown = gate.allowed_items(cells, size)
        # A home may lie in a cell that many pass through, so a destination counts only who stops.
        stops = np.unique(destination_steps)
        is_destination = is_shown & gate.take(stops).allowed_items(cells[stops], size)
        allowed = is_shown[cells] & is_destination[cells[destination_steps]]
        return cls(trips, gate, allowed, trips.steps.positions, trips.destinations)

    @classmethod
    def of_positions(
        cls, trips: Trips, gate: Gate, people: NDArray, extent: float, rng: np.random.Generator
    ) -> Self:
        """Gate raw tracks, given (N,) each step's person, on a site that is `extent` long."""
        positions, destinations, ends = trips.steps.positions, trips.destinations, trips.ends
        if not gate.hides:
            return cls(trips, gate, np.ones(len(people), bool), positions, destinations)
        units = np.array([extent, extent, 1])
        positions = _microaggregate(positions / units, people, gate, MAX_LANDMARKS, rng)
        stops = _microaggregate(destinations[ends] / units, people[ends], gate, MAX_CANDIDATES, rng)
        destinations = stops[trips.numbers]
        allowed = ~np.isnan(positions[:, 0] + destinations[:, 0])
        return cls(trips, gate, allowed, positions * units, destinations * units)

    def select(self, keep: NDArray[np.bool_]) -> Self:
        columns = self.allowed[keep], self.positions[keep], self.destinations[keep]
        return type(self)(self.trips.select(keep), self.gate.select(keep), *columns)

    def for_training(self) -> Trips:
        """Return the trips, with the shareable destinations as their labels.

        A step that has arrived keeps its own, from which the model learns only that it is there.
        """
        is_replaced = (self.allowed & ~self.trips.arrived)[:, None]
        labels = np.where(is_replaced, self.destinations, self.trips.destinations)
        return self.trips._replace(destinations=labels)

    def for_site_map(self, keep: NDArray[np.bool_]) -> Trips:
        """Return the allowed steps of the (N,) mask `keep`, with shareable positions alone."""
        rows = np.flatnonzero(keep & self.allowed)
        kept, begins = self.trips.select(rows), np.diff(self.trips.numbers[rows], prepend=-1) != 0
        steps = kept.steps._replace(positions=self.positions[rows], begins=begins)
        return kept._replace(steps=steps, destinations=self.destinations[rows])


class DestinationCounts(NamedTuple):
    """D destinations and G groups of trips. A count that too few people support is 0."""

    positions: NDArray[np.float64]  # (D, 3)
    tracks: NDArray[np.int64]  # (D,) with a trip that leads there
    is_stay: NDArray[np.bool_]  # (D,) whether most of those trips end in a stay
    by_group: NDArray[np.int64]  # (G, D) tracks
    group_sizes: NDArray[np.int64]  # (G,) in trips
    halfway: NDArray[np.float64]  # (G, 3) the mean position of a group's shown trips at halfway


def count_destinations(data: GatedTrips, groups: TripGroups) -> DestinationCounts:
    """Count the tracks that go to each allowed destination, in all and in each group."""
    trips, tracks, rows = data.trips, data.trips.steps.tracks, np.flatnonzero(data.allowed)
    destination = np.full(len(tracks), -1)
    positions, destination[rows] = np.unique(data.destinations[rows], axis=0, return_inverse=True)
    lasts = rows[np.diff(trips.numbers[rows], append=-1) != 0]  # the last allowed step of each trip
    stays = np.bincount(destination[lasts], trips.arrived[trips.ends][trips.numbers[lasts]])
    is_stay = 2 * stays > np.bincount(destination[lasts])

    by_group, halfway = [], []
    for group in range(len(groups.sizes)):
        shown = np.bincount(groups.halfway[groups.labels == group], minlength=len(tracks)) > 0
        shown &= data.allowed
        allowed = data.gate.select(shown).allowed_items(destination[shown], len(positions))
        shown &= allowed[destination]
        by_group.append(count_distinct(destination[shown], tracks[shown], len(positions)))
        halfway.append(data.positions[shown].sum(axis=0) / max(shown.sum(), 1))
    totals = count_distinct(destination[rows], tracks[rows])
    of_groups = np.array(by_group), groups.sizes, np.array(halfway)
    return DestinationCounts(positions, totals, is_stay, *of_groups)


def _microaggregate(
    points: NDArray, people: NDArray, gate: Gate, max_clusters: int, rng: np.random.Generator
) -> NDArray:
    """Return (N, 3) the centre of each point's cluster, or NaN if its people are too few."""
    labels = nearest(points, cluster_centres(points, max_clusters, rng))
    cluster = np.unique(labels, return_inverse=True)[1]
    # In a centre each person counts once, or it would lie at the home of whoever comes most.
    pairs, pair_of_point = np.unique(cluster * (people.max() + 1) + people, return_inverse=True)
    cluster_of_pair, person = np.divmod(pairs, people.max() + 1)
    centres = _group_means(_group_means(points, pair_of_point), cluster_of_pair)
    members = [set(person[cluster_of_pair == label].tolist()) for label in range(len(centres))]
    merged_into = np.arange(len(centres))
    while True:  # merge the nearest pair that may be merged
        sizes = np.array(list(map(len, members)))
        is_small = (sizes > 0) & ~gate.is_enough(sizes)
        gaps = distances(centres[:, None], centres)
        np.fill_diagonal(gaps, np.inf)
        is_near = gaps < np.where(is_small, MERGE_WITH_SMALL, MERGE_WITH_ANY)
        if not (may_merge := is_small[:, None] & (sizes > 0) & is_near).any():
            break
        small, other = np.unravel_index(np.where(may_merge, gaps, np.inf).argmin(), gaps.shape)
        centres[other] = np.average(centres[[small, other]], axis=0, weights=sizes[[small, other]])
        members[other], members[small] = members[other] | members[small], set()
        merged_into[merged_into == small] = other
    centres[:, 2] = centres[:, 2].round()
    return np.where(gate.is_enough(sizes)[:, None], centres, np.nan)[merged_into[cluster]]


def _group_means(points: NDArray, groups: NDArray) -> NDArray:
    sums = np.column_stack([np.bincount(groups, axis) for axis in points.T])
    return sums / np.bincount(groups)[:, None]
