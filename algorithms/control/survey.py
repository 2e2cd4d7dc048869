"""Walking an environment with discrete observations until nothing is left to try."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..experts.episode import Walk
from ..layout import Layout
from .atlas import Atlas, Machine
from .frontier import Frontier, Node
from .routes import Route, new_seed
from .settings import PlanSettings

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


class Survey:
    def __init__(
        self,
        env: gym.Env[Any, Any],
        horizon: int,
        settings: PlanSettings,
        rng: np.random.Generator,
        *,
        brief: bool = False,
    ) -> None:
        """A `brief` survey is given up on an environment that is random, continuous or large."""
        assert isinstance(env.action_space, gym.spaces.Discrete)
        self.first_action, self.action_count = int(env.action_space.start), int(env.action_space.n)
        self.layouts = Layout.of(env.observation_space), Layout.of(env.action_space)
        self.atlas = Atlas()
        self.walks: list[Walk] = []
        self.steps = 0
        """Taken in the environment, so not those that were recalled."""
        self.recalled_steps = 0
        self.is_random = False
        self._env, self._horizon, self._settings, self.rng = env, horizon, settings, rng
        self.max_steps = min(settings.max_steps, BRIEF_STEPS) if brief else settings.max_steps
        self._brief = brief
        self._starts: set[int] = set()
        self._fruitless = self._work = 0

    @property
    def always_repeats(self) -> bool:
        """Whether one policy gave one episode, as far as the walks show."""
        return not self.is_random and len(self._starts) == 1

    @property
    def is_cut_short(self) -> bool:
        return self.steps >= self.max_steps

    @property
    def is_given_up(self) -> bool:
        is_large = self.is_cut_short or len(self.atlas.rows) > BRIEF_PLACES
        return self._brief and (self.is_random or is_large)

    def begin(self) -> None:
        """Walk until observations repeat, before any expert is troubled with them."""
        while len(self.atlas.rows) >= _LEAST_NEW * sum(
            map(len, self.atlas.trails)
        ) and self.explore([]):
            pass

    def recall(self, walks: Sequence[Walk]) -> None:
        """Take in an earlier survey's walks, if one of them still plays out as it did.

        The environment's code may have changed, or hand out other types than those of its space.
        """
        if not walks:
            return
        stored = sorted(walks, key=lambda walk: walk.steps)[len(walks) * 3 // 4]
        again = Walk.begin(self._env, stored.seed)
        while not again.ended and again.steps < stored.steps:
            again.step(self._env, stored.episode.actions[again.steps])
        self.steps += again.steps
        if repr(again.episode.observations) != repr(stored.episode.observations):
            return
        self._take_in(walks)
        self.recalled_steps += sum(walk.steps for walk in walks)

    def adopt(self, walks: Sequence[Walk]) -> list[Walk]:
        """Take in new walks, as many of them as the budget allows, and give those."""
        totals = self.steps + np.cumsum([walk.steps for walk in walks])
        walks = [walk for walk, total in zip(walks, totals, strict=True) if total < self.max_steps]
        self._take_in(walks)
        self.steps += sum(walk.steps for walk in walks)
        self._fruitless = 0
        return walks

    def enter(self, walk: Walk, atlas: Atlas) -> None:
        """Write a finished walk into this survey's atlas, or into a copy of it."""
        first, *later = map(atlas.place, walk.rows(self.layouts)[0])
        atlas.begin(first)
        for action, place in zip(walk.episode.actions, later, strict=True):
            atlas.extend(action - self.first_action, place, terminated=walk.terminated)

    def probe(self, start: np.ndarray, actions: Sequence[int]) -> Walk:
        """Take these actions on a fresh seed, from the observation `start` if a reset gives it.

        The survey neither keeps nor counts the walk.
        """
        for _ in range(min(RESETS_PER_START * len(self._starts), _MOST_RESETS)):
            walk = Walk.begin(self._env, new_seed(self.rng))
            if np.array_equal(self.layouts[0].row(walk.episode.observations[0]), start):
                break
        while not walk.ended and walk.steps < len(actions):
            walk.step(self._env, self.first_action + actions[walk.steps])
        return walk

    def explore(
        self, machines: Sequence[Machine], *, thorough: bool = False, noisy: bool = False
    ) -> list[Walk]:
        """One more round of walks, or none if the survey is complete under these machines."""
        known = len(self.walks)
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
        if len(self.walks) == known and self.steps + self.recalled_steps < LEAST_STEPS:
            frontier.doubt()
            self._round(frontier)
        return self.walks[known:]

    def random_walks(self, steps: int) -> list[Walk]:
        """For testing, so the survey neither keeps nor counts them.

        Every other one first repeats the opening of a surveyed walk, or few would meet a switch.
        """
        walks: list[Walk] = []
        while steps > 0:
            route = Route(new_seed(self.rng))
            if self.walks and len(walks) % 2:
                earlier = self.walks[self.rng.integers(len(self.walks))]
                route = Route(earlier.seed, earlier.episode.actions[:_OPENING_STEPS])
            walks.append(walk := Walk.begin(self._env, route.seed))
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
            walk = Walk.begin(self._env, new_seed(self.rng))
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

    def _take_in(self, walks: Sequence[Walk]) -> None:
        for walk in walks:
            self.enter(walk, self.atlas)
            self.walks.append(walk)
            self._starts.add(self.atlas.trails[-1][0][1])

    def _keep(self, walk: Walk, start: int) -> None:
        self.walks.append(walk)
        self._starts.add(start)
        self.atlas.begin(start)

    def _walk(self, walk: Walk, frontier: Frontier, node: Node, route: dict[Node, int]) -> None:
        while route and not (self.is_cut_short or self.is_given_up):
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

    def _place(self, walk: Walk) -> int:
        return self.atlas.place(self.layouts[0].row(walk.episode.observations[-1]))
