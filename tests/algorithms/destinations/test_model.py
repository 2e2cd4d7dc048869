import numpy as np
import pytest
from scipy.optimize import minimize

from wayfold.algorithms.destinations.model import geometric_medians


@pytest.mark.parametrize("seed", range(3))
def test_the_forecast_has_the_least_expected_error(seed):
    rng = np.random.default_rng(seed)
    options, probabilities = rng.random((30, 3)) * [1, 1, 0], rng.dirichlet(np.ones(30))

    def expected(point):
        return probabilities @ np.linalg.norm(options[:, :2] - point[:2], axis=1)

    found = geometric_medians(options[:-1], options[-1:], probabilities[None])[0]
    assert expected(found) == pytest.approx(minimize(expected, [0.5, 0.5]).fun, rel=1e-3)


def test_a_forecast_keeps_to_the_likeliest_floor():
    candidates = np.array([[0.0, 0, 0], [1, 0, 1], [1, 0.01, 1]])
    found = geometric_medians(candidates, np.zeros((1, 3)), np.array([[0.4, 0.3, 0.3, 0]]))
    np.testing.assert_allclose(found, [[1, 0.005, 1]], atol=1e-3)
