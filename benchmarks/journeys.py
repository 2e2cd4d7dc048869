"""Journey types against the store's habits, and how well two seeds agree on any tracks.

python benchmarks/journeys.py habits [--seeds 5] [--cell 5]
python benchmarks/journeys.py seeds [TRACKS] --cell METRES

All figures are adjusted Rand indices of the output of `wayfold label`. Without TRACKS, the tracks
are those of the simulated store.
"""

import argparse
import tempfile

from sklearn.metrics import adjusted_rand_score

import wayfold
from wayfold.envs.store import simulate_store


def against_habits(seed, cell):
    tracks = simulate_store(rate=2, seed=seed)
    visits = wayfold.summarise(tracks, cell=cell, keep_ids=True)
    # Journey types do not depend on the chains, so those can be short.
    model = wayfold.MovementModel(seed=seed, chains=1, sweeps=2, max_states=1, held_out=0)
    found = model.fit(visits).label(visits).to_pandas().groupby("track_id").journey.first()
    habits = tracks.to_pandas().groupby("track_id").habit.first()
    true = habits[found.index.str.partition("#").get_level_values(0).astype(int)]
    print(f"seed {seed}: {found.nunique()} types, {adjusted_rand_score(true, found):.3f}")


def between_seeds(tracks, cell):
    visits, labels = wayfold.summarise(tracks or simulate_store(rate=2), cell=cell), []
    for seed in (0, 1):
        model = wayfold.MovementModel(seed=seed).fit(visits)
        labels.append(model.label(visits).to_pandas())
        with tempfile.TemporaryDirectory() as out:
            run = model.save(out)
        print(
            f"seed {seed}: {run.states} states, {len(run.patterns)} patterns, held-out log loss",
            [round(loss, 4) for loss in run.scores["PHMM-2"].log_loss],
            "and journey types as stable as",
            [round(journey.stability, 2) for journey in run.journeys],
            flush=True,
        )
    patterns = adjusted_rand_score(*(table.pattern for table in labels))
    journeys = adjusted_rand_score(*(it.groupby("track_id").journey.first() for it in labels))
    print(f"patterns {patterns:.3f}, journeys {journeys:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["habits", "seeds"])
    parser.add_argument("tracks", nargs="?")
    parser.add_argument("--cell", type=float, default=5)
    parser.add_argument("--seeds", type=int, default=5)
    given = parser.parse_args()
    if given.measure == "seeds":
        between_seeds(given.tracks, given.cell)
    for seed in range(given.seeds if given.measure == "habits" else 0):
        against_habits(seed, given.cell)
