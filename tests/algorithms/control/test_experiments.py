import numpy as np
import pytest

from wayfold.algorithms.control.experiments import find_interactions


@pytest.mark.parametrize(
    ("changes", "interactions"),
    [([20, 20, 0], [2]), ([7, 8, 1], [2]), ([20, 20, 20], []), ([0, 0, 0], [])],
    ids=["open", "many walls", "all move", "none moves"],
)
def test_an_interaction_is_an_idle_action_beside_ones_that_move(changes, interactions):
    after = np.concatenate([np.arange(20) < count for count in changes]).astype(int)
    actions = np.repeat([0, 1, 2], 20)
    assert find_interactions(np.zeros(60, int), actions, after).tolist() == interactions
