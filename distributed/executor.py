"""Ray tasks that are run again if their worker or their node is lost."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import get_current_placement_group

from ..core.errors import WayfoldError
from ..core.progress import log
from .cluster import Cluster
from .serialisation import PickledWithModules, fetch

MAX_LOSSES = 5
"""Of one task. Past that, it is likelier the cause than the victim."""
SECONDS_BETWEEN_CHECKS = 5


class TaskOutcome(NamedTuple):
    number: int
    value: Any
    host: str
    losses: int


@dataclass
class _Task:
    number: int
    arguments: tuple[Any, ...]
    losses: int = 0


class RayExecutor:
    """Each is `function(*arguments)` on one CPU. Messages call it by `noun` and its number."""

    def __init__(self, cluster: Cluster, noun: str) -> None:
        self._cluster, self._noun = cluster, noun
        self._running: dict[Any, _Task] = {}
        cluster.require_cpu()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._running:
            ray.cancel(task)

    def __len__(self) -> int:
        return len(self._running)

    def send(self, number: int, function: Callable[..., Any], *arguments: Any) -> None:
        """Ray passes on the `arguments`, so one that is in its object store is not copied."""
        self._start(_Task(number, (PickledWithModules(function), *arguments)))

    def next_done(self) -> TaskOutcome:
        while True:
            ready, _ = ray.wait([*self._running], timeout=SECONDS_BETWEEN_CHECKS)
            if not ready:
                self._cluster.require_cpu()
                continue
            errand = self._running.pop(ready[0])
            try:
                value, host = fetch(ready[0])
                return TaskOutcome(errand.number, value, host, errand.losses)
            except RayTaskError:
                raise
            except RayError as error:
                self._repeat(errand, error)

    def _start(self, errand: _Task) -> None:
        # Inside a Tune trial, the CPUs that are free are those which it reserved.
        task = _run if get_current_placement_group() else _run.options(scheduling_strategy="SPREAD")
        self._running[task.remote(*errand.arguments)] = errand

    def _repeat(self, errand: _Task, error: RayError) -> None:
        errand.losses += 1
        name = f"{self._noun} {errand.number}"
        if errand.losses >= MAX_LOSSES:
            raise WayfoldError(
                f"{name} lost its process {MAX_LOSSES} times running ({type(error).__name__}). "
                "Check that the nodes are up and have memory to spare, then add `resume=True`."
            ) from error
        log.warning(f"{name} lost its process, and starts again from its last checkpoint.")
        self._start(errand)


@ray.remote(max_retries=0)
def _run(parcel: PickledWithModules[Callable[..., Any]], *arguments: Any) -> tuple[Any, str]:
    return parcel.open()(*arguments), socket.gethostname()
