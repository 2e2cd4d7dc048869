"""Cells as users name them."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product
from typing import TypeAlias
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from ..core.errors import WayfoldError

# The names of a grid's cells, such as `x3y-2@1`, and how those cells lie to each other.

BORDER = 4  # cells. Stored models rely on it.
_LABEL = re.compile(r"x(-?\d{1,9})y(-?\d{1,9})(?:@(.+))?", re.DOTALL)


def parse_cell(label: object) -> tuple[int, int, str] | None:
    """The column, row and floor in a cell's name."""
    found = _LABEL.fullmatch(str(label))
    return (int(found[1]), int(found[2]), found[3] or "") if found else None


def grid_addresses(labels: Sequence[object], of: Sequence[object] | None = None) -> NDArray | None:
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


Cell: TypeAlias = str | int | float
CellSelection: TypeAlias = Cell | Sequence[Cell]
"""One or more cells. A name may leave out the floor, or be a pattern such as `till*`."""

MOST_LISTED = 8
_PATTERN_PART = r"(?s)\[(\w-\w|[*?])\]|."


def cell_key(cell: Cell) -> str:
    """7, 7.0 and "7" are one cell, since a CSV file or a data frame may turn one into another."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def cell_names(place: CellSelection) -> list[str]:
    return [cell_key(name) for name in np.ravel(np.array(place, dtype=object))]


def select_cells(cells: Sequence[Cell], place: CellSelection, flag: str) -> NDArray[np.bool_]:
    """Which of `cells` belong to the place. Each of its names must match one."""
    keys, found = [cell_key(cell) for cell in cells], np.zeros(len(cells), dtype=bool)
    if not (names := cell_names(place)):
        raise WayfoldError(f"{flag} names no cell. Give one, such as {keys[0]}.")
    for name in names:
        if not (matched := match_cells(keys, name)).any():
            near = get_close_matches(name, keys, MOST_LISTED) or keys[:MOST_LISTED]
            raise WayfoldError(
                f"No cell is named {name}. Give {flag} one such as: {', '.join(near)}."
            )
        found |= matched
    return found


def match_cells(keys: Sequence[str], name: str) -> NDArray[np.bool_]:
    """By the strictest rule that matches any: as written, in any letter case, or as a pattern."""
    pattern = pattern_regex(folded := _fold(name.strip()))
    rules = (
        lambda key: key == name,
        lambda key: _fold(key) == folded,
        lambda key: _fold(key).rpartition("@")[0] == folded,
        lambda key: bool(re.fullmatch(pattern, _fold(key))),
    )
    for rule in rules:
        if (matched := np.array([rule(key) for key in keys], dtype=bool)).any():
            break
    return matched


def pattern_regex(pattern: str) -> str:
    """`*` is any text, `?` any character, `[1-3]` one of a range, and `[*]` and `[?]` themselves.

    Other brackets are part of the name, as in `cart[1]`.
    """

    def translate(found: re.Match[str]) -> str:
        part = found[0]
        if part in ("[*]", "[?]") or (len(part) == 5 and part[1] <= part[3]):
            return part
        return {"*": ".*", "?": "."}.get(part, re.escape(part))

    return f"(?s:{re.sub(_PATTERN_PART, translate, pattern)})"


def _fold(name: str) -> str:
    return normalize("NFC", name).casefold()
