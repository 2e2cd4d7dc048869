"""Whole commands of the movement side, beside those of an earlier version.

python benchmarks/command_speed.py EARLIER [predict audit]

EARLIER holds a checkout named `wayfold`, whose dependencies must be installed. Each version
summarises the simulated store and fits its own model. Times are by the clock on the wall, so leave
the machine idle.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from tabling import timed

from wayfold.envs.store import simulate_store

MAIN = "from wayfold.cli.main import main; main()"


def seconds_of(environment, folder, command):
    words = [sys.executable, "-c", MAIN, *command.split()]
    options = {"env": os.environ | environment, "cwd": folder, "stdout": subprocess.DEVNULL}
    return timed(subprocess.run, words, check=True, stderr=subprocess.DEVNULL, **options)[0]


def measure(tree, names):
    with tempfile.TemporaryDirectory() as folder:
        run = partial(seconds_of, {"PYTHONPATH": tree, "NUMBA_CACHE_DIR": folder}, folder)
        for name, tracks in ("small", 64), ("medium", 287), ("large", 3200):
            pq.write_table(simulate_store(tracks, rate=1), Path(folder, f"{name}.parquet"))
        run("summarise small.parquet --cell 5 --out visits.parquet")
        found = {f"{it}_fit": run(f"fit visits.parquet --out {it}") for it in ("first", "second")}
        if "predict" in names:
            run("summarise medium.parquet --cell 5 --out medium-visits.parquet")
            run("fit medium-visits.parquet --out model")
            run("summarise large.parquet --grid medium-visits.parquet --out large-visits.parquet")
            run("predict model medium-visits.parquet --out compiled.parquet")
            found["predict"] = run("predict model large-visits.parquet --out next.parquet")
        if "audit" in names:
            run("audit small.parquet --cell 20 --out compiled")
            found["audit"] = run("audit medium.parquet --cell 5 --out audit")
    return found


if __name__ == "__main__":
    names = sys.argv[2:] or ["predict", "audit"]
    before, now = measure(sys.argv[1], names), measure("", names)
    for name, seconds in now.items():
        print(f"{name}: {seconds:.1f} s against {before[name]:.1f}, {before[name] / seconds:.2f}x")
