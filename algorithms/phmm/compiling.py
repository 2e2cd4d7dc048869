"""Compiling a fit's kernels on two cores, the first time that a machine fits a model.

The fit itself needs the sampler first, and compiles that. Meanwhile a second process fits a tiny
model in another order, which leaves the other kernels in the cache.
"""

import gc
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ...core.progress import log
from .forecasts import filter_visits, log_densities
from .histories import index_corpus
from .posterior import build_posterior
from .sampler import Hyperparameters, new_chain, run_sweeps
from .sequences import Sequences


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Run the second process during the block, unless the kernels are compiled already."""
    if not filter_visits.awaits_compiling():
        yield
        return
    log.info("Compiling the sampler. Only the first fit on a machine does this.")
    # -P keeps the user's own files from standing in for modules. If the process fails, the fit
    # compiles the kernels itself.
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def fit_tiny_model() -> None:
    """Call the forward algorithm and then the sampler, with the types of a real fit."""
    rng, hyper, blur = np.random.default_rng(0), Hyperparameters(n_states=4), np.full(1, 0.1)
    cells, features = rng.integers(3, size=20), rng.normal(size=(20, 1))
    sequences = Sequences.of_tracks(cells, features, lengths=np.array([10, 10]), n_cells=3)
    corpus = index_corpus(sequences, 2, blur)
    chain = new_chain(corpus.visits, np.zeros(20), hyper, rng)
    log_densities(build_posterior(corpus, [chain.draw], hyper), sequences, blur)
    run_sweeps(corpus.visits, chain, hyper, sweeps=100)  # Enough to accept a split or a merge.


if __name__ == "__main__":
    gc.disable()  # numba makes millions of objects, and this process is short.
    fit_tiny_model()
