import numpy as np
import pytest
from scipy.spatial.distance import cdist

from wayfold.algorithms.destinations.batches import (
    TEST_FOLD,
    BatchSpec,
    TrackExpert,
    assign_folds,
    draw_approaches,
)
from wayfold.algorithms.destinations.features import map_site
from wayfold.algorithms.destinations.model import Ensemble
from wayfold.algorithms.destinations.steps import Steps, Trips
from wayfold.algorithms.phmm.sequences import Scaling

SPEC = BatchSpec(stops=5, approaches=8, separation=0.2, vicinity=0.05)


def straight_trips(tracks, legs, rng):
    """Each leg takes ten steps to a random point of the unit square."""
    destinations = (rng.random((tracks * legs, 3)) * [1, 1, 0]).repeat(10, axis=0)
    progress = np.tile(np.linspace(0, 1, 10), tracks * legs)
    begins, never = (
        np.arange(len(destinations)) % (10 * legs) == 0,
        np.zeros(len(destinations), dtype=bool),
    )
    steps = Steps(
        destinations * progress[:, None], rng.random((len(destinations), 1)), never, begins
    )
    return Trips(steps, destinations, never, progress, np.ones(len(destinations)))


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_has_distant_stops_and_approaches_to_each(seed):
    rng = np.random.default_rng(seed)
    destinations = rng.random((500, 3)) * [1, 1, 0]
    groups = destinations[draw_approaches(destinations, SPEC, rng)]
    assert groups.shape == (5, 8, 3)
    for at, group in enumerate(groups):
        assert cdist(group, group).max() <= 2 * SPEC.vicinity
        others = np.delete(groups, at, axis=0).reshape(-1, 3)
        assert cdist(group, others).min() >= SPEC.separation - 2 * SPEC.vicinity


@pytest.mark.parametrize(("tracks", "legs"), [(30, 1), (2, 15)])
def test_batches_teach_nothing_of_what_is_held_out(tracks, legs):
    rng = np.random.default_rng(0)
    trips = straight_trips(tracks, legs, rng)
    folds = assign_folds(trips, 0.2, 4, rng)
    assert np.mean(folds == TEST_FOLD) == 0.2
    untrained = Ensemble(map_site(trips, 1, False, rng), Scaling.of(trips.steps.motion), False)
    secret = untrained.site.to_local(trips.destinations[folds == TEST_FOLD])

    def nearest(hidden):
        batches = TrackExpert(trips, folds, untrained, SPEC).draw(hidden, 5, rng)
        taught = [batch.destinations[batch.weights > 0] for batch in batches]
        taught += [batch.destinations.reshape(-1, 3)[batch.approaches.ravel()] for batch in batches]
        return cdist(np.concatenate(taught), secret).min()

    assert nearest([]) < 1e-6 < nearest([TEST_FOLD])
