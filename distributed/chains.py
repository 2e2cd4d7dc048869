"""The `ChainRunner` that runs Gibbs chains as Ray tasks, on one shared copy of the data."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray

from ..algorithms.phmm.chains import ChainTaskResult, NextTask
from ..algorithms.phmm.histories import Corpus
from ..storage.options import JobOptions
from .cluster import Cluster
from .executor import RayExecutor
from .ray_private import no_log_monitor
from .runtime import ray_for_job

SLOW_IMPORTS = ("sklearn.cluster", "arviz_stats.base", "tensorboard.summary.writer.record_writer")


@dataclass(frozen=True)
class RayChainRunner:
    """Runs up to `at_once` tasks at a time, or one for each chain. The chains take turns."""

    cluster: Cluster
    at_once: int | None = None

    def run_tasks(
        self, corpus: Corpus, n_chains: int, next_task: NextTask
    ) -> Iterator[ChainTaskResult]:
        shared_corpus = ray.put(corpus)  # Every task on a node reads it from the same memory.
        waiting = deque(range(n_chains))
        # A task takes seconds, so after an error the running ones are left to end by themselves.
        executor = RayExecutor(self.cluster, "Chain")
        while waiting or len(executor):
            while waiting and len(executor) < (self.at_once or n_chains):
                if task := next_task(number := waiting.popleft()):
                    executor.send(number, task.function, shared_corpus, *task.arguments)
            if len(executor):
                done = executor.next_done()
                yield ChainTaskResult(done.number, done.value, done.host, done.losses)
                waiting.append(done.number)


@contextmanager
def ray_chain_runner(options: JobOptions, at_once: int | None) -> Iterator[RayChainRunner]:
    """Start or join the job's Ray, and provide a runner on it. The chains print nothing."""
    with no_log_monitor(), ray_for_job(options, SLOW_IMPORTS) as cluster:
        yield RayChainRunner(cluster, at_once)
