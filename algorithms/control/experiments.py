"""Playing episodes that show which history earns a reward, where random walks would earn none.

An episode is a random sequence of behaviours. Each finds its way by shortest paths over the moves
seen so far:

- A tour enters every observation once, so it passes whatever a reward may need.
- Retracing the way to a surprising reward, with a stretch left out, shows which parts were needed.
- Repeating moves that switched the task, or whose reward varies, tries them in other orders.
- Repeating a rewarded move under its task tests the current machine, by the shortest way.
- Going to a rare task leads to where the machine is least known.
- A random walk with heavy-tailed repeats (Dabney et al., 2021) needs no map at all.

An *interaction*, such as "pick up" or "press", is an action that leaves the observation as it is.
No shortest path takes one, so tours try them along the way, and retracing repeats them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

MAX_TOUR_STOPS = 300
_TERMINATION_COST = 50.0
"""In steps. Shortest paths go around what ends episodes."""
_UNREACHABLE = 1e6
_WALK_STEPS, _MAX_REPEATS = 12, 40
_BEHAVIOUR_SHARES = {"walk": 3, "tour": 2, "retrace": 4, "event": 5, "reward": 4, "rare": 2}
_FIRST_BEHAVIOURS = "tour", "retrace", "retrace", "reward", "rare"
_TERMINAL_TOUR_SHARE = 0.1
"""The share of tours that may enter an observation which usually ends the episode."""
_INTERACTION_RATES = 0.0, 0.5, 1.0
"""A tour draws one of these as its chance to try each interaction at each observation."""


class Moves(NamedTuple):
    """Past steps, (steps,) in each field. Observations are symbols, and actions count from 0."""

    tasks: np.ndarray
    observations: np.ndarray
    actions: np.ndarray
    next_tasks: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    is_event: np.ndarray
    """Whether the step switched the task, or its reward is uncertain without memory."""
    is_rewarded: np.ndarray
    """Whether an uncertain reward differed from the usual one, in either direction."""
    surprise: np.ndarray
    """The step's weight in the choice of an episode to retrace."""
    times: np.ndarray
    """The number of earlier steps in the episode."""


@dataclass
class Position:
    """Where an episode stands. The caller updates it after each action."""

    observation: int
    task: int


def random_walk(draw: Callable[[], object], rng: np.random.Generator) -> Iterator:
    """Yield random actions for ever, each repeated a heavy-tailed number of times."""
    while True:
        yield from [draw()] * min(int(rng.zipf(2.2)), _MAX_REPEATS)


def find_interactions(before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the actions that hardly ever change the observation, if another one often does.

    The arguments are symbols, (steps,) each.
    """
    change_rates = np.bincount(actions, before != after) / np.bincount(actions).clip(1)
    is_idle = (change_rates < 0.1) & (np.bincount(actions) > 0)
    return np.flatnonzero(is_idle & (change_rates.max() > 0.3))


class RouteMap:
    """Shortest paths on a graph of observed moves. An unlikely move costs its expected tries."""

    def __init__(
        self, nodes: np.ndarray, moves: Moves, next_nodes: np.ndarray, action_count: int
    ) -> None:
        self.size = size = int(max(nodes.max(), next_nodes.max())) + 1
        pairs = nodes * action_count + moves.actions
        tries = np.bincount(pairs, minlength=size * action_count)
        shape = size * action_count, size
        self._outcomes = csr_array((1 / tries[pairs], (pairs, next_nodes)), shape)
        endings = np.bincount(pairs, moves.terminated, len(tries)) / tries.clip(1)
        self._move_costs = np.where(tries, _TERMINATION_COST * endings, _UNREACHABLE)

        edges = self._outcomes.tocoo()
        costs = 1 / edges.data + self._move_costs[edges.row]
        order = np.argsort(costs)
        ends = np.array([edges.col, edges.row // action_count])[:, order]
        ends, cheapest = np.unique(ends, axis=1, return_index=True)
        self._reversed = csr_array((costs[order][cheapest], ends.astype(np.int32)), (size, size))
        self._action_costs = cache(self._compute_action_costs)

    def distances(self, goals: np.ndarray | int) -> np.ndarray:
        """Return the expected steps from each node to each goal: (goals, nodes)."""
        return dijkstra(self._reversed, indices=goals).clip(max=_UNREACHABLE)

    def action(self, node: int, goal: int) -> int | None:
        """Return the best action toward the goal, or None if no way is known."""
        if node >= self.size:
            return None
        costs = self._action_costs(goal)[node]
        return int(costs.argmin()) if costs.min() < _UNREACHABLE else None

    def _compute_action_costs(self, goal: int) -> np.ndarray:
        distances = self.distances(goal)
        # An outcome with no known way on is taken to cost as much as a termination.
        longest = distances[distances < _UNREACHABLE].max() + _TERMINATION_COST
        costs = self._outcomes @ distances.clip(max=longest) + self._move_costs
        return costs.reshape(self.size, -1) + (distances >= _UNREACHABLE)[:, None] * _UNREACHABLE


class Experimenter:
    """Chooses the actions of some episodes, from the `moves` so far."""

    def __init__(self, moves: Moves, action_count: int, rng: np.random.Generator) -> None:
        self._moves, self._rng = moves, rng
        self._interactions = find_interactions(
            moves.observations, moves.actions, moves.next_observations
        )
        self._map = RouteMap(moves.observations, moves, moves.next_observations, action_count)
        size = self._map.size
        self._nodes = moves.tasks * size + moves.observations
        next_nodes = moves.next_tasks * size + moves.next_observations
        self._task_map = RouteMap(self._nodes, moves, next_nodes, action_count)

        self._tries: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(action_count))
        tries = np.zeros((size, action_count))
        np.add.at(tries, (moves.observations, moves.actions), 1)
        self._tries.update(enumerate(tries))
        entries = np.bincount(moves.next_observations, minlength=size)
        self._stops = rng.permutation(np.flatnonzero(entries))[:MAX_TOUR_STOPS]
        endings = np.bincount(moves.next_observations, moves.terminated, size)
        self._is_terminal = (2 * endings > entries)[self._stops]
        self._distances = self._map.distances(self._stops).T

        # Each kind of step is as likely to be repeated as any other, however often it occurred.
        self._events = _one_of_each(moves.is_event, moves.next_observations, rng)
        self._rewarded = _one_of_each(moves.is_rewarded, self._nodes, rng)
        self._cumulative_surprise = np.cumsum(moves.surprise)
        self._task_entries = _one_of_each(moves.tasks != moves.next_tasks, moves.next_tasks, rng)
        self._rarities = 1 / np.bincount(moves.next_tasks)[moves.next_tasks[self._task_entries]]
        self._random = random_walk(lambda: int(rng.integers(action_count)), rng)

    def actions(self, position: Position) -> Iterator[int]:
        """Yield the actions of one episode, for as long as they are asked for."""
        names = [name for name, share in _BEHAVIOUR_SHARES.items() for _ in range(share)]
        behaviour = _FIRST_BEHAVIOURS[self._rng.integers(len(_FIRST_BEHAVIOURS))]
        while True:
            for action in self._behave(behaviour, position):
                # Untried actions come first, since the map lacks them.
                tries = self._tries[position.observation]
                if not tries.all():
                    action = int(self._rng.choice(np.flatnonzero(tries == 0)))
                tries[action] += 1
                yield action
            behaviour = names[self._rng.integers(len(names))]

    def _behave(self, behaviour: str, position: Position) -> Iterator[int]:
        rng = self._rng
        if behaviour == "walk":
            yield from islice(self._random, int(rng.integers(1, _WALK_STEPS)))
        elif behaviour == "event" and len(self._events):
            yield from self._repeat(rng.choice(self._events), position, under_its_task=False)
        elif behaviour == "reward" and len(self._rewarded):
            yield from self._repeat(rng.choice(self._rewarded), position, under_its_task=True)
        elif behaviour == "retrace" and self._cumulative_surprise[-1]:
            yield from self._retrace(position)
        elif behaviour in ("rare", "tour", "retrace"):
            if behaviour == "rare" and len(self._task_entries):
                step = rng.choice(self._task_entries, p=self._rarities / self._rarities.sum())
                yield from self._repeat(step, position, under_its_task=True)
            yield from self._tour(position)
            # What a tour has changed shows only where the reward is uncertain.
            if len(self._rewarded) and rng.random() < 0.5:
                yield from self._repeat(rng.choice(self._rewarded), position, under_its_task=False)

    def _repeat(self, step: int, position: Position, *, under_its_task: bool) -> Iterator[int]:
        """Go to where a past step began, and take its action."""
        goal = int(self._moves.observations[step])
        if under_its_task:
            size = self._map.size
            yield from self._go(
                self._task_map,
                lambda: position.task * size + min(position.observation, size - 1),
                int(self._nodes[step]),
            )
        yield from self._go(self._map, lambda: position.observation, goal)
        if position.observation == goal:
            yield int(self._moves.actions[step])

    def _retrace(self, position: Position) -> Iterator[int]:
        """Follow the shortest of a few rewarded episodes, but take a short cut past one stretch."""
        rng, times = self._rng, self._moves.times
        cumulative = self._cumulative_surprise
        drawn = cumulative.searchsorted(cumulative[-1] * rng.random(4), side="right")
        last = drawn[times[drawn].argmin()]
        route = [*range(last - times[last], last)]
        skipped = int(len(route) * rng.uniform(0.05, 0.5)) + 1
        first = max(int(rng.integers(-skipped // 2, len(route) + 1)), 0)
        for step in route[:first] + route[first + skipped :]:
            if self._moves.actions[step] in self._interactions:
                yield from self._repeat(step, position, under_its_task=False)
            else:
                goal = int(self._moves.next_observations[step])
                yield from self._go(self._map, lambda: position.observation, goal)
        # Coming from one side alone would make the reward seem to depend on the action.
        goal = int(self._moves.next_observations[last])
        if rng.random() < 0.5 and position.observation != goal:
            yield from self._go(self._map, lambda: position.observation, goal)
        else:
            yield from self._repeat(last, position, under_its_task=False)

    def _tour(self, position: Position) -> Iterator[int]:
        """Go on to the nearest stop that this tour has not entered, for a random number of them."""
        rng, stops = self._rng, self._stops
        left = ~self._is_terminal | (rng.random() < _TERMINAL_TOUR_SHARE)
        jitter = rng.uniform(1, 2, len(stops))
        rate = rng.choice(_INTERACTION_RATES) if len(self._interactions) else 0
        for _ in range(int(rng.integers(1, 3 * len(stops) // 2 + 2))):
            left &= stops != position.observation
            if position.observation >= self._map.size or not left.any():
                return
            distances = self._distances[position.observation] * jitter
            nearest = np.where(left, distances, np.inf).argmin()
            left[nearest] = False
            for action in self._go(self._map, lambda: position.observation, int(stops[nearest])):
                left &= stops != position.observation
                yield action
                if rate:
                    is_tried = rng.random(len(self._interactions)) < rate
                    yield from rng.permutation(self._interactions[is_tried]).tolist()

    def _go(self, routes: RouteMap, locate: Callable[[], int], goal: int) -> Iterator[int]:
        """Follow the shortest path. Give up once it leads in circles, as a wrong map may."""
        visits: dict[int, int] = defaultdict(int)
        while (node := locate()) != goal and visits[node] < 3:
            if (action := routes.action(node, goal)) is None:
                return
            visits[node] += 1
            yield action


def _one_of_each(mask: np.ndarray, kinds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random step of each kind, among those of the mask."""
    steps = rng.permutation(np.flatnonzero(mask))
    return steps[np.unique(kinds[steps], return_index=True)[1]]
