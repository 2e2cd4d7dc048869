"""Cutting a model down to the cells, histories and states that enough people support.

The chains run on all the visits. Afterwards, a count that the gate does not allow is removed, and
its visits count toward the next shorter history instead, so the model backs off there.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..cells import Cell, border_of, grid_addresses
from ..privacy.gate import Gate
from .filtering import UNKNOWN
from .histories import PAIR, Corpus
from .posterior import Posterior, Retained, build_posterior
from .sampler import Draw, Hyperparameters
from .seating import outcome_bit
from .sequences import HIDDEN, UNSEEN, Sequences
from .weights import AFTER_STATE, POOLED, POOLED_SHORTER, SHORTER

LONG_STAY = 8
"""A visit that lasts this many times the median visit may reveal where somebody lives or works."""
MIN_COMMON_PEOPLE = 3
"""Visits to cells that fewer use, or to hidden ones, show how often a new track will enter a cell
that the model lacks."""
BORDER_SHARE, BORDER_PEOPLE = 0.01, 10
"""A model gets a border if those cells have at least this share of the visits, and there are at
least this many times the people that a cell needs."""
BORDER_WEIGHT = 0.5  # of a move into the border or within it, since many of its cells are empty


@dataclass(frozen=True)
class ModelCells:
    """The cells of a model: those that it names, and on a grid perhaps their *border*.

    The border is every other cell near a named one, whether or not anybody was there. The
    model has no count for it, but its moves ("one cell east") lead into it and out of it.
    """

    named: tuple[Cell, ...]
    border: tuple[Cell, ...]
    number: NDArray[np.int32]  # the model's number, or UNKNOWN, of each data cell and of leaving
    data_addresses: NDArray[np.int64] | None  # the grid addresses of the data's cells
    addresses: NDArray[np.int64] | None  # of the model's cells, on the same scale as the data's

    @classmethod
    def of(cls, cells: Sequence[Cell], visited: NDArray, gate: Gate) -> Self:
        """Choose the model's cells among the data's. `visited` (N,) numbers each visit's cell."""
        shown = gate.allowed_items(visited, len(cells)) | (not gate.hides)
        named, data_addresses = list(compress(cells, shown)), grid_addresses(cells)
        needed = max(gate.min_people, MIN_COMMON_PEOPLE)
        is_rare = gate.count(visited, len(cells))[visited] < needed
        has_border = (
            data_addresses is not None
            and is_rare.mean() >= BORDER_SHARE
            and gate.people >= BORDER_PEOPLE * needed
        )
        border = border_of(named) if has_border else []
        number_of = {cell: number for number, cell in enumerate([*named, *border])}
        numbers = [number_of.get(cell, UNKNOWN) for cell in cells]
        number = np.array([*numbers, len(number_of)], np.int32)
        addresses = grid_addresses(cells, [*number_of])
        return cls(tuple(named), tuple(border), number, data_addresses, addresses)

    @property
    def is_named(self) -> NDArray[np.bool_]:
        """The mask of the data's cells that the model names."""
        return (self.number[:-1] != UNKNOWN) & (self.number[:-1] < len(self.named))

    def renumber(self, sequences: Sequences) -> Sequences:
        """Convert sequences from the data's cell numbers to the model's."""
        outcomes = np.where(self.number == UNKNOWN, HIDDEN, self.number)[sequences.outcomes]
        outcomes = np.where(sequences.outcomes == UNSEEN, UNSEEN, outcomes).astype(np.int32)
        cells, n_cells = self.number[sequences.cells], int(self.number[-1])
        return replace(sequences, cells=cells, outcomes=outcomes, n_cells=n_cells)


def without_rare_stays(sequences: Sequences, log_dwell: NDArray, gate: Gate) -> Sequences:
    """Where too few people stay long in a cell, give those visits its median visit's features.

    A home may lie in a cell that many pass through, and the cell is then not hidden.
    """
    cells, size = sequences.cells, sequences.n_cells
    is_long = log_dwell >= np.median(log_dwell) + np.log(LONG_STAY)
    many_stay_long = gate.select(is_long).allowed_items(cells[is_long], size)
    is_rare = gate.allowed_items(cells, size) & ~many_stay_long
    replaced, usual = is_long & is_rare[cells], np.flatnonzero(~is_long)
    usual = usual[np.lexsort((log_dwell[usual], cells[usual]))]
    first = np.searchsorted(cells[usual], cells[replaced], "left")
    end = np.searchsorted(cells[usual], cells[replaced], "right")
    features = sequences.features.copy()
    features[replaced] = features[usual[(first + end) // 2]]
    return replace(sequences, features=features)


def shared_posterior(
    corpus: Corpus, draws: Sequence[Draw], hyper: Hyperparameters, gate: Gate, cells: ModelCells
) -> Posterior:
    """Build a posterior that holds only what `gate` allows, numbered as in `cells`."""
    if not (gate.hides or cells.border):
        return build_posterior(corpus, draws, hyper)
    visits, seen = corpus.visits, corpus.sequences.outcomes != UNSEEN
    is_named = np.append(cells.is_named, True)
    starts, enters_named = visits.step == 0, is_named[corpus.sequences.outcomes]
    # Whether each visit's history and event of each length are allowed. The gate's lower bound on
    # the people need not fall as a history grows, so a history's parts must be allowed too.
    histories = np.ones(visits.history.shape, bool)
    histories[:, 1] = is_named[corpus.sequences.cells]
    for length in range(2, visits.history.shape[1]):
        parts = histories[:, length - 1] & (np.roll(histories[:, length - 1], 1) | starts)
        histories[:, length] = parts & gate.allowed_rows(visits.history[:, length])
    events = np.column_stack([gate.allowed_rows(column) & seen for column in visits.event.T])
    events &= histories[:, : events.shape[1]]
    events[:, 0 if cells.addresses is None else 1] &= enters_named
    events = np.logical_and.accumulate(events, axis=1)
    # A history's other events are kept as one sum, if enough people support that.
    summed = np.zeros(visits.n_events, bool)
    for length in range(1, corpus.order + 1):
        others = seen & histories[:, length] & ~events[:, length]
        allowed = gate.select(others).allowed_rows(visits.history[others, length])
        summed[visits.event[others, length]] = allowed

    has_history = np.bincount(visits.history[histories], minlength=len(corpus.history_keys)) > 0
    has_event = np.bincount(visits.event[events], minlength=visits.n_events) > 0
    has_event[visits.n_moves - 1] = True  # Leaving is possible from every cell.
    states = np.array([gate.allowed_items(draw.seating.states, hyper.n_states) for draw in draws])
    kept = Retained(cells.number, cells.addresses, has_history, has_event, summed, states)
    draws = [_backed_off(draw, histories, events) for draw in draws]
    model = build_posterior(corpus, draws, hyper, kept)
    if not cells.border:
        return model
    # A move into the border uses a second, down-weighted copy of the move weights.
    outcome = model.candidate_outcome
    in_border = (outcome >= len(cells.named)) & (outcome < cells.number[-1])
    return model._replace(
        move_weights=np.hstack([model.move_weights, BORDER_WEIGHT * model.move_weights]),
        candidate_move=model.candidate_move + in_border * model.move_weights.shape[1],
    )


def _backed_off(draw: Draw, histories: NDArray, events: NDArray) -> Draw:
    """Make each visit count toward the shorter history, wherever its own count will be removed."""
    seating = deepcopy(draw.seating)
    for level in range(1, AFTER_STATE + 1):
        seating.state_backoff[~histories[:, min(level, PAIR)]] |= 1 << level
    for length, allowed in enumerate(events.T):
        bits = seating.outcome_backoff
        bits[~allowed] |= outcome_bit(length, POOLED_SHORTER)
        is_pooled = bits & outcome_bit(length, POOLED) != 0
        bits[~allowed & ~is_pooled] |= outcome_bit(length, SHORTER)
    return draw._replace(seating=seating)
