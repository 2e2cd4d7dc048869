"""Experience replay for DQN, and counterfactual replay of each step under other tasks.

`Replay` keeps steps in NumPy ring buffers, and samples a rare step as often as a common one. A
step's kind is its task, its next task and whether it terminates. Within a kind, each distinct
observation and action weighs the same, and rare kinds weigh more. Only the few task switches tie
one task's values to the next one's: under uniform replay those drift apart until the policy fails.

Counterfactual replay goes on for as long as all the steps so far show that it is sound. It is sound
if an observation and an action always lead to one next observation, whatever the task, and if the
task and that next observation determine the reward, the termination and the next task. Nothing is
guessed: a step is replayed only under tasks that have entered its next observation.

Once every step is known, the same tables form an MDP on which a policy can be proved optimal.
"""

from typing import NamedTuple
from zlib import crc32

import numpy as np

from .transition_log import MAX_OBSERVATIONS

MAX_BYTES = 256 * 2**20
MAX_STEPS = 200_000
BALANCE = 0.7
"""At 1 every kind of step would be drawn equally often, and at 0 every distinct step."""


class ReplayBatch(NamedTuple):
    """Environment steps. Every field has the same leading axes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    """Whether the episode terminated or was cut off."""
    tasks: np.ndarray
    next_tasks: np.ndarray
    memories: np.ndarray
    """A recurrent policy's state before the observation. Other policies have no columns here."""
    next_memories: np.ndarray


class ReplayBuffer:
    """The latest steps of several environments, as (time, environment, ...) arrays."""

    def __init__(self, example: ReplayBatch) -> None:
        """Take the shapes and types from `example`, which is one step of every environment."""
        self._envs = len(example.actions)
        self._slots = min(MAX_STEPS // self._envs, MAX_BYTES // sum(a.nbytes for a in example))
        self._rings = ReplayBatch(*(np.zeros((self._slots, *a.shape), a.dtype) for a in example))
        self._keys = np.zeros((self._slots, self._envs), dtype=np.uint32)
        """A checksum of each step's observation and action."""
        self._kinds = np.zeros_like(self._keys)
        self._kind_ids: dict[tuple[int, int, bool], int] = {}
        self._added = 0

    def add(self, steps: ReplayBatch) -> None:
        """Store one step of every environment, over the oldest if the buffer is full."""
        slot = self._added % self._slots
        for ring, values in zip(self._rings, steps, strict=True):
            ring[slot] = values
        pairs = zip(steps.observations, steps.actions.tolist(), strict=True)
        self._keys[slot] = [crc32(observation.data, action) for observation, action in pairs]
        kinds = zip(steps.tasks, steps.next_tasks, steps.terminated, strict=True)
        self._kinds[slot] = [self._kind_ids.setdefault(kind, len(self._kind_ids)) for kind in kinds]
        self._added += 1

    def sample(
        self, shape: tuple[int, ...], length: int, rng: np.random.Generator
    ) -> tuple[ReplayBatch, np.ndarray]:
        """Draw sequences of consecutive steps: (*shape, length, ...) in each field.

        The mask, (*shape, length), marks the steps that are in the episode of a sequence's first.
        """
        weights = self._weights()
        first_slots, envs = np.divmod(rng.choice(len(weights), shape, p=weights), self._envs)
        slots = (first_slots[..., None] + np.arange(length)) % self._slots
        steps = ReplayBatch(*(ring[slots, envs[..., None]] for ring in self._rings))
        recorded = np.arange(length) <= (self._added - 1 - first_slots[..., None]) % self._slots
        return steps, recorded & (steps.ended.cumsum(axis=-1) == steps.ended)

    def _weights(self) -> np.ndarray:
        """Return the probability of drawing each stored step: (slots * environments,)."""
        keys, kinds = self._keys[: self._added].ravel(), self._kinds[: self._added].ravel()
        buckets = keys % (4 * len(keys) + 1)
        repeats = np.bincount(buckets)[buckets]
        weights = 1 / repeats
        weights /= np.bincount(kinds, weights)[kinds] ** BALANCE
        # Outcomes of one observation and action share a weight, which keeps their true odds.
        weights = np.bincount(buckets, weights)[buckets] / repeats
        return weights / weights.sum()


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


class CounterfactualReplay:
    """Learns the dynamics and the tasks' outcomes apart, and samples their combinations."""

    def __init__(self, task_columns: int) -> None:
        """A policy's input ends in `task_columns` columns that hold its task's code alone."""
        self.is_sound = task_columns > 0
        """It turns false for good at the first step that contradicts an earlier one."""
        self._split = -task_columns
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
        """Record one step of every environment."""
        if not self.is_sound:
            return
        scalars = steps.actions, steps.rewards, steps.terminated, steps.tasks, steps.next_tasks
        for before, after, action, reward, terminated, task, next_task in zip(
            steps.observations, steps.next_observations, *(a.tolist() for a in scalars), strict=True
        ):
            observation_id, next_id = self._observation_id(before), self._observation_id(after)
            self._codes[task], self._codes[next_task] = before[self._split :], after[self._split :]
            self._states.setdefault((task, observation_id), len(self._states))
            outcome = reward, terminated, next_task
            self.is_sound &= (
                self._dynamics.setdefault((observation_id, action), next_id) == next_id
                and self._outcomes.setdefault((task, next_id), outcome) == outcome
                and len(self._observations) <= MAX_OBSERVATIONS
            )

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> ReplayBatch:
        """Draw steps, (*shape, ...). Switches and terminations weigh more, as in `ReplayBuffer`."""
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
        return ReplayBatch(*step, no_memories, no_memories)

    def mdp(self, action_count: int) -> DeterministicMdp | None:
        """Return the MDP, or None until every action's result is known in every state met."""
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
