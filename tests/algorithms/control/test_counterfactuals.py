import numpy as np
import pytest

from wayfold.algorithms.control.counterfactuals import (
    EncoderCounterfactuals,
    TabularCounterfactuals,
)
from wayfold.algorithms.control.replay import ReplayBatch, ReplayBuffer

# Task, observation, action, reward, next task, next observation.
STEPS = [(0, 0, 0, 0, 0, 1), (1, 2, 1, 5, 0, 1), (0, 1, 1, 0, 1, 2)]


def after(rows):
    tasks, origins, actions, rewards, next_tasks, targets = np.array(rows).T
    before, later = (
        np.float32(np.c_[ids, 10 + task]) for ids, task in ((origins, tasks), (targets, next_tasks))
    )
    ended, none = np.zeros(len(rows), bool), np.zeros((len(rows), 0))
    replay = TabularCounterfactuals(task_columns=1)
    replay.add(
        ReplayBatch(
            before,
            actions,
            rewards * 1.0,
            later,
            ended,
            ended,
            tasks,
            next_tasks,
            *[none] * 2,
            *[np.ones((len(rows), 2), bool)] * 2,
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


def on_a_line(push=0.0, cost=0.0):
    """Task 0 ends at x > 0.8 and task 1 at x < -0.8, with a reward of 1. The code is the task.

    Task 1 also gets a `push` in each move and a `cost` by its position.
    """

    def next_tasks(features, codes):
        following = np.where(codes, features >= -0.8, features > 0.8)
        return np.float32(following), following[:, 0].astype(int)

    rng, replay = np.random.default_rng(0), None
    for _ in range(30):
        x, action = np.float32(rng.uniform(-1, 1, (2, 100, 1)))
        task = rng.integers(2, size=100)
        later = np.float32(x + 0.1 * action + push * task[:, None])
        code, next_task = next_tasks(later, task[:, None])
        reward = (task != next_task) - 0.01 * action[:, 0] ** 2 - cost * task * x[:, 0]
        rows, no, none = np.float32(np.c_[x, task]), np.zeros(100, bool), np.zeros((100, 0))
        fields = rows, action, reward, np.c_[later, code], no, no, task, next_task, *[none] * 4
        replay = replay or ReplayBuffer(ReplayBatch(*fields))
        replay.add(ReplayBatch(*fields), np.zeros((100, 2), int))
    counterfactuals = EncoderCounterfactuals(1, next_tasks)
    return counterfactuals, [counterfactuals.sample((500,), rng, replay) for _ in range(8)][-1]


def test_real_numbers_are_replayed_with_the_true_outcome_under_each_task():
    counterfactuals, steps = on_a_line()
    x, task = steps.next_observations[:, 0], steps.observations[:, 1]
    switches = np.where(task, x < -0.8, x > 0.8)
    assert counterfactuals.is_sound
    assert 0.2 < switches.mean() < 0.6  # They are a tenth of the steps, and weigh more.
    np.testing.assert_array_equal(steps.next_observations[:, 1] != task, switches)
    np.testing.assert_allclose(
        steps.rewards, switches - 0.01 * steps.actions[:, 0] ** 2, atol=0.005
    )


@pytest.mark.parametrize("dependence", [{"push": 0.1}, {"cost": 0.05}])
def test_it_ends_if_the_task_changes_the_moves_or_the_rest_of_the_reward(dependence):
    assert not on_a_line(**dependence)[0].is_sound
