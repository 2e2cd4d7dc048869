import json
import re
import runpy
import shutil
import subprocess
import sys
import time

import pytest

import wayfold
from wayfold.cli.commands import app
from wayfold.envs.store import simulate_store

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
def test_the_owners_tutorial_runs_as_it_is_written(snippets, wayfold_command, tmp_path):
    *servers, (_, *train), playing, checking, (_, *revoke) = snippets("docs/owners-tutorial.md")
    processes = [subprocess.Popen([wayfold_command, *words]) for _, *words in servers]
    try:
        while len([*tmp_path.glob("*.invite")]) < 3:
            assert [process.poll() for process in processes] == [None] * 3
            time.sleep(0.1)
        app(train, standalone_mode=False)
        run = json.loads((tmp_path / "runs/owners/result.json").read_text())
        assert [expert["verdict"] for expert in run["experts"]] == ["agrees"] * 3
        assert not {"key_door_expert", "key_door_reward"} & sys.modules.keys()
        exec(playing + checking, {})
        app(revoke, standalone_mode=False)
        with pytest.raises(wayfold.WayfoldError, match="revoked"):
            app([*train, "--overwrite"], standalone_mode=False)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def percentage_printed_by(script, argument, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, argument])
    runpy.run_path(script, run_name="__main__")
    return float(re.findall(r"on ([\d.]+)% of held-out", capsys.readouterr().out)[-1])


def test_the_tune_search_over_the_encoder(monkeypatch, capsys):
    # Chance is about a fifth, and the script draws its margin at random.
    assert percentage_printed_by("tune_encoder.py", "1", monkeypatch, capsys) > 30


@pytest.mark.slow
def test_the_tune_search_over_the_phmm(monkeypatch, capsys):
    wayfold.summarise(simulate_store(40, rate=1), cell=10, out="visits.parquet")
    assert percentage_printed_by("tune_phmm.py", "visits.parquet", monkeypatch, capsys) > 50


@pytest.mark.slow
def test_popgym():
    run = wayfold.train("popgym.envs:popgym-RepeatFirstEasy-v0", "repeat_first:expert", out="run")
    assert run["return"] >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "least"), [("sac_point_mass.py", 1.5), ("maskable_ppo.py", 0.95)], ids=str
)
def test_an_encoder_under_another_library(script, least):
    printed = subprocess.check_output([sys.executable, script], text=True)
    assert float(printed.rpartition("Mean return:")[2]) >= least
