import numpy as np
import pytest

from wayfold.algorithms.control.replay import Counterfactuals, ReplayBatch, is_optimal

# Task, place, action, reward, next task, next place.
SEEN = [(0, 0, 0, 0, 0, 1), (1, 2, 1, 5, 0, 1), (0, 1, 1, 0, 1, 2)]


def after(rows):
    tasks, places, actions, rewards, next_tasks, arrivals = np.array(rows).T
    before, later = (
        np.float32(np.c_[at, 10 + task]) for at, task in ((places, tasks), (arrivals, next_tasks))
    )
    ended, none = np.zeros(len(rows), bool), np.zeros((len(rows), 0))
    found = Counterfactuals(task_columns=1)
    found.add(
        ReplayBatch(
            before, actions, rewards * 1.0, later, ended, ended, tasks, next_tasks, none, none
        )
    )
    return found


def test_a_move_is_replayed_under_each_task_that_entered_its_place():
    steps = after(SEEN).sample((500,), np.random.default_rng(0))
    drawn = np.c_[
        steps.observations[:, ::-1], steps.actions, steps.rewards, steps.next_observations[:, ::-1]
    ]
    drawn[:, [0, 4]] -= 10
    assert {*map(tuple, drawn.tolist())} == {*SEEN, (1, 0, 0, 5, 0, 1), (0, 2, 1, 0, 0, 1)}


@pytest.mark.parametrize(
    ("step", "sound"),
    [((1, 0, 0, 5, 0, 1), True), ((1, 0, 0, 0, 1, 0), False), ((0, 2, 0, 7, 0, 1), False)],
    ids=["as imagined", "the move depends on the task", "the pay depends on the way in"],
)
def test_one_contradiction_ends_it(step, sound):
    assert after([*SEEN, step]).is_sound == sound


# Arriving at place 0 pays 1. The first arrival at place 1 pays nothing, and each later one 3.
TWO_PLACES = [
    *[(0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 1)],
    *[(1, 1, 0, 1, 0, 0), (1, 1, 1, 3, 1, 1)],
]


@pytest.mark.parametrize(
    ("gamma", "best"),
    # From place 0, staying is worth 1 / (1 - gamma), and going 3 gamma / (1 - gamma).
    [(0.3, (0, 1)), (0.4, (1, 1))],
)
def test_only_the_best_policy_is_proved_optimal(gamma, best):
    world = after(TWO_PLACES).world(2)
    policies = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [one for one in policies if is_optimal(world, np.array(one), gamma)] == [best]


def test_an_untried_move_leaves_the_world_unknown():
    assert after(TWO_PLACES[:-1]).world(2) is None
