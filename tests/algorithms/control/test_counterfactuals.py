import numpy as np
import pytest

from wayfold.algorithms.control.counterfactuals import Counterfactuals
from wayfold.algorithms.control.replay import Steps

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
        Steps(before, actions, rewards * 1.0, later, ended, ended, tasks, next_tasks, none, none)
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
