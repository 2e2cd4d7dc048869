"""Judging a fit: held-out scores beside Markov baselines, and whether the chains agree."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..privacy.gate import Gate
from .forecasts import ForecastScores, forecast_all, score, truths
from .histories import Corpus, index_corpus
from .initialisation import chain_from_clusters
from .posterior import Posterior, build_posterior
from .sampler import TRACED, Draw, Hyperparameters, new_chain, run_sweeps
from .sequences import Scaling, Sequences
from .sharing import ModelCells, shared_posterior

HORIZONS = 5
MARKOV_ORDERS = (1, 2, 3)
MAX_SCORED = 5000  # visits, which measure an accuracy to within a percentage point
MARKOV_SWEEPS = 40  # Few are needed, since only the concentrations and tables are unknown.
MARKOV_DRAWS = (25, 30, 35, 40)  # the sweeps whose draws are kept
NO_BLUR = np.zeros(0)
QUICK_FIT_ORDER = 2
QUICK_FIT_DRAWS = tuple(range(45, 101, 5))
MAX_R_HAT = 1.1  # Chains with a larger R-hat disagree.
MIN_DIAGNOSED_SWEEPS = 8

BuildPosterior = Callable[[Corpus, Sequence[Draw], Hyperparameters], Posterior]


class HeldOutScores(NamedTuple):
    """One model's scores, and whether its first guess of each scored visit's outcome was right."""

    scores: ForecastScores
    is_right: NDArray[np.bool_]


class ForecastScorer:
    """Scores every model on the same held-out visits, and as that model would be shared.

    `held` masks the held-out visits of `sequences`. `gate` and `cells` are those of the `training`
    visits alone.
    """

    def __init__(
        self,
        training: Corpus,
        sequences: Sequences,
        held: NDArray[np.bool_],
        gate: Gate,
        cells: ModelCells,
        rng: np.random.Generator,
    ) -> None:
        wanted = np.zeros(len(held), dtype=bool)
        wanted[rng.permutation(np.flatnonzero(held))[:MAX_SCORED]] = True
        self.is_scored = wanted
        needed = np.isin(sequences.tracks, sequences.tracks[wanted])
        self._training, self._rng = training, rng
        self._tracks, self._wanted = cells.renumber(sequences.select(needed)), wanted[needed]
        self._truth = truths(self._tracks, HORIZONS)[self._wanted]
        self._is_named = np.isin(self._truth, np.r_[: len(cells.named), cells.number[-1]])
        self._shared = partial(shared_posterior, gate=gate, cells=cells)

    def __len__(self) -> int:
        return len(self._truth)

    def score(self, model: Posterior) -> HeldOutScores:
        """Score a shared PHMM of the training visits."""
        return self._score(model, self._tracks, self._training.blur)

    def score_markov(self, order: int) -> HeldOutScores:
        """Fit a Markov baseline of this order to the training visits, and score it."""
        training = self._training
        model = fit_markov(training.sequences, order, training.addresses, self._rng, self._shared)
        return self._score(model, without_features(self._tracks), NO_BLUR)

    def _score(self, model: Posterior, tracks: Sequences, blur: NDArray) -> HeldOutScores:
        forecasts = forecast_all(model, tracks, blur, HORIZONS, self._wanted)
        scores = score(forecasts, self._truth, self._is_named, self._rng)
        return HeldOutScores(scores, forecasts.likeliest[:, 0] == self._truth[:, 0])


def without_features(sequences: Sequences) -> Sequences:
    """Return the same visits with their cells alone."""
    return replace(sequences, features=sequences.features[:, :0])


def fit_markov(
    sequences: Sequences,
    order: int,
    addresses: NDArray | None,
    rng: np.random.Generator,
    build: BuildPosterior = build_posterior,
) -> Posterior:
    """Fit a Markov baseline: the PHMM with one state and no features, so it backs off alike."""
    corpus = index_corpus(without_features(sequences), order, NO_BLUR, addresses)
    hyper = Hyperparameters(n_states=1)
    chain = new_chain(corpus.visits, np.zeros(len(sequences)), hyper, rng)
    draws = run_sweeps(corpus.visits, chain, hyper, MARKOV_SWEEPS, MARKOV_DRAWS).draws
    return build(corpus, draws, hyper)


def next_cell_accuracy(
    raw: Sequences, held: NDArray, addresses: NDArray | None, rng: np.random.Generator
) -> float:
    """Return a short fit's top-1 accuracy on the `held` visits, to show what features are worth.

    `raw` has unscaled features. Without any, the model is the Markov baseline of the same order.
    """
    scaling = Scaling.of(raw.features[~held])
    sequences = replace(raw, features=scaling.apply(raw.features))
    corpus = index_corpus(sequences.select(~held), QUICK_FIT_ORDER, scaling.blur, addresses)
    hyper = Hyperparameters() if raw.features.size else Hyperparameters(n_states=1)
    chain = chain_from_clusters(corpus, hyper, rng)
    draws = run_sweeps(corpus.visits, chain, hyper, QUICK_FIT_DRAWS[-1], QUICK_FIT_DRAWS).draws
    model = build_posterior(corpus, draws, hyper)
    forecasts = forecast_all(model, sequences, scaling.blur, 1, held)
    return float(np.mean(forecasts.likeliest[:, 0] == sequences.outcomes[held]))


class Convergence(NamedTuple):
    """R-hat and the effective sample size. None if the quantity is constant, or sweeps are few."""

    r_hat: float | None
    ess: float | None


def diagnose(traces: NDArray) -> dict[str, Convergence]:
    """Diagnose each traced quantity. `traces` is (chains, sweeps after warm-up, quantities)."""
    return {name: _convergence(traces[..., column]) for column, name in enumerate(TRACED)}


def disagreeing(diagnostics: dict[str, Convergence]) -> list[str]:
    """Return the names of the quantities on which the chains disagree."""
    return [name for name, chains in diagnostics.items() if (chains.r_hat or 1) > MAX_R_HAT]


def _convergence(values: NDArray) -> Convergence:
    from arviz_stats.base import array_stats  # slow to import, so `fit` does it while Ray starts

    if values.shape[1] < MIN_DIAGNOSED_SWEEPS or np.ptp(values) == 0:
        return Convergence(None, None)
    if len(values) == 1:  # The halves of a single chain can still disagree.
        half = values.shape[1] // 2
        values = values[0, -2 * half :].reshape(2, half)
    with np.errstate(all="ignore"):
        r_hat, ess = array_stats.rhat(values), array_stats.ess(values)
        if np.isnan(r_hat):  # The tail R-hat is undefined for a quantity with two values.
            r_hat = array_stats.rhat(values, method="z_scale")
    # Chains stuck at different values have an infinite R-hat, which JSON cannot hold.
    return Convergence(float(np.fmin(r_hat, 99)), float(ess) if np.isfinite(ess) else None)
