import numpy as np
import pytest

from wayfold.algorithms.privacy.attacks import measure_uniqueness


def test_singling_out_worked_by_hand():
    routes = [[0, 1], [0, 1], [0, 2, 1], [1, 0]]
    cells, tracks = np.concatenate(routes), np.repeat(range(4), list(map(len, routes)))
    rng = np.random.default_rng(0)
    found = measure_uniqueness(cells, tracks, tracks, 2, rng)
    # Only cell 2 singles anyone out. Without it, the third route is like the first two.
    assert found.known_cells == pytest.approx([1 / 12, 1 / 6, 1 / 4, 1 / 4], abs=0.03)
    assert (found.routes, found.routes_without_rare_cells) == (0.5, 0.25)
    # If the two equal routes are one person's, they give that person away.
    assert measure_uniqueness(cells, tracks, np.array([7, 7, 8, 9])[tracks], 2, rng).routes == 1
