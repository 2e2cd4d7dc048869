"""Exploring environments side by side, to fill the replay."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from .replay import Steps
from .routes import Route, Routes, new_seed

ENVS = 16
EPSILONS = np.geomspace(1, 0.02, ENVS)
"""One for each environment, as in Ape-X (Horgan et al., 2018), so no schedule needs tuning."""
MAX_REPEATS = 8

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


class Explorer:
    """Epsilon-greedy episodes, half of which first follow a route to a rarely seen place."""

    def __init__(self, envs: Sequence[View], memory_size: int, rng: np.random.Generator) -> None:
        self.routes = Routes()
        pairs = zip(envs, EPSILONS, strict=True)
        self._walkers = [_Walker(env, epsilon, self.routes, rng) for env, epsilon in pairs]
        self._memories = np.zeros((len(envs), memory_size), dtype=np.float32)

    def step(self, greedy: Greedy) -> Steps:
        observations = np.array([walker.rows[-1] for walker in self._walkers])
        tasks = np.array([walker.tasks[-1] for walker in self._walkers])
        best, next_memories = greedy(observations, self._memories)
        taken = map(_Walker.step, self._walkers, best.tolist())
        actions, rewards, following, terminated, ended = map(np.array, zip(*taken, strict=True))
        memories, self._memories = self._memories, next_memories * ~ended[:, None]
        return Steps(
            observations, actions, rewards, following, terminated, ended, tasks, memories, next_memories
        )


class _Walker:
    def __init__(self, env: View, epsilon: float, routes: Routes, rng: np.random.Generator) -> None:
        self._env, self._epsilon, self._routes, self._rng = env, epsilon, routes, rng
        self._first_action = int(env.action_space.start)
        self._restart()

    def step(self, best: int) -> tuple[int, float, np.ndarray, bool, bool]:
        if not self._planned and self._rng.random() < self._epsilon:
            # Repeats carry a random walk further (Dabney et al., 2021).
            repeats = min(self._rng.zipf(2.5), MAX_REPEATS)
            self._planned = [int(self._rng.integers(self._env.action_space.n))] * repeats
        action = self._planned.pop() if self._planned else best
        row, reward, terminated, truncated, _ = self._env.step(self._first_action + action)
        self._actions.append(action)
        self.rows.append(row)
        self.tasks.append(self._env.task)
        if terminated or truncated:
            self._routes.add(Route(self._seed, self._actions), self.tasks, self.rows)
            self._restart()
        return action, reward, row, terminated, terminated or truncated

    def _restart(self) -> None:
        returning = len(self._routes) > 0 and self._rng.random() < 0.5
        route = self._routes.draw(self._rng) if returning else Route(new_seed(self._rng))
        self._seed, self._planned = route.seed, list(reversed(route.actions))
        self._actions: list[int] = []
        self.rows = [self._env.reset(seed=route.seed)[0]]
        self.tasks = [self._env.task]
