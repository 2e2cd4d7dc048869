"""An expert's private judgement of episodes."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import WayfoldError, blaming
from .batch import MAX_TASKS, UNJUDGED
from .episode import Episode, Walk
from .probing import Prober
from .reward import MAX_CALLS, Reward, asks_for_actions

Judge = Callable[[Episode], Iterable[Hashable]]


class Expert:
    """Someone who can tell when two moments share a task. Use `from_task` or `from_reward`."""

    def __init__(self, judge: Judge, *, name: str, reward: Reward | None = None) -> None:
        self._judge = judge
        self.name, self.reward = name, reward

    @classmethod
    def from_task(cls, judge: Judge, *, name: str | None = None) -> "Expert":
        """`judge(episode)` gives one hashable task per observation, or None where it cannot tell.

        `name` stands for the expert in messages and reports when it is passed as an object.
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
        checked = Reward(
            reward, asks_for_actions(reward) if actions is None else actions, max_calls
        )

        def judge_alone(episode: Episode) -> list[Hashable]:
            prober = Prober(checked, np.random.default_rng(0))
            prober.study([Walk(0, episode)])
            return prober.tasks(episode)

        name = name or str(getattr(reward, "__name__", "expert"))
        return cls(judge_alone, name=name, reward=checked)

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Expert":
        """A copy that calls the user's judge and reward function through `wrap`."""
        other = copy(self)
        other._judge = wrap(self._judge)
        other.reward = self.reward and replace(self.reward, function=wrap(self.reward.function))
        return other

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
