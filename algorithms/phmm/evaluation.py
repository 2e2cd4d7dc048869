"""Scores on held-out visits, beside Markov models that were given the same training data."""

from collections.abc import Sequence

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


def evaluate(
    posterior: Posterior,
    training: Corpus,
    sequences: Sequences,
    held: NDArray[np.bool_],
    rng: np.random.Generator,
    markov_orders: Sequence[int] = MARKOV_ORDERS,
) -> tuple[dict[str, Scores], int]:
    """Each model's scores from the `held` visits of `sequences`, and how many were scored."""
    wanted = np.zeros(len(held), dtype=bool)
    wanted[rng.permutation(np.flatnonzero(held))[:MOST_SCORED]] = True
    needed = np.isin(sequences.tracks, sequences.tracks[wanted])
    tested, wanted = sequences.select(needed), wanted[needed]
    truth = truths(tested, HORIZONS)[wanted]

    forecasts = forecast_all(posterior, tested, training.blur, HORIZONS, wanted)
    scores = {f"PHMM-{training.order}": score(forecasts, truth, rng)}
    for order in markov_orders:
        markov = fit_markov(training.sequences, order, training.addresses, rng)
        forecasts = forecast_all(markov, without_features(tested), NO_BLUR, HORIZONS, wanted)
        scores[f"MM-{order}"] = score(forecasts, truth, rng)
    return scores, len(truth)
