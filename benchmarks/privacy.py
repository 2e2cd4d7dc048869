"""The audit's figures for each set of features, over seeds.

python benchmarks/privacy.py (TRACKS | store) --cell METRES [--seeds 3]
"""

import argparse
import tempfile

import pandas as pd

import wayfold
from wayfold.envs.store import simulate_store

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tracks")
parser.add_argument("--cell", type=float, required=True)
parser.add_argument("--seeds", type=int, default=3)
given = parser.parse_args()
options, sizes = [], []
for seed in range(given.seeds):
    tracks = simulate_store(seed=seed) if given.tracks == "store" else given.tracks
    with tempfile.TemporaryDirectory() as out:
        run = wayfold.audit(tracks, cell=given.cell, seed=seed, out=out)
    options += [option | option["errors"] for option in run["options"]]
    sizes += [size | {"four_cells": size["known_cells"][-1]} for size in run["cell_sizes"]]
    print(seed, run["recommended"]["flags"], flush=True)
measures = dict.fromkeys(["summing", "regressor_exit", "regressor_mean", "top1"], "mean")
measures |= {"error_share": ["mean", "min"], "lead": ["mean", "min"]}
print(pd.DataFrame(options).groupby(["cell", "features"]).agg(measures).round(3).to_string())
shares = ["four_cells", "routes", "routes_without_rare_cells"]
print(pd.DataFrame(sizes).groupby("cell")[shares].mean().round(3).to_string())
