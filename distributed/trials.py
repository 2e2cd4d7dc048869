"""A sweep's trials on Ray Tune. Results come back in messages, so no disk is shared."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler

from ..algorithms.memo import Memo
from ..algorithms.sweep.trial import Trial
from ..errors import WayfoldError
from .cluster import Cluster
from .errands import MAX_LOSSES, SECONDS_BETWEEN_CHECKS
from .halving import Halving
from .parcel import Parcel

SECONDS_BETWEEN_REPORTS = 1.0
"""Tune can stop a trial only when it reports."""
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner even at verbose=0.
}


def run_trials(
    trials: Sequence[Trial],
    halving: Halving,
    cpus: float,
    cluster: Cluster,
    memo: Memo,
    on_verdicts: Callable[[], None],
) -> None:
    """Until `halving` has ended them all. One that was cut short is repeated from its start."""
    for number, climb in enumerate(halving.climbs):
        climb.rungs, climb.host = memo.recall(f"trial{number}") or ([], "")
    halving.judge()
    on_verdicts()
    left = [at for at, climb in enumerate(halving.climbs) if not (climb.is_over or climb.is_done)]
    if not left:
        return

    def hear(number: int, report: dict[str, Any]) -> bool:
        if "error" in report:
            raise report["error"]
        climb = halving.climbs[number]
        if "rung" in report and halving.add(number, report["rung"]):
            climb.host = report["host"]
            memo.keep(f"trial{number}", (climb.rungs, climb.host))
            halving.judge()
            on_verdicts()
        return not (climb.is_over or climb.is_done)

    umpire = _Umpire(hear)
    with _quiet_tune(), TemporaryDirectory() as folder:
        tune.run(
            tune.with_parameters(_climb, parcel=Parcel(trials), rungs=halving.rungs),
            name="sweep",
            config={"number": tune.grid_search(left)},
            scheduler=umpire,
            callbacks=[_Watch(umpire, lambda: require_room(cpus, cluster))],
            resources_per_trial={"cpu": cpus},
            reuse_actors=True,
            max_failures=MAX_LOSSES - 1,
            raise_on_failed_trial=False,
            storage_path=folder,
            verbose=0,
        )
    if lost := [at for at, climb in enumerate(halving.climbs) if not climb.is_over]:
        raise WayfoldError(
            f"Trial {lost[0]} lost its process {MAX_LOSSES} times. Check that the nodes are up "
            "and have memory to spare, then add --resume."
        )


def require_room(cpus: float, cluster: Cluster) -> None:
    if ray.util.client.ray.is_connected():
        raise WayfoldError("Tune must run on a node. Use `ray job submit` in place of ray://.")
    complaint = f"Each trial takes {cpus:g} CPUs, and no node has that many. Lower sweep.cpus."
    cluster.require({"CPU": cpus}, complaint)


class _Umpire(FIFOScheduler):
    """Leaves each verdict to `hear`, which says whether the trial goes on."""

    def __init__(self, hear: Callable[[int, dict[str, Any]], bool]) -> None:
        super().__init__()
        self._hear = hear
        self.error: Exception | None = None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        try:
            return self.CONTINUE if self._hear(trial.config["number"], result) else self.STOP
        except Exception as error:
            self.error = error  # Raised here, it would reach the user inside a TuneError.
            return self.STOP


class _Watch(tune.Callback):
    """Tune itself would wait for ever once the last node with room is lost."""

    def __init__(self, umpire: _Umpire, check_room: Callable[[], None]) -> None:
        self._umpire, self._check_room, self._due = umpire, check_room, 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._umpire.error:
            raise self._umpire.error
        if time.monotonic() >= self._due:
            self._check_room()
            self._due = time.monotonic() + SECONDS_BETWEEN_CHECKS


def _climb(config: dict[str, int], parcel: Parcel[Sequence[Trial]], rungs: list[int]) -> None:
    due = time.monotonic()

    def pulse() -> None:
        nonlocal due
        if time.monotonic() >= due:
            tune.report({})
            due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    try:
        for rung in parcel.open()[config["number"]].climb(rungs, pulse):
            tune.report({"rung": rung, "host": socket.gethostname()})
    except Exception as error:  # Tune would try again, and only a lost process gains by that.
        tune.report({"error": error})


@contextmanager
def _quiet_tune() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with patch.dict(os.environ, _TUNE_VARIABLES):
            yield
    finally:
        logger.setLevel(level)
