"""An empirical audit of a release's guarantee, on two inputs that differ by a worst-case track.

python benchmarks/release_audit.py [--trials 300]

The extra track is far longer than any bound, so it moves every table as far as one track may, and
it ends in a cell of its own. The attacker knows both inputs, and sees every noisy table of cells,
routes, lengths and ends, also those that a release does not publish. Its score is their likelihood
ratio. The audit is then repeated with a tenth of the noise, which it should catch.
"""

import argparse
from contextlib import suppress

import numpy as np
from scipy.optimize import brentq

from wayfold.algorithms.privacy.curator import zcdp_budget
from wayfold.algorithms.privacy.mechanism import CellNames, release_tracks
from wayfold.algorithms.privacy.membership import attack_power
from wayfold.algorithms.privacy.private_tracks import PrivateTracks
from wayfold.algorithms.privacy.tables import NONE, CellTracks
from wayfold.movement.options import DEFAULT_DELTA

NAMES = ["a", "b", "z"]
USUAL, WORST, CROWD = [0, 1] * 3, [0, 1] * 20 + [2], 3000


def as_tracks(routes):
    owners = np.arange(len(routes)).repeat([*map(len, routes)])
    return CellTracks(np.concatenate(routes), owners, len(NAMES), len(routes))


class Measured(Exception):
    """The last table has been measured. Synthetic tracks could tell no more than the tables do."""


class Watched(PrivateTracks):
    """Adds up the evidence of the worst track in the answers."""

    evidence = 0.0

    def count_people(self, share):
        return self._weigh(super().count_people(share), np.ones((2, 1)), 1)

    def keep_cells(self, cells, share):
        if "z" in cells:
            self.evidence = np.inf
            raise Measured
        return super().keep_cells(cells, share)

    def choose_bounds(self, n_people, share):
        self.bounds = super().choose_bounds(n_people, share)
        return self.bounds

    def measure(self, subject, rule, kind, share):
        both, _ = as_tracks([USUAL, WORST]).renumbered(np.array([0, 1, NONE]), 2)
        noisy = super().measure(subject, rule, kind, share)
        self._weigh(noisy, rule(both).toarray(), self.bounds[kind])
        if subject == "trip ends":
            raise Measured
        return noisy

    def _weigh(self, noisy, rows, bound):
        rows = rows * bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)
        usual, worst = rows
        self.evidence += (noisy.values - CROWD * usual - worst / 2) @ worst / noisy.deviation**2
        return noisy


def evidence(tracks, epsilon):
    symbols = np.zeros(len(tracks.cells), np.int64)
    watched = Watched(NAMES, tracks, None, symbols, (1,), (epsilon, DEFAULT_DELTA))
    with suppress(Measured):
        release_tracks(watched, CellNames())
    return watched.evidence


def audit(epsilon, noise, trials):
    """Attack the mechanism of this epsilon, with its noise multiplied by `noise`."""
    rho = zcdp_budget(epsilon, DEFAULT_DELTA) / noise**2
    real = brentq(lambda other: zcdp_budget(other, DEFAULT_DELTA) - rho, 0.01, 1000, rtol=1e-4)
    inputs = as_tracks([USUAL] * CROWD + [WORST]), as_tracks([USUAL] * CROWD)
    scores = (np.array([evidence(tracks, real) for _ in range(trials)]) for tracks in inputs)
    return attack_power(*scores, DEFAULT_DELTA)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--trials", type=int, default=300)
    given = parser.parse_args()
    for factor in 1, 0.1:
        print(f"Noise times {factor}:", audit(given.epsilon, factor, given.trials), flush=True)
