"""All that a fit measured, for its result and its report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import NDArray

from ..privacy.gate import Gate
from .forecasts import Scores, forecast_all, score, truths
from .histories import Corpus, index_corpus
from .initialisation import start_chain
from .patterns import Patterns
from .posterior import Posterior, summarise_draws
from .sampler import TRACED, Draw, Hyperparameters, advance, new_chain
from .sequences import Scaling, Sequences
from .sharing import ModelCells, shared_posterior

# Markov baselines: the same model with one state and no features, so they back off as it does.

SWEEPS = 40  # only the concentrations and tables are unknown
KEPT = (25, 30, 35, 40)
NO_BLUR = np.zeros(0)

Summarise = Callable[[Corpus, Sequence[Draw], Hyperparameters], Posterior]


def without_features(sequences: Sequences) -> Sequences:
    return replace(sequences, features=sequences.features[:, :0])


def fit_markov(
    sequences: Sequences,
    order: int,
    addresses: NDArray | None,
    rng: np.random.Generator,
    summarise: Summarise = summarise_draws,
) -> Posterior:
    corpus = index_corpus(without_features(sequences), order, NO_BLUR, addresses)
    hyper = Hyperparameters(n_states=1)
    chain = new_chain(corpus.visits, np.zeros(len(sequences)), hyper, rng)
    return summarise(corpus, advance(corpus.visits, chain, hyper, SWEEPS, KEPT).kept, hyper)


# Scores on held-out visits, beside Markov models that were given the same training data.

HORIZONS = 5
MARKOV_ORDERS = (1, 2, 3)
MOST_SCORED = 5000  # visits, which measure an accuracy to within a point


class HeldOutScorer:
    """The same held-out visits for every model. Each is scored as it would be shared."""

    def __init__(
        self,
        training: Corpus,
        sequences: Sequences,
        held: NDArray[np.bool_],
        gate: Gate,
        cells: ModelCells,
        rng: np.random.Generator,
    ) -> None:
        """`gate` and `cells` are those of the `training` visits alone."""
        wanted = np.zeros(len(held), dtype=bool)
        wanted[rng.permutation(np.flatnonzero(held))[:MOST_SCORED]] = True
        needed = np.isin(sequences.tracks, sequences.tracks[wanted])
        self._training, self._rng = training, rng
        self._tracks, self._wanted = cells.renumber(sequences.select(needed)), wanted[needed]
        self._truth = truths(self._tracks, HORIZONS)[self._wanted]
        self._is_named = np.isin(self._truth, np.r_[: len(cells.named), cells.number[-1]])
        self._shared = partial(shared_posterior, gate=gate, cells=cells)

    def __len__(self) -> int:
        return len(self._truth)

    def score(self, draws: Sequence[Draw], hyper: Hyperparameters) -> Scores:
        model = self._shared(self._training, draws, hyper)
        return self._score(model, self._tracks, self._training.blur)

    def score_markov(self, order: int) -> Scores:
        training = self._training
        model = fit_markov(training.sequences, order, training.addresses, self._rng, self._shared)
        return self._score(model, without_features(self._tracks), NO_BLUR)

    def _score(self, model: Posterior, tracks: Sequences, blur: NDArray) -> Scores:
        forecasts = forecast_all(model, tracks, blur, HORIZONS, self._wanted)
        return score(forecasts, self._truth, self._is_named, self._rng)


# What features are worth: the next cell by a short fit of the PHMM, against the cells alone.

ORDER = 2
MAX_STATES = 64
QUICK_FIT_DRAWS = tuple(range(45, 101, 5))  # sweeps


def next_cell_accuracy(
    raw: Sequences, held: NDArray, addresses: NDArray | None, rng: np.random.Generator
) -> float:
    """Top-1 on the `held` visits. Without features, the model is MM-2."""
    scaling = Scaling.of(raw.features[~held])
    sequences = replace(raw, features=scaling.apply(raw.features))
    corpus = index_corpus(sequences.select(~held), ORDER, scaling.blur, addresses)
    hyper = Hyperparameters(n_states=MAX_STATES if raw.features.size else 1)
    draws = advance(
        corpus.visits, start_chain(corpus, hyper, rng), hyper, QUICK_FIT_DRAWS[-1], QUICK_FIT_DRAWS
    ).kept
    forecasts = forecast_all(
        summarise_draws(corpus, draws, hyper), sequences, scaling.blur, 1, held
    )
    return float(np.mean(forecasts.likeliest[:, 0] == sequences.outcomes[held]))


# Whether the chains agree, judged on quantities that do not depend on the states' numbers.

AGREEING = 1.1  # R-hat
FEWEST_SWEEPS = 8


class Convergence(NamedTuple):
    """None where the quantity never moves, or there are too few sweeps to tell."""

    r_hat: float | None
    ess: float | None


def diagnose(traces: NDArray) -> dict[str, Convergence]:
    """From (chains, sweeps after warm-up, quantities)."""
    return {name: _convergence(traces[..., at]) for at, name in enumerate(TRACED)}


def disagreeing(diagnostics: dict[str, Convergence]) -> list[str]:
    return [name for name, found in diagnostics.items() if (found.r_hat or 1) > AGREEING]


def _convergence(values: NDArray) -> Convergence:
    if values.shape[1] < FEWEST_SWEEPS or np.ptp(values) == 0:
        return Convergence(None, None)
    if len(values) == 1:  # its halves can still disagree
        half = values.shape[1] // 2
        values = values[0, -2 * half :].reshape(2, half)
    with np.errstate(all="ignore"):
        r_hat, ess = array_stats.rhat(values), array_stats.ess(values)
        if np.isnan(r_hat):  # the tails' version is undefined for a quantity with two values
            r_hat = array_stats.rhat(values, method="z_scale")
    # Chains stuck at different values have an infinite R-hat, which JSON cannot hold.
    return Convergence(float(np.fmin(r_hat, 99)), float(ess) if np.isfinite(ess) else None)


@dataclass(frozen=True)
class FitEvaluation:
    patterns: Patterns
    scores: dict[str, Scores]  # by model, the PHMM first. Empty if nothing was held out.
    scored: int  # visits
    traces: NDArray[np.float64]  # (chains, sweeps, quantities)
    warm_up: int  # sweeps
    diagnostics: dict[str, Convergence]
