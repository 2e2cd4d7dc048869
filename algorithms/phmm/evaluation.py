"""Scores on held-out visits, beside Markov models that were given the same training data."""

import numpy as np
from numpy.typing import NDArray

from .forecasts import Scores, forecast_all, score, truths
from .histories import Corpus
from .markov import NO_BLUR, fit_markov, without_features
from .posterior import Posterior
from .sequences import Sequences

HORIZONS = 5
MARKOV_ORDERS = (1, 2, 3)
MOST_SCORED = 5000  # visits, which measure an accuracy to within a point


class Exam:
    """The same held-out visits for every model."""

    def __init__(
        self,
        training: Corpus,
        sequences: Sequences,
        held: NDArray[np.bool_],
        rng: np.random.Generator,
    ) -> None:
        wanted = np.zeros(len(held), dtype=bool)
        wanted[rng.permutation(np.flatnonzero(held))[:MOST_SCORED]] = True
        needed = np.isin(sequences.tracks, sequences.tracks[wanted])
        self._training, self._rng = training, rng
        self._tracks, self._wanted = sequences.select(needed), wanted[needed]
        self._truth = truths(self._tracks, HORIZONS)[self._wanted]

    def __len__(self) -> int:
        return len(self._truth)

    def score(self, model: Posterior) -> Scores:
        return self._score(model, self._tracks, self._training.blur)

    def score_markov(self, order: int) -> Scores:
        model = fit_markov(self._training.sequences, order, self._training.addresses, self._rng)
        return self._score(model, without_features(self._tracks), NO_BLUR)

    def _score(self, model: Posterior, tracks: Sequences, blur: NDArray) -> Scores:
        forecasts = forecast_all(model, tracks, blur, HORIZONS, self._wanted)
        return score(forecasts, self._truth, self._rng)
