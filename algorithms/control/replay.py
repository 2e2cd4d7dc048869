"""Replaying each move under other tasks, for as long as every step so far shows that to be sound.

It is sound if a move leads to one place whatever the task, and if the task and that place settle
the pay, the ending and the next task. Nothing is guessed: that place was entered under that task.
"""

from typing import NamedTuple
from zlib import crc32

import numpy as np

# Experience replay in NumPy rings, in which a rare step counts as much as a common one.

MAX_BYTES = 256 * 2**20
MAX_STEPS = 200_000
BALANCE = 0.7
"""At 1 every kind of step would be drawn equally often, and at 0 every distinct step."""


class ReplayBatch(NamedTuple):
    """Every field has the same leading axes."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    """Terminated or truncated."""
    tasks: np.ndarray
    next_tasks: np.ndarray
    memories: np.ndarray
    """A recurrent policy's state before the observation. Other policies have no columns here."""
    next_memories: np.ndarray


class Replay:
    """The latest steps of several environments, as (time, environment, ...) arrays."""

    def __init__(self, example: ReplayBatch) -> None:
        self._envs = len(example.actions)
        self._span = min(MAX_STEPS // self._envs, MAX_BYTES // sum(a.nbytes for a in example))
        self._rings = ReplayBatch(*(np.zeros((self._span, *a.shape), a.dtype) for a in example))
        self._keys = np.zeros((self._span, self._envs), dtype=np.uint32)
        self._kinds = np.zeros_like(self._keys)
        self._kind_numbers: dict[tuple[int, int, bool], int] = {}
        self._added = 0

    def add(self, steps: ReplayBatch) -> None:
        """One step of every environment."""
        slot = self._added % self._span
        for ring, values in zip(self._rings, steps, strict=True):
            ring[slot] = values
        pairs = zip(steps.observations, steps.actions.tolist(), strict=True)
        self._keys[slot] = [crc32(seen.data, action) for seen, action in pairs]
        kinds = zip(steps.tasks, steps.next_tasks, steps.terminated, strict=True)
        numbers = self._kind_numbers
        self._kinds[slot] = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self._added += 1

    def sample(
        self, shape: tuple[int, ...], length: int, rng: np.random.Generator
    ) -> tuple[ReplayBatch, np.ndarray]:
        """Runs of steps, (*shape, length, ...), and a mask of those within the first's episode."""
        weights = self._weights()
        slots, envs = np.divmod(rng.choice(len(weights), shape, p=weights), self._envs)
        later = (slots[..., None] + np.arange(length)) % self._span
        steps = ReplayBatch(*(ring[later, envs[..., None]] for ring in self._rings))
        recorded = np.arange(length) <= (self._added - 1 - slots[..., None]) % self._span
        return steps, recorded & (steps.ended.cumsum(axis=-1) == steps.ended)

    def _weights(self) -> np.ndarray:
        """Distinct steps weigh alike within a kind: a task, the next one, and whether it ends.

        Rare kinds weigh more. Only the few switches tie one task's values to the next one's, and
        under uniform replay those values drift apart until the policy collapses.
        """
        keys, kinds = self._keys[: self._added].ravel(), self._kinds[: self._added].ravel()
        buckets = keys % (4 * len(keys) + 1)
        repeats = np.bincount(buckets)[buckets]
        weights = 1 / repeats
        weights /= np.bincount(kinds, weights)[kinds] ** BALANCE
        # Outcomes of one observation and action share a weight, which keeps their true odds.
        weights = np.bincount(buckets, weights)[buckets] / repeats
        return weights / weights.sum()


# Whether a policy has anything left to gain in a world whose every move is known and sure.

MOST_FORGONE = 0.002
"""Of the range of the best values. More than that in any one state is worth more training."""
_TOLERANCE = 1e-6


class World(NamedTuple):
    observations: np.ndarray
    """(states, columns), as a policy sees them."""
    rewards: np.ndarray
    """(states, actions)."""
    following: np.ndarray
    """(states, actions): the next state, or -1 where the episode terminates."""


def is_optimal(world: World, actions: np.ndarray, gamma: float) -> bool:
    """`actions` has one for each state. A world without any reward proves nothing."""
    taken = np.arange(len(actions)), actions
    best = _values(world.rewards, world.following, gamma)
    own = _values(world.rewards[taken][:, None], world.following[taken][:, None], gamma)
    # The range, so that a constant added to every reward does not excuse more.
    return bool((best - own).max() < MOST_FORGONE * np.ptp(best))


def _values(rewards: np.ndarray, following: np.ndarray, gamma: float) -> np.ndarray:
    values = np.zeros(len(rewards) + 1)  # The last one is that of having terminated.
    while True:
        before, values[:-1] = values.copy(), (rewards + gamma * values[following]).max(axis=1)
        if np.abs(values - before).max() <= _TOLERANCE * np.abs(rewards).max():
            return values[:-1]


MAX_PLACES = 5_000


class Counterfactuals:
    def __init__(self, task_columns: int) -> None:
        """An observation's last `task_columns` columns hold its task's code, and nothing else."""
        self.is_sound = task_columns > 0
        self._split = -task_columns
        self._place_of: dict[bytes, int] = {}
        self._places: list[np.ndarray] = []
        self._codes: dict[int, np.ndarray] = {}
        self._arrivals: dict[tuple[int, int], int] = {}
        self._outcomes: dict[tuple[int, int], tuple[float, bool, int]] = {}
        self._states: dict[tuple[int, int], int] = {}
        """A number for each task and place in which an action was taken."""

    def add(self, steps: ReplayBatch) -> None:
        if not self.is_sound:
            return
        lists = (
            field.tolist()
            for field in (
                steps.actions,
                steps.rewards,
                steps.terminated,
                steps.tasks,
                steps.next_tasks,
            )
        )
        for before, after, action, reward, terminated, task, next_task in zip(
            steps.observations, steps.next_observations, *lists, strict=True
        ):
            place, arrival = self._place(before), self._place(after)
            self._codes[task], self._codes[next_task] = before[self._split :], after[self._split :]
            self._states.setdefault((task, place), len(self._states))
            outcome = reward, terminated, next_task
            self.is_sound &= (
                self._arrivals.setdefault((place, action), arrival) == arrival
                and self._outcomes.setdefault((task, arrival), outcome) == outcome
                and len(self._places) <= MAX_PLACES
            )

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> ReplayBatch:
        """Switches and endings weigh more, as they do in `Replay`."""
        places, actions = np.array([*self._arrivals]).T
        arrivals = np.array([*self._arrivals.values()])
        tasks, entered = np.array([*self._outcomes]).T
        rewards, terminated, next_tasks = map(np.array, zip(*self._outcomes.values(), strict=True))
        ways_in = np.bincount(arrivals, minlength=len(self._places))
        kinds = np.unique(
            np.column_stack([tasks, next_tasks, terminated]), axis=0, return_inverse=True
        )[1]
        weights = ways_in[entered] / np.bincount(kinds, ways_in[entered])[kinds] ** BALANCE
        outcome = rng.choice(len(weights), shape, p=weights / weights.sum())
        arrival = entered[outcome]
        first_way = np.cumsum(ways_in) - ways_in
        move = np.argsort(arrivals, kind="stable")[
            first_way[arrival] + rng.integers(ways_in[arrival])
        ]

        rows, numbers = np.array(self._places), np.array(sorted(self._codes))
        codes = np.array([self._codes[number] for number in numbers])
        before, after = (
            np.concatenate([rows[place], codes[np.searchsorted(numbers, task[outcome])]], axis=-1)
            for place, task in ((places[move], tasks), (arrival, next_tasks))
        )
        ended, memories = terminated[outcome], np.zeros((*shape, 0), np.float32)
        return ReplayBatch(
            before,
            actions[move],
            rewards[outcome],
            after,
            ended,
            ended,
            tasks[outcome],
            next_tasks[outcome],
            memories,
            memories,
        )

    def world(self, action_count: int) -> World | None:
        """None until it is known where each action leads from each state that was met."""
        if not (self.is_sound and self._states):
            return None
        rows, moves = [], []
        try:
            for task, place in self._states:
                rows.append(np.append(self._places[place], self._codes[task]))
                for action in range(action_count):
                    arrival = self._arrivals[place, action]
                    reward, terminated, next_task = self._outcomes[task, arrival]
                    moves.append((reward, -1 if terminated else self._states[next_task, arrival]))
        except KeyError:
            return None
        rewards, following = np.array(moves).T.reshape(2, -1, action_count)
        return World(np.array(rows), rewards, following.astype(int))

    def _place(self, observation: np.ndarray) -> int:
        row = observation[: self._split]
        place = self._place_of.setdefault(row.tobytes(), len(self._places))
        if place == len(self._places):
            self._places.append(row)
        return place
