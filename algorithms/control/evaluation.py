"""Greedy episodes on given seeds, and when to stop training on what they show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .exploration import Greedy, RewardFetcher, TaskAwareEnv
from .policies import QPolicy

STEPS_PER_SEED = 300


@dataclass(frozen=True)
class Evaluation:
    returns: np.ndarray
    """(episodes,), undiscounted."""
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
    policy: QPolicy | None
    """None for a recurrent network, which is only compared."""
    test: Evaluation
    """Of the best policy, on episodes that played no part in picking it."""
    steps: int
    curve: list[tuple[int, float]]
    """The steps and the mean return at each evaluation."""
    improved: bool
    """Whether any policy beat the worse of random play and the untrained network."""
    used_counterfactuals: bool = False
    """To the end of its training."""


def evaluate(
    envs: Sequence[TaskAwareEnv],
    greedy: Greedy,
    memory_size: int,
    seeds: Sequence[int],
    settle: RewardFetcher | None = None,
) -> Evaluation:
    """One episode per seed, as many at a time as there are environments.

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
            going_on = []
            for at, (episode, env) in enumerate(running):
                rows[at], reward, terminated, truncated, _ = env.step(
                    first_action + int(actions[at])
                )
                returns[episode] += reward
                before, tasks[episode] = tasks[episode], env.task
                switches[episode] += before != tasks[episode]
                if not (terminated or truncated):
                    going_on.append(at)
            running, rows = [running[at] for at in going_on], [rows[at] for at in going_on]
            memories = memories[going_on]
        if settle:
            played = returns[first : first + len(envs)]
            played += [paid.sum() for paid in settle(envs[: len(played)])]
    return Evaluation(returns, switches, steps)


@dataclass
class Plateau:
    """Tells when training gains nothing more, in return or in places found.

    While no policy has beaten the `floor`, a reward may still be waiting to be found.
    """

    LEAST_GAIN = 0.005
    """As a share of the rise so far."""
    LEAST_GROWTH = 1.1

    floor: float
    patience: int
    _bar: float = -math.inf
    _gained_at: int = 0
    _tasks: int = 0
    _places: int = 0

    def __post_init__(self) -> None:
        self._bar = max(self._bar, self.floor)

    @property
    def has_risen(self) -> bool:
        return self._bar > self.floor

    def reached(self, steps: int, mean_return: float, *, tasks: int, places: int) -> bool:
        if mean_return > self._bar + self.LEAST_GAIN * (self._bar - self.floor):
            self._bar, self._gained_at = mean_return, steps
        if tasks > self._tasks or places > self.LEAST_GROWTH * self._places:
            self._tasks, self._places, self._gained_at = tasks, max(places, self._places), steps
        return self.has_risen and steps - self._gained_at >= max(self.patience, self._gained_at)
