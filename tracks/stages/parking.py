"""Finds when a reused tag, such as a cart's, is parked between its trips.

A tag is parked while it keeps within a circle, or is silent, for at least `idle` seconds. Brief
strays from the circle are put down to the sensor. The kernels take one piece of track at a time, as
a `path` of three arrays: time, x and y.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import inlined, kernel
from ..ingest.fixes import Fixes
from .calibration import STILL_DEVIATIONS, Cleaning
from .lost_time import PARKED
from .sightings import constant_runs
from .smoothing import moving_average
from .stage import Pieces, StreamState, piece_edges

RADIUS_DEVIATIONS = 5  # The radius is at least this many standard deviations of the noise,
RADIUS_SECONDS = 1.5  # and at least the distance covered in these seconds at the brisk speed.
GRACE_SECONDS, GRACE_FIXES = 10.0, 2  # A stray from the circle counts only if it exceeds both.
NUDGE = 2.5  # radii. A parked tag that gets no further has made no trip.
MIN_WINDOWS, MIN_WINDOW_FIXES = 20, 10  # needed to measure drift


class Circle(NamedTuple):
    x: float
    y: float
    radius: float


@dataclass
class MarkParking:
    """Marks the parked fixes, and splits a track at each silence of over `idle` seconds."""

    idle: float
    radius: float
    cleaning: Cleaning
    is_exact: bool
    """Whether the rows are zones or stays, in which a standing tag does not move at all."""
    is_excerpt: bool = False
    """Whether the fixes are a few minutes of each tag's, so that parking may lie beyond them."""

    def step(self, state: StreamState, pieces: Pieces) -> Pieces:
        fixes, begins, lost, *_ = pieces
        if not len(begins):
            return pieces
        is_silent = np.diff(fixes.time, prepend=np.inf) > self.idle
        if self.is_exact:
            begins |= is_silent & (lost > 0)
            starts, seconds = constant_runs(pieces)
            parked = (seconds >= self.idle).repeat(np.diff(starts, append=len(begins)))
            return pieces._replace(parked=parked)
        edges = piece_edges(begins)
        silent_before = np.append(is_silent & (np.diff(fixes.track, prepend=-1) == 0), False)[edges]
        by_silence = silent_before[:-1] | silent_before[1:] | self.is_excerpt
        smoothed = _smoothed(fixes, edges, half_width := _half_width(self.cleaning))
        parked = _mark(smoothed, edges, by_silence, self.idle, self.radius, self.cleaning.speed)
        lost[is_silent & ~begins] = PARKED
        begins |= is_silent
        # Smoothing has blurred the moments of arriving and leaving, so widen parking by as much.
        return pieces._replace(parked=_averaged(fixes.time, parked, edges, half_width) > 0)


class DropParked:
    """Drops the parked fixes and the trips of a single fix. Each piece is then one trip."""

    def step(self, state: StreamState, pieces: Pieces) -> Pieces | None:
        begins, parked = pieces.trip_begins(), pieces.parked
        is_lone = begins & np.append(begins[1:] | parked[1:], True)
        state.dropped["lone_fix"] += int(is_lone.sum())
        trips, kept = pieces._replace(begins=begins), ~parked & ~is_lone
        if not kept.any():
            return None
        return trips if kept.all() else trips.select(kept)


def idle_radius(sample: Fixes, idle: float, cleaning: Cleaning, cell: float) -> float:
    """Choose a radius that allows for noise and drift, yet is soon crossed by a moving tag."""
    edges = piece_edges(np.diff(sample.track, prepend=-1) != 0)
    noise, half_width = cleaning.noise, _half_width(cleaning)
    if drift := _measure_drift(_smoothed(sample, edges, half_width), idle):
        noise = max(drift, noise / np.sqrt(1 + 2 * half_width / cleaning.interval))
    return float(max(RADIUS_DEVIATIONS * noise, RADIUS_SECONDS * cleaning.speed, cell / 10))


def _half_width(cleaning: Cleaning) -> float:
    """Return the seconds on each side over which to average the fixes, or 0 if noise is low.

    Without averaging, high noise would need so wide a circle that a slow shopper looked parked.
    """
    n_fixes = (RADIUS_DEVIATIONS * cleaning.noise / (RADIUS_SECONDS * cleaning.speed)) ** 2
    seconds = min((n_fixes - 1) / 2 * cleaning.interval, GRACE_SECONDS / 2)
    return seconds if seconds >= cleaning.interval else 0.0


def _smoothed(fixes: Fixes, edges: NDArray, half_width: float) -> Fixes:
    x, y = (_averaged(fixes.time, axis, edges, half_width) for axis in (fixes.x, fixes.y))
    return fixes._replace(x=x, y=y)


def _averaged(time: NDArray, values: NDArray, edges: NDArray, half_width: float) -> NDArray:
    """Return the moving average of `values` within each piece. `edges` bound the pieces."""
    values = values.astype(float, copy=half_width > 0)
    for start, end in pairwise(edges) if half_width else ():
        moving_average(time[start:end], values[start:end], half_width)
    return values


def _measure_drift(sample: Fixes, idle: float) -> float:
    """Return a parked tag's scatter over `idle` seconds, or 0 if the sample shows no parking.

    Slowly varying errors make this larger than the noise. Parking shows as a quarter of all such
    time windows having a similar scatter, far below that of the others.
    """
    begins = np.diff([sample.track, sample.time // idle], prepend=-1).any(axis=0)
    window = np.cumsum(begins) - 1
    counts = np.bincount(window)
    if np.count_nonzero(is_full := counts >= MIN_WINDOW_FIXES) < MIN_WINDOWS:
        return 0.0
    x, y = (axis - (np.bincount(window, axis) / counts)[window] for axis in (sample.x, sample.y))
    scatter = np.sqrt(np.bincount(window, x**2 + y**2) / (2 * counts))[is_full]
    lowest, quartile, highest = np.quantile(scatter, [0.05, 0.25, 0.99])
    return float(quartile) if quartile < min(1.4 * lowest, highest / 6) else 0.0


@kernel
def _mark(
    fixes: Fixes, edges: NDArray, by_silence: NDArray, idle: float, radius: float, speed: float
) -> NDArray:
    """Return the parked fixes. `by_silence` marks the pieces next to a silence that is parking."""
    parked = np.zeros(len(fixes.time), dtype=np.bool_)
    crossing = 2 * radius / speed  # seconds in which even a slow walker leaves the circle
    for piece in range(len(edges) - 1):
        span = slice(edges[piece], edges[piece + 1])
        path = fixes.time[span], fixes.x[span], fixes.y[span]
        if _mark_stops(path, idle, radius, crossing, parked[span]) or by_silence[piece]:
            _mark_ends(path, radius, GRACE_SECONDS + 2 * crossing, parked[span])
            _mark_nudges(path, radius, parked[span])
    return parked


@kernel
def _mark_stops(path: tuple, idle: float, radius: float, crossing: float, parked: NDArray) -> bool:
    """Mark each stop of at least `idle` seconds, and return whether there is any."""
    time, any_stop, start = path[0], False, 0
    while start < len(time):
        circle, last, scatter = _grow_circle(path, start, 1, radius)
        # A circle that began on the way in may have missed some of the stop, so extend it.
        if _duration(time, start, last) >= idle / 2:
            first, last = _extend(path, start, -1, circle, 0.0), _extend(path, last, 1, circle, 0.0)
            if _duration(time, first, last) >= idle:
                first = _extend(path, first, -1, circle, idle)
                last = _extend(path, last, 1, circle, idle)
                core = Circle(circle.x, circle.y, STILL_DEVIATIONS * scatter + 1e-6)
                arrival = _trim(path, first, last, core, crossing)
                parked[arrival : _trim(path, last, arrival, core, crossing) + 1] = any_stop = True
        start = last + 1
    return any_stop


@kernel
def _mark_ends(path: tuple, radius: float, min_seconds: float, parked: NDArray) -> None:
    """Mark shorter stops at the two ends of a piece, since they may have gone on unrecorded."""
    time = path[0]
    for end, direction in (0, 1), (len(time) - 1, -1):
        if not parked[end]:
            _, last, _ = _grow_circle(path, end, direction, radius)
            if abs(time[last] - time[end]) > min_seconds:
                parked[min(end, last) : max(end, last) + 1] = True


@kernel
def _mark_nudges(path: tuple, radius: float, parked: NDArray) -> None:
    """Mark each run of unparked fixes that stays within `NUDGE` radii of where it began."""
    start = 0
    while start < len(parked):
        end, has_left, circle = start, False, Circle(path[1][start], path[2][start], NUDGE * radius)
        while end < len(parked) and not parked[end]:
            end, has_left = end + 1, has_left or not _is_in(path, end, circle, 1.0)
        if not has_left:
            parked[start:end] = True
        start = end + 1


@inlined
def _grow_circle(
    path: tuple, start: int, direction: int, radius: float
) -> tuple[Circle, int, float]:
    """Follow the fixes from `start`, forwards or backwards, while they keep near their mean.

    Returns the circle about that mean, the last fix in it, and the fixes' standard deviation.
    """
    time, x, y = path
    circle, last, count, squares = Circle(x[start], y[start], radius), start, 1, 0.0
    for i in range(start + direction, len(time) if direction > 0 else -1, direction):
        if _is_in(path, i, circle, 1.0):
            dx, dy, count, last = x[i] - circle.x, y[i] - circle.y, count + 1, i
            circle = Circle(circle.x + dx / count, circle.y + dy / count, radius)
            squares += (dx**2 + dy**2) * (count - 1) / count
        elif _has_strayed(time, last, i):
            break
    return circle, last, np.sqrt(squares / (2 * count))


@inlined
def _extend(path: tuple, start: int, direction: int, circle: Circle, patience: float) -> int:
    """Return the furthest fix from `start`, forwards or backwards, that is still in the circle.

    A tag that strays less than `NUDGE` radii has `patience` seconds to come back.
    """
    time, last = path[0], start
    for i in range(start + direction, len(time) if direction > 0 else -1, direction):
        if _is_in(path, i, circle, 1.0):
            last = i
        elif _has_strayed(time, last, i) and (
            abs(time[i] - time[last]) > patience or not _is_in(path, i, circle, NUDGE)
        ):
            break
    return last


@inlined
def _trim(path: tuple, start: int, limit: int, core: Circle, seconds: float) -> int:
    """Return the first fix in `core` within `seconds` of `start`, toward `limit`, or else `start`.

    The walk between a circle's edge and its core belongs to the trip, and is no parking.
    """
    time, i, direction = path[0], start, 1 if limit > start else -1
    while i != limit and abs(time[i] - time[start]) <= seconds:
        if _is_in(path, i, core, 1.0):
            return i
        i += direction
    return start


@inlined
def _duration(time: NDArray, first: int, last: int) -> float:
    """Return the seconds from `first` to the fix after `last`: a parked tag may fall silent."""
    return time[min(last + 1, len(time) - 1)] - time[first]


@inlined
def _has_strayed(time: NDArray, last: int, i: int) -> bool:
    return abs(i - last) > GRACE_FIXES and abs(time[i] - time[last]) > GRACE_SECONDS


@inlined
def _is_in(path: tuple, i: int, circle: Circle, radii: float) -> bool:
    dx, dy = path[1][i] - circle.x, path[2][i] - circle.y
    return dx**2 + dy**2 <= (radii * circle.radius) ** 2
