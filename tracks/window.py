"""The rectangle in which fixes count. Far-away excursions are left outside it."""

import numpy as np
from numpy.typing import NDArray

from ..errors import WayfoldError
from .fixes import FixStore
from .projection import project

Box = tuple[float, float, float, float]
"""West, south, east and north, in metres."""

MOST_BINS = 500_000
METRES_PER_DEGREE = 111_320
REACH = 4  # times the distance that holds nearly all fixes
MOAT = 3  # an empty ring this many times wider than all within it ends the site
NEAR = 10  # cells: never far away


def data_extent(store: FixStore, crs: str | None, cell: float) -> Box:
    """The bounds of the fixes that are not far from the rest."""
    low, high, counts = _occupied_bins(store, crs, cell)
    middle = (low + high) / 2
    centre = np.quantile(middle, 0.5, axis=0, weights=counts, method="inverted_cdf")
    distance = np.abs(middle - centre).max(axis=1)
    order = np.argsort(distance, kind="stable")
    distance, counts = distance[order], counts[order]
    # Square roots, or one long stay would outweigh all the walking.
    activity = np.cumsum(np.sqrt(counts)) / np.sqrt(counts).sum()
    fixes = np.cumsum(counts) / counts.sum()
    limit = REACH * distance[((fixes >= 0.95) & (activity >= 0.75)).argmax()] + NEAR * cell
    holds_most = (fixes >= 0.75) & (activity >= 0.6)
    moats = holds_most[:-1] & (distance[1:] > MOAT * distance[:-1] + NEAR * cell)
    if moats.any():
        limit = min(limit, distance[moats.argmax()])
    near = order[distance <= limit]
    (west, south), (east, north) = low[near].min(axis=0), high[near].max(axis=0)
    return float(west), float(south), float(east), float(north)


def widen(box: Box, cell: float) -> Box:
    """Room for later tracks, in whole cells, so that the window gives away no extreme fix."""
    low, high = np.floor(np.array(box[:2]) / cell), np.floor(np.array(box[2:]) / cell) + 1
    room = np.ceil((high - low).max() / 4)
    west, south, east, north = (np.append(low - room, high + room) * cell).tolist()
    return west, south, east, north


def projected_box(box: Box, crs: str | None) -> Box:
    east, north = np.meshgrid(np.linspace(box[0], box[2], 9), np.linspace(box[1], box[3], 9))
    x, y = project(crs, east.ravel(), north.ravel())
    return float(x.min()), float(y.min()), float(x.max()), float(y.max())


def _occupied_bins(store: FixStore, crs: str | None, cell: float) -> tuple[NDArray, ...]:
    """The lower and upper corners of the fixes in each bin of about a cell, and their number."""
    side = max(cell, 1e-3) / (METRES_PER_DEGREE if crs else 1)
    while True:
        bins = store.database.sql(
            f"""SELECT min(east) AS west, min(north) AS south, max(east) AS east,
                       max(north) AS north, count(*) AS fixes
                FROM fixes GROUP BY floor(east / {side!r}), floor(north / {side!r})
                LIMIT {MOST_BINS}"""
        ).fetchnumpy()
        if len(bins["fixes"]) < MOST_BINS:
            break
        side *= 8
    corners = np.array(
        [
            project(crs, np.asarray(bins[east]), np.asarray(bins[north]))
            for east in ("west", "east")
            for north in ("south", "north")
        ]
    )
    finite = np.isfinite(corners).all(axis=(0, 1))
    counts = np.asarray(bins["fixes"])
    return corners.min(axis=0).T[finite], corners.max(axis=0).T[finite], counts[finite]


def given_window(box: Box, crs: str | None, flag: str = "--window") -> Box:
    if box[0] >= box[2] or box[1] >= box[3] or (crs and max(map(abs, box[1::2])) > 90):
        units = "degrees" if crs else "metres"
        raise WayfoldError(f"{flag} {box} is no area. Give west south east north, in {units}.")
    return projected_box(box, crs)
