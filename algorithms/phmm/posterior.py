"""What a fit keeps: each draw's counts, as sparse tables. They hold no track."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import emissions
from .histories import Corpus
from .moves import destinations
from .sampler import Draw, Hyperparameters
from .seating import count_outcomes, count_states
from .sequences import UNSEEN
from .weights import UNDRAWN, allocate

COMMON_MOVES = 12
"""These are open from every cell, even where nobody has been seen to make them."""


class Posterior(NamedTuple):
    """M draws of a model with S cells, K states, H histories and order O.

    A cell's *options* are the outcomes that forecasts weigh one by one. What probability is left
    is spread over all outcomes by their popularity. Cell S stands for any unknown cell, and has no
    options. Each sparse table is sorted by key, and `starts[draw, history]` is where a history's
    entries begin. The column K stands for "any state".
    """

    history_keys: NDArray[np.int64]  # (H,)
    option_starts: NDArray[np.int64]  # (S + 2,)
    option_outcome: NDArray[np.int64]
    option_move: NDArray[np.int64]
    popularity: NDArray[np.float64]  # (S + 1,)
    coefficients: NDArray[np.float64]  # (M, P, K) of the Gaussians
    overall: NDArray[np.float64]  # (M, K) p(state)
    move_weights: NDArray[np.float64]  # (M, K + 1, moves) p(move | state)
    state_concentration: NDArray[np.float64]  # (M, 4)
    state_starts: NDArray[np.int64]  # (M, H + 1)
    state_table: NDArray[np.int32]  # rows of: state before, state, count
    outcome_concentration: NDArray[np.float64]  # (M, O + 1, 3)
    outcome_starts: NDArray[np.int64]  # (M, H + 1)
    outcome_table: NDArray[np.int32]  # rows of: state, option, count


def summarise_draws(corpus: Corpus, draws: Sequence[Draw], hyper: Hyperparameters) -> Posterior:
    visits, n_states, n_cells = corpus.visits, hyper.n_states, corpus.sequences.n_cells
    seen = corpus.sequences.outcomes != UNSEEN
    cells, went = corpus.sequences.cells[seen], corpus.sequences.outcomes[seen]
    option_keys, option_move = _options(corpus, cells, went, visits.event[seen, 0])
    option_starts = np.searchsorted(option_keys, np.arange(n_cells + 2) * (n_cells + 1))
    taken = np.searchsorted(option_keys, cells * np.int64(n_cells + 1) + went)
    history_of, option_of = np.zeros((2, visits.n_events), dtype=np.int64)
    history_of[visits.event[seen]] = visits.history[seen, : corpus.order + 1]
    option_of[visits.event[seen]] = (taken - option_starts[cells])[:, None]

    states, outcomes = allocate(visits, n_states)
    coefficients, overall, move_weights, state_rows, outcome_rows = [], [], [], [], []
    for seating, state_concentration, outcome_concentration in map(deepcopy, draws):  # writable
        count_states(visits, seating, states, np.zeros_like(state_concentration))
        count_outcomes(visits, seating, outcomes, np.zeros_like(outcome_concentration))
        totals = emissions.totals_by_state(visits.statistics, seating.states, n_states)
        coefficients.append(emissions.expected_coefficients(totals, hyper.emission))

        counts = UNDRAWN - states.weight[: states.rows_used[0]]
        overall.append(_shares(counts[0] + state_concentration[0] / n_states))
        history, before = np.arange(len(counts)), np.full(len(counts), n_states)
        arrivals, befores = np.nonzero(states.row_after)
        rows = states.row_after[arrivals, befores]
        history[rows], before[rows] = arrivals, befores
        row, state = np.nonzero(counts)
        state_rows.append((history[row], before[row], state, counts[row, state]))

        counts = UNDRAWN - outcomes.weight
        move_weights.append(_move_weights(counts[: visits.n_moves].T, outcome_concentration[0]))
        event, state = np.nonzero(counts)
        outcome_rows.append((history_of[event], state, option_of[event], counts[event, state]))

    return Posterior(
        corpus.history_keys,
        option_starts,
        option_keys % (n_cells + 1),
        option_move,
        _shares(np.bincount(went, minlength=n_cells + 1) + 1.0),
        np.array(coefficients),
        np.array(overall),
        np.array(move_weights),
        np.array([draw.state_concentration for draw in draws]),
        *_sparse(state_rows, len(corpus.history_keys)),
        np.array([draw.outcome_concentration for draw in draws]),
        *_sparse(outcome_rows, len(corpus.history_keys)),
    )


def _options(
    corpus: Corpus, cells: NDArray, went: NDArray, moves: NDArray
) -> tuple[NDArray, NDArray]:
    """Ascending keys of (cell, outcome), and the move of each."""
    n_cells, n_moves = corpus.sequences.n_cells, len(corpus.moves)
    common = np.argsort(-np.bincount(moves, minlength=n_moves), kind="stable")[:COMMON_MOVES]
    common = np.union1d(common, [n_moves - 1])  # leaving
    reached = destinations(corpus.addresses, corpus.moves[common], n_cells)
    source, column = np.nonzero(reached >= 0)
    keys = np.append(cells, source) * (n_cells + 1) + np.append(went, reached[source, column])
    keys, first = np.unique(keys, return_index=True)
    return keys, np.append(moves, common[column])[first].astype(np.int64)


def _move_weights(counts: NDArray, concentration: NDArray) -> NDArray:
    shorter, pooled, any_shorter = concentration
    uniform = 1 / counts.shape[1]
    any_state = _shares(counts[-1] + any_shorter * uniform)
    return np.vstack([_shares(counts[:-1] + shorter * uniform + pooled * any_state), any_state])


def _shares(weights: NDArray) -> NDArray:
    weights = weights.astype(np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)


def _sparse(draws: Sequence[tuple[NDArray, ...]], n_histories: int) -> tuple[NDArray, NDArray]:
    """Sort each draw's columns by history and the rest, and stack the draws."""
    starts, tables, offset = [], [], 0
    for history, *columns in draws:
        order = np.lexsort((columns[1], columns[0], history))
        order = order[history[order] > 0]  # the empty history is kept dense
        starts.append(offset + np.searchsorted(history[order], np.arange(n_histories + 1)))
        tables.append(np.column_stack([column[order].astype(np.int32) for column in columns]))
        offset += len(order)
    return np.array(starts), np.concatenate(tables)
