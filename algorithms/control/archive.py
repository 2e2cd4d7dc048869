"""Exploring without a policy: Go-Explore's archive, and count-based choice of actions.

As in Go-Explore (Ecoffet et al., 2021), the archive keeps the shortest known way to each cell,
which here is an observation under a task. An explorer returns to a rare cell and goes on from
there. An environment that does not repeat under a seed ends up elsewhere, which costs only steps.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import numpy as np

MAX_CELLS_PER_TASK = 1_024
_COUNTERS = 2**20


@dataclass(frozen=True)
class ActionSequence:
    """A reset seed and the actions to take after it."""

    seed: int
    actions: Sequence[Any] = ()


def new_seed(rng: np.random.Generator) -> int:
    """Draw a seed for an environment's reset."""
    return int(rng.integers(2**31))


@dataclass(slots=True)
class _ArchiveEntry:
    """The episode that reached a cell soonest, which it did after `length` actions."""

    episode: ActionSequence
    cells: Sequence[Hashable]
    """The episode's cell before each of its actions."""
    length: int
    visits: int = 0

    def prefix(self, *, without_loops: bool) -> ActionSequence:
        """Return the actions up to the cell, or only those outside loops back to an earlier one."""
        times: Sequence[int] = range(self.length)
        if without_loops:
            last_visit = {cell: time for time, cell in enumerate(self.cells[: self.length + 1])}
            times = [last_visit[self.cells[0]]]
            while times[-1] < self.length:
                times.append(last_visit[self.cells[times[-1] + 1]])
            times.pop()
        return ActionSequence(self.episode.seed, [self.episode.actions[time] for time in times])


class GoExploreArchive:
    """The shortest known action sequence to each observation under each task."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, dict[int, _ArchiveEntry]] = defaultdict(dict)
        """By task, and then by the observation's checksum."""
        self._steps: Counter[Hashable] = Counter()

    def __len__(self) -> int:
        """Return the number of tasks that have been reached."""
        return len(self._entries)

    @property
    def cell_count(self) -> int:
        return sum(map(len, self._entries.values()))

    def add(
        self, episode: ActionSequence, tasks: Sequence[Hashable], rows: Sequence[np.ndarray]
    ) -> None:
        """Record the task and the flat observation before each action, unless the task is None."""
        cells = [(tasks[time], crc32(rows[time].data)) for time in range(len(episode.actions))]
        for length, (task, checksum) in enumerate(cells):
            if task is None:
                continue
            self._steps[task] += 1
            entries = self._entries[task]
            entry = entries.setdefault(checksum, _ArchiveEntry(episode, cells, length))
            entry.visits += 1
            if length < entry.length:
                entry.episode, entry.cells, entry.length = episode, cells, length
            # Observations that never repeat would otherwise fill the memory.
            if len(entries) > MAX_CELLS_PER_TASK:
                nearest = sorted(entries.items(), key=lambda item: item[1].length)
                self._entries[task] = dict(nearest[: MAX_CELLS_PER_TASK // 2])

    def draw(self, rng: np.random.Generator) -> ActionSequence:
        """Draw the way to a cell, favouring rare tasks and then rare observations."""
        tasks = list(self._entries)
        task = tasks[_favour_rare([self._steps[task] for task in tasks], rng)]
        entries = list(self._entries[task].values())
        entry = entries[_favour_rare([entry.visits for entry in entries], rng)]
        entry.visits += 1
        # Cutting loops may miss the cell in a random environment, so only half of the draws do.
        return entry.prefix(without_loops=rng.random() < 0.5)


def _favour_rare(counts: list[int], rng: np.random.Generator) -> int:
    """Draw an index with a probability proportional to 1 / sqrt(count)."""
    weights = np.array(counts) ** -0.5
    return int(rng.choice(len(counts), p=weights / weights.sum()))


class CountBasedExplorer:
    """Chooses the action tried least after an observation, which explores faster than chance."""

    def __init__(self, action_count: int, rng: np.random.Generator) -> None:
        self._counts = np.zeros((_COUNTERS // action_count, action_count), np.int32)
        """A hash table of fixed size, in which observations may share a row."""
        self._rng = rng

    def choose(self, row: np.ndarray, last: list[int]) -> int:
        """Return an action, counted from 0. `last` holds the previous one, or none at a reset."""
        counts = self._counts[crc32(row.data) % len(self._counts)]
        ranks = counts + self._rng.random(len(counts)) / 2
        # Among equals it tends to repeat its action, which carries it further than a random walk.
        ranks[last] -= 0.15
        action = int(ranks.argmin())
        counts[action] += 1
        return action
