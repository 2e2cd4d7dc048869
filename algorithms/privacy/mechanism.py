"""The mechanism of `wayfold release`: which questions the curator is asked, and in what order.

`docs/privacy.md` has the guarantee. It rests on one rule, which this file keeps: the real tracks
are read only by `PrivateTracks`, which gives out nothing but the curator's answers. Every choice,
from the shares of the budget to the routes that are counted, is made from earlier answers.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cells import parse_cell
from . import tables
from .curator import FIXED_ONE, MAX_ITEMS, Curator, Noisy, selection_weights
from .features import add_features
from .private_tracks import PrivateTracks
from .synthesis import RouteChain, Target, denoise_by_kind, synthesise
from .tables import CellTracks, RouteLevel, pair

COUNT_SHARE = 0.03  # of the budget, for the number of people
CELLS_DELTA = 0.75  # of the delta for selections. The rest is for selecting moves.
MIN_SNR = 40
"""The signal-to-noise ratio is the people over the deviation of a count with the whole budget."""
HIGH_SNR = 500  # the ratio from which longer routes and finer features are counted
DENSE_CELLS = 100  # Every move between the busiest cells is counted.
MOVE_ROUNDS = 2  # of selecting the other moves that are counted
LAST_LENGTH_BIN = 8  # The last bin of lengths begins at this many times the mean.


class TooFewPeople(Exception):
    """The noisy number of people is too small, or no cell was selected."""


class Release(NamedTuple):
    """All that the mechanism gives out. Cells are numbered as in `cells`, and then outside."""

    cells: list[str]
    people: Noisy
    coverage: Noisy  # the sum over people of the share of their visits that are to `cells`
    bounds: dict[str, float]  # on one person's part in a table of "tracks", "visits" or "moves"
    visits: Noisy  # (cells,)
    reach: Noisy  # (cells,)
    moves: RouteLevel
    flows: Noisy  # (moves,)
    is_flow_likely: NDArray[np.bool_]  # (moves,) whether it stands out from those that nobody makes
    length_edges: NDArray[np.int64]
    lengths: Noisy  # (edges,)
    dwell_levels: range  # The first and the last also hold all that lie beyond them.
    dwell: Noisy | None  # (cells, levels)
    synthetic: CellTracks
    symbols: NDArray[np.int64]  # (synthetic visits,) their features
    shares: dict[str, float]  # of the budget, by subject


class CellNames(NamedTuple):
    """The cells that are public without any selection."""

    listed: Sequence[str] = ()
    is_complete: bool = False
    """Whether the user wants these and no others."""


def release_tracks(private: PrivateTracks, public: CellNames) -> Release:
    """Measure the tracks, and make synthetic ones. The guarantee does not rely on `rng`."""
    curator, rng = private.curator, np.random.default_rng()
    people = private.count_people(COUNT_SHARE)
    n_people = float(people.values[0])
    if (snr := n_people / curator.deviation(1)) < MIN_SNR:
        raise TooFewPeople
    cells = _choose_cells(private, public, snr)
    coverage = private.keep_cells(cells, _small_share(snr))
    bounds = private.choose_bounds(n_people, _small_share(snr))
    plan = _allocate_budget(curator, snr, len(cells), private.n_symbols > 1)

    visits = private.measure("cells", tables.count_visits, "visits", plan["visits"])
    reach = private.measure("cells", tables.count_reach, "visits", plan["reach"])
    cell_visits = visits.values.clip(min=visits.deviation / 2)
    positions = _grid_positions(cells)
    moves, flows, move_counts = _measure_moves(private, cell_visits, positions, plan)
    levels, counts = [moves], [move_counts]
    targets = [Target(tables.count_visits, visits), Target(tables.count_reach, reach)]
    targets.append(Target(partial(tables.count_routes, [moves]), flows, move_counts))
    for name in filter(plan.get, ("two moves", "three moves", "four moves")):
        level, expected = _longer_routes(levels, counts[-1], targets[-1].noisy.deviation)
        if not len(expected):
            break
        rule = partial(tables.count_routes, (*levels, level))
        noisy = private.measure("longer routes", rule, "moves", plan[name])
        levels.append(level)
        counts.append(denoise_by_kind(noisy, expected, _last_turns(levels, positions)))
        targets.append(Target(rule, noisy, counts[-1]))

    starts, ends = _entries_and_exits(moves, move_counts)
    n_tracks = max(starts.sum(), n_people / 2)
    precision = n_tracks / (bounds["tracks"] * curator.deviation(plan["lengths"]))
    edges = _length_edges(max(1, cell_visits.sum() / n_tracks), precision)
    rule = partial(tables.count_lengths, edges)
    lengths = Target(rule, private.measure("trip lengths", rule, "tracks", plan["lengths"]))
    n_groups = int(np.clip(np.sqrt(precision), 2, 40))
    origins, destinations = (_group_cells(it, positions, n_groups) for it in (starts, ends))
    rule = partial(tables.count_ends, origins, destinations)
    trip_ends = Target(rule, private.measure("trip ends", rule, "tracks", plan["ends"]))

    chain = RouteChain.of(levels, counts)
    synthetic = synthesise(
        chain, cell_visits.sum(), 2 * edges[-1], lengths, trip_ends, targets, rng
    )
    dwell_levels, dwell, symbols = range(0), None, np.zeros(len(synthetic.cells), np.int64)
    if private.n_symbols > 1:
        dwell_levels, dwell, symbols = add_features(private, synthetic, positions, plan, rng)
    return Release(
        cells=cells,
        people=people,
        coverage=coverage,
        bounds=bounds,
        visits=visits,
        reach=reach,
        moves=moves,
        flows=flows,
        is_flow_likely=move_counts > np.maximum(flows.deviation / 2, flows.values / 2),
        length_edges=edges,
        lengths=lengths.noisy,
        dwell_levels=dwell_levels,
        dwell=dwell,
        synthetic=synthetic,
        symbols=symbols,
        shares=curator.shares,
    )


def people_needed(
    tracks: CellTracks, people: NDArray, public: CellNames, epsilon: float, delta: float
) -> int:
    """Return about how many such people a release needs to show half their visits. Not private."""
    curator, n_people = Curator(1, epsilon, delta), int(people.max()) + 1
    needed = max(2 * MIN_SNR * curator.deviation(1), 1.5 * n_people)
    if not public.listed:
        counts = tables.count_items(people[tracks.tracks], tracks.cells, (n_people, tracks.n_cells))
        weights = selection_weights(counts).sum(axis=0) / FIXED_ONE
        threshold = curator.threshold(_selection_shares(MIN_SNR)[0], CELLS_DELTA)
        needed = max(needed, n_people * threshold / np.median(weights[tracks.cells]))
    return int(float(f"{needed:.2g}"))


def _selection_shares(snr: float) -> list[float]:
    """Return the budget's share for each round of selecting cells.

    In a later round, people put all their weight on the cells that are still missing. Few people
    need most of the budget in one round to select anything.
    """
    if snr < 120:
        return [0.45]
    return [0.22, 0.13] if snr < HIGH_SNR else [0.03, 0.04, 0.11]


def _choose_cells(private: PrivateTracks, public: CellNames, snr: float) -> list[str]:
    cells = set(public.listed)
    if not public.is_complete:
        shares = [0.08] if cells else _selection_shares(snr)
        for share in shares:
            cells |= private.select_cells(cells, share, of_delta=CELLS_DELTA / len(shares))
        # A zone that is on every floor goes by a name for each, if the tracks have floors.
        cells -= {cell.rpartition("@")[0] for cell in cells if "@" in cell} & set(public.listed)
    if not cells:
        raise TooFewPeople
    return sorted(cells)


def _small_share(snr: float) -> float:
    """Return the share at which a single number's noise is a twentieth of the people, if it can."""
    return float(np.clip((20 / snr) ** 2, 0.01, 0.03))


def _allocate_budget(
    curator: Curator, snr: float, n_cells: int, has_features: bool
) -> dict[str, float]:
    """Divide what is left of the budget among the tables."""
    weights: dict[str, float] = {"visits": 10, "reach": 3, "lengths": 4, "ends": 4}
    weights |= {"moves": 24, "two moves": 14}
    if snr >= HIGH_SNR:
        weights |= {"three moves": 5, "four moves": 3}
    if n_cells > DENSE_CELLS:
        weights |= {"far moves": 12}
    if has_features:
        weights |= {"values": 1.5, "symbols": 1, "dwell": 5, "turns": 3}
        weights["contexts"] = 9 if snr >= HIGH_SNR else 0
    left = 1 - sum(curator.shares.values())
    return {name: left * weight / sum(weights.values()) for name, weight in weights.items()}


def _grid_positions(cells: Sequence[str]) -> NDArray | None:
    """Return the (cells, 2) column and row of each, or None if they are not a grid's.

    Floors lie far apart, side by side.
    """
    parsed = [found for cell in cells if (found := parse_cell(cell))]
    if len(parsed) < len(cells):
        return None
    columns, rows, floors = map(np.array, zip(*parsed, strict=True))
    floors = np.unique(floors, return_inverse=True)[1]
    return np.column_stack([columns + floors * 4 * (np.ptp(columns) + 4), rows])


def _measure_moves(
    private: PrivateTracks, cell_visits: NDArray, positions: NDArray | None, plan: dict[str, float]
) -> tuple[RouteLevel, Noisy, NDArray]:
    """Choose the moves to count, and return them with their noisy and their denoised counts."""
    outside, width, every = len(cell_visits), len(cell_visits) + 1, np.arange(len(cell_visits))
    busiest = np.argsort(-cell_visits, kind="stable")[:DENSE_CELLS]
    parts = [pair(outside, every, width), pair(every, outside, width)]
    parts.append(pair(busiest[:, None], busiest, width).ravel())
    if positions is not None:
        near = tables.neighbours(positions)
        parts.append(pair(near[:, 0], near[:, 1], width))
    keys = np.unique(np.concatenate(parts))
    if "far moves" in plan:
        share, of_delta = plan["far moves"] / MOVE_ROUNDS, (1 - CELLS_DELTA) / MOVE_ROUNDS
        for _ in range(MOVE_ROUNDS):
            keys = np.union1d(keys, private.select_moves(keys, share, of_delta))
    moves = RouteLevel(keys, width)
    noisy = private.measure("flows", partial(tables.count_routes, [moves]), "moves", plan["moves"])

    # Moves of one kind are denoised together: entries, exits, and the others by their distance.
    heads, tails = moves.heads, moves.tails
    kinds = (heads != tails).astype(np.int64)
    if positions is not None:
        offsets = np.abs(positions[heads % outside] - positions[tails % outside])
        kinds = np.searchsorted([0, 1, 2, 4, 9, 25], (offsets**2).sum(axis=1))
    kinds = np.select([heads == outside, tails == outside], [-1, -2], kinds)
    sizes = np.append(cell_visits, cell_visits.mean())
    counts = denoise_by_kind(noisy, sizes[heads] * sizes[tails], kinds)
    # Thousands of moves that nobody makes would each keep a trace of noise.
    is_inner = (heads != outside) & (tails != outside)
    counts[is_inner & (counts < noisy.deviation / 50)] = 0
    return moves, noisy, counts + 1e-6 * ~is_inner


def _longer_routes(
    levels: Sequence[RouteLevel], counts: NDArray, deviation: float
) -> tuple[RouteLevel, NDArray]:
    """Extend the commonest routes by a move. Return them, and their counts by the Markov chain."""
    last, ends_in = levels[-1], np.arange(levels[0].width)
    for level in levels:
        ends_in = ends_in[level.tails]
    possible = np.flatnonzero(counts > 0)
    firsts = np.searchsorted(last.heads[possible], np.arange(last.width + 1))
    n_ways = np.diff(firsts)[last.tails]
    is_common = (counts > deviation) & (ends_in != levels[0].width - 1) & (n_ways > 0)
    common = np.flatnonzero(is_common)[np.argsort(-counts[is_common], kind="stable")]
    common = np.sort(common[np.cumsum(n_ways[common]) <= MAX_ITEMS])
    heads = common.repeat(n_ways[common])
    tails = possible[firsts[last.tails[heads]] + np.arange(len(heads)) - heads.searchsorted(heads)]
    totals = np.bincount(last.heads, counts)[last.heads[tails]]
    level = RouteLevel(pair(heads, tails, len(counts)), len(counts))
    return level, counts[heads] * counts[tails] / totals


def _last_turns(levels: Sequence[RouteLevel], positions: NDArray | None) -> NDArray[np.int64]:
    """Return how each of the longest routes ends: by leaving, going back, turning or going on."""
    turns = np.arange(len(levels[-1].keys))
    for level in levels[:1:-1]:
        turns = level.tails[turns]
    moves, first, second = levels[0], levels[1].heads[turns], levels[1].tails[turns]
    cells = np.array([moves.heads[first], moves.tails[first], moves.tails[second]])
    outside, onward = moves.width - 1, 0
    if positions is not None:
        onward = np.sign(np.diff(positions[cells % outside], axis=0).prod(axis=0).sum(axis=1))
    return np.select(
        [cells[2] == outside, cells[0] == outside, cells[0] == cells[2]], [2, 3, 4], onward
    )


def _entries_and_exits(moves: RouteLevel, counts: NDArray) -> tuple[NDArray, NDArray]:
    outside = moves.width - 1
    return counts[moves.heads == outside], counts[moves.tails == outside]


def _length_edges(mean: float, precision: float) -> NDArray[np.int64]:
    """Return bins that grow by a constant ratio, and are finer where the noise is less."""
    growth, edges = np.clip(10 / precision, 0.05, 1), [1]
    while edges[-1] < LAST_LENGTH_BIN * mean:
        edges.append(edges[-1] + max(1, int(growth * edges[-1])))
    return np.array(edges)


def _group_cells(weights: NDArray, positions: NDArray | None, n_groups: int) -> NDArray[np.int64]:
    """Number groups of like weight: areas of a grid, or else the heaviest cells and the rest."""
    if positions is None:
        return np.argsort(np.argsort(-weights, kind="stable")).clip(max=n_groups - 1)
    groups = np.zeros(len(weights), np.int64)
    for new in range(1, min(n_groups, len(weights))):
        can_split = np.bincount(groups) > 1
        members = np.flatnonzero(groups == np.argmax(np.bincount(groups, weights) * can_split))
        along = positions[members, np.ptp(positions[members], axis=0).argmax()]
        middle = np.quantile(along, 0.5, weights=weights[members], method="inverted_cdf")
        groups[members[along >= middle if middle == along.max() else along > middle]] = new
    return groups
