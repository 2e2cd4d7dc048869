"""How often `wayfold diff` finds a shorter journey between two layouts, and a change of nothing.

python benchmarks/layouts.py [--trials 200] [--patients 100]

Each trial compares two periods of the simulated clinic, from raw rows of stays and from default
visits. In the second layout one room is renamed and one is added, and the rooms are grouped so that
they match.
"""

import argparse
import logging
import tempfile

import pandas as pd

import wayfold
from wayfold.envs.clinic import simulate_clinic

GROUPS = ["HFA*", "acuity=acuity", "acuity=triage"]


def trial(number, patients):
    before = simulate_clinic(patients, seed=3 * number)
    for at, scale in enumerate((1.0, 0.85), start=1):
        raw = before, simulate_clinic(patients, layout=2, scale=scale, seed=3 * number + at)
        for kind, periods in ("raw", raw), ("visits", map(wayfold.summarise, raw)):
            with tempfile.TemporaryDirectory() as out:
                run = wayfold.diff(*periods, group=GROUPS, out=out)
            journey = run.journey_seconds
            yield {
                "input": kind,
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
    print(pd.DataFrame(rows).groupby(["input", "scale"], sort=False).mean().round(3).to_string())
