import inspect
import os
import re
import subprocess
import sys
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path

import pytest
from typer.main import get_command

import wayfold
from wayfold.cli.commands import COMMANDS, app

QUICK = "[dqn]\nmax_steps = 512\ntest_episodes = 2\n"


def test_help_loads_neither_ray_nor_torch(wayfold_command):
    command = [sys.executable, "-X", "importtime", wayfold_command, "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--expert" in done.stdout
    assert imported & {"typer", "ray", "torch"} == {"typer"}


def test_a_command_runs_on_a_python_without_memfd_create(tmp_path):
    """As conda's is. The supervisor must still learn of the scratch folder, and remove it."""
    program = "import os; del os.memfd_create; from wayfold.cli.main import main; main()"
    command, variables = [sys.executable, "-c", program, "--version"], {"TMPDIR": str(tmp_path)}
    printed = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert version("wayfold") in printed
    assert not [*tmp_path.iterdir()]


def test_a_mistake_on_an_experts_side_gives_one_message(run_wayfold, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import wayfold\nbob = wayfold.Expert.from_task(lambda e: [0])"
    )
    done = run_wayfold("train", "--expert", "mine:bob", "--out", "run")
    assert done.returncode == 2
    method, message = done.stderr.splitlines()
    assert method.startswith("Inferring the encoder exactly")
    assert re.fullmatch(r"wayfold: Expert mine:bob: .*wrong length.*", message)
    assert not (tmp_path / "run").exists()


def test_a_local_run_stays_on_loopback_and_in_its_folders(wayfold_command, tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    (tmp_path / "quick.toml").write_text(QUICK)
    calls = "connect,bind,sendto,sendmsg,sendmmsg,openat,mkdir,mkdirat"
    tracer = "strace", "-f", "--seccomp-bpf", "-qq", "-e", f"trace={calls}", "-o", scratch
    subprocess.run(
        [*tracer, wayfold_command, "train", "--config", "quick.toml", "--out", "run"],
        cwd=tmp_path,
        # Nothing else is inherited, since the test's own surroundings may already silence Ray.
        env={"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONDONTWRITEBYTECODE": "1"},
        check=True,
    )
    trace = scratch.read_text()
    found = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace)
    addresses = {ip_address(address.removeprefix("::ffff:")) for address in found}
    assert {address.is_loopback for address in addresses} == {True}, addresses

    written = re.findall(r'"([^"]+)", O_(?:WRONLY|RDWR)', trace)
    written += re.findall(r'mkdir(?:at)?\([^"]*"([^"]+)".* = 0', trace)
    paths = {tmp_path / path for path in written}
    assert tmp_path / "run" / "metrics.jsonl" in paths
    allowed = [tmp_path / "run", home / ".cache", Path("/dev"), Path("/proc")]
    temporary = {
        path for path in paths if path.is_relative_to("/tmp") and not path.is_relative_to(tmp_path)
    }
    assert not {path for path in paths - temporary if not any(map(path.is_relative_to, allowed))}


def test_the_version(run_wayfold):
    assert run_wayfold("--version").stdout == f"wayfold {version('wayfold')}\n"


def test_results_go_to_stdout_and_messages_name_flags(run_wayfold, tmp_path):
    rows = (f"{track},0,door\n{track},1,till\n" for track in range(12))
    (tmp_path / "visits.csv").write_text("track_id,step,cell\n" + "".join(rows))
    done = run_wayfold("flows", "visits.csv", "--after", "door", "--out", "flows.csv")
    assert re.search(r"100.0% +12 +till", done.stdout)
    assert "till" not in done.stderr
    done = run_wayfold("flows", "visits.csv", "--after", "exit", "--out", "flows.csv")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Give --after one such as" in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_and_its_function_take_the_same_options(name):
    on_the_command_line = {option.name for option in get_command(app).commands[name].params}
    in_python = inspect.signature(getattr(wayfold, name)).parameters.keys()
    assert on_the_command_line == in_python - {"background"}  # A shell has its own way.
