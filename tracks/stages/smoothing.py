"""Removes sensor noise from a path: smoothing for visits, and a Kalman filter for `embed`.

Smoothing makes standing still cover no distance. Fixes are first averaged over a second.
Consecutive fixes that then stay near their own mean form a cluster, and the path is redrawn in
straight lines from one cluster's mean to the next. Data with no measurable noise is left exactly as
it is.

The Kalman filter is the constant-velocity one of the paper's appendix B, with real time steps. The
state is (x, v_x, y, v_y). The noise is estimated on a sample with pykalman. All the fixes are then
filtered by a numba kernel, which gives the same means as pykalman's filter.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from ...algorithms.kernels import inlined, kernel
from ...core.options import Options
from ..ingest.fixes import Fixes
from .calibration import SMOOTHING_SECONDS, Cleaning, measure_noise, still_radius
from .stage import Pieces, StreamState, piece_edges

MIN_FIXES, MAX_FIXES = 100, 2000  # on which a piece's own noise is measured
APPROACH = 1.5  # radii: how far someone walks in a cluster before they are at its mean
WAIT_SECONDS, WAIT_FIXES = 120.0, 100
"""After both, the way into an unfinished cluster is drawn, to its mean so far."""
NO_CLUSTER = (0.0, 0.0, 0.0, 0.0, np.nan, 0.0, 0.0)
"""A cluster's first time, size and mean, then when and where the previous one was left."""


@dataclass
class Smooth:
    """Smooths each piece in place, and passes on the (pieces,) radii of its clusters as well."""

    cleaning: Cleaning
    cell: float
    """The size of a cell, in metres."""

    def step(self, state: StreamState, pieces: Pieces) -> tuple[Pieces, NDArray]:
        fixes, cleaning = pieces.fixes, self.cleaning
        edges = piece_edges(pieces.begins)
        radii = np.full(len(edges) - 1, cleaning.still_radius)
        for piece in np.flatnonzero(np.diff(edges) >= MIN_FIXES) if cleaning.per_track else ():
            start = edges[piece]
            sample = fixes.select(slice(start, min(edges[piece + 1], start + MAX_FIXES)))
            radii[piece] = self.radius_for(sample)
        path, clusters = (fixes.time, fixes.x, fixes.y), np.tile(NO_CLUSTER, (len(radii), 1))
        seen, is_open = np.zeros(len(radii), int), np.zeros(len(radii), bool)
        average_pieces(path, edges, radii)
        redraw_pieces(path, edges, radii, cleaning.speed, clusters, seen, is_open)
        return pieces, radii

    def radius_for(self, sample: Fixes) -> float:
        """Return the usual radius, unless this device is much noisier than the rest."""
        usual, interval = self.cleaning.still_radius, self.cleaning.interval
        radius = still_radius(*measure_noise(sample, interval), interval, self.cell)
        return radius if radius > max(3 * usual, self.cell / 50) else usual


@kernel
def average_pieces(path: tuple, edges: NDArray, radii: NDArray) -> None:
    """Average the `path` (time, x and y) in place, within each piece whose radius is not 0."""
    time, x, y = path
    for piece in np.flatnonzero(radii):
        span = slice(edges[piece], edges[piece + 1])
        moving_average(time[span], x[span], SMOOTHING_SECONDS)
        moving_average(time[span], y[span], SMOOTHING_SECONDS)


@kernel
def redraw_pieces(
    path: tuple,
    edges: NDArray,
    radii: NDArray,
    speed: float,
    clusters: NDArray,
    seen: NDArray,
    is_open: NDArray,
) -> NDArray:
    """Redraw each piece whose radius is not 0, and return its first fix that is not redrawn yet.

    A piece `is_open` if more fixes will follow. `_redraw_through_clusters` explains the rest.
    """
    ends = edges[1:].copy()
    for i in np.flatnonzero(radii):
        span = slice(edges[i], edges[i + 1])
        piece = path[0][span], path[1][span], path[2][span]
        ends[i] = edges[i] + _redraw_through_clusters(
            piece, radii[i], speed, clusters[i], seen[i], not is_open[i]
        )
    return ends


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
    path: tuple, radius: float, speed: float, cluster: NDArray, seen: int, is_finished: bool
) -> int:
    """Move fixes in place to their cluster's mean, or onto the line between two such means.

    Returns how many of the `path` (time, x and y) were moved, which is all if it `is_finished`.
    Otherwise call again with the rest, of which `seen` is the length, followed by the new fixes.
    `cluster` keeps the state between such calls, and starts as `NO_CLUSTER`.
    """
    time, x, y = path
    began, count, mean_x, mean_y, left_at, last_x, last_y = cluster
    redrawn, is_passing, longest_approach = 0, False, APPROACH * radius / speed
    for end in range(seen, len(time) + is_finished):
        if count and end < len(time):
            # The factor allows for the uncertainty in the mean of a few fixes.
            squared_limit = radius**2 * (1 + 1 / count)
            if (x[end] - mean_x) ** 2 + (y[end] - mean_y) ** 2 <= squared_limit:
                mean_x += (x[end] - mean_x) / (count + 1)
                mean_y += (y[end] - mean_y) / (count + 1)
                count += 1
                continue
        if count:
            # Someone who walks through a cluster is at its mean for an instant, not the whole time.
            approach = min(longest_approach, (time[end - 1] - began) / 2)
            arrives_at, leaves_at = began + approach, time[end - 1] - approach
            is_passing = leaves_at <= arrives_at + 1e-9
            if np.isnan(left_at):  # This is the first cluster.
                left_at = began
                last_x, last_y = (x[0], y[0]) if is_passing else (mean_x, mean_y)
            way_in = (left_at, last_x, last_y), (arrives_at, mean_x, mean_y)
            redrawn = _draw_line(path, redrawn, leaves_at + 1e-9, *way_in)
            left_at, last_x, last_y = leaves_at, mean_x, mean_y
        if end < len(time):
            began, count, mean_x, mean_y = time[end], 1.0, x[end], y[end]
    if is_finished:
        finish = (time[-1], x[-1], y[-1]) if is_passing else (time[-1], last_x, last_y)
        return _draw_line(path, redrawn, np.inf, (left_at, last_x, last_y), finish)

    arrives_at = began + longest_approach
    is_long = time[-1] - began > WAIT_SECONDS + 2 * longest_approach and count >= WAIT_FIXES
    if is_long and time[redrawn] < arrives_at:
        if np.isnan(left_at):
            left_at, last_x, last_y = began, mean_x, mean_y
        way_in = (left_at, last_x, last_y), (arrives_at, mean_x, mean_y)
        until = min(time[np.searchsorted(time, arrives_at)], time[-2])
        redrawn = _draw_line(path, redrawn, until, *way_in)
    cluster[:] = began, count, mean_x, mean_y, left_at, last_x, last_y
    return redrawn


@inlined
def _draw_line(path: tuple, first: int, until: float, start: tuple, end: tuple) -> int:
    """Move the fixes from `first` up to a time onto a line, and return the next fix.

    `start` and `end` each have a time, x and y. Fixes after the end stay there.
    """
    time, x, y = path
    i = first
    while i < len(time) and time[i] <= until:
        fraction = (time[i] - start[0]) / (end[0] - start[0]) if time[i] < end[0] else 1.0
        x[i] = start[1] + fraction * (end[1] - start[1])
        y[i] = start[2] + fraction * (end[2] - start[2])
        i += 1
    return i


N_SNIPPETS, SNIPPET_FIXES = 24, 20  # the sample on which the noise is estimated
MIN_NOISE = 1e-3  # metres
OBSERVATION_MATRIX = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0]])  # equation 15


class MotionModel(Options):
    """The filter's parameters. The field names are part of the model file."""

    noise: float
    """The sensor's standard deviation on each axis, in metres."""
    agility: float
    """The process noise: the variance that velocity gains in a second, in m^2/s^3."""
    speed: float
    """The standard deviation of the velocity at a track's first fix."""


def kalman_filter(fixes: Fixes, begins: NDArray, motion: MotionModel) -> NDArray:
    """Return the (fixes, 4) filtered means. The filter starts afresh where `begins` is True."""
    return _filter(fixes, begins, motion.noise**2, motion.agility, motion.speed**2)


@kernel
def _filter(fixes: Fixes, begins: NDArray, r: float, q: float, initial_p_vv: float) -> NDArray:
    """Filter with measurement variance `r` and process noise `q`.

    Both axes have the same covariance of position and velocity, [[p_xx, p_xv], [p_xv, p_vv]].
    """
    means = np.empty((len(begins), 4))
    x = y = v_x = v_y = p_xx = p_xv = p_vv = 0.0
    for i in range(len(begins)):
        if begins[i]:
            x, y, v_x, v_y = fixes.x[i], fixes.y[i], 0.0, 0.0
            p_xx, p_xv, p_vv = r, 0.0, initial_p_vv
        else:  # Predict.
            dt = fixes.time[i] - fixes.time[i - 1]
            x, y = x + dt * v_x, y + dt * v_y
            p_xx += dt * (2 * p_xv + dt * p_vv) + q * dt**3 / 3
            p_xv += dt * p_vv + q * dt**2 / 2
            p_vv += q * dt
        # Update, with the Kalman gains of position and velocity.
        k_x, k_v = p_xx / (p_xx + r), p_xv / (p_xx + r)
        innovation_x, innovation_y = fixes.x[i] - x, fixes.y[i] - y
        x, y = x + k_x * innovation_x, y + k_x * innovation_y
        v_x, v_y = v_x + k_v * innovation_x, v_y + k_v * innovation_y
        p_xx, p_xv, p_vv = k_x * r, k_v * r, p_vv - k_v * p_xv
        means[i] = x, v_x, y, v_y
    return means


def estimate_motion(
    sample: Fixes, interval: float, speed: float, noise: float | None
) -> MotionModel:
    """Estimate the process noise, and the sensor's `noise` if it is None, by maximum likelihood.

    Only the ratio of the two needs a search: given that, their scale has a closed form.
    """
    starts = np.flatnonzero(sample.track[2:] == sample.track[:-2])
    if not len(starts):
        return MotionModel(noise=noise or MIN_NOISE, agility=speed**2 / interval, speed=speed)
    snippets = []
    for start in np.unique(starts[np.linspace(0, len(starts) - 1, N_SNIPPETS).astype(int)]):
        snippet = sample.select(slice(start, start + SNIPPET_FIXES))
        snippets.append(snippet.select(snippet.track == snippet.track[0]))
    # More noise would make the steps longer than they are. Larger errors are turns, trains or gaps.
    max_noise = np.median(np.hypot(np.diff(sample.x), np.diff(sample.y))[starts]) / 1.5
    tried = {}

    def negative_log_likelihood(log_ratio: float) -> float:
        ratio = np.exp(log_ratio) / interval**3
        squares, variances = np.hstack([_innovations(part, ratio, interval) for part in snippets])
        # The cap keeps an outlier from dominating.
        squares = np.minimum(squares / variances, 4 * np.quantile(squares / variances, 0.95))
        scale = max(min(squares.mean(), max_noise**2) if noise is None else noise**2, MIN_NOISE**2)
        tried[log_ratio] = MotionModel(noise=scale**0.5, agility=ratio * scale, speed=speed)
        return float(np.mean(np.log(scale * variances) + squares / scale))

    search = {"bounds": (-12, 8), "method": "bounded", "options": {"xatol": 0.7}}
    return tried[minimize_scalar(negative_log_likelihood, **search).x]


def pykalman_filter(fixes: Fixes, motion: MotionModel) -> tuple[NDArray, NDArray]:
    """Return pykalman's (fixes, 4) means and (fixes, 4, 4) covariances along one track."""
    from pykalman import KalmanFilter  # It is slow to import, and predictions do not need it.

    transitions, process_noise = _dynamics(np.diff(fixes.time), motion.agility)
    model = KalmanFilter(
        transition_matrices=transitions,
        transition_covariance=process_noise,
        observation_matrices=OBSERVATION_MATRIX,
        observation_covariance=motion.noise**2 * np.eye(2),
        initial_state_mean=[fixes.x[0], 0, fixes.y[0], 0],
        initial_state_covariance=np.diag([motion.noise**2, motion.speed**2] * 2),
    )
    return model.filter(np.column_stack([fixes.x, fixes.y]))


def _dynamics(seconds: NDArray, q: float) -> tuple[NDArray, NDArray]:
    """Return the (steps, 4, 4) transition matrices of equation 17, and the process covariances."""
    dt = seconds[:, None, None]
    transition = np.eye(2) + dt * [[0, 1], [0, 0]]
    process_noise = q * dt ** np.array([[3, 2], [2, 1]]) / [[3, 2], [2, 1]]
    return np.kron(np.eye(2), transition), np.kron(np.eye(2), process_noise)


def _innovations(fixes: Fixes, ratio: float, interval: float) -> NDArray:
    """Return (2, fixes - 2): the squared innovations per axis, and their variances if `r` is 1."""
    motion = MotionModel(noise=1, agility=ratio, speed=1e3 / interval)
    means, covariances = pykalman_filter(fixes, motion)
    transitions, process_noise = _dynamics(np.diff(fixes.time), ratio)
    predicted = (transitions @ means[:-1, :, None])[:, ::2, 0]
    squares = np.mean((np.column_stack([fixes.x, fixes.y])[1:] - predicted) ** 2, axis=1)
    variances = (transitions @ covariances[:-1] @ transitions.mT + process_noise)[:, 0, 0] + 1
    return np.array([squares, variances])[:, 1:]  # The first two fixes only set the velocity.
