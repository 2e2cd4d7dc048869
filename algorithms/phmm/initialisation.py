"""Where a chain begins.

A beam sampler moves one track at a time, so it takes thousands of sweeps to split a state or to
join two. The start does that work on a sample: it begins with too many K-means clusters, and
merges those that the sampler confuses for as long as held-out visits are explained no worse.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans

from .emissions import expected_coefficients, totals_by_state
from .forecasts import log_densities
from .histories import Corpus, index_corpus
from .posterior import COMMON_MOVES, summarise_draws
from .sampler import Chain, Hyperparameters, advance, new_chain
from .sequences import UNSEEN, Sequences

SAMPLE = 20_000  # visits
HELD_OUT = 0.25
STATES_PER_FEATURE = 12
VISITS_PER_STATE = 15
MOVE_WEIGHT = 5.0  # standard deviations. Visits that ended in different moves begin apart.
SWEEPS = 30  # after each round of merges
JUDGED = tuple(range(16, SWEEPS + 1, 2))  # the sweeps whose draws are scored
TOLERANCE = 0.01  # nats a visit that a simpler start may lose, beyond one standard error
FLEETING = 8  # visits. Smaller states come and go by themselves.
DISTINCT = 0.02  # states that are confused less than this are never merged
PATIENCE = 3  # single merges that may fail
CHUNK = 100_000


class _Trial(NamedTuple):
    states: NDArray
    used: NDArray
    confusion: NDArray  # (K, K) the share of the smaller state's visits that swap with the other
    fit: NDArray  # of each held-out visit


class Search(NamedTuple):
    """The merging so far. Like a chain, it can be sent, saved and resumed exactly."""

    rng: np.random.Generator
    sample: Sequences
    held: NDArray
    best: _Trial
    current: _Trial
    merges: int
    failures: int = 0


def start_chain(corpus: Corpus, hyper: Hyperparameters, rng: np.random.Generator) -> Chain:
    found = search_on(corpus, hyper, rng)
    while isinstance(found, Search):
        found = search_on(corpus, hyper, found)
    return found


def search_on(
    corpus: Corpus, hyper: Hyperparameters, search: np.random.Generator | Search
) -> Search | Chain:
    """One more trial of a search, or the first from a generator. The last gives the chain."""
    if not isinstance(search, Search):
        return _cluster(corpus, hyper, search)
    rng, sample, held, best, current, merges, failures = search
    pilot = _pilot(sample.select(~held), corpus)
    if failures >= PATIENCE or not (pairs := _confused_pairs(current, skip=failures)):
        states = _best_fitting(pilot, current.states, corpus, hyper)
        return new_chain(corpus.visits, states, hyper, rng)
    merges = min(merges, len(pairs), max(1, len(current.used) // 4))
    target = np.arange(hyper.n_states)
    for one, other in pairs[:merges]:
        target[other] = one
    trial = _try(pilot, target[current.states], sample, held, hyper, rng)
    loss = best.fit - trial.fit
    as_good = loss.mean() <= TOLERANCE + loss.std() / np.sqrt(len(loss))
    if as_good and len(trial.used) < len(current.used):
        return Search(rng, sample, held, trial if loss.mean() < 0 else best, trial, 2 * merges)
    if merges > 1:
        return search._replace(merges=merges // 2)
    return search._replace(merges=merges, failures=failures + 1)


def widen_chain(
    chain: Chain, part: Corpus, whole: Corpus, added: NDArray[np.bool_], hyper: Hyperparameters
) -> Chain:
    """Carry a chain on `part` over to `whole`, which also has the `added` visits."""
    states = _best_fitting(part, chain.draw.seating.states, whole, hyper)
    states[~added] = chain.draw.seating.states
    seating = new_chain(whole.visits, states, hyper, chain.rng).draw.seating
    return Chain(chain.draw._replace(seating=seating), chain.rng)


def _cluster(corpus: Corpus, hyper: Hyperparameters, rng: np.random.Generator) -> Search | Chain:
    sample = corpus.sequences.sample(SAMPLE, rng)
    held = sample.held_out(HELD_OUT, rng)
    training = sample.select(~held)
    distinct = len(np.unique(training.features, axis=0))
    size = min(
        hyper.n_states,
        STATES_PER_FEATURE * training.features.shape[1],
        len(training) // VISITS_PER_STATE,
        distinct,
    )
    if size <= 1 or held.sum() < 2:
        return new_chain(corpus.visits, np.zeros(len(corpus.sequences), np.int64), hyper, rng)
    pilot, points = _pilot(training, corpus), training.features
    # Rounded features are too blunt to tell moves apart, and between zones no move recurs.
    if corpus.addresses is not None and distinct > len(training) / 2:
        points = np.column_stack([points, MOVE_WEIGHT * _common_moves(pilot)])
    clusters = KMeans(size, n_init=1, random_state=int(rng.integers(2**31))).fit(points)
    first = _try(pilot, clusters.labels_, sample, held, hyper, rng)
    return Search(rng, sample, held, first, first, size)


def _common_moves(corpus: Corpus) -> NDArray[np.bool_]:
    """(N, moves) by which of the commonest moves each visit ended."""
    moves = corpus.visits.event[:, 0]
    counts = np.bincount(moves[moves != UNSEEN])
    return moves[:, None] == np.argsort(-counts, kind="stable")[:COMMON_MOVES]


def _pilot(training: Sequences, corpus: Corpus) -> Corpus:
    return index_corpus(training, corpus.order, corpus.blur, corpus.addresses)


def _try(
    pilot: Corpus,
    states: NDArray,
    sample: Sequences,
    held: NDArray,
    hyper: Hyperparameters,
    rng: np.random.Generator,
) -> _Trial:
    chain = new_chain(pilot.visits, states, hyper, np.random.default_rng(rng.integers(2**63)))
    draws = advance(pilot.visits, chain, hyper, SWEEPS, JUDGED).kept
    paths = np.array([draw.seating.states for draw in draws])
    swaps = np.zeros((hyper.n_states, hyper.n_states))
    np.add.at(swaps, (paths[:-1], paths[1:]), 1)
    sizes = swaps.sum(axis=1).clip(min=1)
    confusion = (swaps + swaps.T) / np.minimum.outer(sizes, sizes)
    scored = np.isin(sample.tracks, sample.tracks[held])
    fit = log_densities(summarise_draws(pilot, draws, hyper), sample.select(scored), pilot.blur)
    used = np.flatnonzero(np.bincount(paths[-1]) >= FLEETING)
    return _Trial(paths[-1], used, confusion, fit[held[scored]])


def _confused_pairs(trial: _Trial, skip: int) -> list[tuple[int, int]]:
    """Disjoint pairs, the most confused first, and none far less so than that one."""
    ones, others = (trial.used[index] for index in np.triu_indices(len(trial.used), 1))
    confusion = trial.confusion[ones, others]
    ranked = np.argsort(-confusion, kind="stable")[skip:]
    pairs: list[tuple[int, int]] = []
    for at in ranked:
        if confusion[at] < max(DISTINCT, confusion[ranked[0]] / 2):
            break
        if not any({ones[at], others[at]}.intersection(pair) for pair in pairs):
            pairs.append((ones[at], others[at]))
    return pairs


def _best_fitting(
    pilot: Corpus, states: NDArray, corpus: Corpus, hyper: Hyperparameters
) -> NDArray:
    """For each visit of `corpus`, the pilot's state that fits its features best."""
    totals = totals_by_state(pilot.visits.statistics, states, hyper.n_states)
    used = np.flatnonzero(totals[:, 0])
    totals = totals[used]
    coefficients = expected_coefficients(totals, hyper.emission)
    coefficients[0] += np.log(totals[:, 0])
    statistics = corpus.visits.statistics
    chunks = np.split(statistics, range(CHUNK, len(statistics), CHUNK))
    return used[np.concatenate([(chunk @ coefficients).argmax(axis=1) for chunk in chunks])]
