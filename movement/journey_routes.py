"""What is shown of each journey type: its usual route, its length, and where its tracks go.

A route is no single track. It is made of the stops that many of the type's tracks share.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.phmm.habits import DWELL
from ..algorithms.phmm.training import PhmmData
from ..algorithms.privacy.gate import count_distinct

MIN_ROUTE_SHARE = 0.3  # of a type's tracks, that a stop needs to be on its route
MAX_ROUTE_CELLS = 12


class JourneyRoute(NamedTuple):
    """One journey type. Cells and moves that too few of its people support are left out."""

    cells: list[int]  # its route
    visits: int  # the median
    seconds: float | None  # the median, to two digits
    reach: NDArray[np.float64]  # (S,) the share of its tracks that enter each cell
    moves: NDArray[np.int64]  # as from `count_moves`


def journey_routes(data: PhmmData, labels: NDArray) -> list[JourneyRoute]:
    """Describe each type, given the (tracks,) `labels`."""
    sequences, tracks, routes = data.sequences, data.sequences.tracks, []
    is_named, seconds = data.model_cells.is_named[sequences.cells], None
    if DWELL in data.features:
        log_dwell = sequences.features[:, data.features.index(DWELL)].clip(-25, 25)
        seconds = np.bincount(tracks, np.exp(log_dwell))
    # On a grid, the cells between the stops show the way. Between zones there is only a corridor.
    is_drawn = data.is_stop | (data.model_cells.data_addresses is not None)
    for journey in range(labels.max() + 1):
        members, is_own = labels == journey, (labels == journey)[tracks]
        cells, size = sequences.cells[is_own], sequences.n_cells
        reach = count_distinct(cells, tracks[is_own], size) / members.sum()
        reach *= data.gate.select(is_own).allowed_items(cells, size) & data.model_cells.is_named
        route = _usual_route(data, is_own & is_named & data.is_stop, members.sum())
        if len(route) < 2:
            route = _usual_route(data, is_own & is_named, members.sum())
        length = int(np.median(np.bincount(tracks)[members]))
        duration = None if seconds is None else float(f"{np.median(seconds[members]):.2g}")
        moves = count_moves(data, is_own & is_drawn)
        routes.append(JourneyRoute(route, length, duration, reach, moves))
    return routes


def count_moves(data: PhmmData, is_kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the moves that may be shown between the visits in the mask, passing over the rest.

    The rows are of from, to and count, the largest first. A move to the same cell is one only if
    no visit was passed over.
    """
    rows, size = np.flatnonzero(is_kept), data.sequences.n_cells
    cells, tracks = data.sequences.cells[rows].astype(np.int64), data.sequences.tracks[rows]
    is_named = data.model_cells.is_named[cells]
    is_move = (np.diff(tracks) == 0) & ((np.diff(cells) != 0) | (np.diff(rows) == 1))
    is_move &= is_named[:-1] & is_named[1:]
    keys = (cells[:-1] * size + cells[1:])[is_move]
    allowed = data.gate.take(rows[:-1][is_move]).allowed_rows(keys)
    pairs, counts = np.unique(keys[allowed], return_counts=True)
    return np.column_stack([*np.divmod(pairs, size), counts])[np.argsort(-counts, kind="stable")]


def _usual_route(data: PhmmData, is_kept: NDArray[np.bool_], n_tracks: int) -> list[int]:
    """Return the cells that many tracks have among the visits in the mask, in their usual order.

    A track's second time in a cell counts apart from its first, so that a route can come back.
    """
    sequences, tracks, rows = data.sequences, data.sequences.tracks, np.flatnonzero(is_kept)
    pairs = tracks[rows] * sequences.n_cells + sequences.cells[rows]
    is_new = np.diff(pairs, prepend=-1) != 0
    rows, pairs = rows[is_new], pairs[is_new]
    order, times_before = np.argsort(pairs, kind="stable"), np.empty(len(rows), np.int64)
    times_before[order] = np.arange(len(rows)) - np.searchsorted(pairs[order], pairs[order])
    keys = times_before * sequences.n_cells + sequences.cells[rows]
    stops, stop_of_row, counts = np.unique(keys, return_inverse=True, return_counts=True)
    shares = counts / n_tracks * data.gate.take(rows).allowed_items(stop_of_row, len(stops))
    # If the tracks share no stop that often, their commonest ones stand for them.
    least = min(MIN_ROUTE_SHARE, 0.8 * shares.max(initial=0))
    chosen = np.argsort(-shares, kind="stable")[: min(MAX_ROUTE_CELLS, np.sum(shares > least))]
    progress = (sequences.steps[rows] + 0.5) / np.bincount(tracks)[tracks[rows]]
    usual_progress = np.bincount(stop_of_row, progress)[chosen] / counts[chosen]
    cells = stops[chosen[np.argsort(usual_progress, kind="stable")]] % sequences.n_cells
    return cells[np.diff(cells, prepend=-1) != 0].tolist()
