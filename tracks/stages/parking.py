"""Ending a trip where it leaves a place such as the tills."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import inlined, kernel
from ..ingest.fixes import Fixes
from .calibration import STILL_DEVIATIONS, Cleaning
from .smoothing import average

# Finding when a reused tag is parked: when it keeps near one point for long enough.

DEVIATIONS = 5  # of the sensor's noise, in a radius
STRIDE = 1.5  # seconds at a brisk speed: the least radius
GRACE_SECONDS, GRACE_FIXES = 10.0, 2  # so short a stray from a spot is the sensor's
NUDGE = 2.5  # radii. A parked tag that gets no further has made no trip.
FEWEST_WINDOWS, FEWEST_FIXES = 20, 10  # to measure drift


class Spot(NamedTuple):
    x: float
    y: float
    radius: float


def idle_radius(sample: Fixes, idle: float, cleaning: Cleaning, cell: float) -> float:
    """Wide enough for noise and for drift, yet soon crossed by someone who moves on."""
    edges = np.append(np.flatnonzero(np.diff(sample.track, prepend=-1)), len(sample.track))
    noise, reach = cleaning.noise, _blur(cleaning)
    if drift := _drift(_steadied(sample, edges, reach), idle):
        noise = max(drift, noise / np.sqrt(1 + 2 * reach / cleaning.interval))
    return float(max(DEVIATIONS * noise, STRIDE * cleaning.speed, cell / 10))


def _blur(cleaning: Cleaning) -> float:
    """Seconds to average on each side. In wide noise a slow shopper would pass for parked."""
    fixes = (DEVIATIONS * cleaning.noise / (STRIDE * cleaning.speed)) ** 2
    reach = min((fixes - 1) / 2 * cleaning.interval, GRACE_SECONDS / 2)
    return reach if reach >= cleaning.interval else 0.0


def _steadied(fixes: Fixes, edges: NDArray, reach: float) -> Fixes:
    x, y = (_averaged(fixes.time, axis, edges, reach) for axis in (fixes.x, fixes.y))
    return fixes._replace(x=x, y=y)


def _averaged(time: NDArray, values: NDArray, edges: NDArray, reach: float) -> NDArray:
    values = values.astype(float, copy=reach > 0)
    for start, end in pairwise(edges) if reach else ():
        average(time[start:end], values[start:end], reach)
    return values


def _drift(sample: Fixes, idle: float) -> float:
    """A parked tag's scatter over the idle time, which slow errors make more than its noise.

    Parking shows as a quarter of all such windows that scatter alike, and far less than others.
    """
    begins = np.diff([sample.track, sample.time // idle], prepend=-1).any(axis=0)
    window = np.cumsum(begins) - 1
    counts = np.bincount(window)
    if np.count_nonzero(full := counts >= FEWEST_FIXES) < FEWEST_WINDOWS:
        return 0.0
    squares = sum((it - (np.bincount(window, it) / counts)[window]) ** 2 for it in sample[2:4])
    scatter = np.sqrt(np.bincount(window, squares) / (2 * counts))[full]
    least, low, high = np.quantile(scatter, [0.05, 0.25, 0.99])
    return float(low) if low < min(1.4 * least, high / 6) else 0.0


def find_parked(
    fixes: Fixes, begins: NDArray, idle: float, radius: float, cleaning: Cleaning
) -> NDArray[np.bool_]:
    edges = np.append(np.flatnonzero(begins), len(begins))
    is_silent = (np.diff(fixes.time) > idle) & (np.diff(fixes.track) == 0)
    silent_before = np.concatenate([[False], is_silent, [False]])[edges]
    sleeps = silent_before[:-1] | silent_before[1:]
    steady = _steadied(fixes, edges, reach := _blur(cleaning))
    parked = _mark_pieces(steady, edges, sleeps, idle, radius, cleaning.speed)
    # Averaging has blurred the moments of arriving and leaving.
    return _averaged(fixes.time, parked, edges, reach) > 0


@kernel
def _mark_pieces(
    fixes: Fixes, edges: NDArray, sleeps: NDArray, idle: float, radius: float, speed: float
) -> NDArray:
    """`sleeps` marks the pieces that border on a long silence, which is parking too."""
    parked = np.zeros(len(fixes.time), dtype=np.bool_)
    crossing = 2 * radius / speed  # seconds in which even a slow walker leaves a spot
    for piece in range(len(edges) - 1):
        at = slice(edges[piece], edges[piece + 1])
        path, own = (fixes.time[at], fixes.x[at], fixes.y[at]), parked[at]
        if _mark(path, idle, radius, crossing, own) or sleeps[piece]:
            _mark_ends(path, radius, GRACE_SECONDS + 2 * crossing, own)
            _mark_nudges(path, radius, own)
    return parked


@kernel
def _mark(path: tuple, idle: float, radius: float, crossing: float, parked: NDArray) -> bool:
    time, found, start = path[0], False, 0
    while start < len(time):
        spot, last, scatter = _settle(path, start, 1, radius)
        # A spot that was begun on the way in may have missed some of the stay.
        if _lasted(time, start, last) >= idle / 2:
            first, last = _reach(path, start, -1, spot, 0.0), _reach(path, last, 1, spot, 0.0)
            if _lasted(time, first, last) >= idle:
                first, last = _reach(path, first, -1, spot, idle), _reach(path, last, 1, spot, idle)
                core = Spot(spot.x, spot.y, STILL_DEVIATIONS * scatter + 1e-6)
                arrived = _inward(path, first, last, core, crossing)
                parked[arrived : _inward(path, last, arrived, core, crossing) + 1] = found = True
        start = last + 1
    return found


@kernel
def _mark_ends(path: tuple, radius: float, least: float, parked: NDArray) -> None:
    """Parking that a recording begins or ends in may have gone on for any time."""
    time = path[0]
    for end, step in (0, 1), (len(time) - 1, -1):
        if not parked[end]:
            _, last, _ = _settle(path, end, step, radius)
            if abs(time[last] - time[end]) > least:
                parked[min(end, last) : max(end, last) + 1] = True


@kernel
def _mark_nudges(path: tuple, radius: float, parked: NDArray) -> None:
    start = 0
    while start < len(parked):
        end, left, spot = start, False, Spot(path[1][start], path[2][start], NUDGE * radius)
        while end < len(parked) and not parked[end]:
            end, left = end + 1, left or not _is_in(path, end, spot, 1.0)
        if not left:
            parked[start:end] = True
        start = end + 1


@inlined
def _settle(path: tuple, start: int, step: int, radius: float) -> tuple[Spot, int, float]:
    """The mean of the fixes that keep near it from `start` on, the last one, and their scatter."""
    time, x, y = path
    spot, last, count, squares, at = Spot(x[start], y[start], radius), start, 1, 0.0, start + step
    while 0 <= at < len(time):
        if _is_in(path, at, spot, 1.0):
            east, north, count, last = x[at] - spot.x, y[at] - spot.y, count + 1, at
            spot = Spot(spot.x + east / count, spot.y + north / count, radius)
            squares += (east**2 + north**2) * (count - 1) / count
        elif _has_strayed(time, last, at):
            break
        at += step
    return spot, last, np.sqrt(squares / (2 * count))


@inlined
def _reach(path: tuple, start: int, step: int, spot: Spot, patience: float) -> int:
    """The furthest fix in the spot. A tag that stays near has `patience` seconds to be back."""
    time, last, at = path[0], start, start + step
    while 0 <= at < len(time):
        if _is_in(path, at, spot, 1.0):
            last = at
        elif _has_strayed(time, last, at) and (
            abs(time[at] - time[last]) > patience or not _is_in(path, at, spot, NUDGE)
        ):
            break
        at += step
    return last


@inlined
def _inward(path: tuple, start: int, limit: int, core: Spot, seconds: float) -> int:
    """Gives the walk to or from the middle of a spot back to its trip."""
    time, at, step = path[0], start, 1 if limit > start else -1
    while at != limit and abs(time[at] - time[start]) <= seconds:
        if _is_in(path, at, core, 1.0):
            return at
        at += step
    return start


@inlined
def _lasted(time: NDArray, first: int, last: int) -> float:
    """Until the next fix, since a parked tag may fall silent."""
    return time[min(last + 1, len(time) - 1)] - time[first]


@inlined
def _has_strayed(time: NDArray, last: int, at: int) -> bool:
    return abs(at - last) > GRACE_FIXES and abs(time[at] - time[last]) > GRACE_SECONDS


@inlined
def _is_in(path: tuple, at: int, spot: Spot, radii: float) -> bool:
    return (path[1][at] - spot.x) ** 2 + (path[2][at] - spot.y) ** 2 <= (radii * spot.radius) ** 2


DETOUR_VISITS, DETOUR_SECONDS = 2, 60  # a way out and back within both is a change of till


def cut_at_end_zone(
    first: NDArray[np.bool_], is_end: NDArray[np.bool_], seconds: NDArray
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which visits begin a trip, and which belong to one. `first` marks the pieces of track.

    What follows an end and gets to no other, such as the way back to the cart park, is no trip.
    """
    begins = first | (is_end != np.roll(is_end, 1))
    starts, run_of = np.flatnonzero(begins), np.cumsum(begins) - 1
    follows_end = ~is_end[starts] & ~first[starts]
    returns = np.append(~first[starts[1:]], False)
    is_detour = np.bincount(run_of) <= DETOUR_VISITS
    is_detour &= np.bincount(run_of, seconds) < DETOUR_SECONDS
    return first | (begins & (follows_end & ~is_detour)[run_of]), (returns | ~follows_end)[run_of]
