import numpy as np
import pytest

from wayfold.algorithms.encoder.trial import Rung
from wayfold.distributed.tune import Halving


def climbs(*scores):
    """Each trial's scores after 1, 3 and 9 rounds. A shorter list is done early."""
    return [
        [Rung(3**at, score, score, at == len(own) - 1, None, []) for at, score in enumerate(own)]
        for own in scores
    ]


def rounds_reached(trials, order):
    halving, left = Halving(len(trials), 1, 9), [iter(rungs) for rungs in trials]
    for number in order:
        halving.add(number, next(left[number]))
        halving.judge()
    assert all(climb.is_over for climb in halving.climbs)
    return [climb.reached.rounds for climb in halving.climbs]


def in_turn(trials):
    return [number for number, rungs in enumerate(trials) for _ in rungs]


def test_a_trial_goes_on_if_it_is_in_the_best_third_so_far():
    trials = climbs([5, 6, 7], [4, 9, 9], [6, 5, 9], [8], [7, 7, 9], [9, 9, 9])
    # The fifth meets marks of 6 and then 6.7, which counts the fourth though that was done early.
    assert rounds_reached(trials, in_turn(trials)) == [9, 1, 3, 1, 9, 9]
    trials[4] = climbs([7, 6.5, 9])[0]
    assert rounds_reached(trials, in_turn(trials))[4] == 3


@pytest.mark.parametrize("seed", range(20))
def test_verdicts_do_not_depend_on_which_trial_is_faster(seed):
    rng = np.random.default_rng(seed)
    trials = climbs(*(rng.random(rng.integers(1, 4)).tolist() for _ in range(10)))
    order = in_turn(trials)
    assert rounds_reached(trials, rng.permutation(order)) == rounds_reached(trials, order)


def test_a_restarted_trial_counts_once():
    halving, (first, second, _) = Halving(1, 1, 9), climbs([1, 2, 3])[0]
    assert [halving.add(0, rung) for rung in (first, first, second)] == [True, False, True]
