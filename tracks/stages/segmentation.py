"""Cuts clean trips into visits: the unbroken periods that they spend in one cell.

A new visit needs a fix that is beyond a margin around the old cell, so that noise along a border
makes no visits (hysteresis). The moment of crossing the border is then found by bisection on the
step between two fixes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..geometry.cells import Grid, Zones
from ..ingest.fixes import BATCH_FIXES, Fixes
from .calibration import Cleaning
from .features import N_MEASURES, SECONDS, Cuts, measure_visits
from .sightings import constant_runs
from .stage import MeasuredVisits, Pieces, StreamState

BISECTIONS = 20
_DIRECTIONS = np.exp(2j * np.pi * np.arange(8) / 8)  # in which the margin is probed, as x + iy


@dataclass
class CutIntoVisits:
    """Cuts smoothed trips that have coordinates into visits, and measures each."""

    cells: Grid | Zones
    floors: Sequence[str]
    cleaning: Cleaning
    path_points: int
    """How many points of each visit's path to keep."""

    def step(self, state: StreamState, smoothed: tuple[Pieces, NDArray]) -> MeasuredVisits:
        (fixes, begins, _, rows, _), radii = smoothed
        cuts = self._cut(fixes, begins, margins=np.minimum(0.7 * radii, self.cells.scale / 4))
        starts, corners = cuts.start, self.cells.corners_and_sizes(cuts.code)[:, :2]
        lasts = np.append(starts[1:], len(begins)) - 1
        points = np.linspace(starts, lasts, self.path_points, axis=1).round().astype(int)
        paths = np.stack([fixes.x[points], fixes.y[points]], axis=-1) - corners[:, None]
        measures = measure_visits(fixes, begins, cuts, corners, self.cleaning)
        return _visits_at(starts, fixes, begins, rows, cuts.code, measures, paths)

    def _cut(self, fixes: Fixes, begins: NDArray, margins: NDArray) -> Cuts:
        """Find where the visits begin. `margins` is (pieces,), in metres."""
        codes = np.empty(len(begins), dtype=np.int64)
        for start in range(0, len(codes), BATCH_FIXES):
            span = slice(start, start + BATCH_FIXES)
            codes[span] = self._locate(fixes.x[span], fixes.y[span], fixes.floor[span])
        is_forced = begins.copy()
        is_forced[1:] |= fixes.floor[1:] != fixes.floor[:-1]
        # A run is the consecutive fixes in one cell. Only some runs begin a visit.
        starts = np.flatnonzero(is_forced | (codes != np.roll(codes, 1)))
        codes = codes[starts]
        nearby = self._nearby_cells(fixes, starts, codes, margins[np.cumsum(begins[starts]) - 1])
        is_visit = _begins_visit(codes, is_forced[starts], nearby)
        starts, codes = starts[is_visit], codes[is_visit]

        crossing = np.full(len(starts), 0.5)
        crossed = np.flatnonzero(~is_forced[starts])
        before, after = starts[crossed] - 1, starts[crossed]
        leaves = self._fraction_in_cell(fixes, before, after, codes[crossed - 1])
        enters = 1 - self._fraction_in_cell(fixes, after, before, codes[crossed])
        # The two differ if the step passes through other cells, in which there is no fix.
        crossing[crossed] = (leaves + enters) / 2
        return Cuts(starts, codes, crossing)

    def _nearby_cells(
        self, fixes: Fixes, starts: NDArray, codes: NDArray, margins: NDArray
    ) -> NDArray:
        """Return (runs, 8) the cells in the margin of all a run's fixes, padded with its own."""
        nearby = np.repeat(codes[:, None], len(_DIRECTIONS), axis=1)
        lengths = np.diff(starts, append=len(fixes.x))
        runs, checked, count = np.flatnonzero(margins > 0), 0, 1
        # A run's first few fixes usually rule out all other cells, so each round probes twice as
        # many fixes, of only the runs that are still undecided.
        while len(runs):
            count = max(1, min(count, BATCH_FIXES // (len(_DIRECTIONS) * len(runs))))
            i = np.minimum(checked + np.arange(count), lengths[runs, None] - 1) + starts[runs, None]
            offsets = margins[runs, None, None] * _DIRECTIONS
            probes = (fixes.x[i] + 1j * fixes.y[i])[..., None] + offsets
            floors = np.repeat(fixes.floor[i].ravel(), len(_DIRECTIONS))
            hit = self._locate(probes.real.ravel(), probes.imag.ravel(), floors)
            hit = hit.reshape(probes.shape)
            candidates = nearby[runs] if checked else hit[:, 0]
            is_near = (hit[..., None] == candidates[:, None, None]).any(axis=2).all(axis=1)
            nearby[runs] = np.where(is_near, candidates, codes[runs, None])
            checked, count = checked + count, 2 * count
            runs = runs[(nearby[runs] != codes[runs, None]).any(axis=1) & (lengths[runs] > checked)]
        return nearby

    def _fraction_in_cell(
        self, fixes: Fixes, origins: NDArray, targets: NDArray, codes: NDArray
    ) -> NDArray:
        """Return the fraction of each step, from an origin fix to a target, that is in its cell."""
        x, y, floor = fixes.x[origins], fixes.y[origins], fixes.floor[origins]
        dx, dy = fixes.x[targets] - x, fixes.y[targets] - y
        fraction = np.full(len(codes), 0.5)
        for bisection in range(BISECTIONS):
            is_within = self._locate(x + fraction * dx, y + fraction * dy, floor) == codes
            fraction += np.where(is_within, 1, -1) / 2 ** (bisection + 2)
        return fraction

    def _locate(self, x: NDArray, y: NDArray, floor: NDArray) -> NDArray:
        return self.cells.locate(x, y, floor, self.floors)


class CutZonesIntoVisits:
    """Makes a visit of each run of unparked rows that name the same zone. Only dwell is known."""

    def step(self, state: StreamState, pieces: Pieces) -> MeasuredVisits:
        starts, seconds = constant_runs(pieces)
        measures = np.zeros((len(starts), N_MEASURES))
        measures[:, SECONDS] = seconds
        codes, paths = np.full(len(starts), -1), np.zeros((len(starts), 0, 2))
        begins = pieces.trip_begins()
        visits = _visits_at(starts, pieces.fixes, begins, pieces.rows, codes, measures, paths)
        return visits.select(~pieces.parked[starts])


def _visits_at(
    starts: NDArray,
    fixes: Fixes,
    begins: NDArray,
    rows: NDArray,
    codes: NDArray,
    measures: NDArray,
    paths: NDArray,
) -> MeasuredVisits:
    """Assemble the visits whose first fixes are `starts`."""
    has_people = len(fixes.person) > 0
    people = np.maximum.reduceat(fixes.person, starts) if has_people else np.full(len(starts), -1)
    keys = fixes.track[starts], begins[starts], codes, fixes.floor[starts]
    n_rows = np.add.reduceat(rows, starts, dtype=np.int32)
    return MeasuredVisits(*keys, measures, paths.astype(np.float32), people, n_rows)


@kernel
def _begins_visit(codes: NDArray, is_forced: NDArray, nearby: NDArray) -> NDArray:
    """Return whether each run is forced to begin a visit, or gets clear of the current cell."""
    begins, current = np.zeros(len(codes), dtype=np.bool_), codes[0]
    for run in range(len(codes)):
        if is_forced[run] or (codes[run] != current and current not in nearby[run]):
            begins[run], current = True, codes[run]
    return begins
