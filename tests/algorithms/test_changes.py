import numpy as np
import pytest
from scipy import stats

from wayfold.algorithms.changes import DWELL, REACH, find_changes, measures_of
from wayfold.algorithms.phmm.sequences import Sequences
from wayfold.algorithms.privacy.gate import Gate


def compare(cells, log_dwell, lengths, confidence, kinds=None):
    """The first half of the tracks against the second."""
    visits = Sequences.of_tracks(cells, np.zeros((len(cells), 0)), lengths, cells.max() + 1)
    measures = measures_of(visits, log_dwell, Gate((), min_tracks=5))
    measures = measures.select(np.isin(measures.kind, kinds or measures.kind))
    is_after = np.arange(len(lengths)) >= len(lengths) / 2
    return find_changes(measures, is_after, confidence, np.random.default_rng(0))


def test_one_measure_alone_gets_students_interval():
    log_dwell = np.random.default_rng(0).normal(size=200)
    changes = compare(np.zeros(200, int), log_dwell, np.ones(200, int), 0.9, [DWELL])
    low, high = stats.ttest_ind(log_dwell[100:], log_dwell[:100]).confidence_interval(0.9)
    assert changes.after - changes.before == pytest.approx([(low + high) / 2])
    assert changes.margin == pytest.approx([(high - low) / 2], rel=0.08)


@pytest.mark.slow
def test_false_alarms_keep_to_the_confidence_though_tracks_repeat_themselves():
    """Each track has a pace and a few cells of its own, so its visits are far from independent."""
    alarms = 0
    for rng in map(np.random.default_rng, range(60)):
        cells = (rng.integers(6, size=(60, 1)) + rng.integers(3, size=(60, 12))).ravel()
        log_dwell = (rng.normal(size=(60, 1)) + rng.normal(0, 0.2, (60, 12))).ravel()
        alarms += compare(cells, log_dwell, np.full(60, 12), 0.8).changed.any()
    assert 1 <= alarms <= stats.binom.ppf(0.99, 60, 0.2)


def test_a_measure_that_never_varies_is_no_change():
    changes = compare(np.tile([0, 1], 40), np.full(80, np.log(3)), np.full(40, 2), 0.5)
    assert changes.before[changes.kind == REACH].tolist() == [1, 1]
    assert not changes.changed.any()
