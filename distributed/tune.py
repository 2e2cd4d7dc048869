"""A sweep's trials on Ray Tune. Results come back in messages, so no disk is shared."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from ..algorithms.encoder.trial import Rung, Trial
from ..core.checkpointer import Checkpointer
from ..core.errors import WayfoldError
from .cluster import Cluster
from .executor import MAX_LOSSES, SECONDS_BETWEEN_CHECKS
from .serialisation import PickledWithModules

# ASHA's verdicts, in an order that does not depend on which trial runs faster.
#
# ASHA stops a trial that is not in the best third of those that reached its rung before it. Here
# "before" goes by the trials' numbers, so a laptop and a cluster stop the same ones.

REDUCTION = 3


@dataclass
class TrialState:
    rungs: list[Rung] = field(default_factory=list)
    host: str = ""
    judged: int = 0
    """Rungs with a verdict. A trial goes on while it waits for one."""
    is_over: bool = False

    @property
    def is_done(self) -> bool:
        return bool(self.rungs) and self.rungs[-1].is_last

    @property
    def reached(self) -> Rung:
        return self.at(self.judged - 1)

    def at(self, level: int) -> Rung:
        """A trial that is done early sets the mark at the later rungs too."""
        return self.rungs[min(level, len(self.rungs) - 1)]


class Halving:
    def __init__(self, trials: int, first_rung: int, max_rounds: int) -> None:
        self.rungs = [first_rung]
        while self.rungs[-1] * REDUCTION < max_rounds:
            self.rungs.append(self.rungs[-1] * REDUCTION)
        self.climbs = [TrialState() for _ in range(trials)]
        self._asha = ASHAScheduler(
            "rounds",
            "score",
            "max",
            max_t=self.rungs[-1] + 1,
            grace_period=first_rung,
            reduction_factor=REDUCTION,
        )
        for number in range(trials):
            self._asha.on_trial_add(*_as_tune_would(number))

    def add(self, number: int, rung: Rung) -> bool:
        """False if it is no news: the trial is over, or is repeating itself after a restart."""
        climb = self.climbs[number]
        if climb.is_over or any(one.rounds >= rung.rounds for one in climb.rungs):
            return False
        climb.rungs.append(rung)
        return True

    def judge(self) -> None:
        """Give every verdict for which all trials with lower numbers have had theirs."""
        due = levels = len(self.rungs) + 1
        for number, climb in enumerate(self.climbs):
            known = levels if climb.is_done else len(climb.rungs)
            while not climb.is_over and climb.judged < min(known, due):
                climb.is_over = not self._goes_on(number, climb.judged, climb.at(climb.judged))
                climb.judged += 1
            due = due if climb.is_over else min(due, climb.judged)

    def _goes_on(self, number: int, level: int, rung: Rung) -> bool:
        if level == len(self.rungs):
            return False
        result = {"rounds": self.rungs[level], "score": rung.score}
        verdict = self._asha.on_trial_result(*_as_tune_would(number), result)
        return rung.is_last or verdict == ASHAScheduler.CONTINUE


def _as_tune_would(number: int) -> tuple[Any, Any]:
    """A controller and a trial. ASHA reads nothing of them but the id."""
    return None, SimpleNamespace(trial_id=number)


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
    checkpointer: Checkpointer,
    on_verdicts: Callable[[], None],
) -> None:
    """Until `halving` has ended them all. One that was cut short is repeated from its start."""
    for number, climb in enumerate(halving.climbs):
        climb.rungs, climb.host = checkpointer.load(f"trial{number}") or ([], "")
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
            checkpointer.save(f"trial{number}", (climb.rungs, climb.host))
            halving.judge()
            on_verdicts()
        return not (climb.is_over or climb.is_done)

    umpire = OrderedAshaScheduler(hear)
    with _quiet_tune(), TemporaryDirectory() as folder:
        tune.run(
            tune.with_parameters(_climb, parcel=PickledWithModules(trials), rungs=halving.rungs),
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
            "and have memory to spare, then add `resume=True`."
        )


def require_room(cpus: float, cluster: Cluster) -> None:
    if ray.util.client.ray.is_connected():
        raise WayfoldError("Tune must run on a node. Use `ray job submit` in place of ray://.")
    complaint = f"Each trial takes {cpus:g} CPUs, and no node has that many. Lower sweep.cpus."
    cluster.require({"CPU": cpus}, complaint)


class OrderedAshaScheduler(FIFOScheduler):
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

    def __init__(self, umpire: OrderedAshaScheduler, check_room: Callable[[], None]) -> None:
        self._umpire, self._check_room, self._due = umpire, check_room, 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._umpire.error:
            raise self._umpire.error
        if time.monotonic() >= self._due:
            self._check_room()
            self._due = time.monotonic() + SECONDS_BETWEEN_CHECKS


def _climb(
    config: dict[str, int], parcel: PickledWithModules[Sequence[Trial]], rungs: list[int]
) -> None:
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
