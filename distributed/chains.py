"""Gibbs chains as Ray tasks on one shared copy of the data.

A chain is a series of short tasks, each of which takes its whole state and returns it. How the
sweeps are cut into tasks, and which chains run at once, changes no result.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import ray
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.phmm.histories import Corpus
from ..algorithms.phmm.sampler import Chain, Draw, Hyperparameters, Stretch, advance
from ..algorithms.phmm.start import start_chain

TASK_SECONDS = 3.0
FIRST_SWEEPS = 10  # of a chain's first task, which times them


@dataclass
class ChainRun:
    """A chain, and all that it has given so far."""

    chain: Chain
    traces: list[NDArray] = field(default_factory=list)
    kept: list[Draw] = field(default_factory=list)
    task_sweeps: int = FIRST_SWEEPS


class Chains:
    """Runs chains on one corpus, which every task on a node reads from the same memory."""

    def __init__(self, corpus: Corpus, hyper: Hyperparameters, at_once: int | None = None) -> None:
        self._corpus = ray.put(corpus)
        self._hyper = hyper
        self._at_once = at_once

    def start(self, seeds: Sequence[np.random.SeedSequence]) -> list[Chain]:
        chains, at_once = [], self._at_once or len(seeds)
        for first in range(0, len(seeds), at_once):
            group = seeds[first : first + at_once]
            chains += ray.get([_start.remote(self._corpus, self._hyper, seed) for seed in group])
        return chains

    def run(
        self,
        chains: Sequence[Chain],
        sweeps: int,
        keep: tuple[int, ...],
        on_stretch: Callable[[int, Stretch, float], None],
    ) -> list[ChainRun]:
        """Bring each chain to `sweeps`. `on_stretch` gets its number, news and seconds taken."""
        runs = [ChainRun(chain) for chain in chains]
        waiting, running = deque(range(len(runs))), dict[ray.ObjectRef, int]()
        try:
            while waiting or running:
                while waiting and len(running) < (self._at_once or len(runs)):
                    run = runs[number := waiting.popleft()]
                    more = min(run.task_sweeps, sweeps - run.chain.sweeps)
                    task = _advance.remote(self._corpus, run.chain, self._hyper, more, keep)
                    running[task] = number
                (done,), _ = ray.wait(list(running))
                run = runs[number := running.pop(done)]
                stretch, seconds = ray.get(done)
                run.chain = stretch.chain
                run.traces.append(stretch.trace)
                run.kept += stretch.kept
                run.task_sweeps = max(1, int(len(stretch.trace) * TASK_SECONDS / seconds))
                on_stretch(number, stretch, seconds)
                if run.chain.sweeps < sweeps:
                    waiting.append(number)
        finally:
            for task in running:
                ray.cancel(task)
        return runs


@ray.remote
def _start(corpus: Corpus, hyper: Hyperparameters, seed: np.random.SeedSequence) -> Chain:
    with threadpool_limits(1):  # sums then have one order
        return start_chain(corpus, hyper, np.random.default_rng(seed))


@ray.remote
def _advance(
    corpus: Corpus, chain: Chain, hyper: Hyperparameters, sweeps: int, keep: tuple[int, ...]
) -> tuple[Stretch, float]:
    began = time.perf_counter()
    with threadpool_limits(1):
        return advance(corpus.visits, chain, hyper, sweeps, keep), time.perf_counter() - began
