"""What a fit keeps: each draw's counts, as sparse tables. They hold no track."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import emissions
from .histories import LEAVE, Corpus, destinations
from .sampler import Draw, Hyperparameters
from .seating import count_outcomes, count_states
from .sequences import UNSEEN
from .weights import UNDRAWN, allocate

COMMON_MOVES = 12
"""These are open from every cell, even where nobody has been seen to make them."""
LEAST_POPULARITY = 1e-12
"""Of a cell that has no count: positive, so that entering it never has probability zero."""
WITHHELD = -1
"""In place of an option: the sum of a history's counts that too few people support one by one."""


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


class Kept(NamedTuple):
    """What a posterior keeps of a corpus. A kept history or event has its shorter ones kept too."""

    cell_number: NDArray[np.int32]  # (S + 1,) in the posterior, of each kept cell and of leaving
    addresses: NDArray[np.int64] | None  # of the posterior's cells, which may include new ones
    histories: NDArray[np.bool_]  # (H,)
    events: NDArray[np.bool_]  # (E,)
    pooled: NDArray[np.bool_]  # (E,) other events, whose counts are kept as a sum by history
    states: NDArray[np.bool_]  # (M, K)

    @classmethod
    def everything(cls, corpus: Corpus, n_draws: int, n_states: int) -> Self:
        return cls(
            np.arange(corpus.sequences.n_cells + 1, dtype=np.int32),
            corpus.addresses,
            np.ones(len(corpus.history_keys), bool),
            np.ones(corpus.visits.n_events, bool),
            np.zeros(corpus.visits.n_events, bool),
            np.ones((n_draws, n_states), bool),
        )


def summarise_draws(
    corpus: Corpus, draws: Sequence[Draw], hyper: Hyperparameters, kept: Kept | None = None
) -> Posterior:
    visits, n_states = corpus.visits, hyper.n_states
    kept = kept or Kept.everything(corpus, len(draws), n_states)
    history_keys, history_number = _histories(corpus, kept)
    options, event_option = _options(corpus, kept)
    seen, kept_moves = corpus.sequences.outcomes != UNSEEN, kept.events[: visits.n_moves]
    event_history = np.zeros(visits.n_events, dtype=np.int64)
    event_history[visits.event[seen]] = history_number[visits.history[seen, : corpus.order + 1]]

    states, outcomes = allocate(visits, n_states)
    coefficients, overall, move_weights, state_rows, outcome_rows = [], [], [], [], []
    for draw, kept_states in zip(draws, kept.states, strict=True):
        seating, state_concentration, outcome_concentration = deepcopy(draw)  # writable
        kept_or_any = np.append(kept_states, True)
        count_states(visits, seating, states, np.zeros_like(state_concentration))
        count_outcomes(visits, seating, outcomes, np.zeros_like(outcome_concentration))
        totals = emissions.totals_by_state(visits.statistics, seating.states, n_states)
        totals[~kept_states] = 0
        coefficients.append(emissions.expected_coefficients(totals, hyper.emission))

        counts = (UNDRAWN - states.weight[: states.rows_used[0]]) * kept_states
        overall.append(_shares(counts[0] + state_concentration[0] / n_states))
        history, before = np.arange(len(counts)), np.full(len(counts), n_states)
        arrivals, befores = np.nonzero(states.row_after)
        rows = states.row_after[arrivals, befores]
        history[rows], before[rows] = arrivals, befores
        is_kept = kept_or_any[before] | (before == 0)  # 0 also stands for a track's start
        row, state = np.nonzero(counts * is_kept[:, None])
        state_rows.append((history_number[history[row]], before[row], state, counts[row, state]))

        counts = (UNDRAWN - outcomes.weight) * kept_or_any
        by_move = counts[: visits.n_moves][kept_moves].T
        move_weights.append(_move_weights(by_move, outcome_concentration[0]))
        event, state = np.nonzero(counts * (kept.events | kept.pooled)[:, None])
        outcome_rows.append(
            _pool_withheld(event_history[event], state, event_option[event], counts[event, state])
        )

    return Posterior(
        history_keys,
        *options,
        _popularity(corpus, kept),
        np.array(coefficients),
        np.array(overall),
        np.array(move_weights),
        np.array([draw.state_concentration for draw in draws]),
        *_sparse(state_rows, len(history_keys)),
        np.array([draw.outcome_concentration for draw in draws]),
        *_sparse(outcome_rows, len(history_keys)),
    )


def _histories(corpus: Corpus, kept: Kept) -> tuple[NDArray, NDArray]:
    """The posterior's history keys, and the number there of each history of the corpus, or 0."""
    old_width, width = len(kept.cell_number), int(kept.cell_number[-1]) + 1
    longer = old_width + np.flatnonzero(kept.histories[old_width:])
    number = np.zeros(len(corpus.history_keys), np.int64)
    number[1:old_width] = (1 + kept.cell_number[:-1]) * kept.histories[1:old_width]
    number[longer] = width + np.arange(len(longer))
    parent, before = np.divmod(corpus.history_keys[longer], old_width)
    return np.r_[
        -1, np.arange(width - 1), number[parent] * width + kept.cell_number[before]
    ], number


def _options(corpus: Corpus, kept: Kept) -> tuple[tuple[NDArray, NDArray, NDArray], NDArray]:
    """The posterior's three arrays of options, and the option of each event of the corpus."""
    sequences, events, width = corpus.sequences, corpus.visits.event, int(kept.cell_number[-1]) + 1
    moves = np.flatnonzero(kept.events[: len(corpus.moves)])
    codes = corpus.moves[moves]
    if kept.addresses is None:  # a move is then the cell that is entered
        codes[codes != LEAVE] = kept.cell_number[codes[codes != LEAVE]]
    seen = sequences.outcomes != UNSEEN
    uses = np.bincount(events[seen, 0], minlength=len(corpus.moves))[moves]
    common = np.union1d(np.argsort(-uses, kind="stable")[:COMMON_MOVES], [len(moves) - 1])
    reached = destinations(kept.addresses, codes[common], width - 1)
    source, column = np.nonzero(reached >= 0)

    at = seen & kept.events[events[:, 1]]
    cells = kept.cell_number[sequences.cells[at]]
    taken = cells * np.int64(width) + kept.cell_number[sequences.outcomes[at]]
    keys = np.append(taken, source * width + reached[source, column])
    keys, first = np.unique(keys, return_index=True)
    option_move = np.append(np.searchsorted(moves, events[at, 0]), common[column])[first]
    starts = np.searchsorted(keys, np.arange(width + 1) * width)
    event_option = np.zeros(corpus.visits.n_events, dtype=np.int64)
    event_option[events[at]] = (np.searchsorted(keys, taken) - starts[cells])[:, None]
    return (starts, keys % width, option_move), np.where(kept.events, event_option, WITHHELD)


def _popularity(corpus: Corpus, kept: Kept) -> NDArray:
    outcomes, width = corpus.sequences.outcomes, len(kept.cell_number)
    entries = np.bincount(outcomes[outcomes != UNSEEN], minlength=width) + 1.0
    is_kept = np.append(kept.histories[1:width], True)
    weights = np.full(kept.cell_number[-1] + 1, LEAST_POPULARITY)
    weights[kept.cell_number[is_kept]] = entries[is_kept]
    return _shares(weights)


def _pool_withheld(
    history: NDArray, state: NDArray, option: NDArray, count: NDArray
) -> tuple[NDArray, ...]:
    """Add up the withheld counts of each history and state. One with no other count is left out."""
    is_kept = option != WITHHELD
    if is_kept.all():
        return history, state, option, count
    keys = history * (state.max() + 1) + state
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    withheld = np.bincount(row, count * ~is_kept)
    is_mixed = (np.bincount(row, is_kept) > 0) & (withheld > 0)
    sums = history[first], state[first], np.full(len(first), WITHHELD), withheld
    columns = zip((history, state, option, count), sums, strict=True)
    return tuple(np.append(own[is_kept], added[is_mixed]) for own, added in columns)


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
