import runpy

import numpy as np
import pytest

from wayfold.algorithms.privacy.curator import Curator
from wayfold.algorithms.privacy.mechanism import CellNames, release_tracks
from wayfold.algorithms.privacy.private_tracks import PrivateTracks
from wayfold.algorithms.privacy.tables import CellTracks


class Recording(Curator):
    """Keeps each question's counts. Given another's answers, it repeats those."""

    def __init__(self, n_people, answers=()):
        super().__init__(n_people, 8, 1e-7)
        self.counts, self.answers, self._given = [], [], list(answers)

    def _answer(self, ask, subject, counts, *rest):
        self.counts.append((subject, counts))
        own = ask(subject, counts, *rest)
        self.answers.append(self._given.pop(0) if self._given else own)
        return self.answers[-1]

    def sums(self, *question):
        return self._answer(super().sums, *question)

    def choose_bound(self, *question):
        return self._answer(super().choose_bound, *question)

    def select(self, *question):
        return self._answer(super().select, *question)


def private_tracks(routes, people, names):
    owners = np.arange(len(routes)).repeat([*map(len, routes)])
    tracks = CellTracks(np.concatenate(routes), owners, len(names), len(routes))
    return PrivateTracks(names, tracks, people, tracks.cells % 6, (3, 2), (8, 1e-7))


def test_one_more_person_changes_one_row_of_each_question_and_nothing_else(monkeypatch):
    """This is the step of the proof that OpenDP takes on trust."""
    monkeypatch.setattr(np.random, "default_rng", lambda rng=np.random.default_rng: rng(0))
    rng, names = np.random.default_rng(), ["x0y0", "x1y0", "x1y1", "x2y1", "x9y9"]
    routes = [rng.integers(4, size=rng.integers(1, 5)) for _ in range(1600)]
    people = np.arange(1600) // 2
    without = private_tracks(routes, people, names)
    without.curator = first = Recording(800)
    released = release_tracks(without, CellNames())
    more = private_tracks([*routes, [3, 4, 0, 1] * 500, [4]], np.r_[people, 800, 800], names)
    more.curator = second = Recording(801, first.answers)
    again = release_tracks(more, CellNames())

    assert sum(released.shares.values()) == pytest.approx(1)
    assert {"longer routes", "features", "dwell"} < released.shares.keys()
    for (subject, counts), (_, others) in zip(first.counts, second.counts, strict=True):
        if subject == "bounds":  # Only the norms are used.
            counts, others = (it.power(2).sum(axis=1)[:, None] for it in (counts, others))
        assert not (counts != others[:-1]).sum(), subject
    assert np.array_equal(released.synthetic.cells, again.synthetic.cells)
    assert np.array_equal(released.symbols, again.symbols)


@pytest.mark.slow
def test_moves_among_hundreds_of_named_cells_are_selected():
    routes = [[cell, (7 * cell + 1) % 150] for cell in range(150)] * 120
    released = release_tracks(private_tracks(routes, None, [*map(str, range(150))]), CellNames())
    cells, tracks = np.array(released.cells, int), released.synthetic
    first, last = cells[tracks.cells[tracks.is_first]], cells[tracks.cells[tracks.is_last]]
    assert len(cells) == 150
    assert np.mean(last == (7 * first + 1) % 150) > 0.9


@pytest.mark.slow
def test_an_audit_finds_no_violation_until_the_noise_is_cut(repository):
    audit = runpy.run_path(str(repository / "benchmarks" / "release_audit.py"))["audit"]
    assert audit(1, 1, 300).epsilon_at_least < 1 < audit(1, 0.1, 600).epsilon_at_least
