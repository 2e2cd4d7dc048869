"""`Expert`: a user's private judge or reward function, and the checks on what a judge returns."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from ..algorithms.batches import MAX_TASKS, UNJUDGED
from ..algorithms.episodes import Episode, Rollout
from ..core.errors import WayfoldError, blaming_expert, public_type
from .reward import MAX_CALLS, Reward, RewardMachineLearner, asks_for_actions

Judge = Callable[[Episode], Iterable[Hashable]]


class Expert:
    """A private function that can tell when two steps belong to the same task.

    Make one with `from_task`, `from_reward` or `from_observed_rewards`, and pass it to `train` as
    an object or as `module:name`. The learner receives only episodes whose steps are grouped by
    task, and never the tasks' names, the rewards or the code.

    Attributes
    ----------
    name
        What messages and reports call the expert, when it is passed as an object.

    Examples
    --------
    >>> expert = wayfold.Expert.from_task(lambda episode: episode.observations, name="alice")
    >>> expert.name
    'alice'
    """

    observes_rewards = False
    """Whether it was made with `from_observed_rewards`."""
    own_policy: Callable[[Any], Any] | None = None
    """The policy of `exploring_with`."""

    # Stored fingerprints depend on the names of this class's and `Reward`'s attributes.
    def __init__(self, judge: Judge, *, name: str, reward: Reward | None = None) -> None:
        self._judge = judge
        self.name, self.reward = name, reward

    @classmethod
    def from_task(cls, judge: Judge, *, name: str | None = None) -> "Expert":
        """Make an expert from a function that labels each step with its task.

        Parameters
        ----------
        judge
            A function of an `Episode` that returns one hashable task per observation, or None
            where it cannot tell. NaN, NaT and pandas' NA count as None, also inside a tuple.
        name
            What messages and reports call the expert. Default: the function's name.

        Examples
        --------
        >>> def judge(episode):
        ...     return [info["stage"] for info in episode.infos]
        >>> episode = wayfold.Episode([0, 1], [1], [{"stage": "key"}, {"stage": "door"}])
        >>> wayfold.Expert.from_task(judge).tasks(episode)
        ['key', 'door']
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
        """Make an expert from a reward function alone.

        Two steps share a task if every continuation earns the same rewards. The expert works that
        out by calling the function on made-up sequences of observations that it has seen. So the
        function must be deterministic and accept any sequence. Observations may be real numbers.

        Parameters
        ----------
        reward
            A function of the observations so far, from the reset on, that returns the reward for
            the last of them.
        name
            What messages and reports call the expert. Default: the function's name.
        actions
            Whether to call `reward(observations, actions)`, with one action fewer than there are
            observations. Default: if its second argument is required, or is called `actions`.
        max_calls
            The most calls that working out the tasks may take. With real numbers, or over 2,000
            distinct observations, each step that the expert sees adds 50.

        Examples
        --------
        The door, 2, is rewarded only after the key, 1. So the task changes at the key.

        >>> expert = wayfold.Expert.from_reward(lambda seen: float(seen[-1] == 2 and 1 in seen))
        >>> expert.tasks(wayfold.Episode([0, 2, 1, 0, 2], [0] * 4, [{}] * 5))
        [0, 0, 1, 1, 1]
        """
        if not callable(reward):
            raise WayfoldError(
                f"Expert.from_reward takes a function of the observations, not {reward!r}."
            )
        takes_actions = asks_for_actions(reward) if actions is None else actions
        checked = Reward(reward, takes_actions, max_calls)

        def judge_alone(episode: Episode) -> list[Hashable]:
            machine = RewardMachineLearner(checked, np.random.default_rng(0))
            machine.update([Rollout(0, episode)])
            return machine.tasks(episode)

        name = name or str(getattr(reward, "__name__", "expert"))
        return cls(judge_alone, name=name, reward=checked)

    @classmethod
    def from_observed_rewards(cls, *, name: str = "observed rewards") -> "Expert":
        """Make an expert that has only the rewards of its own episodes.

        It explores its copy of the environment, and finds the smallest memory that predicts those
        rewards. `train` and `judge` use one if they are given no other expert.

        Parameters
        ----------
        name
            What messages and reports call the expert.

        Examples
        --------
        >>> wayfold.Expert.from_observed_rewards(name="dana").name
        'dana'
        """
        expert = cls(_no_opinion, name=name)
        expert.observes_rewards = True
        return expert

    def exploring_with(self, policy: Any) -> "Expert":
        """Return a copy that plays a quarter of its steps by a policy, with some random actions.

        That helps where chance seldom reaches the later tasks. The policy stays as private as the
        judge, but its actions are in the batches.

        Parameters
        ----------
        policy
            A function from an observation to an action, or a model of Stable-Baselines3. It may be
            called for several episodes in turn, so it should keep no state.

        Examples
        --------
        >>> expert = wayfold.Expert.from_task(lambda episode: episode.observations)
        >>> expert.exploring_with(lambda observation: 1).own_policy(0)
        1
        """
        if not (callable(policy) or hasattr(policy, "predict")):
            raise WayfoldError("exploring_with takes a function from an observation to an action.")

        def act(observation: Any) -> Any:
            with blaming_expert("Its policy", "Have it return an action for each observation."):
                if hasattr(policy, "predict"):
                    return np.asarray(policy.predict(observation)[0])[()]
                return policy(observation)

        other = copy(self)
        other.own_policy = act
        return other

    @property
    def function(self) -> Callable[..., Any]:
        """The user's reward function, or else the user's judge."""
        return self.reward.function if self.reward else self._judge

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "Expert":
        """Return a copy with decorated functions. wayfold uses it to tell when an expert hangs.

        Parameters
        ----------
        wrap
            A decorator, which is applied to the judge and to the reward function.
        """
        other = copy(self)
        other._judge = wrap(self._judge)
        other.reward = self.reward and replace(self.reward, function=wrap(self.reward.function))
        return other

    def tasks(self, episode: Episode) -> list[Hashable]:
        """Label each step of an episode with its task. This is how to try out an expert.

        Parameters
        ----------
        episode
            The episode to judge, with T + 1 observations.

        Returns
        -------
        list
            T + 1 of the judge's own labels, with None for missing ones. They never reach a learner.

        Examples
        --------
        >>> expert = wayfold.Expert.from_task(lambda episode: ["a", float("nan")])
        >>> expert.tasks(wayfold.Episode([0, 1], [1], [{}, {}]))
        ['a', None]
        """
        expected = len(episode.observations)
        remedy = "Return one hashable task per observation, counting the one from the reset."
        with blaming_expert("Its judge", "Fix it, or return None for steps it cannot judge."):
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


def _no_opinion(episode: Episode) -> list[None]:
    """The judge of an expert that observes rewards, which an `Episode` does not hold."""
    return [None] * len(episode.observations)


def _is_missing(task: Any) -> bool:
    """Whether a label is or holds NaN, NaT, NA or a masked value. None of them equals itself."""
    if type(task) in (int, str):
        return False
    if isinstance(task, tuple | frozenset):
        return any(map(_is_missing, task))
    if is_dataclass(task):
        compared = (field.name for field in fields(task) if field.compare)
        return any(_is_missing(getattr(task, name)) for name in compared)
    equal = task == task
    return not equal if isinstance(equal, bool | np.bool_) else equal is task


def _is_hashable(task: Any) -> bool:
    try:
        hash(task)
    except TypeError:
        return False
    return True


def shuffled_groups(tasks: Sequence[Hashable], rng: np.random.Generator) -> np.ndarray:
    """Replace the labels with group numbers, shape (steps,), in a fresh random order."""
    order: dict[Hashable, int] = {}
    indices = [UNJUDGED if task is None else order.setdefault(task, len(order)) for task in tasks]
    if len(order) > MAX_TASKS:
        raise WayfoldError(
            f"Its judge named {len(order):,} tasks, and the limit is {MAX_TASKS:,}. "
            "Return only what matters at each step, such as the stage of the job or the answer "
            "that is due, and leave out the position and the clock."
        )
    return np.append(rng.permutation(len(order)), UNJUDGED)[indices].astype(np.int32)
