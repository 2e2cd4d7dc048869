"""Rollouts on discrete observations, as tables of whole numbers, and estimates from those.

Each distinct observation has an id. A move is an observation with an action taken there.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.errors import WayfoldError
from ..automata.task_machine import START, TaskMachine
from ..outcomes import number_distinct

MAX_OBSERVATIONS = 5_000
RESET = -1
"""Stands for the action before an episode's first observation."""

Trace = list[tuple[int, int]]
"""A rollout as entries: each action, from RESET on, with the observation id that it led to."""


class Transitions(NamedTuple):
    """Every step after a reset, (steps,) in each field. A task is a task machine's state."""

    tasks: np.ndarray
    observation_ids: np.ndarray
    actions: np.ndarray
    next_ids: np.ndarray
    terminated: np.ndarray


class TransitionLog:
    """The traces of all rollouts so far. It holds no tasks, so any machine can be run on it."""

    def __init__(self) -> None:
        self.observations: list[np.ndarray] = []
        """The flat observation of each id."""
        self.entry_ids: dict[tuple[int, int], int] = {}
        """A number for each distinct entry: the symbols of a machine that uses actions."""
        self.traces: list[Trace] = []
        self.terminated: list[bool] = []
        self.masks: dict[tuple[int, int], np.ndarray] = {}
        """The action mask at some entries, by the numbers of the trace and of the entry."""
        self._ids: dict[bytes, int] = {}

    def observation_id(self, row: np.ndarray) -> int:
        """Return the id of a flat observation, giving it one if it is new."""
        observation_id = self._ids.setdefault(row.tobytes(), len(self.observations))
        if observation_id == len(self.observations):
            self.observations.append(row)
        if len(self.observations) > MAX_OBSERVATIONS:
            raise WayfoldError(
                f"Over {MAX_OBSERVATIONS:,} distinct observations have turned up, and "
                "`policy='plan'` needs discrete ones that repeat. Use `policy='dqn'`."
            )
        return observation_id

    def begin(self, observation_id: int) -> None:
        """Start a new trace at a reset."""
        self.traces.append([])
        self.terminated.append(False)
        self.extend(RESET, observation_id, terminated=False)

    def extend(self, action: int, next_id: int, *, terminated: bool) -> None:
        """Add a step to the latest trace."""
        self.entry_ids.setdefault((action, next_id), len(self.entry_ids))
        self.traces[-1].append((action, next_id))
        self.terminated[-1] = terminated

    def symbols(self, *, uses_actions: bool) -> np.ndarray:
        """Return a task machine's input for each entry, with the traces laid end to end."""
        entries = (entry for trace in self.traces for entry in trace)
        return np.array([self.entry_ids[entry] if uses_actions else entry[1] for entry in entries])

    def next_task(self, machine: TaskMachine, task: int, action: int, next_id: int) -> int:
        """Return the machine's state after an entry. One that is new to it changes nothing."""
        symbol = self.entry_ids.get((action, next_id), -1) if machine.uses_actions else next_id
        return machine.step(task, symbol)

    def tasks(self, machine: TaskMachine) -> list[list[int]]:
        """Return the machine's state after each entry of each trace."""
        tasks = []
        for trace in self.traces:
            task = START
            tasks.append([task := self.next_task(machine, task, *entry) for entry in trace])
        return tasks

    def transitions(self, machine: TaskMachine) -> Transitions:
        """Return every step, with the task that the machine was in before it."""
        rollouts = zip(self.traces, self.tasks(machine), self.terminated, strict=True)
        rows = [
            (tasks[t - 1], trace[t - 1][1], *trace[t], terminated and t == len(trace) - 1)
            for trace, tasks, terminated in rollouts
            for t in range(1, len(trace))
        ]
        return Transitions(*np.array(rows, dtype=np.int64).reshape(-1, len(Transitions._fields)).T)


_BACKOFF_LEVELS = (
    ("tasks", "next_ids"),
    ("tasks", "actions", "next_ids"),
    ("tasks", "observation_ids", "actions", "next_ids"),
)
"""The fields in which transitions must agree to be averaged, from the coarsest to the finest."""


@dataclass(frozen=True)
class OutcomeModel:
    """Estimates a transition's reward, or its termination, from the most similar logged ones."""

    transitions: Transitions
    values: np.ndarray
    """(steps,): the reward or termination of each transition."""

    @property
    def is_set_by_next_state(self) -> bool:
        """Whether the task and the next observation determine the value."""
        return self._is_determined_by(_BACKOFF_LEVELS[0])

    @property
    def is_random(self) -> bool:
        return not self._is_determined_by(_BACKOFF_LEVELS[-1])

    def expected(self, queries: Transitions, *, finely: bool = True) -> np.ndarray:
        """Return each query's mean value at the finest level that has data, or at the coarsest.

        A query whose task never entered that observation gets the lowest value in the log.
        """
        means = np.full(len(queries.tasks), float(self.values.min()))
        for fields in _BACKOFF_LEVELS if finely else _BACKOFF_LEVELS[:1]:
            columns = [np.append(getattr(self.transitions, f), getattr(queries, f)) for f in fields]
            groups = number_distinct(*columns)
            logged, queried = np.split(groups, [len(self.values)])
            counts = np.bincount(logged, minlength=groups.max() + 1)[queried]
            sums = np.bincount(logged, self.values, groups.max() + 1)[queried]
            np.divide(sums, counts, out=means, where=counts > 0)
        return means

    def _is_determined_by(self, fields: tuple[str, ...]) -> bool:
        groups = number_distinct(*(getattr(self.transitions, field) for field in fields))
        one_of_each = np.zeros(groups.max() + 1)
        one_of_each[groups] = self.values
        return np.allclose(one_of_each[groups], self.values, rtol=1e-6, atol=0)
