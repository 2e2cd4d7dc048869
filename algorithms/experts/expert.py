"""An expert's private judgement of episodes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import WayfoldError, blaming
from .batch import UNJUDGED

MAX_TASKS = 1_024


@dataclass(frozen=True)
class Episode:
    """What a judge sees: the environment's own values, from the reset on."""

    observations: list[Any]
    """T + 1 of them."""
    actions: list[Any]
    """T of them. `actions[t]` led to `observations[t + 1]`."""
    infos: list[dict[str, Any]]
    """T + 1 of them."""


Judge = Callable[[Episode], Iterable[Hashable]]


class Expert:
    """Someone who can tell when two moments share a task. Make one with `from_task`."""

    def __init__(self, judge: Judge, *, name: str) -> None:
        self._judge = judge
        self.name = name

    @classmethod
    def from_task(cls, judge: Judge, *, name: str | None = None) -> "Expert":
        """`judge(episode)` gives one hashable task per observation, or None where it cannot tell.

        `name` stands for the expert in messages and reports when it is passed as an object.
        """
        if not callable(judge):
            raise WayfoldError(f"Expert.from_task takes a function of an episode, not {judge!r}.")
        return cls(judge, name=name or str(getattr(judge, "__name__", "expert")))

    def tasks(self, episode: Episode) -> list[Hashable]:
        """The judge's own labels, checked. They stay on the expert's side."""
        expected = len(episode.observations)
        remedy = "Return one hashable task per observation, counting the one from the reset."
        with blaming("Its judge", "Mend the judge, or return None for steps it cannot judge."):
            answer = self._judge(episode)
            if not isinstance(answer, Iterable) or isinstance(answer, Mapping | set):
                raise WayfoldError(f"Its judge returned a {type(answer).__name__}. {remedy}")
            tasks = list(answer)
        if len(tasks) != expected:
            raise WayfoldError(
                f"Its judge returned the wrong length: {len(tasks)} tasks for {expected} "
                f"observations. {remedy}"
            )
        try:
            hash(tuple(tasks))
        except TypeError as error:
            raise WayfoldError(f"Its judge returned an {error}. {remedy}") from None
        return tasks


def shuffled_groups(tasks: Sequence[Hashable], rng: np.random.Generator) -> np.ndarray:
    """Number the tasks in an order drawn for this batch alone."""
    order: dict[Hashable, int] = {}
    indices = [UNJUDGED if task is None else order.setdefault(task, len(order)) for task in tasks]
    if len(order) > MAX_TASKS:
        raise WayfoldError(
            f"Its judge named {len(order):,} tasks, and the limit is {MAX_TASKS:,}. "
            "Return the stage of the job, without the position, the clock or NaN."
        )
    return np.append(rng.permutation(len(order)), UNJUDGED)[indices].astype(np.int32)
