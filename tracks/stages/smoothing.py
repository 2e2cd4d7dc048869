"""Removes sensor noise from a path, so that standing still covers no distance.

Fixes are first averaged over a second. Consecutive fixes that then stay near their own mean form a
cluster, and the path is redrawn in straight lines from one cluster's mean to the next. Data with no
measurable noise is left exactly as it is.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from .calibration import SMOOTHING_SECONDS, Cleaning, measure_noise, still_radius
from .stage import Pieces, StreamState

MIN_FIXES, MAX_FIXES = 100, 2000  # on which a piece's own noise is measured


@dataclass
class Smooth:
    """Smooths each piece in place, and passes on the (pieces,) radii of its clusters as well."""

    cleaning: Cleaning
    cell: float
    """The size of a cell, in metres."""

    def step(self, state: StreamState, pieces: Pieces) -> tuple[Pieces, NDArray]:
        fixes, cleaning, interval = pieces.fixes, self.cleaning, self.cleaning.interval
        edges = np.append(np.flatnonzero(pieces.begins), len(pieces.begins))
        radii = np.full(len(edges) - 1, cleaning.still_radius)
        for piece in np.flatnonzero(np.diff(edges) >= MIN_FIXES) if cleaning.per_track else ():
            start = edges[piece]
            sample = fixes.select(slice(start, min(edges[piece + 1], start + MAX_FIXES)))
            radius = still_radius(*measure_noise(sample, interval), interval, self.cell)
            if radius > max(3 * cleaning.still_radius, self.cell / 50):
                radii[piece] = radius  # This device is much noisier than the rest.
        _smooth_pieces(fixes.time, fixes.x, fixes.y, edges, radii, cleaning.speed)
        return pieces, radii


@kernel
def _smooth_pieces(
    time: NDArray, x: NDArray, y: NDArray, edges: NDArray, radii: NDArray, speed: float
) -> None:
    for piece in np.flatnonzero(radii):
        span = slice(edges[piece], edges[piece + 1])
        moving_average(time[span], x[span], SMOOTHING_SECONDS)
        moving_average(time[span], y[span], SMOOTHING_SECONDS)
        _redraw_through_clusters(time[span], x[span], y[span], radii[piece], speed)


@kernel
def moving_average(time: NDArray, values: NDArray, seconds: float) -> None:
    """Replace each value in place by the mean of those within `seconds` on either side."""
    offsets = values - values[0]
    origin, total, low, high, half_width = values[0], 0.0, 0, 0, seconds + 1e-6
    for i in range(len(time)):
        while high < len(time) and time[high] <= time[i] + half_width:
            total, high = total + offsets[high], high + 1
        while time[low] < time[i] - half_width:
            total, low = total - offsets[low], low + 1
        values[i] = origin + total / (high - low)


@kernel
def _redraw_through_clusters(
    time: NDArray, x: NDArray, y: NDArray, radius: float, speed: float
) -> None:
    """Move each fix in place to its cluster's mean, or onto the line between two such means."""
    start = redrawn = 0
    left_at, last_x, last_y = time[0], np.nan, np.nan
    while start < len(time):
        end, mean_x, mean_y = start + 1, x[start], y[start]
        while end < len(time):
            count = end - start
            # The factor allows for the uncertainty in the mean of a few fixes.
            if (x[end] - mean_x) ** 2 + (y[end] - mean_y) ** 2 > radius**2 * (1 + 1 / count):
                break
            mean_x += (x[end] - mean_x) / (count + 1)
            mean_y += (y[end] - mean_y) / (count + 1)
            end += 1
        # Someone who walks through a cluster is at its mean for an instant, not the whole time.
        approach = min(1.5 * radius / speed, (time[end - 1] - time[start]) / 2)
        arrives_at, leaves_at = time[start] + approach, time[end - 1] - approach
        is_passing = leaves_at <= arrives_at + 1e-9
        if start == 0:
            last_x, last_y = (x[0], y[0]) if is_passing else (mean_x, mean_y)
        while redrawn < end and time[redrawn] <= leaves_at + 1e-9:
            fraction = 1.0
            if time[redrawn] < arrives_at:
                fraction = (time[redrawn] - left_at) / (arrives_at - left_at)
            x[redrawn] = last_x + fraction * (mean_x - last_x)
            y[redrawn] = last_y + fraction * (mean_y - last_y)
            redrawn += 1
        left_at, last_x, last_y, start = leaves_at, mean_x, mean_y, end
    end_x, end_y = (x[-1], y[-1]) if is_passing else (last_x, last_y)
    for i in range(redrawn, len(time)):
        fraction = (time[i] - left_at) / (time[-1] - left_at)
        x[i], y[i] = last_x + fraction * (end_x - last_x), last_y + fraction * (end_y - last_y)
