"""The time and peak memory of `wayfold summarise` on 2 and 20 million fixes.

python benchmarks/summarise_scale.py
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import duckdb

from wayfold.envs.store import simulate_store

DAY = 500_000  # fixes
LAYOUTS = {
    "trips.parquet": "track_id + 1000 * day AS track_id, time, x, y",
    "trips.csv": "track_id + 1000 * day AS track_id, to_timestamp(time + 1.7e9) AS time, x, y",
    "one-track.parquet": "time + 86400 * day AS time, x, y",
}


def summarise(path):
    command = [Path(sys.executable).with_name("wayfold"), "summarise", path, "--cell", "5"]
    began = time.perf_counter()
    child = subprocess.Popen([*command, "--out", f"{path}.visits"], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"summarise failed on {path}")
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e9


def write_tracks(path, days):
    tracks = simulate_store(300)[:DAY].to_pandas()
    if path.name.startswith("one"):
        tracks["time"] = tracks.index / 5.8
    query = f"SELECT {LAYOUTS[path.name]} FROM tracks, range({days}) d(day)"
    duckdb.sql(f"COPY ({query}) TO '{path}'")


if __name__ == "__main__":
    # Another process writes the files, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as writer:
        for name, days in product(LAYOUTS, (4, 40)):
            with tempfile.TemporaryDirectory() as folder:
                writer.submit(write_tracks, Path(folder, name), days).result()
                seconds, gigabytes = summarise(Path(folder, name))
            print(f"{name}: {days * DAY:,} fixes, {seconds:.0f} s, {gigabytes:.2f} GB")
