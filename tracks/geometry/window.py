"""The rectangle in which fixes count. It holds every site, and no far-away excursion."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ...core.errors import WayfoldError
from ...core.progress import log
from ..ingest.fixes import FixStore

# Degrees to metres, in one UTM zone.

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


MOST_BINS = 500_000
METRES_PER_DEGREE = 111_320
REACH = 4  # times the distance that holds nearly all fixes
MOAT = 3  # an empty ring this many times wider than all within it ends the site
NEAR = 10  # cells: never far away
WORST_SCALE = 0.1  # the error in lengths at the edge of a single site, such as a continent
LEAST_FIXES = 10  # of a further site


def data_extent(store: FixStore, crs: str | None, cell: float, *, one_site: bool = False) -> Box:
    """The bounds of all the sites in metres. With `one_site`, a second one is an error."""
    main = _main_site(store, crs, cell)
    others = _other_sites(store, crs, main, cell)
    error = _scale_error(crs, main, others) if crs else 0
    if others:
        sites = [_unprojected_box(main, crs), *others]
        flags = " or ".join(_window_flag(site, crs) for site in sites[:5])
        if one_site or error > TRUE_SCALE:
            raise WayfoldError(
                f"The tracks are at {len(sites)} sites, too far apart for one map. "
                f"Take one at a time, with {flags}."
            )
        log.info(f"The tracks are at {len(sites)} sites. For one alone, add {flags}.")
    elif error > WORST_SCALE:
        raise WayfoldError(
            "The tracks span too much of the globe for one flat map, on which lengths would be "
            f"over {WORST_SCALE:.0%} too long. Take one region at a time, with `window=(W, S, E, N)`."
        )
    elif error > TRUE_SCALE:
        log.info(f"The tracks span so far that lengths at the edge are {error:.0%} too long.")
    boxes = np.array([main, *(projected_box(site, crs) for site in others)])
    (west, south), (east, north) = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    return float(west), float(south), float(east), float(north)


def _main_site(store: FixStore, crs: str | None, cell: float) -> Box:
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


def _other_sites(store: FixStore, crs: str | None, main: Box, cell: float) -> list[Box]:
    """Groups of fixes far from the main site that are no excursion, in the tracks' own coordinates.

    An excursion is a part of a track that comes back, or a small part of all the fixes.
    """
    window = pad_window(main, cell)
    side = max(window[2] - window[0], window[3] - window[1]) / (METRES_PER_DEGREE if crs else 1) / 8
    found = store.database.sql(
        f"""SELECT track, floor(east / {side!r}) AS col, floor(north / {side!r}) AS row,
                   count(*) AS fixes, min(time) AS began, max(time) AS ended,
                   min(east) AS west, min(north) AS south, max(east) AS east, max(north) AS north
            FROM read_parquet('{store.spool.path}')
            WHERE NOT (east >= ? AND north >= ? AND east <= ? AND north <= ?)
            GROUP BY track, col, row ORDER BY ALL""",
        params=_unprojected_box(main, crs),
    ).fetchnumpy()
    track, counts = store.spool.tracks.ranks()[found["track"]], found["fixes"]
    boxes = np.column_stack([found[name] for name in ("west", "south", "east", "north")])
    x, y = project(crs, *((boxes[:, :2] + boxes[:, 2:]) / 2).T)
    outside = ~((x >= window[0]) & (x <= window[2]) & (y >= window[1]) & (y <= window[3]))
    is_end = (found["began"] <= store.began[track]) | (found["ended"] >= store.ended[track])
    lives_there = np.bincount(track, counts * outside, len(store.sizes)) >= 0.9 * store.sizes
    ends_there = np.bincount(track, is_end & outside, len(store.sizes)) > 0
    chosen = np.flatnonzero(outside & (lives_there | ends_there)[track])
    if counts[chosen].sum() < LEAST_FIXES:
        return []

    groups = _groups(np.column_stack([found["col"], found["row"]])[chosen])
    sites, sizes, total = [], np.bincount(groups, counts[chosen]), store.sizes.sum()
    order = np.argsort(groups, kind="stable")
    members = np.split(chosen[order], np.flatnonzero(np.diff(groups[order])) + 1)
    for group in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= LEAST_FIXES)]:
        own = members[group]
        residents = own[lives_there[track[own]]]
        is_used = (
            counts[residents].sum() >= 0.01 * total
            or len(np.unique(track[residents])) >= 5
            or sizes[group] >= 0.1 * total
        )
        low, high = boxes[own, :2].min(axis=0), boxes[own, 2:].max(axis=0)
        if is_used and (high > low).any():  # a faulty receiver repeats one position
            sites.append((*low.tolist(), *high.tolist()))
    return sites


def _groups(bins: NDArray) -> NDArray[np.int32]:
    """A number for each bin, which is the same for those that a chain of near ones joins."""
    distinct, bin_of = np.unique(bins, axis=0, return_inverse=True)
    pairs = KDTree(distinct).query_pairs(4, p=np.inf, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(distinct),) * 2)
    return connected_components(links, directed=False)[1][bin_of]


def _scale_error(crs: str, main: Box, others: list[Box]) -> float:
    lon, lat = unproject(crs, np.array(main[::2]), np.full(2, (main[1] + main[3]) / 2))
    corners = np.reshape(others, (-1, 2))
    return scale_error(crs, np.append(lon, corners[:, 0]), np.append(lat, corners[:, 1])).max()


def _unprojected_box(box: Box, crs: str | None) -> Box:
    east, north = unproject(crs, np.repeat(box[::2], 2), np.tile(box[1::2], 2))
    return float(east[:2].min()), float(north.min()), float(east[2:].max()), float(north.max())


def _window_flag(box: Box, crs: str | None) -> str:
    """With some room around the site, and in round numbers."""
    digits = 4 if crs else 0
    room = (box[3] - box[1]) / 10 + 10**-digits
    edges = np.add(box, [-room, -room, room, room])
    return "`window=` " + " ".join(f"{edge:.{digits}f}" for edge in edges)


def pad_window(box: Box, cell: float) -> Box:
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


def window_in_metres(box: Box, crs: str | None, flag: str = "`window=`") -> Box:
    if crs and box[0] - box[2] > 180:  # across the antimeridian
        box = box[0], box[1], box[2] + 360, box[3]
    if box[0] >= box[2] or box[1] >= box[3] or (crs and max(map(abs, box[1::2])) > 90):
        units = "degrees" if crs else "metres"
        raise WayfoldError(f"{flag} {box} is no area. Give west south east north, in {units}.")
    return projected_box(box, crs)
