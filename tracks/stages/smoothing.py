"""Appendix B's constant-velocity Kalman filter, in metres and with real time steps.

pykalman estimates the noise on a sample. The kernel then gives what pykalman's filter would.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from ...algorithms.kernels import kernel
from ...core.options import Options
from ..ingest.fixes import Fixes
from .calibration import SMOOTHING_SECONDS, Cleaning, measure_noise, still_radius

# Taking sensor noise out of a path, so that standing still covers no distance.
#
# Fixes are averaged over a second. Those that then stay near their own mean are one *spot*, and the
# path is redrawn from spot to spot. Data with no measurable noise is left exactly as it is.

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


SNIPPETS, SNIPPET_FIXES = 24, 20  # the sample that pykalman sees
LEAST_NOISE = 1e-3  # metres
OBSERVED = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0]])  # equation 15


class MotionModel(Options):
    noise: float
    """The sensor's standard deviation on each axis, in metres."""
    agility: float
    """The variance that velocity gains in a second, in square metres per cubed second."""
    speed: float
    """The standard deviation of the velocity at a track's first fix."""


def estimate_motion(
    sample: Fixes, interval: float, speed: float, noise: float | None
) -> MotionModel:
    """By maximum likelihood. Only the ratio of agility to noise needs a search."""
    starts = np.flatnonzero(sample.track[2:] == sample.track[:-2])
    if not len(starts):
        return MotionModel(noise=noise or LEAST_NOISE, agility=speed**2 / interval, speed=speed)
    snippets = []
    for start in np.unique(starts[np.linspace(0, len(starts) - 1, SNIPPETS).astype(int)]):
        snippet = sample.select(slice(start, start + SNIPPET_FIXES))
        snippets.append(snippet.select(snippet.track == snippet.track[0]))
    # Noise alone would make steps longer than this. Misses beyond it are turns, trains or gaps.
    most = np.median(np.hypot(np.diff(sample.x), np.diff(sample.y))[starts]) / 1.5
    found = {}

    def misfit(log_ratio: float) -> float:
        ratio = np.exp(log_ratio) / interval**3
        misses, variances = np.hstack([_innovations(one, ratio, interval) for one in snippets])
        # A wild fix counts as a large miss, and no more.
        squares = np.minimum(misses / variances, 4 * np.quantile(misses / variances, 0.95))
        scale = max(min(squares.mean(), most**2) if noise is None else noise**2, LEAST_NOISE**2)
        found[log_ratio] = MotionModel(noise=scale**0.5, agility=ratio * scale, speed=speed)
        return float(np.mean(np.log(scale * variances) + squares / scale))

    best = minimize_scalar(misfit, bounds=(-12, 8), method="bounded", options={"xatol": 0.7})
    return found[best.x]


def pykalman_filter(fixes: Fixes, motion: MotionModel) -> tuple[NDArray, NDArray]:
    """The means and covariances of x, its velocity, y and its velocity, along one track."""
    from pykalman import KalmanFilter  # slow to import, and a prediction does without

    moves, jolts = _dynamics(np.diff(fixes.time), motion.agility)
    model = KalmanFilter(
        transition_matrices=moves,
        transition_covariance=jolts,
        observation_matrices=OBSERVED,
        observation_covariance=motion.noise**2 * np.eye(2),
        initial_state_mean=[fixes.x[0], 0, fixes.y[0], 0],
        initial_state_covariance=np.diag([motion.noise**2, motion.speed**2] * 2),
    )
    return model.filter(np.column_stack([fixes.x, fixes.y]))


def kalman_filter(fixes: Fixes, begins: NDArray, motion: MotionModel) -> NDArray:
    """(fixes, 4): x, its velocity, y and its velocity, from the fixes so far."""
    return _filter(fixes, begins, motion.noise**2, motion.agility, motion.speed**2)


def _dynamics(seconds: NDArray, agility: float) -> tuple[NDArray, NDArray]:
    """Equation 17 for each real time step, and what random acceleration adds to it."""
    step = seconds[:, None, None]
    move = np.eye(2) + step * [[0, 1], [0, 0]]
    jolt = agility * step ** np.array([[3, 2], [2, 1]]) / [[3, 2], [2, 1]]
    return np.kron(np.eye(2), move), np.kron(np.eye(2), jolt)


def _innovations(fixes: Fixes, ratio: float, interval: float) -> NDArray:
    """Each forecast's squared miss on an axis, and its variance in units of the sensor's."""
    means, covariances = pykalman_filter(
        fixes, MotionModel(noise=1, agility=ratio, speed=1e3 / interval)
    )
    moves, jolts = _dynamics(np.diff(fixes.time), ratio)
    forecasts = (moves @ means[:-1, :, None])[:, ::2, 0]
    misses = np.mean((np.column_stack([fixes.x, fixes.y])[1:] - forecasts) ** 2, axis=1)
    variances = (moves @ covariances[:-1] @ moves.mT + jolts)[:, 0, 0] + 1
    return np.array([misses, variances])[:, 1:]  # two fixes set the velocity


@kernel
def _filter(fixes: Fixes, begins: NDArray, sensor: float, agility: float, unsure: float) -> NDArray:
    """Both axes share one covariance: `place`, `both` and `pace`."""
    states = np.empty((len(begins), 4))
    x = y = east = north = place = both = pace = 0.0
    for at in range(len(begins)):
        if begins[at]:
            x, y, east, north = fixes.x[at], fixes.y[at], 0.0, 0.0
            place, both, pace = sensor, 0.0, unsure
        else:
            step = fixes.time[at] - fixes.time[at - 1]
            x, y = x + step * east, y + step * north
            place += step * (2 * both + step * pace) + agility * step**3 / 3
            both += step * pace + agility * step**2 / 2
            pace += agility * step
        gain, pace_gain = place / (place + sensor), both / (place + sensor)
        miss_x, miss_y = fixes.x[at] - x, fixes.y[at] - y
        x, y = x + gain * miss_x, y + gain * miss_y
        east, north = east + pace_gain * miss_x, north + pace_gain * miss_y
        place, both, pace = gain * sensor, pace_gain * sensor, pace - pace_gain * both
        states[at] = x, east, y, north
    return states
