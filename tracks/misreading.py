"""Stopping where cleaning would merge or discard so much that a source was probably misread."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ..errors import WayfoldError
from .calibration import Cleaning
from .cleaning import is_inside
from .fixes import Fixes, FixStore
from .tally import list_causes
from .window import Box

MOST_APART = 0.2  # the share of fixes that may be far from the others of their track and time
MOST_UNUSABLE = 0.8  # the share of fixes that may be lone, or jumps
FEWEST_FIXES = 10  # to judge by
_REMEDY = (
    "If it holds several tracks, name what tells them apart with --id-column, --person-column or "
    "--recording-column, or add --ids restart for several files."
)


def check_merging(
    store: FixStore, sample: Fixes, window: Box, cleaning: Cleaning, cell: float
) -> None:
    """The rows of one track and time must agree on where it was. `sample` is in metres."""
    if not store.by_zone:
        sample = sample.select(is_inside(sample, window))
    if len(sample.time) < FEWEST_FIXES:
        return
    same_track = np.diff(sample.track) == 0
    starts = np.flatnonzero(np.append(True, ~same_track | (np.diff(sample.time) != 0)))
    sizes = np.diff(starts, append=len(sample.time))
    if store.has_stays:
        quarter = (sample.end - sample.time) / 4
        clashes = same_track & (sample.end[:-1] - sample.time[1:] > quarter[:-1])
        if store.by_zone:  # one zone may lie within another, but cannot straddle its end
            clashes &= (np.diff(sample.floor) != 0) & (np.diff(sample.time) > 0)
            clashes &= np.diff(sample.end) > (sample.end - sample.time)[1:] / 10
        else:
            clashes &= np.hypot(np.diff(sample.x), np.diff(sample.y)) > cell
        share, advice = np.mean(clashes), "Otherwise check --time-unit and --duration-unit."
        is_misread = share > (MOST_APART if store.by_zone else 0.5)
    elif store.by_zone:
        # A log of entries and exits names two zones at a time too, but not the same two again.
        low, high = (it.reduceat(sample.floor, starts) for it in (np.minimum, np.maximum))
        repeats = (low != high) & (low == np.roll(low, 1)) & (high == np.roll(high, 1))
        share = sizes[repeats].sum() / sizes.sum()
        is_misread = share > 0.6 and _is_steady(sample.time[starts])
        advice = "Otherwise export one zone for each time."
    else:
        # Times that are rounded, and sensor noise, put the fixes of one time a little apart.
        reach = min(
            14 * cleaning.noise + 1.5 * cleaning.speed * cleaning.interval + cell / 4, 4 * cell
        )
        reach = reach if cleaning.per_track else max(reach, 14 * cleaning.noise)
        share = sizes[_spread(sample, starts) > reach].sum() / sizes.sum()
        is_misread = share > MOST_APART
        advice = "Otherwise export finer times, or give the sensor's --noise."
    if is_misread:
        raise WayfoldError(
            f"In {store.opened[0].name}, {share:.0%} of the rows put a track in two places at "
            f"once. {_REMEDY} {advice}"
        )


def check_discarding(store: FixStore, dropped: Mapping[str, int]) -> None:
    """A phone's gaps leave lone fixes too, so those count only if each track has one row."""
    fixes = int(store.sizes.sum())
    alone = 0 if store.has_stays else int(np.count_nonzero(store.sizes == 1))
    unusable = Counter(lone_fix=alone, impossible_speed=dropped.get("impossible_speed", 0))
    if fixes >= FEWEST_FIXES and (
        alone > MOST_UNUSABLE * fixes or unusable["impossible_speed"] > fixes / 3
    ):
        raise WayfoldError(
            f"The tracks are too short or too erratic: of {fixes:,} fixes, too many are unusable "
            f"({list_causes(unusable)}). Check that --id-column names tracks and not rows, and "
            "check --unit, --time-unit and --max-speed."
        )


def _is_steady(times: NDArray) -> bool:
    steps = np.diff(times)
    return bool(len(steps) and np.mean(np.abs(steps / np.median(steps) - 1) < 0.5) > 0.6)


def _spread(sample: Fixes, starts: NDArray) -> NDArray:
    """The diagonal of the box around the fixes from each start on."""
    x, y = (
        np.maximum.reduceat(axis, starts) - np.minimum.reduceat(axis, starts)
        for axis in (sample.x, sample.y)
    )
    return np.hypot(x, y)
