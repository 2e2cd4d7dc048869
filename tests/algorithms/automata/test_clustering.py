import gymnasium as gym
import numpy as np
import pytest

from wayfold import Expert
from wayfold.algorithms.automata.agreement import agreement
from wayfold.algorithms.automata.clustering import cluster_experts
from wayfold.algorithms.automata.state_merging import merge_states
from wayfold.experts.worker import ExpertWorker


def judging(name_of=lambda task: task, wrong=0.0, tasks=5, seed=0):
    rng = np.random.default_rng(seed)

    def judge(episode):
        true = [info["task"] for info in episode.infos]
        return [
            name_of((task + rng.integers(1, tasks) * (rng.random() < wrong)) % tasks)
            for task in true
        ]

    return Expert.from_task(judge)


def seeing(*tasks, **options):
    return judging(lambda task: task if task in tasks else None, **options)


def corner_parity(wrong=0.0):
    """A machine that has nothing to do with the grid's own."""
    rng = np.random.default_rng(1)

    def judge(episode):
        visits = np.cumsum([0, *(tuple(cell) == (0, 0) for cell in episode.observations[1:])])
        return (visits + (rng.random(len(visits)) < wrong)) % 2

    return Expert.from_task(judge)


def pooled(experts, name="Grid", steps=16_000, suspect_mistakes=False):
    """Each cluster, with the share of the true tasks that its batches get right."""
    history, truth = [], {}
    for number, expert in enumerate(experts):
        worker = ExpertWorker.with_simulator(
            expert, gym.make(f"wayfold/{name}-v0"), np.random.default_rng(number)
        )
        rollouts = worker.collect(steps, explore=True)
        history.append((str(number), worker.judge(rollouts)))
        truth[str(number)] = [
            info["task"] for rollout in rollouts for info in rollout.episode.infos
        ]
    accuracies = {}
    for cluster in cluster_experts(history, with_actions=None, suspect_mistakes=suspect_mistakes):
        groups = cluster.batches[0].groups
        true = np.concatenate([truth[name] for name in cluster.experts])[: len(groups)]
        accuracies["".join(cluster.experts)] = agreement(true, groups).accuracy
    return accuracies


@pytest.mark.parametrize(
    "experts",
    [
        [seeing(0, 1), seeing(2), seeing(3, 4)],
        [judging({0: 0, 1: 0, 2: 2, 3: 3, 4: 3}.get), judging(lambda task: task % 2)],
        [judging({0: 0, 1: 0, 2: 2, 3: 3, 4: 4}.get)],
        [judging(wrong=0.1)],
        [judging(wrong=0.3), judging(wrong=0.3, seed=1)],
    ],
    ids=["partial", "merging", "all merging the same", "mistaken", "very mistaken"],
)
def test_imperfect_experts_give_the_true_machine(experts):
    assert pooled(experts) == {"012"[: len(experts)]: 1}


def test_only_random_experts_are_left_out():
    rng = np.random.default_rng(0)
    one_random_label_per_episode = Expert.from_task(
        lambda episode: [rng.integers(3)] * len(episode.infos)
    )
    experts = [
        judging(wrong=0.8),
        seeing(0, 1, 2, wrong=0.1),
        one_random_label_per_episode,
        seeing(2, 3, 4, wrong=0.1),
    ]
    assert pooled(experts) == {"13": 1}


def test_a_random_expert_with_many_groups_is_left_out():
    rng = np.random.default_rng(0)
    many_groups = Expert.from_task(lambda episode: rng.integers(100, size=len(episode.infos)))
    assert pooled([judging(), many_groups], steps=4_000) == {"0": 1}


@pytest.mark.parametrize("wrong", [0, 0.1])
def test_unrelated_machines_get_clusters_of_their_own(wrong):
    accuracies = pooled([judging(wrong=wrong), corner_parity(wrong), judging(str, wrong, seed=1)])
    assert accuracies.keys() == {"02", "1"}
    assert accuracies["02"] == 1


def test_mistakes_are_corrected_where_no_observation_repeats():
    assert pooled([judging(wrong=0.1, tasks=4)], "Arena", 25_000, suspect_mistakes=True)["0"] > 0.99


def test_steps_skipped_by_observation_make_no_task():
    def judge(episode):
        pairs = zip(episode.observations, episode.infos, strict=True)
        return [info["task"] if x > 0 else None for (x, _), info in pairs]

    assert pooled([Expert.from_task(judge)]) == {"0": 1}


def test_state_merging_by_hand():
    """Rows are (previous, symbol, next). The batches number the same two tasks the other way."""
    first = np.array([[0, 0, 1], [1, 1, 2]])
    second = np.array([[0, 0, 2], [2, 1, 1], [1, 2, 2]])
    assert merge_states([first, second], 3).table.tolist() == [[1, 1, 1], [1, 2, 1], [2, 2, 1]]
    assert merge_states([first, np.array([[0, 0, 1], [1, 1, 1]])], 3) is None
