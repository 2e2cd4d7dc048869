"""Markov baselines: the same model with one state and no features, so they back off as it does."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from .histories import Corpus, index_corpus
from .posterior import Posterior, summarise_draws
from .sampler import Draw, Hyperparameters, advance, new_chain
from .sequences import Sequences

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
