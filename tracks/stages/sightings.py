"""Exports that name a zone and give no coordinates.

Some repeat the zone at a steady rate, and others have a row only when it changes. Either way a row
lasts until the next. Here a fix's `floor` numbers its whole cell.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ...core.errors import WayfoldError
from ..ingest.fixes import Fixes
from ..options import CleaningOptions
from .calibration import ABSENCE, NEVER, Cleaning
from .cleaning import GAP, Pieces

FLICKER = 3.0  # seconds in another zone, between two stays in the same
LONG_GAP, LONGEST_GAP = 4 * 3600.0, 14 * 86_400.0  # seconds: the bounds on a row's longest dwell
STEADY = 0.6  # the share of rows that repeat a zone. Rows for entries and exits give a half.


def sighting_scales(sample: Fixes, settings: CleaningOptions) -> Cleaning:
    for name in ("window", "noise", "max_speed"):
        if getattr(settings, name) is not None:
            raise WayfoldError(f"--{name.replace('_', '-')} needs coordinates. Drop it.")
    of_coordinates = dict.fromkeys(Cleaning.model_fields, 0) | {
        "speed": 1,
        "longest_silence": NEVER,
    }
    interval, max_gap = (1.0, ABSENCE) if len(sample.end) else _interval_and_gap(sample)
    own = {"interval": interval, "max_gap": settings.max_gap or max_gap}
    return Cleaning.model_validate(of_coordinates | own)


def _interval_and_gap(sample: Fixes) -> tuple[float, float]:
    steps = (np.diff(sample.track) == 0) & (np.diff(sample.time) > 0)
    seconds = np.diff(sample.time)[steps]
    # The lower quartile is a step within a trip, even where trips have only two rows.
    brief = np.quantile(seconds, 0.25, method="lower") if len(seconds) else 0
    longest = float(np.clip(20 * brief, LONG_GAP, LONGEST_GAP))
    within_trips = seconds <= longest
    interval = float(np.median(seconds[within_trips])) if within_trips.any() else 1.0
    repeats = (np.diff(sample.floor)[steps] == 0)[within_trips]
    is_steady = np.count_nonzero(repeats) > STEADY * len(repeats)
    return interval, max(10 * interval, 30) if is_steady else longest


def split_sightings(
    fixes: Fixes, cleaning: Cleaning, dropped: Counter[str], *, parks: bool
) -> Pieces:
    """One row for each time and no flicker. An added fix ends the last row of each piece.

    If tags may be parked, a long wait is left for that rule to find.
    """
    kept = _one_per_time(fixes)
    dropped["same_time"] += len(kept) - int(kept.sum())
    fixes, is_steady = fixes.select(kept), cleaning.max_gap < LONG_GAP
    begins, gaps = np.diff(fixes.track, prepend=-1) != 0, np.diff(fixes.time)
    if is_steady or not parks:
        is_absence = gaps > (NEVER if parks else LONG_GAP)
        begins[1:] |= (gaps > cleaning.max_gap) & (is_absence | (np.diff(fixes.floor) != 0))
    is_lone = begins & np.append(begins[1:], True)
    dropped["lone_fix"] += int(is_lone.sum())
    fixes, begins = fixes.select(~is_lone), begins[~is_lone]
    if cleaning.interval < FLICKER and is_steady:
        _steady(fixes, begins)

    lasts = np.flatnonzero(np.roll(begins, -1))
    room = np.where(np.diff(fixes.track, append=-1), np.inf, np.diff(fixes.time, append=0))[lasts]
    fixes = fixes.select(np.insert(np.arange(len(begins)), lasts + 1, lasts))
    rows = np.insert(np.ones(len(begins), np.int8), lasts + 1, 0)
    fixes.time[rows == 0] += np.minimum(cleaning.interval, room)
    begins = np.insert(begins, lasts + 1, False)
    return Pieces(fixes, begins, (begins * GAP).astype(np.int8), rows)


def runs(pieces: Pieces) -> tuple[NDArray, NDArray]:
    """The first fix of each run of fixes at the very same place, and its seconds."""
    fixes, moves = pieces.fixes, pieces.begins.copy()
    for column in fixes.x, fixes.y, fixes.floor:
        moves[1:] |= np.diff(column) != 0
    seconds = np.diff(fixes.time, append=0) * np.roll(pieces.lost == 0, -1)
    return (starts := np.flatnonzero(moves)), np.add.reduceat(seconds, starts)


@kernel
def _one_per_time(fixes: Fixes) -> NDArray:
    """Of rows with one time, the zone that the track is next seen in, or else a new one."""
    track, time, zone = fixes.track, fixes.time, fixes.floor
    kept, start, before = np.zeros(len(time), dtype=np.bool_), 0, -1
    while start < len(time):
        end = start + 1
        while end < len(time) and track[end] == track[start] and time[end] == time[start]:
            end += 1
        after = zone[end] if end < len(time) and track[end] == track[start] else -1
        before = before if start and track[start - 1] == track[start] else -1
        stays_on = end + 1 >= len(time) or time[end + 1] != time[end]  # the next row is no tie
        best, merit = start, -1
        for at in range(start, end):
            own = 2 * int(stays_on and zone[at] == after) + int(zone[at] != before)
            if own > merit:
                best, merit = at, own
        kept[best], before, start = True, zone[best], end
    return kept


@kernel
def _steady(fixes: Fixes, begins: NDArray) -> None:
    time, zone = fixes.time, fixes.floor
    for at in range(1, len(time)):
        back = at
        while back < len(time) and not begins[back] and time[back] - time[at] <= FLICKER:
            if zone[back] == zone[at - 1]:
                zone[at:back] = zone[at - 1]
                break
            back += 1
