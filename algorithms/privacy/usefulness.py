"""What features are worth: the next cell by a short fit of the PHMM, against the cells alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..phmm.forecasts import forecast_all
from ..phmm.histories import index_corpus
from ..phmm.posterior import summarise_draws
from ..phmm.sampler import Hyperparameters, advance
from ..phmm.scaling import Scaling
from ..phmm.sequences import Sequences
from ..phmm.start import start_chain

ORDER = 2
MAX_STATES = 64
KEPT = tuple(range(45, 101, 5))  # sweeps


def next_cell_accuracy(
    raw: Sequences, held: NDArray, addresses: NDArray | None, rng: np.random.Generator
) -> float:
    """Top-1 on the `held` visits. Without features, the model is MM-2."""
    scaling = Scaling.of(raw.features[~held])
    sequences = replace(raw, features=scaling.apply(raw.features))
    corpus = index_corpus(sequences.select(~held), ORDER, scaling.blur, addresses)
    hyper = Hyperparameters(n_states=MAX_STATES if raw.features.size else 1)
    draws = advance(corpus.visits, start_chain(corpus, hyper, rng), hyper, KEPT[-1], KEPT).kept
    forecasts = forecast_all(
        summarise_draws(corpus, draws, hyper), sequences, scaling.blur, 1, held
    )
    return float(np.mean(forecasts.likeliest[:, 0] == sequences.outcomes[held]))
