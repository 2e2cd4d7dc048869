"""Exploring: Go-Explore's archive, count-based actions, and collecting a policy's steps with them.

As in Go-Explore (Ecoffet et al., 2021), the archive keeps the shortest known way to each cell,
which here is an observation under a task. An explorer returns to a rare cell and goes on from
there. An environment that does not repeat under a seed ends up elsewhere, which costs only steps.

`ParallelExplorer` steps several environments at once. Some follow the policy, and the others
explore by counts or at random. Both kinds start some of their episodes from one shared archive.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from zlib import crc32

import numpy as np
from gymnasium.spaces import Discrete

from ..actions import MASK_KEY, ActionMap
from ..episodes import announce, new_seed
from .replay import ReplayBatch

MAX_CELLS_PER_TASK = 1_024
_COUNTERS = 2**20
_COARSE_DIMENSIONS, _COARSE_WIDTH = 4, 0.75
"""A coarse cell is this many standard deviations wide, along each of that many directions."""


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
    """The shortest known action sequence to each observation under each task.

    If it `is_coarse`, as real-valued actions need, nearby observations count as one.
    """

    def __init__(self, *, is_coarse: bool = False) -> None:
        self._is_coarse = is_coarse
        self._projection: np.ndarray | None = None
        self._entries: dict[Hashable, dict[int, _ArchiveEntry]] = defaultdict(dict)
        """By task, and then by the observation's checksum."""
        self._steps: Counter[Hashable] = Counter()
        self._overflowed: set[Hashable] = set()

    def __len__(self) -> int:
        """Return the number of tasks that have been reached."""
        return len(self._entries)

    @property
    def cell_count(self) -> int:
        """A task that has overflowed counts as full, so that refilling it is no discovery."""
        sizes = (
            len(cells) for task, cells in self._entries.items() if task not in self._overflowed
        )
        return sum(sizes) + MAX_CELLS_PER_TASK * len(self._overflowed)

    def add(
        self, episode: ActionSequence, tasks: Sequence[Hashable], rows: Sequence[np.ndarray]
    ) -> None:
        """Record the task and the flat observation before each action, unless the task is None."""
        if self._is_coarse:
            rows = [*self._coarsened(np.array(rows, np.float32))]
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
                self._overflowed.add(task)

    def draw(self, rng: np.random.Generator) -> ActionSequence:
        """Draw the way to a cell, favouring rare tasks and then rare observations."""
        tasks = list(self._entries)
        task = tasks[_favour_rare([self._steps[task] for task in tasks], rng)]
        entries = list(self._entries[task].values())
        entry = entries[_favour_rare([entry.visits for entry in entries], rng)]
        entry.visits += 1
        # Cutting loops may miss the cell in a random environment, so only half of the draws do.
        return entry.prefix(without_loops=rng.random() < 0.5 and not self._is_coarse)

    def _coarsened(self, rows: np.ndarray) -> np.ndarray:
        """Round a few random projections of the rows. The first episode sets their scale."""
        if self._projection is None:
            spreads = rows.std(axis=0)
            directions = np.random.default_rng(0).normal(size=(len(spreads), _COARSE_DIMENSIONS))
            directions = np.linalg.qr(directions)[0] / np.where(spreads, spreads, np.inf)[:, None]
            self._projection = directions / (_COARSE_WIDTH * (rows @ directions).std(axis=0) + 1e-9)
        return np.floor(rows @ self._projection).astype(np.int64)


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

    def choose(self, row: np.ndarray, last: list[int], mask: np.ndarray | None = None) -> int:
        """Return an action, counted from 0. `last` holds the previous one, or none at a reset."""
        counts = self._counts[crc32(row.data) % len(self._counts)]
        ranks = counts + self._rng.random(len(counts)) / 2
        # Among equals it tends to repeat its action, which carries it further than a random walk.
        ranks[last] -= 0.15
        action = int((ranks if mask is None else np.where(mask, ranks, np.inf)).argmin())
        counts[action] += 1
        return action


NUM_ENVS = 16
POLICY_ARCHIVE_SHARE, EXPLORING_ARCHIVE_SHARE = 0.3, 0.9
"""The share of each kind's episodes that start with a sequence from the archive."""
EXPLORING_STEPS = 32
"""Exploring steps after such a sequence. A longer sequence is followed by as many as it has."""
MIN_LOOPING_STEPS = 16
"""An episode may be cut off after this many steps in a row with nothing new, or as many as the
shortest one that terminated. Chance lets some go on much longer."""


class TaskAwareEnv(Protocol):
    """An environment as a policy sees it: flat float32 observations, and a task number."""

    observation_space: Any
    action_space: Any

    @property
    def unwrapped(self) -> Any: ...
    @property
    def task(self) -> int: ...
    def reset(self, *, seed: int | None = None) -> tuple[np.ndarray, Any]: ...
    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, Any]: ...
    def close(self) -> None: ...


ActingPolicy = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps observations, memories and masks, one row each, to its actions and the next memories."""
RewardFetcher = Callable[[Sequence[TaskAwareEnv]], list[np.ndarray]]
"""Asks an expert for each environment's rewards, for its steps since the last call."""


class ParallelExplorer:
    """Steps all environments together. Their first episodes are the `warm_start` sequences.

    Each follows the policy but for a share `epsilon` of its actions or, with None, only explores.
    """

    def __init__(
        self,
        envs: Sequence[TaskAwareEnv],
        epsilons: Sequence[float | None],
        actions: ActionMap,
        memory_size: int,
        rng: np.random.Generator,
        warm_start: Sequence[ActionSequence] = (),
    ) -> None:
        self.archive = GoExploreArchive(is_coarse=actions.is_continuous)
        self.actions, self.rng, self._envs = actions, rng, envs
        is_discrete = isinstance(actions.space, Discrete)
        self.count_based = CountBasedExplorer(actions.sizes[0], rng) if is_discrete else None
        self.warm_start = sorted(warm_start, key=lambda sequence: len(sequence.actions))
        """The sequences that no environment has taken yet. The longest is taken first."""
        self.shortest_termination = math.inf
        self._players = [_EpisodePlayer(self, *pair) for pair in zip(envs, epsilons, strict=True)]
        self._memories = np.zeros((len(envs), memory_size), dtype=np.float32)
        self._reset(self._players)

    @property
    def are_replaying(self) -> np.ndarray:
        """(envs,): whether the next action comes from the archive, and not from the policy."""
        return np.array([player.is_replaying for player in self._players])

    @property
    def seeds_and_times(self) -> np.ndarray:
        """(envs, 2): the seed of each episode, and how many steps it has had."""
        return np.array([player.seed_and_time for player in self._players], np.uint64)

    def step(self, policy: ActingPolicy) -> ReplayBatch:
        """Take one step in every environment, and return those steps: (envs, ...) in each field."""
        players = self._players
        observations = np.array([player.observations[-1] for player in players])
        masks = np.array([player.mask for player in players])
        proposed, next_memories = policy(observations, self._memories, masks)
        listed = proposed if self.actions.is_continuous else proposed.tolist()
        chosen = [*map(_EpisodePlayer.choose, players, listed)]
        announce(self._envs, "step", env_actions := [*map(self.actions.to_env, chosen)])
        rows = map(_EpisodePlayer.step, players, chosen, env_actions)
        *columns, next_masks = (np.array(column) for column in zip(*rows, strict=True))
        memories = self._memories, next_memories
        steps = ReplayBatch._make([observations, *columns, *memories, masks, next_masks])
        self._memories = next_memories * ~steps.ended[:, None]
        self._reset([players[index] for index in np.flatnonzero(steps.ended)])
        return steps

    def _reset(self, players: Sequence["_EpisodePlayer"]) -> None:
        seeds = [player.plan_episode() for player in players]
        announce([player.env for player in players], "reset", seeds)
        for player in players:
            player.reset()


class _EpisodePlayer:
    """Plays episodes in one environment. Each follows a prefix of actions, then chooses freely."""

    def __init__(self, shared: ParallelExplorer, env: TaskAwareEnv, epsilon: float | None) -> None:
        self._shared, self._rng, self.env, self._epsilon = shared, shared.rng, env, epsilon
        self._held_actions = shared.actions.held_actions(shared.rng)

    @property
    def is_replaying(self) -> bool:
        return len(self._actions) < len(self._prefix.actions)

    @property
    def seed_and_time(self) -> tuple[int, int]:
        return self._prefix.seed, len(self._actions)

    def plan_episode(self) -> int:
        """Choose the next episode's prefix, and return its seed."""
        archive, warm_start = self._shared.archive, self._shared.warm_start
        share = EXPLORING_ARCHIVE_SHARE if self._epsilon is None else POLICY_ARCHIVE_SHARE
        self._is_warm_start = bool(warm_start)
        if warm_start:
            self._prefix = warm_start.pop()
        elif len(archive) > 0 and self._rng.random() < share:
            self._prefix = archive.draw(self._rng)
        else:
            self._prefix = ActionSequence(new_seed(self._rng))
        return self._prefix.seed

    def reset(self) -> None:
        observation, info = self.env.reset(seed=self._prefix.seed)
        self._actions: list[Any] = []
        self.observations, self._tasks = [observation], [self.env.task]
        self._cells, self._steps_since_new = set[int](), 0
        self.mask = self._shared.actions.policy_mask(info.get(MASK_KEY))

    def choose(self, proposed: Any) -> Any:
        """Return the action to take, given the policy's."""
        actions, count_based = self._shared.actions, self._shared.count_based
        if self.is_replaying:
            action = self._prefix.actions[len(self._actions)]
        elif self._epsilon is None and count_based:
            return count_based.choose(self.observations[-1], self._actions[-1:], self.mask)
        elif self._epsilon is None:
            action = next(self._held_actions)
        elif self._epsilon and self._rng.random() < self._epsilon:
            action = int(self._rng.integers(actions.sizes[0]))
        else:
            return proposed
        return actions.allowed(action, self.mask, self._rng)

    def step(self, action: Any, env_action: Any) -> tuple[Any, ...]:
        """Return the fields of `ReplayBatch` from `actions` to `next_tasks`, and the next mask."""
        observation, reward, terminated, truncated, info = self.env.step(env_action)
        self._actions.append(action)
        self.observations.append(observation)
        self._tasks.append(self.env.task)
        self.mask = self._shared.actions.policy_mask(info.get(MASK_KEY))
        if terminated:
            shared = self._shared
            shared.shortest_termination = min(shared.shortest_termination, len(self._actions))
        if ended := terminated or truncated or self._stops_early() or self._is_looping():
            episode = ActionSequence(self._prefix.seed, self._actions)
            self._shared.archive.add(episode, self._tasks, self.observations)
        return action, reward, observation, terminated, ended, *self._tasks[-2:], self.mask

    def _is_looping(self) -> bool:
        """Loops waste steps. Where a late success earns less, they also come to look better."""
        if self._shared.shortest_termination == math.inf or self.is_replaying:
            return False
        self._steps_since_new += 1
        if (cell := crc32(self.observations[-1].data)) not in self._cells:
            self._cells.add(cell)
            self._steps_since_new = 0
        least = max(MIN_LOOPING_STEPS, self._shared.shortest_termination)
        # With this hazard, the chance of lasting for n such steps is least / n.
        return self._steps_since_new > least and self._rng.random() * self._steps_since_new < 1

    def _stops_early(self) -> bool:
        """A warm start ends with its prefix, and an exploring episode soon after its prefix."""
        steps, prefix = len(self._actions), len(self._prefix.actions)
        if self._is_warm_start and steps == prefix:
            return True
        least = EXPLORING_STEPS * (3 if self._shared.actions.is_continuous else 1)
        return self._epsilon is None and steps >= prefix + max(least, prefix)
