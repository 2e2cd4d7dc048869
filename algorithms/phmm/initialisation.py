"""Choosing a chain's initial states: K-means, then merges that held-out visits accept.

A chain needs many sweeps to split or merge its way to dozens of states, one move at a time. The
search here does most of that work on a sample. It begins with too many K-means clusters, and
merges those that short pilot runs of the sampler confuse, for as long as the held-out log density
gets no worse.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from .emissions import expected_coefficients, totals_by_state
from .forecasts import log_densities
from .histories import Corpus, index_corpus
from .posterior import COMMON_MOVES, build_posterior
from .sampler import Chain, Hyperparameters, new_chain, run_sweeps
from .sequences import UNSEEN, Sequences

SAMPLE_VISITS = 20_000
HELD_OUT_SHARE = 0.25
STATES_PER_FEATURE = 12
VISITS_PER_STATE = 15
MOVE_WEIGHT = 5.0  # standard deviations. Visits that ended in different moves begin apart.
PILOT_SWEEPS = 30  # after each round of merges
SCORED_SWEEPS = tuple(range(16, PILOT_SWEEPS + 1, 2))  # the sweeps whose draws are scored
TOLERANCE = 0.01  # nats a visit that a merge may lose, beyond one standard error
MIN_STATE_VISITS = 8  # Smaller states come and go by themselves.
MIN_CONFUSION = 0.02  # States that are confused less than this are never merged.
PATIENCE = 3  # The search ends when this many single merges have failed.
CHUNK_VISITS = 100_000


class InitialClusters(NamedTuple):
    """The K-means clusters with which a search begins."""

    rng: Generator
    sample: Sequences
    held: NDArray  # the mask of the sample's held-out visits
    labels: NDArray  # of the sample's other visits
    n_clusters: int


class PilotRun(NamedTuple):
    """The result of a short run of the sampler on the sample."""

    states: NDArray  # of each training visit of the sample, after the last sweep
    used: NDArray  # the states that have at least MIN_STATE_VISITS visits
    confusion: NDArray  # (K, K) the share of the smaller state's visits that swap with the other
    log_density: NDArray  # of each held-out visit


class MergeSearch(NamedTuple):
    """A search in progress. Like a chain, it can be sent, saved and resumed exactly."""

    rng: Generator
    sample: Sequences
    held: NDArray  # the mask of the sample's held-out visits
    best: PilotRun
    current: PilotRun
    merges: int  # how many pairs to try next: doubled after a success, halved after a failure
    failures: int = 0


def chain_from_clusters(corpus: Corpus, hyper: Hyperparameters, rng: Generator) -> Chain:
    """Start a chain with no merging. Its states are too many to describe, but forecast as well."""
    clusters = cluster_sample(corpus, hyper, rng)
    if isinstance(clusters, Chain):
        return clusters
    pilot = _index_like(clusters.sample.select(~clusters.held), corpus)
    states = _likeliest_states(pilot, clusters.labels, corpus, hyper)
    return new_chain(corpus.visits, states, hyper, rng)


def search_step(
    corpus: Corpus, hyper: Hyperparameters, search: InitialClusters | MergeSearch
) -> MergeSearch | Chain:
    """Make the first pilot run, or try one more round of merges.

    Returns the search so far or, once it has ended, the new chain on all of `corpus`.
    """
    pilot = _index_like(search.sample.select(~search.held), corpus)
    if isinstance(search, InitialClusters):
        rng, sample, held, labels, n_clusters = search
        first = _run_pilot(pilot, labels, sample, held, hyper, rng)
        return MergeSearch(rng, sample, held, first, first, merges=n_clusters)
    rng, sample, held, best, current, merges, failures = search
    if failures >= PATIENCE or not (pairs := _confused_pairs(current, skip=failures)):
        states = _likeliest_states(pilot, current.states, corpus, hyper)
        return new_chain(corpus.visits, states, hyper, rng)
    merges = min(merges, len(pairs), max(1, len(current.used) // 4))
    target = np.arange(hyper.n_states)
    for survivor, merged in pairs[:merges]:
        target[merged] = survivor
    trial = _run_pilot(pilot, target[current.states], sample, held, hyper, rng)
    loss = best.log_density - trial.log_density
    as_good = loss.mean() <= TOLERANCE + loss.std() / np.sqrt(len(loss))
    if as_good and len(trial.used) < len(current.used):
        return MergeSearch(rng, sample, held, trial if loss.mean() < 0 else best, trial, 2 * merges)
    if merges > 1:
        return search._replace(merges=merges // 2)
    return search._replace(merges=merges, failures=failures + 1)


def extend_chain(
    chain: Chain, part: Corpus, whole: Corpus, added: NDArray[np.bool_], hyper: Hyperparameters
) -> Chain:
    """Continue a chain from `part` on `whole`, which also has the visits in the mask `added`."""
    states = _likeliest_states(part, chain.draw.seating.states, whole, hyper)
    states[~added] = chain.draw.seating.states
    seating = new_chain(whole.visits, states, hyper, chain.rng).draw.seating
    return Chain(chain.draw._replace(seating=seating), chain.rng)


def cluster_sample(
    corpus: Corpus, hyper: Hyperparameters, rng: Generator
) -> InitialClusters | Chain:
    """Cluster a sample. If the data supports only one cluster, return a chain of one state."""
    from sklearn.cluster import KMeans  # slow to import, and the chains' workers do without

    sample = corpus.sequences.sample(SAMPLE_VISITS, rng)
    held = sample.held_out(HELD_OUT_SHARE, rng)
    training = sample.select(~held)
    distinct = len(np.unique(training.features, axis=0))
    by_features = STATES_PER_FEATURE * training.features.shape[1]
    n_clusters = min(hyper.n_states, by_features, len(training) // VISITS_PER_STATE, distinct)
    if n_clusters <= 1 or held.sum() < 2:
        return new_chain(corpus.visits, np.zeros(len(corpus.sequences), np.int64), hyper, rng)
    points = training.features
    # Rounded features are too coarse to tell moves apart, and between zones no move recurs.
    if corpus.addresses is not None and distinct > len(training) / 2:
        moves = _index_like(training, corpus).visits.event[:, 0]
        commonest = np.argsort(-np.bincount(moves[moves != UNSEEN]), kind="stable")[:COMMON_MOVES]
        points = np.column_stack([points, MOVE_WEIGHT * (moves[:, None] == commonest)])  # one-hot
    with threadpool_limits(1):  # With one thread, sums are always taken in the same order.
        clusters = KMeans(n_clusters, n_init=1, random_state=int(rng.integers(2**31))).fit(points)
    return InitialClusters(rng, sample, held, clusters.labels_, n_clusters)


def _index_like(training: Sequences, corpus: Corpus) -> Corpus:
    return index_corpus(training, corpus.order, corpus.blur, corpus.addresses)


def _run_pilot(
    pilot: Corpus,
    states: NDArray,
    sample: Sequences,
    held: NDArray,
    hyper: Hyperparameters,
    rng: Generator,
) -> PilotRun:
    """Sample briefly from `states`, count how visits swap states, and score the held-out visits."""
    chain = new_chain(pilot.visits, states, hyper, np.random.default_rng(rng.integers(2**63)))
    hyper = replace(hyper, split_merge_rate=0)  # A state must keep its number.
    draws = run_sweeps(pilot.visits, chain, hyper, PILOT_SWEEPS, SCORED_SWEEPS).draws
    paths = np.array([draw.seating.states for draw in draws])
    swaps = np.zeros((hyper.n_states, hyper.n_states))
    np.add.at(swaps, (paths[:-1], paths[1:]), 1)
    sizes = swaps.sum(axis=1).clip(min=1)
    confusion = (swaps + swaps.T) / np.minimum.outer(sizes, sizes)
    scored = np.isin(sample.tracks, sample.tracks[held])
    model = build_posterior(pilot, draws, hyper)
    densities = log_densities(model, sample.select(scored), pilot.blur)
    used = np.flatnonzero(np.bincount(paths[-1]) >= MIN_STATE_VISITS)
    return PilotRun(paths[-1], used, confusion, densities[held[scored]])


def _confused_pairs(trial: PilotRun, skip: int) -> list[tuple[int, int]]:
    """Return disjoint pairs of states, the most confused first, after skipping `skip` of them.

    A pair that is less than half as confused as the first is left out.
    """
    firsts, seconds = (trial.used[index] for index in np.triu_indices(len(trial.used), 1))
    confusion = trial.confusion[firsts, seconds]
    ranked = np.argsort(-confusion, kind="stable")[skip:]
    pairs: list[tuple[int, int]] = []
    for pair_index in ranked:
        if confusion[pair_index] < max(MIN_CONFUSION, confusion[ranked[0]] / 2):
            break
        if not any({firsts[pair_index], seconds[pair_index]}.intersection(pair) for pair in pairs):
            pairs.append((firsts[pair_index], seconds[pair_index]))
    return pairs


def _likeliest_states(
    pilot: Corpus, states: NDArray, corpus: Corpus, hyper: Hyperparameters
) -> NDArray:
    """Return, for each visit of `corpus`, the state of `pilot` that best explains its features."""
    totals = totals_by_state(pilot.visits.statistics, states, hyper.n_states)
    used = np.flatnonzero(totals[:, 0])
    totals = totals[used]
    coefficients = expected_coefficients(totals, hyper.emission)
    coefficients[0] += np.log(totals[:, 0])
    statistics = corpus.visits.statistics
    chunks = np.split(statistics, range(CHUNK_VISITS, len(statistics), CHUNK_VISITS))
    return used[np.concatenate([(chunk @ coefficients).argmax(axis=1) for chunk in chunks])]
