"""What is kept of a visit: the paper's table 2, or rounded versions that keep less."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...algorithms.kernels import kernel
from ..ingest.fixes import BATCH_FIXES, Fixes
from ..options import Features
from .calibration import Cleaning

# Cutting clean tracks into visits, at the moments when they really cross a border.

Locate: TypeAlias = Callable[[NDArray, NDArray, NDArray], NDArray]
"""From x, y and floor to the code of a cell."""

HALVINGS = 20  # of a step, to find the border on it
_AROUND = np.exp(2j * np.pi * np.arange(8) / 8)


class Cuts(NamedTuple):
    """One entry per visit."""

    start: NDArray[np.int64]  # its first fix
    code: NDArray[np.int64]
    crossing: NDArray[np.float64]  # where on the step before that fix it begins, from 0 to 1


def cut_into_visits(fixes: Fixes, begins: NDArray, margins: NDArray, locate: Locate) -> Cuts:
    """A new visit needs a fix beyond the old cell's margin. `margins` has one per piece."""
    codes = np.empty(len(begins), dtype=np.int64)
    for at in range(0, len(codes), BATCH_FIXES):
        part = fixes.select(slice(at, at + BATCH_FIXES))
        codes[at : at + BATCH_FIXES] = locate(part.x, part.y, part.floor)
    forced = begins.copy()
    forced[1:] |= fixes.floor[1:] != fixes.floor[:-1]
    starts = np.flatnonzero(forced | (codes != np.roll(codes, 1)))
    codes = codes[starts]
    margin = margins[np.cumsum(begins[starts]) - 1]
    real = _real_changes(codes, forced[starts], _always_near(fixes, starts, codes, margin, locate))
    starts, codes = starts[real], codes[real]

    crossing = np.full(len(starts), 0.5)
    walked = np.flatnonzero(~forced[starts])
    leaves = _border(fixes, starts[walked] - 1, starts[walked], codes[walked - 1], locate)
    enters = 1 - _border(fixes, starts[walked], starts[walked] - 1, codes[walked], locate)
    # The two differ if the step passes through other cells, in which nobody was seen.
    crossing[walked] = (leaves + enters) / 2
    return Cuts(starts, codes, crossing)


def _always_near(
    fixes: Fixes, starts: NDArray, codes: NDArray, margin: NDArray, locate: Locate
) -> NDArray:
    """(runs, 8) cells within the margin of every fix of a run, padded with the run's own."""
    near = np.repeat(codes[:, None], len(_AROUND), axis=1)
    lengths = np.diff(starts, append=len(fixes.x))
    runs, checked, count = np.flatnonzero(margin > 0), 0, 1
    # Most runs are cleared by their first few fixes, so look at ever more fixes of ever fewer runs.
    while len(runs):
        count = max(1, min(count, BATCH_FIXES // (len(_AROUND) * len(runs))))
        at = np.minimum(checked + np.arange(count), lengths[runs, None] - 1) + starts[runs, None]
        probes = (fixes.x[at] + 1j * fixes.y[at])[..., None] + margin[runs, None, None] * _AROUND
        floors = np.repeat(fixes.floor[at].ravel(), len(_AROUND))
        found = locate(probes.real.ravel(), probes.imag.ravel(), floors).reshape(probes.shape)
        so_far = near[runs] if checked else found[:, 0]
        still = (found[..., None] == so_far[:, None, None]).any(axis=2).all(axis=1)
        near[runs] = np.where(still, so_far, codes[runs, None])
        checked, count = checked + count, 2 * count
        runs = runs[(near[runs] != codes[runs, None]).any(axis=1) & (lengths[runs] > checked)]
    return near


@kernel
def _real_changes(codes: NDArray, forced: NDArray, near: NDArray) -> NDArray:
    real, current = np.zeros(len(codes), dtype=np.bool_), codes[0]
    for run in range(len(codes)):
        if forced[run] or (codes[run] != current and current not in near[run]):
            real[run], current = True, codes[run]
    return real


def _border(
    fixes: Fixes, inside: NDArray, toward: NDArray, codes: NDArray, locate: Locate
) -> NDArray:
    """The share of the way from one fix toward another that lies in the cell."""
    x, y, floor = fixes.x[inside], fixes.y[inside], fixes.floor[inside]
    step_x, step_y = fixes.x[toward] - x, fixes.y[toward] - y
    share = np.full(len(codes), 0.5)
    for halving in range(HALVINGS):
        within = locate(x + share * step_x, y + share * step_y, floor) == codes
        share += np.where(within, 1, -1) / 2 ** (halving + 2)
    return share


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
