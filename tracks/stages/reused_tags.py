"""Recognising tags that are parked between trips, as carts are, when no flag says so.

People stand still too. What marks a cart is its name, a night without moving in a building, or many
returns to a place that is not its own.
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
from .sightings import runs, split_sightings
from .stays import find_stays, still_since

EXAMINED = 2_000_000  # fixes
LEAST_STOP = 300  # seconds
NIGHT, DAY = 6 * 3600, 20 * 3600  # the least seconds of a stop, and of the track that has it
PARK = 15.0  # metres: the largest radius of a place where tags are parked
RETURNS = 4  # stops of one tag at that place
CANDIDATES = 200  # stops that are tried as its middle


class LongStops(NamedTuple):
    track: NDArray
    place: NDArray  # x + iy, or the number of a zone
    seconds: NDArray


def possibly_reused(store: FixStore) -> NDArray[np.bool_]:
    """The tracks that are long enough, and not known to be a person's."""
    is_long = store.ended - store.began > 2000 * LEAST_STOP
    if store.has_stays or (store.geographic and not _are_carts(store)):
        return np.zeros_like(is_long)
    if _are_carts(store) or store.people is None or "person" in store.spool.extras:
        return is_long
    is_tag = any(opened.columns.person_is_tag for opened in store.sources)
    return is_long & (is_tag | (store.people >= len(store.person_names)))


def parking_seconds(store: FixStore, fixes: Fixes, window: Box, cleaning: Cleaning) -> float | None:
    """A `split_idle=` that suits these fixes, which are in metres, if their tags are parked."""
    stops, extent, seconds = _stops(store, fixes, window, cleaning)
    if not len(stops.track) or stops.seconds.sum() < seconds / 4:
        return None
    radius, are_carts = min(PARK, extent / 5), _are_carts(store)
    middles = stops.place[:: len(stops.place) // CANDIDATES + 1]
    is_near = np.abs(stops.place - middles[:, None]) <= radius
    at_park = is_near[park := is_near.sum(axis=1).argmax()]
    lasts_a_day = (store.ended - store.began)[stops.track] > 1000 * DAY
    has_nights = stops.seconds[(stops.seconds > NIGHT) & lasts_a_day].sum() > seconds / 10
    returns = np.median(np.unique(stops.track[at_park], return_counts=True)[1])
    is_shared = at_park.mean() >= 0.7 and not _has_own_spots(stops, at_park)
    if store.by_zone:
        # A zone is too coarse to tell a row of desks from a cart park.
        are_carts |= "park" in store.floors[int(middles[park])].casefold().split()
    if are_carts:
        is_parked = has_nights or (at_park.mean() >= 0.5 and returns >= 2)
    elif store.by_zone:
        is_parked = has_nights and is_shared and returns >= RETURNS
    else:
        is_parked = extent < INDOORS and (has_nights or (is_shared and returns >= RETURNS))
    shortest = np.quantile(stops.seconds[at_park], 0.05)
    return float(np.clip(round(0.7 * shortest, -2), LEAST_STOP, 3600)) if is_parked else None


def _are_carts(store: FixStore) -> bool:
    column, ids = store.sources[0].columns.track, store.tracks[:100]
    is_named = 2 * sum(is_named_after(name, "cart") for name in ids) > len(ids)
    return is_named or bool(column and is_named_after(column, "cart"))


def _stops(
    store: FixStore, fixes: Fixes, window: Box, cleaning: Cleaning
) -> tuple[LongStops, float, float]:
    """The long stops, the longer side of the site, and the seconds in all."""
    if store.by_zone:
        pieces = split_sightings(fixes, cleaning, Counter(), parks=False)
        first, seconds = runs(pieces)
        stops = LongStops(pieces.fixes.track[first], pieces.fixes.floor[first], seconds)
        return LongStops._make(it[seconds > LEAST_STOP] for it in stops), 0.0, seconds.sum()
    fixes, begins, *_ = split_tracks(*keep_inside(fixes, window, Counter()), cleaning, Counter())
    if not len(begins):
        return LongStops(*np.zeros((3, 0))), 0.0, 0.0
    radius = max(6 * cleaning.noise, 1.5 * cleaning.speed)
    since = still_since(fixes, begins, radius, max(radius, cleaning.resume_radius), LEAST_STOP)
    first, last, seconds, _ = find_stays(fixes.time, since, LEAST_STOP)
    middle = (first + last) // 2
    stops = LongStops(fixes.track[middle], fixes.x[middle] + 1j * fixes.y[middle], seconds)
    return stops, max(np.ptp(fixes.x), np.ptp(fixes.y)), np.diff(fixes.time)[~begins[1:]].sum()


def _has_own_spots(stops: LongStops, at_park: NDArray) -> bool:
    """Whether each track returns to a spot of its own, as people do to their desks."""
    track, place = stops.track[at_park], stops.place[at_park]
    same = np.diff(track) == 0
    if same.all() or not same.any():
        return False
    moves = np.abs(np.diff(place))
    return bool(np.median(moves[~same]) > 2 * np.median(moves[same]) + 0.5)
