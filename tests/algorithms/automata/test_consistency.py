import numpy as np

from wayfold.algorithms.automata.consistency import history_conflicts, step_conflicts
from wayfold.algorithms.batches import SimilarityBatch


def batch_of(observations, groups, actions=None):
    rows = np.float32(observations).reshape(-1, 1)
    taken = np.zeros_like(rows) if actions is None else np.float32(actions).reshape(-1, 1)
    return SimilarityBatch(rows, taken, np.ravel(groups), np.array([len(one) for one in groups]))


def test_equal_histories_with_different_groups_conflict():
    batch = batch_of([[0, 1, 2]] * 3, [[0, 0, 1], [0, 0, 1], [0, 1, -1]])
    assert history_conflicts(batch, with_actions=False) == 1


def test_actions_can_explain_a_conflict():
    batch = batch_of([[0, 1]] * 2, [[0, 0], [0, 1]], actions=[[0, 0], [0, 1]])
    assert history_conflicts(batch, with_actions=False) == 1
    assert history_conflicts(batch, with_actions=True) == 0


def test_a_hidden_counter_breaks_single_steps_but_not_histories():
    batch = batch_of([[0, 1, 1]], [[0, 0, 1]])
    assert history_conflicts(batch, with_actions=False) == 0
    assert step_conflicts(batch, with_actions=False) == 1
