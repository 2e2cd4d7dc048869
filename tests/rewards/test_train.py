import json
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import ray
from gymnasium.wrappers import TimeLimit, TransformObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wayfold
from wayfold.envs.grid import ReferenceGrid
from wayfold.storage.run_contents import CURVES, METRICS

pytestmark = pytest.mark.usefixtures("local_ray")

QUICK = {
    "learner": {"held_out_steps": 3_000},
    "dqn": {"max_steps": 2_048, "test_episodes": 8, "evaluation_episodes": 8},
}


@pytest.fixture(scope="module")
def sparse_run(local_ray, tmp_path_factory):
    return wayfold.train("wayfold/SparseGrid-v0", out=tmp_path_factory.mktemp("sparse"))


def test_the_loaded_agent_is_near_the_optimum_from_every_start(sparse_run):
    agent, env, returns = wayfold.load(sparse_run), gym.make("wayfold/SparseGrid-v0"), {}
    for seed in range(200):
        observation, _ = env.reset(seed=seed)
        if (start := tuple(observation)) not in returns:
            agent.reset()
            returns[start] = 0
            for _ in range(100):
                observation, reward, *_ = env.step(agent.act(observation))
                returns[start] += reward
    assert len(returns) == 25
    assert np.mean(list(returns.values())) >= 0.98 * 35.32
    assert sparse_run["return"] == pytest.approx(np.mean(list(returns.values())), rel=0.01)
    assert sparse_run["task_switches"] == sparse_run["return"]


def test_stable_baselines_evaluates_the_agent(sparse_run):
    envs = make_vec_env(partial(gym.make, "wayfold/SparseGrid-v0"), 3, seed=0)
    returns, _ = evaluate_policy(wayfold.load(sparse_run), envs, 9, return_episode_rewards=True)
    assert min(returns) >= 34


def test_the_run_folder(sparse_run):
    files = {
        "config.toml",
        "metrics.jsonl",
        "report.html",
        "encoder.safetensors",
        "policy.safetensors",
        "machine.json",
        "machine.dot",
        "events.out.tfevents.wayfold",
    }
    assert {file.name for file in sparse_run.path.iterdir()} == {*files, "result.json"}
    assert json.loads((sparse_run.path / "result.json").read_text()) == sparse_run.to_dict()
    assert (sparse_run["format"], sparse_run["separated"], sparse_run["warnings"]) == (1, True, [])
    assert sparse_run["policy_steps"] < 24_000  # It was proved optimal before its patience ran out.
    assert sparse_run.report.read_text().count('src="data:image/png') == 4


def test_playing_needs_neither_ray_nor_torch(sparse_run):
    program = (
        "import sys, wayfold; wayfold.load(sys.argv[1]).act([0, 0]); wayfold.TaskAwareObservation;"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, sparse_run]) == b"set()\n"


@pytest.mark.slow
def test_one_seed_gives_one_result_and_the_saved_config_repeats_it(tmp_path):
    def stored(name, **arguments):
        run = wayfold.train(out=tmp_path / name, **arguments)
        timeless = (file for file in run.path.iterdir() if file.name not in (METRICS, CURVES))
        return {file.name: file.read_bytes() for file in timeless}

    first = stored("first", seed=3, config=QUICK)
    assert stored("again", config=tmp_path / "first" / "config.toml") == first
    other = stored("other", seed=4, config=QUICK)
    assert all(other[name] != first[name] for name in ["encoder.safetensors", "policy.safetensors"])
    assert ray.is_initialized()


def test_a_resumed_job_goes_on_where_it_stopped(on_a_full_disk, tmp_path):
    train = partial(wayfold.train, env="wayfold/Grid-v0", out=tmp_path)
    config = {"env_options": {"size": 3, "targets": [[0, 0], [2, 2]]}, "max_episode_steps": 20}
    config |= QUICK | {"dqn": QUICK["dqn"] | {"max_steps": 3 * 4_096, "counterfactuals": False}}
    run = on_a_full_disk(partial(train, config=config), full_at=[4])
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    steps = [row["steps"] for row in rows if row["stage"] == "policy"]
    assert (len(steps), steps) == (4, sorted(set(steps)))
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("policy/return")
    assert [point.step for point in curve] == steps
    assert np.diff([point.wall_time for point in curve]).min() > 0
    assert (run["task_accuracy"], run["share_of_optimum"] > 0.95) == (1, True)


def test_an_encoder_is_reused_without_experts(sparse_run, tmp_path, caplog):
    caplog.set_level("INFO", "wayfold")

    class Mine(ReferenceGrid):
        pass

    run = wayfold.train(
        lambda: TimeLimit(Mine(), 20), encoder=sparse_run, config=QUICK, out=tmp_path
    )
    before, after = ((one.path / "encoder.safetensors").read_bytes() for one in (sparse_run, run))
    assert after == before
    assert "Reusing the encoder as it is, because" in caplog.text
    assert (run["experts"], run["trainer"], run["policy_steps"]) == ([], None, 2_048)


@pytest.mark.slow
def test_the_report_says_when_the_task_depends_on_something_unseen(tmp_path, caplog):
    caplog.set_level("INFO", "wayfold")
    rng = np.random.default_rng(0)
    moody = wayfold.Expert.from_task(
        lambda episode: [rng.integers(2)] * len(episode.observations), name="<b>moody</b>"
    )
    config = {"learner": {"max_rounds": 1, "held_out_steps": 8_000}}
    run = wayfold.train(expert=moody, policy="none", config=config, out=tmp_path)
    page = run.report.read_text()
    assert "on rounds of sampled batches, because" in caplog.text
    assert run["separated"] is False
    assert "It remembers" not in caplog.text
    assert "failed to separate the tasks of &lt;b&gt;moody" in page
    assert "Equal histories got different groups" in page
    assert "<b>" not in page
    assert 'class="good"' not in page


def with_nan():
    return TransformObservation(
        ReferenceGrid(), lambda cell: cell * np.nan, gym.spaces.Box(0, 4, (2,))
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"env": "Pendulum-v1", "policy": "dqn"}, "needs Discrete actions.*policy='sac'"),
        ({"env": "wayfold/PixelGrid-v0", "policy": "plan"}, "takes no images"),
        (
            {"config": {"learner": {"keys": ["image"]}}},
            "names 'image', and the observation has none",
        ),
        ({"env": with_nan}, "NaN"),
        ({"expert": "experts.py:alice"}, "not of the form module:name"),
        ({"expert": len}, "Expert.from_task"),
        ({"trainer": "best"}, "'match', 'triplet' or 'em'"),
        ({"config": {"dimension": 4}}, "Did you mean learner.dimension"),
        ({"config": {"env_options": {"colour": 1}}}, "unexpected keyword argument 'colour'"),
        ({"config": {"env_options": {"size": None}}}, "must fit in TOML"),
        ({"encoder": "nowhere"}, "not a finished run"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(tmp_path, arguments, cause):
    with pytest.raises(wayfold.WayfoldError, match=cause):
        wayfold.train(out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
