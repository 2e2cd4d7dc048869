"""Evaluating a policy on greedy episodes, testing the environment, and stopping early."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from ..actions import MASK_KEY, ActionMap
from ..encoder.inputs import layout_for
from ..episodes import Rollout, announce, new_seed
from .exploration import ActingPolicy, RewardFetcher, TaskAwareEnv
from .policies import NetworkPolicy

STEPS_PER_SEED = 100
"""The budget of an evaluation, for each of its seeds."""
_FIRST_EPISODES = 4
"""These are played first, to see how many more the budget allows."""
_MIN_PRECISE_EPISODES, _MIN_PRECISE_STEPS = 32, 4_000
"""Fewer could all miss a rare failure, and so seem to have no spread."""
_REPEAT_STEPS = 300
_BANDIT_STEPS, _MAX_BANDIT_STEPS = 400, 2_000
_MIN_DIFFERING_REWARDS = 8
"""The bandit test needs this many. A delayed reward would have shown in about half of them."""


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
    """The best policy of one training, and how the training went."""

    policy: NetworkPolicy | None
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
    greedy: ActingPolicy,
    memory_size: int,
    seeds: Sequence[int],
    fetch_rewards: RewardFetcher | None = None,
    budget: int | None = None,
    actions: ActionMap | None = None,
    precision: float = 0,
) -> Evaluation:
    """Play one episode per seed, as many at a time as there are environments.

    The later seeds are left out past a `budget` of steps, by default STEPS_PER_SEED for each.
    They are also left out once the mean's standard error is below `precision`, on enough episodes.
    `actions` maps those of `greedy`, if they are joint ones.
    """
    returns, switches, steps = np.zeros(len(seeds)), np.zeros(len(seeds)), 0
    actions = actions or ActionMap.of(envs[0].action_space)
    budget, done = budget or STEPS_PER_SEED * len(seeds), 0
    while done < len(seeds) and steps < budget:
        affordable = math.ceil((budget - steps) * done / steps) if done else _FIRST_EPISODES
        first, done = done, min(done + min(affordable, len(envs)), len(seeds))
        running = list(zip(range(first, done), envs, strict=False))
        announce(envs[: len(running)], "reset", seeds[first:done])
        latest = [env.reset(seed=seeds[episode]) for episode, env in running]
        tasks = {episode: env.task for episode, env in running}
        memories = np.zeros((len(running), memory_size), dtype=np.float32)
        while running:
            masks = np.array([actions.policy_mask(info.get(MASK_KEY)) for _, info in latest])
            chosen, memories = greedy(np.array([row for row, _ in latest]), memories, masks)
            announce([env for _, env in running], "step", taken := [*map(actions.to_env, chosen)])
            steps += len(running)
            unfinished = []
            for i, (episode, env) in enumerate(running):
                row, reward, terminated, truncated, info = env.step(taken[i])
                latest[i] = row, info
                returns[episode] += reward
                previous_task, tasks[episode] = tasks[episode], env.task
                switches[episode] += previous_task != tasks[episode]
                if not (terminated or truncated):
                    unfinished.append(i)
            running, latest = [running[i] for i in unfinished], [latest[i] for i in unfinished]
            memories = memories[unfinished]
        if fetch_rewards:
            played = returns[first:done]
            played += [rewards.sum() for rewards in fetch_rewards(envs[: len(played)])]
        evaluation = Evaluation(returns[:done], switches[:done], steps)
        is_enough = done >= _MIN_PRECISE_EPISODES and steps >= _MIN_PRECISE_STEPS
        if is_enough and evaluation.standard_error < precision:
            break
    return evaluation


def is_contextual_bandit(env: gym.Env[Any, Any], rng: np.random.Generator) -> bool:
    """Return whether an action decides its own reward, and nothing else.

    It plays pairs of episodes on one seed, with the same action at about half of the steps. All
    observations must be the same, and so must the rewards wherever the actions are.
    """
    layout, actions = layout_for(env.observation_space), env.action_space
    actions.seed(new_seed(rng))
    steps = differing = 0
    while steps < (_MAX_BANDIT_STEPS if 0 < differing < _MIN_DIFFERING_REWARDS else _BANDIT_STEPS):
        one = Rollout.begin(env, seed := new_seed(rng))
        while not one.ended and one.steps < _BANDIT_STEPS:
            one.step(env, actions.sample())
        other = Rollout.begin(env, seed)
        for time, action in enumerate(one.episode.actions):
            other.step(env, action if rng.random() < 0.5 else actions.sample())
            rows = layout.rows([each.episode.observations[time + 1] for each in (one, other)])
            ends_alike = other.ended == (one.ended and other.steps == one.steps)
            differs = one.rewards[time] != other.rewards[time]
            is_delayed = differs and np.array_equal(action, other.episode.actions[time])
            if is_delayed or not (ends_alike and np.array_equal(rows[0], rows[1])):
                return False
            steps, differing = steps + 1, differing + differs
    return differing >= _MIN_DIFFERING_REWARDS


def observations_repeat(env: gym.Env[Any, Any], rng: np.random.Generator) -> bool:
    """Return whether most observations in a short random walk were seen earlier in it."""
    layout, rows = layout_for(env.observation_space), list[bytes]()
    env.action_space.seed(new_seed(rng))
    while len(rows) < _REPEAT_STEPS:
        walk = Rollout.begin(env, new_seed(rng))
        while not walk.ended and walk.steps < _REPEAT_STEPS - len(rows):
            walk.step(env, env.action_space.sample())
        rows += [row.tobytes() for row in layout.rows(walk.episode.observations)]
    return len(set(rows)) < len(rows) / 2


@dataclass
class EarlyStopping:
    """Detects when training gains nothing more, either in return or in the archive's size.

    It never stops before a policy has beaten the `baseline`, since a reward may yet be found.
    """

    MIN_GAIN, SURE_GAIN = 0.005, 0.03
    """Shares of the rise in return so far. A gain between them must exceed the standard error."""
    UNSETTLED_FACTOR = 2.5
    """It waits this much longer while returns vary by over SURE_GAIN: between episodes, as when
    some still fail, or between evaluations."""
    MIN_GROWTH = 1.1
    """The least factor by which the number of archive cells must grow to count."""

    baseline: float
    patience: int
    _best_return: float = -math.inf
    _last_gain: int = 0
    _tasks: int = 0
    _cells: int = 0
    _since_gain: list[float] = field(default_factory=list)
    looks_ahead: bool = True
    """Whether gamma > 0. If not, the problem is a bandit: the archive's growth is no gain, and the
    patience is never extended."""

    def __post_init__(self) -> None:
        self._best_return = max(self._best_return, self.baseline)

    @property
    def has_improved(self) -> bool:
        return self._best_return > self.baseline

    def should_stop(
        self, steps: int, mean_return: float, *, noise: float, tasks: int, cells: int
    ) -> bool:
        """Record an evaluation. Return whether its patience has run out since the last gain.

        `noise` is the standard error of `mean_return`.
        """
        rise = self._best_return - self.baseline
        least = np.clip(noise, self.MIN_GAIN * rise, self.SURE_GAIN * rise)
        if mean_return > self._best_return + least:
            self._best_return, self._last_gain, self._since_gain = mean_return, steps, []
        self._since_gain.append(mean_return)
        if self.looks_ahead and (tasks > self._tasks or cells > self.MIN_GROWTH * self._cells):
            self._tasks, self._cells, self._last_gain = tasks, max(cells, self._cells), steps
        return self.has_improved and steps - self._last_gain >= self._extended_patience(noise)

    def _extended_patience(self, noise: float) -> float:
        """Return how many steps to wait after the last gain."""
        if not self.looks_ahead:
            return self.patience
        # Values propagate slowly, so a gain that came late may be followed by another.
        patience = max(self.patience, self._last_gain // 2)
        spread = max(noise, self._best_return - float(np.median(self._since_gain)))
        is_settled = spread <= self.SURE_GAIN * (self._best_return - self.baseline)
        return patience if is_settled else self.UNSETTLED_FACTOR * patience
