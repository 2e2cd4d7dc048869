"""A sweep of `wayfold fit` against an iteration of hmmlearn, and how a fit's time grows.

Ray runs its workers at a low priority, which on a busy machine would slow our side alone.

OMP_NUM_THREADS=1 RAY_worker_niceness=0 python benchmarks/phmm_speed.py
"""

import tempfile
import time

import numpy as np
import pyarrow as pa
from hmmlearn.hmm import GaussianHMM

import wayfold
from wayfold.distributed.runtime import ray_running
from wayfold.envs.store import simulate_store

VISITS = 60_000
FEW, MANY = 50, 650  # sweeps


def store_visits():
    return wayfold.summarise(simulate_store(2000), cell=5, features="paper")[:VISITS]


def clustered_visits(size):
    """24 states that follow each other at random, the hardest case for sparse tables."""
    rng = np.random.default_rng(0)
    means, states = rng.normal(0, 3, (24, 8)), rng.integers(24, size=size)
    headings = np.where(rng.random(size) < 0.6, states % 4, rng.integers(4, size=size))
    steps = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])[np.roll(headings, 1)]
    keys = {
        "track_id": np.arange(size) // 30,
        "step": np.arange(size) % 30,
        "cell": (steps.cumsum(axis=0) % 10) @ [10, 1],
    }
    return pa.table(keys | {f"f{at}": it for at, it in enumerate(rng.normal(means[states]).T)})


def time_fit(visits, sweeps):
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = wayfold.fit(visits, chains=1, sweeps=sweeps, min_tracks=1, out=out)
        return time.perf_counter() - began, run["states"]


def time_hmmlearn(visits, states, clock=time.perf_counter):
    """One iteration, on one long sequence, with diagonal covariances: its quickest setting."""
    features = np.column_stack([column.to_numpy() for column in visits.columns[3:]])
    peer = GaussianHMM(states, implementation="scaling", n_iter=1, tol=-np.inf, random_state=0)
    peer.fit(features).set_params(init_params="", n_iter=10)
    began = clock()
    peer.fit(features)
    return (clock() - began) / peer.monitor_.iter


if __name__ == "__main__":
    with ray_running():
        time_fit(clustered_visits(600), 2)  # compiles
        for name, visits in (("store", store_visits()), ("clusters", clustered_visits(VISITS))):
            (short, _), (long, states) = time_fit(visits, FEW), time_fit(visits, MANY)
            sweep, peer = (long - short) / (MANY - FEW), time_hmmlearn(visits, states)
            print(
                f"{name}: {states} states, sweep {1000 * sweep:.1f} ms, "
                f"hmmlearn {1000 * peer:.0f} ms, ratio {sweep / peer:.3f}"
            )
        small, large = (
            time_fit(clustered_visits(size), 200)[0] for size in (VISITS // 2, 5 * VISITS)
        )
        print(f"ten times the visits: {small:.0f} s to {large:.0f} s for 200 sweeps")
