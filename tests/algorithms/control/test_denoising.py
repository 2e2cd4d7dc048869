import numpy as np
import pytest

from wayfold.algorithms.control.denoising import are_noisy, denoised

KEYS = np.random.default_rng(0).integers(400, size=8_000)
KINDS = KEYS % 4
NOISE = np.random.default_rng(1).normal(0, 0.3, len(KEYS))
ERROR_OF_MEANS = 0.3 / np.sqrt(len(KEYS) / 400)


@pytest.mark.parametrize(
    ("true", "share"),
    [(KINDS == 1, 0.3), (KEYS == 7, 0.4), (np.sin(KEYS), 1.1)],
    ids=["by kind", "one prize", "all different"],
)
def test_it_beats_plain_means_where_rewards_are_alike_and_equals_them_elsewhere(true, share):
    assert are_noisy(true + NOISE, KEYS)
    errors = denoised(true + NOISE, KEYS, KINDS) - true
    assert np.sqrt(np.square(errors).mean()) < share * ERROR_OF_MEANS
    assert np.abs(errors).max() < 0.3


def test_a_replayed_step_counts_once():
    order = np.r_[np.arange(len(KEYS)), [NOISE.argmax()] * 500]
    repeated = denoised(NOISE[order], KEYS[order], KINDS[order])
    np.testing.assert_allclose(repeated[: len(KEYS)], denoised(NOISE, KEYS, KINDS))


@pytest.mark.parametrize(
    ("rewards", "keys"),
    [(np.sin(KEYS), KEYS), (NOISE, np.arange(len(KEYS))), (np.where(NOISE > 0.4, -100, 10), KEYS)],
    ids=["exact", "no step recurs", "a gamble"],
)
def test_other_rewards_are_left_as_they_are(rewards, keys):
    assert not are_noisy(rewards, keys)
