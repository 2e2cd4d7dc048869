"""The names of a grid's cells, such as `x3y-2@1`, and how those cells lie to each other."""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

BORDER = 4  # cells. Stored models rely on it.
_LABEL = re.compile(r"x(-?\d{1,9})y(-?\d{1,9})(?:@(.+))?", re.DOTALL)


def parse_cell(label: object) -> tuple[int, int, str] | None:
    """The column, row and floor in a cell's name."""
    found = _LABEL.fullmatch(str(label))
    return (int(found[1]), int(found[2]), found[3] or "") if found else None


def addresses(labels: Sequence[object], of: Sequence[object] | None = None) -> NDArray | None:
    """Numbers that differ by the same amount for the same offset, if the cells are a grid's.

    With `of`, those of these cells instead, which may also lie in the border of `labels`.
    """
    parsed = [cell for label in (*labels, *(of or ())) if (cell := parse_cell(label))]
    if len(parsed) < len(labels) + len(of or ()):
        return None
    columns, rows, floors = zip(*parsed, strict=True)
    axes = [np.unique(floors, return_inverse=True)[1], np.array(columns), np.array(rows)]
    address = np.zeros(len(parsed), dtype=np.int64)
    for axis in axes:
        own = axis[: len(labels)]
        address = address * (2 * np.ptp(own) + 4 * BORDER + 1) + axis - own.min()
    return address if of is None else address[len(labels) :]


def border_of(labels: Sequence[object]) -> list[str]:
    """The other cells within `BORDER` steps of these. A step may be diagonal."""
    inside = {cell for label in labels if (cell := parse_cell(label))}
    steps, edge, border = list(product((-1, 0, 1), repeat=2)), inside, set[tuple[int, int, str]]()
    for _ in range(BORDER):
        around = {(x + east, y + north, floor) for x, y, floor in edge for east, north in steps}
        border |= (edge := around - inside - border)
    return [f"x{x}y{y}" + (floor and f"@{floor}") for x, y, floor in sorted(border)]
