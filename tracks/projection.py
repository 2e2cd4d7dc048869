"""Degrees to metres, in one UTM zone."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer

from .fixes import FixStore

Box = tuple[float, float, float, float]
"""West, south, east and north."""

TRUE_SCALE = 0.01  # the error in lengths that is taken for none


def choose_crs(store: FixStore, window: Box | None = None) -> str | None:
    """The zone with the most fixes in the window or, if many are far from it, one between them."""
    if not store.geographic:
        return None
    west, south, east, north = window or (-180, -90, 180, 90)
    width = east - west + 360 * (east < west)
    found = store.database.sql(
        f"""SELECT floor(east) + 0.5 AS lon, floor(north) + 0.5 AS lat, count(*) AS fixes,
                   (east - {west} + 720) % 360 <= {width} AND north BETWEEN {south} AND {north}
                   AS inside
            FROM fixes GROUP BY ALL"""
    ).fetchnumpy()
    chosen = found["inside"] | ~found["inside"].any()
    lon, lat, counts = (np.asarray(found[name])[chosen] for name in ("lon", "lat", "fixes"))
    halves = np.bincount(2 * ((lon + 180) // 6 % 60).astype(int) + (lat > 0), counts)
    zone, is_north = divmod(int(halves.argmax()), 2)
    names = [f"EPSG:{(32601 if is_north else 32701) + at}" for at in range(60)]
    errors = [
        np.quantile(scale_error(name, lon, lat), 0.95, weights=counts, method="inverted_cdf")
        for name in names
    ]
    is_true = errors[zone] <= TRUE_SCALE or min(errors) > errors[zone] / 2
    return names[zone if is_true else int(np.argmin(errors))]


def scale_error(crs: str, lon: NDArray, lat: NDArray) -> NDArray:
    """The share by which lengths are too long at these points. Infinite on the globe's far side."""
    from_middle = np.radians(lon - (6 * (int(crs[-2:]) - 1) - 177))
    across = np.cos(np.radians(lat)) * np.sin(from_middle)
    error = 1 / np.sqrt(np.maximum(1 - across**2, 1e-12)) - 1
    return np.where((np.cos(from_middle) > 0) | (np.abs(lat) > 80), error, np.inf)


def project(crs: str | None, east: NDArray, north: NDArray) -> tuple[NDArray, NDArray]:
    """Metres, which are infinite for a point too far from the zone. No `crs`: already metres."""
    if crs is None:
        return east, north
    return _transformer(crs).transform(east, north)


def unproject(crs: str | None, x: NDArray, y: NDArray) -> tuple[NDArray, NDArray]:
    """Longitude and latitude. No `crs`: metres, as they are."""
    return (x, y) if crs is None else _transformer(crs).transform(x, y, direction="INVERSE")


@cache
def _transformer(crs: str) -> Transformer:
    return Transformer.from_crs("EPSG:4326", crs, always_xy=True)
