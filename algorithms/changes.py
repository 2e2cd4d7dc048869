"""What differs between two sets of tracks, with intervals that all hold at once.

Every measure is a ratio of two sums over tracks, so a track that repeats a move still counts as
one piece of evidence. Dealing the tracks to the two periods at random shows how far the *largest*
of all the standardised differences goes by chance (Westfall and Young's maxT). That one number
sets the width of every interval, and allows for measures that move together.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..core.progress import report_progress
from .phmm.sequences import Sequences
from .privacy.gate import Gate, count_distinct

# Where tracks go after a place, by counting.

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
    allowed = gate.select(leaves).allowed_items(outcome_of, len(outcomes))
    return Flows(outcomes[order], counts[order], distinct[order], allowed[order])


REACH, DWELL, FLOW = range(3)
NO_CELL = -1
SHUFFLES, AT_ONCE = 999, 37
FEWEST_IN_A_PERIOD = 5  # tracks in a cell, for its dwell or its flows to be compared


class Measures(NamedTuple):
    """M ratios over T tracks. Many share one of the B bases, their denominators."""

    kind: NDArray[np.int64]  # (M,)
    cell: NDArray[np.int64]  # (M,)
    outcome: NDArray[np.int64]  # (M,) of a flow: a cell, or the number of cells for leaving
    values: sparse.csr_array  # (M, T)
    base: NDArray[np.int64]  # (M,)
    bases: sparse.csr_array  # (B, T)

    def select(self, keep: NDArray) -> "Measures":
        return self._replace(**{name: getattr(self, name)[keep] for name in self._fields[:-1]})


class Changes(NamedTuple):
    """One entry for each measure that could be compared. Dwell is in log seconds."""

    kind: NDArray[np.int64]
    cell: NDArray[np.int64]
    outcome: NDArray[np.int64]
    tracks: NDArray[np.int64]  # that reach the cell or make the move, in both periods together
    before: NDArray[np.float64]
    after: NDArray[np.float64]
    margin: NDArray[np.float64]  # half the width of the interval for after - before
    counts: NDArray[np.int64]  # (entries, 2) those tracks in each period
    bases: NDArray[np.float64]  # (entries, 2) the ratio's denominator in each period

    @property
    def changed(self) -> NDArray[np.bool_]:
        return np.abs(self.after - self.before) > self.margin


def measures_of(visits: Sequences, log_dwell: NDArray | None, fewest: int) -> Measures:
    """Those that at least `fewest` tracks have a part in."""
    tracks, n_cells = visits.tracks, visits.n_cells

    def by_track(rows: NDArray, weights: NDArray) -> sparse.csr_array:
        return sparse.csr_array((weights, (rows, tracks)), (rows.max() + 1, tracks[-1] + 1))

    keys = visits.cells.astype(np.int64) * (n_cells + 1) + visits.outcomes
    moves, move_of = np.unique(keys, return_inverse=True)
    sources, outcomes = np.divmod(moves, n_cells + 1)
    visited = by_track(visits.cells, np.ones(len(visits)))
    reached, cells, none = visited.sign(), np.arange(n_cells), np.full(n_cells, NO_CELL)
    bases = sparse.vstack([reached, visited, np.ones((1, visited.shape[1]))], format="csr")
    parts = [
        (REACH, cells, none, reached, np.full(n_cells, 2 * n_cells)),
        (FLOW, sources, outcomes, by_track(move_of, np.ones(len(visits))), n_cells + sources),
    ]
    if log_dwell is not None:
        spent = by_track(visits.cells, np.exp(log_dwell.clip(-50, 50)))
        spent.data = np.log(spent.data)
        parts.append((DWELL, cells, none, spent, cells))
    kinds, cell, outcome, values, base = zip(*parts, strict=True)
    whole = Measures(
        np.repeat(kinds, list(map(len, cell))),
        np.concatenate(cell),
        np.concatenate(outcome),
        sparse.vstack(values, format="csr"),
        np.concatenate(base),
        sparse.csr_array(bases),
    )
    return whole.select(np.diff(whole.values.indptr) >= fewest)


def find_changes(
    measures: Measures, is_after: NDArray[np.bool_], confidence: float, rng: np.random.Generator
) -> Changes:
    """`is_after` has one entry for each track."""
    spread = _Spread(measures)
    largest = []
    for done in range(0, SHUFFLES, AT_ONCE):
        report_progress("Comparing", done, SHUFFLES, "shuffles")
        dealt = np.column_stack([rng.permutation(is_after) for _ in range(AT_ONCE)])
        difference, error = spread.compare(dealt)
        largest += list(np.fmax.reduce(np.abs(difference) / error, axis=0, initial=0.0))
    # The true dealing is one more of them. A tie with the bound is no change.
    bound = np.sort(largest)[int(np.ceil(confidence * (SHUFFLES + 1) - 1e-9)) - 1] * (1 + 1e-9)

    pooled = spread.compare(is_after[:, None])[1][:, 0]
    (before, early), (after, late) = (_estimate(measures, it) for it in (~is_after, is_after))
    # The pooled error makes the test exact. Each period's own keeps the interval true of a change.
    margin = bound * np.maximum(pooled, np.sqrt(early + late))
    periods, present = 1.0 * np.column_stack([~is_after, is_after]), measures.values.copy()
    present.data[:] = 1
    counts, bases = (present @ periods).astype(np.int64), (measures.bases @ periods)[measures.base]
    keys = measures.kind, measures.cell, measures.outcome
    whole = *keys, counts.sum(axis=1), before, after, margin, counts, bases
    return Changes._make(column[np.isfinite(margin)] for column in whole)


def shared_changes(found: Changes, visits: Sequences, is_after: NDArray, gate: Gate) -> Changes:
    """Only the levels that enough people support in their own period.

    A display that is moved takes a reach from many people to few, and that must be reported. So
    such a level is given as 0, and the interval grows to hold any level that few people could give.
    """
    if not gate.hides:
        return found
    width, is_flow = visits.n_cells + 1, found.kind == FLOW
    moves, move_of = np.unique(
        visits.cells * np.int64(width) + visits.outcomes, return_inverse=True
    )
    move = np.searchsorted(moves, found.cell * width + found.outcome) * is_flow
    has_cell, has_move = np.zeros((2, len(move), 2), bool)
    for period, own in enumerate([~is_after[visits.tracks], is_after[visits.tracks]]):
        has_cell[:, period] = gate.select(own).allowed_items(visits.cells[own], width)[found.cell]
        has_move[:, period] = gate.select(own).allowed_items(move_of[own], len(moves))[move]
    is_shown = has_cell & (has_move | ~is_flow[:, None])
    levels, slack = (
        np.column_stack([found.before, found.after]),
        (gate.min_people - 1) / found.bases,
    )
    may_be_zero = (levels <= slack) & ((found.kind == REACH)[:, None] | is_flow[:, None] & has_cell)
    kept = is_shown.any(axis=1) & (is_shown | may_be_zero).all(axis=1)
    before, after = (levels * is_shown).T
    widened = found.margin + (slack * ~is_shown).sum(axis=1)
    # Hiding a level must not hide a change, so the interval of one stops short of zero.
    widest = np.where(found.changed, np.nextafter(np.abs(after - before), 0), np.inf)
    shared = found._replace(
        tracks=(found.counts * is_shown).sum(axis=1),
        before=before,
        after=after,
        margin=np.minimum(widened, widest),
    )
    return Changes._make(column[kept] for column in shared)


class _Spread:
    """Differences and their standard errors if the periods are alike, for any dealing."""

    def __init__(self, measures: Measures) -> None:
        self._measures, self._present = measures, measures.bases.sign()
        everyone = np.ones((measures.values.shape[1], 1))
        self._totals = self._sums(everyone)
        self._variance = _estimate(measures, everyone[:, 0])[1][:, None]

    def _sums(self, chosen: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        measures = self._measures
        bases, tracks = (measures.bases @ chosen)[measures.base], self._present @ chosen
        return measures.values @ chosen, bases, tracks[measures.base]

    def compare(self, is_after: NDArray) -> tuple[NDArray, NDArray]:
        """(M, dealings) each. Both are NaN where a period has too few tracks."""
        (values, bases, tracks), totals = self._sums(is_after.astype(float)), self._totals
        too_few = np.minimum(tracks, totals[2] - tracks) < FEWEST_IN_A_PERIOD
        late = np.where(too_few, np.nan, bases)
        early = totals[1] - late
        difference = values / late - (totals[0] - values) / early
        return difference, np.sqrt(self._variance * totals[1] * (1 / early + 1 / late))


def _estimate(measures: Measures, chosen: NDArray) -> tuple[NDArray, NDArray]:
    """Each ratio over the chosen tracks, and its variance by the delta method."""
    values, bases, base, chosen = measures.values, measures.bases, measures.base, 1.0 * chosen
    tracks = (bases.sign() @ chosen)[base]
    total = np.where(tracks > 1, (bases @ chosen)[base], np.nan)
    ratio = values @ chosen / total
    entries = values.tocoo()
    products = entries.data * bases[base[entries.row], entries.col] * chosen[entries.col]
    products = np.bincount(entries.row, products, len(base))
    squares = values.power(2) @ chosen - 2 * ratio * products
    squares += ratio**2 * (bases.power(2) @ chosen)[base]
    # The floor keeps rounding errors in a constant measure from passing for a change.
    return ratio, squares.clip(min=1e-9 * total) / total**2 * tracks / (tracks - 1).clip(min=1)
