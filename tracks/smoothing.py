"""Taking sensor noise out of a path, so that standing still covers no distance.

Fixes are averaged over a second. Those that then stay near their own mean are one *spot*, and the
path is redrawn from spot to spot. Data with no measurable noise is left exactly as it is.
"""

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from .calibration import SMOOTHING_SECONDS, Cleaning, measure_noise, still_radius
from .fixes import Fixes

OWN_NOISE_FROM = 100  # fixes


def denoise(fixes: Fixes, begins: NDArray, cleaning: Cleaning, cell: float) -> NDArray:
    """Smooth `fixes` in place. Returns the radius of a spot for each piece of track."""
    edges = np.append(np.flatnonzero(begins), len(begins))
    radii = np.full(len(edges) - 1, cleaning.still_radius)
    for piece in np.flatnonzero(np.diff(edges) >= OWN_NOISE_FROM) if cleaning.per_track else ():
        start = edges[piece]
        own = fixes.select(slice(start, min(edges[piece + 1], start + 2000)))
        radius = still_radius(*measure_noise(own, cleaning.interval), cleaning.interval, cell)
        if radius > max(3 * cleaning.still_radius, cell / 50):  # a much worse device than the rest
            radii[piece] = radius
    _smooth_pieces(fixes, edges, radii, cleaning.speed)
    return radii


@kernel
def _smooth_pieces(fixes: Fixes, edges: NDArray, radii: NDArray, speed: float) -> None:
    for piece in np.flatnonzero(radii):
        at = slice(edges[piece], edges[piece + 1])
        time, x, y = fixes.time[at], fixes.x[at], fixes.y[at]
        average(time, x, SMOOTHING_SECONDS)
        average(time, y, SMOOTHING_SECONDS)
        _join_spots(time, x, y, radii[piece], speed)


@kernel
def average(time: NDArray, values: NDArray, seconds: float) -> None:
    """In place, over so many seconds on each side."""
    raw = values - values[0]
    origin, total, low, high, reach = values[0], 0.0, 0, 0, seconds + 1e-6
    for at in range(len(time)):
        while high < len(time) and time[high] <= time[at] + reach:
            total, high = total + raw[high], high + 1
        while time[low] < time[at] - reach:
            total, low = total - raw[low], low + 1
        values[at] = origin + total / (high - low)


@kernel
def _join_spots(time: NDArray, x: NDArray, y: NDArray, radius: float, speed: float) -> None:
    start = drawn = 0
    left_at, last_x, last_y = time[0], np.nan, np.nan
    while start < len(time):
        end, mean_x, mean_y = start + 1, x[start], y[start]
        while end < len(time):
            count = end - start
            # The mean of a few fixes is itself unsure.
            if (x[end] - mean_x) ** 2 + (y[end] - mean_y) ** 2 > radius**2 * (1 + 1 / count):
                break
            mean_x += (x[end] - mean_x) / (count + 1)
            mean_y += (y[end] - mean_y) / (count + 1)
            end += 1
        # Someone who walks through a spot is at its centre for an instant, and not for all of it.
        approach = min(1.5 * radius / speed, (time[end - 1] - time[start]) / 2)
        arrived_at, leaves_at = time[start] + approach, time[end - 1] - approach
        if start == 0:
            passing = leaves_at <= arrived_at + 1e-9
            last_x, last_y = (x[0], y[0]) if passing else (mean_x, mean_y)
        while drawn < end and time[drawn] <= leaves_at + 1e-9:
            share = 1.0
            if time[drawn] < arrived_at:
                share = (time[drawn] - left_at) / (arrived_at - left_at)
            x[drawn] = last_x + share * (mean_x - last_x)
            y[drawn] = last_y + share * (mean_y - last_y)
            drawn += 1
        left_at, last_x, last_y, start = leaves_at, mean_x, mean_y, end
    end_x, end_y = (x[-1], y[-1]) if leaves_at <= arrived_at + 1e-9 else (last_x, last_y)
    for at in range(drawn, len(time)):
        share = (time[at] - left_at) / (time[-1] - left_at)
        x[at], y[at] = last_x + share * (end_x - last_x), last_y + share * (end_y - last_y)
