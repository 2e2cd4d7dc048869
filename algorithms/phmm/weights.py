"""The model's two hierarchies of Dirichlet distributions: their weights and concentrations.

**States** have four back-off levels, each the prior of the next: everywhere, in this cell, in this
cell entered from that one, and the same after a given state.

**Outcomes** have, for each length of history, a distribution per state and a *pooled* one for any
state, in the last column. A state's distribution has two parents: the shorter history with that
state, and the pooled distribution of the same history. A pooled distribution has one parent: the
pooled distribution of the shorter history.

A sweep looks at few of the weights. By the Dirichlet's neutrality, each can be broken off its row's
stick when it is first needed, in any order. So the cost is proportional to the visits, and not to
histories x states x states. Until a weight is drawn, its slot holds `UNDRAWN` minus its count.

Each back-off level's concentration is resampled by random-walk Metropolis on its logarithm. With
the weights integrated out, a concentration `alpha` with `m` tables has the likelihood alpha**m x
the product over its rows of Gamma(alpha) / Gamma(alpha + the row's customers).
"""

from math import lgamma
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..kernels import inlined, kernel
from .histories import PAIR, VisitArrays
from .sequences import UNSEEN

UNDRAWN = -1.0
SMALLEST = 1e-30  # keeps a weight positive in single precision

AFTER_STATE = PAIR + 1
"""The states' deepest back-off level. The others are numbered by the length of their history."""

SHORTER, POOLED, POOLED_SHORTER = range(3)
"""The columns of the outcome concentrations: from a state's distribution toward its two parents,
and from a pooled distribution toward its one."""

LENGTH, SHAPE = range(2)
"""The columns of a stick: its remaining length, and its row's count less the shapes broken off."""


class StateWeights(NamedTuple):
    """The state hierarchy, as R rows of weights.

    There is one row for each history of up to two cells, and then one for each pair of cells and
    previous state that is in use.
    """

    weight: NDArray[np.float32]  # (R, K)
    stick: NDArray[np.float64]  # (R, 2)
    row_after: NDArray[np.int32]  # (histories, K) the row after each state, or 0 if none yet
    rows_used: NDArray[np.int64]  # (1,)
    concentration: NDArray[np.float64]  # (4,)


class OutcomeWeights(NamedTuple):
    """The outcome hierarchy: a weight for each event and state. Column K is the pooled one."""

    weight: NDArray[np.float32]  # (events, K + 1)
    stick: NDArray[np.float64]  # (histories, K + 1, 2)
    concentration: NDArray[np.float64]  # (O + 1, 3)


def allocate_weights(visits: VisitArrays, n_states: int) -> tuple[StateWeights, OutcomeWeights]:
    """Allocate both hierarchies. `count_seating` initialises them."""
    order = visits.event.shape[1] - 1
    n_short, n_histories = visits.history_starts[[PAIR + 1, order + 1]]
    # Rows are used in order, so the memory pages of the unused ones are never touched.
    n_rows = n_short + (n_short - visits.history_starts[PAIR]) * n_states
    weight, stick = np.empty((n_rows, n_states), np.float32), np.empty((n_rows, 2))
    rows_after, rows_used = np.empty((n_short, n_states), np.int32), np.empty(1, np.int64)
    states = StateWeights(weight, stick, rows_after, rows_used, np.empty(AFTER_STATE + 1))
    weight = np.empty((visits.n_events, n_states + 1), np.float32)
    stick = np.empty((n_histories, n_states + 1, 2))
    return states, OutcomeWeights(weight, stick, np.empty((order + 1, 3)))


@inlined
def row_after(states: StateWeights, pair: int, previous: int) -> int:
    """Return the row for a pair of cells after state `previous`, which is 0 at a track's start."""
    row = states.row_after[pair, previous]
    if row == 0:
        row = states.row_after[pair, previous] = states.rows_used[0]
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
    rng: Generator,
) -> float:
    """Return p(state | row), drawing it and its ancestors if need be. `row` is the visit's own."""
    if states.weight[row, state] > 0:
        return states.weight[row, state]
    parent = 1.0 / states.weight.shape[1]
    for depth in range(level + 1):
        depth_row = row if depth == level else visits.history[visit, depth]
        if states.weight[depth_row, state] < 0:
            concentration = states.concentration[depth]
            shape = UNDRAWN - states.weight[depth_row, state] + concentration * parent
            states.weight[depth_row, state] = _break_stick(
                states.stick[depth_row], shape, concentration, rng
            )
        parent = states.weight[depth_row, state]
    return parent


@inlined
def outcome_weight(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, state: int, rng: Generator
) -> float:
    """Return p(the visit's outcome | its history, state), drawing it if need be."""
    order = visits.event.shape[1] - 1
    if visits.event[visit, order] == UNSEEN:
        return 1.0
    if outcomes.weight[visits.event[visit, order], state] < 0:
        draw_outcome_parents(visits, outcomes, visit, state, rng)
        _draw_outcome(visits, outcomes, visit, order, state, rng)
    return outcomes.weight[visits.event[visit, order], state]


@inlined
def draw_outcome_parents(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, state: int, rng: Generator
) -> None:
    """Draw the weights that the visit's outcome backs off to: the pooled ones, then the state's."""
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
    rng: Generator,
) -> None:
    """Draw one weight, whose parents have been drawn."""
    event, stick = (
        visits.event[visit, length],
        outcomes.stick[visits.history[visit, length], column],
    )
    shorter, pooled = outcome_priors(visits, outcomes, visit, length, column)
    shape = UNDRAWN - outcomes.weight[event, column] + shorter + pooled
    prior = outcomes.concentration[length, SHORTER] + outcomes.concentration[length, POOLED]
    if column == outcomes.weight.shape[1] - 1:
        prior = outcomes.concentration[length, POOLED_SHORTER]
    outcomes.weight[event, column] = _break_stick(stick, shape, prior, rng)


@inlined
def outcome_priors(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, length: int, column: int
) -> tuple[float, float]:
    """Return the pseudo-counts of the visit's outcome from the shorter and the pooled parent."""
    any_state = outcomes.weight.shape[1] - 1
    shorter = 1.0 / visits.n_moves
    if length > 0:
        shorter = outcomes.weight[visits.event[visit, length - 1], column]
    if column == any_state:
        return outcomes.concentration[length, POOLED_SHORTER] * shorter, 0.0
    pooled = outcomes.weight[visits.event[visit, length], any_state]
    return (
        outcomes.concentration[length, SHORTER] * shorter,
        outcomes.concentration[length, POOLED] * pooled,
    )


@inlined
def _break_stick(stick: NDArray, shape: float, prior: float, rng: Generator) -> float:
    """Break off the next weight of a Dirichlet draw whose concentration is `prior`."""
    stick[SHAPE] -= shape
    piece = stick[LENGTH] * beta_draw(shape, stick[SHAPE] + prior, rng)
    stick[LENGTH] -= piece
    return max(piece, SMALLEST)


@inlined
def beta_draw(shape: float, rest: float, rng: Generator) -> float:
    """Draw from Beta(shape, rest). numba's own sampler never returns when both are tiny."""
    if rest <= 0:  # rounding, at the last weight of a row
        return 1.0
    # Gamma(a) is Gamma(a + 1) exp(-Exponential / a), and the exponents never underflow.
    log_ratio = 0.0
    if shape < 1:
        log_ratio += rng.standard_exponential() / shape
        shape += 1
    if rest < 1:
        log_ratio -= rng.standard_exponential() / rest
        rest += 1
    if abs(log_ratio) > 100:
        return 1.0 if log_ratio < 0 else 0.0
    own, others = rng.standard_gamma(shape), rng.standard_gamma(rest)
    return own / (own + (others * np.exp(log_ratio) if log_ratio else others))


STEP_SIZES = (1.0, 0.3, 0.1, 0.03)  # Several, since the posterior narrows as the tables grow.


class LogNormalPrior(NamedTuple):
    """The prior of a concentration. By default 95% of it lies between 0.04 and 100."""

    median: float = 2.0
    log_deviation: float = 2.0


@kernel
def resample_concentrations(
    visits: VisitArrays,
    states: StateWeights,
    outcomes: OutcomeWeights,
    state_tables: NDArray,
    outcome_tables: NDArray,
    prior: LogNormalPrior,
    rng: Generator,
) -> None:
    """Resample every concentration in place, given the table counts of its level.

    Call it after counting and before any weight is drawn, while the sticks still hold the counts.
    """
    starts = visits.history_starts
    histogram = np.zeros((2, len(visits.step) + 1))
    for level in range(AFTER_STATE + 1):
        end = states.rows_used[0] if level == AFTER_STATE else starts[level + 1]
        counts, own = states.stick[starts[level] : end, SHAPE:], slice(level, level + 1)
        _metropolis(states.concentration[own], state_tables[own], counts, histogram, prior, rng)
    for length in range(len(outcome_tables)):
        counts = outcomes.stick[starts[length] : starts[length + 1], :, SHAPE]
        values, tables, split = (
            outcomes.concentration[length],
            outcome_tables[length],
            POOLED_SHORTER,
        )
        _metropolis(values[:split], tables[:split], counts[:, :-1], histogram, prior, rng)
        _metropolis(values[split:], tables[split:], counts[:, -1:], histogram, prior, rng)


@inlined
def _metropolis(
    values: NDArray,
    tables: NDArray,
    counts: NDArray,
    histogram: NDArray,
    prior: LogNormalPrior,
    rng: Generator,
) -> None:
    """Update one level's concentrations in place. `counts` holds the customers of each row.

    `histogram` is scratch for the distinct counts, and for how many rows have each count.
    """
    sizes, rows, distinct = histogram[0], histogram[1], 0
    for count in counts.flat:
        if count and not rows[int(count)]:
            sizes[distinct], distinct = count, distinct + 1
        rows[int(count)] += 1
    current = _log_density(values, tables, sizes[:distinct], rows, prior)
    for step in STEP_SIZES:
        for parent in range(len(values)):
            old_value = values[parent]
            values[parent] *= np.exp(step * rng.standard_normal())
            proposed = _log_density(values, tables, sizes[:distinct], rows, prior)
            if proposed > current - rng.standard_exponential():
                current = proposed
            else:
                values[parent] = old_value
    for index in range(distinct):
        rows[int(sizes[index])] = 0


@inlined
def _log_density(
    values: NDArray, tables: NDArray, sizes: NDArray, rows: NDArray, prior: LogNormalPrior
) -> float:
    """Return the log posterior density of the logarithms of `values`, up to a constant."""
    total = density = 0.0
    for parent in range(len(values)):
        total += values[parent]
        density += tables[parent] * np.log(values[parent])
        z_score = np.log(values[parent] / prior.median) / prior.log_deviation
        density -= z_score * z_score / 2
    empty = lgamma(total)
    for size in sizes:
        density += rows[int(size)] * (empty - lgamma(total + size))
    return density
