"""How many trips of reused carts `--split-idle` recovers, under several kinds of sensor.

python benchmarks/cart_trips.py [--seed 0]

Visits hold no clock time, so the true trip's number is passed off as the floor. That plays no part
in finding parking, and comes back in each cell's name. A trip is recovered if one track holds nine
tenths of its time, and no other trip.
"""

import argparse
import logging

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.signal import lfilter

import wayfold
from wayfold.envs.carts import PARKED, simulate_carts

IDLE = 300  # seconds


def drifting(fixes, rng):
    """An error of half a metre that takes a minute to change."""
    keep = np.exp(-1 / 60)
    errors = lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.normal(0, 0.5, (2, len(fixes))))
    return fixes.assign(x=fixes.x + errors[0], y=fixes.y + errors[1])


def reflecting(fixes, rng):
    """One fix in a hundred is off by metres, and one in five is lost."""
    errors = rng.normal(0, 5, (2, len(fixes))) * (rng.random(len(fixes)) < 0.01)
    fixes = fixes.assign(x=fixes.x + errors[0], y=fixes.y + errors[1])
    return fixes[rng.random(len(fixes)) > 0.2]


SENSORS = {
    "0.3 m, 1 Hz": ({}, None),
    "1 m, 1 Hz": ({"noise": 1.0}, None),
    "2 m, 1 Hz": ({"noise": 2.0}, None),
    "0.3 m, 5 Hz": ({"rate": 5, "carts": 4}, None),
    "0.5 m, every 5 s": ({"rate": 0.2, "noise": 0.5}, None),
    "silent after a minute parked": ({"sleep_after": 60}, None),
    "drift": ({}, drifting),
    "reflections and losses": ({}, reflecting),
}


def measure(options, fault, seed):
    fixes = pa.concat_tables(simulate_carts(2, seed=seed, **options)).to_pandas()
    true = fixes[fixes.true_trip != PARKED].groupby("true_trip").time.agg(np.ptp).dt.total_seconds()
    fixes = fault(fixes, np.random.default_rng(seed)) if fault else fixes
    given = {"cell": 5, "split_idle": IDLE, "features": "paper", "floor_column": "true_trip"}
    visits = wayfold.summarise(fixes, **given).to_pandas()
    visits["trip"] = visits.cell.str.partition("@")[2].astype(int)
    seconds = np.exp(visits.log_dwell).groupby([visits.track_id, visits.trip]).sum().unstack()
    parked = seconds.get(PARKED, pd.Series([0.0])).fillna(0)
    seconds = seconds.drop(columns=PARKED, errors="ignore")
    held = seconds[seconds.count(axis=1) == 1].max().reindex(true.index)
    return {
        "trips": len(true),
        "tracks": len(seconds),
        "recovered": np.mean(held > 0.9 * true),
        "lost s a trip": np.median((true - held).dropna()),
        "parked s a trip": parked.mean(),
        "at most": parked.max(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    logging.disable(logging.INFO)
    rows = {name: measure(*sensor, seed) for name, sensor in SENSORS.items()}
    print(pd.DataFrame(rows).T.round(3).to_string())
