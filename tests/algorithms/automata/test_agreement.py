from itertools import permutations

import numpy as np
import pytest

from wayfold.algorithms.automata.agreement import agreement


@pytest.mark.parametrize("seed", range(10))
def test_accuracy_is_that_of_the_best_permutation(seed):
    tasks, groups = np.random.default_rng(seed).integers([[4], [3]], size=(2, 30))
    best = max(np.mean(np.array(order)[tasks] == groups) for order in permutations(range(4)))
    assert agreement(tasks, groups).accuracy == pytest.approx(best)


def test_a_missed_rare_group_shows_in_the_balanced_accuracy():
    result = agreement(np.zeros(11), np.array([0] * 9 + [1, -1]))
    assert (result.accuracy, result.balanced) == (0.9, 0.5)
