"""Cuts clean trips into visits, and measures each visit's features.

A visit is an unbroken period in one cell. A new visit needs a fix that is beyond a margin around
the old cell, so that noise along a border makes no visits (hysteresis). The moment of crossing the
border is then found by bisection on the step between two fixes.

Its exact measures are then turned into the features that a visits file keeps. The `paper` features
are those of the paper's table 2. `coarse` and `rough` round them, so that they give less of the
path away.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..geometry.cells import Grid, Zones
from ..ingest.fixes import BATCH_FIXES, Fixes
from ..options import Features
from .calibration import Cleaning
from .sightings import constant_runs
from .stage import MeasuredVisits, Pieces, StreamState

N_MEASURES = 8
SECONDS, RIGHT, LEFT, UP, DOWN, MEAN_X, MEAN_Y, PAUSES = range(N_MEASURES)
"""The columns of the measures: dwell, metres moved each way, mean position and count of pauses."""
DWELL_STEPS = {"rough": 4, "coarse": 2}  # Dwell is rounded to a power of these.
MAX_PAUSES = 2  # that the coarse features count
MIN_HEADING = 0.25  # of a cell's size. A shorter way from entry to exit has no direction.


class Cuts(NamedTuple):
    """Where the visits begin. Each array is (visits,)."""

    start: NDArray[np.int64]
    """The index of the visit's first fix."""
    code: NDArray[np.int64]
    """The code of its cell."""
    crossing: NDArray[np.float64]
    """Where the visit begins on the step that leads to its first fix, from 0 to 1."""


def chosen_features(kind: Features, measures: NDArray, sizes: NDArray) -> dict[str, NDArray]:
    """Return the feature columns of one `kind`. `sizes` has the size of each visit's cell."""
    if kind == "rough":
        return _rough_features(measures)
    if kind == "coarse":
        return _coarse_features(measures, sizes)
    if kind != "paper":
        return {}
    features = {"log_dwell": np.log(measures[:, SECONDS]).round(4)}
    for column, name in enumerate(("right", "left", "up", "down", "mean_x", "mean_y"), RIGHT):
        features[name] = measures[:, column].round(3) + 0.0  # This turns -0.0 into 0.0, as below.
    return features | {"pauses": measures[:, PAUSES].astype(np.int32)}


def _coarse_features(measures: NDArray, sizes: NDArray) -> dict[str, NDArray]:
    """Return dwell as a power of two, up to two pauses, and one of eight directions or none."""
    x, y = measures[:, RIGHT] - measures[:, LEFT], measures[:, UP] - measures[:, DOWN]
    length = np.hypot(x, y)
    threshold = np.where(length >= MIN_HEADING * sizes, length * np.sin(np.pi / 8), np.inf)
    return {
        "log_dwell": np.log2(measures[:, SECONDS]).round() * np.log(2) + 0.0,
        "pauses": measures[:, PAUSES].clip(max=MAX_PAUSES).astype(np.int32),
        "heading_x": (np.sign(x) * (np.abs(x) > threshold)).astype(np.int32),
        "heading_y": (np.sign(y) * (np.abs(y) > threshold)).astype(np.int32),
    }


def _rough_features(measures: NDArray) -> dict[str, NDArray]:
    """Return dwell as a power of four, whether there was a pause, and one of four directions.

    Finer dwell would reveal how far a path ran through the cell, and a diagonal direction which
    corner it cut.
    """
    x, y = measures[:, RIGHT] - measures[:, LEFT], measures[:, UP] - measures[:, DOWN]
    x, y = x.round(3), y.round(3)  # so that rounding errors give no direction
    is_horizontal = np.abs(x) >= np.abs(y)
    return {
        "log_dwell": (np.log2(measures[:, SECONDS]) / 2).round() * np.log(4) + 0.0,
        "pauses": measures[:, PAUSES].clip(max=1).astype(np.int32),
        "heading_x": (np.sign(x) * is_horizontal).astype(np.int32),
        "heading_y": (np.sign(y) * ~is_horizontal).astype(np.int32),
    }


@kernel
def _sum_steps(
    fixes: Fixes, begins: NDArray, cuts: Cuts, limits: tuple, sums: NDArray, paused: NDArray
) -> None:
    """Add each visit's steps to its (visits, 8) `sums`, and to the seconds of its latest pause.

    `MEAN_X` and `MEAN_Y` hold integrals over time, of the offset from the visit's first fix.
    """
    max_gap, pause_speed, min_pause = limits
    visit = 0
    for i in range(1, len(begins)):
        crosses = visit + 1 < len(cuts.start) and cuts.start[visit + 1] == i
        if begins[i]:
            visit += 1
            continue
        seconds = fixes.time[i] - fixes.time[i - 1]
        dx, dy = fixes.x[i] - fixes.x[i - 1], fixes.y[i] - fixes.y[i - 1]
        is_gap = seconds > max_gap
        is_slow = is_gap or dx * dx + dy * dy < (pause_speed * seconds) ** 2
        cut = cuts.crossing[visit + 1] if crosses else 1.0
        for part in range(1 + crosses):  # A step that crosses a border has a part in each visit.
            low, high = (cut, 1.0) if part else (0.0, cut)
            if part:
                visit += 1
            # All of a gap is spent at the fix before it.
            spent = seconds * (1 - part if is_gap else high - low)
            middle, first = 0.0 if is_gap else (low + high) / 2, cuts.start[visit]
            sums[visit, SECONDS] += spent
            sums[visit, RIGHT if dx > 0 else LEFT] += abs(dx) * (high - low)
            sums[visit, UP if dy > 0 else DOWN] += abs(dy) * (high - low)
            sums[visit, MEAN_X] += spent * (fixes.x[i - 1] + middle * dx - fixes.x[first])
            sums[visit, MEAN_Y] += spent * (fixes.y[i - 1] + middle * dy - fixes.y[first])
            paused_before, paused[visit] = paused[visit], paused[visit] + spent if is_slow else 0.0
            sums[visit, PAUSES] += paused_before < min_pause - 1e-6 <= paused[visit]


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
        pieces, radii = smoothed
        cuts = self.cut(pieces, self.codes_of(pieces.fixes), radii)
        n_visits = len(cuts.start)
        return self.measure(pieces, cuts, np.zeros((n_visits, N_MEASURES)), np.zeros(n_visits))

    def measure(
        self, pieces: Pieces, cuts: Cuts, measures: NDArray, paused: NDArray
    ) -> MeasuredVisits:
        """Measure the visits, going on in place from their earlier `measures`.

        `paused` is (visits,), the seconds for which each has been pausing, and is updated too.
        """
        fixes, begins = pieces.fixes, pieces.begins
        starts, corners = cuts.start, self.cells.corners_and_sizes(cuts.code)[:, :2]
        lasts = np.append(starts[1:], len(begins)) - 1
        points = np.linspace(starts, lasts, self.path_points, axis=1).round().astype(int)
        paths = np.stack([fixes.x[points], fixes.y[points]], axis=-1) - corners[:, None]
        limits = self.cleaning.max_gap, self.cleaning.pause_speed, self.cleaning.pause_seconds
        # Mean positions are relative to the cells' corners.
        origins = np.column_stack([fixes.x[starts], fixes.y[starts]]) - corners
        means, seconds = measures[:, MEAN_X:PAUSES], measures[:, SECONDS, None]  # views
        means[:] = (means - origins) * seconds
        _sum_steps(fixes, begins, cuts, limits, measures, paused)
        means[:] = origins + means / seconds.clip(min=1e-9)
        return _visits_at(starts, pieces, cuts.code, measures, paths)

    def codes_of(self, fixes: Fixes) -> NDArray[np.int64]:
        """Return the code of the cell that each fix is in."""
        codes = np.empty(len(fixes.time), dtype=np.int64)
        for start in range(0, len(codes), BATCH_FIXES):
            span = slice(start, start + BATCH_FIXES)
            codes[span] = self._locate(fixes.x[span], fixes.y[span], fixes.floor[span])
        return codes

    def cut(self, pieces: Pieces, codes: NDArray, radii: NDArray) -> Cuts:
        """Find where the visits begin, from each fix's code and each piece's smoothing radius."""
        fixes, begins = pieces.fixes, pieces.begins
        margins = np.minimum(0.7 * radii, self.cells.scale / 4)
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
        both_ways = np.r_[before, after], np.r_[after, before], codes[np.r_[crossed - 1, crossed]]
        leaves, in_new_cell = np.split(self._fraction_in_cell(fixes, *both_ways), 2)
        enters = 1 - in_new_cell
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
        for bisection in range(BISECTIONS if len(codes) else 0):
            is_within = self._locate(x + fraction * dx, y + fraction * dy, floor) == codes
            fraction += np.where(is_within, 1, -1) / 2 ** (bisection + 2)
        return fraction

    def _locate(self, x: NDArray, y: NDArray, floor: NDArray) -> NDArray:
        return self.cells.locate(x, y, floor, self.floors)


class CutZonesIntoVisits:
    """Makes a visit of each run of unparked rows that name the same zone. Only dwell is known."""

    def step(self, state: StreamState, pieces: Pieces) -> MeasuredVisits:
        starts, seconds = constant_runs(pieces)
        trips = pieces._replace(begins=pieces.trip_begins())
        return zone_visits(starts, trips, seconds).select(~pieces.parked[starts])


def zone_visits(starts: NDArray, trips: Pieces, seconds: NDArray) -> MeasuredVisits:
    """Assemble the visits to named zones whose first rows are `starts`."""
    measures = np.zeros((len(starts), N_MEASURES))
    measures[:, SECONDS] = seconds
    codes, paths = np.full(len(starts), -1), np.zeros((len(starts), 0, 2))
    return _visits_at(starts, trips, codes, measures, paths)


def _visits_at(
    starts: NDArray, trips: Pieces, codes: NDArray, measures: NDArray, paths: NDArray
) -> MeasuredVisits:
    """Assemble the visits whose first fixes are `starts`."""
    fixes, has_people = trips.fixes, len(trips.fixes.person) > 0
    people = np.maximum.reduceat(fixes.person, starts) if has_people else np.full(len(starts), -1)
    keys = fixes.track[starts], trips.begins[starts], codes, fixes.floor[starts]
    n_rows = np.add.reduceat(trips.rows, starts, dtype=np.int32)
    span = _spans(starts, trips, measures[:, SECONDS])
    return MeasuredVisits(*keys, measures, paths.astype(np.float32), people, n_rows, span)


def _spans(starts: NDArray, trips: Pieces, seconds: NDArray) -> NDArray:
    """Return (visits, 2) when each visit began and ended."""
    time = trips.fixes.end if len(trips.fixes.end) else trips.fixes.time
    # A visit begins once its trip's earlier visits, and the time lost between them, have passed.
    lost = np.cumsum(np.diff(time, prepend=0) * ((trips.lost > 0) & ~trips.begins))
    first = np.maximum.accumulate(np.arange(len(starts)) * trips.begins[starts])
    passed = np.cumsum(seconds) - seconds + lost[starts]
    began = time[starts][first] + passed - passed[first]
    lasts = np.append(starts[1:], len(time)) - 1
    return np.column_stack([began, began + seconds + lost[lasts] - lost[starts]])


@kernel
def _begins_visit(codes: NDArray, is_forced: NDArray, nearby: NDArray) -> NDArray:
    """Return whether each run is forced to begin a visit, or gets clear of the current cell."""
    begins, current = np.zeros(len(codes), dtype=np.bool_), codes[0]
    for run in range(len(codes)):
        if is_forced[run] or (codes[run] != current and current not in nearby[run]):
            begins[run], current = True, codes[run]
    return begins
