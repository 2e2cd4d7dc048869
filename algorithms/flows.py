"""Where tracks go after a place, by counting."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .gate import Gate, count_distinct

ROUNDING = 1e-4  # of a log dwell as it is stored, which must not push an exact length over a limit


class Flows(NamedTuple):
    """One entry for each outcome that occurs, the commonest first."""

    outcomes: NDArray[np.int64]  # a cell, or the number of cells for leaving
    counts: NDArray[np.int64]
    tracks: NDArray[np.int64]
    allowed: NDArray[np.bool_]  # whether enough people support it


def count_flows(
    cells: NDArray,
    tracks: NDArray,
    place: NDArray[np.bool_],
    seconds: NDArray,
    least: tuple[float, float],
    gate: Gate,
) -> Flows:
    """`place` says which cells belong to it. The other arrays have one entry for each visit.

    Only stays over `least` seconds count: the first at the place, and the second after it.
    A move between two of the place's cells goes on with the same stay.
    """
    inside = place[cells]
    goes_on = np.append(False, inside[1:] & inside[:-1] & (np.diff(cells) != 0))
    starts = np.flatnonzero(~goes_on | np.append(True, np.diff(tracks) != 0))
    lasts, n_visits = np.append(starts[1:], len(cells)) - 1, len(cells)
    cells, tracks, inside = cells[starts], tracks[starts], inside[starts]
    seconds = np.add.reduceat(seconds, starts) * (1 - ROUNDING)

    origins = np.flatnonzero(inside & (seconds > least[0]))
    stays = np.flatnonzero(seconds > least[1])
    following = np.append(stays, -1)[np.searchsorted(stays, origins, "right")]
    has_left = (following < 0) | (tracks[following] != tracks[origins])
    reached = np.where(has_left, len(place), cells[following])
    outcomes, outcome_of, counts = np.unique(reached, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    distinct = count_distinct(outcome_of, tracks[origins], len(outcomes))
    # A stay's last visit is the one that makes the move.
    leaves = np.bincount(lasts[origins], minlength=n_visits) > 0
    allowed = gate.select(leaves).allowed(outcome_of, len(outcomes))
    return Flows(outcomes[order], counts[order], distinct[order], allowed[order])
