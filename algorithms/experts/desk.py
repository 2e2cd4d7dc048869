"""An expert at work on its own copy of the environment: collect episodes, then judge them."""

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from ..control.routes import Route, Routes, new_seed
from ..layout import Layout
from .batch import SimilarityBatch
from .expert import Episode, Expert, shuffled_groups

MIN_EPISODES = 16
"""A task that is set at the reset shows only between episodes."""


@dataclass(frozen=True)
class Walk:
    """A collected episode, with the seed that repeats it and its values as rows."""

    seed: int
    episode: Episode
    observations: np.ndarray
    actions: np.ndarray


class Desk:
    def __init__(self, expert: Expert, env: gym.Env[Any, Any], rng: np.random.Generator) -> None:
        self._expert, self._env, self._rng = expert, env, rng
        self._observations = Layout.of(env.observation_space)
        self._actions = Layout.of(env.action_space)
        self._routes = Routes()
        env.action_space.seed(new_seed(rng))

    def collect(self, steps: int, *, explore: bool = False) -> list[Walk]:
        """Random walks. With `explore`, every other one first follows a route to a rare task."""
        walks: list[Walk] = []
        while steps > 0 or len(walks) < MIN_EPISODES:
            returning = explore and len(self._routes) > 0 and len(walks) % 2 == 1
            route = self._routes.draw(self._rng) if returning else Route(new_seed(self._rng))
            walks.append(self._walk(route))
            steps -= len(walks[-1].observations)
        return walks

    def judge(self, walks: list[Walk]) -> SimilarityBatch:
        tasks: list[Hashable] = []
        for walk in walks:
            route = Route(walk.seed, list(walk.episode.actions))
            judged = self._expert.tasks(walk.episode)
            self._routes.add(route, judged, list(walk.observations))
            tasks += judged
        return SimilarityBatch(
            observations=np.concatenate([walk.observations for walk in walks]),
            actions=np.concatenate([walk.actions for walk in walks]),
            groups=shuffled_groups(tasks, self._rng),
            lengths=np.array([len(walk.observations) for walk in walks]),
        )

    def _walk(self, route: Route) -> Walk:
        # Copied, because an environment may hand out one array or dict and keep changing it.
        observation, info = deepcopy(self._env.reset(seed=route.seed))
        episode = Episode([observation], [], [info])
        ended = False
        while not ended:
            time = len(episode.actions)
            on_route = time < len(route.actions)
            action = route.actions[time] if on_route else self._env.action_space.sample()
            observation, _, terminated, truncated, info = self._env.step(action)
            episode.observations.append(deepcopy(observation))
            episode.actions.append(action)
            episode.infos.append(deepcopy(info))
            ended = terminated or truncated
        actions = np.pad(self._actions.rows(episode.actions), ((1, 0), (0, 0)))
        return Walk(route.seed, episode, self._observations.rows(episode.observations), actions)
