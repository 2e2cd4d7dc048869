"""Gibbs chains as Ray tasks on one shared copy of the data.

A chain is a series of short tasks, each of which takes its whole state and returns it. How the
sweeps are cut into tasks, where they run and whether they are repeated changes no result.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.phmm.histories import Corpus
from ..algorithms.phmm.initialisation import Search, search_on
from ..algorithms.phmm.sampler import Chain, Draw, Hyperparameters, Stretch, advance
from ..core.checkpointer import NO_CHECKPOINTER, Checkpointer
from .cluster import Cluster
from .executor import RayExecutor, TaskOutcome

TASK_SECONDS = 3.0
FIRST_VISITS = 200_000  # swept by a chain's first task, which times them
MOST_FIRST_SWEEPS = 10

OnStretch = Callable[[int, Stretch, float, TaskOutcome], None]
"""A chain's number, its news, the seconds that they took, and where."""


@dataclass
class ChainRun:
    """A chain, and all that it has given so far."""

    chain: Chain
    traces: list[NDArray] = field(default_factory=list)
    kept: list[Draw] = field(default_factory=list)
    task_sweeps: int = 1


class Chains:
    """Runs chains on one corpus, which every task on a node reads from the same memory.

    What a task gives goes into the `checkpointer`, under names that begin with `stage`.
    """

    def __init__(
        self,
        corpus: Corpus,
        hyper: Hyperparameters,
        at_once: int | None = None,
        cluster: Cluster | None = None,
        checkpointer: Checkpointer = NO_CHECKPOINTER,
        stage: str = "chain",
    ) -> None:
        self._corpus, self._hyper, self._at_once = ray.put(corpus), hyper, at_once
        self._cluster, self._checkpointer, self._stage = cluster or Cluster(), checkpointer, stage
        self._first_sweeps = min(FIRST_VISITS // len(corpus.sequences) + 1, MOST_FIRST_SWEEPS)

    def start(self, seeds: Sequence[np.random.SeedSequence]) -> list[Chain]:
        starts: list[Any] = [
            self._checkpointer.load(f"start{number}") or np.random.default_rng(seed)
            for number, seed in enumerate(seeds)
        ]

        def task(number: int) -> tuple[Any, ...] | None:
            return None if isinstance(starts[number], Chain) else (_start, starts[number])

        for done in self._until_done(range(len(starts)), task):
            starts[done.number] = done.value
            self._checkpointer.save(f"start{done.number}", done.value)
        return starts

    def run(
        self, chains: Sequence[Chain], sweeps: int, keep: tuple[int, ...], on_stretch: OnStretch
    ) -> list[ChainRun]:
        """Bring each chain to `sweeps`, and keep the draws whose numbers are in `keep`."""
        runs = [self._recall(number, chain, keep) for number, chain in enumerate(chains)]

        def task(number: int) -> tuple[Any, ...] | None:
            run = runs[number]
            more = min(run.task_sweeps, sweeps - run.chain.sweeps)
            return (_advance, run.chain, more, keep) if more else None

        for done in self._until_done(range(len(runs)), task):
            run, (stretch, seconds) = runs[done.number], done.value
            on_stretch(done.number, stretch, seconds, done)
            run.chain, run.traces = stretch.chain, [np.concatenate([*run.traces, stretch.trace])]
            run.task_sweeps = max(1, int(len(stretch.trace) * TASK_SECONDS / seconds))
            for draw in stretch.kept:
                self._checkpointer.save(f"{self._stage}{done.number}-draw{len(run.kept)}", draw)
                run.kept.append(draw)
            self._checkpointer.save(f"{self._stage}{done.number}", replace(run, kept=[]))
        return runs

    def _recall(self, number: int, chain: Chain, keep: tuple[int, ...]) -> ChainRun:
        name = f"{self._stage}{number}"
        run = self._checkpointer.load(name) or ChainRun(chain, task_sweeps=self._first_sweeps)
        draws = sum(0 < sweep <= run.chain.sweeps for sweep in set(keep))
        return replace(
            run, kept=[self._checkpointer.load(f"{name}-draw{at}") for at in range(draws)]
        )

    def _until_done(
        self, numbers: Iterable[int], task: Callable[[int], tuple[Any, ...] | None]
    ) -> Iterator[TaskOutcome]:
        """The chains take turns, each for as long as it has a next `task`."""
        waiting = deque(numbers)
        at_once = self._at_once or len(waiting)
        with RayExecutor(self._cluster, "Chain") as errands:
            while waiting or len(errands):
                while waiting and len(errands) < at_once:
                    if following := task(number := waiting.popleft()):
                        function, *arguments = following
                        errands.send(number, function, self._corpus, self._hyper, *arguments)
                if len(errands):
                    yield (done := errands.next_done())
                    waiting.append(done.number)


def _start(
    corpus: Corpus, hyper: Hyperparameters, start: np.random.Generator | Search
) -> Search | Chain:
    until = time.perf_counter() + TASK_SECONDS
    with threadpool_limits(1):  # sums then have one order
        found = search_on(corpus, hyper, start)
        while isinstance(found, Search) and time.perf_counter() < until:
            found = search_on(corpus, hyper, found)
    return found


def _advance(
    corpus: Corpus, hyper: Hyperparameters, chain: Chain, sweeps: int, keep: tuple[int, ...]
) -> tuple[Stretch, float]:
    began = time.perf_counter()
    with threadpool_limits(1):
        return advance(corpus.visits, chain, hyper, sweeps, keep), time.perf_counter() - began
