"""The fitted model: each posterior draw's counts, as sparse tables that hold no track."""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import emissions
from .histories import LEAVE, Corpus, move_targets
from .sampler import Draw, Hyperparameters
from .seating import count_seating
from .sequences import UNSEEN
from .weights import UNDRAWN, allocate_weights

COMMON_MOVES = 12
"""This many of the commonest moves are possible from every cell, even where nobody made them."""
MIN_POPULARITY = 1e-12
"""The popularity of a cell with no count, so that entering it never has probability zero."""
WITHHELD = -1
"""Marks the sum of a history's counts that too few people support one by one."""


class Posterior(NamedTuple):
    """M draws of a model with S cells, K states, H histories and order O.

    A cell's *candidates* are the outcomes whose probabilities a forecast computes one by one. The
    remaining probability is spread over all outcomes by their popularity. Cell S stands for any
    unknown cell, and has no candidates.

    Each sparse table is sorted by key, and `starts[draw, history]` is where a history's entries
    begin. The key K stands for "any state".
    """

    history_keys: NDArray[np.int64]  # (H,) as in `Corpus`
    candidate_starts: NDArray[np.int64]  # (S + 2,) where each cell's candidates begin
    candidate_outcome: NDArray[np.int64]  # (candidates,)
    candidate_move: NDArray[np.int64]  # (candidates,) the move that leads to that outcome
    popularity: NDArray[np.float64]  # (S + 1,) each outcome's share of all outcomes
    coefficients: NDArray[np.float64]  # (M, P, K) of the Gaussians
    overall: NDArray[np.float64]  # (M, K) p(state)
    move_weights: NDArray[np.float64]  # (M, moves, K + 1) p(move | state)
    state_concentration: NDArray[np.float64]  # (M, 4)
    state_starts: NDArray[np.int64]  # (M, H + 1)
    state_table: NDArray[np.int32]  # rows of: previous state, state, count
    outcome_concentration: NDArray[np.float64]  # (M, O + 1, 3)
    outcome_starts: NDArray[np.int64]  # (M, H + 1)
    outcome_table: NDArray[np.int32]  # rows of: state, candidate, count


class Retained(NamedTuple):
    """Masks of what a posterior keeps of a corpus with E events.

    If a history or an event is kept, so are its shorter ones.
    """

    cell_number: NDArray[np.int32]  # (S + 1,) in the posterior, of each kept cell and of leaving
    addresses: NDArray[np.int64] | None  # of the posterior's cells, which may include new ones
    histories: NDArray[np.bool_]  # (H,)
    events: NDArray[np.bool_]  # (E,)
    summed: NDArray[np.bool_]  # (E,) other events, whose counts are kept as a sum by history
    states: NDArray[np.bool_]  # (M, K)

    @classmethod
    def everything(cls, corpus: Corpus, n_draws: int, n_states: int) -> Self:
        """Return the masks that remove nothing."""
        cell_number = np.arange(corpus.sequences.n_cells + 1, dtype=np.int32)
        histories = np.ones(len(corpus.history_keys), bool)
        events, states = np.ones(corpus.visits.n_events, bool), np.ones((n_draws, n_states), bool)
        return cls(cell_number, corpus.addresses, histories, events, ~events, states)


def build_posterior(
    corpus: Corpus, draws: Sequence[Draw], hyper: Hyperparameters, kept: Retained | None = None
) -> Posterior:
    """Turn the draws' per-visit seating into count tables. By default everything is `kept`."""
    visits, n_states = corpus.visits, hyper.n_states
    kept = kept or Retained.everything(corpus, len(draws), n_states)
    history_keys, history_number = _renumber_histories(corpus, kept)
    candidates, event_candidate = _candidates(corpus, kept)
    seen, kept_moves = corpus.sequences.outcomes != UNSEEN, kept.events[: visits.n_moves]
    event_history = np.zeros(visits.n_events, dtype=np.int64)
    event_history[visits.event[seen]] = history_number[visits.history[seen, : corpus.order + 1]]

    states, outcomes = allocate_weights(visits, n_states)
    coefficients, overall, move_weights, state_rows, outcome_rows = [], [], [], [], []
    for draw, kept_states in zip(draws, kept.states, strict=True):
        # Ray's arrays are read-only, and numba would compile the kernels again for those.
        seating, state_concentration, outcome_concentration = deepcopy(draw)
        kept_or_any = np.append(kept_states, True)
        count_seating(visits, seating, states, outcomes)
        totals = emissions.totals_by_state(visits.statistics, seating.states, n_states)
        totals[~kept_states] = 0
        coefficients.append(emissions.expected_coefficients(totals, hyper.emission))

        # The state hierarchy. Its deepest rows are keyed by a history and the previous state.
        counts = (UNDRAWN - states.weight[: states.rows_used[0]]) * kept_states
        overall.append(_normalised(counts[0] + state_concentration[0] / n_states))
        history, previous = np.arange(len(counts)), np.full(len(counts), n_states)
        pairs, previous_states = np.nonzero(states.row_after)
        rows = states.row_after[pairs, previous_states]
        history[rows], previous[rows] = pairs, previous_states
        is_kept = kept_or_any[previous] | (previous == 0)  # 0 also stands for a track's start
        row, state = np.nonzero(counts * is_kept[:, None])
        state_rows.append((history_number[history[row]], previous[row], state, counts[row, state]))

        # The outcome hierarchy. Its first events are the moves, which are stored densely.
        counts = (UNDRAWN - outcomes.weight) * kept_or_any
        by_move = counts[: visits.n_moves][kept_moves].T
        move_weights.append(_move_weights(by_move, outcome_concentration[0]))
        event, state = np.nonzero(counts * (kept.events | kept.summed)[:, None])
        entries = event_history[event], state, event_candidate[event], counts[event, state]
        outcome_rows.append(_sum_withheld(*entries))

    popularity = _popularity(corpus, kept)
    dense = np.array(coefficients), np.array(overall), np.array(move_weights).mT.copy()
    state_concentrations = np.array([draw.state_concentration for draw in draws])
    outcome_concentrations = np.array([draw.outcome_concentration for draw in draws])
    of_states = state_concentrations, *_sparse(state_rows, len(history_keys))
    of_outcomes = outcome_concentrations, *_sparse(outcome_rows, len(history_keys))
    return Posterior(history_keys, *candidates, popularity, *dense, *of_states, *of_outcomes)


def _renumber_histories(corpus: Corpus, kept: Retained) -> tuple[NDArray, NDArray]:
    """Return the posterior's history keys, and each corpus history's number among them, or 0."""
    old_width, width = len(kept.cell_number), int(kept.cell_number[-1]) + 1
    longer = old_width + np.flatnonzero(kept.histories[old_width:])
    number = np.zeros(len(corpus.history_keys), np.int64)
    number[1:old_width] = (1 + kept.cell_number[:-1]) * kept.histories[1:old_width]
    number[longer] = width + np.arange(len(longer))
    parent, before = np.divmod(corpus.history_keys[longer], old_width)
    longer_keys = number[parent] * width + kept.cell_number[before]
    return np.r_[-1, np.arange(width - 1), longer_keys], number


def _candidates(corpus: Corpus, kept: Retained) -> tuple[tuple[NDArray, NDArray, NDArray], NDArray]:
    """Return the posterior's three arrays of candidates, and the candidate of each corpus event."""
    sequences, events, width = corpus.sequences, corpus.visits.event, int(kept.cell_number[-1]) + 1
    moves = np.flatnonzero(kept.events[: len(corpus.moves)])
    codes = corpus.moves[moves]
    if kept.addresses is None:  # A move is then the cell that is entered.
        codes[codes != LEAVE] = kept.cell_number[codes[codes != LEAVE]]
    seen = sequences.outcomes != UNSEEN
    uses = np.bincount(events[seen, 0], minlength=len(corpus.moves))[moves]
    common = np.union1d(np.argsort(-uses, kind="stable")[:COMMON_MOVES], [len(moves) - 1])
    reached = move_targets(kept.addresses, codes[common], width - 1)
    source, column = np.nonzero(reached >= 0)

    counted = seen & kept.events[events[:, 1]]
    cells = kept.cell_number[sequences.cells[counted]]
    taken = cells * np.int64(width) + kept.cell_number[sequences.outcomes[counted]]
    keys = np.append(taken, source * width + reached[source, column])
    keys, first = np.unique(keys, return_index=True)
    candidate_move = np.append(np.searchsorted(moves, events[counted, 0]), common[column])[first]
    starts = np.searchsorted(keys, np.arange(width + 1) * width)
    event_candidate = np.zeros(corpus.visits.n_events, dtype=np.int64)
    event_candidate[events[counted]] = (np.searchsorted(keys, taken) - starts[cells])[:, None]
    return (starts, keys % width, candidate_move), np.where(kept.events, event_candidate, WITHHELD)


def _popularity(corpus: Corpus, kept: Retained) -> NDArray:
    """Return the (S + 1,) share of each outcome, with add-one smoothing."""
    outcomes, width = corpus.sequences.outcomes, len(kept.cell_number)
    entries = np.bincount(outcomes[outcomes != UNSEEN], minlength=width) + 1.0
    is_kept = np.append(kept.histories[1:width], True)
    weights = np.full(kept.cell_number[-1] + 1, MIN_POPULARITY)
    weights[kept.cell_number[is_kept]] = entries[is_kept]
    return _normalised(weights)


def _sum_withheld(
    history: NDArray, state: NDArray, candidate: NDArray, count: NDArray
) -> tuple[NDArray, ...]:
    """Add up the withheld counts of each history and state. Drop a sum that would stand alone."""
    is_kept = candidate != WITHHELD
    if is_kept.all():
        return history, state, candidate, count
    keys = history * (state.max() + 1) + state
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    withheld = np.bincount(row, count * ~is_kept)
    is_mixed = (np.bincount(row, is_kept) > 0) & (withheld > 0)
    sums = history[first], state[first], np.full(len(first), WITHHELD), withheld
    columns = zip((history, state, candidate, count), sums, strict=True)
    return tuple(np.append(own[is_kept], added[is_mixed]) for own, added in columns)


def _move_weights(counts: NDArray, concentration: NDArray) -> NDArray:
    """Return the (K + 1, moves) posterior mean of p(move | state), from counts of that shape."""
    shorter, pooled, pooled_shorter = concentration
    uniform = 1 / counts.shape[1]
    any_state = _normalised(counts[-1] + pooled_shorter * uniform)
    return np.vstack([_normalised(counts[:-1] + shorter * uniform + pooled * any_state), any_state])


def _normalised(weights: NDArray) -> NDArray:
    weights = weights.astype(np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)


def _sparse(draws: Sequence[tuple[NDArray, ...]], n_histories: int) -> tuple[NDArray, NDArray]:
    """Sort each draw's rows by history, key and item. Return the starts and the stacked table."""
    starts, tables, offset = [], [], 0
    for history, *columns in draws:
        order = np.lexsort((columns[1], columns[0], history))
        order = order[history[order] > 0]  # The empty history is stored densely.
        starts.append(offset + np.searchsorted(history[order], np.arange(n_histories + 1)))
        tables.append(np.column_stack([column[order].astype(np.int32) for column in columns]))
        offset += len(order)
    return np.array(starts), np.concatenate(tables)
