"""Systematic exploration: playing an environment with discrete observations until all is tried.

Each rollout takes the shortest path to the nearest move on the `Frontier`, again and again. The
work is done in rounds, so that the caller can revise the task machines between them.

The frontier is the set of moves that are left to try. Moves are first assumed to work alike under
every task, so each is tried once, and each observation is entered once under each task. If the
rollouts contradict that, each is tried under each task.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import filterfalse
from typing import Any

import gymnasium as gym
import numpy as np

from ..actions import MASK_KEY
from ..automata.task_machine import START, TaskMachine
from ..encoder.inputs import layout_for
from ..episodes import Rollout, new_seed
from .exploration import ActionSequence
from .options import PlanOptions
from .transition_log import RESET, TransitionLog

MAX_SEARCHED = 50_000
"""The most nodes that one search visits."""
Node = tuple[tuple[int, ...], int]
"""Each machine's task, and the observation id."""


class Frontier:
    """Counts what has been tried under each of several task machines."""

    def __init__(
        self,
        log: TransitionLog,
        machines: Sequence[TaskMachine],
        action_count: int,
        samples: int,
        *,
        per_task: bool = False,
        noisy: bool = False,
    ) -> None:
        """Start from the steps in the `log`.

        If any move is random, each needs `samples` tries. `per_task` asks for each move under each
        task, and `noisy` says that the rewards are random.
        """
        self.search_cost = 0
        """The number of edges that its searches have examined."""
        self._log, self._machines, self._actions = log, machines, range(action_count)
        self._outcomes: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        """The next observations, by observation and action."""
        self._node_outcomes: dict[tuple[Node, int], Counter[int]] = defaultdict(Counter)
        """The next observations, by node and action."""
        self._tries: Counter[tuple[int, int, int, int]] = Counter()
        """By machine, task, observation and action."""
        self._survival: dict[tuple[int, int, int], int] = {}
        """Steps that went on less those that terminated, by machine, task and next observation."""
        self._node_survival: Counter[tuple[Node, int, int]] = Counter()
        """The same difference, by node, action and next observation."""
        self._edges: dict[Node, list[tuple[int, Node, float]]] = {}
        """A cache of the edges out of fully explored nodes, which lasts until the next step."""
        self.masks: dict[Node, np.ndarray] = {}
        """The latest action mask at each node that has one."""
        for number, (trace, terminated) in enumerate(zip(log.traces, log.terminated, strict=True)):
            node = self.start(trace[0][1])
            for count, (action, next_id) in enumerate(trace[1:], 2):
                if (mask := log.masks.get((number, count - 2))) is not None:
                    self.masks[node] = mask
                node = self.record(node, action, next_id, terminated and count == len(trace))

        self.is_random = any(len(ids) > 1 for ids in self._node_outcomes.values())
        tasks_differ = not self.is_random and any(len(ids) > 1 for ids in self._outcomes.values())
        self._per_task = per_task or tasks_differ or any(m.uses_actions for m in machines)
        self._samples, self._needed = samples, samples if self.is_random else 1
        self._needed_per_task = max(1, samples // 4) if self.is_random or noisy else 1

    def assume_random(self) -> None:
        """Ask for as many tries of each move as if it were random."""
        self._needed = self._samples
        self._edges.clear()

    def start(self, observation_id: int) -> Node:
        """Return the node after a reset to this observation."""
        before = (START,) * len(self._machines), observation_id
        return self._next_node(before, RESET, observation_id)

    def record(self, node: Node, action: int, next_id: int, terminated: bool) -> Node:
        """Count a step, and return the node that it leads to."""
        tasks, observation_id = node
        survived = -1 if terminated else 1
        self._edges.clear()
        self._outcomes[observation_id, action][next_id] += 1
        self._node_outcomes[node, action][next_id] += 1
        self._node_survival[node, action, next_id] += survived
        for machine, task in enumerate(tasks):
            self._tries[machine, task, observation_id, action] += 1
            entered = machine, task, next_id
            self._survival[entered] = self._survival.get(entered, 0) + survived
        return self._next_node(node, action, next_id)

    def needs_try(self, node: Node, action: int) -> bool:
        """Whether this action is still to be tried at this node."""
        if self.is_masked(node, action):
            return False
        tasks, observation_id = node
        outcomes = self._outcomes.get((observation_id, action))
        if outcomes is None or outcomes.total() < self._needed:
            return True
        likeliest = max(outcomes, key=outcomes.__getitem__)
        # A move that did nothing may work under another task, as a door does with its key.
        per_task = self._per_task or likeliest == observation_id
        return any(
            self._tries[machine, task, observation_id, action] < self._needed_per_task
            and (per_task or (machine, task, likeliest) not in self._survival)
            for machine, task in enumerate(tasks)
        )

    def is_masked(self, node: Node, action: int) -> bool:
        return node in self.masks and not self.masks[node][action]

    def shortest_path(self, start: Node, steps: int) -> dict[Node, int]:
        """Return the action at each node on the way to the nearest move to try, by Dijkstra.

        It is empty if none is within `steps`. An unlikely outcome costs its expected tries.
        """
        came_from: dict[Node, tuple[Node, int] | None] = {}
        queue: list[tuple[float, Node, tuple[Node, int] | None]] = [(1.0, start, None)]
        while queue and queue[0][0] <= steps and len(came_from) < MAX_SEARCHED:
            cost, node, origin = heappop(queue)
            if node in came_from:
                continue
            came_from[node] = origin
            if node not in self._edges:
                if untried := [action for action in self._actions if self.needs_try(node, action)]:
                    # Moves that stay put come first, since the others leave them behind.
                    path = {node: max(untried, key=lambda action: self._self_loops(node, action))}
                    while origin := came_from[node]:
                        node, path[origin[0]] = origin
                    return path
                self._edges[node] = list(self._safe_edges(node))
            for action, next_node, tries in self._edges[node]:
                self.search_cost += 1
                if next_node not in came_from:
                    heappush(queue, (cost + tries, next_node, (node, action)))
        return {}

    def _self_loops(self, node: Node, action: int) -> int:
        """Return how often this move has left the observation unchanged."""
        return self._outcomes.get((node[1], action), Counter())[node[1]]

    def _safe_edges(self, node: Node) -> Iterator[tuple[int, Node, float]]:
        """Yield each action, next node and expected tries, but for those that mostly terminate."""
        tasks, observation_id = node
        for action in filterfalse(partial(self.is_masked, node), self._actions):
            outcomes = self._node_outcomes.get((node, action))
            if outcomes is None or outcomes.total() < self._needed_per_task:
                outcomes = self._outcomes[observation_id, action]
            for next_id, count in outcomes.items():
                survival = (self._survival.get((*pair, next_id), 0) for pair in enumerate(tasks))
                if (self._node_survival[node, action, next_id] or min(survival, default=0)) >= 0:
                    yield action, self._next_node(node, action, next_id), outcomes.total() / count

    def _next_node(self, node: Node, action: int, next_id: int) -> Node:
        pairs = zip(self._machines, node[0], strict=True)
        return tuple(self._log.next_task(*pair, action, next_id) for pair in pairs), next_id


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
        for entry, info in enumerate(rollout.episode.infos[:-1]):
            if MASK_KEY in info:
                log.masks[len(log.traces) - 1, entry] = info[MASK_KEY]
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
            if (mask := rollout.episode.infos[-1].get(MASK_KEY)) is not None:
                frontier.masks[node] = mask
                self.log.masks[len(self.log.traces) - 1, rollout.steps] = mask
                if not mask[action]:  # The mask here was not known, or has changed.
                    path = self._path(frontier, node, self._horizon - rollout.steps)
                    action = path.pop(node, action)
                    action = action if mask[action] else int(mask.argmax())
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
