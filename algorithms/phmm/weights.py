"""Each level's concentration, given its tables, with the weights integrated out."""

from math import lgamma
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import inlined, kernel
from .histories import ARRIVAL, VisitArrays
from .sequences import UNSEEN

# The two hierarchies of Dirichlet distributions, drawn one weight at a time and only on demand.
#
# **States.** Four levels, each the prior of the next: everywhere, this cell, this cell entered from
# that one, and the same after a given state.
#
# **Outcomes.** For each length of history there is a distribution per state, and one for any state
# (the last column). The first has two parents: the shorter history with that state, and the same
# history with any state. The second has one: the shorter history.
#
# A sweep looks at few of the weights. By the Dirichlet's neutrality each can be broken off the
# row's stick when it is first asked for, in any order, so the cost follows the visits and not
# histories x states x states. Until it is drawn, a weight's slot holds -1 - its count.

UNDRAWN = -1.0
SMALLEST = 1e-30  # keeps a weight positive in single precision

AFTER_STATE = ARRIVAL + 1
"""The deepest of the states' levels. The others are numbered by the length of their history."""

SHORTER, POOLED, ANY_SHORTER = range(3)
"""The columns of the outcomes' concentrations: toward the two parents, and toward the one."""

# A row's stick: the length that is left, and its count less the shapes broken off so far.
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


def allocate(visits: VisitArrays, n_states: int) -> tuple[StateWeights, OutcomeWeights]:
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
def state_weight(
    visits: VisitArrays,
    states: StateWeights,
    visit: int,
    level: int,
    row: int,
    state: int,
    rng: np.random.Generator,
) -> float:
    """p(state | row), drawing it and its ancestors if need be. The row is one of the visit's."""
    if states.weight[row, state] > 0:
        return states.weight[row, state]
    parent = 1.0 / states.weight.shape[1]
    for depth in range(level + 1):
        at = row if depth == level else visits.history[visit, depth]
        if states.weight[at, state] < 0:
            concentration = states.concentration[depth]
            shape = UNDRAWN - states.weight[at, state] + concentration * parent
            states.weight[at, state] = _break_off(states.stick[at], shape, concentration, rng)
        parent = states.weight[at, state]
    return parent


@inlined
def outcome_weight(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, state: int, rng: np.random.Generator
) -> float:
    """p(the visit's outcome | its history, state), likewise."""
    order = visits.event.shape[1] - 1
    if visits.event[visit, order] == UNSEEN:
        return 1.0
    if outcomes.weight[visits.event[visit, order], state] < 0:
        draw_outcome_parents(visits, outcomes, visit, state, rng)
        _draw_outcome(visits, outcomes, visit, order, state, rng)
    return outcomes.weight[visits.event[visit, order], state]


@inlined
def draw_outcome_parents(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, state: int, rng: np.random.Generator
) -> None:
    order, any_state = visits.event.shape[1] - 1, outcomes.weight.shape[1] - 1
    for pooled in (1, 0):
        column, lengths = any_state if pooled else state, order + pooled
        if outcomes.weight[visits.event[visit, lengths - 1], column] < 0:
            for length in range(lengths):
                if outcomes.weight[visits.event[visit, length], column] < 0:
                    _draw_outcome(visits, outcomes, visit, length, column, rng)


@inlined
def _draw_outcome(
    visits: VisitArrays,
    outcomes: OutcomeWeights,
    visit: int,
    length: int,
    column: int,
    rng: np.random.Generator,
) -> None:
    event, stick = (
        visits.event[visit, length],
        outcomes.stick[visits.history[visit, length], column],
    )
    shorter, pooled = outcome_priors(visits, outcomes, visit, length, column)
    shape = UNDRAWN - outcomes.weight[event, column] + shorter + pooled
    prior = outcomes.concentration[length, SHORTER] + outcomes.concentration[length, POOLED]
    if column == outcomes.weight.shape[1] - 1:
        prior = outcomes.concentration[length, ANY_SHORTER]
    outcomes.weight[event, column] = _break_off(stick, shape, prior, rng)


@inlined
def outcome_priors(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, length: int, column: int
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
def _break_off(stick: NDArray, shape: float, prior: float, rng: np.random.Generator) -> float:
    stick[SHAPE] -= shape
    piece = stick[LENGTH] * beta_draw(shape, stick[SHAPE] + prior, rng)
    stick[LENGTH] -= piece
    return max(piece, SMALLEST)


@inlined
def beta_draw(shape: float, rest: float, rng: np.random.Generator) -> float:
    """Beta(shape, rest). numba's own never returns when both are tiny."""
    if rest <= 0:  # rounding, at the last weight of a row
        return 1.0
    # Gamma(a) is Gamma(a + 1) exp(-Exponential / a), and the exponents never underflow.
    handicap = 0.0
    if shape < 1:
        handicap += rng.standard_exponential() / shape
        shape += 1
    if rest < 1:
        handicap -= rng.standard_exponential() / rest
        rest += 1
    if abs(handicap) > 100:
        return 1.0 if handicap < 0 else 0.0
    own, others = rng.standard_gamma(shape), rng.standard_gamma(rest)
    return own / (own + (others * np.exp(handicap) if handicap else others))


STEP_SIZES = (1.0, 0.3, 0.1, 0.03)  # the posterior's width falls as the tables grow


class LogNormal(NamedTuple):
    """A prior. By default a concentration lies between 0.04 and 100, 19 times in 20."""

    median: float = 2.0
    log_deviation: float = 2.0


@kernel
def redraw_concentrations(
    visits: VisitArrays,
    states: StateWeights,
    outcomes: OutcomeWeights,
    state_tables: NDArray,
    outcome_tables: NDArray,
    prior: LogNormal,
    rng: np.random.Generator,
) -> None:
    """Call it between counting and the first draw of a weight, while sticks hold the counts."""
    starts = visits.history_starts
    for level in range(AFTER_STATE + 1):
        end = states.rows_used[0] if level == AFTER_STATE else starts[level + 1]
        counts, one = states.stick[starts[level] : end, SHAPE:], slice(level, level + 1)
        _metropolis(states.concentration[one], state_tables[one], counts, prior, rng)
    for length in range(len(outcome_tables)):
        counts = outcomes.stick[starts[length] : starts[length + 1], :, SHAPE]
        values, tables = outcomes.concentration[length], outcome_tables[length]
        _metropolis(values[:ANY_SHORTER], tables[:ANY_SHORTER], counts[:, :-1], prior, rng)
        _metropolis(values[ANY_SHORTER:], tables[ANY_SHORTER:], counts[:, -1:], prior, rng)


@kernel
def _metropolis(
    values: NDArray, tables: NDArray, counts: NDArray, prior: LogNormal, rng: np.random.Generator
) -> None:
    """Update in place the concentrations toward each parent of rows with these counts."""
    sizes, rows = _tally(counts)
    current = _log_density(values, tables, sizes, rows, prior)
    for step in STEP_SIZES:
        for parent in range(len(values)):
            before = values[parent]
            values[parent] *= np.exp(step * rng.standard_normal())
            proposed = _log_density(values, tables, sizes, rows, prior)
            if proposed > current - rng.standard_exponential():
                current = proposed
            else:
                values[parent] = before


@kernel
def _tally(counts: NDArray) -> tuple[NDArray, NDArray]:
    """The distinct counts, and how many rows have each."""
    rows = np.zeros(int(counts.max()) + 1, dtype=np.int32)
    for count in counts.flat:
        rows[int(count)] += 1
    sizes = np.flatnonzero(rows)
    return sizes, rows[sizes]


@kernel
def _log_density(
    values: NDArray, tables: NDArray, sizes: NDArray, rows: NDArray, prior: LogNormal
) -> float:
    """Of the logarithms of `values`, up to a constant."""
    total, density = values.sum(), 0.0
    for parent in range(len(values)):
        density += tables[parent] * np.log(values[parent])
        density -= (np.log(values[parent] / prior.median) / prior.log_deviation) ** 2 / 2
    empty = lgamma(total)
    for index in range(len(sizes)):
        density += rows[index] * (empty - lgamma(total + sizes[index]))
    return density
