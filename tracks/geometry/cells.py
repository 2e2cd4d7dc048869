"""The ways to divide a site into cells: a square `Grid`, named polygons, or `FoundPlaces`.

All have the same methods. `locate` gives each point an integer *code*, and the others describe
the cell of a code. Their fields are stored in visits files and runs, and so are a file format.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import PositiveFloat
from scipy.spatial import KDTree

from ...core.errors import WayfoldError
from ...core.options import Options
from ..ingest.sources import ELSEWHERE
from .window import Box

MAX_CELLS = 2_000_000
PRIVATE = "private "
"""How the name of a found place begins, if too few people stay there."""
_ROWS = 1 << 32  # a cell's code is its column times this, plus its row


class Grid(Options):
    """Square cells. `x3y-2` is the cell whose lower left corner is at 3 and -2 times the side."""

    kind: Literal["grid"] = "grid"
    side: PositiveFloat

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        """Return each point's code, (n,). A point on a border is in the cell above or right."""
        column, row = np.floor(x / self.side), np.floor(y / self.side)
        return column.astype(np.int64) * _ROWS + row.astype(np.int64)

    def name(self, code: int) -> str:
        column, row = divmod(code + _ROWS // 2, _ROWS)
        return f"x{column}y{row - _ROWS // 2}"

    def corners_and_sizes(self, codes: NDArray) -> NDArray:
        """Return (n, 3): the x and y of each cell's lower left corner, and its side."""
        column, row = np.divmod(codes + _ROWS // 2, _ROWS)
        return np.column_stack([column, row - _ROWS // 2, np.ones(len(codes))]) * self.side

    @property
    def scale(self) -> float:
        """The size of a typical cell, in metres."""
        return self.side

    def check_extent(self, extent: Box, noise: float) -> None:
        """Raise an error if the tracks' extent has only one cell, or far too many."""
        corners = np.floor(np.array(extent) / self.side)
        cells = prod((corners[2:] - corners[:2] + 1).tolist())
        width, height = extent[2] - extent[0], extent[3] - extent[1]
        longer = max(width, height)
        # A huge cell can still have a border that happens to cross the site.
        is_too_large = 20 * noise < longer < self.side / 4
        if longer == 0:
            raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
        if cells == 1 or is_too_large or cells > MAX_CELLS:
            result, advice = "one cell for the whole site", ""
            if cells > MAX_CELLS:
                result = f"{cells:,.0f} cells"
                advice = "Take one site at a time with `window=`, if there are several. "
            raise WayfoldError(
                f"`cell={self.side:g}` gives {result}: the tracks cover {width:,.1f} by "
                f"{height:,.1f} m. {advice}Try `cell={float(f'{longer / 10:.1g}'):g}`."
            )


class Zone(Options):
    name: str
    floor: str | None = None
    """None means that the zone is on every floor."""
    outline: str
    """The polygon as well-known text (WKT), in metres."""


class Zones(Options):
    """Named polygons. Where they overlap the smallest wins, and outside all is "elsewhere"."""

    kind: Literal["zones"] = "zones"
    zones: tuple[Zone, ...]
    """The zones from the smallest to the largest. Empty if the tracks only named their zones."""

    @cached_property
    def shapes(self) -> NDArray:
        shapes = shapely.from_wkt(np.array([zone.outline for zone in self.zones], dtype=object))
        shapely.prepare(shapes)
        return shapes

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        """Return each point's index in `zones`, or -1, of shape (n,). `floor` indexes `floors`."""
        codes, order = np.full(len(x), -1), np.argsort(x)
        sorted_x = x[order]
        for code, (zone, shape) in enumerate(zip(self.zones, self.shapes, strict=True)):
            west, south, east, north = shape.bounds
            near = order[np.searchsorted(sorted_x, west) : np.searchsorted(sorted_x, east, "right")]
            near = near[(codes[near] < 0) & (y[near] >= south) & (y[near] <= north)]
            if zone.floor is not None and any(floors):
                near = near[(np.array(floors) == zone.floor)[floor[near]]]
            codes[near[shapely.intersects_xy(shape, x[near], y[near])]] = code
        return codes

    def name(self, code: int) -> str:
        return ELSEWHERE if code < 0 else self.zones[code].name

    def corners_and_sizes(self, codes: NDArray) -> NDArray:
        """Return (n, 3): the lower left corner of each zone's bounds, and the root of its area."""
        corners = np.vstack([shapely.bounds(self.shapes), self.bounds])[:, :2]
        return np.column_stack([corners, [*np.sqrt(shapely.area(self.shapes)), self.scale]])[codes]

    @property
    def scale(self) -> float:
        """The size of a typical zone, in metres."""
        return float(np.sqrt(np.median(shapely.area(self.shapes)))) if self.zones else 0.0

    @property
    def bounds(self) -> Box:
        return tuple(shapely.total_bounds(self.shapes).tolist()) if self.zones else (0, 0, 0, 0)

    def check_extent(self, extent: Box, noise: float) -> None:
        """Raise an error if no zone touches the tracks' extent."""
        if not shapely.intersects(self.shapes, shapely.box(*extent).buffer(1e-6)).any():
            raise WayfoldError(
                "No zone meets the tracks. Give the zones in the tracks' coordinates: "
                "metres, or longitude and then latitude."
            )


class FoundPlaces(Zones):
    """Circles around the places where people stay. Where they overlap, the nearest centre wins."""

    kind: Literal["places"] = "places"  # type: ignore[assignment]
    radius: PositiveFloat
    """Of each circle, in metres. A stay keeps as near to its own mean."""
    stay: PositiveFloat
    """A stay lasts for more seconds than this."""
    identity: str = ""
    """The same wherever `place 1` means the same. It is empty until the places are found."""

    def with_zones(self, zones: Iterable[Zone], identity: str | None = None) -> "FoundPlaces":
        identity = identity or self.identity
        return FoundPlaces(
            zones=tuple(zones), radius=self.radius, stay=self.stay, identity=identity
        )

    @cached_property
    def _centres(self) -> KDTree:
        return KDTree(shapely.get_coordinates(shapely.centroid(self.shapes)))

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        distances, codes = self._centres.query(np.column_stack([x, y]))
        return np.where(distances <= self.radius, codes, -1)

    @property
    def scale(self) -> float:
        return 2 * self.radius

    def check_extent(self, extent: Box, noise: float) -> None:
        """Raise an error if the whole site is within one place."""
        if 20 * noise < (longer := max(np.subtract(extent[2:], extent[:2]))) < self.radius:
            raise WayfoldError(
                f"The tracks cover {longer:,.1f} m, so they are all at one place. "
                f"Try `place_radius={float(f'{longer / 30:.1g}'):g}`."
            )
