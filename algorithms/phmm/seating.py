"""The Chinese restaurant franchise: which levels of each hierarchy a visit counts toward.

A visit always counts at the deepest level. It also counts at a parent if it opens a new table,
which it does with probability prior / (prior + earlier visits). The sum of those Bernoulli draws is
the table count, with no Stirling numbers. Each visit's levels are kept as the bits of a number.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import bare, inlined
from .histories import ARRIVAL, VisitArrays
from .sequences import UNSEEN
from .weights import (
    AFTER_STATE,
    ANY_SHORTER,
    LENGTH,
    POOLED,
    SHAPE,
    SHORTER,
    UNDRAWN,
    OutcomeWeights,
    StateWeights,
    draw_outcome_parents,
    outcome_priors,
    row_after,
    state_weight,
)


class Seating(NamedTuple):
    """Every discrete unknown of the model, in four bytes a visit."""

    states: NDArray[np.uint8]  # (N,)
    state_route: NDArray[np.uint8]  # (N,) bit L: opened a table at level L
    outcome_route: NDArray[np.uint16]  # (N,) bit `outcome_bit`: opened a table toward that parent


@inlined
def outcome_bit(length: int, parent: int) -> int:
    return 1 << (3 * length + parent)


@bare
def count_states(
    visits: VisitArrays, seating: Seating, states: StateWeights, tables: NDArray
) -> None:
    """Forget the weights and put the counts in their place. Add up each level's `tables`."""
    shared = len(states.row_after)
    states.weight[:shared] = UNDRAWN
    states.stick[:shared, LENGTH], states.stick[:shared, SHAPE] = 1.0, 0.0
    states.row_after[:] = 0
    states.rows_used[0] = shared
    for visit in range(len(visits.step)):
        before = seating.states[visit - 1] if visits.step[visit] else 0
        row = row_after(states, visits.history[visit, ARRIVAL], before)
        for level in range(AFTER_STATE, -1, -1):
            at = row if level == AFTER_STATE else visits.history[visit, level]
            states.weight[at, seating.states[visit]] -= 1
            states.stick[at, SHAPE] += 1
            if not seating.state_route[visit] & (1 << level):
                break
            tables[level] += 1


@bare
def count_outcomes(
    visits: VisitArrays, seating: Seating, outcomes: OutcomeWeights, tables: NDArray
) -> None:
    """As `count_states`. The tables have the shape of the concentrations."""
    outcomes.weight[:] = UNDRAWN
    outcomes.stick[:, :, LENGTH], outcomes.stick[:, :, SHAPE] = 1.0, 0.0
    any_state = outcomes.weight.shape[1] - 1
    for visit in range(len(visits.step)):
        if visits.event[visit, 0] == UNSEEN:
            continue
        length, column = visits.event.shape[1] - 1, int(seating.states[visit])
        route = seating.outcome_route[visit]
        while length >= 0:
            outcomes.weight[visits.event[visit, length], column] -= 1
            outcomes.stick[visits.history[visit, length], column, SHAPE] += 1
            parent = ANY_SHORTER if column == any_state else SHORTER
            if route & outcome_bit(length, parent):
                tables[length, parent] += 1
                length -= 1
            elif column != any_state and route & outcome_bit(length, POOLED):
                tables[length, POOLED] += 1
                column = any_state
            else:
                break


@bare
def seat_states(
    visits: VisitArrays,
    seating: Seating,
    states: StateWeights,
    seated: NDArray,
    rng: np.random.Generator,
) -> None:
    """Draw the routes, given the states. `seated` is room for a count per weight."""
    seated[: states.rows_used[0]] = 0
    n_states = states.weight.shape[1]
    for visit in range(len(visits.step)):
        state, route = seating.states[visit], 0
        before = seating.states[visit - 1] if visits.step[visit] else 0
        at = states.row_after[visits.history[visit, ARRIVAL], before]
        for level in range(AFTER_STATE, -1, -1):
            above = visits.history[visit, max(level - 1, 0)]
            earlier = seated[at, state]
            seated[at, state] += 1
            if earlier:
                parent = 1.0 / n_states
                if level:
                    parent = state_weight(visits, states, visit, level - 1, above, state, rng)
                prior = states.concentration[level] * parent
                if rng.random() * (prior + earlier) > prior:
                    break
            route |= 1 << level
            at = above
        seating.state_route[visit] = route


@bare
def seat_outcomes(
    visits: VisitArrays,
    seating: Seating,
    outcomes: OutcomeWeights,
    seated: NDArray,
    rng: np.random.Generator,
) -> None:
    seated[:] = 0
    any_state = outcomes.weight.shape[1] - 1
    for visit in range(len(visits.step)):
        if visits.event[visit, 0] == UNSEEN:
            continue
        length, column, route = visits.event.shape[1] - 1, int(seating.states[visit]), 0
        draw_outcome_parents(visits, outcomes, visit, column, rng)
        while length >= 0:
            event = visits.event[visit, length]
            shorter, pooled = outcome_priors(visits, outcomes, visit, length, column)
            choice = rng.random() * (shorter + pooled + seated[event, column])
            seated[event, column] += 1
            if choice <= shorter:
                route |= outcome_bit(length, ANY_SHORTER if column == any_state else SHORTER)
                length -= 1
            elif choice <= shorter + pooled:
                route |= outcome_bit(length, POOLED)
                column = any_state
            else:
                break
        seating.outcome_route[visit] = route
