"""The gate's counts of people, against sets of the true people."""

from collections import defaultdict

import numpy as np
import pytest

from wayfold.algorithms.privacy.gate import Gate, PeopleCounts, VisitSource
from wayfold.tracks.support import CellSequences, Support, count_support

CELLS = list("abcdef")


def unlinked(seed):
    """Tracks of a few people who return, each visit's true person, and the record of support."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, size=80)
    people = np.sort(rng.zipf(1.4, size=80) % 15)
    tracks = CellSequences(
        rng.choice(6, lengths.sum(), p=[0.4, 0.3, 0.2, 0.05, 0.03, 0.02]), lengths
    )
    parts = [
        (CellSequences(tracks.cells[own[tracks.numbers]], lengths[own]), people[own])
        for own in (people < 3, people >= 3)
    ]
    return tracks, people[tracks.numbers], Support(True, CELLS, count_support(parts))


def gate_of(tracks, support):
    return Gate(
        (
            VisitSource(
                len(tracks.cells), PeopleCounts(tracks.numbers, support.bounds(CELLS, tracks))
            ),
        )
    )


def true_counts(items, people, size):
    found = defaultdict(set)
    for item, person in zip(items, people, strict=True):
        found[item].add(person)
    return np.array([len(found[item]) for item in range(size)])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("stored", ["json", "column"])
def test_cells_and_moves_are_counted_exactly_without_linking_tracks(seed, stored):
    tracks, people, support = unlinked(seed)
    if stored == "json":
        support = Support.from_json(support.to_json())
    else:
        support = Support.from_column(support.to_column(CELLS, tracks), CELLS, tracks)
    gate, following = gate_of(tracks, support), np.roll(tracks.cells, -1)
    following[np.cumsum(tracks.lengths) - 1] = 6
    assert gate.people == len(set(people))
    for items, size in (tracks.cells, 6), (tracks.cells * 7 + following, 42):
        np.testing.assert_array_equal(gate.count(items, size), true_counts(items, people, size))


@pytest.mark.parametrize("seed", range(10))
def test_nothing_else_is_counted_too_high(seed):
    tracks, people, support = unlinked(seed)
    rng = np.random.default_rng(seed)
    items, kept = tracks.cells * 2 + people % 2, rng.random(len(people)) < 0.6
    found = gate_of(tracks, support).select(kept).count(items[kept], 12)
    truth = true_counts(items[kept], people[kept], 12)
    assert (found <= truth).all()
    np.testing.assert_array_equal(found > 0, truth > 0)


def test_files_add_up_unless_they_may_have_the_same_people():
    def files(may_overlap):
        return tuple(
            VisitSource(size, PeopleCounts(np.arange(size)), may_overlap) for size in (6, 7)
        )

    apart, overlapping = Gate.of(files(False), 5), Gate.of(files(True), 5)
    assert (apart.people, apart.hides, apart.is_personal) == (13, True, False)
    assert (overlapping.people, overlapping.hides, overlapping.is_personal) == (7, False, True)
