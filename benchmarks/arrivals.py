"""Arrival probabilities on held-out tracks, against the historical rate from the current cell.

python benchmarks/arrivals.py [TRACKS] --cell METRES [--features rough] [--splits 1]

Without TRACKS, it uses the simulated store. The truth comes from unrounded dwell.
"""

import argparse
import logging
import tempfile
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa

import wayfold
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store

TILL = "x9y0"  # the middle one, in 5 m cells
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


def live_chances(run, given, exact, held, goal, within):
    """Each track's probability and truth, every half minute: mostly in the middle of a visit."""
    model, rows = wayfold.load(run), given.to_pylist()
    for _, trip in exact[held].groupby("track_id"):
        track, ends = model.filter(), np.exp(trip.log_dwell).cumsum().to_numpy()
        begins = np.append(0, ends[:-1])
        entries = begins[trip.cell == goal]
        for at, begin, end in zip(trip.index, begins, ends, strict=True):
            for now in 30 * np.arange(np.ceil(begin / 30), end / 30):
                chance = track.arrival(goal, within, now_in=rows[at]["cell"], elapsed=now - begin)
                yield chance, ((entries > now) & (entries <= now + within)).any()
            track.update(rows[at])


def show_live(moments, crowd=40):
    chances, truth = np.random.default_rng(0).permutation(moments).T
    crowds = [slice(at, at + crowd) for at in range(0, len(truth) - crowd, crowd)]
    totals = [(wayfold.expected_arrivals(chances[it]), truth[it].sum()) for it in crowds]
    inside = np.mean([total.low <= true <= total.high for total, true in totals])
    print(f"Live: {chances.sum():.0f} expected and {truth.sum():.0f} true, of {len(truth)}.")
    print(f"The 90% interval holds in {inside:.0%} of {len(crowds)} crowds of {crowd}.")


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
    print(f"At least 10% below in {(found.gain >= 0.1).sum()} of {len(found)} questions.")
    print(f"Worst total: {found.total_error.abs().max():.1%} off.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("tracks", nargs="?")
    parser.add_argument("--cell", type=float, required=True)
    parser.add_argument("--features", default="rough")
    parser.add_argument("--splits", type=int, default=1)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    given, exact = summaries(options.tracks or simulate_store(1500), options.cell, options.features)
    asked, rows = list(questions(exact)), []
    if not options.tracks:
        asked += [(TILL, 30), (TILL, 60), (TILL, 120)]
    with ray_running(None):
        for seed in range(options.splits):
            held = held_out(exact, seed)
            with tempfile.TemporaryDirectory() as out:
                run = wayfold.fit(
                    given.filter(pa.array(~held)), min_tracks=1, out=out, config={"at_once": 1}
                )
                rows += score(run, given, exact, held, asked)
                if not options.tracks:
                    show_live(list(live_chances(run, given, exact, held, TILL, 60)))
    show(rows)
