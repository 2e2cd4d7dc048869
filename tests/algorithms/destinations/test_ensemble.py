import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from wayfold.algorithms.destinations.batches import BatchRules, TrackExpert, draw_approaches
from wayfold.algorithms.destinations.evaluation import HELD_OUT, deal_folds
from wayfold.algorithms.destinations.landmarks import find_landmarks
from wayfold.algorithms.destinations.model import Ensemble, medians
from wayfold.algorithms.destinations.steps import Steps, Trips
from wayfold.algorithms.phmm.sequences import Scaling

RULES = BatchRules(stops=5, approaches=8, separation=0.2, vicinity=0.05)


def straight_trips(tracks, legs, rng):
    """Each leg takes ten steps to a random point of the unit square."""
    goals = (rng.random((tracks * legs, 3)) * [1, 1, 0]).repeat(10, axis=0)
    progress = np.tile(np.linspace(0, 1, 10), tracks * legs)
    begins, never = np.arange(len(goals)) % (10 * legs) == 0, np.zeros(len(goals), dtype=bool)
    steps = Steps(goals * progress[:, None], rng.random((len(goals), 1)), never, begins)
    return Trips(steps, goals, never, progress, np.ones(len(goals)))


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_has_distant_stops_and_approaches_to_each(seed):
    rng = np.random.default_rng(seed)
    goals = rng.random((500, 3)) * [1, 1, 0]
    groups = goals[draw_approaches(goals, RULES, rng)]
    assert groups.shape == (5, 8, 3)
    for at, group in enumerate(groups):
        assert cdist(group, group).max() <= 2 * RULES.vicinity
        others = np.delete(groups, at, axis=0).reshape(-1, 3)
        assert cdist(group, others).min() >= RULES.separation - 2 * RULES.vicinity


@pytest.mark.parametrize(("tracks", "legs"), [(30, 1), (2, 15)])
def test_batches_teach_nothing_of_what_is_held_out(tracks, legs):
    rng = np.random.default_rng(0)
    trips = straight_trips(tracks, legs, rng)
    folds = deal_folds(trips, 0.2, 4, rng)
    assert np.mean(folds == HELD_OUT) == 0.2
    blank = Ensemble(find_landmarks(trips, 1, False, rng), Scaling.of(trips.steps.motion), False)
    secret = blank.atlas.local(trips.goals[folds == HELD_OUT])

    def nearest(hidden):
        batches = TrackExpert(trips, folds, blank, RULES).draw(hidden, 5, rng)
        taught = [it.goals[it.weights > 0] for it in batches]
        taught += [it.goals.reshape(-1, 3)[it.approaches.ravel()] for it in batches]
        return cdist(np.concatenate(taught), secret).min()

    assert nearest([]) < 1e-6 < nearest([HELD_OUT])


@pytest.mark.parametrize("seed", range(3))
def test_the_forecast_has_the_least_expected_error(seed):
    rng = np.random.default_rng(seed)
    options, chances = rng.random((30, 3)) * [1, 1, 0], rng.dirichlet(np.ones(30))

    def expected(point):
        return chances @ np.linalg.norm(options[:, :2] - point[:2], axis=1)

    found = medians(options[:-1], options[-1:], chances[None])[0]
    assert expected(found) == pytest.approx(minimize(expected, [0.5, 0.5]).fun, rel=1e-3)


def test_a_forecast_keeps_to_the_likeliest_floor():
    places = np.array([[0.0, 0, 0], [1, 0, 1], [1, 0.01, 1]])
    found = medians(places, np.zeros((1, 3)), np.array([[0.4, 0.3, 0.3, 0]]))
    np.testing.assert_allclose(found, [[1, 0.005, 1]], atol=1e-3)
