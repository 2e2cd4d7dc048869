"""Short ways back to rarely seen tasks, so that exploring can go on from there.

A route is a reset seed and the actions taken after it, as in Go-Explore (Ecoffet et al., 2021).
An environment that does not repeat under a seed ends up elsewhere, which costs only the steps.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

PLACES_PER_TASK = 1_024


@dataclass(frozen=True)
class Route:
    seed: int
    actions: Sequence[Any] = ()


@dataclass(slots=True)
class _Place:
    episode: Route
    trail: Sequence[Hashable]
    """The task and observation before each of the episode's actions."""
    length: int
    visits: int = 0

    def route(self, *, without_loops: bool) -> Route:
        times: Sequence[int] = range(self.length)
        if without_loops:
            last_visit = {place: time for time, place in enumerate(self.trail[: self.length + 1])}
            times = [last_visit[self.trail[0]]]
            while times[-1] < self.length:
                times.append(last_visit[self.trail[times[-1] + 1]])
            times.pop()
        return Route(self.episode.seed, [self.episode.actions[time] for time in times])


class Routes:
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

    def add(self, episode: Route, tasks: Sequence[Hashable], rows: Sequence[np.ndarray]) -> None:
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

    def draw(self, rng: np.random.Generator) -> Route:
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
