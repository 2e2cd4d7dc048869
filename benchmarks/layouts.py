"""How often `wayfold diff` finds a shorter journey between two layouts, and a change of nothing.

python benchmarks/layouts.py [--trials 200] [--patients 100]

Each trial compares two periods of the simulated clinic. Its rows become visits directly, with the
exact dwell that raw tracks give, and with dwell rounded as in default visits. In the second layout
one room is renamed and one is added, and the rooms are grouped so that they match.
"""

import argparse
import logging
import tempfile

import numpy as np
import pandas as pd

import wayfold
from wayfold.envs.clinic import simulate_clinic

GROUPS = ["HFA*", "acuity=acuity", "acuity=triage"]


def visits_of(stays, is_rounded):
    rows = stays.to_pandas()
    powers = np.log((rows.end - rows.start).dt.total_seconds()) / np.log(4)
    log_dwell = np.log(4) * (powers.round() if is_rounded else powers)
    keys = {"track_id": rows.patient_id, "step": rows.groupby("patient_id").cumcount()}
    return pd.DataFrame(keys | {"cell": rows.zone, "log_dwell": log_dwell})


def trial(number, patients):
    before = simulate_clinic(patients, seed=3 * number)
    for at, scale in enumerate((1.0, 0.85), start=1):
        raw = before, simulate_clinic(patients, layout=2, scale=scale, seed=3 * number + at)
        for dwell in "exact", "rounded":
            periods = (visits_of(stays, dwell == "rounded") for stays in raw)
            with tempfile.TemporaryDirectory() as out:
                run = wayfold.diff(*periods, group=GROUPS, out=out)
            journey = run.journey_seconds
            yield {
                "dwell": dwell,
                "scale": scale,
                "any change": run.changed,
                "shorter journey": journey.changed and journey.change < 0,
                "interval holds": journey.low <= scale - 1 <= journey.high,
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--patients", type=int, default=100)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    rows = [row for number in range(options.trials) for row in trial(number, options.patients)]
    print(pd.DataFrame(rows).groupby(["dwell", "scale"], sort=False).mean().round(3).to_string())
