"""What is kept of a visit: the paper's table 2, or rounded versions that keep less."""

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from .calibration import Cleaning
from .fixes import Fixes
from .segmentation import Cuts
from .settings import Features

SECONDS, RIGHT, LEFT, UP, DOWN, MEAN_X, MEAN_Y, PAUSES = range(8)
DWELL_STEPS = {"rough": 4, "coarse": 2}  # dwell is rounded to a power of these
MOST_PAUSES = 2
LEAST_HEADING = 0.25  # of a cell's size. A shorter way from entry to exit has no direction.


def measure(
    fixes: Fixes, begins: NDArray, cuts: Cuts, corners: NDArray, cleaning: Cleaning
) -> NDArray:
    """(visits, 8) in the order of the constants above. Means are from the cell's corner."""
    limits = cleaning.max_gap, cleaning.pause_speed, cleaning.pause_seconds
    measures = _accumulate(fixes, begins, cuts, *limits)
    seconds = measures[:, SECONDS, None]
    means = np.column_stack([fixes.x[cuts.start], fixes.y[cuts.start]]) - corners
    measures[:, MEAN_X:PAUSES] = means + measures[:, MEAN_X:PAUSES] / seconds.clip(min=1e-9)
    return measures


def give_least_dwell(seconds: NDArray, first: NDArray, least: float) -> None:
    """In place. A cell in which a fix was seen was not left in no time.

    The trip's longest visit gives up the difference, or as much of it as it can spare.
    """
    starts, trip = np.flatnonzero(first), np.cumsum(first) - 1
    longest = np.maximum.reduceat(seconds, starts)
    donors = np.flatnonzero(seconds == longest[trip])
    donors = donors[np.diff(trip[donors], prepend=-1) != 0]
    lacking = (least - seconds).clip(min=0)
    lacking[donors] = 0
    needed = np.add.reduceat(lacking, starts)
    given = np.minimum(needed, longest / 2)
    seconds += lacking * (given / needed.clip(min=1e-12))[trip]
    seconds[donors] -= given


def chosen_features(kind: Features, measures: NDArray, sizes: NDArray) -> dict[str, NDArray]:
    if kind == "rough":
        return rough_features(measures)
    if kind == "coarse":
        return coarse_features(measures, sizes)
    return paper_features(measures) if kind == "paper" else {}


def paper_features(measures: NDArray) -> dict[str, NDArray]:
    names = ("right", "left", "up", "down", "mean_x", "mean_y")
    return {
        "log_dwell": np.log(measures[:, SECONDS]).round(4),
        **{name: measures[:, column].round(3) + 0.0 for column, name in enumerate(names, RIGHT)},
        "pauses": measures[:, PAUSES].astype(np.int32),
    }


def coarse_features(measures: NDArray, sizes: NDArray) -> dict[str, NDArray]:
    """Dwell in doublings, pauses up to two, and one of eight directions or none."""
    x, y = measures[:, RIGHT] - measures[:, LEFT], measures[:, UP] - measures[:, DOWN]
    length = np.hypot(x, y)
    least = np.where(length >= LEAST_HEADING * sizes, length * np.sin(np.pi / 8), np.inf)
    return {
        "log_dwell": np.log2(measures[:, SECONDS]).round() * np.log(2) + 0.0,
        "pauses": measures[:, PAUSES].clip(max=MOST_PAUSES).astype(np.int32),
        "heading_x": (np.sign(x) * (np.abs(x) > least)).astype(np.int32),
        "heading_y": (np.sign(y) * (np.abs(y) > least)).astype(np.int32),
    }


def rough_features(measures: NDArray) -> dict[str, NDArray]:
    """Dwell in fourfold steps, whether there was a pause, and one of four directions.

    Dwell tells how far a path ran through the cell, and a diagonal which corner it cut.
    """
    x, y = measures[:, RIGHT] - measures[:, LEFT], measures[:, UP] - measures[:, DOWN]
    x, y = x.round(3), y.round(3)  # so that rounding errors give no direction
    across = np.abs(x) >= np.abs(y)
    return {
        "log_dwell": (np.log2(measures[:, SECONDS]) / 2).round() * np.log(4) + 0.0,
        "pauses": measures[:, PAUSES].clip(max=1).astype(np.int32),
        "heading_x": (np.sign(x) * across).astype(np.int32),
        "heading_y": (np.sign(y) * ~across).astype(np.int32),
    }


@kernel
def _accumulate(
    fixes: Fixes, begins: NDArray, cuts: Cuts, max_gap: float, slow: float, pause: float
) -> NDArray:
    """Sums over each visit's steps. The means are still integrals, from the visit's first fix."""
    sums = np.zeros((len(cuts.start), 8))
    visit, paused = 0, 0.0
    for at in range(1, len(begins)):
        crosses = visit + 1 < len(cuts.start) and cuts.start[visit + 1] == at
        if begins[at]:
            visit, paused = visit + 1, 0.0
            continue
        seconds = fixes.time[at] - fixes.time[at - 1]
        x, y = fixes.x[at] - fixes.x[at - 1], fixes.y[at] - fixes.y[at - 1]
        stays = seconds > max_gap
        is_slow = stays or x * x + y * y < (slow * seconds) ** 2
        cut = cuts.crossing[visit + 1] if crosses else 1.0
        for part in range(1 + crosses):
            low, high = (cut, 1.0) if part else (0.0, cut)
            if part:
                visit, paused = visit + 1, 0.0
            # A gap is spent where the track paused.
            spent = seconds * (1 - part if stays else high - low)
            middle, first = 0.0 if stays else (low + high) / 2, cuts.start[visit]
            sums[visit, SECONDS] += spent
            sums[visit, RIGHT if x > 0 else LEFT] += abs(x) * (high - low)
            sums[visit, UP if y > 0 else DOWN] += abs(y) * (high - low)
            sums[visit, MEAN_X] += spent * (fixes.x[at - 1] + middle * x - fixes.x[first])
            sums[visit, MEAN_Y] += spent * (fixes.y[at - 1] + middle * y - fixes.y[first])
            before, paused = paused, paused + spent if is_slow else 0.0
            sums[visit, PAUSES] += before < pause - 1e-6 <= paused
    return sums
