"""Named polygons. Where they overlap the smallest wins, and outside them all is "elsewhere"."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import shapely
from numpy.typing import NDArray

from ..errors import WayfoldError
from ..settings import Settings
from .sources import ELSEWHERE
from .window import Box


class Zone(Settings):
    name: str
    floor: str | None = None
    """Without one, the zone is on every floor."""
    outline: str
    """Well-known text, in metres."""


class Zones(Settings):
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

    def frames(self, codes: NDArray) -> NDArray:
        """(N, 3): the x and y of the corner of each zone's bounds, and its size."""
        corners = np.vstack([shapely.bounds(self.shapes), self.bounds])[:, :2]
        return np.column_stack([corners, [*np.sqrt(shapely.area(self.shapes)), self.scale]])[codes]

    @property
    def scale(self) -> float:
        return float(np.sqrt(np.median(shapely.area(self.shapes)))) if self.zones else 0.0

    @property
    def bounds(self) -> Box:
        return tuple(shapely.total_bounds(self.shapes).tolist()) if self.zones else (0, 0, 0, 0)

    def check_suits(self, extent: Box, noise: float) -> None:
        if not shapely.intersects(self.shapes, shapely.box(*extent).buffer(1e-6)).any():
            raise WayfoldError(
                "No zone meets the tracks. Give the zones in the tracks' coordinates: "
                "metres, or longitude and then latitude."
            )
