"""Destination error on held-out tracks, against tuned nearest neighbours.

python benchmarks/destinations.py (TRACKS.parquet | store) [--seeds 3]
"""

import argparse
import tempfile
import time
from collections import Counter

import numpy as np
import pandas as pd
from neighbours import nearest_neighbours

import wayfold
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store
from wayfold.tracks.database import scratch_database
from wayfold.tracks.geometry.window import project
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import TripOptions
from wayfold.tracks.stages.cleaning import in_metres
from wayfold.tracks.trips import label_trips, new_trip_spec

LAGS = (1, 3, 8)  # fixes over which the baseline takes a heading


def labelled(tracks):
    """Each clean fix that is on its way, with its destination and the baseline's inputs."""
    with scratch_database() as database:
        store = load_fixes(database, [tracks], TripOptions())
        spec = new_trip_spec(store, TripOptions())
        (batch,) = store.batches()
        prepared = label_trips(in_metres(batch, spec.crs), spec, Counter())
    fixes, at = prepared.filtered, np.arange(len(prepared.begins))
    xy, first = fixes.x + 1j * fixes.y, np.maximum.accumulate(at * prepared.begins)
    headings = np.sign([xy - xy[np.maximum(at - lag, first)] for lag in LAGS])
    columns = {"track": fixes.track, "time": fixes.time, "xy": xy, "headings": headings}
    columns["goal"] = prepared.destinations @ [1, 1j, 0]
    return select(columns, ~prepared.arrived), np.array(store.tracks), spec


def select(columns, kept):
    return {name: values[..., kept] for name, values in columns.items()}


def compare(tracks, seed):
    """Mean metres of error on a quarter of the tracks, which `embed` never sees."""
    rng = np.random.default_rng(seed)
    fixes, names, spec = labelled(tracks)
    held = rng.permutation(len(names)) < len(names) / 4
    is_test = tracks.track_id.astype(str).isin(names[held])
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = wayfold.embed(tracks[~is_test], min_tracks=1, out=out, seed=seed)
        seconds = time.perf_counter() - began
        rows = wayfold.predict(run, tracks[is_test]).to_pandas()
    since = rows.time - rows.groupby("track_id").time.transform("min")
    since = since.dt.total_seconds() if since.dtype.kind == "m" else since
    rows = rows.set_index([rows.track_id.astype(str), since.round(2)])
    test = select(fixes, held[fixes["track"]])
    rows = rows.loc[list(zip(names[test["track"]], test["time"].round(2), strict=True))]
    axes = ["to_lon", "to_lat"] if spec.crs else ["to_x", "to_y"]
    x, y = project(spec.crs, *rows[axes].to_numpy().T)
    found = nearest_neighbours(select(fixes, ~held[fixes["track"]]), test, spec.extent, rng)
    guesses = {"wayfold": x + 1j * y, **found}
    errors = {name: np.abs(guess - test["goal"]).mean() for name, guess in guesses.items()}
    return errors | {"seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    results = []
    with ray_running():
        for seed in range(given.seeds):
            if given.tracks == "store":
                tracks = simulate_store(400, rate=1, linger=130, seed=seed).to_pandas()
            else:
                tracks = pd.read_parquet(given.tracks)
            results.append(compare(tracks, seed))
            print(seed, {name: round(float(it), 2) for name, it in results[-1].items()}, flush=True)
    means = pd.DataFrame(results).mean()
    print("mean", means.round(2).to_dict())
    print("gain", (1 - means.wayfold / means[["plain", "strong"]]).round(3).to_dict())
