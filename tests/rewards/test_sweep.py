"""`sweep`, end to end on real Ray and Tune."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from ray import cloudpickle

import wayfold
from wayfold import WayfoldError
from wayfold.rewards.options import SweepOptions
from wayfold.rewards.problem import resolve_problem
from wayfold.rewards.sweep import SweepBatches, make_trials

THREE_TARGETS = {"size": 3, "targets": [[0, 0], [2, 2], [0, 2]]}
SMALL = {
    "env_options": THREE_TARGETS,
    "max_episode_steps": 16,
    "learner": {"batch_steps": 200, "held_out_steps": 1_000, "max_rounds": 2},
}
# With so small a step, a trial learns nothing.
SPACE = {"learner": {"learning_rate": [1e-9, 6e-3], "dimension": [4, 8]}}
SWEEP = partial(
    wayfold.sweep,
    expert="wayfold.envs.experts:numbering",
    trainer="match",  # `triplet` needs many times as many steps.
    config=SMALL | {"sweep": {"space": SPACE, "first_rung": 1}},
)


def points(**config):
    return SweepOptions.resolve(config, {"out": "run"}).points()


@pytest.fixture(scope="module")
def run(local_ray, tmp_path_factory):
    return SWEEP(out=tmp_path_factory.mktemp("sweep"), policy="plan")


@pytest.mark.slow
def test_the_run_loads_as_its_best_trial(run, random_episode):
    scores = [trial["score"] for trial in run["trials"]]
    assert (len(scores), scores) == (4, sorted(scores, reverse=True))
    assert run["best"]["learner.learning_rate"] == 6e-3
    assert any(trial["stopped"] for trial in run["trials"])
    agent = wayfold.load(run)
    assert agent.encoder.dimension == run["best"]["learner.dimension"]
    env, pairs = gym.make("wayfold/Grid-v0", **THREE_TARGETS), set()
    for observations, _, infos in (random_episode(env, seed) for seed in range(10)):
        pairs |= {*zip(agent.tasks(observations), (info["task"] for info in infos), strict=True)}
    assert len(pairs) == len(dict(pairs)) == 3
    assert run["share_of_optimum"] > 0.9
    assert "<th>learner.dimension</th>" in run.report.read_text()


@pytest.mark.slow
def test_a_resumed_sweep_is_the_one_left_alone(run, on_a_full_disk, tmp_path):
    again = on_a_full_disk(partial(SWEEP, out=tmp_path, policy="plan"), full_at=[5])
    assert again.to_dict() == run.to_dict()


@pytest.mark.slow
def test_the_default_trainer_tries_margins(local_ray, tmp_path):
    config = {"env_options": THREE_TARGETS, "learner": {"dimension": 8}}
    run = wayfold.sweep(config=config, out=tmp_path)
    assert sorted(trial["settings"]["learner.margin"] for trial in run["trials"]) == [0.25, 1, 4]
    assert (run["trainer"], run["tasks"], run["task_accuracy"]) == ("triplet", 3, 1)


@pytest.mark.slow
def test_trials_can_be_scored_by_return(local_ray, tmp_path):
    search = {"score": "return", "space": {"dqn.max_steps": [16, 4_000]}}
    run = SWEEP(out=tmp_path, config=SMALL | {"sweep": search})
    assert (run["best"], run["policy"]) == ({"dqn.max_steps": 4_000}, "dqn")
    assert run["trials"][0]["score"] > run["trials"][1]["score"]
    assert wayfold.load(run).policy


def test_a_trial_larger_than_the_cluster_is_refused(local_ray, tmp_path):
    with pytest.raises(WayfoldError, match="Each trial takes 999 CPUs"):
        wayfold.sweep(out=tmp_path / "run", config={"sweep": {"cpus": 999}})
    assert not (tmp_path / "run").exists()


def test_no_expert_travels_with_a_trial():
    secret = wayfold.Expert.from_task(lambda episode: ["SECRET"] * len(episode.observations))
    config = SMALL | {"sweep": {"score": "return"}}
    options = SweepOptions.resolve(config, {"expert": secret, "out": "run"})
    trials = make_trials(resolve_problem(options), options.points(), SweepBatches([], [], {}))
    assert b"SECRET" in cloudpickle.dumps(options)
    assert b"SECRET" not in cloudpickle.dumps([trials, options.at({"learner.margin": 2.0})])


def test_the_default_space_leaves_out_what_is_fixed_or_idle():
    assert len({tuple(point.items()) for point in points()}) == 12
    assert {(*point,) for point in points(trainer="match")} == {("learner.dimension",)}
    assert {(*point,) for point in points(learner={"dimension": 8})} == {("learner.margin",)}
    assert len(points(sweep={"trials": 5})) == 5


def test_a_space_is_the_same_however_it_is_written():
    nested = {"trainer": "em", "learner": {"width": [8, 16, 8]}}
    dotted = {"trainer": ["em"], "learner.width": np.array([8, 16])}
    assert points(sweep={"space": nested}) == points(sweep={"space": dotted})


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"margin": [1, 2]}, r"Did you mean learner\.margin\?"),
        ({"learner.dimension": [8, 0]}, r"learner\.dimension cannot be 0"),
        ({"learner.dimension": []}, "nothing to sweep"),
        ({"learner.width": [8, None]}, "None not at all"),
        ({"seed": [1, 2]}, "All trials share one seed"),
        ({"dqn.gamma": [0.9]}, 'sweep.score = "return"'),
        ({"learner.width": range(1, 100), "learner.dimension": range(1, 100)}, "9,801 points"),
    ],
)
def test_a_bad_space_is_refused_before_anything_starts(tmp_path, space, message):
    with pytest.raises(WayfoldError, match=message):
        wayfold.sweep(out=tmp_path / "run", config={"sweep": {"space": space}})
    assert not (tmp_path / "run").exists()
