"""The expert that has nothing but the rewards of its own episodes.

It alternates between playing episodes (`algorithms/control/experiments.py`) and revising what it
takes the reward to remember (`reward_memory.py`), until new episodes change nothing. Only then does
it judge. So its tasks are the same in every batch, and no reward leaves it.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.automata.task_machine import START
from ..algorithms.batches import MAX_TASKS
from ..algorithms.control.agent import Agent
from ..algorithms.control.experiments import Experimenter, Moves, Position, random_walk
from ..algorithms.episodes import Rollout, Script, new_seed, play_together
from ..algorithms.frames import MAX_FRAME_BYTES
from .client import Finding
from .episode_sources import MIN_EPISODES, EpisodeSource, Simulator
from .experience import Experience
from .reward_memory import RewardMemory
from .sketches import Sketcher

FIRST_STEPS, MAX_STEPS = 2_000, 50_000
# The search stops once its hypothesis has not changed for this many steps, or for a third of the
# steps before the change if that is more. Which applies depends on what the hypothesis explains.
PATIENCE_EXACT_MEMORY = 2_000
PATIENCE_EXACT_MEMORYLESS = 6_000
PATIENCE_INEXACT_MEMORY = 10_000
PATIENCE_NOTHING_FOUND = 20_000
MAX_LOGGED_STEPS = 300_000
_MIN_ROUND_STEPS = 500
_GROWTH_BETWEEN_FRESH_SEARCHES = 1.7
_SHORT_EPISODE_STEPS = 64
_MAX_NEW_TABULAR_STEPS = 3_000
_EFFORT_ON_LOGS = 8
_LEAST_SURPRISE, _PRIOR_ENTRIES = 0.1, 50
_DEVIATION_POWER = 8
"""A noisy reward's surprise is this power of its deviation, so that noise gets little weight."""


class RewardObserver:
    """Judges episodes by what the reward remembers. It is also the source of its own episodes.

    If `source` is no simulator, it learns from the first episodes that it is asked to judge.
    `keep_alive` is called between searches, to show that the expert does not hang.
    """

    def __init__(
        self, source: EpisodeSource, rng: np.random.Generator, keep_alive: Callable[[], object]
    ) -> None:
        self._source, self._rng, self._keep_alive = source, rng, keep_alive
        self.layouts = source.layouts
        self._simulator = source if isinstance(source, Simulator) else None
        self._sketcher = None if self.layouts[0].is_numeric else Sketcher(self.layouts)
        self._memory: RewardMemory | None = None
        self._experimenter: Experimenter | None = None
        self._unsent: list[Rollout] = []
        self._rewards_vary = self._rewards_are_noisy = self._rewards_are_explained = False
        image_numbers = sum(math.prod(image.shape) for image in self.layouts[0].images)
        self._max_steps = min(MAX_STEPS, MAX_FRAME_BYTES // (4 * image_numbers + 1))
        self._episodes = self._short_steps = self._steps = 0

    def finding(self) -> Finding:
        """Say whether the reward has memory. The first call explores until that is settled."""
        memory = self._memory or self._explore()
        if memory.best.has_memory:
            is_complete = self._rewards_are_explained or self._rewards_are_noisy
            return "memory" if is_complete else "partial memory"
        if not memory.is_exact:
            return "unexplained"
        return "no memory" if self._rewards_vary else "constant"

    def tasks(self, rollouts: Sequence[Rollout]) -> list[Hashable]:
        """Return the task at each row of the rollouts. Past the limit, the rarest are None."""
        if not (self._memory or self._simulator):
            self._learn_from_log(rollouts)
        best = (self._memory or self._explore()).best
        tasks = best.tasks(self._experience(rollouts)).tolist()
        common = dict(Counter(tasks).most_common(MAX_TASKS))
        return [task if task in common else None for task in tasks]

    def episodes(self, steps: int, *, explore: bool) -> Iterator[Rollout]:
        """As `EpisodeSource`. The first exploring batch has all that it has played so far."""
        if not (explore and self._simulator):
            yield from self._source.episodes(steps, explore=False)
            return
        memory = self._memory or self._explore()
        unsent, self._unsent = self._unsent, []
        # Those episodes have entered every observation under every task, so few more are needed.
        steps = min(steps, _MAX_NEW_TABULAR_STEPS) if memory.is_tabular else steps
        yield from unsent + self._play(steps - sum(rollout.steps for rollout in unsent))

    def observe(self, rollouts: Sequence[Rollout], tasks: Sequence[Sequence[Hashable]]) -> None:
        """Do nothing, since it has explored by its own tasks all along."""

    def follow(self, guide: Agent) -> list[Rollout]:
        return []

    def _experience(self, rollouts: Sequence[Rollout]) -> Experience:
        if self._sketcher:
            return Experience(self._sketcher.sketched(rollouts), self.layouts)
        return Experience(rollouts, self.layouts)

    def _learn_from_log(self, rollouts: Sequence[Rollout]) -> None:
        """Search once, and harder than in a round. Of a long log, read evenly spaced episodes."""
        stride = sum(rollout.steps for rollout in rollouts) // MAX_LOGGED_STEPS + 1
        experience = self._experience(rollouts[::stride])
        memory = RewardMemory(experience, self._rng, self._keep_alive, _EFFORT_ON_LOGS)
        memory.update(experience, afresh=True)
        self._rewards_are_noisy, self._rewards_are_explained = experience.is_noisy, memory.is_exact
        self._memory = _better(memory, memory.with_destinations(experience))

    def _explore(self) -> RewardMemory:
        """Settle what the reward remembers, and then what decides where moves lead."""
        self._unsent = self._play(FIRST_STEPS)
        experience = self._experience(self._unsent)
        memory = RewardMemory(experience, self._rng, self._keep_alive)
        experience = self._settle(memory, experience, changed_at=0)
        self._rewards_are_explained, experimenter = memory.is_exact, self._experimenter
        if wider := memory.with_destinations(experience):
            self._settle(wider, experience, changed_at=self._steps)
        self._memory = _better(memory, wider)
        if self._memory is memory:
            self._experimenter = experimenter
        return self._memory

    def _settle(self, memory: RewardMemory, experience: Experience, changed_at: int) -> Experience:
        """Revise and play in rounds, until the hypothesis has not changed for long enough.

        Returns all episodes so far.
        """
        self._memory, searched_at = memory, changed_at
        while True:
            steps, was_exact = self._steps, memory.is_exact
            afresh = (
                steps >= _GROWTH_BETWEEN_FRESH_SEARCHES * searched_at or steps >= self._max_steps
            )
            has_changed = memory.update(experience, afresh=afresh)
            if was_exact and not (memory.is_exact or afresh):
                has_changed |= memory.update(experience, afresh=(afresh := True))
            changed_at = steps if has_changed else changed_at
            searched_at = steps if afresh else searched_at
            self._rewards_vary = experience.is_unusual.any()
            self._rewards_are_noisy = experience.is_noisy
            self._experimenter = self._new_experimenter(experience, memory)

            patience = self._patience(memory)
            if steps >= min(changed_at + max(patience, changed_at / 3), self._max_steps):
                return experience
            # Rounds grow with the steps so far, and faster while nothing changes.
            unchanged_steps = min(steps - changed_at, steps // 2)
            self._unsent += self._play(max(_MIN_ROUND_STEPS, steps // 8, unchanged_steps // 2))
            experience = self._experience(self._unsent)

    def _patience(self, memory: RewardMemory) -> int:
        if memory.best.has_memory and (memory.is_exact or memory.clearly_beats_baseline):
            return PATIENCE_EXACT_MEMORY if memory.is_exact else PATIENCE_INEXACT_MEMORY
        if memory.is_exact:
            return PATIENCE_EXACT_MEMORYLESS if self._rewards_vary else PATIENCE_NOTHING_FOUND
        # A reward that varies at only a few observations probably has memory: use every step.
        return MAX_STEPS if 4 * len(memory.outcomes) < self._steps else PATIENCE_NOTHING_FOUND

    def _new_experimenter(
        self, experience: Experience, memory: RewardMemory
    ) -> Experimenter | None:
        assert self._simulator
        if not isinstance(space := self._simulator.envs[0].action_space, gym.spaces.Discrete):
            return None
        steps, tasks = experience.steps, memory.machine.states(experience)
        observations = memory.observations.symbols(experience.batch.observations)
        # A step is ambiguous if its context does not determine its reward. Noise makes all so.
        is_ambiguous = np.isin(steps, memory.outcomes.rows + 1)
        is_informative = is_ambiguous & ~is_ambiguous.all()
        moves = Moves(
            tasks=tasks[steps - 1],
            observations=observations[steps - 1],
            actions=experience.batch.actions[steps, 0].astype(np.int64),
            next_tasks=tasks[steps],
            next_observations=observations[steps],
            terminated=experience.terminated[steps],
            is_event=is_informative | (tasks[steps] != tasks[steps - 1]),
            is_rewarded=is_informative & _is_notable(experience, memory),
            surprise=_surprise(experience, memory, is_ambiguous, observations[steps]),
            times=experience.batch.times[steps] - 1,
        )
        return Experimenter(moves, int(space.n), self._rng)

    def _play(self, steps: int) -> list[Rollout]:
        """Play at least this many steps. Long episodes alternate with ones that are cut short.

        A task that is set at the reset differs only between episodes, so it takes many of them.
        """
        assert self._simulator
        until = self._steps + steps

        def next_script() -> Script | None:
            if self._steps >= until:
                return None
            is_short = self._episodes < 2 * MIN_EPISODES and 2 * self._short_steps < self._steps
            return Script(
                new_seed(self._rng), partial(counted, _SHORT_EPISODE_STEPS if is_short else None)
            )

        def counted(max_steps: int | None, rollout: Rollout) -> Iterator[Any]:
            for action in islice(self._actions(rollout), max_steps):
                self._steps += 1
                yield action

        rollouts = []
        for rollout in play_together(self._simulator.envs, next_script):
            rollouts.append(rollout)
            self._episodes += 1
            self._short_steps += rollout.steps * (rollout.steps <= _SHORT_EPISODE_STEPS)
        return rollouts

    def _actions(self, rollout: Rollout) -> Iterator[Any]:
        """Yield the actions of an episode as it is played."""
        simulator, memory = self._simulator, self._memory
        assert simulator
        if not (memory and self._experimenter):
            yield from random_walk(simulator.random_actions().__next__, self._rng)
            return
        position, hypothesis = Position(0, START), memory.machine
        actions, first = self._experimenter.actions(position), int(self.layouts[1].starts[0])
        while True:
            row = self.layouts[0].row(rollout.episode.observations[-1])
            row = self._sketcher.sketch(row[None])[0] if self._sketcher else row
            reward = rollout.rewards[-1] if rollout.steps else None
            action = np.array([rollout.episode.actions[-1] - first if rollout.steps else 0], "f4")
            symbol = hypothesis.symbols.of_step(row, action, reward)
            position.observation = memory.observations.symbol(row)
            position.task = hypothesis.machine.step(position.task, symbol)
            yield first + next(actions)


def _better(memory: RewardMemory, wider: RewardMemory | None) -> RewardMemory:
    """Return the memory that also predicts destinations, only if it clearly explains them all."""
    return wider if wider and wider.is_exact and wider.clearly_beats_baseline else memory


def _is_notable(experience: Experience, memory: RewardMemory) -> np.ndarray:
    """Return whether each step had an unusual reward. Among destinations, none is the usual one."""
    return experience.is_unusual | (memory.target != "reward")


def _surprise(
    experience: Experience, memory: RewardMemory, is_ambiguous: np.ndarray, entered: np.ndarray
) -> np.ndarray:
    """Return how poorly the hypothesis predicts each step's reward. All arrays are (steps,)."""
    surprise = 1.0 * (is_ambiguous & _is_notable(experience, memory))
    if not experience.is_noisy or memory.target != "reward":
        shares = memory.outcomes.shares(memory.best.states(experience))
        surprise[is_ambiguous] *= (1 + _LEAST_SURPRISE - shares) ** 2
        return surprise
    rewards = experience.rewards[experience.steps]
    deviations = np.abs(rewards - np.median(rewards))
    surprise *= (deviations / deviations.max()) ** _DEVIATION_POWER
    # Noise is spread over all observations, while a rare reward recurs on entering the same one.
    others = np.bincount(entered, surprise)[entered] - surprise
    return surprise * (others / (np.bincount(entered)[entered] + _PRIOR_ENTRIES)) ** 2
