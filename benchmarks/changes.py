"""How often `wayfold diff` finds a moved display, and how often it reports a change of nothing.

python benchmarks/changes.py [--simulations 20] [--carts 15] [--confidence 0.95]

Each period is one day of reused carts, summarised on its own with 5 m cells and default features.
The display is found if a change is reported in its old cell or its new one.
"""

import argparse
import logging
import tempfile

import pandas as pd

import wayfold
from wayfold.envs.carts import DISPLAY, simulate_carts

MOVES = {"nothing": DISPLAY, "to an empty aisle": (47.5, 27.0), "to a busy aisle": (27.5, 22.5)}


def period(carts, display, seed):
    days = simulate_carts(carts=carts, display=display, sleep_after=400, seed=seed)
    return wayfold.summarise(*days, cell=5, split_idle=300)


def simulation(number, carts, confidence):
    before = period(carts, DISPLAY, 10 * number)
    for at, (move, place) in enumerate(MOVES.items(), start=1):
        after = period(carts, place, 10 * number + at)
        with tempfile.TemporaryDirectory() as out:
            run = wayfold.diff(before, after, confidence=confidence, out=out)
        cells = {f"x{x // 5:.0f}y{y // 5:.0f}" for x, y in (DISPLAY, place)}
        yield {
            "move": move,
            "trips": run["tracks"]["after"],
            "measures": run["compared"],
            "any change": run["changed"],
            "at the display": any(change["cell"] in cells for change in run["changes"]),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--simulations", type=int, default=20)
    parser.add_argument("--carts", type=int, default=15)
    parser.add_argument("--confidence", type=float)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    rows = [
        row
        for number in range(options.simulations)
        for row in simulation(number, options.carts, options.confidence)
    ]
    print(pd.DataFrame(rows).groupby("move", sort=False).mean().round(2).to_string())
