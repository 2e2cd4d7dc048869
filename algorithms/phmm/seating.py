"""Table counts of the Chinese restaurant franchise (Teh et al., 2006).

A visit is a customer at the deepest back-off level of each hierarchy. It also counts at the parent
level if it opens a new table, which it does with probability prior / (prior + earlier customers).
The sum of those Bernoulli draws is the table count, so no Stirling numbers are needed. The levels
at which a visit opened a table are stored as the bits of one number.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..kernels import bare, inlined
from .histories import PAIR, VisitArrays
from .sequences import UNSEEN
from .weights import (
    AFTER_STATE,
    LENGTH,
    POOLED,
    POOLED_SHORTER,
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
    """Every discrete latent variable of the model, in four bytes a visit."""

    states: NDArray[np.uint8]  # (N,)
    state_backoff: NDArray[np.uint8]  # (N,) bit L: opened a table at level L
    outcome_backoff: NDArray[np.uint16]  # (N,) bit `outcome_bit`: a table toward that parent


@inlined
def outcome_bit(length: Any, parent: int) -> Any:
    """Return the bit for backing off from a history of this `length` toward this `parent`."""
    return 1 << (3 * length + parent)


def count_seating(
    visits: VisitArrays, seating: Seating, states: StateWeights, outcomes: OutcomeWeights
) -> tuple[NDArray, NDArray]:
    """Reset the weights to undrawn, and put each one's count in its place.

    Returns each hierarchy's table counts, which have the shape of its concentrations.
    """
    n_shared_rows = states.rows_used[0] = len(states.row_after)
    states.row_after[:] = 0
    states.weight[:n_shared_rows] = outcomes.weight[:] = UNDRAWN
    for stick in states.stick[:n_shared_rows], outcomes.stick:
        stick[..., LENGTH], stick[..., SHAPE] = 1.0, 0.0
    tables = np.zeros_like(states.concentration), np.zeros_like(outcomes.concentration)
    _count_states(visits, seating, states, tables[0])
    _count_outcomes(visits, seating, outcomes, tables[1])
    return tables


@bare
def _count_states(
    visits: VisitArrays, seating: Seating, states: StateWeights, tables: NDArray
) -> None:
    for visit in range(len(visits.step)):
        previous = seating.states[visit - 1] if visits.step[visit] else 0
        row = row_after(states, visits.history[visit, PAIR], previous)
        for level in range(AFTER_STATE, -1, -1):
            level_row = row if level == AFTER_STATE else visits.history[visit, level]
            states.weight[level_row, seating.states[visit]] -= 1  # It holds UNDRAWN - count.
            states.stick[level_row, SHAPE] += 1
            if not seating.state_backoff[visit] & (1 << level):
                break
            tables[level] += 1


@bare
def _count_outcomes(
    visits: VisitArrays, seating: Seating, outcomes: OutcomeWeights, tables: NDArray
) -> None:
    any_state = outcomes.weight.shape[1] - 1
    for visit in range(len(visits.step)):
        if visits.event[visit, 0] == UNSEEN:
            continue
        length, column = visits.event.shape[1] - 1, int(seating.states[visit])
        bits = seating.outcome_backoff[visit]
        while length >= 0:
            outcomes.weight[visits.event[visit, length], column] -= 1
            outcomes.stick[visits.history[visit, length], column, SHAPE] += 1
            parent = POOLED_SHORTER if column == any_state else SHORTER
            if bits & outcome_bit(length, parent):
                tables[length, parent] += 1
                length -= 1
            elif column != any_state and bits & outcome_bit(length, POOLED):
                tables[length, POOLED] += 1
                column = any_state
            else:
                break


@bare
def seat_states(
    visits: VisitArrays, seating: Seating, states: StateWeights, seated: NDArray, rng: Generator
) -> None:
    """Resample the tables that each visit's state opens. `seated` is scratch for the counts."""
    seated[: states.rows_used[0]] = 0
    n_states = states.weight.shape[1]
    for visit in range(len(visits.step)):
        state, bits = seating.states[visit], 0
        previous = seating.states[visit - 1] if visits.step[visit] else 0
        row = states.row_after[visits.history[visit, PAIR], previous]
        for level in range(AFTER_STATE, -1, -1):
            parent_row = visits.history[visit, max(level - 1, 0)]
            earlier = seated[row, state]
            seated[row, state] += 1
            if earlier:
                parent = 1.0 / n_states
                if level:
                    parent = state_weight(visits, states, visit, level - 1, parent_row, state, rng)
                prior = states.concentration[level] * parent
                if rng.random() * (prior + earlier) > prior:
                    break
            bits |= 1 << level
            row = parent_row
        seating.state_backoff[visit] = bits


@bare
def seat_outcomes(
    visits: VisitArrays, seating: Seating, outcomes: OutcomeWeights, seated: NDArray, rng: Generator
) -> None:
    """Resample the tables that each visit's outcome opens, and the parent of each table."""
    seated[:] = 0
    any_state = outcomes.weight.shape[1] - 1
    for visit in range(len(visits.step)):
        if visits.event[visit, 0] == UNSEEN:
            continue
        length, column, bits = visits.event.shape[1] - 1, int(seating.states[visit]), 0
        draw_outcome_parents(visits, outcomes, visit, column, rng)
        while length >= 0:
            event = visits.event[visit, length]
            shorter, pooled = outcome_priors(visits, outcomes, visit, length, column)
            choice = rng.random() * (shorter + pooled + seated[event, column])
            seated[event, column] += 1
            if choice <= shorter:
                bits |= outcome_bit(length, POOLED_SHORTER if column == any_state else SHORTER)
                length -= 1
            elif choice <= shorter + pooled:
                bits |= outcome_bit(length, POOLED)
                column = any_state
            else:
                break
        seating.outcome_backoff[visit] = bits
