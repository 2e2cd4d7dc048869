"""Measures each visit, and turns the measures into the features that a visits file keeps.

The `paper` features are those of the paper's table 2. `coarse` and `rough` round them, so that they
give less of the path away.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..ingest.fixes import Fixes
from ..options import Features
from .calibration import Cleaning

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


def measure_visits(
    fixes: Fixes, begins: NDArray, cuts: Cuts, corners: NDArray, cleaning: Cleaning
) -> NDArray:
    """Return the (visits, 8) measures. Mean positions are relative to the cells' `corners`."""
    limits = cleaning.max_gap, cleaning.pause_speed, cleaning.pause_seconds
    measures = _sum_steps(fixes, begins, cuts, *limits)
    seconds = measures[:, SECONDS, None]
    origins = np.column_stack([fixes.x[cuts.start], fixes.y[cuts.start]]) - corners
    measures[:, MEAN_X:PAUSES] = origins + measures[:, MEAN_X:PAUSES] / seconds.clip(min=1e-9)
    return measures


def chosen_features(kind: Features, measures: NDArray, sizes: NDArray) -> dict[str, NDArray]:
    """Return the feature columns of one `kind`. `sizes` has the size of each visit's cell."""
    if kind == "rough":
        return _rough_features(measures)
    if kind == "coarse":
        return _coarse_features(measures, sizes)
    return _paper_features(measures) if kind == "paper" else {}


def _paper_features(measures: NDArray) -> dict[str, NDArray]:
    names = ("right", "left", "up", "down", "mean_x", "mean_y")
    return {
        "log_dwell": np.log(measures[:, SECONDS]).round(4),
        # Adding 0.0, here and below, turns -0.0 into 0.0.
        **{name: measures[:, column].round(3) + 0.0 for column, name in enumerate(names, RIGHT)},
        "pauses": measures[:, PAUSES].astype(np.int32),
    }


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
    fixes: Fixes, begins: NDArray, cuts: Cuts, max_gap: float, pause_speed: float, min_pause: float
) -> NDArray:
    """Return the (visits, 8) sums over each visit's steps.

    `MEAN_X` and `MEAN_Y` hold integrals over time, of the offset from the visit's first fix.
    """
    sums = np.zeros((len(cuts.start), N_MEASURES))
    visit, paused = 0, 0.0
    for i in range(1, len(begins)):
        crosses = visit + 1 < len(cuts.start) and cuts.start[visit + 1] == i
        if begins[i]:
            visit, paused = visit + 1, 0.0
            continue
        seconds = fixes.time[i] - fixes.time[i - 1]
        dx, dy = fixes.x[i] - fixes.x[i - 1], fixes.y[i] - fixes.y[i - 1]
        is_gap = seconds > max_gap
        is_slow = is_gap or dx * dx + dy * dy < (pause_speed * seconds) ** 2
        cut = cuts.crossing[visit + 1] if crosses else 1.0
        for part in range(1 + crosses):  # A step that crosses a border has a part in each visit.
            low, high = (cut, 1.0) if part else (0.0, cut)
            if part:
                visit, paused = visit + 1, 0.0
            # All of a gap is spent at the fix before it.
            spent = seconds * (1 - part if is_gap else high - low)
            middle, first = 0.0 if is_gap else (low + high) / 2, cuts.start[visit]
            sums[visit, SECONDS] += spent
            sums[visit, RIGHT if dx > 0 else LEFT] += abs(dx) * (high - low)
            sums[visit, UP if dy > 0 else DOWN] += abs(dy) * (high - low)
            sums[visit, MEAN_X] += spent * (fixes.x[i - 1] + middle * dx - fixes.x[first])
            sums[visit, MEAN_Y] += spent * (fixes.y[i - 1] + middle * dy - fixes.y[first])
            paused_before, paused = paused, paused + spent if is_slow else 0.0
            sums[visit, PAUSES] += paused_before < min_pause - 1e-6 <= paused
    return sums
