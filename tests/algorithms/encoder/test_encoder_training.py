from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation

from wayfold import Expert, WayfoldError
from wayfold.algorithms.batches import SimilarityBatch
from wayfold.algorithms.encoder import rounds, training
from wayfold.algorithms.encoder.contrastive import corrected_states
from wayfold.algorithms.encoder.options import LearnerOptions
from wayfold.envs.experts import numbering
from wayfold.envs.grid import REFERENCE_TARGETS, ReferenceGrid


def reference_grid(steps=100):
    return TimeLimit(ReferenceGrid(), steps)


def three_tasks():
    return TimeLimit(ReferenceGrid(size=4, targets=[(0, 0), (3, 3), (0, 3)]), 40)


def test_match_holds_at_ten_times_the_length(learn):
    encoder, accuracy = learn(reference_grid)
    assert (encoder.task_count, encoder.uses_actions) == (5, False)
    assert min(accuracy(), accuracy(reference_grid(1_000))) >= 0.99


@pytest.mark.parametrize("trainer", [pytest.param("em", marks=pytest.mark.slow), "triplet"])
def test_the_papers_trainers_learn_three_tasks(learn, trainer):
    assert learn(three_tasks, trainer=trainer)[1]() >= 0.99


@pytest.mark.slow
def test_one_step_gradients_learn_the_reference_grid(learn):
    encoder, accuracy = learn(reference_grid, trainer="em")
    assert accuracy() >= 0.99
    # Random episodes seldom reach the last tasks, so each is also visited on purpose.
    tasks = encoder.tasks([(0, 0), *REFERENCE_TARGETS]).tolist()
    assert (len(set(tasks)), tasks[-1]) == (5, tasks[0])


def test_the_e_step_corrects_only_states_that_stray():
    # Three episodes of three steps. The last strays at its second step, and one step is unjudged.
    groups = np.array([0, 1, 1, 0, 0, -1, 0, 1, 1])
    increments = np.float32([0, 9, 1, 0, 0, 50, 0, 1, 1])[:, None]
    batch = SimilarityBatch(increments, increments, groups, np.array([3, 3, 3]))
    states = corrected_states(lambda steps, before: before + increments[steps], batch, 1)
    assert states.ravel().tolist() == [0, 9, 10, 0, 0, 50, 0, (9 + 1) / 2, 6]


def test_exploring_finds_tasks_that_random_episodes_miss(learn):
    targets = [(1, 1), (8, 8), (1, 8), (8, 1), (4, 4), (6, 2), (2, 6), (7, 5)]
    encoder, _ = learn(lambda: TimeLimit(ReferenceGrid(size=10, targets=targets), 200))
    tasks = encoder.tasks([(0, 0), *targets]).tolist()
    assert len(set(tasks)) == 8
    assert tasks[-1] == tasks[0]


def test_observations_that_never_repeat(learn):
    rng = np.random.default_rng(0)
    space = spaces.Dict(at=spaces.Box(-np.inf, np.inf, (2,)), weather=spaces.Discrete(3))

    def blur(cell):
        return {"at": 1_000 * (cell + rng.normal(0, 0.05, 2)), "weather": rng.integers(3)}

    assert learn(lambda: TransformObservation(three_tasks(), blur, space))[1]() >= 0.99


@pytest.mark.slow
def test_a_judge_that_passes_over_some_steps(learn):
    rng = np.random.default_rng(0)
    patchy = Expert.from_task(
        lambda episode: [None if rng.random() < 0.3 else info["task"] for info in episode.infos]
    )
    assert learn(reference_grid, patchy)[1](expert=numbering) >= 0.99


def test_the_action_is_read_when_only_it_shows_the_task(learn):
    stays = Expert.from_task(lambda episode: np.cumsum([0, *np.equal(episode.actions, 4)]) % 2)
    encoder, accuracy = learn(three_tasks, stays)
    assert encoder.uses_actions
    assert accuracy() >= 0.99
    assert len(set(encoder.tasks([(0, 0)] * 2, actions=[4]))) == 2
    with pytest.raises(WayfoldError, match="Pass `actions`"):
        encoder.tasks([(0, 0)] * 2)


@pytest.mark.slow
def test_continuous_actions_do_not_hinder_the_encoder(learn):
    def steered():
        space = spaces.Box(0, 4.99, (1,))
        return gym.wrappers.TransformAction(three_tasks(), lambda push: int(push[0]), space)

    assert learn(steered)[1]() >= 0.99


def test_a_single_group_is_refused(learn):
    alike = Expert.from_task(lambda episode: ["same"] * len(episode.observations))
    with pytest.raises(WayfoldError, match="single group"):
        learn(three_tasks, alike, batch_steps=100)


def test_exact_learning_returns_the_best_round_if_none_is_perfect(monkeypatch):
    batch = SimilarityBatch(*np.zeros((2, 3, 1), "f4"), np.array([0, 1, 1]), np.array([3]))
    encoders = [SimpleNamespace(inputs=None, score=score) for score in (0.6, 0.9, 0.7)]
    monkeypatch.setattr(rounds.EncoderTraining, "_train", Mock(side_effect=encoders))
    monkeypatch.setattr(rounds, "_score", lambda encoder, _: encoder.score)
    monkeypatch.setattr(training, "assign_remaining_experts", lambda encoder, _: encoder)
    setup = [("alice", batch)], (spaces.Discrete(2),) * 2, LearnerOptions(max_rounds=3)
    learned = training.learn_encoder_exactly(*setup, seed=0, log_metrics=len, reused=None)
    assert learned.score == 0.9
