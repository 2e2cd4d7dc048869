"""Compiling a fit's kernels on two cores, the first time that a machine fits a model.

Calling a kernel on a tiny model leaves it in the cache. A second process does that for the sampler,
while the fit reads its input, starts Ray and does it for the other kernels.
"""

import gc
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ...core.progress import log
from .beam import resample_states
from .forecasts import filter_visits, log_densities
from .habits import N_HABITS, fit_cvb0
from .histories import Corpus, index_corpus
from .posterior import build_posterior
from .sampler import Chain, Hyperparameters, new_chain, run_sweeps
from .sequences import Sequences

HYPER = Hyperparameters(n_states=4)


@contextmanager
def compiling_sampler() -> Iterator[None]:
    """Run the second process during the block, unless the sampler is compiled already."""
    if not resample_states.awaits_compiling():
        yield
        return
    # -P keeps the user's own files from standing in for modules. If the process fails, the fit
    # compiles the sampler itself.
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def compile_other_kernels() -> None:
    """If anything has to be compiled, say so, and compile all the kernels but the sampler's."""
    if not (resample_states.awaits_compiling() or filter_visits.awaits_compiling()):
        return
    log.info("Compiling the sampler. Only the first fit on a machine does this.")
    fit_cvb0(np.arange(2), np.arange(2), np.ones(2), np.array([0, 2]), np.ones((2, N_HABITS)))
    corpus, chain = _tiny_model()
    log_densities(build_posterior(corpus, [chain.draw], HYPER), corpus.sequences, corpus.blur)


def compile_sampler() -> None:
    corpus, chain = _tiny_model()
    run_sweeps(corpus.visits, chain, HYPER, sweeps=100)  # Enough to accept a split or a merge.


def _tiny_model() -> tuple[Corpus, Chain]:
    """Return 20 visits and a chain on them, which have the types of a real fit's."""
    rng = np.random.default_rng(0)
    cells, features = rng.integers(3, size=20), rng.normal(size=(20, 1))
    sequences = Sequences.of_tracks(cells, features, lengths=np.array([10, 10]), n_cells=3)
    corpus = index_corpus(sequences, order=2, blur=np.full(1, 0.1))
    return corpus, new_chain(corpus.visits, np.zeros(20), HYPER, rng)


if __name__ == "__main__":
    gc.disable()  # numba makes millions of objects, and this process is short.
    compile_sampler()
