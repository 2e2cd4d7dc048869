"""Stops a command if cleaning would merge or discard so much that the input was probably misread.

The usual causes are a wrong id column, which mixes several tracks into one, and a wrong unit.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ..geometry.projection import Box
from ..ingest.fixes import Fixes, FixStore
from .calibration import Cleaning
from .cleaning import is_inside
from .tally import list_causes

MAX_CONFLICTING = 0.2  # the share of rows that may put a track in two places at once
MAX_SINGLE_ROWS = 0.8  # the share of rows that may be the only one of their track
MIN_FIXES = 10  # With fewer, nothing is checked.


def check_merging(
    store: FixStore, sample: Fixes, window: Box, cleaning: Cleaning, cell: float
) -> None:
    """Raise if many rows with the same track and time disagree on where the track was.

    `sample` is in metres, and `cell` is the size of a cell.
    """
    if not store.by_zone:
        sample = sample.select(is_inside(sample, window))
    if len(sample.time) < MIN_FIXES:
        return
    same_track = np.diff(sample.track) == 0
    # The first row and the size of each group of rows with one track and time.
    starts = np.flatnonzero(np.append(True, ~same_track | (np.diff(sample.time) != 0)))
    sizes = np.diff(starts, append=len(sample.time))
    if store.has_stays:
        quarter = (sample.end - sample.time) / 4
        conflicts = same_track & (sample.end[:-1] - sample.time[1:] > quarter[:-1])
        if store.by_zone:  # A stay in one zone may lie within another, but not straddle its end.
            conflicts &= (np.diff(sample.floor) != 0) & (np.diff(sample.time) > 0)
            conflicts &= np.diff(sample.end) > (sample.end - sample.time)[1:] / 10
        else:
            conflicts &= np.hypot(np.diff(sample.x), np.diff(sample.y)) > cell
        share, advice = np.mean(conflicts), "Otherwise check `time_unit=` and `duration_unit=`."
        is_misread = share > (MAX_CONFLICTING if store.by_zone else 0.5)
    elif store.by_zone:
        # A log of entries and exits names two zones at a time too, but not the same two again.
        low, high = _group_ranges(sample.floor, starts)
        repeats = (low != high) & (low == np.roll(low, 1)) & (high == np.roll(high, 1))
        share = sizes[repeats].sum() / sizes.sum()
        is_misread = share > 0.6 and _has_steady_rate(sample.time[starts])
        advice = "Otherwise export one zone for each time."
    else:
        # Rounded times and sensor noise put the fixes of one time a little apart.
        noise = 14 * cleaning.noise
        tolerance = min(noise + 1.5 * cleaning.speed * cleaning.interval + cell / 4, 4 * cell)
        tolerance = tolerance if cleaning.per_track else max(tolerance, noise)
        west, east = _group_ranges(sample.x, starts)
        south, north = _group_ranges(sample.y, starts)
        share = sizes[np.hypot(east - west, north - south) > tolerance].sum() / sizes.sum()
        is_misread = share > MAX_CONFLICTING
        advice = "Otherwise export finer times, or give the sensor's `noise=`."
    if is_misread:
        raise WayfoldError(
            f"In {store.sources[0].name}, {share:.0%} of the rows put a track in two places at "
            "once. If it holds several tracks, name what tells them apart with `id_column=`, "
            "`person_column=` or `recording_column=`, or add `ids='restart'` for several files. "
            + advice
        )


def check_discarding(store: FixStore, dropped: Mapping[str, int]) -> None:
    """Raise if most tracks have a single row, or if over a third of the fixes are spikes.

    Other lone fixes do not count, since a phone's gaps leave many of those.
    """
    fixes, spikes = int(store.sizes.sum()), dropped.get("impossible_speed", 0)
    single = 0 if store.has_stays else int(np.count_nonzero(store.sizes == 1))
    if fixes >= MIN_FIXES and (single > MAX_SINGLE_ROWS * fixes or spikes > fixes / 3):
        causes = list_causes(Counter(lone_fix=single, impossible_speed=spikes))
        raise WayfoldError(
            f"The tracks are too short or too erratic: of {fixes:,} fixes, too many are unusable "
            f"({causes}). Check that `id_column=` names tracks and not rows, and "
            "check `unit=`, `time_unit=` and `max_speed=`."
        )


def _has_steady_rate(times: NDArray) -> bool:
    """Return whether most intervals are close to the median interval."""
    steps = np.diff(times)
    return bool(len(steps) and np.mean(np.abs(steps / np.median(steps) - 1) < 0.5) > 0.6)


def _group_ranges(values: NDArray, starts: NDArray) -> tuple[NDArray, NDArray]:
    """Return the minimum and the maximum of each group of values."""
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
