"""Stay-point detection, and recognising by it the tags that are parked between trips.

A *halt* is a run of fixes near their own mean, and a *stay* is a halt that lasts long enough. The
device may go on reporting during a stay, or fall silent.

Parking is looked for only when no option says whether tags are reused. People stand still too. What
marks a cart is its name, a night without moving in a building, or many returns to a location that
it shares with other tags.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..geometry.window import Box
from ..ingest.columns import is_named_after
from ..ingest.fixes import Fixes, FixStore
from .calibration import INDOORS, Cleaning
from .cleaning import keep_inside, split_tracks
from .sightings import constant_runs, split_sightings

GRACE = 0.1  # Stray fixes do not end a halt until they last for this share of the shortest stay.


class Stays(NamedTuple):
    """The stays in order of time. Each array is (stays,)."""

    first: NDArray[np.int64]
    """The index of the stay's first fix."""
    last: NDArray[np.int64]
    seconds: NDArray[np.float64]
    silent: NDArray[np.bool_]
    """Whether it contains a gap that is itself long enough for a stay."""


def find_stays(time: NDArray, since: NDArray, stay: float) -> Stays:
    """Return the halts that last for over `stay` seconds. `since` is from `still_since`."""
    long = np.flatnonzero(time - time[since] > stay)
    last = long[np.diff(since[long], append=-1) != 0]
    first = since[last]
    gaps = np.cumsum(np.diff(time, prepend=0) > stay)
    return Stays(first, last, time[last] - time[first], gaps[last] > gaps[first])


@kernel
def still_since(
    fixes: Fixes, begins: NDArray, radius: float, resume_radius: float, stay: float
) -> NDArray:
    """Return for each fix the first fix of its halt, without looking ahead.

    A fix joins a halt if it is within `radius` of the halt's mean, or within `resume_radius` after
    a gap of over `stay` seconds.
    """
    since = np.empty(len(begins), dtype=np.int64)
    # Entry 0 is the current halt. Entry 1 is a candidate that began where the track strayed.
    first, last = np.zeros(2, np.int64), np.zeros(2, np.int64)
    x, y, count = np.zeros(2), np.zeros(2), np.zeros(2)
    for i in range(len(begins)):
        limit = resume_radius if fixes.time[i] - fixes.time[i - 1] > stay else radius
        if begins[i]:
            count[0] = count[1] = 0
        k = -1  # the entry that this fix joins
        for halt in (1, 0):
            is_near = (fixes.x[i] - x[halt]) ** 2 + (fixes.y[i] - y[halt]) ** 2 <= limit**2
            if count[halt] and is_near and fixes.floor[i] == fixes.floor[first[halt]]:
                k = halt
        if k < 0:
            k = 1 if count[0] else 0
            first[k], count[k], x[k], y[k] = i, 0, 0.0, 0.0
        last[k], count[k] = i, count[k] + 1
        x[k] += (fixes.x[i] - x[k]) / count[k]
        y[k] += (fixes.y[i] - y[k]) / count[k]
        since[i] = first[k]
        halt_seconds = fixes.time[last[0]] - fixes.time[first[0]]
        if k and fixes.time[i] - fixes.time[last[0]] <= min(halt_seconds, GRACE * stay):
            continue
        first[0], last[0], x[0], y[0], count[0] = first[k], last[k], x[k], y[k], count[k]
        count[1] = 0
    return since


EXAMINED_FIXES = 2_000_000
MIN_STOP = 300  # seconds
NIGHT, DAY = 6 * 3600, 20 * 3600  # seconds: the shortest overnight stop, and a track that has one
PARK_RADIUS = 15.0  # metres: the largest radius of a cart park
MIN_RETURNS = 4  # stops of one tag in the cart park
N_CANDIDATES = 200  # stops that are tried as the centre of the cart park


class LongStops(NamedTuple):
    """The stops of over `MIN_STOP` seconds. Each array is (stops,)."""

    track: NDArray
    position: NDArray
    """x + iy, or the number of a zone."""
    seconds: NDArray


def possibly_reused(store: FixStore) -> NDArray[np.bool_]:
    """Return whether each track is long enough to be parked, and not known to be a person's."""
    is_long = store.ended - store.began > 2000 * MIN_STOP  # two stops, in milliseconds
    if store.has_stays or (store.geographic and not _are_named_carts(store)):
        return np.zeros_like(is_long)
    if _are_named_carts(store) or store.people is None or "person" in store.spool.extras:
        return is_long
    is_tag = any(source.columns.person_is_tag for source in store.sources)
    return is_long & (is_tag | (store.people >= len(store.person_names)))


def suggest_idle(store: FixStore, fixes: Fixes, window: Box, cleaning: Cleaning) -> float | None:
    """Return a `split_idle=` that suits these fixes, in metres, or None if no tag looks parked."""
    stops, extent, total_seconds = _find_long_stops(store, fixes, window, cleaning)
    if not len(stops.track) or stops.seconds.sum() < total_seconds / 4:
        return None
    radius, are_carts = min(PARK_RADIUS, extent / 5), _are_named_carts(store)
    centres = stops.position[:: len(stops.position) // N_CANDIDATES + 1]
    is_near = np.abs(stops.position - centres[:, None]) <= radius
    in_park = is_near[park := is_near.sum(axis=1).argmax()]
    lasts_a_day = (store.ended - store.began)[stops.track] > 1000 * DAY
    has_nights = stops.seconds[(stops.seconds > NIGHT) & lasts_a_day].sum() > total_seconds / 10
    returns = np.median(np.unique(stops.track[in_park], return_counts=True)[1])
    is_shared = in_park.mean() >= 0.7 and not _have_own_positions(stops, in_park)
    if store.by_zone:
        # A zone is too coarse to tell a row of desks from a cart park, except by its name.
        are_carts |= "park" in store.floors[int(centres[park])].casefold().split()
    if are_carts:
        is_parked = has_nights or (in_park.mean() >= 0.5 and returns >= 2)
    elif store.by_zone:
        is_parked = has_nights and is_shared and returns >= MIN_RETURNS
    else:
        is_parked = extent < INDOORS and (has_nights or (is_shared and returns >= MIN_RETURNS))
    shortest = np.quantile(stops.seconds[in_park], 0.05)
    return float(np.clip(round(0.7 * shortest, -2), MIN_STOP, 3600)) if is_parked else None


def _are_named_carts(store: FixStore) -> bool:
    """Return whether the id column, or most of the ids, are named after carts."""
    column, ids = store.sources[0].columns.track, store.tracks[:100]
    are_ids_named = 2 * sum(is_named_after(name, "cart") for name in ids) > len(ids)
    return are_ids_named or bool(column and is_named_after(column, "cart"))


def _find_long_stops(
    store: FixStore, fixes: Fixes, window: Box, cleaning: Cleaning
) -> tuple[LongStops, float, float]:
    """Return the long stops, the longer side of the site, and the tracks' total seconds."""
    if store.by_zone:
        pieces = split_sightings(fixes, cleaning, Counter(), may_be_parked=False)
        first, seconds = constant_runs(pieces)
        stops = LongStops(pieces.fixes.track[first], pieces.fixes.floor[first], seconds)
        return LongStops._make(column[seconds > MIN_STOP] for column in stops), 0.0, seconds.sum()
    fixes, begins, *_ = split_tracks(*keep_inside(fixes, window, Counter()), cleaning, Counter())
    if not len(begins):
        return LongStops(*np.zeros((3, 0))), 0.0, 0.0
    radius = max(6 * cleaning.noise, 1.5 * cleaning.speed)
    since = still_since(fixes, begins, radius, max(radius, cleaning.resume_radius), MIN_STOP)
    first, last, seconds, _ = find_stays(fixes.time, since, MIN_STOP)
    middle = (first + last) // 2
    stops = LongStops(fixes.track[middle], fixes.x[middle] + 1j * fixes.y[middle], seconds)
    return stops, max(np.ptp(fixes.x), np.ptp(fixes.y)), np.diff(fixes.time)[~begins[1:]].sum()


def _have_own_positions(stops: LongStops, in_park: NDArray) -> bool:
    """Return whether each track returns to a position of its own, as people do to their desks."""
    same_track = np.diff(stops.track[in_park]) == 0
    if same_track.all() or not same_track.any():
        return False
    distances = np.abs(np.diff(stops.position[in_park]))
    return bool(np.median(distances[~same_track]) > 2 * np.median(distances[same_track]) + 0.5)
