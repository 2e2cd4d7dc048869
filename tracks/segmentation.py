"""Cutting clean tracks into visits, at the moments when they really cross a border."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..algorithms.compiled import kernel
from .fixes import BATCH, Fixes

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
    for at in range(0, len(codes), BATCH):
        part = fixes.select(slice(at, at + BATCH))
        codes[at : at + BATCH] = locate(part.x, part.y, part.floor)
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
        count = max(1, min(count, BATCH // (len(_AROUND) * len(runs))))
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
