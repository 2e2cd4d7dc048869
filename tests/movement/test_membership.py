import numpy as np
import pyarrow as pa
import pytest

from wayfold.movement.membership import attack_fit, attack_release
from wayfold.tracks.visits import Visits


def visits(n_people, n_cells):
    """Each person goes three times round a random loop of their own."""
    loops = np.random.default_rng(0).random((n_people, n_cells)).argsort(axis=1)[:, :5]
    people = np.arange(n_people).repeat(15)
    columns = people, np.tile(np.arange(15), n_people), np.tile(loops, 3).ravel(), people
    return Visits(pa.table(columns, names=["track_id", "step", "cell", "person"]))


def test_hiding_rare_routes_weakens_the_attack_on_a_fit():
    whole, shared = (attack_fit(visits(240, 20), k, np.random.default_rng(0)) for k in (1, 5))
    assert whole.members == 80
    assert whole.leaks
    assert whole.auc > 0.95
    assert shared.auc < whole.auc - 0.1


@pytest.mark.slow
def test_a_release_resists_the_attack_unless_its_epsilon_is_huge():
    rng = np.random.default_rng(0)
    usual, huge = (attack_release(visits(4500, 30), epsilon, rng) for epsilon in (1, 1000))
    assert usual.auc < 0.57 < huge.auc
    assert usual.epsilon_at_least < 1


def test_too_few_people_give_a_reason():
    rng = np.random.default_rng(0)
    assert "30 people" in attack_fit(visits(29, 8), 5, rng).reason
    assert "too few for epsilon" in attack_release(visits(60, 8), 0.5, rng).reason
