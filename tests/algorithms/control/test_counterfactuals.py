import numpy as np
import pytest

from wayfold.algorithms.control.replay import CounterfactualReplay, ReplayBatch

# Task, observation, action, reward, next task, next observation.
STEPS = [(0, 0, 0, 0, 0, 1), (1, 2, 1, 5, 0, 1), (0, 1, 1, 0, 1, 2)]


def after(rows):
    tasks, origins, actions, rewards, next_tasks, targets = np.array(rows).T
    before, later = (
        np.float32(np.c_[ids, 10 + task]) for ids, task in ((origins, tasks), (targets, next_tasks))
    )
    ended, none = np.zeros(len(rows), bool), np.zeros((len(rows), 0))
    replay = CounterfactualReplay(task_columns=1)
    replay.add(
        ReplayBatch(
            before, actions, rewards * 1.0, later, ended, ended, tasks, next_tasks, none, none
        )
    )
    return replay


def test_a_move_is_replayed_under_each_task_that_entered_its_next_observation():
    steps = after(STEPS).sample((500,), np.random.default_rng(0))
    drawn = np.c_[
        steps.observations[:, ::-1], steps.actions, steps.rewards, steps.next_observations[:, ::-1]
    ]
    drawn[:, [0, 4]] -= 10
    assert {*map(tuple, drawn.tolist())} == {*STEPS, (1, 0, 0, 5, 0, 1), (0, 2, 1, 0, 0, 1)}


@pytest.mark.parametrize(
    ("step", "sound"),
    [((1, 0, 0, 5, 0, 1), True), ((1, 0, 0, 0, 1, 0), False), ((0, 2, 0, 7, 0, 1), False)],
    ids=["as imagined", "the move depends on the task", "the reward depends on the way in"],
)
def test_one_contradiction_ends_it(step, sound):
    assert after([*STEPS, step]).is_sound == sound


# Entering observation 0 gives 1. Entering 1 gives nothing the first time, and then 3.
TWO_OBSERVATIONS = [
    *[(0, 0, 0, 1, 0, 0), (0, 0, 1, 0, 1, 1)],
    *[(1, 1, 0, 1, 0, 0), (1, 1, 1, 3, 1, 1)],
]


@pytest.mark.parametrize(
    ("gamma", "best"),
    # From observation 0, staying is worth 1 / (1 - gamma), and going 3 gamma / (1 - gamma).
    [(0.3, (0, 1)), (0.4, (1, 1))],
)
def test_only_the_best_policy_is_proved_optimal(gamma, best):
    mdp = after(TWO_OBSERVATIONS).mdp(2)
    policies = [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [one for one in policies if mdp.is_optimal(np.array(one), gamma)] == [best]


def test_an_untried_move_leaves_the_mdp_unknown():
    assert after(TWO_OBSERVATIONS[:-1]).mdp(2) is None
