"""Jobs on a real Ray whose experts are real `wayfold serve` commands."""

import json
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.serving.invitations import Invitation

SMALL = {"env_options": {"size": 3, "targets": [[0, 0], [2, 2]]}, "max_episode_steps": 20}
QUICK = {"learner": {"batch_steps": 300, "held_out_steps": 300, "max_rounds": 2}, **SMALL}
NAMING = "wayfold.envs.experts:naming"
OWNER = """
import os, pathlib, time, wayfold

def reward(seen):
    return 7.25 * (tuple(seen[-1]) == (2, 2) and any(tuple(cell) == (0, 0) for cell in seen))

def judge(episode):
    calls = pathlib.Path("calls")
    with calls.open("a") as file:
        file.write(".")
    if calls.stat().st_size == 15:  # Some requests into the job.
        pathlib.Path("stuck").touch()
        time.sleep(600)
    return [info["task"] for info in episode.infos]

paying, sticking = wayfold.Expert.from_reward(reward), wayfold.Expert.from_task(judge)
"""


def wait_for(path):
    until = time.monotonic() + 300
    while not path.exists():
        assert time.monotonic() < until
        time.sleep(0.05)


@pytest.fixture
def serve(wayfold_command, tmp_path, monkeypatch):
    """Start a server in the owner's folder. The test works in a folder beside it."""
    owner, processes = tmp_path / "owner", []
    owner.mkdir()
    (owner / "private.py").write_text(OWNER)
    (owner / "small.toml").write_text("[env_options]\nsize = 3\ntargets = [[0, 0], [2, 2]]\n")
    monkeypatch.chdir(tmp_path)

    def start(expert, *flags, listen="127.0.0.1:0"):
        words = "--expert", expert, "--listen", listen, "--invite", "a.invite", *flags
        command = [wayfold_command, "serve", "--config", "small.toml", *words]
        processes.append(subprocess.Popen(command, cwd=owner))
        wait_for(owner / "a.invite")
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()


def test_a_served_reward_gives_the_agent_that_an_actor_gives(
    serve, local_ray, tmp_path, monkeypatch
):
    process = serve("private:paying", "--share-rewards")
    served = wayfold.train(reward_of="owner/a.invite", policy="plan", config=SMALL, out="served")
    monkeypatch.syspath_prepend(tmp_path / "owner")
    direct = wayfold.train(reward_of="private:paying", policy="plan", config=SMALL, out="direct")
    assert (served.task_accuracy, served.faults) == (1, [])
    assert served["return"] == direct["return"] > 0
    assert len({(run.path / "plan.safetensors").read_bytes() for run in (served, direct)}) == 1

    secret = Invitation.read(tmp_path / "owner/a.invite").secret.encode()
    assert not [path for path in served.path.iterdir() if secret in path.read_bytes()]
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    assert process.wait(10) == 143
    assert not [each for each in family if each.is_running()]


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["restarted", "dropped", "skipped"])
def test_a_server_is_killed_or_hangs_in_mid_run(fate, serve, local_ray, tmp_path):
    process, experts = serve("private:sticking"), ["owner/a.invite", NAMING]
    address = Invitation.read(tmp_path / "owner/a.invite").address

    def kill():
        wait_for(tmp_path / "owner/stuck")
        if fate != "skipped":
            process.kill()
        if fate == "restarted":
            time.sleep(1)
            serve("private:sticking", listen=address)

    limits = {"dropped": {"wait": 2}, "skipped": {"deadline": 20}}.get(fate, {"wait": 200})
    config = {**QUICK, "cluster": limits}
    with ThreadPoolExecutor(1) as pool:
        killed = pool.submit(kill)
        run = wayfold.train(expert=experts, policy="none", config=config, out="r")
        killed.result()
    assert [(fault.expert, fault.event) for fault in run.faults] == [("owner/a.invite", fate)]
    assert run.task_accuracy == 1
    if fate == "restarted":
        calm = wayfold.train(expert=experts, policy="none", config=config, out="c")
        assert len({(each.path / "encoder.safetensors").read_bytes() for each in (run, calm)}) == 1


@pytest.mark.slow
def test_compare_and_sweep_take_a_server_beside_an_actor_and_a_folder(serve, local_ray):
    serve(NAMING)
    folder = wayfold.judge(expert=NAMING, steps=1_000, config=SMALL, out="folder")
    experts = ["owner/a.invite", NAMING, folder]
    space = {"sweep": {"space": {"learner.dimension": [4, 8]}}}
    swept = wayfold.sweep(expert=experts, trainer="match", config=QUICK | space, out="swept")
    arms = {"compare": {"seeds": 1, "steps": 64}, "dqn": {"test_episodes": 1}}
    compared = wayfold.compare(expert=experts, config=QUICK | arms, out="compared")
    for run in swept, compared:
        assert [expert.verdict for expert in run.experts] == ["agrees"] * 3


@pytest.mark.slow
def test_a_job_is_told_what_the_owner_does_not_allow(serve, local_ray):
    serve("private:paying", "--max-steps", "500")
    with pytest.raises(WayfoldError, match=r"shares no rewards.* `share_rewards=True`"):
        wayfold.train(reward_of="owner/a.invite", config=SMALL, out="run")
    with pytest.raises(WayfoldError, match=r"MultiDiscrete\(\[3 3\]\).*MultiDiscrete\(\[5 5\]\)"):
        wayfold.train(expert=["owner/a.invite", NAMING], out="run")
    run = wayfold.train(expert=["owner/a.invite", NAMING], policy="none", config=SMALL, out="run")
    assert (run.task_accuracy, [fault.event for fault in run.faults]) == (1, ["dropped"])
    assert "allows 500 steps in all" in run.warnings[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"listen": "7700"}, "Give `listen=HOST:PORT`"),
        ({"listen": "taken"}, "Address already in use"),
        ({"advertise": "http://x/"}, "is no address"),
        ({"invite": "notes.txt"}, "is no invitation"),
        ({"invite": ["a.invite", "elsewhere/b.invite"]}, "in one folder"),
        ({"invite": "notes.txt/a.invite"}, "Cannot write to notes.txt"),
        ({"expert": "json:loads"}, "loads in json is a function"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(change, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    options = {"expert": NAMING, "listen": "127.0.0.1:0", "invite": "a.invite", **change}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        if options["listen"] == "taken":
            options["listen"] = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(WayfoldError, match=cause):
            wayfold.serve(background=True, **options)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "mine")]


def test_the_invitation_has_the_advertised_address(tmp_path):
    path = tmp_path / "a.invite"
    where = {"listen": "127.0.0.1:0", "advertise": "lab.example:443", "invite": path}
    with wayfold.serve(expert=NAMING, background=True, **where):
        assert json.loads(path.read_text())["address"] == "lab.example:443"
