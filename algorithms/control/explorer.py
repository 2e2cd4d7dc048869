"""Exploring environments side by side, to fill the replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from .replay import Steps
from .routes import Route, Routes, new_seed
from .scouting import LeastTried

ENVS = 16
EPSILONS = np.geomspace(0.6, 0.02, ENVS // 2)
"""One for each player, as in Ape-X (Horgan et al., 2018), so no schedule needs tuning."""
SCOUTING_STEPS = 32
"""How far a scout goes past its route's end, or as far as the route is long."""

Greedy = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Observations and memories, one row each -> actions counted from 0, and the next memories."""


class View(Protocol):
    """An environment as a policy sees it: flat float32 observations, and a task number."""

    observation_space: Any
    action_space: Any

    @property
    def task(self) -> int: ...
    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, Any]: ...
    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, Any]: ...
    def close(self) -> None: ...


Settle = Callable[[Sequence[View]], list[np.ndarray]]
"""Where an expert pays: each view's rewards for its steps since the last call."""


class Explorer:
    """Half of the environments play epsilon-greedily, and the others scout.

    Before that, they share out the walks of the `tour`.
    """

    def __init__(
        self,
        envs: Sequence[View],
        memory_size: int,
        rng: np.random.Generator,
        tour: Sequence[Route] = (),
    ) -> None:
        untaken = sorted(tour, key=lambda route: len(route.actions))
        self.routes = Routes()
        tries = LeastTried(int(envs[0].action_space.n), rng)
        pairs = zip(envs, EPSILONS, strict=False)
        self._walkers: list[_Walker] = [
            *(_Player(env, self.routes, untaken, rng, epsilon) for env, epsilon in pairs),
            *(_Scout(env, self.routes, untaken, rng, tries) for env in envs[len(EPSILONS) :]),
        ]
        self._memories = np.zeros((len(envs), memory_size), dtype=np.float32)

    def step(self, greedy: Greedy) -> Steps:
        observations = np.array([walker.rows[-1] for walker in self._walkers])
        best, next_memories = greedy(observations, self._memories)
        taken = map(_Walker.step, self._walkers, best.tolist())
        columns = [np.array(column) for column in zip(*taken, strict=True)]
        steps = Steps._make([*columns, self._memories, next_memories])
        self._memories = next_memories * ~steps.ended[:, None]
        return steps


class _Walker(ABC):
    """Some of its episodes first follow a route to a rarely seen place."""

    returning_share: float

    def __init__(
        self, env: View, routes: Routes, tour: list[Route], rng: np.random.Generator
    ) -> None:
        self._env, self._routes, self._tour, self._rng = env, routes, tour, rng
        self._first_action = int(env.action_space.start)
        self._restart()

    @abstractmethod
    def choose(self, best: int) -> int: ...

    def gives_up(self) -> bool:
        return False

    def step(self, best: int) -> tuple[Any, ...]:
        """One row of `Steps`, up to the memories."""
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
            self._routes.add(Route(self._route.seed, self._actions), self._tasks, self.rows)
            self._restart()
        return step

    def _restart(self) -> None:
        self._is_touring = bool(self._tour)
        if self._tour:
            self._route = self._tour.pop()
        elif len(self._routes) > 0 and self._rng.random() < self.returning_share:
            self._route = self._routes.draw(self._rng)
        else:
            self._route = Route(new_seed(self._rng))
        self._actions: list[int] = []
        self.rows = [self._env.reset(seed=self._route.seed)[0]]
        self._tasks = [self._env.task]


class _Player(_Walker):
    returning_share = 0.3

    def __init__(
        self, env: View, routes: Routes, tour: list[Route], rng: np.random.Generator, epsilon: float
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
        env: View,
        routes: Routes,
        tour: list[Route],
        rng: np.random.Generator,
        tries: LeastTried,
    ) -> None:
        super().__init__(env, routes, tour, rng)
        self._tries = tries

    def choose(self, best: int) -> int:
        return self._tries.choose(self.rows[-1], self._actions[-1:])

    def gives_up(self) -> bool:
        followed = len(self._route.actions)
        return len(self._actions) >= followed + max(SCOUTING_STEPS, followed)
