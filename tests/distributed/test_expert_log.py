"""The learner is a program of its own, so that all that it writes can be searched."""

import os
import re
import subprocess
import sys
from pathlib import Path

EXPERTS = """
import ctypes, logging, os, subprocess, sys, warnings, wayfold

def say(word):
    print("SECRET print", word)
    print("SECRET stderr", word, file=sys.__stderr__)
    logging.warning("SECRET logging %s", word)
    logging.getLogger("ray").error("SECRET ray %s", word)
    warnings.warn(f"SECRET warning {word}")
    ctypes.CDLL(None).dprintf(1, f"SECRET C {word}\\n".encode())
    subprocess.run(["echo", "SECRET child", word])

class SECRETError(wayfold.WayfoldError):
    pass

def raising(*_):
    say("calling")
    raise SECRETError("SECRET text") from KeyError("SECRET cause")

say("importing")
judge = wayfold.Expert.from_task(raising)
exiting = wayfold.Expert.from_reward(lambda _: sys.exit("SECRET exit"))
misfit = wayfold.Expert.from_task(lambda _: SECRETError())
"""
LEARNER = """
import pathlib, ray, traceback, wayfold
from wayfold.distributed import expert_pool
from wayfold.distributed.runtime import ray_running

expert_pool.MAX_FAILURES = 1
with ray_running("local"):
    for expert in ("team:judge", "team:exiting", "team:misfit", "broken:expert"):
        try:
            wayfold.train(expert=expert, policy="none", out="run")
        except wayfold.WayfoldError as error:
            print(error)
            traceback.print_exception(error.__context__ or error)
    session = pathlib.Path(ray._private.worker._global_node.get_session_dir_path())
    logs = [path for path in session.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in logs)
    assert not [path for path in logs if b"SECRET" in path.read_bytes()]
"""


def test_what_an_expert_prints_or_raises_is_in_its_own_log_alone(tmp_path):
    (tmp_path / "team.py").write_text(EXPERTS)
    (tmp_path / "broken.py").write_text("wage = {'SECRET syntax': 5")
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-c", LEARNER]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "SECRET" not in done.stdout + done.stderr

    judge, exiting, misfit, broken = done.stdout.splitlines()
    assert judge.startswith("Expert team:judge: Its judge raised ValueError.")
    assert "Return one hashable task per observation" in misfit
    ways = "print", "stderr", "logging", "ray", "warning", "C", "child"
    said = [f"{way} {word}" for way in ways for word in ("importing", "calling")]
    for message, kept in [(judge, [*said, "text"]), (exiting, ["exit"]), (broken, ["syntax"])]:
        log = Path(re.search(r"are in (\S+) on ", message)[1])
        assert log.stat().st_mode & 0o777 == 0o600
        assert [text for text in kept if f"SECRET {text}" not in log.read_text()] == []
