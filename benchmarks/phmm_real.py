"""Accuracy by horizon on real tracks, against Markov models, and figure 4's panels.

python benchmarks/phmm_real.py TRACKS --cell METRES [--splits 5] [--figure figure4.png]
"""

import argparse
import tempfile

import numpy as np

import wayfold
from wayfold.algorithms.cells import grid_addresses
from wayfold.algorithms.phmm.evaluation import NO_BLUR, fit_markov, without_features
from wayfold.algorithms.phmm.forecasts import forecast_all, truths
from wayfold.algorithms.phmm.sequences import Sequences
from wayfold.core.pages import new_figure
from wayfold.distributed.runtime import ray_running
from wayfold.tracks.visit_files import read_visits
from wayfold.tracks.visits import KEYS

HORIZONS = 5
DISTANCES = ["right", "left", "up", "down"]
FEATURE_SETS = {
    "dwell": ["log_dwell"],
    "+ pauses": ["log_dwell", "pauses"],
    "+ distances": ["log_dwell", "pauses", *DISTANCES],
    "+ means": ["log_dwell", "pauses", *DISTANCES, "mean_x", "mean_y"],
}


class Split:
    """A fifth of the tracks, which no model sees until it is tested on them."""

    def __init__(self, table, seed):
        visits = read_visits(table)
        names, cells = visits.numbered_cells()
        features = visits.feature_matrix(visits.features)
        self.table, self.names, self.seed = visits.table, names.to_pylist(), seed
        self.data = Sequences.of_tracks(cells, features, visits.lengths, len(names))
        self.held = self.data.held_out(0.2, np.random.default_rng(seed))
        self.truth = truths(self.data, HORIZONS)[self.held]

    def phmm(self, order, features=None):
        table = self.table.select([*KEYS, *features]) if features else self.table
        with tempfile.TemporaryDirectory() as out:
            run = wayfold.fit(
                table.filter(~self.held), order=order, seed=self.seed, min_tracks=1, out=out
            )
            found = wayfold.predict(run, table.filter(self.held), horizon=HORIZONS)["next_cell"]
        true = np.array([*self.names, None])[self.truth]
        return 100 * np.mean(np.reshape(found.to_pylist(), true.shape) == true, axis=0)

    def markov_forecasts(self, order, horizons):
        data, rng = without_features(self.data), np.random.default_rng(self.seed)
        model = fit_markov(data.select(~self.held), order, grid_addresses(self.names), rng)
        return forecast_all(model, data.select(self.held), NO_BLUR, horizons)

    def markov(self, order):
        found = self.markov_forecasts(order, HORIZONS).likeliest
        return 100 * np.mean(found == self.truth, axis=0)


def figure_4(split, path):
    markov = {f"MM-{order}": split.markov(order) for order in (1, 2, 3, 4)}
    local = {name: split.phmm(1, features) for name, features in FEATURE_SETS.items()}
    both = {"MM-1": markov["MM-1"], "MM-2": markov["MM-2"], "PHMM-1": local["+ means"]}
    panels = {
        "History": markov,
        "PHMM-1's features": local,
        "Both": both | {"PHMM-2": split.phmm(2)},
    }
    figure = new_figure(9, 3)
    for axes, (title, lines) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for name, accuracy in lines.items():
            axes.plot(range(1, HORIZONS + 1), accuracy, marker=".", label=name)
            print(title, name, accuracy.round(1))
        axes.set(title=title, xlabel="visits ahead", xticks=range(1, HORIZONS + 1))
        axes.legend(frameon=False)
    figure.axes[0].set_ylabel("top-1, %")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks")
    parser.add_argument("--cell", type=float, required=True)
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--figure")
    given = parser.parse_args()
    paper = wayfold.summarise(given.tracks, cell=given.cell, features="paper")
    with ray_running():
        results = []
        for seed in range(given.splits):
            split = Split(paper, seed)
            results.append({"PHMM-2": split.phmm(2), "MM-2": split.markov(2)})
            print(seed, {name: found.round(1).tolist() for name, found in results[-1].items()})
        for name in results[0] if results else ():
            print("mean", name, np.mean([result[name] for result in results], axis=0).round(1))
        if results:
            leads = [result["PHMM-2"] - result["MM-2"] for result in results]
            print("smallest lead over MM-2", np.min(leads, axis=0).round(1))
        if given.figure:
            figure_4(Split(paper, 0), given.figure)
