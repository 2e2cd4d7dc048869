import numpy as np
from gymnasium import spaces

from wayfold.algorithms.encoder.soft_bins import SoftBinCodec
from wayfold.algorithms.spaces import Layout

LINE = spaces.Box(-np.inf, np.inf, (1,))


def test_categories_are_one_hot_as_in_gymnasium():
    space = spaces.MultiDiscrete([3, 1, 4], seed=0)
    layout, samples = Layout.of(space), [space.sample() for _ in range(20)]
    result = SoftBinCodec.fit(space, layout.rows(samples[:1])).encode(layout.rows(samples))
    np.testing.assert_array_equal(result, [spaces.flatten(space, sample) for sample in samples])


def test_a_real_number_is_shared_between_its_nearest_bins():
    codec = SoftBinCodec.fit(LINE, np.float32([[0], [10], [40]]))
    np.testing.assert_allclose(codec.encode(np.float32([25])), [0, 0.5, 0.5, 0.25], atol=1e-6)
    np.testing.assert_allclose(codec.encode(np.float32([-1e9])), [1, 0, 0, -4])


def test_units_do_not_matter():
    metres = np.float32(np.random.default_rng(0).normal(size=(500, 1)))
    shifted = metres * 1_000 + 5_000
    result = [SoftBinCodec.fit(LINE, rows).encode(rows) for rows in (metres, shifted)]
    np.testing.assert_allclose(*result, atol=1e-4)


def test_constant_columns_leave_their_bins_to_the_one_with_close_values():
    space = spaces.Box(0, 255, (200,))
    rows = np.zeros((5, 200), np.float32)
    rows[:, 0] = 0, 1, 2, 5, 6
    codec = SoftBinCodec.fit(space, rows)
    np.testing.assert_allclose(codec.encode(rows)[:, :5], np.eye(5), atol=1e-6)


def test_wide_continuous_observations_keep_to_the_budget():
    rows = np.float32(np.random.default_rng(0).normal(size=(100, 128)))
    codec = SoftBinCodec.fit(spaces.Box(-9, 9, (128,)), rows)
    assert codec.size == 512 + 128  # The bins, and a scaled value for each column.
