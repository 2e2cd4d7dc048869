"""`kill -9` a job at random moments, resume it each time, and compare it with one left alone.

python benchmarks/kills.py fit train sweep --kills 10
"""

import argparse
import json
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet
from safetensors.numpy import load_file

import wayfold
from wayfold.envs.store import simulate_store

SMALL_SWEEP = 'trainer = "match"\nlearner.batch_steps = 1_000\nsweep.first_rung = 1'
READERS = {
    ".toml": lambda file: tomllib.loads(file.read_text()),
    ".json": lambda file: json.loads(file.read_text()),
    ".jsonl": lambda file: [*map(json.loads, file.read_text().splitlines())],
    ".safetensors": load_file,
    ".parquet": pyarrow.parquet.read_table,
    ".html": lambda file: file.read_text().index("</html>"),
    ".dot": lambda file: file.read_text().rindex("}"),
}


def outcome(name, run, visits):
    """What must be the same: a fit's forecasts, a sweep's trials, or a training's quality."""
    if name == "fit":
        return wayfold.predict(run, visits, horizon=3)
    result = json.loads((run / "result.json").read_text())
    keys = ["task_accuracy", "trials" if name == "sweep" else "share_of_optimum"]
    return {key: result[key] for key in keys}


def kill(job, run, began):
    """Every file that it leaves is read. Gives the seconds since this attempt's last checkpoint."""
    children = psutil.Process(job.pid).children(recursive=True)
    job.kill()
    killed = time.time()
    job.wait()
    for file in run.rglob("[!.]*.*"):
        READERS[file.suffix](file)
    _, left = psutil.wait_procs(children, timeout=5)
    running = [child.name() for child in left if child.status() != psutil.STATUS_ZOMBIE]
    saved = max((file.stat().st_mtime for file in run.glob("checkpoints/[!.]*")), default=0)
    since = f"{killed - saved:.1f} s past a checkpoint" if saved > began else "no new checkpoint"
    since = "its result written" if (run / "result.json").exists() else since
    print(f"  killed after {killed - began:.0f} s, {since}, still running: {running}", flush=True)


def measure(name, kills, folder, rng):
    visits = folder / "visits.parquet"
    wayfold.summarise(simulate_store(1_000), cell=5, out=visits)
    (few := folder / "few.toml").write_text(SMALL_SWEEP)
    inputs = {"fit": [visits], "sweep": ["--config", few]}.get(name, [])

    def start(run):
        command = ["wayfold", name, *inputs, "--resume", "--out", run]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    began = time.time()
    assert start(folder / "calm").wait() == 0
    seconds, calm = time.time() - began, outcome(name, folder / "calm", visits)
    print(f"{name}: {seconds:.0f} s left alone", calm if name == "train" else "", flush=True)
    while kills:
        run = Path(tempfile.mkdtemp(dir=folder))
        while True:
            began, job = time.time(), start(run)
            try:
                assert job.wait(rng.uniform(0, seconds) if kills else None) == 0
                break
            except subprocess.TimeoutExpired:
                kill(job, run, began)
                kills -= 1
        found = outcome(name, run, visits)
        print("  finished:", found if name == "train" else f"same {found == calm}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=["fit", "train", "sweep"])
    parser.add_argument("--kills", type=int, default=10)
    arguments = parser.parse_args()
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.kills, Path(folder), np.random.default_rng(0))
