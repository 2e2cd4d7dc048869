"""What starting Ray does to the user's process, folders and files."""

import json
import os
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, re, signal, subprocess, sys, threading
from pathlib import Path
import psutil, ray
from wayfold.distributed.runtime import ray_running

def handlers():
    caught = int(re.search(r"SigCgt:\\s*(\\w+)", Path("/proc/self/status").read_text())[1], 16)
    return [(signal.getsignal(number), caught >> number - 1 & 1) for number in range(1, 16)]

def running():
    children = psutil.Process().children(recursive=True)
    return [child.name() for child in children if child.status() != psutil.STATUS_ZOMBIE]

def job(address):
    with ray_running(address):
        assert ray.get(ray.remote(lambda: 7).remote(), timeout=100) == 7
        return dict(ray.get_runtime_context().runtime_env)

def interrupt_rays_start():
    while "gcs_server" not in running():
        pass
    os.kill(os.getpid(), signal.SIGINT)

before, shipped = handlers(), []
for address in sys.argv[1:]:
    if address == "interrupted":
        threading.Thread(target=interrupt_rays_start).start()
        try:
            job("local")
        except KeyboardInterrupt:
            continue
    shipped.append(job(address))
left = [*os.listdir(os.environ["TMPDIR"]), *running()]
print(json.dumps({"shipped": shipped, "left": left, "same_handlers": handlers() == before}))
"""
OTHER_CLUSTER = """
import sys, ray
from wayfold.distributed.runtime import ray_running

with ray_running("local"):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def under_uv_run(folder, *addresses, **variables):
    """Ray knows `uv run` by the command line of an ancestor, which this shell is given."""
    (folder / "program.py").write_text(PROGRAM)
    (folder / "run").write_text('env --default-signal "$PYTHON" "$@"; exit $?')
    (temporary := folder / ("long" * 30)).mkdir()
    printed = subprocess.check_output(
        ["uv", "run", "program.py", *addresses],
        executable="bash",
        cwd=folder,
        env=os.environ | {"PYTHON": sys.executable, "TMPDIR": str(temporary), **variables},
        timeout=300,
    )
    return json.loads(printed.splitlines()[-1])


def test_a_local_ray_ships_nothing_and_leaves_nothing(tmp_path):
    found = under_uv_run(tmp_path, "local")
    assert found == {"shipped": [{}], "left": [], "same_handlers": True}


@pytest.mark.slow
def test_ctrl_c_during_rays_start_leaves_nothing(tmp_path):
    found = under_uv_run(tmp_path, "interrupted", "local")
    assert found == {"shipped": [{}], "left": [], "same_handlers": True}


@pytest.mark.slow
def test_one_process_runs_local_jobs_and_joins_a_cluster_in_any_order(tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray" / "auth_token").write_text(token := "0123456789abcdef" * 4)
    with subprocess.Popen(
        [sys.executable, "-c", OTHER_CLUSTER],
        env=os.environ | {"RAY_AUTH_TOKEN": token},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as cluster:
        address = cluster.stdout.readline().strip()
        # That cluster listens on loopback alone, so the program must not look for a route to it.
        variables = {"HOME": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        found = under_uv_run(tmp_path, "local", address, "local", **variables)
    assert found == {"shipped": [{}] * 3, "left": [], "same_handlers": True}
