"""The Kalman filter, against pykalman and on tracks from its own model."""

import numpy as np
import pytest
from pykalman import KalmanFilter
from scipy.linalg import block_diag

from wayfold.tracks.ingest.fixes import Fixes
from wayfold.tracks.stages.smoothing import MotionModel, estimate_motion, kalman_filter

MOTION = MotionModel(noise=3.0, agility=0.05, speed=1.5)


def matrices(seconds):
    transition = np.array([[1, seconds], [0, 1]])
    covariance = MOTION.agility * np.array(
        [[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]]
    )
    return block_diag(transition, transition), block_diag(covariance, covariance)


def sample_track(seconds, rng, track=0):
    """A track from the filter's own model, at the scale of UTM coordinates."""
    states = [np.array([500_000.0, 1, 4_000_000, -1])]
    for transition, covariance in map(matrices, seconds):
        states.append(transition @ states[-1] + np.linalg.cholesky(covariance) @ rng.normal(size=4))
    x, y = (np.array(states)[:, ::2] + rng.normal(0, MOTION.noise, (len(states), 2))).T.copy()
    zeros = np.zeros(len(x), np.int32)
    return Fixes(zeros + track, np.append(0, np.cumsum(seconds)), x, y, zeros)


@pytest.mark.parametrize("seed", range(3))
def test_the_filter_agrees_with_pykalman_on_uneven_steps_and_gaps(seed):
    rng = np.random.default_rng(seed)
    tracks = [sample_track(rng.choice([0.2, 1, 5, 300], 60), rng, track) for track in range(2)]
    expected = []
    for track in tracks:
        transitions, covariances = zip(*map(matrices, np.diff(track.time)), strict=True)
        oracle = KalmanFilter(
            np.array(transitions),
            np.eye(4)[::2],
            np.array(covariances),
            9 * np.eye(2),
            initial_state_mean=[track.x[0], 0, track.y[0], 0],
            initial_state_covariance=np.diag([9, 2.25, 9, 2.25]),
        )
        expected.append(oracle.filter(np.column_stack([track.x, track.y]))[0])
    both = Fixes(*map(np.concatenate, zip(*tracks, strict=True)))
    found = kalman_filter(both, both.time == 0, MOTION)
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=0, atol=1e-6)


def test_the_noise_of_a_known_model_is_recovered():
    rng = np.random.default_rng(0)
    found = estimate_motion(sample_track(rng.uniform(2, 6, 1_000), rng), 4, 1.5, None)
    assert found.noise == pytest.approx(MOTION.noise, rel=0.15)
    assert found.agility == pytest.approx(MOTION.agility, rel=0.5)
