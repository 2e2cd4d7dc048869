"""The sampler alone, in processor time, which a busy machine disturbs less than the clock.

OMP_NUM_THREADS=1 python benchmarks/phmm_sweep.py
"""

import time

import numpy as np
from phmm_speed import VISITS, clustered_visits, time_hmmlearn
from sklearn.cluster import KMeans

from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.sampler import Hyperparameters, new_chain, run_sweeps
from wayfold.algorithms.phmm.sequences import Scaling, Sequences
from wayfold.tracks.visits import Visits


def started_chain(size, seed=0):
    visits, hyper = Visits(clustered_visits(size)), Hyperparameters()
    raw = visits.feature_matrix(visits.features)
    scaling = Scaling.of(raw)
    features = scaling.apply(raw)
    data = Sequences.of_tracks(visits.table["cell"].to_numpy(), features, visits.lengths, 100)
    corpus = index_corpus(data, 2, scaling.blur)
    states = KMeans(24, n_init=10, random_state=0).fit(features[:3000]).predict(features)
    return corpus, new_chain(corpus.visits, states, hyper, np.random.default_rng(seed)), hyper


def time_sweep(size, sweeps):
    corpus, chain, hyper = started_chain(size)
    chain = run_sweeps(corpus.visits, chain, hyper, sweeps).chain
    began = time.process_time()
    trace = run_sweeps(corpus.visits, chain, hyper, sweeps).trace
    return (time.process_time() - began) / sweeps, int(trace[-1, 1])


if __name__ == "__main__":
    sweep, states = time_sweep(VISITS, 60)
    peer = time_hmmlearn(clustered_visits(VISITS), states, time.process_time)
    print(f"{states} states: {1000 * sweep:.1f} ms, hmmlearn {1000 * peer:.0f}, {sweep / peer:.3f}")
    print(f"ten times the visits: {time_sweep(10 * VISITS, 15)[0] / sweep:.1f} times a sweep")
