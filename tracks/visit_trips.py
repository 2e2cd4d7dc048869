"""Visits as the steps that the destination encoder reads. A position is the centre of a cell."""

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

MIN_CROSSINGS = 3  # a stay lasts this many times as long as crossing its cell takes


class VisitTripSpec(Options):
    """How visits become steps: where their cells lie, and which of them are stays.

    The aliases of its fields, or else their names, are keys in `destinations.safetensors`.
    """

    cells: tuple[Cell, ...]
    cell_type: str
    """The Arrow type of the cells' names."""
    features: tuple[str, ...]
    side: float | None
    """The side of a grid's cells, in metres. 1 if only their names came, and None with no map."""
    floors: tuple[str, ...]
    min_dwell: float = Field(alias="least_dwell")
    """A visit of more seconds than this is a stay."""
    visit_spec: VisitSpec | None = Field(alias="recipe")
    """How the visits were made from raw tracks, if that is known."""

    @classmethod
    def of(cls, visits: Visits, stay: float, shown: NDArray | None = None) -> "VisitTripSpec":
        """Make the spec. With the mask `shown`, it names only those of the distinct cells."""
        names, spec = visits.numbered_cells()[0], visits.spec
        has_map = all(map(parse_cell, names.to_pylist()))
        names = names if shown is None else names.filter(shown)
        parsed = [cell for name in names.to_pylist() if (cell := parse_cell(name))]
        side = spec.places.side if spec and isinstance(spec.places, Grid) else 1.0
        if spec:
            stay = max(stay, MIN_CROSSINGS * spec.places.scale / spec.cleaning.speed)
        return cls(
            cells=tuple(names.to_pylist()),
            cell_type=str(names.type),
            features=tuple(visits.features),
            side=side if has_map else None,
            floors=tuple(sorted({floor for _, _, floor in parsed})),
            least_dwell=stay,
            recipe=spec,
        )

    def steps(self, visits: Visits) -> Steps:
        """Return a step for each visit."""
        (names, cells), lengths = visits.numbered_cells(), visits.lengths
        begins = np.isin(np.arange(len(cells)), np.cumsum(lengths) - lengths)
        staying = np.zeros(len(cells), dtype=bool)
        if "log_dwell" in self.features:
            staying = visits.table["log_dwell"].to_numpy() > np.log(self.min_dwell)
        positions = self.positions(names.to_pylist())[cells]
        return Steps(positions, visits.feature_matrix(self.features), staying, begins)

    def trips(self, visits: Visits) -> Trips:
        """Return the steps with their destinations. A stay leads to the stay after it."""
        steps = self.steps(visits)
        index, is_last = np.arange(len(steps.begins)), np.roll(steps.begins, -1)
        destination = destination_steps(steps)
        origin = np.maximum.accumulate(index * (steps.begins | steps.staying & ~is_last))
        progress = (index - origin) / (destination - origin).clip(min=1)
        return Trips(steps, steps.positions[destination], is_last, progress, np.ones(len(index)))

    def positions(self, cells: Sequence[Cell]) -> NDArray:
        """Return (cells, 3). An unknown floor, or an unknown cell with no map, has level -1."""
        if self.side is None:
            index_of = {cell_key(cell): index for index, cell in enumerate(self.cells)}
            return np.array([(0.0, 0.0, index_of.get(cell_key(cell), -1)) for cell in cells])
        level_of = {floor: level for level, floor in enumerate(self.floors)}
        parsed = (parse_cell(cell) or (0, 0, None) for cell in cells)
        centres = [(x + 0.5, y + 0.5, level_of.get(str(floor), -1)) for x, y, floor in parsed]
        return np.array(centres) * [self.side, self.side, 1]

    def cell_indices(self, positions: NDArray) -> NDArray:
        """Return the index in `cells` of the cell at each of (N, 3) positions."""
        return KDTree(self.positions(self.cells)).query(positions)[1]

    def map_points(self) -> NDArray:
        """Return (cells, 2) a point in each cell, in metres, or NaN where none is known."""
        spec = self.visit_spec
        if spec and isinstance(zones := spec.places, Zones):
            points = shapely.get_coordinates(shapely.point_on_surface(zones.shapes))
            point_of = dict(zip((zone.name for zone in zones.zones), points, strict=True))
            names = (c if c in point_of else str(c).rpartition("@")[0] for c in self.cells)
            return np.array([point_of.get(str(name), (np.nan, np.nan)) for name in names])
        return self.positions(self.cells)[:, :2] * (1 if spec and self.side else np.nan)

    def site_extent(self, trips: Trips) -> float:
        """Return the longer side of the box that holds the middle 90% of the visits."""
        if self.side is None:
            return 1.0
        sides = np.ptp(np.quantile(trips.steps.positions, [0.05, 0.95], 0), 0)[:2]
        return float(max(sides.max(), self.side))


def destination_steps(steps: Steps) -> NDArray[np.int64]:
    """Return, for each visit, the next one that is a stay, or else the last of its track.

    A visit is over when it is seen, so only a track's last visit is its own destination.
    """
    index, is_last = np.arange(len(steps.begins)), np.roll(steps.begins, -1)
    ends = np.flatnonzero(steps.staying | is_last)
    return ends[np.searchsorted(ends, np.where(is_last, index, index + 1))]
