"""Collecting DQN's steps from several environments at once.

Half of the environments act epsilon-greedily, and the others explore by counts. Both kinds start
some of their episodes by returning to a rare cell of a shared Go-Explore archive.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import numpy as np

from .archive import ActionSequence, CountBasedExplorer, GoExploreArchive, new_seed
from .replay import ReplayBatch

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
