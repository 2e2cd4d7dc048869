"""The projection from degrees to metres, and the window outside which fixes are dropped.

All the tracks are projected in one UTM zone. A `crs` is the zone's EPSG name, or None for tracks
that are already in metres.

The window is a rectangle in metres. Unless the user gives one, it is found from the data. It holds
every *site*, which is an area where tracks really are, and leaves out *excursions*: far-away fixes,
as from a faulty receiver. Throughout, `cell` is the size of a cell in metres.
"""

from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from pyproj import Transformer
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from ...core.errors import WayfoldError
from ...core.progress import log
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


MAX_BINS = 500_000
METRES_PER_DEGREE = 111_320
RADIUS_FACTOR = 4  # A site reaches this many times the radius that holds nearly all fixes.
GAP_FACTOR = 3  # An empty ring out to this many times its inner radius ends the site.
MARGIN_CELLS = 10  # This distance never counts as far.
MAX_SCALE_ERROR = 0.1  # at the edge of a single site, such as a continent
MIN_SITE_FIXES = 10


def data_extent(store: FixStore, crs: str | None, cell: float, *, one_site: bool = False) -> Box:
    """Return the bounds of all the sites in metres. With `one_site`, a second site is an error."""
    main = _main_site(store, crs, cell)
    others = _other_sites(store, crs, main, cell)
    error = _worst_scale_error(crs, main, others) if crs else 0
    if others:
        sites = [unproject_box(main, crs), *others]
        windows = " or ".join(_suggest_window(site, crs) for site in sites[:5])
        if one_site or error > NEGLIGIBLE_SCALE_ERROR:
            raise WayfoldError(
                f"The tracks are at {len(sites)} sites, too far apart for one map. "
                f"Take one at a time, with {windows}."
            )
        log.info(f"The tracks are at {len(sites)} sites. For one alone, add {windows}.")
    elif error > MAX_SCALE_ERROR:
        raise WayfoldError(
            "The tracks span too much of the globe for one flat map, on which lengths would be "
            f"over {MAX_SCALE_ERROR:.0%} too long. Take one region at a time, with "
            "`window=(W, S, E, N)`."
        )
    elif error > NEGLIGIBLE_SCALE_ERROR:
        log.info(f"The tracks span so far that lengths at the edge are {error:.0%} too long.")
    boxes = np.array([main, *(project_box(site, crs) for site in others)])
    return _box(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))


def pad_window(box: Box, cell: float) -> Box:
    """Add room for later tracks, in whole cells, so that the window reveals no extreme fix."""
    low, high = np.floor(np.array(box[:2]) / cell), np.floor(np.array(box[2:]) / cell) + 1
    margin = np.ceil((high - low).max() / 4)
    return _box((low - margin) * cell, (high + margin) * cell)


def rounded_outward(window: Box) -> Box:
    """Round a window outward, to steps of between a quarter and a half of its longer side."""
    low, high = np.reshape(window, (2, 2))
    step = 2 ** np.ceil(np.log2((high - low).max() / 4))
    return _box(np.floor(low / step) * step, np.ceil(high / step) * step)


def window_in_metres(box: Box, crs: str | None, option: str = "`window=`") -> Box:
    """Check and project a box that the user gave. `option` is its name in the message."""
    if crs and box[0] - box[2] > 180:  # across the antimeridian
        box = box[0], box[1], box[2] + 360, box[3]
    if box[0] >= box[2] or box[1] >= box[3] or (crs and max(map(abs, box[1::2])) > 90):
        raise WayfoldError(
            f"{option} cannot be {box}, which is no area. Give west south east north, in "
            f"{'degrees' if crs else 'metres'}."
        )
    return project_box(box, crs)


def _box(low: NDArray, high: NDArray) -> Box:
    return float(low[0]), float(low[1]), float(high[0]), float(high[1])


def _main_site(store: FixStore, crs: str | None, cell: float) -> Box:
    """Return the bounds in metres of the fixes that are not far from the median position."""
    low, high, counts = _occupied_bins(store, crs, cell)
    middle = (low + high) / 2
    centre = np.quantile(middle, 0.5, axis=0, weights=counts, method="inverted_cdf")
    distance = np.abs(middle - centre).max(axis=1)
    order = np.argsort(distance, kind="stable")
    distance, counts = distance[order], counts[order]
    # Without the square roots, one long stay would outweigh all the walking.
    activity = np.cumsum(np.sqrt(counts)) / np.sqrt(counts).sum()
    share, margin = np.cumsum(counts) / counts.sum(), MARGIN_CELLS * cell
    limit = RADIUS_FACTOR * distance[((share >= 0.95) & (activity >= 0.75)).argmax()] + margin
    holds_most = (share >= 0.75) & (activity >= 0.6)
    is_before_gap = holds_most[:-1] & (distance[1:] > GAP_FACTOR * distance[:-1] + margin)
    if is_before_gap.any():
        limit = min(limit, distance[is_before_gap.argmax()])
    near = order[distance <= limit]
    return _box(low[near].min(axis=0), high[near].max(axis=0))


def _occupied_bins(store: FixStore, crs: str | None, cell: float) -> tuple[NDArray, ...]:
    """Bin the fixes into squares of about a cell, or larger ones if those are too many.

    Return the lower and the upper corner of each bin's fixes, (n_bins, 2), and their number.
    """
    side = max(cell, 1e-3) / (METRES_PER_DEGREE if crs else 1)
    while True:
        bins = store.database.sql(
            f"""SELECT min(east) AS west, min(north) AS south, max(east) AS east,
                       max(north) AS north, count(*) AS fixes
                FROM fixes GROUP BY floor(east / {side!r}), floor(north / {side!r})
                LIMIT {MAX_BINS}"""
        ).fetchnumpy()
        if len(bins["fixes"]) < MAX_BINS:
            break
        side *= 8
    sides = product(("west", "east"), ("south", "north"))
    corners = np.array([project(crs, np.asarray(bins[x]), np.asarray(bins[y])) for x, y in sides])
    finite = np.isfinite(corners).all(axis=(0, 1))
    counts = np.asarray(bins["fixes"])
    return corners.min(axis=0).T[finite], corners.max(axis=0).T[finite], counts[finite]


def _other_sites(store: FixStore, crs: str | None, main: Box, cell: float) -> list[Box]:
    """Return the clusters of fixes far from the main site, in the tracks' own coordinates.

    Excursions are left out: parts of tracks that come back, and clusters with few of the fixes.
    """
    window = pad_window(main, cell)
    side = max(window[2] - window[0], window[3] - window[1]) / (METRES_PER_DEGREE if crs else 1) / 8
    bins = store.database.sql(
        f"""SELECT track, floor(east / {side!r}) AS col, floor(north / {side!r}) AS row,
                   count(*) AS fixes, min(time) AS began, max(time) AS ended,
                   min(east) AS west, min(north) AS south, max(east) AS east, max(north) AS north
            FROM read_parquet('{store.spool.path}')
            WHERE NOT (east >= ? AND north >= ? AND east <= ? AND north <= ?)
            GROUP BY track, col, row ORDER BY ALL""",
        params=unproject_box(main, crs),
    ).fetchnumpy()
    track, counts = store.spool.tracks.ranks()[bins["track"]], bins["fixes"]
    boxes = np.column_stack([bins[name] for name in ("west", "south", "east", "north")])
    x, y = project(crs, *((boxes[:, :2] + boxes[:, 2:]) / 2).T)
    outside = ~((x >= window[0]) & (x <= window[2]) & (y >= window[1]) & (y <= window[3]))
    is_end = (bins["began"] <= store.began[track]) | (bins["ended"] >= store.ended[track])
    mostly_outside = np.bincount(track, counts * outside, len(store.sizes)) >= 0.9 * store.sizes
    ends_outside = np.bincount(track, is_end & outside, len(store.sizes)) > 0
    far = np.flatnonzero(outside & (mostly_outside | ends_outside)[track])
    if counts[far].sum() < MIN_SITE_FIXES:
        return []

    labels = _cluster_bins(np.column_stack([bins["col"], bins["row"]])[far])
    sites, sizes, total = [], np.bincount(labels, counts[far]), store.sizes.sum()
    order = np.argsort(labels, kind="stable")
    clusters = np.split(far[order], np.flatnonzero(np.diff(labels[order])) + 1)
    for label in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes >= MIN_SITE_FIXES)]:
        members = clusters[label]
        of_local_tracks = members[mostly_outside[track[members]]]
        is_large = counts[of_local_tracks].sum() >= 0.01 * total or sizes[label] >= 0.1 * total
        is_site = is_large or len(np.unique(track[of_local_tracks])) >= 5
        low, high = boxes[members, :2].min(axis=0), boxes[members, 2:].max(axis=0)
        if is_site and (high > low).any():  # a faulty receiver repeats one position
            sites.append(_box(low, high))
    return sites


def _cluster_bins(bins: NDArray) -> NDArray[np.int32]:
    """Label each bin, given as (n_bins, 2) indices, by single linkage within four bins."""
    distinct, inverse = np.unique(bins, axis=0, return_inverse=True)
    pairs = KDTree(distinct).query_pairs(4, p=np.inf, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(distinct),) * 2)
    return connected_components(links, directed=False)[1][inverse]


def _worst_scale_error(crs: str, main: Box, others: list[Box]) -> float:
    lon, lat = unproject(crs, np.array(main[::2]), np.full(2, (main[1] + main[3]) / 2))
    corners = np.reshape(others, (-1, 2))
    return scale_error(crs, np.append(lon, corners[:, 0]), np.append(lat, corners[:, 1])).max()


def _suggest_window(site: Box, crs: str | None) -> str:
    """Return the option that selects this site, with a margin and in round numbers."""
    digits = 4 if crs else 0
    margin = (site[3] - site[1]) / 10 + 10**-digits
    edges = np.add(site, [-margin, -margin, margin, margin])
    return f"`window=({', '.join(f'{edge:.{digits}f}' for edge in edges)})`"
