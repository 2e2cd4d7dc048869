"""What a stopped job leaves, and when it may go on."""

import json
import os
import signal
import subprocess
import time

import pytest

import wayfold
from wayfold.envs.experts import numbering

WORLD = """
import os, time
from gymnasium.wrappers import TimeLimit
from wayfold.envs.grid import ReferenceGrid
import {name}_floor as floor

class World(ReferenceGrid):
    def step(self, action):
        if os.path.exists("{folder}/run/encoder.safetensors"):
            exec(open("{folder}/trouble").read())
        return super().step(action)

def make():
    return TimeLimit(World(size=floor.SIZE, targets=[(0, 0), (2, 2)], reward="sparse"), 20)
"""
EXPERT = """
import wayfold
def judge(episode):
    from {name}_labels import label
    return [label(info) for info in episode.infos]
expert = wayfold.Expert.from_task(judge)
"""
SETTINGS = """
learner.held_out_steps = 500
dqn = {max_steps = 512, test_episodes = 2, evaluation_episodes = 2}
cluster.deadline = 30
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Modules with names of their own, and the arguments for them. Trouble follows the encoder."""
    name = tmp_path.name
    files = {"world": WORLD, "expert": EXPERT, "floor": "SIZE = 3"}
    for part, text in (files | {"labels": "label = lambda info: info['task']"}).items():
        (tmp_path / f"{name}_{part}.py").write_text(text.format(name=name, folder=tmp_path))
    (tmp_path / "settings.toml").write_text(SETTINGS)
    (tmp_path / "trouble").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    return f"{name}_world:make", f"{name}_expert:expert"


def edit(folder, part, old, new):
    path = folder / f"{folder.name}_{part}.py"
    path.write_text(path.read_text().replace(old, new))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_failed_job_keeps_its_encoder_and_resumes_only_on_its_code(local_ray, project, tmp_path):
    run = tmp_path / "run"

    def train():
        return wayfold.train(*project, policy="plan", out=run, resume=True)

    (tmp_path / "trouble").write_text("1 / 0")
    with pytest.raises(wayfold.WayfoldError, match="ZeroDivisionError"):
        train()
    (tmp_path / "trouble").write_text("")
    assert len(set(wayfold.load(run).tasks([(1, 1), (0, 0)]))) == 2
    exported = wayfold.export(run, project[1], out=tmp_path / "exported")
    assert len(json.loads((exported.path / "machine.json").read_text())["blocks"]) == 1

    before = contents(run)
    for part, old, new, named in [
        ("floor", "3", "44", "the environment"),
        ("labels", "['task']", "['task'] > 0", f"the expert {project[1]}"),
    ]:
        edit(tmp_path, part, old, new)
        with pytest.raises(wayfold.WayfoldError, match=f"code of {named} has changed"):
            train()
        assert contents(run) == before
        edit(tmp_path, part, new, old)
    assert train()["share_of_optimum"] > 0.98
    edit(tmp_path, "floor", "3", "44")
    with pytest.raises(wayfold.WayfoldError, match="has changed"):
        train()


@pytest.mark.slow
def test_the_encoder_outlives_kill_9_during_dqn(project, wayfold_command, run_wayfold, tmp_path):
    job = ["train", "--env", project[0], "--config", "settings.toml"]
    (tmp_path / "trouble").write_text("time.sleep(0.1)")
    command = [wayfold_command, *job, "--expert", project[1], "--out", "run"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as process:
        while not (tmp_path / "run" / "machine.json").exists() and process.poll() is None:
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)
    (tmp_path / "trouble").write_text("")
    assert not (tmp_path / "run" / "result.json").exists()
    assert wayfold.load(tmp_path / "run").encoder.task_count == 2
    assert run_wayfold(*job, "--encoder", "run", "--out", "next").returncode == 0


@pytest.mark.slow
def test_an_environment_that_hangs_after_the_encoder_stops_the_job(project, run_wayfold, tmp_path):
    (tmp_path / "trouble").write_text("time.sleep(1000)")
    job = "--env", project[0], "--expert", project[1], "--config", "settings.toml", "--out", "run"
    done = run_wayfold("train", *job)
    assert (done.returncode, "step did not return within 30 s" in done.stderr) == (2, True)


def test_a_folder_takes_no_batch_from_changed_code(project, tmp_path):
    def judge(expert=project[1]):
        return wayfold.judge(project[0], expert, steps=100, out=tmp_path / "batches")

    judge()
    judge()
    edit(tmp_path, "labels", "['task']", "['task'] > 0")
    with pytest.raises(wayfold.WayfoldError, match="its code has changed"):
        judge()
    judge(numbering)
    edit(tmp_path, "floor", "3", "44")
    with pytest.raises(wayfold.WayfoldError, match=f"code of {project[0]} has changed"):
        judge(numbering)
    assert len([*(tmp_path / "batches").iterdir()]) == 3


@pytest.mark.slow
def test_walks_are_not_recalled_after_any_change_of_code(local_ray, project, tmp_path):
    def train(name, **options):
        key = wayfold.Expert.from_reward(
            lambda seen: float([*seen[-1]] == [2, 2] and [0, 0] in [[*one] for one in seen[1:]])
        )
        out = tmp_path / name
        return wayfold.train(project[0], reward_of=key, policy="plan", out=out, **options)

    first = train("first")
    assert train("same", encoder=first)["recalled_steps"] > 0
    edit(tmp_path, "floor", "SIZE", "WALLS = []\nSIZE")
    assert train("changed", encoder=first)["recalled_steps"] == 0
