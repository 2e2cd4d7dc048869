"""Walking an environment with discrete observations until nothing is left to try."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import gymnasium as gym
import numpy as np

from ..automata.state_merging import START
from ..automata.task_machine import TaskMachine
from ..encoder.inputs import layout_for
from ..episodes import Rollout
from .exploration import ActionSequence, new_seed
from .options import PlanOptions
from .transition_log import RESET, TransitionLog

# What is left to try, and the shortest way there.
#
# Moves are first taken to work alike under every task, so each is tried once, and each place is
# entered once under each task. Where the walks contradict that, each move is tried under each task.

MAX_SEARCHED = 50_000
Node = tuple[tuple[int, ...], int]
"""Each machine's state, and the place."""


class Frontier:
    def __init__(
        self,
        atlas: TransitionLog,
        machines: Sequence[TaskMachine],
        action_count: int,
        samples: int,
        *,
        thorough: bool = False,
        noisy: bool = False,
    ) -> None:
        """A move whose outcome is random needs that many `samples`. `noisy` says that pay is."""
        self.work = 0
        """Outcomes that its searches have weighed."""
        self._atlas, self._machines, self._actions = atlas, machines, range(action_count)
        self._arrivals: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
        self._own_arrivals: dict[tuple[Node, int], Counter[int]] = defaultdict(Counter)
        self._tries: Counter[tuple[int, int, int, int]] = Counter()
        """By machine, state, place and action."""
        self._survival: dict[tuple[int, int, int], int] = {}
        """By machine, state and place entered: steps survived, less those that ended there."""
        self._own_survival: Counter[tuple[Node, int, int]] = Counter()
        self._passed: dict[Node, list[tuple[int, Node, float]]] = {}
        """The ways on from nodes with nothing wanted. Searches share them until the next step."""
        for trail, ended in zip(atlas.trails, atlas.terminated, strict=True):
            node = self.start(trail[0][1])
            for step, (action, place) in enumerate(trail[1:], 2):
                node = self.record(node, action, place, ended and step == len(trail))

        self.is_random = any(len(seen) > 1 for seen in self._own_arrivals.values())
        follows_task = not self.is_random and any(len(seen) > 1 for seen in self._arrivals.values())
        self._thorough = thorough or follows_task or any(one.uses_actions for one in machines)
        self._samples, self._needed = samples, samples if self.is_random else 1
        self._needed_per_task = max(1, samples // 4) if self.is_random or noisy else 1

    def doubt(self) -> None:
        """Want each move as often as if it were random."""
        self._needed = self._samples
        self._passed.clear()

    def start(self, place: int) -> Node:
        return self._after(((START,) * len(self._machines), place), RESET, place)

    def record(self, node: Node, action: int, arrival: int, terminated: bool) -> Node:
        states, place = node
        self._passed.clear()
        self._arrivals[place, action][arrival] += 1
        self._own_arrivals[node, action][arrival] += 1
        self._own_survival[node, action, arrival] += -1 if terminated else 1
        for number, state in enumerate(states):
            self._tries[number, state, place, action] += 1
            entered = number, state, arrival
            self._survival[entered] = self._survival.get(entered, 0) + (-1 if terminated else 1)
        return self._after(node, action, arrival)

    def is_wanted(self, node: Node, action: int) -> bool:
        states, place = node
        arrivals = self._arrivals.get((place, action))
        if arrivals is None or arrivals.total() < self._needed:
            return True
        usual = max(arrivals, key=arrivals.__getitem__)
        # A move that did nothing may work under another task, as a door does with its key.
        always = self._thorough or usual == place
        return any(
            self._tries[number, state, place, action] < self._needed_per_task
            and (always or (number, state, usual) not in self._survival)
            for number, state in enumerate(states)
        )

    def route(self, start: Node, steps: int) -> dict[Node, int]:
        """The action at each node on the way to the nearest wanted move. Empty if none is within
        `steps`. An unlikely outcome costs as many steps as it takes tries."""
        came_from: dict[Node, tuple[Node, int] | None] = {}
        queue: list[tuple[float, Node, tuple[Node, int] | None]] = [(1.0, start, None)]
        while queue and queue[0][0] <= steps and len(came_from) < MAX_SEARCHED:
            cost, node, origin = heappop(queue)
            if node in came_from:
                continue
            came_from[node] = origin
            if node not in self._passed:
                if wanted := [action for action in self._actions if self.is_wanted(node, action)]:
                    route = {node: min(wanted, key=lambda action: self._haste(node, action))}
                    while origin := came_from[node]:
                        node, route[origin[0]] = origin
                    return route
                self._passed[node] = list(self._ways_on(node))
            for action, following, tries in self._passed[node]:
                self.work += 1
                if following not in came_from:
                    heappush(queue, (cost + tries, following, (node, action)))
        return {}

    def _haste(self, node: Node, action: int) -> int:
        """Moves that stay put come first, since the others leave them behind."""
        return -self._arrivals.get((node[1], action), Counter())[node[1]]

    def _ways_on(self, node: Node) -> Iterator[tuple[int, Node, float]]:
        states, place = node
        for action in self._actions:
            arrivals = self._own_arrivals.get((node, action))
            if arrivals is None or arrivals.total() < self._needed_per_task:
                arrivals = self._arrivals[place, action]
            for arrival, count in arrivals.items():
                survival = (self._survival.get((*at, arrival), 0) for at in enumerate(states))
                if (self._own_survival[node, action, arrival] or min(survival, default=0)) >= 0:
                    yield action, self._after(node, action, arrival), arrivals.total() / count

    def _after(self, node: Node, action: int, arrival: int) -> Node:
        pairs = zip(self._machines, node[0], strict=True)
        return tuple(self._atlas.follow(*pair, action, arrival) for pair in pairs), arrival


RESETS_PER_START = 8
"""Resets in a row with nothing to try, for each known start, after which none is expected."""
LEAST_STEPS = 400
MAX_FRUITLESS_STEPS = 2_000
BRIEF_STEPS, BRIEF_PLACES = 20_000, 1_000
_LEAST_NEW = 0.9
_FREE_WORK, _WORK_PER_STEP = 2_000_000, 100
_OPENING_STEPS, _TEST_WALK_STEPS = 60, 200
_MOST_RESETS = 100
_ROUNDS_PER_DOUBLING = 8
_STEPS_IN_SHORT_ROUNDS = 4_000
"""Until then, the machines are revised after nearly every walk."""


class SystematicExplorer:
    def __init__(
        self,
        env: gym.Env[Any, Any],
        horizon: int,
        settings: PlanOptions,
        rng: np.random.Generator,
        *,
        may_give_up: bool = False,
    ) -> None:
        """A `brief` survey is given up on an environment that is random, continuous or large."""
        assert isinstance(env.action_space, gym.spaces.Discrete)
        self.first_action, self.action_count = int(env.action_space.start), int(env.action_space.n)
        self.layouts = layout_for(env.observation_space), layout_for(env.action_space)
        self.atlas = TransitionLog()
        self.rollouts: list[Rollout] = []
        self.steps = 0
        """Taken in the environment, so not those that were recalled."""
        self.reused_steps = 0
        self.is_random = False
        self._env, self._horizon, self._settings, self.rng = env, horizon, settings, rng
        self.max_steps = min(settings.max_steps, BRIEF_STEPS) if may_give_up else settings.max_steps
        self._brief = may_give_up
        self._starts: set[int] = set()
        self._fruitless = self._work = 0

    @property
    def is_deterministic(self) -> bool:
        """Whether one policy gave one episode, as far as the walks show."""
        return not self.is_random and len(self._starts) == 1

    @property
    def is_out_of_steps(self) -> bool:
        return self.steps >= self.max_steps

    @property
    def is_given_up(self) -> bool:
        is_large = self.is_out_of_steps or len(self.atlas.rows) > BRIEF_PLACES
        return self._brief and (self.is_random or is_large)

    def explore_until_repeats(self) -> None:
        """Walk until observations repeat, before any expert is troubled with them."""
        while len(self.atlas.rows) >= _LEAST_NEW * sum(
            map(len, self.atlas.trails)
        ) and self.explore([]):
            pass

    def reuse(self, walks: Sequence[Rollout]) -> None:
        """Take in an earlier survey's walks, if one of them still plays out as it did.

        The environment's code may have changed, or hand out other types than those of its space.
        """
        if not walks:
            return
        stored = sorted(walks, key=lambda walk: walk.steps)[len(walks) * 3 // 4]
        again = Rollout.begin(self._env, stored.seed)
        while not again.ended and again.steps < stored.steps:
            again.step(self._env, stored.episode.actions[again.steps])
        self.steps += again.steps
        if repr(again.episode.observations) != repr(stored.episode.observations):
            return
        self._take_in(walks)
        self.reused_steps += sum(walk.steps for walk in walks)

    def adopt(self, walks: Sequence[Rollout]) -> list[Rollout]:
        """Take in new walks, as many of them as the budget allows, and give those."""
        totals = self.steps + np.cumsum([walk.steps for walk in walks])
        walks = [walk for walk, total in zip(walks, totals, strict=True) if total < self.max_steps]
        self._take_in(walks)
        self.steps += sum(walk.steps for walk in walks)
        self._fruitless = 0
        return walks

    def enter(self, walk: Rollout, atlas: TransitionLog) -> None:
        """Write a finished walk into this survey's atlas, or into a copy of it."""
        first, *later = map(atlas.place, walk.rows(self.layouts)[0])
        atlas.begin(first)
        for action, place in zip(walk.episode.actions, later, strict=True):
            atlas.extend(action - self.first_action, place, terminated=walk.terminated)

    def probe(self, start: np.ndarray, actions: Sequence[int]) -> Rollout:
        """Take these actions on a fresh seed, from the observation `start` if a reset gives it.

        The survey neither keeps nor counts the walk.
        """
        for _ in range(min(RESETS_PER_START * len(self._starts), _MOST_RESETS)):
            walk = Rollout.begin(self._env, new_seed(self.rng))
            if np.array_equal(self.layouts[0].row(walk.episode.observations[0]), start):
                break
        while not walk.ended and walk.steps < len(actions):
            walk.step(self._env, self.first_action + actions[walk.steps])
        return walk

    def explore(
        self, machines: Sequence[TaskMachine], *, thorough: bool = False, noisy: bool = False
    ) -> list[Rollout]:
        """One more round of walks, or none if the survey is complete under these machines."""
        known = len(self.rollouts)
        frontier = Frontier(
            self.atlas,
            machines,
            self.action_count,
            self._settings.samples,
            thorough=thorough,
            noisy=noisy,
        )
        self.is_random = frontier.is_random or noisy
        self._round(frontier)
        # A few unlucky slips can make a random world look small and sure.
        if len(self.rollouts) == known and self.steps + self.reused_steps < LEAST_STEPS:
            frontier.doubt()
            self._round(frontier)
        return self.rollouts[known:]

    def random_rollouts(self, steps: int) -> list[Rollout]:
        """For testing, so the survey neither keeps nor counts them.

        Every other one first repeats the opening of a surveyed walk, or few would meet a switch.
        """
        walks: list[Rollout] = []
        while steps > 0:
            route = ActionSequence(new_seed(self.rng))
            if self.rollouts and len(walks) % 2:
                earlier = self.rollouts[self.rng.integers(len(self.rollouts))]
                route = ActionSequence(earlier.seed, earlier.episode.actions[:_OPENING_STEPS])
            walks.append(walk := Rollout.begin(self._env, route.seed))
            while not walk.ended and walk.steps < min(steps, _TEST_WALK_STEPS):
                chance = self.first_action + int(self.rng.integers(self.action_count))
                on_route = walk.steps < len(route.actions)
                walk.step(self._env, route.actions[walk.steps] if on_route else chance)
            steps -= walk.steps
        return walks

    def _round(self, frontier: Frontier) -> None:
        idle, done = 0, set()
        share = 50 if self.steps < _STEPS_IN_SHORT_ROUNDS else _ROUNDS_PER_DOUBLING
        until = min(self.steps + self.steps // share + 1, self.max_steps)
        while (
            self.steps < until
            and not self.is_given_up
            and idle <= RESETS_PER_START * len(self._starts)
            and self._fruitless < MAX_FRUITLESS_STEPS + self._horizon
        ):
            walk = Rollout.begin(self._env, new_seed(self.rng))
            place = self._place(walk)
            node = frontier.start(place)
            route = {} if node in done else self._route(frontier, node, self._horizon)
            if place not in self._starts:
                route = route or {node: 0}
            if route:
                self._keep(walk, place)
                self._walk(walk, frontier, node, route)
            else:
                done.add(node)
            idle = 0 if route else idle + 1

    def _take_in(self, walks: Sequence[Rollout]) -> None:
        for walk in walks:
            self.enter(walk, self.atlas)
            self.rollouts.append(walk)
            self._starts.add(self.atlas.trails[-1][0][1])

    def _keep(self, walk: Rollout, start: int) -> None:
        self.rollouts.append(walk)
        self._starts.add(start)
        self.atlas.begin(start)

    def _walk(self, walk: Rollout, frontier: Frontier, node: Node, route: dict[Node, int]) -> None:
        while route and not (self.is_out_of_steps or self.is_given_up):
            action = route.pop(node)
            self._fruitless = 0 if frontier.is_wanted(node, action) else self._fruitless + 1
            walk.step(self._env, self.first_action + action)
            self.steps += 1
            place = self._place(walk)
            self.atlas.extend(action, place, terminated=walk.terminated)
            node = frontier.record(node, action, place, walk.terminated)
            if walk.ended:
                return
            if node not in route:
                route = self._route(frontier, node, self._horizon - walk.steps)

    def _route(self, frontier: Frontier, node: Node, steps: int) -> dict[Node, int]:
        """Where moves have dozens of outcomes, searching at every step would take hours."""
        if self.is_random and self._work > _FREE_WORK + _WORK_PER_STEP * self.steps:
            actions = self.rng.permutation(self.action_count).tolist()
            return {node: max(actions, key=partial(frontier.is_wanted, node))}
        before, route = frontier.work, frontier.route(node, steps)
        self._work += frontier.work - before
        return route

    def _place(self, walk: Rollout) -> int:
        return self.atlas.place(self.layouts[0].row(walk.episode.observations[-1]))
