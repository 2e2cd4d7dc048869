"""Recognises tags that are parked between trips, as carts are, when no option says so.

People stand still too. What marks a cart is its name, a night without moving in a building, or many
returns to a location that it shares with other tags.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..geometry.projection import Box
from ..ingest.columns import is_named_after
from ..ingest.fixes import Fixes, FixStore
from .calibration import INDOORS, Cleaning
from .cleaning import keep_inside, split_tracks
from .sightings import constant_runs, split_sightings
from .stay_points import find_stays, still_since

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
