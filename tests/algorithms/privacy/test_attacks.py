import numpy as np
import pytest

from wayfold.algorithms.privacy.attacks import (
    Errors,
    Option,
    SharedVisits,
    recommend,
    sum_distances,
    uniqueness,
)


def test_summing_worked_by_hand():
    """The entrance is guessed a metre off on each axis, and each border mends one of them."""
    low = np.array([[0.0, 0], [10, 0], [10, 10]])
    route = SharedVisits(np.arange(3), np.array([True, False, False]), low, low + 10)
    moves, entrance = np.array([[8.0, 1], [3, 6], [1, 2]]), np.full((3, 2), [3.0, 4])
    assert sum_distances(route, moves, entrance).tolist() == [[10, 5], [13, 10], [14, 12]]


def test_singling_out_worked_by_hand():
    routes = [[0, 1], [0, 1], [0, 2, 1], [1, 0]]
    cells, tracks = np.concatenate(routes), np.repeat(range(4), list(map(len, routes)))
    rng = np.random.default_rng(0)
    found = uniqueness(cells, tracks, tracks, 2, rng)
    # Only cell 2 singles anyone out. Without it, the third route is like the first two.
    assert found.known_cells == pytest.approx([1 / 12, 1 / 6, 1 / 4, 1 / 4], abs=0.03)
    assert (found.routes, found.routes_without_rare_cells) == (0.5, 0.25)
    # If the two equal routes are one person's, they give that person away.
    assert uniqueness(cells, tracks, np.array([7, 7, 8, 9])[tracks], 2, rng).routes == 1


def test_advice_wants_features_that_gain_and_do_not_leak():
    def option(cell, features, share, lead):
        return Option(cell, features, Errors(1, 1, cell * share), share, 0.5 + lead, lead)

    bare = [option(cell, "none", 1, 0) for cell in (2, 4)]
    leaking, idle = option(2, "coarse", 0.5, 0.2), option(2, "rough", 0.9, 0.01)
    larger, asked = option(4, "rough", 0.7, 0.1), option(2, "rough", 0.7, 0.1)
    assert recommend([*bare, leaking, idle], 2) is bare[0]
    assert recommend([*bare, leaking, idle, larger], 2) is larger
    assert recommend([*bare, leaking, larger, asked], 2) is asked
