"""Arrival probabilities on held-out tracks, against the historical rate from the current cell.

python benchmarks/arrivals.py [TRACKS] --cell METRES [--features rough] [--splits 1]

Without TRACKS, it uses the simulated store. The truth comes from unrounded dwell.
"""

import argparse
import tempfile
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

import wayfold
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store

BUSY_RANKS = (0, 2, 5, 10, 20)  # of the goals, among the cells by the tracks that enter them
TRIP_SHARES = (0.1, 0.25, 0.5)  # of the median trip: the times to arrive within
SHRINKAGES = (1e-9, 1, 3, 10, 30)  # visits' worth of the overall rate. The baseline gets its best.


def arrived(visits, goal, within):
    """Whether each visit's track enters the goal within that time of the visit's end."""
    seconds = np.exp(visits.log_dwell)
    ends = seconds.groupby(visits.track_id).cumsum()
    entries = (ends - seconds).where(visits.cell == goal).groupby(visits.track_id).shift(-1)
    return (entries.groupby(visits.track_id).bfill() - ends <= within).to_numpy()


def historical_brier(cells, truth, held):
    past = pd.Series(truth[~held]).groupby(cells[~held]).agg(["sum", "count"])
    past = past.reindex(cells[held], fill_value=0)
    rates = ((past["sum"] + it * truth[~held].mean()) / (past["count"] + it) for it in SHRINKAGES)
    return min(np.mean((rate - truth[held]) ** 2) for rate in rates)


def questions(visits):
    entering = visits[visits.step > 0].groupby("cell").track_id.nunique()
    goals = entering.sort_values(ascending=False, kind="stable").index[list(BUSY_RANKS)]
    trip = np.exp(visits.log_dwell).groupby(visits.track_id).sum().median()
    return product(goals, [round(share * trip) for share in TRIP_SHARES])


def score(run, given, exact, held, asked):
    for goal, within in asked:
        truth = arrived(exact, goal, within)
        table = wayfold.predict(run, given.filter(held), reach=goal, within=within)
        chances = table["probability"].to_numpy()
        yield {
            "goal": goal,
            "within": within,
            "brier": np.mean((chances - truth[held]) ** 2),
            "historical": historical_brier(exact.cell.to_numpy(), truth, held),
            "expected": chances.sum(),
            "true": truth[held].sum(),
        }


def held_out(exact, seed):
    ids = exact.track_id.unique()
    return exact.track_id.isin(np.random.default_rng(seed).permutation(ids)[::5]).to_numpy()


def summaries(tracks, cell, features):
    """The visits that the model gets, and the same with exact dwell, in `predict`'s order."""
    order = [("track_id", "ascending"), ("step", "ascending")]
    given, exact = (
        wayfold.summarise(tracks, cell=cell, features=kind, keep_ids=True).sort_by(order)
        for kind in (features, "paper")
    )
    return given, exact.to_pandas()


def show(rows):
    found = pd.DataFrame(rows).groupby(["goal", "within"], sort=False).sum()
    found["gain"] = 1 - found.brier / found.historical
    found["total_error"] = found.expected / found.true - 1
    print(found[["gain", "expected", "true", "total_error"]].round(3).to_string())
    gain = 1 - found.brier.sum() / found.historical.sum()
    print(f"Brier score below the historical rate's: {gain:.1%}, {found.gain.min():.1%} at worst.")
    print(f"Worst total: {found.total_error.abs().max():.1%} off.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tracks", nargs="?")
    parser.add_argument("--cell", type=float, required=True)
    parser.add_argument("--features", default="rough")
    parser.add_argument("--splits", type=int, default=1)
    options = parser.parse_args()
    given, exact = summaries(options.tracks or simulate_store(1500), options.cell, options.features)
    asked, rows = list(questions(exact)), []
    if not options.tracks:
        asked += [("x9y0", 30), ("x9y0", 60), ("x9y0", 120)]  # the middle till
    with ray_running(None):
        for seed in range(options.splits):
            held = held_out(exact, seed)
            with tempfile.TemporaryDirectory() as out:
                run = wayfold.fit(given.filter(pa.array(~held)), out=out, config={"at_once": 1})
                rows += score(run, given, exact, held, asked)
    show(rows)
