from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from wayfold.algorithms.batches import UNJUDGED
from wayfold.algorithms.encoder.evaluation import ExpertEvaluation, evaluation_warnings
from wayfold.envs.experts import numbering
from wayfold.experts.worker import ExpertWorker


@pytest.mark.parametrize(
    ("targets", "verdict"),
    [
        ({}, "makes mistakes"),
        ({"targets": [(0, 0), (4, 4), (0, 4), (4, 0), (2, 0)]}, "unexplained"),
    ],
)
def test_a_partial_experts_mistakes_are_distinguished_from_a_wrong_encoder(
    grid_encoder, targets, verdict
):
    rng = np.random.default_rng(0)
    worker = ExpertWorker.with_simulator(numbering, gym.make("wayfold/Grid-v0", **targets), rng)
    batch = worker.judge(worker.collect(20_000))
    ranks = np.argsort(np.argsort(np.bincount(batch.groups)))[batch.groups]
    slips = rng.random(len(ranks)) < 0.15
    said = np.where(slips, (ranks + rng.integers(1, 5, len(ranks))) % 5, ranks)
    of_rare_tasks = replace(batch, groups=np.where(said < 3, said, UNJUDGED))
    assert (
        ExpertEvaluation.of("alice", grid_encoder, of_rare_tasks, learned=False).verdict == verdict
    )


def test_only_a_live_expert_is_advised_a_larger_batch():
    evaluations = [
        ExpertEvaluation(name, 100, 3, 0, 0, "unexplained", 0.7, 0.5) for name in ("live", "folder")
    ]
    live, stored = evaluation_warnings(evaluations, "match", stored={"folder"})
    assert ("batch_steps" in live, "wayfold judge" in live) == (True, False)
    assert ("batch_steps" in stored, "wayfold judge" in stored) == (False, True)


@pytest.mark.parametrize(
    "scores", [(3, 0, 9, "unexplained", 0.7, 0.5), (3, 9, 9, "unexplained", 0.7, 0.5), (1, 0, 0)]
)
def test_only_an_expert_with_a_judge_is_advised_about_it(scores):
    evaluations = [ExpertEvaluation(name, 100, *scores) for name in ("alice", "rewards")]
    alice, rewards = evaluation_warnings(evaluations, "match", observers={"rewards"})
    assert ("judge" in alice, "judge" in rewards) == (True, False)
