"""Next places of people who return, against each person's own fading counts.

python benchmarks/returning.py [FOLDER] [--no-times]

Without a folder, it simulates the city's commuters. A folder holds the Foursquare check-ins of
LLM-Mob's `data/fsq`. The model is fitted with default settings to each person's earlier visits,
and both it and the counts then read all the visits and are scored on the later ones. The counts get
the settings that suit those later visits best.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import wayfold
from wayfold.envs.city import city_stays

PEOPLE, DAYS, FITTED_DAYS = 100, 42, 33
DAYPART_HOURS = 3
FADINGS = (1.0, 0.995, 0.99, 0.97, 0.93, 0.85)  # with each of the person's visits
BACK_OFFS = (0.03, 0.1, 0.3)  # the weight of a visit that followed another cell


def city():
    stays = city_stays(PEOPLE, DAYS)
    options = {"daypart": DAYPART_HOURS, "keep_ids": True, "keep_people": True}
    visits = wayfold.summarise(stays, zone_column="place", **options).to_pandas()
    visits["track_id"] = visits.track_id.astype(int)
    visits = visits.sort_values(["track_id", "step"], ignore_index=True)
    return visits, (visits.track_id % DAYS >= FITTED_DAYS).to_numpy()


def foursquare(folder):
    parts = [
        pd.read_csv(Path(folder) / f"foursquare_{part}.csv").assign(is_later=part == "test")
        for part in ("train", "valid", "test")
    ]
    rows = pd.concat(parts).sort_values(["user_id", "start_day", "start_min", "id"])
    rows = rows.reset_index(drop=True)
    visits = {
        "track_id": rows.user_id,
        "step": rows.groupby("user_id").cumcount(),
        "cell": rows.location_id,
        "daypart": rows.start_min // (60 * DAYPART_HOURS) * DAYPART_HOURS,
        "weekend": (rows.weekday >= 5).astype(int),
    }
    return pd.DataFrame(visits), rows.is_later.to_numpy()


def own_counts(visits, is_scored):
    """Return the top-1 accuracy of first-order counts for each fading and back-off.

    With no back-off, the person's commonest place only breaks ties.
    """
    settings = list(product(FADINGS, (1e-9, *BACK_OFFS)))
    fading, back_off = np.array(settings).T
    right = np.zeros(len(settings))
    for _, own in visits.groupby("person" if "person" in visits else "track_id"):
        cells = pd.factorize(own.cell)[0]
        leave = cells.max() + 1
        outcomes = np.where(own.track_id == own.track_id.shift(-1), np.roll(cells, -1), leave)
        counts = np.zeros((leave, leave + 1, len(settings)))
        overall, weight = np.zeros_like(counts[0]), np.ones(len(settings))
        for cell, outcome, scored in zip(cells, outcomes, is_scored[own.index], strict=True):
            if scored:
                right += (counts[cell] + back_off * overall).argmax(axis=0) == outcome
            weight /= fading
            counts[cell, outcome] += weight
            overall[outcome] += weight
    return dict(zip(settings, right / is_scored.sum(), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--no-times", action="store_true", help="drop daypart and weekend")
    parser.add_argument("--chains", type=int)
    parser.add_argument("--sweeps", type=int)
    given = parser.parse_args()
    visits, is_later = foursquare(given.folder) if given.folder else city()
    visits = visits.drop(columns=["daypart", "weekend"] * given.no_times)
    goes_on = (visits.track_id == visits.track_id.shift(-1)).to_numpy()
    truth = visits.cell.shift(-1).where(goes_on)
    # The end of somebody's check-ins is no outcome, and the end of a commuter's day is one.
    is_scored = goes_on & np.roll(is_later, -1) if given.folder else is_later

    model = wayfold.MovementModel(chains=given.chains, sweeps=given.sweeps).fit(visits[~is_later])
    found = model.predict(visits).next_cell
    is_right = (found == truth).fillna(False) | (found.isna() & truth.isna())
    print(f"{is_scored.sum():,} visits. wayfold: {is_right[is_scored].mean():.1%}")
    accuracies = own_counts(visits, is_scored)
    for name, backs_off in (("own counts", False), ("with back-off", True)):
        own = {it: top1 for it, top1 in accuracies.items() if (it[1] in BACK_OFFS) == backs_off}
        print(f"{name}: {max(own.values()):.1%} at {max(own, key=own.get)}")
