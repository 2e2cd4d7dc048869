"""Scores on held-out visits, beside Markov models that were given the same training data."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..gate import Gate
from .forecasts import Scores, forecast_all, score, truths
from .histories import Corpus
from .markov import NO_BLUR, fit_markov, without_features
from .posterior import Posterior
from .sampler import Draw, Hyperparameters
from .sequences import Sequences
from .withholding import ModelCells, shared_posterior

HORIZONS = 5
MARKOV_ORDERS = (1, 2, 3)
MOST_SCORED = 5000  # visits, which measure an accuracy to within a point


class Exam:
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
