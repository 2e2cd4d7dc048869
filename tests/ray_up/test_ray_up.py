"""docs/cluster.md from `ray up` to `ray down`. The tests run in order, on one cluster."""

import json
import shutil
import socket

import pytest

import wayfold
from wayfold.envs.store import simulate_store
from wayfold.tracks.table_files import write_table

PRIVATE_EXPERT = """
import pathlib, time, wayfold
from key_door_expert import has_key

def judge(episode):
    while not pathlib.Path.home().joinpath("go").exists():  # Holds the job until a host is dead.
        time.sleep(0.1)
    return has_key(episode)

alice = wayfold.Expert.from_task(judge)
"""
SHARED_EXPERTS = """
import wayfold
from key_door_expert import has_key

bob, carol, dave, erin = [wayfold.Expert.from_task(has_key) for _ in range(4)]
"""
FIT = "fit", "tracks.parquet", "--cell", 10, "--chains", 6, "--sweeps", 300


@pytest.fixture(scope="module")
def submit(laptop, hosts, repository):
    """Starts a job from a project folder, on a cluster that is up."""
    laptop.ray("up", laptop.yaml, "--yes")
    laptop.wait_for(lambda: all("raylet" in host.commands() for host in hosts.values()), 1_200)
    tunnel = laptop.start("dashboard", laptop.yaml)
    laptop.wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", 8265)) == 0)

    project = laptop.folder / "project"
    project.mkdir()
    for module in repository.glob("examples/key_door*.py"):
        shutil.copy(module, project)
    (project / "team.py").write_text(SHARED_EXPERTS)
    (project / "private.py").write_text(PRIVATE_EXPERT)
    (project / ".rayignore").write_text("private.py\n")
    (project / "patient.toml").write_text("[cluster]\ndeadline = 900\n")
    write_table(project / "tracks.parquet", simulate_store(100))
    shutil.copy(project / "private.py", hosts["keeper"].home)

    def start(name, *arguments, runs="/root/runs"):
        job = "wayfold", *arguments, "--out", f"{runs}/{name}"
        address = "--address", "http://127.0.0.1:8265"
        return laptop.start("job", "submit", *address, "--working-dir", project, "--", *job)

    yield start
    tunnel.kill()


def fetched(laptop, job, name):
    assert job.wait(1_800) == 0, (laptop.folder / "log").read_text()[-4_000:]
    laptop.ray("rsync-down", laptop.yaml, f"/root/runs/{name}/", laptop.folder / name)
    assert (laptop.folder / name / "report.html").exists()
    return json.loads((laptop.folder / name / "result.json").read_text())


def rows(hosts, name):
    metrics = hosts["head"].home / "runs" / name / "metrics.jsonl"
    lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [row for row in map(json.loads, lines) if "host" in row]


def used(hosts, name):
    return {row["host"] for row in rows(hosts, name)}


def test_no_file_of_the_users_checkout_reaches_a_host(hosts, submit):
    for host in hosts.values():
        assert [*host.home.glob(".wayfold/venv/lib/*/site-packages/wayfold/envs/store.py")]
        assert [*host.home.parent.rglob("stray.*")] == []


def test_the_user_can_still_send_a_file_from_the_checkout(laptop, hosts, submit):
    laptop.ray("rsync-up", laptop.yaml, "stray.parquet", "/root/sent.parquet")
    assert (hosts["head"].home / "sent.parquet").exists()


def test_a_run_folder_that_ray_may_delete_is_refused(laptop, submit):
    assert submit("lost", *FIT, runs="runs").wait(1_800) != 0
    assert "Give an absolute --out" in (laptop.folder / "log").read_text()


def test_chains_run_on_every_host(laptop, hosts, submit):
    fetched(laptop, submit("calm", *FIT), "calm")
    assert used(hosts, "calm") == set(hosts)


def test_jobs_outlive_a_worker_host(laptop, hosts, submit):
    experts = [f"team:{name}" for name in ("bob", "carol", "dave", "erin")]
    experts.append(alice := f"private:alice@node:{hosts['keeper'].address}")
    named = [f"--expert={expert}" for expert in experts]
    train = submit("train", "train", "--env=key_door:KeyDoor", *named, "--config=patient.toml")
    laptop.wait_for(lambda: len(rows(hosts, "train")) == len(experts) or train.poll() is not None)
    assert used(hosts, "train") == set(hosts), (laptop.folder / "log").read_text()[-4_000:]
    fit = submit("shaken", *FIT)
    # A host that dies between two tasks loses nothing. Each chain's first task is over in a moment.
    laptop.wait_for(lambda: len(rows(hosts, "shaken")) >= 6)
    laptop.wait_for(lambda: "ray::_run" in hosts["victim"].commands())
    assert (train.poll(), fit.poll()) == (None, None)
    hosts["victim"].kill()
    (hosts["keeper"].home / "go").touch()

    result = fetched(laptop, train, "train")
    assert (result["tasks"], result["task_accuracy"], result["return"]) == (2, 1, 1)
    assert {fault["event"] for fault in result["faults"]} == {"restarted"}
    assert len(result["experts"]) == len(experts)
    assert {row["host"] for row in rows(hosts, "train") if "alice" in row["expert"]} == {"keeper"}
    assert alice in (laptop.folder / "train" / "config.toml").read_text()
    copies = {name: [*host.home.parent.rglob("private.py")] for name, host in hosts.items()}
    assert {name for name, found in copies.items() if _holds_alice(found)} == {"keeper"}

    fetched(laptop, fit, "shaken")
    assert any(row["restarts"] for row in rows(hosts, "shaken"))
    calm, shaken = (laptop.folder / name / "model.safetensors" for name in ("calm", "shaken"))
    assert calm.read_bytes() == shaken.read_bytes()


def _holds_alice(files):
    return any("alice" in file.read_text() for file in files)


def test_trials_run_on_the_hosts_that_are_left(laptop, hosts, submit):
    job = submit("sweep", "sweep", "--env=key_door:KeyDoor", "--expert=team:bob")
    result = fetched(laptop, job, "sweep")
    assert (len(result["trials"]), used(hosts, "sweep")) == (12, {"head", "keeper"})
    assert result["task_accuracy"] >= 0.99
    encoder = wayfold.load(laptop.folder / "sweep").encoder
    assert encoder.dimension == result["best"]["learner.dimension"]


def test_ray_down_stops_every_node(laptop, hosts, submit):
    laptop.ray("down", laptop.yaml, "--yes")
    assert "gcs_server" not in hosts["head"].commands()
    laptop.wait_for(lambda: "raylet" not in hosts["keeper"].commands(), 180)
