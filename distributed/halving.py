"""ASHA's verdicts, in an order that does not depend on which trial runs faster.

ASHA stops a trial that is not in the best third of those that reached its rung before it. Here
"before" goes by the trials' numbers, so a laptop and a cluster stop the same ones.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from ..algorithms.sweep.rung import Rung

REDUCTION = 3


@dataclass
class Climb:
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
        self.climbs = [Climb() for _ in range(trials)]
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
