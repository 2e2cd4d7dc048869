"""Replaying each move under other tasks, for as long as every step so far shows that to be sound.

It is sound if a move leads to one place whatever the task, and if the task and that place settle
the pay, the ending and the next task. Nothing is guessed: that place was entered under that task.
"""

import numpy as np

from .optimality import World
from .replay import BALANCE, Steps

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

    def add(self, steps: Steps) -> None:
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

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Steps:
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
        return Steps(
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
