"""Exploring environments side by side, to fill the replay."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from .replay import ReplayBatch

# Short ways back to rarely seen tasks, so that exploring can go on from there.
#
# A route is a reset seed and the actions taken after it, as in Go-Explore (Ecoffet et al., 2021).
# An environment that does not repeat under a seed ends up elsewhere, which costs only the steps.

PLACES_PER_TASK = 1_024


@dataclass(frozen=True)
class ActionSequence:
    seed: int
    actions: Sequence[Any] = ()


@dataclass(slots=True)
class _Place:
    episode: ActionSequence
    trail: Sequence[Hashable]
    """The task and observation before each of the episode's actions."""
    length: int
    visits: int = 0

    def route(self, *, without_loops: bool) -> ActionSequence:
        times: Sequence[int] = range(self.length)
        if without_loops:
            last_visit = {place: time for time, place in enumerate(self.trail[: self.length + 1])}
            times = [last_visit[self.trail[0]]]
            while times[-1] < self.length:
                times.append(last_visit[self.trail[times[-1] + 1]])
            times.pop()
        return ActionSequence(self.episode.seed, [self.episode.actions[time] for time in times])


class GoExploreArchive:
    """The shortest known route to each observation under each task."""

    def __init__(self) -> None:
        self._places: dict[Hashable, dict[int, _Place]] = defaultdict(dict)
        self._steps: Counter[Hashable] = Counter()

    def __len__(self) -> int:
        """The number of tasks that a route leads to."""
        return len(self._places)

    @property
    def place_count(self) -> int:
        return sum(map(len, self._places.values()))

    def add(
        self, episode: ActionSequence, tasks: Sequence[Hashable], rows: Sequence[np.ndarray]
    ) -> None:
        """Note the task and observation before each action. A task of None is passed over."""
        trail = [(tasks[time], crc32(rows[time].data)) for time in range(len(episode.actions))]
        for length, (task, seen) in enumerate(trail):
            if task is None:
                continue
            self._steps[task] += 1
            places = self._places[task]
            place = places.setdefault(seen, _Place(episode, trail, length))
            place.visits += 1
            if length < place.length:
                place.episode, place.trail, place.length = episode, trail, length
            # Observations that never repeat would otherwise fill the memory.
            if len(places) > PLACES_PER_TASK:
                nearest = sorted(places.items(), key=lambda item: item[1].length)
                self._places[task] = dict(nearest[: PLACES_PER_TASK // 2])

    def draw(self, rng: np.random.Generator) -> ActionSequence:
        """A route to a rare observation under a rare task."""
        tasks = list(self._places)
        task = tasks[_favour_rare([self._steps[task] for task in tasks], rng)]
        places = list(self._places[task].values())
        place = places[_favour_rare([place.visits for place in places], rng)]
        place.visits += 1
        # Cutting loops may lead astray where chance plays a part, so only half of the draws do.
        return place.route(without_loops=rng.random() < 0.5)


def _favour_rare(counts: list[int], rng: np.random.Generator) -> int:
    weights = np.array(counts) ** -0.5
    return int(rng.choice(len(counts), p=weights / weights.sum()))


def new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))


# Choosing the action that has been tried least, which covers ground sooner than chance does.

_COUNTERS = 2**20


class CountBasedExplorer:
    def __init__(self, action_count: int, rng: np.random.Generator) -> None:
        self._tries = np.zeros((_COUNTERS // action_count, action_count), np.int32)
        self._rng = rng

    def choose(self, row: np.ndarray, last: list[int]) -> int:
        """Actions count from 0. `last` holds the one before, unless the episode has just begun."""
        tries = self._tries[crc32(row.data) % len(self._tries)]
        ranks = tries + self._rng.random(len(tries)) / 2
        # Among equals it tends to keep going, which carries it further than a random walk.
        ranks[last] -= 0.15
        action = int(ranks.argmin())
        tries[action] += 1
        return action


NUM_ENVS = 16
EPSILONS = np.geomspace(0.6, 0.02, NUM_ENVS // 2)
"""One for each player, as in Ape-X (Horgan et al., 2018), so no schedule needs tuning."""
SCOUTING_STEPS = 32
"""How far a scout goes past its route's end, or as far as the route is long."""

Greedy = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Observations and memories, one row each -> actions counted from 0, and the next memories."""


class TaskAwareEnv(Protocol):
    """An environment as a policy sees it: flat float32 observations, and a task number."""

    observation_space: Any
    action_space: Any

    @property
    def task(self) -> int: ...
    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, Any]: ...
    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, Any]: ...
    def close(self) -> None: ...


RewardFetcher = Callable[[Sequence[TaskAwareEnv]], list[np.ndarray]]
"""Where an expert pays: each view's rewards for its steps since the last call."""


class Explorer:
    """Half of the environments play epsilon-greedily, and the others scout.

    Before that, they share out the walks of the `tour`.
    """

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        memory_size: int,
        rng: np.random.Generator,
        tour: Sequence[ActionSequence] = (),
    ) -> None:
        untaken = sorted(tour, key=lambda route: len(route.actions))
        self.routes = GoExploreArchive()
        tries = CountBasedExplorer(int(envs[0].action_space.n), rng)
        pairs = zip(envs, EPSILONS, strict=False)
        self._walkers: list[_Walker] = [
            *(_Player(env, self.routes, untaken, rng, epsilon) for env, epsilon in pairs),
            *(_Scout(env, self.routes, untaken, rng, tries) for env in envs[len(EPSILONS) :]),
        ]
        self._memories = np.zeros((len(envs), memory_size), dtype=np.float32)

    def step(self, greedy: Greedy) -> ReplayBatch:
        observations = np.array([walker.rows[-1] for walker in self._walkers])
        best, next_memories = greedy(observations, self._memories)
        taken = map(_Walker.step, self._walkers, best.tolist())
        columns = [np.array(column) for column in zip(*taken, strict=True)]
        steps = ReplayBatch._make([*columns, self._memories, next_memories])
        self._memories = next_memories * ~steps.ended[:, None]
        return steps


class _Walker(ABC):
    """Some of its episodes first follow a route to a rarely seen place."""

    returning_share: float

    def __init__(
        self,
        env: TaskAwareEnv,
        routes: GoExploreArchive,
        tour: list[ActionSequence],
        rng: np.random.Generator,
    ) -> None:
        self._env, self._routes, self._tour, self._rng = env, routes, tour, rng
        self._first_action = int(env.action_space.start)
        self._restart()

    @abstractmethod
    def choose(self, best: int) -> int: ...

    def gives_up(self) -> bool:
        return False

    def step(self, best: int) -> tuple[Any, ...]:
        """One row of `ReplayBatch`, up to the memories."""
        time = len(self._actions)
        on_route = time < len(self._route.actions)
        action = self._route.actions[time] if on_route else self.choose(best)
        row, reward, terminated, truncated, _ = self._env.step(self._first_action + action)
        self._actions.append(action)
        self.rows.append(row)
        self._tasks.append(self._env.task)
        is_toured = self._is_touring and time + 1 == len(self._route.actions)
        ended = terminated or truncated or is_toured or self.gives_up()
        step = self.rows[-2], action, reward, row, terminated, ended, *self._tasks[-2:]
        if ended:
            self._routes.add(
                ActionSequence(self._route.seed, self._actions), self._tasks, self.rows
            )
            self._restart()
        return step

    def _restart(self) -> None:
        self._is_touring = bool(self._tour)
        if self._tour:
            self._route = self._tour.pop()
        elif len(self._routes) > 0 and self._rng.random() < self.returning_share:
            self._route = self._routes.draw(self._rng)
        else:
            self._route = ActionSequence(new_seed(self._rng))
        self._actions: list[int] = []
        self.rows = [self._env.reset(seed=self._route.seed)[0]]
        self._tasks = [self._env.task]


class _Player(_Walker):
    returning_share = 0.3

    def __init__(
        self,
        env: TaskAwareEnv,
        routes: GoExploreArchive,
        tour: list[ActionSequence],
        rng: np.random.Generator,
        epsilon: float,
    ) -> None:
        super().__init__(env, routes, tour, rng)
        self._epsilon = epsilon

    def choose(self, best: int) -> int:
        is_random = self._rng.random() < self._epsilon
        return int(self._rng.integers(self._env.action_space.n)) if is_random else best


class _Scout(_Walker):
    """Takes the action that scouts have tried least after the same observation."""

    returning_share = 0.9

    def __init__(
        self,
        env: TaskAwareEnv,
        routes: GoExploreArchive,
        tour: list[ActionSequence],
        rng: np.random.Generator,
        tries: CountBasedExplorer,
    ) -> None:
        super().__init__(env, routes, tour, rng)
        self._tries = tries

    def choose(self, best: int) -> int:
        return self._tries.choose(self.rows[-1], self._actions[-1:])

    def gives_up(self) -> bool:
        followed = len(self._route.actions)
        return len(self._actions) >= followed + max(SCOUTING_STEPS, followed)
