import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score, silhouette_score

from wayfold.algorithms.phmm import journeys
from wayfold.algorithms.phmm.journeys import find_journeys, label_journeys
from wayfold.algorithms.phmm.sequences import Sequences
from wayfold.algorithms.privacy.gate import Gate

CELLS = 20


def sequences_of(routes):
    cells, lengths = np.concatenate(routes), np.array([*map(len, routes)])
    return Sequences.of_tracks(cells, np.zeros((len(cells), 0)), lengths, CELLS)


def find(routes, people=None):
    data = sequences_of(routes)
    gate = Gate.of(data.tracks if people is None else np.array(people)[data.tracks], 5)
    return find_journeys(data, np.ones(len(data), bool), gate)


def pathways(tracks, rng):
    """All pass cells 0 and 1. Any stop may be left out, and each ends at one of three desks."""
    kinds = rng.integers(3, size=tracks)
    stops = np.array([[2, 3, 4, 5], [6, 7, 8, 9], [10, 11, 4, 12]])
    return [[0, 1, *stops[k][rng.random(4) > 0.1], rng.integers(13, 16)] for k in kinds], kinds


@pytest.mark.parametrize("tracks", [60, 2000])
def test_more_tracks_do_not_divide_a_type_by_its_details(tracks):
    rng = np.random.default_rng(0)
    routes, kinds = pathways(tracks, rng)
    found = find(routes)
    assert len(found.types.means) == 3
    assert adjusted_rand_score(kinds, found.labels) > 0.95
    assert (np.diff(np.bincount(found.labels)) <= 0).all()
    assert found.stability.min() > 0.9
    routes, kinds = pathways(100, rng)
    new = sequences_of(routes)
    assert adjusted_rand_score(kinds, label_journeys(found.types, new, new.cells >= 0)) > 0.95


def test_tracks_without_kinds_are_one_type():
    rng = np.random.default_rng(0)
    for routes in (rng.integers(CELLS, size=(200, 6)), [[0, 1, 2]] * 30, [[0, 1, 2]]):
        assert not find(routes).labels.any()


def test_neither_one_persons_type_nor_their_detour_is_kept():
    routes = [[0, 1, 2, 3]] * 20 + [[4, 5, 6, 7]] * 20 + [[8, 9, 10]] * 30 + [[0, 1, 2, 3, 7]] * 10
    found = find(routes, people=np.arange(80).clip(max=40))
    assert len(found.types.means) == 2
    cells = found.types.keys // (CELLS + 1) % (CELLS + 1)
    assert not {8, 9, 10} & set(cells)
    assert not found.types.means[found.labels[0], cells == 7].any()
    assert len(find(routes).types.means) >= 3


def test_the_silhouette_is_scikit_learns_without_the_floor(monkeypatch):
    monkeypatch.setattr(journeys, "DISTANCE_FLOOR", 0)
    routes, kinds = pathways(40, np.random.default_rng(0))
    data = sequences_of(routes)
    entries = journeys._entry_keys(data, data.cells > 1)
    profiles = journeys._profiles(entries, data.tracks, np.unique(entries[entries >= 0]))
    ours = journeys._silhouette(profiles, kinds, journeys._means(profiles, kinds))
    assert ours == pytest.approx(silhouette_score(profiles.toarray(), kinds, metric="cosine"))
