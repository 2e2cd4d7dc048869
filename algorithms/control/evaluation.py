"""Evaluating a policy on greedy episodes with given seeds, and deciding when to stop training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .exploration import GreedyPolicy, RewardFetcher, TaskAwareEnv
from .policies import QPolicy

STEPS_PER_SEED = 300
"""The budget of an evaluation, for each of its seeds."""


@dataclass(frozen=True)
class Evaluation:
    """What a policy's greedy episodes showed."""

    returns: np.ndarray
    """(episodes,): the undiscounted returns."""
    switches: np.ndarray
    """(episodes,): how often the task changed."""
    steps: int

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def standard_error(self) -> float:
        return float(self.returns.std() / np.sqrt(max(len(self.returns) - 1, 1)))


@dataclass(frozen=True)
class TrainingOutcome:
    """The best policy of one DQN training, and how the training went."""

    policy: QPolicy | None
    """None for a recurrent network, which is trained only for comparison."""
    test: Evaluation
    """The best policy's evaluation on episodes that played no part in selecting it."""
    steps: int
    curve: list[tuple[int, float]]
    """The steps so far and the mean return, at each evaluation."""
    improved: bool
    """Whether any policy beat the worse of random play and the untrained network."""
    used_counterfactuals: bool = False
    """Whether counterfactual replay was still on when the training ended."""


def evaluate(
    envs: Sequence[TaskAwareEnv],
    greedy: GreedyPolicy,
    memory_size: int,
    seeds: Sequence[int],
    fetch_rewards: RewardFetcher | None = None,
) -> Evaluation:
    """Play one episode per seed, as many at a time as there are environments.

    Where episodes are long, the later seeds are left out.
    """
    returns, switches, steps = np.zeros(len(seeds)), np.zeros(len(seeds)), 0
    first_action = int(envs[0].action_space.start)
    for first in range(0, len(seeds), len(envs)):
        if steps >= STEPS_PER_SEED * len(seeds):
            return Evaluation(returns[:first], switches[:first], steps)
        running = list(zip(range(first, len(seeds)), envs, strict=False))
        rows = [env.reset(seed=seeds[episode])[0] for episode, env in running]
        tasks = {episode: env.task for episode, env in running}
        memories = np.zeros((len(running), memory_size), dtype=np.float32)
        while running:
            actions, memories = greedy(np.array(rows), memories)
            steps += len(running)
            unfinished = []
            for i, (episode, env) in enumerate(running):
                rows[i], reward, terminated, truncated, _ = env.step(first_action + int(actions[i]))
                returns[episode] += reward
                previous_task, tasks[episode] = tasks[episode], env.task
                switches[episode] += previous_task != tasks[episode]
                if not (terminated or truncated):
                    unfinished.append(i)
            running, rows = [running[i] for i in unfinished], [rows[i] for i in unfinished]
            memories = memories[unfinished]
        if fetch_rewards:
            played = returns[first : first + len(envs)]
            played += [rewards.sum() for rewards in fetch_rewards(envs[: len(played)])]
    return Evaluation(returns, switches, steps)


@dataclass
class EarlyStopping:
    """Detects when training gains nothing more, either in return or in the archive's size.

    It never stops before a policy has beaten the `baseline`, since a reward may yet be found.
    """

    MIN_GAIN = 0.005
    """The least rise in return that counts, as a share of the rise so far."""
    MIN_GROWTH = 1.1
    """The least factor by which the number of archive cells must grow to count."""

    baseline: float
    patience: int
    _best_return: float = -math.inf
    _last_gain: int = 0
    _tasks: int = 0
    _cells: int = 0

    def __post_init__(self) -> None:
        self._best_return = max(self._best_return, self.baseline)

    @property
    def has_improved(self) -> bool:
        return self._best_return > self.baseline

    def should_stop(self, steps: int, mean_return: float, *, tasks: int, cells: int) -> bool:
        """Record an evaluation. Stop after `patience` steps, and as many as the last gain took."""
        if mean_return > self._best_return + self.MIN_GAIN * (self._best_return - self.baseline):
            self._best_return, self._last_gain = mean_return, steps
        if tasks > self._tasks or cells > self.MIN_GROWTH * self._cells:
            self._tasks, self._cells, self._last_gain = tasks, max(cells, self._cells), steps
        return self.has_improved and steps - self._last_gain >= max(self.patience, self._last_gain)
