import subprocess
import sys

import pytest

import wayfold

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture(autouse=True)
def in_examples(repository, monkeypatch):
    monkeypatch.chdir(repository / "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_an_environment_of_ones_own_and_stable_baselines(tmp_path):
    run = wayfold.train("key_door:KeyDoor", "key_door_expert:expert", out=tmp_path)
    assert (run["task_accuracy"], run["return"]) == (1, 1)
    assert "key_door_expert" not in sys.modules
    printed = subprocess.check_output([sys.executable, "stable_baselines.py", run], text=True)
    assert float(printed.removeprefix("Mean return:")) >= 0.95


@pytest.mark.slow
def test_popgym(tmp_path):
    run = wayfold.train(
        "popgym.envs:popgym-RepeatFirstEasy-v0", "repeat_first:expert", out=tmp_path
    )
    assert run["return"] >= 0.95
