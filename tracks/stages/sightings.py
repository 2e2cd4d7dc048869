"""Cleans sightings: rows that name a zone and have no coordinates.

Some exports repeat the zone at a steady rate, and others have a row only when the zone changes.
Either way a row lasts until the next one. In such data, `Fixes.floor` is the number of the zone.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ...core.errors import WayfoldError
from ..ingest.fixes import Fixes
from ..options import CleaningOptions
from .calibration import ABSENCE, NEVER, Cleaning
from .lost_time import GAP
from .stage import Pieces, StreamState

FLICKER = 3.0  # seconds in another zone, between two stays in the same one
LONG_GAP, MAX_LONG_GAP = 4 * 3600.0, 14 * 86_400.0  # seconds: bounds on a row's longest dwell
STEADY = 0.6  # the share of rows that repeat a zone. A log of entries and exits gives a half.


@dataclass
class SplitSightings:
    """Applies `split_sightings` to each batch."""

    cleaning: Cleaning
    may_be_parked: bool

    def step(self, state: StreamState, fixes: Fixes) -> Pieces:
        return split_sightings(fixes, self.cleaning, state.dropped, self.may_be_parked)


def split_sightings(
    fixes: Fixes, cleaning: Cleaning, dropped: Counter[str], may_be_parked: bool
) -> Pieces:
    """Keep one row for each time, remove flicker, and split the tracks at gaps.

    A fix is added after the last row of each piece, to mark where that row ends. If tags
    `may_be_parked`, a long wait is left for `MarkParking` to find.
    """
    kept = one_per_time(fixes)
    dropped["same_time"] += len(kept) - int(kept.sum())
    fixes, is_steady = fixes.select(kept), cleaning.max_gap < LONG_GAP
    begins, gaps = np.diff(fixes.track, prepend=-1) != 0, np.diff(fixes.time)
    if is_steady or not may_be_parked:
        is_absence = gaps > (NEVER if may_be_parked else LONG_GAP)
        begins[1:] |= (gaps > cleaning.max_gap) & (is_absence | (np.diff(fixes.floor) != 0))
    is_lone = begins & np.append(begins[1:], True)
    dropped["lone_fix"] += int(is_lone.sum())
    fixes, begins = fixes.select(~is_lone), begins[~is_lone]
    if cleaning.interval < FLICKER and is_steady:
        _remove_flicker(fixes, begins)

    # A piece's last row lasts for one usual interval, or until the next piece if that is less.
    lasts = np.flatnonzero(np.roll(begins, -1))
    to_next = np.where(np.diff(fixes.track, append=-1), np.inf, np.diff(fixes.time, append=0))
    fixes = fixes.select(np.insert(np.arange(len(begins)), lasts + 1, lasts))
    rows = np.insert(np.ones(len(begins), np.int8), lasts + 1, 0)
    fixes.time[rows == 0] += np.minimum(cleaning.interval, to_next[lasts])
    begins = np.insert(begins, lasts + 1, False)
    return Pieces(fixes, begins, (begins * GAP).astype(np.int8), rows, np.zeros_like(begins))


def calibrate_sightings(sample: Fixes, options: CleaningOptions) -> Cleaning:
    """Measure the interval and the gap. The other thresholds need coordinates, and go unused."""
    for name in ("window", "noise", "max_speed"):
        if getattr(options, name) is not None:
            raise WayfoldError(f"`{name}=` needs coordinates. Drop it.")
    unused = dict.fromkeys(Cleaning.model_fields, 0) | {"speed": 1, "longest_silence": NEVER}
    interval, max_gap = (1.0, ABSENCE) if len(sample.end) else _interval_and_gap(sample)
    measured = {"interval": interval, "max_gap": options.max_gap or max_gap}
    return Cleaning.model_validate(unused | measured)


def constant_runs(pieces: Pieces) -> tuple[NDArray, NDArray]:
    """Return the first fix and the seconds of each run of fixes at exactly the same position."""
    fixes, changes = pieces.fixes, pieces.begins.copy()
    for column in fixes.x, fixes.y, fixes.floor:
        changes[1:] |= np.diff(column) != 0
    seconds = np.diff(fixes.time, append=0) * np.roll(pieces.lost == 0, -1)
    return (starts := np.flatnonzero(changes)), np.add.reduceat(seconds, starts)


def _interval_and_gap(sample: Fixes) -> tuple[float, float]:
    """Return the median seconds between the rows of a trip, and the longest such interval."""
    steps = (np.diff(sample.track) == 0) & (np.diff(sample.time) > 0)
    seconds = np.diff(sample.time)[steps]
    # The lower quartile is a step within a trip, even where trips have only two rows.
    short_step = np.quantile(seconds, 0.25, method="lower") if len(seconds) else 0
    longest = float(np.clip(20 * short_step, LONG_GAP, MAX_LONG_GAP))
    within_trips = seconds <= longest
    interval = float(np.median(seconds[within_trips])) if within_trips.any() else 1.0
    repeats = (np.diff(sample.floor)[steps] == 0)[within_trips]
    is_steady = np.count_nonzero(repeats) > STEADY * len(repeats)
    return interval, max(10 * interval, 30) if is_steady else longest


@kernel
def one_per_time(fixes: Fixes) -> NDArray:
    """Return a mask that keeps one row for each track and time.

    It prefers the zone in which the track is seen next, and then a zone other than the previous.
    """
    track, time, zone = fixes.track, fixes.time, fixes.floor
    kept, start, previous = np.zeros(len(time), dtype=np.bool_), 0, -1
    while start < len(time):
        end = start + 1
        while end < len(time) and track[end] == track[start] and time[end] == time[start]:
            end += 1
        following = zone[end] if end < len(time) and track[end] == track[start] else -1
        previous = previous if start and track[start - 1] == track[start] else -1
        is_next_unique = end + 1 >= len(time) or time[end + 1] != time[end]
        best, best_score = start, -1
        for i in range(start, end):
            score = 2 * int(is_next_unique and zone[i] == following) + int(zone[i] != previous)
            if score > best_score:
                best, best_score = i, score
        kept[best], previous, start = True, zone[best], end
    return kept


@kernel
def _remove_flicker(fixes: Fixes, begins: NDArray) -> None:
    """Overwrite the zones of each excursion that returns within `FLICKER` seconds."""
    time, zone = fixes.time, fixes.floor
    for i in range(1, len(time)):
        back = i
        while back < len(time) and not begins[back] and time[back] - time[i] <= FLICKER:
            if zone[back] == zone[i - 1]:
                zone[i:back] = zone[i - 1]
                break
            back += 1
