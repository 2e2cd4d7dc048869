"""`wayfold describe` beside a plain pandas calculation, and its time beside `summarise`'s.

python benchmarks/describe.py [--patients 5000] [--shoppers 300] [--repeats 3]

pandas is given the clinic's rows, and the store's true paths without the sensor's noise, in cells
of 10 m. wayfold is given the same rows, and the store both with and without noise. Times are
processor seconds, the least of the repeats, in a warm process and as whole commands.
"""

import argparse
import logging
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import wayfold
from wayfold.envs.clinic import simulate_clinic
from wayfold.envs.store import simulate_store

FIGURES = ["tracks", "total_seconds", "median_seconds", "p90_seconds"]
CELL = 10


def by_pandas(rows):
    seconds = rows.groupby(["cell", "track"]).seconds.sum().groupby("cell")
    columns = seconds.size(), seconds.sum(), seconds.median(), seconds.quantile(0.9)
    journeys = rows.groupby("track").seconds.sum()
    return pd.concat(columns, axis=1, keys=FIGURES), journeys.quantile([0.5, 0.9]).to_numpy()


def sites(patients, shoppers):
    clinic = simulate_clinic(patients).to_pandas()
    seconds = (clinic.end - clinic.start).dt.total_seconds()
    truth = pd.DataFrame({"cell": clinic.zone, "track": clinic.patient_id, "seconds": seconds})
    yield "clinic", clinic, {}, truth
    true = simulate_store(shoppers, noise=0).to_pandas()
    # Each step between two fixes is spent in the cell of its middle.
    steps = true.groupby("track_id")[["time", "x", "y"]].diff(-1).dropna()
    x, y = (((true[it] - steps[it] / 2).dropna() // CELL).astype(int).astype(str) for it in "xy")
    columns = {"cell": "x" + x + "y" + y, "track": true.track_id, "seconds": -steps.time}
    truth = pd.DataFrame(columns).dropna()
    yield "store", true, {"cell": CELL}, truth
    yield "store, 0.3 m of noise", simulate_store(shoppers).to_pandas(), {"cell": CELL}, truth


def processor_seconds(work, repeats):
    def now():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    times = []
    for _ in range(repeats):
        began = now()
        work()
        times.append(now() - began)
    return min(times)


def measure(tracks, options, truth, folder, repeats):
    tracks.to_parquet(path := folder / "tracks.parquet")
    run = wayfold.describe(path, **options, out=folder / "run", overwrite=True)
    expected, journeys = by_pandas(truth)
    cells = pd.read_parquet(run.path / "cells.parquet").set_index("cell")[FIGURES]
    errors = (cells / expected - 1).abs().dropna()
    row = {f"worst {name}": errors[name].max() for name in FIGURES}
    found = [run.journey_seconds.median, run.journey_seconds.p90]
    row |= {"median error": np.median(errors), "journeys": np.abs(found / journeys - 1).max()}

    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    for name, out in ("summarise", folder / "visits.parquet"), ("describe", folder / "run"):
        line = [Path(sys.executable).with_name("wayfold"), name, path, *flags, "--out", out]

        def call(name=name, out=out):
            getattr(wayfold, name)(path, **options, out=out, overwrite=True)

        def command(line=line):
            subprocess.run([*line, "--overwrite"], check=True, capture_output=True)

        row[f"{name}, warm"] = processor_seconds(call, repeats)
        row[f"{name}, command"] = processor_seconds(command, repeats)
    for how in "warm", "command":
        row[f"ratio, {how}"] = row[f"describe, {how}"] / row[f"summarise, {how}"]
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--patients", type=int, default=5000)
    parser.add_argument("--shoppers", type=int, default=300)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        rows = {
            name: measure(*site, Path(scratch), given.repeats)
            for name, *site in sites(given.patients, given.shoppers)
        }
    print(pd.DataFrame(rows).round(4).to_string())
