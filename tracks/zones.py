"""Named polygons. Where they overlap the smallest wins, and outside them all is "elsewhere"."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from ..errors import WayfoldError
from ..settings import Settings
from .delimited import check_file
from .projection import project
from .window import Box

ELSEWHERE = "elsewhere"
_NAME_KEYS = ("name", "zone", "label", "title", "id")


class Zone(Settings):
    name: str
    floor: str | None = None
    """Without one, the zone is on every floor."""
    outline: str
    """Well-known text, in metres."""


class Zones(Settings):
    kind: Literal["zones"] = "zones"
    zones: tuple[Zone, ...]
    """From the smallest to the largest."""

    @cached_property
    def shapes(self) -> NDArray:
        shapes = shapely.from_wkt([zone.outline for zone in self.zones])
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
        return float(np.sqrt(np.median(shapely.area(self.shapes))))

    @property
    def bounds(self) -> Box:
        return tuple(shapely.total_bounds(self.shapes).tolist())

    def check_suits(self, extent: Box, noise: float) -> None:
        if not shapely.intersects(self.shapes, shapely.box(*extent).buffer(1e-6)).any():
            raise WayfoldError(
                "No zone meets the tracks. Give the zones in the tracks' coordinates: "
                "metres, or longitude and then latitude."
            )


def read_zones(path: Path, crs: str | None) -> Zones:
    check_file(path)
    parts: dict[tuple[str, str | None], list[shapely.Geometry]] = {}
    try:
        document = json.loads(path.read_bytes())
        for number, feature in enumerate(document.get("features", [document]), start=1):
            if (geometry := feature.get("geometry", feature)) is None:
                continue
            shape = shapely.from_geojson(json.dumps(geometry))
            if shape.area > 0 or "Polygon" in shape.geom_type:  # not a map's markers and lines
                parts.setdefault(_name_and_floor(feature, number), []).append(shape)
    except (ValueError, TypeError, AttributeError, ShapelyError) as error:
        raise WayfoldError(f"{path} is not GeoJSON: {error}. Export the zones again.") from None
    if not parts:
        raise WayfoldError(f"{path} has no polygons. Draw each zone as one.")
    zones = []
    for (name, floor), shapes in parts.items():
        shapes = shapely.transform(shapes, lambda at: np.column_stack(project(crs, *at.T)))
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise WayfoldError(f"In {path}, {name} is far from the tracks. Put longitude first.")
        shape = shapely.union_all(shapely.make_valid(shapes))
        if name == ELSEWHERE or shape.area == 0:
            raise WayfoldError(f"In {path}, the zone {name} needs an area and a name of its own.")
        zones.append((round(shape.area, 6), Zone(name=name, floor=floor, outline=shape.wkt)))
    return Zones(zones=tuple(zone for _, zone in sorted(zones, key=lambda pair: pair[0])))


def _name_and_floor(feature: dict[str, Any], number: int) -> tuple[str, str | None]:
    given = {"id": feature.get("id"), **(feature.get("properties") or {})}
    properties = {
        key.lower(): str(value) for key, value in given.items() if value not in (None, "")
    }
    name = next((properties[key] for key in _NAME_KEYS if key in properties), f"zone {number}")
    return name, properties.get("floor")
