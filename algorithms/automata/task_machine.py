"""The task machine: a deterministic finite automaton whose states are tasks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

START = 0
"""The state before an episode's first observation. Every other state is a task."""


@dataclass(frozen=True, eq=False)
class TaskMachine:
    """A table that gives the next task from the current task and one symbol.

    A symbol is a number that stands for an observation, or for a region of observations. A switch
    is a transition that changes the task. Methods that edit a machine return a new one.
    """

    table: np.ndarray
    """(states, symbols): the next state."""
    uses_actions: bool = False
    """Whether a symbol stands for the previous action as well as the observation."""

    @property
    def state_count(self) -> int:
        return len(self.table)

    @property
    def task_count(self) -> int:
        return self.state_count - 1

    def step(self, state: int, symbol: int) -> int:
        """Return the next state.

        A symbol outside the table leaves a task as it is. From START, it acts as symbol 0.
        """
        targets = self._table_as_lists[state]
        if 0 <= symbol < len(targets):
            return targets[symbol]
        return targets[0] if state == START else state

    def switches(self) -> np.ndarray:
        """Return a mask, (states, symbols), of the transitions that change the task.

        In the row of START, it marks those that lead elsewhere than to the commonest first task.
        """
        usual_target = np.arange(self.state_count)
        usual_target[START] = np.bincount(self.table[START]).argmax()
        return self.table != usual_target[:, None]

    def with_table(self, table: np.ndarray) -> "TaskMachine":
        """Return another machine over the same symbols."""
        return TaskMachine(table, self.uses_actions)

    def with_transition(self, state: int, symbol: int, target: int) -> "TaskMachine":
        """Return this machine with one transition redirected to `target`."""
        table = self.table.copy()
        table[state, symbol] = target
        return self.with_table(table)

    def with_new_state(self, targets: np.ndarray) -> "TaskMachine":
        """Return this machine with one more state, whose next states are `targets`, (symbols,)."""
        return self.with_table(np.vstack([self.table, targets]))

    def pruned(self) -> "TaskMachine":
        """Return this machine without the states that cannot be reached from START."""
        reached = np.arange(self.state_count) == START
        while not reached[self.table[reached]].all():
            reached[self.table[reached]] = True
        return self.with_table((np.cumsum(reached) - 1)[self.table[reached]])

    @cached_property
    def _table_as_lists(self) -> list[list[int]]:
        # Looking up one entry is several times faster in lists than in an array.
        return self.table.tolist()
