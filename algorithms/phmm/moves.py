"""Moves: what the steps from different cells have in common.

On a grid a move is an offset, such as "one cell east", so that a pattern learnt in one cell
says where people go from another. Without a grid a move is simply the cell that is entered.
"""

import numpy as np
from numpy.typing import NDArray

LEAVE = np.iinfo(np.int64).max


def move_codes(addresses: NDArray | None, cells: NDArray, outcomes: NDArray, leave: int) -> NDArray:
    """The code of each step. `addresses` (cells,) differ by the same number for the same offset."""
    if addresses is None:
        return np.where(outcomes == leave, LEAVE, outcomes.astype(np.int64))
    entered = addresses[np.minimum(outcomes, leave - 1)]
    return np.where(outcomes == leave, LEAVE, entered - addresses[cells])


def destinations(addresses: NDArray | None, codes: NDArray, n_cells: int) -> NDArray:
    """(cells, moves) the outcome of each move from each cell, or -1 where it meets no cell."""
    if addresses is None or not n_cells:
        return np.tile(np.where(codes == LEAVE, n_cells, codes), (n_cells, 1))
    wanted = addresses[:, None] + np.where(codes == LEAVE, 0, codes)
    order = np.argsort(addresses)
    nearest = order[np.searchsorted(addresses, wanted, sorter=order).clip(max=n_cells - 1)]
    return np.where(codes == LEAVE, n_cells, np.where(addresses[nearest] == wanted, nearest, -1))
