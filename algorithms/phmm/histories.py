"""Numbers for the cell histories, events and moves that occur in the data, and for no others.

A *history* is a visit's cell with the cells before it. Histories form a suffix tree: history 0 is
empty, history 1 + s is "in cell s", and a child adds the cell before. The cell before a track's
first is `n_cells`.

An *event* is a history with an outcome. The events of the empty history are *moves*. On a grid a
move is an offset, such as "one cell east", so that a pattern learnt in one cell says where people
go from another. Without a grid, a move is simply the cell that is entered.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .emissions import statistics
from .sequences import UNSEEN, Sequences

LEAVE = np.iinfo(np.int64).max
"""The code of the move that ends a track."""
PAIR = 2
"""The length of the history that a state depends on: this cell and the one before."""


class VisitArrays(NamedTuple):
    """The part of a corpus that the sampler's kernels read."""

    history: NDArray[np.int32]  # (N, max(O, 2) + 1) the history of each length
    event: NDArray[np.int32]  # (N, O + 1) the event of each length, or UNSEEN
    step: NDArray[np.int32]  # (N,) from 0 in each track
    statistics: NDArray[np.float32]  # (N, P) the sufficient statistics of the features
    history_starts: NDArray[np.int64]  # the first history of each length, then the total
    n_events: int
    n_moves: int


@dataclass(frozen=True)
class Corpus:
    """The indexed training data, with the keys that say which history and move each number is."""

    visits: VisitArrays
    sequences: Sequences
    history_keys: NDArray[np.int64]  # (H,) ascending: parent * (n_cells + 1) + the cell before
    moves: NDArray[np.int64]  # (moves,) the code of each move, ascending
    addresses: NDArray[np.int64] | None  # (S,) see `move_codes`. None if the cells form no grid.
    blur: NDArray[np.float64]  # (D,) as in `Scaling`

    @property
    def order(self) -> int:
        return self.visits.event.shape[1] - 1


def index_corpus(
    sequences: Sequences, order: int, blur: NDArray, addresses: NDArray | None = None
) -> Corpus:
    """Number the histories and events of `sequences`, whose features are already scaled."""
    cells, n_cells = sequences.cells, sequences.n_cells
    history = np.zeros((len(cells), max(order, PAIR) + 1), dtype=np.int32)
    history[:, 1] = 1 + cells
    keys = [np.array([-1]), np.arange(n_cells)]
    for length in range(2, history.shape[1]):
        before = np.where(sequences.steps >= length - 1, np.roll(cells, length - 1), n_cells)
        visit_keys = history[:, length - 1].astype(np.int64) * (n_cells + 1) + before
        distinct, number = np.unique(visit_keys, return_inverse=True)
        history[:, length] = sum(map(len, keys)) + number
        keys.append(distinct)

    seen = sequences.outcomes != UNSEEN
    outcomes = sequences.outcomes[seen]
    codes = move_codes(addresses, cells[seen], outcomes, n_cells)
    moves = np.union1d(np.arange(n_cells) if addresses is None else codes, [LEAVE])
    event = np.full((len(cells), order + 1), UNSEEN, dtype=np.int32)
    event[seen, 0] = np.searchsorted(moves, codes)
    n_events = len(moves)
    for length in range(1, order + 1):
        visit_keys = history[seen, length].astype(np.int64) * (n_cells + 1) + outcomes
        distinct, number = np.unique(visit_keys, return_inverse=True)
        event[seen, length] = n_events + number
        n_events += len(distinct)

    steps, stats = sequences.steps.view(), statistics(sequences.features, blur, np.float32)
    history_starts = np.cumsum([0, *map(len, keys)])
    visits = VisitArrays(history, event, steps, stats, history_starts, n_events, len(moves))
    # Ray's shared arrays are read-only, and numba would compile everything again for those.
    for array in visits:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    return Corpus(visits, sequences, np.concatenate(keys), moves, addresses, blur)


def move_codes(addresses: NDArray | None, cells: NDArray, outcomes: NDArray, leave: int) -> NDArray:
    """Return the (N,) code of the move from each of `cells` to its outcome.

    `addresses` (S,) are numbers whose difference is the same for the same offset on the grid.
    `leave` is the outcome that ends a track.
    """
    if addresses is None:
        return np.where(outcomes == leave, LEAVE, outcomes.astype(np.int64))
    entered = addresses[np.minimum(outcomes, leave - 1)]
    return np.where(outcomes == leave, LEAVE, entered - addresses[cells])


def move_targets(addresses: NDArray | None, codes: NDArray, n_cells: int) -> NDArray:
    """Return the (S, moves) outcome of each move from each cell, or -1 where there is no cell."""
    if addresses is None or not n_cells:
        return np.tile(np.where(codes == LEAVE, n_cells, codes), (n_cells, 1))
    targets = addresses[:, None] + np.where(codes == LEAVE, 0, codes)
    order = np.argsort(addresses)
    nearest = order[np.searchsorted(addresses, targets, sorter=order).clip(max=n_cells - 1)]
    return np.where(codes == LEAVE, n_cells, np.where(addresses[nearest] == targets, nearest, -1))
