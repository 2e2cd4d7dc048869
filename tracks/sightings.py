"""Exports that name a zone and give no coordinates.

Some repeat the zone at a steady rate, and others have a row only when it changes. Either way a row
lasts until the next. Here a fix's `floor` numbers its whole cell.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from ..errors import WayfoldError
from .calibration import Cleaning
from .fixes import Fixes
from .settings import CleaningSettings

FLICKER = 3.0  # seconds in another zone, between two stays in the same
NO_GAP = 1e9  # seconds
STEADY = 0.6  # the share of rows that repeat a zone. Rows for entries and exits give a half.


def sighting_scales(sample: Fixes, settings: CleaningSettings) -> Cleaning:
    for name in ("window", "noise", "max_speed"):
        if getattr(settings, name) is not None:
            raise WayfoldError(f"--{name.replace('_', '-')} needs coordinates. Drop it.")
    steps = (np.diff(sample.track) == 0) & (np.diff(sample.time) > 0)
    interval = float(np.median(np.diff(sample.time)[steps])) if steps.any() else 1.0
    is_steady = np.count_nonzero(np.diff(sample.floor)[steps] == 0) > STEADY * steps.sum()
    of_coordinates = dict.fromkeys(Cleaning.model_fields, 0) | {"speed": 1}
    max_gap = settings.max_gap or (max(10 * interval, 30) if is_steady else NO_GAP)
    return Cleaning.model_validate(of_coordinates | {"interval": interval, "max_gap": max_gap})


def split_sightings(
    fixes: Fixes, cleaning: Cleaning, dropped: Counter[str]
) -> tuple[Fixes, NDArray[np.bool_]]:
    """One row for each time and no flicker, and which rows begin a piece of track."""
    kept = _one_per_time(fixes)
    dropped["same_time"] += len(kept) - int(kept.sum())
    fixes = fixes.select(kept)
    begins = np.diff(fixes.track, prepend=-1) != 0
    begins[1:] |= (np.diff(fixes.time) > cleaning.max_gap) & (np.diff(fixes.floor) != 0)
    is_lone = begins & np.append(begins[1:], True)
    dropped["lone_fix"] += int(is_lone.sum())
    fixes, begins = fixes.select(~is_lone), begins[~is_lone]
    if cleaning.interval < FLICKER and cleaning.max_gap < NO_GAP:
        _steady(fixes, begins)
    return fixes, begins


def stays(fixes: Fixes, begins: NDArray, interval: float) -> tuple[NDArray, NDArray]:
    """The first row of each stay in a zone, and its seconds. A piece's last row lasts as usual."""
    seconds = np.where(np.append(begins[1:], True), interval, np.diff(fixes.time, append=0))
    starts = np.flatnonzero(begins | (np.diff(fixes.floor, prepend=-1) != 0))
    return starts, np.add.reduceat(seconds, starts)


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
