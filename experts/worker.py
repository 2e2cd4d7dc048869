"""The expert's side of the exchange: import the expert, collect episodes, and judge them.

This runs in the one process that may import the expert's module: a Ray actor, or `wayfold judge`.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, Self

import gymnasium as gym
import numpy as np

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.episodes import Episode, Rollout
from ..core.errors import WayfoldError, blaming_expert, public_type
from ..core.fingerprint import fingerprint
from ..core.user_modules import search_current_folder
from .client import (
    ComputeRewards,
    FindMemory,
    FollowEncoder,
    HasReward,
    JudgeRollouts,
    Request,
    SampleBatch,
)
from .episode_sources import EpisodeSource, Simulator, rollouts_to_batch
from .expert import Expert, shuffled_groups
from .reward import RewardMachineLearner

STEPS_BETWEEN_PROBING = 2_500
"""While it explores, an expert that has only a reward function refines its tasks this often."""


class ExpertWorker:
    """An expert with its source of episodes. It answers the requests of `client.py`."""

    def __init__(self, expert: Expert, source: EpisodeSource, rng: np.random.Generator) -> None:
        self.expert, self.source, self._rng = expert, source, rng
        # With a generator of its own, the episodes do not depend on how long probing takes.
        self.machine = expert.reward and RewardMachineLearner(expert.reward, rng.spawn(1)[0])
        self._observer = None
        if expert.observes_rewards:
            # It loads numba, which no other kind of expert needs.
            from .observed_rewards import RewardObserver

            # An actor's heartbeat follows every call of the judge, even on an empty episode.
            keep_alive = partial(expert.function, Episode([], [], []))
            self.source = self._observer = RewardObserver(source, rng, keep_alive)
        self._last_explored: list[Rollout] = []
        self._last_judged: list[Rollout] = []

    @classmethod
    def with_simulator(
        cls, expert: Expert, env: gym.Env, rng: np.random.Generator, *more_envs: gym.Env
    ) -> Self:
        """Make a worker that plays its episodes in `env`, and in any more at the same time."""
        return cls(expert, Simulator([env, *more_envs], rng, expert.own_policy), rng)

    def answer(self, request: Request[Any]) -> Any:
        """Carry out one of the learner's requests, and return the reply."""
        match request:
            case SampleBatch(steps, explore):
                return self.judge(self.collect(steps, explore=explore))
            case JudgeRollouts(rollouts, append):
                return self.judge([*(self._last_judged if append else []), *rollouts])
            case FollowEncoder(encoder):
                self.follow(Agent(encoder, None))
            case FindMemory():
                return self._observer.finding() if self._observer else "memory"
            case HasReward():
                return self.expert.reward is not None
            case ComputeRewards(queries) if self.expert.reward:
                return [self.expert.reward.answer(query) for query in queries]
            case _:
                raise TypeError(f"This expert cannot answer {type(request).__name__}.")
        return None

    def collect(self, steps: int, *, explore: bool = False) -> list[Rollout]:
        """Collect at least `steps` steps. With `explore`, seek out the expert's rare tasks."""
        rollouts: list[Rollout] = []
        unprobed_steps = 0
        for rollout in self.source.episodes(steps, explore=explore):
            rollouts.append(rollout)
            if explore:
                self._report_tasks_to_source([rollout])
                if (unprobed_steps := unprobed_steps + rollout.steps) >= STEPS_BETWEEN_PROBING:
                    unprobed_steps = 0
                    self._report_tasks_to_source(rollouts if self._probe(rollouts) else [])
        self._last_explored = rollouts if explore else self._last_explored
        return rollouts

    def judge(self, rollouts: Sequence[Rollout]) -> SimilarityBatch:
        """Group the steps by task, under group numbers that are shuffled for this batch alone.

        If none of the rollouts is new to it, an expert that probes its reward finishes probing.
        """
        if self.machine and all(rollout.probed for rollout in rollouts):
            self.machine.finish(rollouts)
        self._probe(rollouts)
        self._last_judged = [*rollouts]
        if self._observer:
            tasks = self._observer.tasks(rollouts)
        else:
            tasks = [task for rollout in rollouts for task in self._tasks(rollout)]
        return rollouts_to_batch(rollouts, self.source.layouts, shuffled_groups(tasks, self._rng))

    def follow(self, guide: Agent) -> list[Rollout]:
        """Also explore the tasks that `guide` finds rare. Returns the episodes that it played."""
        played = self.source.follow(guide)
        self._report_tasks_to_source(self._last_explored + played)
        return played

    def _tasks(self, rollout: Rollout) -> list[Hashable]:
        if self.machine:
            return self.machine.tasks(rollout.episode)
        rollout.tasks = rollout.tasks or self.expert.tasks(rollout.episode)
        return rollout.tasks

    def _report_tasks_to_source(self, rollouts: list[Rollout]) -> None:
        if not self._observer:
            self.source.observe(rollouts, [self._tasks(rollout) for rollout in rollouts])

    def _probe(self, rollouts: Sequence[Rollout]) -> bool:
        """Refine the reward machine on the new rollouts, and return whether it gained a task."""
        if not self.machine:
            return False
        known, new = self.machine.task_count, [each for each in rollouts if not each.probed]
        self.machine.update(new)
        for rollout in new:
            rollout.probed = True
        return self.machine.task_count > known


def import_expert(expert: Expert | str) -> Expert:
    """Return the expert that `module:name` stands for. An `Expert` is returned as it is."""
    if isinstance(expert, Expert):
        return expert
    module_name, _, attribute = expert.partition(":")
    search_current_folder()
    with blaming_expert("Importing it", "Its module must be installed or in the current folder."):
        value = getattr(import_module(module_name), attribute, None)
    if not isinstance(value, Expert):
        cause = "does not exist" if value is None else f"is a {public_type(value)}"
        raise WayfoldError(
            f"{attribute} in {module_name} {cause}. Define it as "
            f"`{attribute} = wayfold.Expert.from_task(judge)`, or with `from_reward`."
        )
    return value


def expert_fingerprint(expert: Expert | str) -> str:
    """Return a hash of the expert's code. Call `import_expert` on a `module:name` first."""
    if isinstance(expert, str):
        return fingerprint(None, [expert.partition(":")[0]])
    return fingerprint(expert, [getattr(expert.function, "__module__", None) or ""])
