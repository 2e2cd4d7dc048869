"""Systematic exploration: playing an environment with discrete observations until all is tried.

Each rollout takes the shortest path to the nearest move on the `Frontier`, again and again. The
work is done in rounds, so that the caller can revise the task machines between them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..automata.task_machine import TaskMachine
from ..encoder.inputs import layout_for
from ..episodes import Rollout
from .archive import ActionSequence, new_seed
from .frontier import Frontier, Node
from .options import PlanOptions
from .transition_log import TransitionLog

RESETS_PER_START = 8
"""A round ends after this many resets in a row with nothing to try, for each known start."""
MIN_STEPS = 400
"""An exploration that would end sooner tries each move as often as if it were random."""
MAX_FRUITLESS_STEPS = 2_000
"""Exploration ends after this many steps, and one episode more, that reach nothing to try."""
GIVE_UP_STEPS, GIVE_UP_OBSERVATIONS = 20_000, 1_000
_MIN_NEW_SHARE = 0.9
"""Observations count as repeating once a smaller share of them than this is distinct."""
_FREE_SEARCH_COST, _SEARCH_COST_PER_STEP = 2_000_000, 100
_PREFIX_STEPS, _RANDOM_ROLLOUT_STEPS = 60, 200
_MAX_RESETS = 100
_STEPS_IN_SHORT_ROUNDS = 4_000
"""Until then a round adds 1/50 to the steps, so that the machines are revised often. Then 1/8."""


class SystematicExplorer:
    """Explores one environment with `Discrete` actions, whose episodes last up to `horizon` steps.

    With `may_give_up`, it stops as soon as the environment proves random, continuous or large.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        horizon: int,
        options: PlanOptions,
        rng: np.random.Generator,
        *,
        may_give_up: bool = False,
    ) -> None:
        assert isinstance(env.action_space, gym.spaces.Discrete)
        self.first_action, self.action_count = int(env.action_space.start), int(env.action_space.n)
        self.layouts = layout_for(env.observation_space), layout_for(env.action_space)
        self.log = TransitionLog()
        self.rollouts: list[Rollout] = []
        """One for each of the log's traces."""
        self.steps = 0
        """The steps taken in the environment, which leaves out `reused_steps`."""
        self.reused_steps = 0
        self.max_steps = min(options.max_steps, GIVE_UP_STEPS) if may_give_up else options.max_steps
        self.is_random = False
        self._env, self._horizon, self._samples, self.rng = env, horizon, options.samples, rng
        self._may_give_up = may_give_up
        self._starts: set[int] = set()
        self._fruitless_steps = self._search_cost = 0

    @property
    def is_deterministic(self) -> bool:
        """Whether a policy always gives the same episode, as far as the rollouts show."""
        return not self.is_random and len(self._starts) == 1

    @property
    def is_out_of_steps(self) -> bool:
        return self.steps >= self.max_steps

    @property
    def is_given_up(self) -> bool:
        is_large = self.is_out_of_steps or len(self.log.observations) > GIVE_UP_OBSERVATIONS
        return self._may_give_up and (self.is_random or is_large)

    def explore_until_repeats(self) -> None:
        """Explore until observations repeat, so that no expert judges ones that never will."""
        while len(self.log.observations) >= _MIN_NEW_SHARE * sum(map(len, self.log.traces)):
            if not self.explore([]):
                break

    def explore(
        self, machines: Sequence[TaskMachine], *, per_task: bool = False, noisy: bool = False
    ) -> list[Rollout]:
        """Play one more round, and return its rollouts: none if all is tried under these machines.

        `per_task` asks for each move under each task, and `noisy` says that rewards are random.
        """
        known = len(self.rollouts)
        frontier = Frontier(
            self.log, machines, self.action_count, self._samples, per_task=per_task, noisy=noisy
        )
        self.is_random = frontier.is_random or noisy
        self._play_round(frontier)
        # A few unlucky slips can make a random environment look small and deterministic.
        if len(self.rollouts) == known and self.steps + self.reused_steps < MIN_STEPS:
            frontier.assume_random()
            self._play_round(frontier)
        return self.rollouts[known:]

    def reuse(self, rollouts: Sequence[Rollout]) -> None:
        """Add an earlier run's rollouts, if a long one of them still plays out as it did.

        The environment's code may have changed, or hand out other types than those of its space.
        """
        if not rollouts:
            return
        stored = sorted(rollouts, key=lambda rollout: rollout.steps)[len(rollouts) * 3 // 4]
        replayed = Rollout.begin(self._env, stored.seed)
        while not replayed.ended and replayed.steps < stored.steps:
            replayed.step(self._env, stored.episode.actions[replayed.steps])
        self.steps += replayed.steps
        if repr(replayed.episode.observations) == repr(stored.episode.observations):
            self.reused_steps += self._add(rollouts)

    def adopt(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Add and count as many of these new rollouts as the budget allows, and return those."""
        totals = self.steps + np.cumsum([rollout.steps for rollout in rollouts])
        adopted = list(rollouts[: int(np.sum(totals < self.max_steps))])
        self.steps += self._add(adopted)
        self._fruitless_steps = 0
        return adopted

    def write_trace(self, rollout: Rollout, log: TransitionLog) -> None:
        """Write a finished rollout into this explorer's log, or into a copy of it."""
        first, *later = map(log.observation_id, rollout.rows(self.layouts)[0])
        log.begin(first)
        for action, next_id in zip(rollout.episode.actions, later, strict=True):
            log.extend(action - self.first_action, next_id, terminated=rollout.terminated)

    def probe(self, start: np.ndarray, actions: Sequence[int]) -> Rollout:
        """Take these actions on a fresh seed, from the observation `start` if a reset gives it.

        The rollout is neither logged nor counted.
        """
        for _ in range(min(RESETS_PER_START * len(self._starts), _MAX_RESETS)):
            rollout = Rollout.begin(self._env, new_seed(self.rng))
            if np.array_equal(self.layouts[0].row(rollout.episode.observations[0]), start):
                break
        while not rollout.ended and rollout.steps < len(actions):
            rollout.step(self._env, self.first_action + actions[rollout.steps])
        return rollout

    def random_rollouts(self, steps: int) -> list[Rollout]:
        """Return rollouts of random actions for testing. They are neither logged nor counted.

        Every other one first repeats the start of a logged rollout, or few would meet a switch.
        """
        rollouts: list[Rollout] = []
        while steps > 0:
            prefix = ActionSequence(new_seed(self.rng))
            if self.rollouts and len(rollouts) % 2:
                earlier = self.rollouts[self.rng.integers(len(self.rollouts))]
                prefix = ActionSequence(earlier.seed, earlier.episode.actions[:_PREFIX_STEPS])
            rollouts.append(rollout := Rollout.begin(self._env, prefix.seed))
            while not rollout.ended and (time := rollout.steps) < min(steps, _RANDOM_ROLLOUT_STEPS):
                drawn = self.first_action + int(self.rng.integers(self.action_count))
                action = prefix.actions[time] if time < len(prefix.actions) else drawn
                rollout.step(self._env, action)
            steps -= rollout.steps
        return rollouts

    def _play_round(self, frontier: Frontier) -> None:
        idle_resets, exhausted_starts = 0, set()
        divisor = 50 if self.steps < _STEPS_IN_SHORT_ROUNDS else 8
        until = min(self.steps + self.steps // divisor + 1, self.max_steps)
        while (
            self.steps < until
            and not self.is_given_up
            and idle_resets <= RESETS_PER_START * len(self._starts)
            and self._fruitless_steps < MAX_FRUITLESS_STEPS + self._horizon
        ):
            rollout = Rollout.begin(self._env, new_seed(self.rng))
            start = self._latest_id(rollout)
            node = frontier.start(start)
            path = {} if node in exhausted_starts else self._path(frontier, node, self._horizon)
            if start not in self._starts:  # A new start is logged even with nothing to try there.
                path = path or {node: 0}
            if path:
                self.rollouts.append(rollout)
                self._starts.add(start)
                self.log.begin(start)
                self._play_rollout(rollout, frontier, node, path)
            else:
                exhausted_starts.add(node)
            idle_resets = 0 if path else idle_resets + 1

    def _play_rollout(
        self, rollout: Rollout, frontier: Frontier, node: Node, path: dict[Node, int]
    ) -> None:
        """Follow the path, and search anew at its end or on leaving it, while there is one."""
        while path and not (self.is_out_of_steps or self.is_given_up):
            action = path.pop(node)
            is_needed = frontier.needs_try(node, action)
            self._fruitless_steps = 0 if is_needed else self._fruitless_steps + 1
            rollout.step(self._env, self.first_action + action)
            self.steps += 1
            next_id = self._latest_id(rollout)
            self.log.extend(action, next_id, terminated=rollout.terminated)
            node = frontier.record(node, action, next_id, rollout.terminated)
            if rollout.ended:
                return
            if node not in path:
                path = self._path(frontier, node, self._horizon - rollout.steps)

    def _path(self, frontier: Frontier, node: Node, steps: int) -> dict[Node, int]:
        """Return the path to a move to try, or one random step if searches have cost too much."""
        # Where moves have dozens of outcomes, searching at every step would take hours.
        allowance = _FREE_SEARCH_COST + _SEARCH_COST_PER_STEP * self.steps
        if self.is_random and self._search_cost > allowance:
            actions = self.rng.permutation(self.action_count).tolist()
            return {node: max(actions, key=partial(frontier.needs_try, node))}
        cost_before, path = frontier.search_cost, frontier.shortest_path(node, steps)
        self._search_cost += frontier.search_cost - cost_before
        return path

    def _add(self, rollouts: Sequence[Rollout]) -> int:
        """Log finished rollouts, and return their number of steps."""
        for rollout in rollouts:
            self.write_trace(rollout, self.log)
            self.rollouts.append(rollout)
            self._starts.add(self.log.traces[-1][0][1])
        return sum(rollout.steps for rollout in rollouts)

    def _latest_id(self, rollout: Rollout) -> int:
        return self.log.observation_id(self.layouts[0].row(rollout.episode.observations[-1]))
