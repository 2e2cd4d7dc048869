import numpy as np

from wayfold.algorithms.automata.task_machine import START, TaskMachine

TOGGLE = TaskMachine(np.array([[1, 1], [1, 2], [2, 1]]))
"""Symbol 1 switches between two tasks."""


def test_an_unknown_symbol_changes_no_task():
    assert [TOGGLE.step(state, 1) for state in (START, 1, 2)] == [1, 2, 1]
    assert [TOGGLE.step(state, 9) for state in (START, 1, 2)] == [1, 1, 2]


def test_a_task_that_no_switch_reaches_is_pruned():
    cut = TOGGLE.with_transition(1, 1, 1)
    assert (cut.task_count, cut.pruned().task_count) == (2, 1)
    assert TOGGLE.switches().tolist() == [[False, False], [False, True], [False, True]]
