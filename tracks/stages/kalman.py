"""The constant-velocity Kalman filter of the paper's appendix B, in metres and real time steps.

The state is (x, v_x, y, v_y). The noise is estimated on a sample with pykalman. All the fixes are
then filtered by a numba kernel, which gives the same means as pykalman's filter.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from ...algorithms.kernels import kernel
from ...core.options import Options
from ..ingest.fixes import Fixes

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
