"""Whole commands of the movement side, beside those of an earlier version.

python benchmarks/command_speed.py EARLIER [fit predict audit] [--rounds N]

EARLIER holds a checkout named `wayfold`, whose dependencies must be installed. Each version
summarises the simulated store and fits its own model. Times are by the clock on the wall, so leave
the machine idle. The fits are always timed, and the two versions take turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from tabling import spread, timed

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier")
    parser.add_argument("names", nargs="*", default=["predict", "audit"])
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    rounds = [
        (measure(given.earlier, given.names), measure("", given.names)) for _ in range(given.rounds)
    ]
    for name in rounds[0][0]:
        before, now = np.array([[found[name] for found in pair] for pair in rounds]).T
        print(f"{name}: {spread(now, 1)} s against {spread(before, 1)}, {spread(before / now, 2)}x")
        print("  each round:", *(before / now).round(2))
