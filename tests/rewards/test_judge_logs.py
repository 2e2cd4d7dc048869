import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold.algorithms.episodes import Rollout
from wayfold.envs.experts import numbering
from wayfold.rewards.options import TrainOptions
from wayfold.rewards.problem import resolve_problem
from wayfold.storage import batches

SMALL = {"size": 3, "targets": [[0, 0], [2, 2], [0, 2]]}
REWARD = 123.456


def write_log(path, episodes, seed=0, **env_options):
    env, rows = gym.make("wayfold/SparseGrid-v0", max_episode_steps=40, **env_options), []
    env.action_space.seed(seed)
    for number in range(episodes):
        rollout = Rollout.begin(env, 1_000 * seed + number)
        while not rollout.ended:
            rollout.step(env, int(env.action_space.sample()))
        episode, rewards = rollout.episode, [None, *np.multiply(rollout.rewards, REWARD)]
        steps = zip(
            episode.observations, [None, *episode.actions], rewards, episode.infos, strict=True
        )
        for step, (observation, action, reward, info) in enumerate(steps):
            rows.append(
                {"episode": number, "step": step, "observation": [*observation], "action": action}
                | {"reward": reward, "task": info["task"]}
            )
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def problem_of(**arguments):
    return resolve_problem(TrainOptions.from_arguments({"out": "unused", **arguments}))


def test_a_log_is_judged_and_its_rewards_stay_behind(tmp_path):
    log = write_log(tmp_path / "log.parquet", 20, **SMALL)
    folder = wayfold.judge(expert=numbering, episodes=log, out=tmp_path / "batches")
    (path,) = folder.iterdir()
    batch, logged = pq.read_table(path), pq.read_table(log)
    assert batch.column_names == ["episode", "step", "observation", "action", "group"]
    assert b"123.4" not in batch.schema.metadata[b"wayfold"]
    assert batch["observation"].to_pylist() == logged["observation"].to_pylist()
    assert len({*zip(batch["group"].to_pylist(), logged["task"].to_pylist(), strict=True)}) == 3

    wayfold.judge(expert=numbering, episodes=log, out=folder)
    assert [*folder.iterdir()] == [path]


@pytest.mark.parametrize(("limit", "value"), [("MAX_NUMBERS", 1_000), ("MAX_FILES", 2)])
def test_judge_never_adds_more_than_train_reads(tmp_path, monkeypatch, limit, value):
    """Each log makes a batch of 82 rows with 6 numbers each, so two fit and a third does not."""
    monkeypatch.setattr(batches, limit, value)
    folder = tmp_path / "batches"
    logs = [write_log(tmp_path / f"{seed}.parquet", 2, seed, **SMALL) for seed in range(3)]
    for log in logs[:2]:
        wayfold.judge(expert=numbering, episodes=log, out=folder)
    with pytest.raises(wayfold.WayfoldError, match="would hold over"):
        wayfold.judge(expert=numbering, episodes=logs[2], out=folder)
    assert len(problem_of(expert=folder, policy="none").experts.stored[str(folder)].training) == 2


def test_a_reward_function_judges_a_log(tmp_path):
    def reward(seen):
        return float([*seen[-1]] == [2, 2] and any([*each] == [0, 0] for each in seen))

    log = write_log(tmp_path / "log.parquet", 8, **SMALL)
    folder = wayfold.judge(
        None, wayfold.Expert.from_reward(reward), episodes=log, out=tmp_path / "b"
    )
    rows = pq.read_table(*folder.iterdir()).to_pandas()
    has_key = rows.observation.map(lambda cell: not cell.any()).groupby(rows.episode).cummax()
    assert len({*zip(rows.group, has_key, strict=True)}) == rows.group.nunique() == 2


def test_a_folder_knows_the_spaces_of_all_its_logs(tmp_path):
    folder = tmp_path / "batches"
    wayfold.judge(None, numbering, episodes=write_log(tmp_path / "a.parquet", 9), out=folder)
    small = write_log(tmp_path / "b.parquet", 3, seed=1, **SMALL)
    wayfold.judge(None, numbering, episodes=small, steps=50, out=folder)
    problem = problem_of(expert=folder, policy="none")
    assert problem.spaces == (gym.spaces.MultiDiscrete([5, 5]), gym.spaces.Discrete(5))
    assert [len(batch.lengths) for batch in problem.experts.stored[str(folder)].training] == [9, 2]

    with pytest.raises(wayfold.WayfoldError, match="A policy needs an environment"):
        problem_of(expert=folder, policy="dqn")
    assert problem_of(expert=folder, env="wayfold/SparseGrid-v0").source.can_play

    wayfold.judge("wayfold/Grid-v0", numbering, episodes=small, out=tmp_path / "declared")
    assert problem_of(expert=tmp_path / "declared", policy="none").spaces == problem.spaces


@pytest.mark.slow
def test_an_encoder_is_trained_from_a_log_with_no_environment(tmp_path, local_ray, random_episode):
    log = write_log(tmp_path / "log.parquet", 150, **SMALL)
    folder = wayfold.judge(expert=numbering, episodes=log, out=tmp_path / "batches")
    run = wayfold.train(expert=folder, policy="none", out=tmp_path / "run")
    assert (run.env, run.tasks, run.task_accuracy) == ("logged episodes", 3, 1)
    observations, _, infos = random_episode(gym.make("wayfold/SparseGrid-v0", **SMALL), seed=5)
    pairs = zip(
        wayfold.load(run).tasks(observations), (info["task"] for info in infos), strict=True
    )
    assert len({*pairs}) == 3
    assert wayfold.train(expert=folder, policy="none", resume=True, out=run).tasks == 3
