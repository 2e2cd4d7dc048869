"""Visits to the encoder's steps, without a coordinate finer than the cell."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import Field
from scipy.spatial import KDTree

from ..algorithms.cells import Cell, cell_key, parse_cell
from ..algorithms.destinations.steps import Steps, Trips
from ..core.options import Options
from .geometry.cells import Grid, Zones
from .visit_spec import VisitSpec
from .visits import Visits

CROSSINGS = 3  # a visit that is long only because its cell is large is no stay


class VisitTripSpec(Options):
    """How visits are read: where their cells lie, and which of them are stays."""

    cells: tuple[Cell, ...]
    cell_type: str
    features: tuple[str, ...]
    side: float | None
    """Of a grid's cells: in metres, or 1 if only their names came. None if there is no map."""
    floors: tuple[str, ...]
    least_dwell: float
    """A longer visit is a stay."""
    visit_spec: VisitSpec | None = Field(alias="recipe")

    @classmethod
    def of(cls, visits: Visits, stay: float, shown: NDArray | None = None) -> "VisitTripSpec":
        """With `shown`, it names only those of the visits' distinct cells."""
        names, recipe = visits.numbered_cells()[0], visits.spec
        has_map = all(map(parse_cell, names.to_pylist()))
        names = names if shown is None else names.filter(shown)
        parsed = [cell for name in names.to_pylist() if (cell := parse_cell(name))]
        side = recipe.places.side if recipe and isinstance(recipe.places, Grid) else 1.0
        if recipe:
            stay = max(stay, CROSSINGS * recipe.places.scale / recipe.cleaning.speed)
        return cls(
            cells=tuple(names.to_pylist()),
            cell_type=str(names.type),
            features=tuple(visits.features),
            side=side if has_map else None,
            floors=tuple(sorted({floor for _, _, floor in parsed})),
            least_dwell=stay,
            recipe=recipe,
        )

    def spots(self, labels: Sequence[Cell]) -> NDArray:
        """(labels, 3). A cell or a floor that is new has the level -1."""
        if self.side is None:
            number_of = {cell_key(cell): number for number, cell in enumerate(self.cells)}
            return np.array([(0.0, 0.0, number_of.get(cell_key(it), -1)) for it in labels])
        level_of = {floor: level for level, floor in enumerate(self.floors)}
        parsed = (parse_cell(label) or (0, 0, None) for label in labels)
        found = [(x + 0.5, y + 0.5, level_of.get(str(floor), -1)) for x, y, floor in parsed]
        return np.array(found) * [self.side, self.side, 1]

    def numbers(self, spots: NDArray) -> NDArray:
        """The place in `cells` of the cell at each spot."""
        return KDTree(self.spots(self.cells)).query(spots)[1]

    def centres(self) -> NDArray:
        """(cells, 2) in metres, or NaN where that is not known."""
        if self.visit_spec and isinstance(self.visit_spec.places, Zones):
            zones = self.visit_spec.places
            points = shapely.get_coordinates(shapely.point_on_surface(zones.shapes))
            point_of = dict(zip((zone.name for zone in zones.zones), points, strict=True))
            names = (it if it in point_of else str(it).rpartition("@")[0] for it in self.cells)
            return np.array([point_of.get(str(name), (np.nan, np.nan)) for name in names])
        return self.spots(self.cells)[:, :2] * (1 if self.visit_spec and self.side else np.nan)

    def extent(self, trips: Trips) -> float:
        """The longer side of the box that holds most visits."""
        if self.side is None:
            return 1.0
        return float(
            max(np.ptp(np.quantile(trips.steps.spots, [0.05, 0.95], 0), 0)[:2].max(), self.side)
        )

    def steps(self, visits: Visits) -> Steps:
        (names, numbers), lengths = visits.numbered_cells(), visits.lengths
        begins = np.isin(np.arange(len(numbers)), np.cumsum(lengths) - lengths)
        staying = np.zeros(len(numbers), dtype=bool)
        if "log_dwell" in self.features:
            staying = visits.table["log_dwell"].to_numpy() > np.log(self.least_dwell)
        spots = self.spots(names.to_pylist())[numbers]
        return Steps(spots, visits.feature_matrix(self.features), staying, begins)

    def trips(self, visits: Visits) -> Trips:
        """A visit is over when it is seen, so a stay's destination is the stay after it."""
        steps = self.steps(visits)
        at, last = np.arange(len(steps.begins)), np.roll(steps.begins, -1)
        goal = goal_visits(steps)
        origin = np.maximum.accumulate(at * (steps.begins | steps.staying & ~last))
        progress = (at - origin) / (goal - origin).clip(min=1)
        return Trips(steps, steps.spots[goal], last, progress, np.ones(len(at)))


def goal_visits(steps: Steps) -> NDArray[np.int64]:
    """For each visit, the next one that is a stay, or else the last of its track."""
    at, last = np.arange(len(steps.begins)), np.roll(steps.begins, -1)
    ends = np.flatnonzero(steps.staying | last)
    return ends[np.searchsorted(ends, np.where(last, at, at + 1))]
