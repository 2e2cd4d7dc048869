"""Stopping where cleaning would merge or discard so much that a source was probably misread."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import inlined, kernel
from ...core.errors import WayfoldError
from ..geometry.projection import Box
from ..ingest.fixes import Fixes, FixStore
from .calibration import Cleaning
from .tally import list_causes

# Dropping what is no real fix, and splitting a track where it cannot be followed.

LONGEST_SPIKE = 10  # fixes
GAP, JUMP, OUTSIDE, BETWEEN_STAYS, PARKED = range(1, 6)
LOST_TO = {
    GAP: "gap",
    JUMP: "impossible_speed",
    OUTSIDE: "outside_window",
    BETWEEN_STAYS: "between_stays",
    PARKED: "parked",
}


class Pieces(NamedTuple):
    """Clean fixes, with an entry for each in the other fields."""

    fixes: Fixes
    begins: NDArray[np.bool_]  # a piece of track
    lost: NDArray[np.int8]  # why the time since the fix before is nobody's dwell, or 0
    rows: NDArray[np.int8]  # 1, or 0 for a fix that was added to mark where a row ends


def is_inside(fixes: Fixes, window: Box) -> NDArray[np.bool_]:
    west, south, east, north = window
    return (fixes.x >= west) & (fixes.x <= east) & (fixes.y >= south) & (fixes.y <= north)


def keep_inside(fixes: Fixes, window: Box, dropped: Counter[str]) -> tuple[Fixes, NDArray]:
    """The fixes in the window, one per time, and the seconds seen outside just before each."""
    inside = is_inside(fixes, window)
    away = np.zeros(len(inside), dtype=np.float32)
    kept = _merge(fixes, inside, away)
    dropped["outside_window"] += len(inside) - int(inside.sum())
    dropped["same_time"] += int(inside.sum()) - kept
    return fixes.select(slice(kept)), away[:kept]


def split_tracks(fixes: Fixes, away: NDArray, cleaning: Cleaning, dropped: Counter[str]) -> Pieces:
    lost = np.zeros(len(away), dtype=np.int8)
    limits = cleaning.spike_speed, cleaning.max_speed, cleaning.max_gap, cleaning.resume_radius
    kept, spikes = _split(fixes, away, lost, 8 * cleaning.noise, *limits, cleaning.longest_silence)
    dropped["impossible_speed"] += spikes
    dropped["lone_fix"] += len(away) - kept - spikes
    return Pieces(fixes.select(slice(kept)), lost[:kept] > 0, lost[:kept], np.ones(kept, np.int8))


@kernel
def _merge(fixes: Fixes, inside: NDArray, away: NDArray) -> int:
    """Compacts `fixes` in place. Fixes with one time become their median."""
    kept, at, left_at, seconds_away = 0, 0, np.nan, 0.0
    while at < len(inside):
        end = at + 1
        while end < len(inside) and (fixes.track[end], fixes.time[end]) == (
            fixes.track[at],
            fixes.time[at],
        ):
            end += 1
        if end == at + 1 and inside[at]:
            _move(fixes, at, kept)
        elif inside[at:end].any():
            same = at + np.flatnonzero(inside[at:end])
            same = same[fixes.floor[same] == fixes.floor[same[0]]]
            x, y = np.median(fixes.x[same]), np.median(fixes.y[same])
            _move(fixes, same[0], kept)
            fixes.x[kept], fixes.y[kept] = x, y
        else:
            left_at = fixes.time[at] if np.isnan(left_at) else left_at
            seconds_away, at = fixes.time[at] - left_at, end
            continue
        away[kept] = seconds_away
        kept, at, left_at, seconds_away = kept + 1, end, np.nan, 0.0
    return kept


@kernel
def _split(
    fixes: Fixes,
    away: NDArray,
    lost: NDArray,
    slack: float,
    spike_speed: float,
    max_speed: float,
    max_gap: float,
    resume_radius: float,
    longest_silence: float,
) -> tuple[int, int]:
    """Compacts `fixes` in place. Returns how many are left, and how many were spikes."""
    kept = spikes = at = 0
    while at < len(away):
        last = kept - 1
        cause = GAP if kept == 0 or fixes.track[at] != fixes.track[last] else 0
        if not cause:
            seconds, metres = fixes.time[at] - fixes.time[last], _distance(fixes, last, at)
            if metres > slack + spike_speed * seconds:
                back = _way_back(fixes, last, at, slack, spike_speed)
                if back > at:
                    spikes, at = spikes + back - at, back
                    continue
            moved = metres > resume_radius or fixes.floor[at] != fixes.floor[last]
            if away[at] > max_gap:
                cause = OUTSIDE
            elif seconds > max_gap and (moved or seconds > longest_silence):
                cause = GAP
            elif metres > slack + max_speed * seconds:
                cause = JUMP
        if cause and kept and lost[last]:
            kept -= 1  # one fix has no duration
        _move(fixes, at, kept)
        lost[kept] = cause
        kept, at = kept + 1, at + 1
    return kept - (kept > 0 and lost[kept - 1] > 0), spikes


@inlined
def _way_back(fixes: Fixes, last: int, jump: int, slack: float, speed: float) -> int:
    """The fix at which the track jumps back toward `last`, or `jump` if it does not."""
    for back in range(jump + 1, min(jump + LONGEST_SPIKE + 1, len(fixes.time))):
        if fixes.track[back] != fixes.track[last]:
            break
        leap = _distance(fixes, back - 1, back)
        too_fast = leap > slack + speed * (fixes.time[back] - fixes.time[back - 1])
        if too_fast and _distance(fixes, last, back) < min(leap, _distance(fixes, last, jump)):
            return back
    return jump


@inlined
def _distance(fixes: Fixes, one: int, other: int) -> float:
    return np.sqrt((fixes.x[one] - fixes.x[other]) ** 2 + (fixes.y[one] - fixes.y[other]) ** 2)


@inlined
def _move(fixes: Fixes, source: int, target: int) -> None:
    fixes.track[target], fixes.time[target] = fixes.track[source], fixes.time[source]
    fixes.x[target], fixes.y[target] = fixes.x[source], fixes.y[source]
    fixes.floor[target] = fixes.floor[source]
    if len(fixes.person):
        fixes.person[target] = fixes.person[source]


MOST_APART = 0.2  # the share of fixes that may be far from the others of their track and time
MOST_UNUSABLE = 0.8  # the share of fixes that may be lone, or jumps
FEWEST_FIXES = 10  # to judge by
_REMEDY = (
    "If it holds several tracks, name what tells them apart with `id_column=`, `person_column=` or "
    "`recording_column=`, or add `ids='restart'` for several files."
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
        share, advice = np.mean(clashes), "Otherwise check `time_unit=` and `duration_unit=`."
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
        advice = "Otherwise export finer times, or give the sensor's `noise=`."
    if is_misread:
        raise WayfoldError(
            f"In {store.sources[0].name}, {share:.0%} of the rows put a track in two places at "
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
            f"({list_causes(unusable)}). Check that `id_column=` names tracks and not rows, and "
            "check `unit=`, `time_unit=` and `max_speed=`."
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
