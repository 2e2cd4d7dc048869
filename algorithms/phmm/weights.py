"""The two hierarchies of Dirichlet distributions, drawn one weight at a time and only on demand.

**States.** Four levels, each the prior of the next: everywhere, this cell, this cell entered from
that one, and the same after a given state.

**Outcomes.** For each length of history there is a distribution per state, and one for any state
(the last column). The first has two parents: the shorter history with that state, and the same
history with any state. The second has one: the shorter history.

A sweep looks at few of the weights. By the Dirichlet's neutrality each can be broken off the
row's stick when it is first asked for, in any order, so the cost follows the visits and not
histories x states x states. Until it is drawn, a weight's slot holds -1 - its count.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .compiled import inlined, kernel
from .histories import ARRIVAL, Visits

UNDRAWN = -1.0
SMALLEST = 1e-30  # keeps a weight positive in single precision

AFTER_STATE = ARRIVAL + 1
"""The deepest of the states' levels. The others are numbered by the length of their history."""

SHORTER, POOLED, ANY_SHORTER = range(3)
"""The columns of the outcomes' concentrations: toward the two parents, and toward the one."""

# A row's stick: its length that is left, and the Dirichlet parameters' sum that is left.
LENGTH, SHAPE = range(2)


class StateWeights(NamedTuple):
    """R rows: one per history up to ARRIVAL, then one per (arrival, state before) in use."""

    weight: NDArray[np.float32]  # (R, K)
    stick: NDArray[np.float64]  # (R, 2)
    row_after: NDArray[np.int32]  # (histories, K), or 0 while it has none
    rows_used: NDArray[np.int64]  # (1,)
    concentration: NDArray[np.float64]  # (4,)


class OutcomeWeights(NamedTuple):
    weight: NDArray[np.float32]  # (events, K + 1)
    stick: NDArray[np.float64]  # (histories, K + 1, 2)
    concentration: NDArray[np.float64]  # (O + 1, 3)


def allocate(visits: Visits, n_states: int) -> tuple[StateWeights, OutcomeWeights]:
    order = visits.event.shape[1] - 1
    arrivals, histories = visits.history_starts[[ARRIVAL + 1, order + 1]]
    # Rows are handed out from the top, so the pages of those never used are never touched.
    rows = arrivals + (arrivals - visits.history_starts[ARRIVAL]) * n_states
    states = StateWeights(
        np.empty((rows, n_states), dtype=np.float32),
        np.empty((rows, 2)),
        np.empty((arrivals, n_states), dtype=np.int32),
        np.empty(1, dtype=np.int64),
        np.empty(AFTER_STATE + 1),
    )
    outcomes = OutcomeWeights(
        np.empty((visits.n_events, n_states + 1), dtype=np.float32),
        np.empty((histories, n_states + 1, 2)),
        np.empty((order + 1, 3)),
    )
    return states, outcomes


@inlined
def row_after(states: StateWeights, arrival: int, before: int) -> int:
    """The row for an arrival after state `before`, which is 0 at a track's first visit."""
    row = states.row_after[arrival, before]
    if row == 0:
        row = states.row_after[arrival, before] = states.rows_used[0]
        states.rows_used[0] += 1
        for state in range(states.weight.shape[1]):
            states.weight[row, state] = UNDRAWN
        states.stick[row, LENGTH], states.stick[row, SHAPE] = 1.0, 0.0
    return row


@inlined
def draw_state_weight(
    visits: Visits,
    states: StateWeights,
    visit: int,
    row: int,
    state: int,
    rng: np.random.Generator,
) -> float:
    """p(state | row), having drawn whichever of it and its ancestors were still undrawn."""
    parent = 1.0 / states.weight.shape[1]
    for level in range(AFTER_STATE + 1):
        at = row if level == AFTER_STATE else visits.history[visit, level]
        if states.weight[at, state] < 0:
            concentration = states.concentration[level]
            shape = UNDRAWN - states.weight[at, state] + concentration * parent
            states.stick[at, SHAPE] -= shape
            rest = states.stick[at, SHAPE] + concentration
            piece = states.stick[at, LENGTH] * _share(shape, rest, rng)
            states.stick[at, LENGTH] -= piece
            states.weight[at, state] = max(piece, SMALLEST)
        parent = states.weight[at, state]
    return parent


@inlined
def draw_outcome_weight(
    visits: Visits, outcomes: OutcomeWeights, visit: int, state: int, rng: np.random.Generator
) -> float:
    """p(the visit's outcome | its history, state), likewise."""
    weight, stick, any_state = outcomes.weight, outcomes.stick, outcomes.weight.shape[1] - 1
    for length in range(visits.event.shape[1]):
        history, event = visits.history[visit, length], visits.event[visit, length]
        for column in (any_state, np.int64(state)):
            if weight[event, column] < 0:
                shorter, pooled = outcome_priors(visits, outcomes, visit, length, column)
                shape = UNDRAWN - weight[event, column] + shorter + pooled
                stick[history, column, SHAPE] -= shape
                rest = stick[history, column, SHAPE] + total_prior(outcomes, length, column)
                piece = stick[history, column, LENGTH] * _share(shape, rest, rng)
                stick[history, column, LENGTH] -= piece
                weight[event, column] = max(piece, SMALLEST)
    return weight[visits.event[visit, -1], state]


@inlined
def outcome_priors(
    visits: Visits, outcomes: OutcomeWeights, visit: int, length: int, column: int
) -> tuple[float, float]:
    """The pseudo-counts that the visit's outcome gets from each parent."""
    any_state = outcomes.weight.shape[1] - 1
    shorter = 1.0 / visits.n_moves
    if length > 0:
        shorter = outcomes.weight[visits.event[visit, length - 1], column]
    if column == any_state:
        return outcomes.concentration[length, ANY_SHORTER] * shorter, 0.0
    pooled = outcomes.weight[visits.event[visit, length], any_state]
    return (
        outcomes.concentration[length, SHORTER] * shorter,
        outcomes.concentration[length, POOLED] * pooled,
    )


@inlined
def total_prior(outcomes: OutcomeWeights, length: int, column: int) -> float:
    if column == outcomes.weight.shape[1] - 1:
        return outcomes.concentration[length, ANY_SHORTER]
    return outcomes.concentration[length, SHORTER] + outcomes.concentration[length, POOLED]


@kernel
def _share(shape: float, rest: float, rng: np.random.Generator) -> float:
    # Rounding can leave the last of a row with a rest just below zero.
    return rng.beta(shape, rest) if rest > 0 else 1.0
