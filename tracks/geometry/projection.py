"""Projecting longitude and latitude to metres, in one UTM zone for all the tracks.

A `crs` is the zone's EPSG name, or None for tracks that are already in metres.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from ..ingest.fixes import FixStore

Box = tuple[float, float, float, float]
"""West, south, east and north."""

NEGLIGIBLE_SCALE_ERROR = 0.01


def choose_crs(store: FixStore, window: Box | None = None) -> str | None:
    """Return the zone with most fixes in the window or, if many are far from it, one between."""
    if not store.geographic:
        return None
    west, south, east, north = window or (-180, -90, 180, 90)
    width = east - west + 360 * (east < west)
    bins = store.database.sql(
        f"""SELECT floor(east) + 0.5 AS lon, floor(north) + 0.5 AS lat, count(*) AS fixes,
                   (east - {west} + 720) % 360 <= {width} AND north BETWEEN {south} AND {north}
                   AS inside
            FROM fixes GROUP BY ALL"""
    ).fetchnumpy()
    used = bins["inside"] | ~bins["inside"].any()
    lon, lat, counts = (np.asarray(bins[name])[used] for name in ("lon", "lat", "fixes"))
    per_zone = np.bincount(2 * ((lon + 180) // 6 % 60).astype(int) + (lat > 0), counts)
    zone, is_north = divmod(int(per_zone.argmax()), 2)
    names = [f"EPSG:{(32601 if is_north else 32701) + index}" for index in range(60)]
    errors = [
        np.quantile(scale_error(name, lon, lat), 0.95, weights=counts, method="inverted_cdf")
        for name in names
    ]
    is_good_enough = errors[zone] <= NEGLIGIBLE_SCALE_ERROR or min(errors) > errors[zone] / 2
    return names[zone if is_good_enough else int(np.argmin(errors))]


def scale_error(crs: str, lon: NDArray, lat: NDArray) -> NDArray:
    """Return the share by which lengths are too long at each point: infinite on the far side."""
    from_meridian = np.radians(lon - (6 * (int(crs[-2:]) - 1) - 177))
    across = np.cos(np.radians(lat)) * np.sin(from_meridian)
    error = 1 / np.sqrt(np.maximum(1 - across**2, 1e-12)) - 1
    return np.where((np.cos(from_meridian) > 0) | (np.abs(lat) > 80), error, np.inf)


def project(crs: str | None, east: NDArray, north: NDArray) -> tuple[NDArray, NDArray]:
    """Return x and y in metres. They are infinite for a point too far from the zone."""
    return (east, north) if crs is None else _transformer(crs).transform(east, north)


def unproject(crs: str | None, x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """Return the tracks' own coordinates: longitude and latitude, or else x and y unchanged."""
    return (x, y) if crs is None else _transformer(crs).transform(x, y, direction="INVERSE")


def project_box(box: Box, crs: str | None) -> Box:
    """Return the bounds in metres of a box in the tracks' own coordinates."""
    east, north = np.meshgrid(np.linspace(box[0], box[2], 9), np.linspace(box[1], box[3], 9))
    x, y = project(crs, east.ravel(), north.ravel())
    return float(x.min()), float(y.min()), float(x.max()), float(y.max())


def unproject_box(box: Box, crs: str | None) -> Box:
    """Return the bounds in the tracks' own coordinates of a box in metres."""
    east, north = unproject(crs, np.repeat(box[::2], 2), np.tile(box[1::2], 2))
    return float(east[:2].min()), float(north.min()), float(east[2:].max()), float(north.max())


@cache
def _transformer(crs: str) -> Transformer:
    return Transformer.from_crs("EPSG:4326", crs, always_xy=True)
