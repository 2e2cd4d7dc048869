"""The stops and groups of a run on visits, without the cells that few tracks go to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.destinations.evaluation import Findings
from ..algorithms.privacy.uniqueness import users
from ..tracks.visit_trips import CellChart


class StopCells(NamedTuple):
    """Counts of tracks, for each of the chart's cells. One under `fewest` is 0."""

    overall: NDArray[np.int64]  # (cells,) with a trip that leads there
    by_group: NDArray[np.int64]  # (groups, cells)
    sizes: NDArray[np.int64]  # (groups,) in trips
    fewest: int


def count_stops(found: Findings, chart: CellChart, fewest: int) -> StopCells:
    trips = found.trips
    cells, tracks = chart.numbers(trips.goals), trips.steps.tracks

    def count(at: NDArray) -> NDArray:
        counts = users(cells[at], tracks[at], len(chart.cells))
        return counts * (counts >= fewest)

    sizes = np.bincount(found.groups)
    by_group = [count(found.halfway[found.groups == group]) for group in range(len(sizes))]
    return StopCells(count(np.flatnonzero(trips.ends)), np.array(by_group), sizes, fewest)
