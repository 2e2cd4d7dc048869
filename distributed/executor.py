"""Ray tasks that are run again if their worker or their node is lost."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import get_current_placement_group

from ..core.progress import log
from .cluster import Cluster
from .retries import Attempts, out_of_attempts
from .serialisation import PickledWithModules, fetch

SECONDS_BETWEEN_CHECKS = 5


class TaskOutcome(NamedTuple):
    number: int
    value: Any
    host: str
    losses: int
    """How often the task lost its process before it succeeded."""


@dataclass
class _Task:
    number: int
    arguments: tuple[Any, ...]
    attempts: Attempts = field(default_factory=Attempts)


class RayExecutor:
    """Runs numbered tasks on one CPU each. Messages call a task by `noun` and its number."""

    def __init__(self, cluster: Cluster, noun: str) -> None:
        self._cluster, self._noun = cluster, noun
        self._running: dict[Any, _Task] = {}
        cluster.require_cpu()

    def __len__(self) -> int:
        return len(self._running)

    def send(self, number: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(*arguments)`. An argument that is in Ray's object store is not copied."""
        self._start(_Task(number, (PickledWithModules(function), *arguments)))

    def next_done(self) -> TaskOutcome:
        """Wait for any task to finish. An exception of the task's own is raised here."""
        while True:
            ready, _ = ray.wait([*self._running], timeout=SECONDS_BETWEEN_CHECKS)
            if not ready:
                self._cluster.require_cpu()
                continue
            task = self._running.pop(ready[0])
            name = f"{self._noun} {task.number}"
            try:
                value, host = fetch(ready[0])
                return TaskOutcome(task.number, value, host, task.attempts.failures)
            except RayTaskError:
                raise
            except RayError as error:
                if not task.attempts.record_failure():
                    raise out_of_attempts(name, f"Ray reported {type(error).__name__}.") from error
            log.warning(f"{name} lost its process, and starts again from its last checkpoint.")
            self._start(task)

    def cancel(self) -> None:
        """Stop the running tasks. It is for long ones alone.

        Ray aborts this whole process if a task is cancelled at the very moment that it ends.
        """
        for reference in self._running:
            ray.cancel(reference)

    def _start(self, task: _Task) -> None:
        # Inside a Tune trial, the CPUs that are free are those which it reserved.
        run = _run if get_current_placement_group() else _run.options(scheduling_strategy="SPREAD")
        self._running[run.remote(*task.arguments)] = task


@ray.remote(max_retries=0)
def _run(function: PickledWithModules[Callable[..., Any]], *arguments: Any) -> tuple[Any, str]:
    return function.open()(*arguments), socket.gethostname()
