"""An expert's private judgement of episodes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from ..algorithms.batches import MAX_TASKS, UNJUDGED
from ..algorithms.episodes import Episode, Rollout
from ..core.errors import WayfoldError, blaming_expert, public_type
from .reward import MAX_CALLS, RewardFunction, RewardMachineLearner, asks_for_actions

Judge = Callable[[Episode], Iterable[Hashable]]


class Expert:
    """Someone who can tell when two moments share a task. Use `from_task` or `from_reward`."""

    def __init__(self, judge: Judge, *, name: str, reward: RewardFunction | None = None) -> None:
        self._judge = judge
        self.name, self.reward = name, reward

    @classmethod
    def from_task(cls, judge: Judge, *, name: str | None = None) -> "Expert":
        """`judge(episode)` gives one hashable task per observation, or None where it cannot tell.

        NaN, NaT and pandas' NA count as None, also inside a tuple. `name` stands for the expert in
        messages and reports when it is passed as an object.
        """
        if not callable(judge):
            raise WayfoldError(f"Expert.from_task takes a function of an episode, not {judge!r}.")
        return cls(judge, name=name or str(getattr(judge, "__name__", "expert")))

    @classmethod
    def from_reward(
        cls,
        reward: Callable[..., float],
        *,
        name: str | None = None,
        actions: bool | None = None,
        max_calls: int = MAX_CALLS,
    ) -> "Expert":
        """`reward(observations)` pays for the last of them. The first is the one from the reset.

        The expert works out the tasks by calling it on made-up sequences of what it has seen, at
        most `max_calls` times. So it must be deterministic and accept any sequence, and the
        observations must be discrete. With `actions`, the call is `reward(observations, actions)`.
        Unset, that is so if the function has such a second argument.
        """
        if not callable(reward):
            raise WayfoldError(
                f"Expert.from_reward takes a function of the observations, not {reward!r}."
            )
        checked = RewardFunction(
            reward, asks_for_actions(reward) if actions is None else actions, max_calls
        )

        def judge_alone(episode: Episode) -> list[Hashable]:
            prober = RewardMachineLearner(checked, np.random.default_rng(0))
            prober.study([Rollout(0, episode)])
            return prober.tasks(episode)

        name = name or str(getattr(reward, "__name__", "expert"))
        return cls(judge_alone, name=name, reward=checked)

    @property
    def function(self) -> Callable[..., Any]:
        """The user's own: the reward function, or else the judge."""
        return self.reward.function if self.reward else self._judge

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Expert":
        """A copy that calls the user's judge and reward function through `wrap`."""
        other = copy(self)
        other._judge = wrap(self._judge)
        other.reward = self.reward and replace(self.reward, function=wrap(self.reward.function))
        return other

    def tasks(self, episode: Episode) -> list[Hashable]:
        """The judge's own labels, checked, with None for missing ones. They stay on its side."""
        expected = len(episode.observations)
        remedy = "Return one hashable task per observation, counting the one from the reset."
        with blaming_expert(
            "Its judge", "Mend the judge, or return None for steps it cannot judge."
        ):
            answer = self._judge(episode)
            is_sequence = isinstance(answer, Iterable) and not isinstance(answer, Mapping | set)
            tasks = [None if _is_missing(task) else task for task in answer] if is_sequence else []
            unhashable = [task for task in tasks if not _is_hashable(task)]
        if not is_sequence:
            raise WayfoldError(f"Its judge returned a {public_type(answer)}. {remedy}")
        if len(tasks) != expected:
            raise WayfoldError(
                f"Its judge returned the wrong length: {len(tasks)} tasks for {expected} "
                f"observations. {remedy}"
            )
        if unhashable:
            kind = public_type(unhashable[0])
            raise WayfoldError(f"Its judge returned an unhashable {kind} as a task. {remedy}")
        return tasks


def _is_missing(task: Any) -> bool:
    """Whether a label is or holds NaN, NaT, pandas' NA or a masked value: none equals itself."""
    if type(task) in (int, str):
        return False
    if isinstance(task, tuple | frozenset):
        return any(map(_is_missing, task))
    if is_dataclass(task):
        return any(
            _is_missing(getattr(task, field.name)) for field in fields(task) if field.compare
        )
    equal = task == task
    return not equal if isinstance(equal, bool | np.bool_) else equal is task


def _is_hashable(task: Any) -> bool:
    try:
        hash(task)
    except TypeError:
        return False
    return True


def shuffled_groups(tasks: Sequence[Hashable], rng: np.random.Generator) -> np.ndarray:
    """Number the tasks in an order drawn for this batch alone."""
    order: dict[Hashable, int] = {}
    indices = [UNJUDGED if task is None else order.setdefault(task, len(order)) for task in tasks]
    if len(order) > MAX_TASKS:
        raise WayfoldError(
            f"Its judge named {len(order):,} tasks, and the limit is {MAX_TASKS:,}. "
            "Return the stage of the job, without the position or the clock."
        )
    return np.append(rng.permutation(len(order)), UNJUDGED)[indices].astype(np.int32)
