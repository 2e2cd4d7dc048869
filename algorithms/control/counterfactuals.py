"""Counterfactual replay: replaying a step under other tasks than the one that it was taken in.

That is sound if moves work alike under every task, and the reward and the next task follow from the
task and the step. Both kinds below go on for only as long as the steps so far bear that out.

`TabularCounterfactuals` is for observations that repeat, and guesses nothing: a step is replayed
only under tasks that have entered its next observation. Once every step is known, its tables form
an MDP on which a policy can be proved optimal. `EncoderCounterfactuals` is for all others.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .replay import BALANCE, ReplayBatch, ReplayBuffer
from .transition_log import MAX_OBSERVATIONS

MAX_REGRET = 0.002
"""What an optimal policy may lose in any one state, as a share of the range of the best values."""
_TOLERANCE = 1e-6


class DeterministicMdp(NamedTuple):
    """An MDP whose states are pairs of a task and an observation."""

    inputs: np.ndarray
    """(states, features): each state as a policy sees it."""
    rewards: np.ndarray
    """(states, actions): the reward of each step."""
    next_states: np.ndarray
    """(states, actions): the next state, or -1 where the episode terminates."""

    def is_optimal(self, actions: np.ndarray, gamma: float) -> bool:
        """Whether these actions, (states,), are optimal. It is false if there is no reward."""
        taken = np.arange(len(actions)), actions
        best = _state_values(self.rewards, self.next_states, gamma)
        own = _state_values(self.rewards[taken][:, None], self.next_states[taken][:, None], gamma)
        # The range, so that a constant added to every reward does not excuse more.
        return bool((best - own).max() < MAX_REGRET * np.ptp(best))


class Counterfactuals:
    """The interface of both kinds. By itself, it stands for no counterfactual replay."""

    is_sound = False
    """It turns false for good once the steps contradict it."""

    def add(self, steps: ReplayBatch) -> None:
        """Record one step of every environment."""

    def sample(
        self, shape: tuple[int, ...], rng: np.random.Generator, replay: ReplayBuffer
    ) -> ReplayBatch:
        """Draw steps, (*shape, ...). Switches and terminations weigh more, as in the `replay`."""
        raise NotImplementedError

    def mdp(self, action_count: int) -> DeterministicMdp | None:
        """Return the MDP, or None until every action's result is known in every state met."""
        return None


class TabularCounterfactuals(Counterfactuals):
    """Learns the dynamics and the tasks' outcomes apart, and samples their combinations."""

    def __init__(self, task_columns: int) -> None:
        """A policy's input ends in `task_columns` columns that hold its task's code alone."""
        self.is_sound, self._split = True, -task_columns
        self._masks: dict[int, bytes] = {}
        self._ids: dict[bytes, int] = {}
        self._observations: list[np.ndarray] = []
        self._codes: dict[int, np.ndarray] = {}
        self._dynamics: dict[tuple[int, int], int] = {}
        """The next observation, by observation and action. Observations are ids here."""
        self._outcomes: dict[tuple[int, int], tuple[float, bool, int]] = {}
        """The reward, termination and next task, by task and next observation."""
        self._states: dict[tuple[int, int], int] = {}
        """A number for each task and observation in which an action was taken."""

    def add(self, steps: ReplayBatch) -> None:
        if not self.is_sound:
            return
        scalars = steps.actions, steps.rewards, steps.terminated, steps.tasks, steps.next_tasks
        arrays = steps.observations, steps.next_observations, steps.masks, steps.next_masks
        for before, after, mask, next_mask, action, reward, terminated, task, next_task in zip(
            *arrays, *(a.tolist() for a in scalars), strict=True
        ):
            observation_id, next_id = self._observation_id(before), self._observation_id(after)
            self._codes[task], self._codes[next_task] = before[self._split :], after[self._split :]
            self._states.setdefault((task, observation_id), len(self._states))
            outcome = reward, terminated, next_task
            self.is_sound &= (
                self._dynamics.setdefault((observation_id, action), next_id) == next_id
                and self._outcomes.setdefault((task, next_id), outcome) == outcome
                and self._masks.setdefault(observation_id, mask.tobytes()) == mask.tobytes()
                and self._masks.setdefault(next_id, next_mask.tobytes()) == next_mask.tobytes()
                and len(self._observations) <= MAX_OBSERVATIONS
            )

    def sample(
        self, shape: tuple[int, ...], rng: np.random.Generator, replay: ReplayBuffer | None = None
    ) -> ReplayBatch:
        origins, actions = np.array([*self._dynamics]).T
        targets = np.array([*self._dynamics.values()])
        tasks, entered = np.array([*self._outcomes]).T
        rewards, terminated, next_tasks = map(np.array, zip(*self._outcomes.values(), strict=True))

        # First an outcome, weighted by the number of moves that lead to it. Then one such move.
        in_degree = np.bincount(targets, minlength=len(self._observations))
        triples = np.column_stack([tasks, next_tasks, terminated])
        kinds = np.unique(triples, axis=0, return_inverse=True)[1]
        weights = in_degree[entered] / np.bincount(kinds, in_degree[entered])[kinds] ** BALANCE
        outcome = rng.choice(len(weights), shape, p=weights / weights.sum())
        next_ids = entered[outcome]
        by_target, offsets = np.argsort(targets, kind="stable"), np.cumsum(in_degree) - in_degree
        move = by_target[offsets[next_ids] + rng.integers(in_degree[next_ids])]

        rows, known_tasks = np.array(self._observations), np.array(sorted(self._codes))
        codes = np.array([self._codes[task] for task in known_tasks])
        task, next_task, ended = tasks[outcome], next_tasks[outcome], terminated[outcome]
        before, after = (
            np.concatenate([rows[ids], codes[np.searchsorted(known_tasks, under)]], axis=-1)
            for ids, under in ((origins[move], task), (next_ids, next_task))
        )
        step = before, actions[move], rewards[outcome], after, ended, ended, task, next_task
        no_memories = np.zeros((*shape, 0), np.float32)
        masks = np.frombuffer(b"".join(self._masks.values()), bool).reshape(len(rows), -1)
        return ReplayBatch(*step, no_memories, no_memories, masks[origins[move]], masks[next_ids])

    def mdp(self, action_count: int) -> DeterministicMdp | None:
        if not (self.is_sound and self._states):
            return None
        inputs, results = [], []
        try:
            for task, observation_id in self._states:
                inputs.append(np.append(self._observations[observation_id], self._codes[task]))
                for action in range(action_count):
                    next_id = self._dynamics[observation_id, action]
                    reward, terminated, next_task = self._outcomes[task, next_id]
                    results.append((reward, -1 if terminated else self._states[next_task, next_id]))
        except KeyError:
            return None
        rewards, next_states = np.array(results).T.reshape(2, -1, action_count)
        return DeterministicMdp(np.array(inputs), rewards, next_states.astype(int))

    def _observation_id(self, policy_input: np.ndarray) -> int:
        row = policy_input[: self._split]
        observation_id = self._ids.setdefault(row.tobytes(), len(self._observations))
        if observation_id == len(self._observations):
            self._observations.append(row)
        return observation_id


def _state_values(rewards: np.ndarray, next_states: np.ndarray, gamma: float) -> np.ndarray:
    """Return the best discounted return from each state, by value iteration."""
    values = np.zeros(len(rewards) + 1)  # The last one is the value of having terminated.
    while True:
        before, values[:-1] = values.copy(), (rewards + gamma * values[next_states]).max(axis=1)
        if np.abs(values - before).max() <= _TOLERANCE * np.abs(rewards).max():
            return values[:-1]


CANDIDATES = 4_096
"""The steps that are tried under a random task each, for one sample."""
_FIRST_TEST = 8
"""Soundness is tested at this sample, and then at each power of 2."""
_MAX_OUTLIER_SHARE = 0.3
"""Of the steps that are switches or outliers."""
_MAX_ERROR_RATIO = 2.0
"""How much more neighbouring steps may differ between two tasks than within one."""
_NEIGHBOURS, _STRATA, _PROJECTED_DIMENSIONS, _MAX_TESTED_STEPS = 8, 12, 24, 2_000
NextTasks = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps observations' features and tasks' codes, one row each, to the next codes and tasks."""


class EncoderCounterfactuals(Counterfactuals):
    """Asks the encoder where each step would have led under another task.

    A step's kind is its task and its next task. Each kind gets its median reward and termination.
    The residual reward, such as a cost of the action, must not depend on the task. A switch that
    the policy has not met gets the best reward so far, as in R-max, if it enters a new task or
    leaves one that was never left. Any other is dropped: it is mostly the encoder's guess for a
    step that cannot happen.
    """

    def __init__(self, task_columns: int, next_tasks: NextTasks) -> None:
        self.is_sound, self._split, self._next_tasks = True, -task_columns, next_tasks
        self._samples = 0

    def sample(
        self, shape: tuple[int, ...], rng: np.random.Generator, replay: ReplayBuffer
    ) -> ReplayBatch:
        real = ReplayBatch(*(field[:, 0] for field in replay.sample((CANDIDATES,), 1, rng)[0]))
        pairs, kinds = np.unique(_task_pairs(real.tasks, real.next_tasks), return_inverse=True)
        outcomes = np.column_stack([real.rewards, real.terminated])
        medians = np.array([np.median(outcomes[kinds == k], axis=0) for k in range(len(pairs))])
        residuals = real.rewards - medians[kinds, 0]
        # Outliers are mostly steps at the edge of a target, where the encoder errs.
        limit = max(0.25 * np.ptp(medians[:, 0]), 4 * np.quantile(np.abs(residuals), 0.75))
        is_outlier = (np.abs(residuals) > limit) | (real.terminated != medians[kinds, 1])
        self._samples += 1
        if self._samples >= _FIRST_TEST and self._samples.bit_count() == 1:
            self.is_sound &= self._is_task_independent(real, residuals, is_outlier)

        # Give each step a random task, and find its new kind. The last kind is for unseen pairs.
        examples = rng.choice(np.unique(real.tasks, return_index=True)[1], CANDIDATES)
        tasks, codes = real.tasks[examples], real.observations[examples, self._split :]
        next_codes, next_tasks = self._next_tasks(real.next_observations[:, : self._split], codes)
        new_pairs = _task_pairs(tasks, next_tasks)
        is_seen = np.isin(new_pairs, pairs)
        new_kinds = np.where(is_seen, pairs.searchsorted(new_pairs), len(pairs))
        optimistic = np.abs(real.rewards).max() or 1, 0
        rewards, terminations = np.vstack([medians, optimistic])[new_kinds].T

        left = real.tasks[(real.tasks != real.next_tasks) | real.terminated]
        is_unexplored = ~(np.isin(tasks, left) & np.isin(next_tasks, real.tasks))
        usable = np.flatnonzero(~is_outlier & (is_seen | (is_unexplored & (tasks != next_tasks))))
        if not (len(usable) and self.is_sound):
            return ReplayBatch(*(field[rng.integers(CANDIDATES, size=shape)] for field in real))

        real.observations[:, self._split :] = codes
        real.next_observations[:, self._split :] = next_codes
        ended = terminations > 0.5
        steps = real._replace(rewards=residuals + rewards, terminated=ended, ended=ended)
        steps = steps._replace(tasks=tasks, next_tasks=next_tasks)
        weights = np.bincount(new_kinds[usable])[new_kinds[usable]] ** -BALANCE
        chosen = rng.choice(usable, shape, p=weights / weights.sum())
        return ReplayBatch(*(field[chosen] for field in steps))

    def _is_task_independent(
        self, real: ReplayBatch, residuals: np.ndarray, is_outlier: np.ndarray
    ) -> bool:
        """Whether the dynamics and the residual rewards seem to be the same under every task."""
        is_excluded = is_outlier | (real.tasks != real.next_tasks)
        if is_outlier.sum() > _MAX_OUTLIER_SHARE * is_excluded.sum() or not real.masks.all():
            return False
        before, after = (it[:, : self._split] for it in (real.observations, real.next_observations))
        rng = np.random.default_rng(0)
        projection = rng.normal(size=(before.shape[1], _PROJECTED_DIMENSIONS))
        parts = before @ projection, real.actions.reshape(len(before), -1)
        inputs = np.hstack([part / (part.var(axis=0).sum() ** 0.5 or 1) for part in parts])
        distinct = np.unique(inputs, axis=0, return_index=True)[1]
        rows = rng.permutation(distinct[~is_excluded[distinct]])[:_MAX_TESTED_STEPS]
        if len(rows) <= 10 * _NEIGHBOURS:
            return True
        outcomes = (after - before)[rows] @ projection, residuals[rows, None]
        return not any(_task_matters(inputs[rows], real.tasks[rows], outcomes))


def _task_pairs(tasks: np.ndarray, next_tasks: np.ndarray) -> np.ndarray:
    """Pack each task and next task into one number."""
    return (tasks.astype(np.int64) << 32) + next_tasks


def _task_matters(
    inputs: np.ndarray, tasks: np.ndarray, outcomes: Sequence[np.ndarray]
) -> Iterator[bool]:
    """Say of each outcome whether it differs more between neighbouring steps if their tasks do.

    Pairs are compared only with others that are as near, since the tasks keep to different places.
    """
    from scipy.spatial.distance import cdist

    distances = cdist(inputs, inputs)
    first = np.arange(len(inputs)).repeat(_NEIGHBOURS)
    second = np.argsort(distances, axis=1)[:, 1 : _NEIGHBOURS + 1].ravel()
    strata = distances[first, second].argsort().argsort() * _STRATA // len(first)
    cells = 2 * strata + (tasks[first] != tasks[second])
    counts = np.bincount(cells, minlength=2 * _STRATA).reshape(-1, 2)
    for values in outcomes:
        errors = np.square(values[first] - values[second]).sum(axis=1)
        means = np.bincount(cells, errors, 2 * _STRATA).reshape(-1, 2) / counts.clip(min=1)
        within, between = counts.min(axis=1) @ means
        yield bool(between > _MAX_ERROR_RATIO * within + 1e-12)
