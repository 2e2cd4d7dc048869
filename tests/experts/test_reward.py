import math
import random
import time

import gymnasium as gym
import numpy as np
import pytest

from wayfold import Episode, Expert, WayfoldError
from wayfold.algorithms.automata.agreement import agreement
from wayfold.algorithms.episodes import Rollout
from wayfold.envs import arena, experts
from wayfold.experts.reward import RewardMachineLearner
from wayfold.experts.worker import ExpertWorker


def probed(reward, letters, **options):
    """A learner that has seen one episode through all the letters."""
    machine = RewardMachineLearner(
        Expert.from_reward(reward, **options).reward, np.random.default_rng(0)
    )
    rollout = Rollout(0, episode([0, *range(letters)]), [0.0] * letters)
    for _ in range(60):
        machine.update([rollout])
    return machine


def episode(observations):
    return Episode(observations, [0] * (len(observations) - 1), [{}] * len(observations))


def equivalent_states(transitions, rewards):
    """Moore's partition refinement, on the machine itself."""
    classes = np.unique(rewards, axis=0, return_inverse=True)[1]
    for _ in transitions:
        classes = np.unique(np.c_[classes, classes[transitions]], axis=0, return_inverse=True)[1]
    return classes


@pytest.mark.parametrize("seed", range(8))
def test_the_classes_are_those_of_the_minimal_machine(seed):
    rng = np.random.default_rng(seed)
    transitions = np.where(rng.random((7, 9)) < 0.25, rng.integers(7, size=(7, 9)), np.c_[:7])
    rewards = rng.random((7, 9)) < 0.06

    def states(seen):
        found = [0]
        for letter in seen[1:]:
            found.append(transitions[found[-1], letter])
        return found

    machine = probed(lambda seen: rewards[states(seen)[-2], seen[-1]], 9)
    rollouts = [[0, *rollout] for rollout in rng.integers(9, size=(200, 30)).tolist()]
    true = equivalent_states(transitions, rewards)[
        np.concatenate([states(rollout) for rollout in rollouts])
    ]
    found = np.concatenate([machine.tasks(episode(rollout)) for rollout in rollouts])
    assert agreement(found, true).accuracy == 1


@pytest.mark.parametrize(
    ("goals", "trap"), [((7, 30, 2, 19, 11), None), ((7, 30, 7), None), ((7, 30, 2), 5)]
)
def test_a_reward_at_the_end_of_a_long_chain_is_found(goals, trap):
    def reward(seen):
        stage = 0
        for letter in seen[1:]:
            if stage == len(goals) or letter == trap:
                return 0
            stage += letter == goals[stage]
        return stage == len(goals)

    machine = probed(reward, 40)
    assert len(set(machine.tasks(episode([0, *goals])))) == len(goals) + 1 == machine.task_count


@pytest.mark.parametrize(
    ("name", "expert"),
    [("Grid", experts.dense), ("SparseGrid", experts.sparse), ("Office4", experts.office4)],
)
def test_walks_are_grouped_by_their_true_tasks(name, expert):
    worker = ExpertWorker.with_simulator(
        expert, gym.make(f"wayfold/{name}-v0"), np.random.default_rng(0)
    )
    rollouts = worker.collect(20_000 if "Office" in name else 2_000, explore=True)
    true = np.array([info["task"] for rollout in rollouts for info in rollout.episode.infos])
    assert true.max() >= 3
    assert agreement(worker.judge(rollouts).groups, true).accuracy == 1
    assert worker.machine.calls <= 30_000


def test_a_second_argument_gets_the_actions():
    def every_other_stay(observations, actions):
        assert len(observations) == len(actions) + 1
        return actions[-1] == 4 and actions.count(4) % 2

    worker = ExpertWorker.with_simulator(
        Expert.from_reward(every_other_stay), gym.make("wayfold/Grid-v0"), np.random.default_rng(0)
    )
    batch = worker.judge(rollouts := worker.collect(500))
    true = np.concatenate(
        [np.cumsum(np.equal([0, *rollout.episode.actions], 4)) % 2 for rollout in rollouts]
    )
    assert agreement(batch.groups, true).accuracy == 1
    assert not Expert.from_reward(lambda seen, scale=2: scale).reward.takes_actions


def test_one_episode_can_be_judged_alone():
    tasks = Expert.from_reward(lambda seen: seen[-1] == 2 and 1 in seen).tasks(
        episode([0, 2, 1, 0, 2])
    )
    assert tasks[0] == tasks[1] != tasks[2] == tasks[3] == tasks[4]


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda seen: random.random(), "two answers"),
        (lambda seen: random.random() < 0.02, "two answers"),
        (lambda seen: time.time(), "two answers"),
        (lambda seen: seen.count(3), "did not settle.*count"),
        (lambda seen: 0.99 ** len(seen), "did not settle.*clock"),
        (lambda seen: [1234.5], "returned a list"),
        (lambda seen: float("nan"), "NaN"),
        (lambda seen: 1 / seen[-1], "ZeroDivisionError.*accept any sequence"),
    ],
)
def test_a_reward_that_has_no_machine_is_explained(reward, cause):
    random.seed(0)
    with pytest.raises(WayfoldError, match=cause) as raised:
        probed(reward, 10)
    assert "1234" not in str(raised.value)


def test_the_budget_of_calls_holds():
    calls = []
    with pytest.raises(WayfoldError, match="within 300 calls"):
        probed(lambda seen: calls.append(1) or hash(tuple(seen[-4:])), 10, max_calls=300)
    assert len(calls) == 300


def arena_reward(is_dense):
    discs = arena.DISCS.tolist()

    def reward(seen):
        task = 0
        for point in np.array(seen)[1:-1, :2].tolist():
            task = (task + (math.dist(point, discs[task]) < arena.RADIUS)) % len(discs)
        distance = math.dist(seen[-1][:2], discs[task])
        return math.exp(-distance) if is_dense else distance < arena.RADIUS

    return reward


@pytest.mark.parametrize("is_dense", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_real_observations_are_grouped_by_their_true_tasks(is_dense):
    # The environment's own rewards would point to the counterexamples.
    env = gym.wrappers.TransformReward(gym.make("wayfold/Arena-v0", distractors=2), lambda _: 0)
    expert = Expert.from_reward(arena_reward(is_dense))
    worker = ExpertWorker.with_simulator(expert, env, np.random.default_rng(0))
    rollouts = worker.collect(3_000, explore=True)
    true = np.array([info["task"] for rollout in rollouts for info in rollout.episode.infos])
    assert true.max() == 3
    assert agreement(worker.judge(rollouts).groups, true).accuracy == 1


def shown(reward, observations):
    """A learner that has seen these observations in short episodes, with no rewards."""
    machine = RewardMachineLearner(Expert.from_reward(reward).reward, np.random.default_rng(0))
    pieces = [observations[start : start + 10] for start in range(0, len(observations), 10)]
    machine.update([Rollout(0, episode([observations[0], *piece]), [0.0] * 10) for piece in pieces])
    return machine


def test_a_chain_of_small_regions_is_found_with_no_rewarded_episode():
    def reward(seen):
        stage = 0
        for value in seen[1:-1]:
            stage += stage < 2 and abs(value - (0.8, 0.5)[stage]) < 0.02
        return stage == 2 and seen[-1] < 0.04

    machine = shown(reward, np.sort(np.random.default_rng(0).random(3_000)).tolist())
    start, early, first, second, later = machine.tasks(episode([0.3, 0.51, 0.79, 0.49, 0.9]))
    assert start == early != first != second == later
    assert machine.task_count == 3


def test_single_cells_are_found_among_thousands():
    goals = 2_345, 77, 1_500

    def reward(seen):
        stage = 0
        for letter in seen[1:-1]:
            stage = (stage + (letter == goals[stage])) % 3
        return seen[-1] == goals[stage]

    machine = shown(reward, [*range(3_000)])
    assert len({*machine.tasks(episode([0, *goals]))}) == 3 == machine.task_count


@pytest.mark.slow
def test_a_door_among_thousands_of_cells_is_found_with_its_key():
    machine = shown(lambda seen: seen[-1] == 2_900 and 123 in seen, [*range(3_000)])
    start, door, key = machine.tasks(episode([0, 2_900, 123]))
    assert start == door != key


def test_a_reward_for_progress_in_real_numbers_has_no_machine():
    with pytest.raises(WayfoldError, match="exact value of an earlier observation"):
        shown(lambda seen: seen[-1] - seen[-2], np.random.default_rng(0).random(3_000).tolist())


def test_finishing_finds_what_one_short_update_missed():
    def reward(seen):
        return seen[-1] == 7 and {30, 52} <= set(seen) and seen.count(7) == 1

    found = []
    for seed in range(8):
        machine = RewardMachineLearner(
            Expert.from_reward(reward).reward, np.random.default_rng(seed)
        )
        rollouts = [Rollout(0, episode([0, *range(60)]), [0.0] * 60)]
        machine.update(rollouts)
        before = machine.task_count
        machine.finish(rollouts)
        found.append((before, machine.task_count))
    before, after = zip(*found, strict=True)
    assert min(before) < 5
    assert set(after) == {5}
