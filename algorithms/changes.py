"""What differs between two sets of tracks: a permutation test with simultaneous intervals.

Every measure is a ratio of two sums over tracks, so a track that repeats a move still counts as
one piece of evidence. Whole tracks are assigned to the two periods at random, which shows how large
the *largest* of all the standardised differences gets by chance (Westfall and Young's maxT). That
one number sets the width of every interval, and allows for measures that move together.

Whole journeys are compared apart from those, so that a site with many cells does not need a larger
change in them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import stdtrit

from ..core.progress import report_progress
from .phmm.sequences import Sequences
from .privacy.gate import Gate

REACH, DWELL, FLOW = range(3)
"""The share of tracks that visit a cell, the mean log of their time there, and a move's share."""
NO_CELL = -1
PERMUTATIONS, PERMUTATIONS_AT_ONCE = 999, 37
TRIM = 0.05  # the share of the journeys that is left out at each end
NOISE_DEVIATIONS = 4  # of a private release's noise, that an interval allows for
DWELL_NOISE = 3  # A log dwell is moved by this many times the relative noise of its count.
MIN_TRACKS_PER_PERIOD = 5  # in a cell, for an error to be estimated. This is no rule of privacy.


class Measures(NamedTuple):
    """M ratios of sums over T tracks. Many share one of the B denominators."""

    kind: NDArray[np.int64]  # (M,) REACH, DWELL or FLOW
    cell: NDArray[np.int64]  # (M,)
    outcome: NDArray[np.int64]  # (M,) of a flow: a cell, or the number of cells for leaving
    numerators: sparse.csr_array  # (M, T)
    denominator_row: NDArray[np.int64]  # (M,)
    denominators: sparse.csr_array  # (B, T)

    def select(self, keep: NDArray) -> "Measures":
        return self._replace(**{name: getattr(self, name)[keep] for name in self._fields[:-1]})


class Changes(NamedTuple):
    """The M measures that could be compared. Dwell is in log seconds."""

    kind: NDArray[np.int64]  # (M,) this and the next two are as in `Measures`
    cell: NDArray[np.int64]
    outcome: NDArray[np.int64]
    before: NDArray[np.float64]  # (M,)
    after: NDArray[np.float64]  # (M,)
    margin: NDArray[np.float64]  # (M,) half the width of the interval for after - before
    tracks: NDArray[np.int64]  # (M, 2) that reach the cell or make the move, in each period
    denominators: NDArray[np.float64]  # (M, 2) in each period

    @property
    def changed(self) -> NDArray[np.bool_]:
        """(M,) whether the interval leaves out zero."""
        return np.abs(self.after - self.before) > self.margin


def measures_of(visits: Sequences, log_dwell: NDArray | None, gate: Gate) -> Measures:
    """Return each cell's reach, flows and, with `log_dwell`, dwell.

    A measure with too few tracks for the gate could never be shown, so it is left out here and
    widens no other's interval. A visit whose outcome is negative is in no flow.
    """
    tracks, n_cells = visits.tracks, visits.n_cells

    def sum_by_track(rows: NDArray, weights: NDArray) -> sparse.csr_array:
        sums = sparse.csr_array((weights, (rows, tracks)), (rows.max() + 1, tracks[-1] + 1))
        sums.eliminate_zeros()
        return sums

    moves, move_of_visit = _distinct_moves(visits)
    origins, outcomes = np.divmod(moves, n_cells + 1)
    is_move = 1.0 * (visits.outcomes >= 0)
    left, moved = sum_by_track(visits.cells, is_move), sum_by_track(move_of_visit, is_move)
    reached = sum_by_track(visits.cells, np.ones(len(visits))).sign()
    cells, no_cell = np.arange(n_cells), np.full(n_cells, NO_CELL)
    denominators = sparse.vstack([reached, left, np.ones((1, left.shape[1]))], format="csr")
    parts = [
        (REACH, cells, no_cell, reached, np.full(n_cells, 2 * n_cells)),
        (FLOW, origins, outcomes, moved, n_cells + origins),
    ]
    if log_dwell is not None:
        log_seconds = sum_by_track(visits.cells, np.exp(log_dwell.clip(-50, 50)))
        log_seconds.data = np.log(log_seconds.data)
        parts.append((DWELL, cells, no_cell, log_seconds, cells))
    kinds, cell, outcome, numerators, denominator_row = zip(*parts, strict=True)
    keys = np.repeat(kinds, list(map(len, cell))), np.concatenate(cell), np.concatenate(outcome)
    stacked, rows = sparse.vstack(numerators, format="csr"), np.concatenate(denominator_row)
    measures = Measures(*keys, stacked, rows, sparse.csr_array(denominators))
    return measures.select(gate.is_enough(np.diff(measures.numerators.indptr)))


def find_changes(
    measures: Measures, is_after: NDArray[np.bool_], confidence: float, rng: np.random.Generator
) -> Changes:
    """Compare the periods, given (T,) whether each track is in the later one."""
    pooled, maxima = _PooledComparison(measures), []
    total = PERMUTATIONS * int(np.ceil(1 / (1 - confidence) / PERMUTATIONS))
    for done in range(0, total, PERMUTATIONS_AT_ONCE):
        report_progress("Comparing", done, total, "permutations")
        permuted = np.column_stack([rng.permutation(is_after) for _ in range(PERMUTATIONS_AT_ONCE)])
        difference, error = pooled.compare(permuted)
        maxima += list(np.fmax.reduce(np.abs(difference) / error, axis=0, initial=0.0))
    # The true assignment is one more permutation. A tie with the critical value is no change.
    critical = np.sort(maxima)[int(np.ceil(confidence * (total + 1) - 1e-9)) - 1]

    pooled_error = pooled.compare(is_after[:, None])[1][:, 0]
    before, variance_before = _ratios(measures, ~is_after)
    after, variance_after = _ratios(measures, is_after)
    # The pooled error makes the test exact. Each period's own keeps the interval true of a change.
    error = np.maximum(pooled_error, np.sqrt(variance_before + variance_after))
    margin = critical * (1 + 1e-9) * error
    periods, present = 1.0 * np.column_stack([~is_after, is_after]), measures.numerators.copy()
    present.data[:] = 1
    tracks = (present @ periods).astype(np.int64)
    denominators = (measures.denominators @ periods)[measures.denominator_row]
    columns = *measures[:3], before, after, margin, tracks, denominators
    return Changes._make(column[np.isfinite(margin)] for column in columns)


def with_release_noise(changes: Changes, noise: Sequence[float]) -> Changes:
    """Widen the intervals for synthetic tracks, given the deviation of each period's counts."""
    relative = np.linalg.norm(np.array(noise) / changes.denominators, axis=1)
    extra = NOISE_DEVIATIONS * relative * np.where(changes.kind == DWELL, DWELL_NOISE, 1)
    return changes._replace(margin=np.hypot(changes.margin, extra))


def shared_changes(changes: Changes, visits: Sequences, is_after: NDArray, gate: Gate) -> Changes:
    """Keep only the levels that the gate allows in their own period.

    A level may fall from many people to few, as when a shop moves a display, and that change must
    be reported. So a hidden level is given as 0, and the interval widens to hold its true value.
    """
    if not gate.hides:
        return changes
    width, is_flow = visits.n_cells + 1, changes.kind == FLOW
    moves, move_of_visit = _distinct_moves(visits)
    move = np.searchsorted(moves, changes.cell * width + changes.outcome) * is_flow
    has_cell, has_move = np.zeros((2, len(move), 2), bool)
    is_move = visits.outcomes >= 0
    for period, rows in enumerate([~is_after[visits.tracks], is_after[visits.tracks]]):
        is_reached = gate.select(rows).allowed_items(visits.cells[rows], width)
        moving = rows & is_move
        movers = gate.select(moving)
        is_left = movers.allowed_items(visits.cells[moving], width)
        has_cell[:, period] = np.where(is_flow, is_left[changes.cell], is_reached[changes.cell])
        has_move[:, period] = movers.allowed_items(move_of_visit[moving], len(moves))[move]
    is_shown = has_cell & (has_move | ~is_flow[:, None])
    levels = np.column_stack([changes.before, changes.after])
    max_hidden = (gate.min_people - 1) / changes.denominators
    is_share = (changes.kind == REACH)[:, None] | is_flow[:, None] & has_cell
    kept = is_shown.any(axis=1) & (is_shown | is_share & (levels <= max_hidden)).all(axis=1)
    before, after = (levels * is_shown).T
    widened = changes.margin + (max_hidden * ~is_shown).sum(axis=1)
    # Hiding a level must not hide a change, so the interval of one stops short of zero.
    widest = np.where(changes.changed, np.nextafter(np.abs(after - before), 0), np.inf)
    margin, tracks = np.minimum(widened, widest), changes.tracks * is_shown
    shared = changes._replace(before=before, after=after, margin=margin, tracks=tracks)
    return Changes._make(column[kept] for column in shared)


def shift_between(before: NDArray, after: NDArray, confidence: float) -> tuple[float, float]:
    """Return the difference of two trimmed means, and half the width of its interval.

    This is Yuen's test, which a few broken or forgotten tracks do not upset.
    """
    means, variances, sizes = np.zeros((3, 2))
    for i, values in enumerate(map(np.sort, (before, after))):
        n_trimmed = int(TRIM * len(values))
        kept = values[n_trimmed : len(values) - n_trimmed]
        means[i], sizes[i] = kept.mean(), len(kept)
        squares = len(values) * values.clip(kept[0], kept[-1]).var()
        variances[i] = max(squares / len(kept) / (len(kept) - 1), 1e-9)
    freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    margin = stdtrit(freedom, (1 + confidence) / 2) * np.sqrt(variances.sum())
    return float(means[1] - means[0]), float(margin)


class _PooledComparison:
    """Compares any two sets of tracks, under the null hypothesis that the periods are alike."""

    def __init__(self, measures: Measures) -> None:
        self._measures, self._present = measures, measures.denominators.sign()
        everyone = np.ones((measures.numerators.shape[1], 1))
        self._totals = self._sums(everyone)
        self._variance = _ratios(measures, everyone[:, 0])[1][:, None]

    def compare(self, is_after: NDArray) -> tuple[NDArray, NDArray]:
        """Return (M, P) differences and their standard errors, for (T, P) assignments of tracks.

        Both are NaN where a period has too few tracks.
        """
        numerators, denominators, tracks = self._sums(is_after.astype(float))
        all_numerators, all_denominators, all_tracks = self._totals
        too_few = np.minimum(tracks, all_tracks - tracks) < MIN_TRACKS_PER_PERIOD
        late = np.where(too_few, np.nan, denominators)
        early = all_denominators - late
        difference = numerators / late - (all_numerators - numerators) / early
        return difference, np.sqrt(self._variance * all_denominators * (1 / early + 1 / late))

    def _sums(self, chosen: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Return the numerators, the denominators, and the tracks in the denominators."""
        measures, row = self._measures, self._measures.denominator_row
        denominators, tracks = measures.denominators @ chosen, self._present @ chosen
        return measures.numerators @ chosen, denominators[row], tracks[row]


def _ratios(measures: Measures, chosen: NDArray) -> tuple[NDArray, NDArray]:
    """Return (M,) each ratio over the chosen tracks, and its variance by the delta method."""
    numerators, denominators = measures.numerators, measures.denominators
    row, chosen = measures.denominator_row, 1.0 * chosen
    tracks = (denominators.sign() @ chosen)[row]
    total = np.where(tracks > 1, (denominators @ chosen)[row], np.nan)
    ratio = numerators @ chosen / total
    entries = numerators.tocoo()
    products = entries.data * denominators[row[entries.row], entries.col] * chosen[entries.col]
    products = np.bincount(entries.row, products, len(row))
    squares = numerators.power(2) @ chosen - 2 * ratio * products
    squares += ratio**2 * (denominators.power(2) @ chosen)[row]
    # The floor keeps rounding errors in a constant measure from passing for a change.
    return ratio, squares.clip(min=1e-9 * total) / total**2 * tracks / (tracks - 1).clip(min=1)


def _distinct_moves(visits: Sequences) -> tuple[NDArray, NDArray]:
    """Return the moves, each as `cell * (n_cells + 1) + outcome`, and the index of each visit's."""
    keys = visits.cells.astype(np.int64) * (visits.n_cells + 1) + visits.outcomes.clip(min=0)
    return np.unique(keys, return_inverse=True)
