"""Cleans fixes that have coordinates, and stops if that would merge or discard too many.

`KeepInWindow` drops the fixes outside the window and merges those with the same time.
`SplitTracks` then drops spikes (a few fixes that jump away and back), and splits a track at each
gap, jump or long excursion. Both compact the arrays in place, to save memory.

If too much would be merged or discarded, the input was probably misread. The usual causes are a
wrong id column, which mixes several tracks into one, and a wrong unit.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import inlined, kernel
from ...core.errors import WayfoldError
from ..geometry.window import Box, project
from ..ingest.fixes import Fixes, FixStore
from .calibration import Cleaning
from .lost_time import GAP, JUMP, OUTSIDE
from .stage import Pieces, StreamState
from .tally import list_causes

LONGEST_SPIKE = 10  # fixes


@dataclass
class ToMetres:
    """Projects latitude and longitude to metres."""

    crs: str | None

    def step(self, state: StreamState, fixes: Fixes) -> Fixes:
        return in_metres(fixes, self.crs)


@dataclass
class KeepInWindow:
    """Applies `keep_inside` to each batch."""

    window: Box

    def step(self, state: StreamState, fixes: Fixes) -> tuple[Fixes, NDArray]:
        fixes, away = keep_inside(fixes, self.window, state.dropped)
        state.lost_time.record_inside(fixes)
        return fixes, away


@dataclass
class SplitTracks:
    """Applies `split_tracks` to each batch."""

    cleaning: Cleaning

    def step(self, state: StreamState, inside: tuple[Fixes, NDArray]) -> Pieces:
        return split_tracks(*inside, self.cleaning, state.dropped)


def in_metres(fixes: Fixes, crs: str | None) -> Fixes:
    """Return the fixes projected to `crs`. With None, they are in metres already."""
    x, y = project(crs, fixes.x, fixes.y)
    return fixes._replace(x=x, y=y)


def is_inside(fixes: Fixes, window: Box) -> NDArray[np.bool_]:
    """Return whether each fix is in the window or on its edge."""
    west, south, east, north = window
    return (fixes.x >= west) & (fixes.x <= east) & (fixes.y >= south) & (fixes.y <= north)


def keep_inside(fixes: Fixes, window: Box, dropped: Counter[str]) -> tuple[Fixes, NDArray]:
    """Keep the fixes in the window, one for each track and time. This overwrites `fixes`.

    Also returns, for each kept fix, the seconds that the track was seen outside just before it.
    """
    inside = is_inside(fixes, window)
    away = np.zeros(len(inside), dtype=np.float32)
    kept = _merge_inside(fixes, inside, away)
    dropped["outside_window"] += len(inside) - int(inside.sum())
    dropped["same_time"] += int(inside.sum()) - kept
    return fixes.select(slice(kept)), away[:kept]


def split_tracks(fixes: Fixes, away: NDArray, cleaning: Cleaning, dropped: Counter[str]) -> Pieces:
    """Drop spikes and lone fixes, and split the tracks into pieces. This overwrites `fixes`.

    `fixes` and `away` are what `keep_inside` returns.
    """
    lost = np.zeros(len(away), dtype=np.int8)
    speed_limits = cleaning.noise_margin, cleaning.spike_speed, cleaning.max_speed
    gap_limits = cleaning.max_gap, cleaning.resume_radius, cleaning.longest_silence
    kept, spikes = _split(fixes, away, lost, speed_limits, gap_limits)
    dropped["impossible_speed"] += spikes
    dropped["lone_fix"] += len(away) - kept - spikes
    fixes, lost = fixes.select(slice(kept)), lost[:kept]
    return Pieces(fixes, lost > 0, lost, np.ones(kept, np.int8), np.zeros(kept, bool))


@kernel
def _merge_inside(fixes: Fixes, inside: NDArray, away: NDArray) -> int:
    """Compact `fixes` and fill in `away`, and return how many fixes are kept.

    Fixes with the same track and time become their median.
    """
    track, time = fixes.track, fixes.time
    kept, i, left_at, seconds_away, previous_track = 0, 0, np.nan, 0.0, -1
    while i < len(inside):
        if track[i] != previous_track:
            left_at, seconds_away = np.nan, 0.0
        end, previous_track = i + 1, track[i]
        while end < len(inside) and (track[end], time[end]) == (track[i], time[i]):
            end += 1
        if end == i + 1 and inside[i]:
            _copy_fix(fixes, i, kept)
        elif inside[i:end].any():
            same = i + np.flatnonzero(inside[i:end])
            same = same[fixes.floor[same] == fixes.floor[same[0]]]
            x, y = np.median(fixes.x[same]), np.median(fixes.y[same])
            _copy_fix(fixes, same[0], kept)
            fixes.x[kept], fixes.y[kept] = x, y
        else:
            left_at = time[i] if np.isnan(left_at) else left_at
            seconds_away, i = time[i] - left_at, end
            continue
        away[kept] = seconds_away
        kept, i, left_at, seconds_away = kept + 1, end, np.nan, 0.0
    return kept


@kernel
def _split(
    fixes: Fixes, away: NDArray, lost: NDArray, speed_limits: tuple, gap_limits: tuple
) -> tuple[int, int]:
    """Compact `fixes` and fill in `lost`. Return how many fixes are kept, and how many spiked."""
    noise_margin, spike_speed, max_speed = speed_limits
    max_gap, resume_radius, longest_silence = gap_limits
    kept = spikes = i = 0
    while i < len(away):
        last = kept - 1
        cause = GAP if kept == 0 or fixes.track[i] != fixes.track[last] else 0
        if not cause:
            seconds, metres = fixes.time[i] - fixes.time[last], _distance(fixes, last, i)
            if metres > noise_margin + spike_speed * seconds:
                back = _end_of_spike(fixes, last, i, noise_margin, spike_speed)
                if back > i:
                    spikes, i = spikes + back - i, back
                    continue
            moved = metres > resume_radius or fixes.floor[i] != fixes.floor[last]
            if away[i] > max_gap:
                cause = OUTSIDE
            elif seconds > max_gap and (moved or seconds > longest_silence):
                cause = GAP
            elif metres > noise_margin + max_speed * seconds:
                cause = JUMP
        if cause and kept and lost[last]:
            kept -= 1  # The previous piece is a single fix, which has no duration.
        _copy_fix(fixes, i, kept)
        lost[kept] = cause
        kept, i = kept + 1, i + 1
    return kept - (kept > 0 and lost[kept - 1] > 0), spikes


@inlined
def _end_of_spike(fixes: Fixes, last: int, jump: int, margin: float, speed: float) -> int:
    """Return the fix at which the track jumps back toward fix `last`, or `jump` if it does not."""
    for back in range(jump + 1, min(jump + LONGEST_SPIKE + 1, len(fixes.time))):
        if fixes.track[back] != fixes.track[last]:
            break
        metres = _distance(fixes, back - 1, back)
        too_fast = metres > margin + speed * (fixes.time[back] - fixes.time[back - 1])
        if too_fast and _distance(fixes, last, back) < min(metres, _distance(fixes, last, jump)):
            return back
    return jump


@inlined
def _distance(fixes: Fixes, i: int, j: int) -> float:
    return np.sqrt((fixes.x[i] - fixes.x[j]) ** 2 + (fixes.y[i] - fixes.y[j]) ** 2)


@inlined
def _copy_fix(fixes: Fixes, source: int, target: int) -> None:
    fixes.track[target], fixes.time[target] = fixes.track[source], fixes.time[source]
    fixes.x[target], fixes.y[target] = fixes.x[source], fixes.y[source]
    fixes.floor[target] = fixes.floor[source]
    if len(fixes.person):
        fixes.person[target] = fixes.person[source]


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
        steps, is_misread = np.diff(sample.time[starts]), False
        if share > 0.6 and len(steps):  # and the rate is steady: most steps are near the median
            is_misread = np.mean(np.abs(steps / np.median(steps) - 1) < 0.5) > 0.6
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


def _group_ranges(values: NDArray, starts: NDArray) -> tuple[NDArray, NDArray]:
    """Return the minimum and the maximum of each group of values."""
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
