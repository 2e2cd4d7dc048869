import json
import shutil
import subprocess
import sys

import pytest

import wayfold
from wayfold.cli.commands import app

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture(autouse=True)
def in_examples(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(repository / "examples", tmp_path, dirs_exist_ok=True))
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_the_tutorial_runs_as_it_is_written(snippets, tmp_path):
    (_, *train), playing, (_, *peer) = snippets("docs/rewards-tutorial.md")
    app(train, standalone_mode=False)
    run = json.loads((tmp_path / "runs/key-door/result.json").read_text())
    assert (run["task_accuracy"], run["return"]) == (1, 1)
    assert "key_door_expert" not in sys.modules
    exec(playing, {})
    printed = subprocess.check_output([sys.executable, *peer], text=True)
    assert float(printed.removeprefix("Mean return:")) >= 0.95


@pytest.mark.slow
def test_popgym():
    run = wayfold.train("popgym.envs:popgym-RepeatFirstEasy-v0", "repeat_first:expert", out="run")
    assert run["return"] >= 0.95
