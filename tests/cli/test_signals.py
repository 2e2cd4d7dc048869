"""Stopping real commands. `benchmarks/signals.py` does so at many more moments."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM

import psutil
import pytest

from wayfold.storage.tensors import read_description

# An expert that leaves all that a job can leave, and then holds the interpreter for hours.
STUCK = """
import pathlib, subprocess, sys, tempfile
from wayfold.storage.options import RunOptions
from wayfold.storage.files import whole_file
from wayfold.storage.run_folder import new_run

subprocess.Popen(["sleep", "600"], start_new_session=True)
tempfile.mkstemp()
with (
    new_run("diff", RunOptions(out="new/run")),
    whole_file(pathlib.Path("table.csv")),
):
    pathlib.Path("ready").write_text(sys.stdin.readline())
    sum(range(10**13))
"""
JUDGE = "judge", "--expert", "stuck:expert", "--out", "batches"


@pytest.fixture
def start(wayfold_command, tmp_path):
    """Start a command as a shell would, with an empty temporary folder."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "stuck.py").write_text(STUCK)
    (tmp_path / "table.csv").write_text("mine")
    jobs = []

    def run(*arguments, before=(), **streams):
        jobs.append(
            subprocess.Popen(
                ["env", "--default-signal", *before, wayfold_command, *arguments],
                cwd=tmp_path,
                env=os.environ | {"TMPDIR": str(tmp_path / "tmp"), "PYTHONDONTWRITEBYTECODE": "1"},
                text=True,
                process_group=0,
                **{"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, **streams},
            )
        )
        return jobs[-1]

    yield run
    for job in jobs:
        job.kill()


def wait_until(condition, job=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        assert job is None or job.poll() is None, job.stderr.read()
        time.sleep(0.01)


def family_of(job):
    return psutil.Process(job.pid).children(recursive=True)


def have_ended(processes):
    _, left = psutil.wait_procs(processes, timeout=0)
    try:
        return all(process.status() == psutil.STATUS_ZOMBIE for process in left)
    except psutil.NoSuchProcess:
        return have_ended(left)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("stop", "send"),
    [(SIGINT, os.killpg), (SIGTERM, os.kill), (SIGHUP, os.killpg), (SIGKILL, os.kill)],
)
def test_a_signal_ends_a_job_that_holds_the_interpreter(start, tmp_path, stop, send):
    job = start(*JUDGE)
    wait_until((tmp_path / "ready").exists, job)
    family = family_of(job)
    send(job.pid, stop)
    _, errors = job.communicate(timeout=5)
    assert (job.returncode, errors) == (-stop if stop == SIGKILL else 128 + stop, "")
    wait_until(lambda: have_ended(family), seconds=1)
    assert names_in(tmp_path) == {"tmp", "stuck.py", "table.csv", "ready"}
    assert (tmp_path / "table.csv").read_text() == "mine"


def test_ctrl_c_during_the_first_imports_gives_no_traceback(start):
    job = start(*JUDGE)
    wait_until(lambda: "numpy" in Path(f"/proc/{job.pid}/maps").read_text(), job)
    job.send_signal(SIGINT)
    assert (job.communicate(timeout=5)[1], job.returncode) == ("", 130)


def test_nohup_the_terminal_and_ctrl_z_work_as_usual(start, tmp_path):
    keyboard, terminal = pty.openpty()
    job = start(*JUDGE, before=["env", "--ignore-signal=HUP"], stdin=terminal)
    os.write(keyboard, b"typed\n")
    wait_until(lambda: (tmp_path / "ready").exists() and (tmp_path / "ready").read_text(), job)
    assert (tmp_path / "ready").read_text() == "typed\n"
    os.killpg(job.pid, SIGHUP)
    os.killpg(job.pid, signal.SIGTSTP)
    group = [process for process in family_of(job) if process.name() != "sleep"]
    wait_until(lambda: {process.status() for process in group} == {psutil.STATUS_STOPPED}, job)
    os.killpg(job.pid, signal.SIGCONT)
    job.terminate()
    assert job.wait(5) == 128 + SIGTERM


def test_a_job_that_is_killed_for_its_memory_says_so(start, tmp_path):
    job = start(*JUDGE)
    wait_until((tmp_path / "ready").exists, job)
    next(process for process in family_of(job) if process.name() == "sleep").parent().kill()
    assert "out of memory" in job.communicate(timeout=5)[1]
    assert (job.returncode, names_in(tmp_path / "tmp")) == (128 + SIGKILL, set())


@pytest.mark.parametrize(
    ("stage", "stop"),
    [pytest.param("encoder", SIGINT, marks=pytest.mark.slow), ("policy", SIGTERM)],
)
def test_a_signal_leaves_nothing_of_ray_and_no_half_written_file(start, tmp_path, stage, stop):
    metrics = tmp_path / "run" / "metrics.jsonl"
    job = start("train", "--out", "run")
    wait_until(lambda: metrics.exists() and stage in metrics.read_text(), job, seconds=300)
    family = family_of(job)
    os.killpg(job.pid, stop)
    _, errors = job.communicate(timeout=5)
    assert job.returncode == 128 + stop
    assert "Traceback" not in errors
    assert "PC: @" not in errors
    assert "raylet" not in errors
    assert len(family) > 4
    assert have_ended(family)
    assert names_in(tmp_path / "tmp") == set()
    assert not [*metrics.parent.rglob("*.partial")]
    assert all(map(read_description, metrics.parent.glob("checkpoints/*")))
    assert metrics.read_text().endswith("}\n")


def test_a_home_that_cannot_be_written_gives_no_warning(wayfold_command, tmp_path):
    (tmp_path / "plots.py").write_text("import matplotlib; matplotlib.get_cachedir(); exit(3)")
    (tmp_path / "home").touch()  # Unlike a mode, this stops root too.
    done = subprocess.run(
        [wayfold_command, "judge", "--expert", "plots:expert", "--out", "batches"],
        cwd=tmp_path,
        env={"HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert done.returncode
    assert "MPLCONFIGDIR" not in done.stderr


# The table's conversion is the first thing that `summarise` runs of the user's.
IN_A_PROGRAM = """
import ctypes, os, signal, sys, time, wayfold

def signalled():
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(60)

def dropping():
    ctypes.CFUNCTYPE(None)(signalled)()
    time.sleep(60)

def converting():
    try:
        signalled()
    except KeyboardInterrupt as error:
        raise SystemError from error

class Table:
    def __arrow_c_stream__(self, requested_schema=None):
        globals()[sys.argv[2]]()

def handlers():
    return [*map(signal.getsignal, range(1, 16)), sys.unraisablehook]

before = handlers()
try:
    wayfold.summarise(Table(), cell=5)
except KeyboardInterrupt:
    print(handlers() == before)
"""


@pytest.mark.parametrize(
    ("stop", "library", "ending"),
    [
        (SIGINT, "dropping", (0, "True\n")),
        (SIGINT, "converting", (0, "True\n")),
        (SIGTERM, "signalled", (-SIGTERM, "")),
    ],
)
def test_a_function_cleans_up_and_then_lets_the_signal_act(tmp_path, stop, library, ending):
    done = subprocess.run(
        ["env", "--default-signal", sys.executable, "-c", IN_A_PROGRAM, str(stop.value), library],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (done.returncode, done.stdout, done.stderr) == (*ending, "")
    assert names_in(tmp_path) == set()
