"""The time and peak memory of `wayfold summarise` on 20 and on 200 million fixes.

python benchmarks/summarise_scale.py [LAYOUT...]

It needs 15 GB of disk. The month of carts is also summarised from one file, which must agree.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from wayfold.envs.carts import simulate_carts
from wayfold.envs.store import simulate_store

CARTS = 78  # give a day's fixes, at one a second
DAY = CARTS * 86_400
FEW, MANY = 3, 30  # days
COPIES = 13  # of some shoppers' trips, in a day
WALKS = {
    "trips.parquet": "track_id + 1000 * copy AS track_id, time, x, y",
    "trips.csv": "track_id + 1000 * copy AS track_id, to_timestamp(time + 1.7e9) AS time, x, y",
    "one-track.parquet": "1 AS track_id, time + 90000 * copy AS time, x, y",
}
DAYS = {"carts.parquet": MANY, "trips.parquet": MANY, "trips.csv": FEW, "one-track.parquet": FEW}


def write_carts(folder):
    """The files change at lunchtime, in the middle of trips."""
    afternoon = []
    for number, day in enumerate(simulate_carts(MANY, carts=CARTS)):
        day, lunch = day.drop_columns("true_trip"), day["time"][13 * 3600]
        is_early = pc.or_(pc.less(day["time"], lunch), number == MANY - 1)
        parts, afternoon = [*afternoon, day.filter(is_early)], [day.filter(pc.invert(is_early))]
        pq.write_table(pa.concat_tables(parts), folder / f"{number:02}-carts.parquet")


def write_walks(folder, layout):
    """Nobody is parked, so every fix goes into a visit."""
    tracks = simulate_store(350)[: DAY // COPIES].to_pandas()
    if layout.startswith("one"):
        tracks = tracks.assign(time=tracks.index / 5.8)
    for day in range(DAYS[layout]):
        copies = f"range({day * COPIES}, {(day + 1) * COPIES}) copies(copy)"
        path = folder / f"{day:02}-{layout}"
        duckdb.sql(f"COPY (SELECT {WALKS[layout]} FROM tracks, {copies}) TO '{path}'")


def join_files(paths, out):
    with pq.ParquetWriter(out, pq.read_schema(paths[0])) as writer:
        for path in paths:
            writer.write_table(pq.read_table(path))


def summarise(paths, out):
    flags = ["--cell", "5", *["--split-idle", "300"] * ("carts" in paths[0].name)]
    command = [Path(sys.executable).with_name("wayfold"), "summarise", *paths, *flags]
    began = time.perf_counter()
    child = subprocess.Popen([*command, "--out", out], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"summarise failed on {paths[0]}")
    fixes = json.loads(pq.read_schema(out).metadata[b"wayfold"])["fixes"]["fixes"]
    visits = pq.read_metadata(out).num_rows
    print(
        f"{paths[0].name}, {len(paths)} files: {fixes:,} fixes to {visits:,} visits,"
        f" in {seconds:.0f} s and {usage.ru_maxrss * 1024 / 1e9:.2f} GB",
        flush=True,
    )
    return seconds


def are_equal(one, other):
    return pq.read_table(one).equals(pq.read_table(other), check_metadata=True)


def measure(clerk, layout, folder):
    is_carts = layout not in WALKS
    clerk.submit(*(write_carts, folder) if is_carts else (write_walks, folder, layout)).result()
    paths, daily, single = sorted(folder.iterdir()), folder / "daily", folder / "single"
    few = summarise(paths[(len(paths) - FEW) // 2 :][:FEW], daily)
    if len(paths) > FEW:
        print(f"Ratio of the times: {summarise(paths, daily) / few:.1f}")
    if is_carts:
        clerk.submit(join_files, paths, month := folder / layout).result()
        summarise([month], single)
        print("The visits are equal:", clerk.submit(are_equal, daily, single).result())


if __name__ == "__main__":
    # Another process handles the files, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as clerk:
        for layout in sys.argv[1:] or DAYS:
            with tempfile.TemporaryDirectory() as folder:
                measure(clerk, layout, Path(folder))
