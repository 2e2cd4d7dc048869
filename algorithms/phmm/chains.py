"""Running several Gibbs chains as series of short tasks, with a checkpoint after each task.

A task takes a chain's whole state and returns it. So how the sweeps are cut into tasks, where the
tasks run and whether one is repeated changes no result. A `ChainRunner` decides where they run.
"Task" here is Ray's word for a unit of work, also where the runner uses no Ray.
"""

import socket
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from .histories import Corpus
from .initialisation import InitialClusters, MergeSearch, cluster_sample, search_step
from .sampler import TRACED, Chain, Draw, Hyperparameters, SweepsOutcome, run_sweeps

TASK_SECONDS = 3.0
FIRST_TASK_VISITS = 200_000  # A chain's first task sweeps about this many, and measures its speed.
MAX_FIRST_SWEEPS = 10


class ChainTask(NamedTuple):
    """A call of `function(corpus, *arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class ChainTaskResult(NamedTuple):
    number: int  # of the chain
    value: Any
    host: str
    restarts: int


NextTask = Callable[[int], ChainTask | None]


class ChainRunner(Protocol):
    """Runs the tasks of several chains: in this process, or on Ray (`distributed/chains.py`)."""

    def run_tasks(
        self, corpus: Corpus, n_chains: int, next_task: NextTask
    ) -> Iterator[ChainTaskResult]:
        """Run `next_task(number)` for each chain until that is None, and yield every result.

        A chain's next task must be asked for only after its last result has been yielded.
        """


class InProcessRunner:
    """Runs the chains one after another, in this process."""

    def run_tasks(
        self, corpus: Corpus, n_chains: int, next_task: NextTask
    ) -> Iterator[ChainTaskResult]:
        for number in range(n_chains):
            while task := next_task(number):
                value = task.function(corpus, *task.arguments)
                yield ChainTaskResult(number, value, socket.gethostname(), restarts=0)


@dataclass
class ChainRun:
    """A chain, with all that it has produced so far."""

    chain: Chain
    trace: NDArray  # (sweeps, len(TRACED))
    draws: list[Draw]
    task_sweeps: int  # how many sweeps take about TASK_SECONDS


@dataclass(frozen=True)
class Chains:
    """Starts and samples chains on one corpus. Their checkpoints' names begin with `stage`."""

    corpus: Corpus
    hyper: Hyperparameters
    runner: ChainRunner
    checkpointer: Checkpointer = NO_CHECKPOINTER
    stage: str = "chain"

    def start(self, seeds: Sequence[np.random.SeedSequence]) -> list[Chain]:
        """Search for the initial states of one chain for each seed."""
        # Each is a set of clusters at first, then a search in progress, and in the end a chain.
        starts: list[Any] = [
            self.checkpointer.load(f"start{number}")
            or cluster_sample(self.corpus, self.hyper, np.random.default_rng(seed))
            for number, seed in enumerate(seeds)
        ]

        def next_task(number: int) -> ChainTask | None:
            start = starts[number]
            return None if isinstance(start, Chain) else ChainTask(_search, (self.hyper, start))

        for done in self.runner.run_tasks(self.corpus, len(starts), next_task):
            starts[done.number] = done.value
            self.checkpointer.save(f"start{done.number}", done.value)
        return starts

    def sample(
        self,
        chains: Sequence[Chain],
        sweeps: int,
        keep: tuple[int, ...],
        on_task: Callable[[dict[str, Any], int], None],
    ) -> list[ChainRun]:
        """Bring each chain to `sweeps`, and keep the draws of the sweeps in `keep`.

        After each task, `on_task` gets a row of metrics and the sweeps of all chains together.
        """
        names = [f"{self.stage}{number}" for number in range(len(chains))]
        runs = [self._resume(name, chain, keep) for name, chain in zip(names, chains, strict=True)]

        def next_task(number: int) -> ChainTask | None:
            run = runs[number]
            more = min(run.task_sweeps, sweeps - run.chain.sweeps)
            return ChainTask(_sweep, (self.hyper, run.chain, more, keep)) if more else None

        for done in self.runner.run_tasks(self.corpus, len(runs), next_task):
            run, (block, seconds) = runs[done.number], done.value
            run.chain, run.trace = block.chain, np.concatenate([run.trace, block.trace])
            run.task_sweeps = max(1, int(len(block.trace) * TASK_SECONDS / seconds))
            row = {"chain": done.number, "sweep": run.chain.sweeps, "seconds": round(seconds, 3)}
            row |= {"host": done.host, "restarts": done.restarts}
            row |= zip(TRACED, block.trace[-1].tolist(), strict=True)
            on_task(row, sum(other.chain.sweeps for other in runs))
            for draw in block.draws:  # Each is saved once, and not with every later task.
                self.checkpointer.save(f"{names[done.number]}-draw{len(run.draws)}", draw)
                run.draws.append(draw)
            self.checkpointer.save(names[done.number], replace(run, draws=[]))
        return runs

    def _resume(self, name: str, chain: Chain, keep: tuple[int, ...]) -> ChainRun:
        """Load a chain's checkpoint with its draws or, if it has none, begin at `chain`."""
        if not (run := self.checkpointer.load(name)):
            sweeps = min(FIRST_TASK_VISITS // len(self.corpus.sequences) + 1, MAX_FIRST_SWEEPS)
            run = ChainRun(chain, np.empty((0, len(TRACED))), [], sweeps)
        n_draws = sum(0 < sweep <= run.chain.sweeps for sweep in set(keep))
        run.draws = [self.checkpointer.load(f"{name}-draw{index}") for index in range(n_draws)]
        return run


def _search(
    corpus: Corpus, hyper: Hyperparameters, start: InitialClusters | MergeSearch
) -> MergeSearch | Chain:
    deadline = time.perf_counter() + TASK_SECONDS
    with threadpool_limits(1):  # With one thread, sums are always taken in the same order.
        search = search_step(corpus, hyper, start)
        while isinstance(search, MergeSearch) and time.perf_counter() < deadline:
            search = search_step(corpus, hyper, search)
    return search


def _sweep(
    corpus: Corpus, hyper: Hyperparameters, chain: Chain, sweeps: int, keep: tuple[int, ...]
) -> tuple[SweepsOutcome, float]:
    began = time.perf_counter()
    with threadpool_limits(1):
        return run_sweeps(corpus.visits, chain, hyper, sweeps, keep), time.perf_counter() - began
