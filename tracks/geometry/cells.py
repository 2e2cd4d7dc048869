"""Named polygons. Where they overlap the smallest wins, and outside them all is "elsewhere"."""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import PositiveFloat

from ...core.errors import WayfoldError
from ...core.options import Options
from ..ingest.sources import ELSEWHERE
from .window import Box

# Square cells. `x3y-2` is the cell whose corner is at 3 and -2 times the side.

MAX_CELLS = 2_000_000
_SPAN = 1 << 32  # a cell's code is its column times this, plus its row


class Grid(Options):
    kind: Literal["grid"] = "grid"
    side: PositiveFloat

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        """Each point's code. A point on a border is in the cell above or to the right."""
        column, row = np.floor(x / self.side), np.floor(y / self.side)
        return column.astype(np.int64) * _SPAN + row.astype(np.int64)

    def name(self, code: int) -> str:
        column, row = divmod(code + _SPAN // 2, _SPAN)
        return f"x{column}y{row - _SPAN // 2}"

    def corners_and_sizes(self, codes: NDArray) -> NDArray:
        """(N, 3): the x and y of each cell's corner, and its size."""
        column, row = np.divmod(codes + _SPAN // 2, _SPAN)
        return np.column_stack([column, row - _SPAN // 2, np.ones(len(codes))]) * self.side

    @property
    def scale(self) -> float:
        return self.side

    def check_extent(self, extent: Box, noise: float) -> None:
        corners = np.floor(np.array(extent) / self.side)
        cells = prod((corners[2:] - corners[:2] + 1).tolist())
        width, height = extent[2] - extent[0], extent[3] - extent[1]
        longer = max(width, height)
        # A huge cell can still have a border that happens to cross the site.
        dwarfs = 20 * noise < longer < self.side / 4
        if longer == 0:
            raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
        if cells == 1 or dwarfs or cells > MAX_CELLS:
            gives = f"{cells:,.0f} cells" if cells > MAX_CELLS else "one cell for the whole site"
            apart = (
                "Take one site at a time with `window=`, if there are several. "
                if cells > MAX_CELLS
                else ""
            )
            raise WayfoldError(
                f"`cell={self.side:g}` gives {gives}: the tracks cover {width:,.1f} by "
                f"{height:,.1f} m. {apart}Try `cell={float(f'{longer / 10:.1g}'):g}`."
            )


class Zone(Options):
    name: str
    floor: str | None = None
    """Without one, the zone is on every floor."""
    outline: str
    """Well-known text, in metres."""


class Zones(Options):
    kind: Literal["zones"] = "zones"
    zones: tuple[Zone, ...]
    """From the smallest to the largest. None at all if an export only named them."""

    @cached_property
    def shapes(self) -> NDArray:
        shapes = shapely.from_wkt(np.array([zone.outline for zone in self.zones], dtype=object))
        shapely.prepare(shapes)
        return shapes

    def locate(self, x: NDArray, y: NDArray, floor: NDArray, floors: Sequence[str]) -> NDArray:
        """Each point's zone, as its place in `zones`. Elsewhere is -1."""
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
        """(N, 3): the x and y of the corner of each zone's bounds, and its size."""
        corners = np.vstack([shapely.bounds(self.shapes), self.bounds])[:, :2]
        return np.column_stack([corners, [*np.sqrt(shapely.area(self.shapes)), self.scale]])[codes]

    @property
    def scale(self) -> float:
        return float(np.sqrt(np.median(shapely.area(self.shapes)))) if self.zones else 0.0

    @property
    def bounds(self) -> Box:
        return tuple(shapely.total_bounds(self.shapes).tolist()) if self.zones else (0, 0, 0, 0)

    def check_extent(self, extent: Box, noise: float) -> None:
        if not shapely.intersects(self.shapes, shapely.box(*extent).buffer(1e-6)).any():
            raise WayfoldError(
                "No zone meets the tracks. Give the zones in the tracks' coordinates: "
                "metres, or longitude and then latitude."
            )
