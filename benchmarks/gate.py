"""What hiding costs: next-cell top-1 with the default `--min-tracks`, and with nothing hidden.

python benchmarks/gate.py (TRACKS | store) --cell METRES [--splits 3] [--features rough]

Each split fits four fifths of the tracks, whose people are not linked, and forecasts the rest. A
move into a hidden cell counts like any other, so naming another cell for it is a miss.
"""

import argparse
import tempfile

import numpy as np

import wayfold
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store


def top1(visits, seed, min_tracks):
    tracks = visits["track_id"].to_numpy()
    held = (np.random.default_rng(seed).permutation(tracks.max() + 1) % 5 == 0)[tracks]
    with tempfile.TemporaryDirectory() as out:
        run = wayfold.fit(visits.filter(~held), min_tracks=min_tracks, seed=seed, out=out)
        found = wayfold.predict(run, visits.filter(held))["next_cell"].to_pandas()
    true = visits.filter(held).to_pandas().groupby("track_id").cell.shift(-1)
    return 100 * np.mean(found.fillna("") == true.fillna(""))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks")
    parser.add_argument("--cell", type=float, required=True)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--features", default="rough")
    given = parser.parse_args()
    tracks = simulate_store() if given.tracks == "store" else given.tracks
    visits = wayfold.summarise(tracks, cell=given.cell, features=given.features)
    with ray_running():
        found = np.array(
            [[top1(visits, seed, it) for it in (1, 5)] for seed in range(given.splits)]
        )
    costs = found[:, 0] - found[:, 1]
    print(f"nothing hidden {found[:, 0].mean():.1f}, default {found[:, 1].mean():.1f}")
    print(f"cost {costs.mean():.1f} points, by split {costs.round(1).tolist()}")
