"""Degrees to metres, in the UTM zone that holds the most fixes."""

from functools import cache

from numpy.typing import NDArray
from pyproj import Transformer

from .fixes import FixStore


def choose_crs(store: FixStore) -> str | None:
    if not store.geographic:
        return None
    zone, north = store.database.sql(
        """SELECT floor((east + 180) / 6)::INTEGER % 60 + 1 AS zone, north >= 0 AS is_north
           FROM fixes GROUP BY ALL ORDER BY count(*) DESC, zone, is_north LIMIT 1"""
    ).fetchall()[0]
    return f"EPSG:{(32600 if north else 32700) + zone}"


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
