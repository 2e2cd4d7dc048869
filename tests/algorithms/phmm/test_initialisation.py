import numpy as np
import pytest

from wayfold.algorithms.cells import grid_addresses
from wayfold.algorithms.phmm import initialisation
from wayfold.algorithms.phmm.chains import Chains, InProcessRunner
from wayfold.algorithms.phmm.forecasts import forecast_all
from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.posterior import build_posterior
from wayfold.algorithms.phmm.sampler import Hyperparameters, run_sweeps
from wayfold.algorithms.phmm.sequences import Sequences

TRACKS, LENGTH, BLUR = 30, 100, np.full(3, 0.0025)
CELLS = [f"x{x}y0" for x in range(2 * LENGTH + 1)]


def walks(rng):
    """One feature's sign gives each step along a corridor. The others form 25 idle clusters."""
    features = rng.standard_normal((TRACKS, LENGTH, 3)) / 4
    features[..., 1:] += rng.integers(-2, 3, size=(TRACKS, LENGTH, 2))
    steps = np.sign(features[..., 0]).astype(int)
    cells = LENGTH + steps.cumsum(axis=1) - steps
    lengths = np.full(TRACKS, LENGTH)
    return Sequences.of_tracks(cells.ravel(), features.reshape(-1, 3), lengths, len(CELLS))


@pytest.mark.slow
def test_a_start_that_keeps_moves_apart_forecasts_better(monkeypatch):
    def accuracy(seed):
        rng, hyper = np.random.default_rng(seed), Hyperparameters()
        corpus, fresh = index_corpus(walks(rng), 1, BLUR, grid_addresses(CELLS)), walks(rng)
        (chain,) = Chains(corpus, hyper, InProcessRunner()).start([rng])
        draws = run_sweeps(corpus.visits, chain, hyper, 30, (20, 25, 30)).draws
        found = forecast_all(build_posterior(corpus, draws, hyper), fresh, BLUR, 1)
        return np.mean(found.likeliest[:, 0] == fresh.outcomes)

    apart = [accuracy(seed) for seed in range(3)]
    monkeypatch.setattr(initialisation, "MOVE_WEIGHT", 0)
    plain = [accuracy(seed) for seed in range(3)]
    assert np.mean(apart) > np.mean(plain)
