import numpy as np

from wayfold.algorithms.phmm.patterns import (
    ENDS,
    GOES_BACK,
    GOES_ON,
    TURNS,
    find_patterns,
    ways_out,
)
from wayfold.algorithms.phmm.sequences import Sequences
from wayfold.algorithms.privacy.gate import Gate

VISITS = np.arange(100)


def find(paths, ways=VISITS * 0, people=VISITS, **features):
    columns = np.column_stack([*features.values()])
    data = Sequences.of_tracks(VISITS // 50, columns, np.ones(100, int), 2)
    return find_patterns(np.array(paths), 16, data, [*features], ways, Gate.of(people, 5))


def test_the_draws_agree_whatever_their_numbers_and_outvote_a_split_and_a_merge():
    path = np.repeat([0, 1, 2], [50, 30, 20])
    split, merged = np.where(VISITS < 10, 7, path), path.clip(max=1)
    found = find([split, path, (path + 1) % 3, 5 - path, merged], speed=10.0 * path)
    np.testing.assert_array_equal(found.labels, path)
    np.testing.assert_allclose(found.means[:, 0], [0, 10, 20])
    np.testing.assert_allclose(found.visits, [[50, 0, 0], [0, 30, 20]])
    np.testing.assert_allclose(found.stability, [1, (4 + 0.6) / 5, (4 + 0.4) / 5], rtol=1e-6)


def test_states_that_differ_only_in_heading_are_told_apart_by_the_way_out():
    is_stop, heading = VISITS >= 80, VISITS % 2
    ways = np.where(VISITS < 25, TURNS, GOES_ON)
    found = find([2 * is_stop + heading], ways, log_dwell=3.0 * is_stop, heading_x=heading)
    np.testing.assert_array_equal(found.labels, np.repeat([1, 0, 2], [25, 55, 20]))
    np.testing.assert_array_equal(found.ways.argmax(axis=1), [GOES_ON, TURNS, GOES_ON])


def test_one_persons_state_or_way_out_is_no_pattern():
    path, people = np.repeat([0, 1], [80, 20]), VISITS.clip(max=70)
    ways = np.where(VISITS >= 70, GOES_BACK, GOES_ON)
    found = find([path], ways, people, log_dwell=3.0 * path)
    assert not found.labels.any()
    assert not found.rule.votes[0, 1].any()


def test_ways_out_worked_by_hand():
    cells, steps = np.array([0, 1, 2, 3, 2, 0, 1]), np.array([0, 1, 2, 3, 4, 0, 1])
    on_grid = [GOES_ON, GOES_ON, TURNS, GOES_BACK, ENDS, GOES_ON, ENDS]
    assert ways_out(cells, steps, ["x0y0", "x1y0", "x2y0", "x2y1"]).tolist() == on_grid
    assert ways_out(cells, steps, "abcd").tolist() == [*on_grid[:2], GOES_ON, *on_grid[3:]]
