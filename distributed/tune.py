"""Running a sweep's trials on Ray Tune, with early stopping by ASHA (Li et al., 2020).

ASHA stops a trial that is not in the best third of those that reached its rung before it. Here
"before" goes by the trials' numbers and not by the clock, so a laptop and a cluster stop the same
trials. Results come back in Tune's reports, so the nodes need no shared disk.
"""

import logging
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ray import tune
from ray.tune.schedulers import FIFOScheduler

from ..algorithms.encoder.training import EncoderTrial, Rung
from ..core.checkpointer import Checkpointer
from ..core.errors import WayfoldError
from . import ray_private
from .cluster import Cluster
from .executor import SECONDS_BETWEEN_CHECKS
from .retries import MAX_RESTARTS, out_of_attempts
from .serialisation import PickledWithModules

REDUCTION_FACTOR = 3
SECONDS_BETWEEN_REPORTS = 1.0
"""Tune can stop a trial only when it reports."""
_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner even at verbose=0.
}


@dataclass
class TrialState:
    """What one trial has reported, and what ASHA has decided about it."""

    rungs: list[Rung] = field(default_factory=list)
    host: str = ""
    decided: int = 0
    """How many of its rungs ASHA has decided on. A trial trains on while it waits for that."""
    is_over: bool = False
    """Whether ASHA has stopped it, or has decided on its last rung."""

    @property
    def has_converged(self) -> bool:
        return bool(self.rungs) and self.rungs[-1].is_last

    @property
    def is_running(self) -> bool:
        return not (self.is_over or self.has_converged)

    @property
    def reached(self) -> Rung:
        """Its result at the last rung that was decided on."""
        return self.result_at(self.decided - 1)

    def result_at(self, level: int) -> Rung:
        """A trial that converged early competes at the later rungs with its last result."""
        return self.rungs[min(level, len(self.rungs) - 1)]


class OrderedAsha:
    """ASHA's decisions, made in the order of the trials' numbers."""

    def __init__(self, trials: int, first_rung: int, max_rounds: int) -> None:
        self.milestones = [first_rung]
        """The number of rounds at each rung."""
        while self.milestones[-1] * REDUCTION_FACTOR < max_rounds:
            self.milestones.append(self.milestones[-1] * REDUCTION_FACTOR)
        self.trials = [TrialState() for _ in range(trials)]
        self._scores: list[list[float]] = [[] for _ in self.milestones]

    def add(self, number: int, rung: Rung) -> bool:
        """Record a result. Returns False if the trial is over, or repeats it after a restart."""
        trial = self.trials[number]
        if trial.is_over or any(earlier.rounds >= rung.rounds for earlier in trial.rungs):
            return False
        trial.rungs.append(rung)
        return True

    def decide(self) -> None:
        """Decide on every result whose rung all the trials with lower numbers are past."""
        decidable = levels = len(self.milestones) + 1
        for trial in self.trials:
            reported = levels if trial.has_converged else len(trial.rungs)
            while not trial.is_over and trial.decided < min(reported, decidable):
                trial.is_over = not self._is_promoted(trial.decided, trial.result_at(trial.decided))
                trial.decided += 1
            decidable = decidable if trial.is_over else min(decidable, trial.decided)

    def _is_promoted(self, level: int, rung: Rung) -> bool:
        if level == len(self.milestones):
            return False
        earlier = self._scores[level]
        cutoff = np.nanpercentile(earlier, (1 - 1 / REDUCTION_FACTOR) * 100) if earlier else -np.inf
        earlier.append(rung.score)
        return rung.is_last or not rung.score < cutoff


def run_trials(
    trials: Sequence[EncoderTrial],
    asha: OrderedAsha,
    cpus: float,
    cluster: Cluster,
    checkpointer: Checkpointer,
    on_decisions: Callable[[], None],
) -> None:
    """Run the trials until `asha` has ended them all. One that was cut short starts afresh."""
    for number, state in enumerate(asha.trials):
        state.rungs, state.host = checkpointer.load(f"trial{number}") or ([], "")
    asha.decide()
    on_decisions()
    if not (unfinished := [number for number, state in enumerate(asha.trials) if state.is_running]):
        return

    def on_report(number: int, report: dict[str, Any]) -> bool:
        if "error" in report:
            raise report["error"]
        state = asha.trials[number]
        if "rung" in report and asha.add(number, report["rung"]):
            state.host = report["host"]
            checkpointer.save(f"trial{number}", (state.rungs, state.host))
            asha.decide()
            on_decisions()
        return state.is_running

    scheduler, pickled = OrderedAshaScheduler(on_report), PickledWithModules(trials)
    with _quiet_tune(), TemporaryDirectory() as folder:
        tune.run(
            tune.with_parameters(_run_trial, trials=pickled, milestones=asha.milestones),
            name="sweep",
            config={"number": tune.grid_search(unfinished)},
            scheduler=scheduler,
            callbacks=[_FailureCheck(scheduler, lambda: require_room(cpus, cluster))],
            resources_per_trial={"cpu": cpus},
            reuse_actors=True,
            max_failures=MAX_RESTARTS,
            raise_on_failed_trial=False,
            storage_path=folder,
            verbose=0,
        )
    if lost := [number for number, state in enumerate(asha.trials) if not state.is_over]:
        raise out_of_attempts(f"Trial {lost[0]}")


def require_room(cpus: float, cluster: Cluster) -> None:
    """Check that Tune can run here, and that some node has the CPUs for a trial."""
    if ray_private.is_ray_client():
        raise WayfoldError("Tune must run on a node. Use `ray job submit` in place of ray://.")
    message = f"Each trial takes {cpus:g} CPUs, and no node has that many. Lower sweep.cpus."
    cluster.require({"CPU": cpus}, message)


class OrderedAshaScheduler(FIFOScheduler):
    """Passes each report to `on_report`, which returns whether the trial goes on."""

    def __init__(self, on_report: Callable[[int, dict[str, Any]], bool]) -> None:
        super().__init__()
        self._on_report = on_report
        self.error: Exception | None = None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        try:
            return self.CONTINUE if self._on_report(trial.config["number"], result) else self.STOP
        except Exception as error:
            self.error = error  # Raised here, it would reach the user inside a TuneError.
            return self.STOP


class _FailureCheck(tune.Callback):
    """Ends the sweep on an error, or once no node has room. Tune itself would wait for ever."""

    def __init__(self, scheduler: OrderedAshaScheduler, check_room: Callable[[], None]) -> None:
        self._scheduler, self._check_room, self._due = scheduler, check_room, 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._scheduler.error:
            raise self._scheduler.error
        if time.monotonic() >= self._due:
            self._check_room()
            self._due = time.monotonic() + SECONDS_BETWEEN_CHECKS


def _run_trial(
    config: dict[str, int],
    trials: PickledWithModules[Sequence[EncoderTrial]],
    milestones: list[int],
) -> None:
    due = time.monotonic()

    def heartbeat() -> None:
        nonlocal due
        if time.monotonic() >= due:
            tune.report({})
            due = time.monotonic() + SECONDS_BETWEEN_REPORTS

    try:
        for rung in trials.open()[config["number"]].run(milestones, heartbeat):
            tune.report({"rung": rung, "host": socket.gethostname()})
    except Exception as error:  # Tune would try again, and only a lost process gains by that.
        tune.report({"error": error})


@contextmanager
def _quiet_tune() -> Iterator[None]:
    logger = logging.getLogger("ray.tune")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with ray_private.environment_variables(_TUNE_VARIABLES):
            yield
    finally:
        logger.setLevel(level)
