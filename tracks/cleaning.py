"""Dropping what is no real fix, and splitting a track where it cannot be followed."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import inlined, kernel
from .calibration import Cleaning
from .fixes import Fixes
from .window import Box

LONGEST_SPIKE = 10  # fixes


def keep_inside(fixes: Fixes, window: Box, dropped: Counter[str]) -> tuple[Fixes, NDArray]:
    """The fixes in the window, one per time, and the seconds seen outside just before each."""
    west, south, east, north = window
    inside = (fixes.x >= west) & (fixes.x <= east) & (fixes.y >= south) & (fixes.y <= north)
    away = np.zeros(len(inside), dtype=np.float32)
    kept = _merge(fixes, inside, away)
    dropped["outside_window"] += len(inside) - int(inside.sum())
    dropped["same_time"] += int(inside.sum()) - kept
    return fixes.select(slice(kept)), away[:kept]


def split_tracks(
    fixes: Fixes, away: NDArray, cleaning: Cleaning, dropped: Counter[str]
) -> tuple[Fixes, NDArray]:
    """The fixes that are left, and which of them begin a piece of track."""
    begins = np.zeros(len(away), dtype=np.bool_)
    limits = cleaning.spike_speed, cleaning.max_speed, cleaning.max_gap, cleaning.resume_radius
    kept, spikes = _split(fixes, away, begins, 8 * cleaning.noise, *limits)
    dropped["impossible_speed"] += spikes
    dropped["lone_fix"] += len(away) - kept - spikes
    return fixes.select(slice(kept)), begins[:kept]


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
    begins: NDArray,
    slack: float,
    spike_speed: float,
    max_speed: float,
    max_gap: float,
    resume_radius: float,
) -> tuple[int, int]:
    """Compacts `fixes` in place. Returns how many are left, and how many were spikes."""
    kept = spikes = at = 0
    while at < len(away):
        last = kept - 1
        begin = kept == 0 or fixes.track[at] != fixes.track[last]
        if not begin:
            seconds, metres = fixes.time[at] - fixes.time[last], _distance(fixes, last, at)
            if metres > slack + spike_speed * seconds:
                back = _way_back(fixes, last, at, slack, spike_speed)
                if back > at:
                    spikes, at = spikes + back - at, back
                    continue
            moved = metres > resume_radius or fixes.floor[at] != fixes.floor[last]
            begin = (
                metres > slack + max_speed * seconds
                or (seconds > max_gap and moved)
                or away[at] > max_gap
            )
        if begin and kept and begins[last]:
            kept -= 1  # one fix has no duration
        _move(fixes, at, kept)
        begins[kept] = begin
        kept, at = kept + 1, at + 1
    return kept - (kept > 0 and begins[kept - 1]), spikes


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
