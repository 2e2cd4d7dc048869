"""Exploring: Go-Explore's archive, count-based actions, and collecting DQN's steps with them.

As in Go-Explore (Ecoffet et al., 2021), the archive keeps the shortest known way to each cell,
which here is an observation under a task. An explorer returns to a rare cell and goes on from
there. An environment that does not repeat under a seed ends up elsewhere, which costs only steps.

DQN's steps come from several environments at once. Half of the environments act epsilon-greedily,
and the others explore by counts. Both kinds start some of their episodes by returning to a rare
cell of a shared Go-Explore archive.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from ..episodes import new_seed
from .replay import ReplayBatch

MAX_CELLS_PER_TASK = 1_024
_COUNTERS = 2**20


@dataclass(frozen=True)
class ActionSequence:
    """A reset seed and the actions to take after it."""

    seed: int
    actions: Sequence[Any] = ()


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


NUM_ENVS = 16
EPSILONS = np.geomspace(0.6, 0.02, NUM_ENVS // 2)
"""One per epsilon-greedy environment, as in Ape-X (Horgan et al., 2018): there is no schedule."""
GREEDY_ARCHIVE_SHARE, COUNT_BASED_ARCHIVE_SHARE = 0.3, 0.9
"""The share of each kind's episodes that start with a sequence from the archive."""
COUNT_BASED_STEPS = 32
"""Count-based steps after such a sequence. A longer sequence is followed by as many as it has."""


class TaskAwareEnv(Protocol):
    """An environment as a policy sees it: flat float32 observations, and a task number."""

    observation_space: Any
    action_space: Any

    @property
    def task(self) -> int: ...
    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, Any]: ...
    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, Any]: ...
    def close(self) -> None: ...


GreedyPolicy = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps observations and memories, one row each, to actions counted from 0 and the next memories."""
RewardFetcher = Callable[[Sequence[TaskAwareEnv]], list[np.ndarray]]
"""Asks an expert for each environment's rewards, for its steps since the last call."""


class ParallelExplorer:
    """Steps all environments together. Their first episodes are the `warm_start` sequences."""

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        memory_size: int,
        rng: np.random.Generator,
        warm_start: Sequence[ActionSequence] = (),
    ) -> None:
        self.archive, self.rng = GoExploreArchive(), rng
        self.count_based = CountBasedExplorer(int(envs[0].action_space.n), rng)
        self.warm_start = sorted(warm_start, key=lambda sequence: len(sequence.actions))
        """The sequences that no environment has taken yet. The longest is taken first."""
        pairs = zip_longest(envs, EPSILONS[: len(envs)])
        self._runners = [_EpisodeRunner(self, env, epsilon) for env, epsilon in pairs]
        self._memories = np.zeros((len(envs), memory_size), dtype=np.float32)

    def step(self, greedy: GreedyPolicy) -> ReplayBatch:
        """Take one step in every environment, and return those steps: (envs, ...) in each field."""
        observations = np.array([runner.observations[-1] for runner in self._runners])
        greedy_actions, next_memories = greedy(observations, self._memories)
        rows = map(_EpisodeRunner.step, self._runners, greedy_actions.tolist())
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        steps = ReplayBatch._make([*columns, self._memories, next_memories])
        self._memories = next_memories * ~steps.ended[:, None]
        return steps


class _EpisodeRunner:
    """Plays episodes in one environment. Each one follows a prefix of actions, then chooses freely.

    With an `epsilon` it chooses epsilon-greedily, and with None by counts.
    """

    def __init__(self, shared: ParallelExplorer, env: TaskAwareEnv, epsilon: float | None) -> None:
        self._shared, self._rng, self._env, self._epsilon = shared, shared.rng, env, epsilon
        self._first_action = int(env.action_space.start)
        self._reset()

    def step(self, greedy_action: int) -> tuple[Any, ...]:
        """Take one step, and return it as a row of `ReplayBatch` without the memories."""
        time, prefix = len(self._actions), self._prefix.actions
        action = prefix[time] if time < len(prefix) else self._choose(greedy_action)
        observation, reward, terminated, truncated, _ = self._env.step(self._first_action + action)
        self._actions.append(action)
        self.observations.append(observation)
        self._tasks.append(self._env.task)
        ended = terminated or truncated or self._stops_early()
        previous, tasks = self.observations[-2], self._tasks[-2:]
        if ended:
            episode = ActionSequence(self._prefix.seed, self._actions)
            self._shared.archive.add(episode, self._tasks, self.observations)
            self._reset()
        return previous, action, reward, observation, terminated, ended, *tasks

    def _choose(self, greedy_action: int) -> int:
        if self._epsilon is None:
            return self._shared.count_based.choose(self.observations[-1], self._actions[-1:])
        is_random = self._rng.random() < self._epsilon
        return int(self._rng.integers(self._env.action_space.n)) if is_random else greedy_action

    def _stops_early(self) -> bool:
        """A warm start ends with its prefix, and a count-based episode soon after its prefix."""
        steps, prefix = len(self._actions), len(self._prefix.actions)
        if self._is_warm_start and steps == prefix:
            return True
        return self._epsilon is None and steps >= prefix + max(COUNT_BASED_STEPS, prefix)

    def _reset(self) -> None:
        archive, warm_start = self._shared.archive, self._shared.warm_start
        share = COUNT_BASED_ARCHIVE_SHARE if self._epsilon is None else GREEDY_ARCHIVE_SHARE
        self._is_warm_start = bool(warm_start)
        if warm_start:
            self._prefix = warm_start.pop()
        elif len(archive) > 0 and self._rng.random() < share:
            self._prefix = archive.draw(self._rng)
        else:
            self._prefix = ActionSequence(new_seed(self._rng))
        self._actions: list[int] = []
        self.observations = [self._env.reset(seed=self._prefix.seed)[0]]
        self._tasks = [self._env.task]
