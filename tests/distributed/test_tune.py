from types import SimpleNamespace

import numpy as np
import pytest
from ray.tune.schedulers import ASHAScheduler

from wayfold.algorithms.encoder.training import Rung
from wayfold.distributed.tune import OrderedAsha


def results(*scores):
    """Each trial's scores after 1, 3 and 9 rounds. A shorter list is done early."""
    return [
        [Rung(3**at, score, score, at == len(own) - 1, None, []) for at, score in enumerate(own)]
        for own in scores
    ]


def rounds_reached(trials, order):
    asha, left = OrderedAsha(len(trials), 1, 9), [iter(rungs) for rungs in trials]
    for number in order:
        asha.add(number, next(left[number]))
        asha.decide()
    assert all(trial.is_over for trial in asha.trials)
    return [trial.reached.rounds for trial in asha.trials]


def in_turn(trials):
    return [number for number, rungs in enumerate(trials) for _ in rungs]


def test_a_trial_goes_on_if_it_is_in_the_best_third_so_far():
    trials = results([5, 6, 7], [4, 9, 9], [6, 5, 9], [8], [7, 7, 9], [9, 9, 9])
    # The fifth meets marks of 6 and then 6.7, which counts the fourth though that was done early.
    assert rounds_reached(trials, in_turn(trials)) == [9, 1, 3, 1, 9, 9]
    trials[4] = results([7, 6.5, 9])[0]
    assert rounds_reached(trials, in_turn(trials))[4] == 3


@pytest.mark.parametrize("seed", range(20))
def test_verdicts_do_not_depend_on_which_trial_is_faster(seed):
    rng = np.random.default_rng(seed)
    trials = results(*(rng.random(rng.integers(1, 4)).tolist() for _ in range(10)))
    order = in_turn(trials)
    assert rounds_reached(trials, rng.permutation(order)) == rounds_reached(trials, order)


def test_a_restarted_trial_counts_once():
    asha, (first, second, _) = OrderedAsha(1, 1, 9), results([1, 2, 3])[0]
    assert [asha.add(0, rung) for rung in (first, first, second)] == [True, False, True]


@pytest.mark.parametrize("seed", range(10))
def test_it_stops_the_trials_that_tunes_own_asha_stops(seed):
    scores = np.random.default_rng(seed).integers(6, size=(20, 3)).tolist()
    peer = ASHAScheduler("rounds", "score", "max", max_t=9, grace_period=1, reduction_factor=3)

    def last_round(number, own):
        peer.on_trial_add(None, trial := SimpleNamespace(trial_id=number))
        for rounds, score in zip((1, 3, 9), own, strict=True):
            if peer.on_trial_result(None, trial, {"rounds": rounds, "score": score}) == peer.STOP:
                return rounds
        return None

    expected, trials = [last_round(*it) for it in enumerate(scores)], results(*scores)
    assert rounds_reached(trials, in_turn(trials)) == expected
