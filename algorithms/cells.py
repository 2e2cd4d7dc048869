"""The names of cells: how users select cells by name, and how a grid's cells lie to each other.

A zone has any name. A grid's cell is named after its column, its row and any floor: `x3y-2@1`.
"""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import product
from typing import TypeAlias
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from ..core.errors import WayfoldError

Cell: TypeAlias = str | int | float
CellSelection: TypeAlias = Cell | Sequence[Cell]
"""One or more cells. A name may leave out the floor, or be a pattern such as `till*`."""

MAX_SUGGESTIONS = 8  # of names, in an error message
BORDER = 4  # the width of a grid's border, in cells. Stored models rely on it.
_GRID_NAME = re.compile(r"x(-?\d{1,9})y(-?\d{1,9})(?:@(.+))?", re.DOTALL)
_PATTERN_TOKEN = r"(?s)\[(\w-\w|[*?])\]|."


def cell_key(cell: Cell) -> str:
    """Return the cell's name as text, the same for 7, 7.0 and "7".

    A CSV file or a data frame may turn one of those into another.
    """
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def cell_names(selection: CellSelection) -> list[str]:
    """Return the one or more names in a selection, as text."""
    return [cell_key(name) for name in np.ravel(np.array(selection, dtype=object))]


def select_cells(cells: Sequence[Cell], selection: CellSelection, option: str) -> NDArray[np.bool_]:
    """Return whether each cell is selected. A name that matches none is an error about `option`."""
    keys, selected = [cell_key(cell) for cell in cells], np.zeros(len(cells), dtype=bool)
    if not (names := cell_names(selection)):
        raise WayfoldError(f"{option} names no cell. Give one, such as {keys[0]}.")
    for name in names:
        if not (matched := match_cells(keys, name)).any():
            similar = get_close_matches(name, keys, MAX_SUGGESTIONS) or keys[:MAX_SUGGESTIONS]
            raise WayfoldError(
                f"No cell is named {name}. Give {option} one such as: {', '.join(similar)}."
            )
        selected |= matched
    return selected


def match_cells(keys: Sequence[str], name: str) -> NDArray[np.bool_]:
    """Return whether each key matches `name`, by the strictest rule that matches any.

    The rules are: as written, in any letter case, on any floor, and as a pattern.
    """
    pattern = pattern_regex(folded := _casefold(name.strip()))
    rules = (
        lambda key: key == name,
        lambda key: _casefold(key) == folded,
        lambda key: _casefold(key).rpartition("@")[0] == folded,
        lambda key: bool(re.fullmatch(pattern, _casefold(key))),
    )
    for rule in rules:
        if (matched := np.array([rule(key) for key in keys], dtype=bool)).any():
            break
    return matched


def pattern_regex(pattern: str) -> str:
    """Translate a pattern into a regular expression.

    `*` is any text, `?` any character, `[1-3]` one of a range, and `[*]` and `[?]` themselves.
    Other brackets are part of the name, as in `cart[1]`.
    """

    def translate(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("[*]", "[?]") or (len(token) == 5 and token[1] <= token[3]):
            return token
        return {"*": ".*", "?": "."}.get(token, re.escape(token))

    return f"(?s:{re.sub(_PATTERN_TOKEN, translate, pattern)})"


def parse_cell(name: object) -> tuple[int, int, str] | None:
    """Return the column, row and floor in a cell's name, or None if it is no grid's cell."""
    match = _GRID_NAME.fullmatch(str(name))
    return (int(match[1]), int(match[2]), match[3] or "") if match else None


def grid_addresses(cells: Sequence[object], of: Sequence[object] | None = None) -> NDArray | None:
    """Number a grid's cells so that the same move always changes the number by the same amount.

    Returns None if any cell is not a grid's. With `of`, it returns the addresses of those cells on
    the same scale. They may also lie in the border of `cells`.
    """
    parsed = [cell for name in (*cells, *(of or ())) if (cell := parse_cell(name))]
    if len(parsed) < len(cells) + len(of or ()):
        return None
    columns, rows, floors = zip(*parsed, strict=True)
    axes = [np.unique(floors, return_inverse=True)[1], np.array(columns), np.array(rows)]
    addresses = np.zeros(len(parsed), dtype=np.int64)
    for axis in axes:
        inner = axis[: len(cells)]
        addresses = addresses * (2 * np.ptp(inner) + 4 * BORDER + 1) + axis - inner.min()
    return addresses if of is None else addresses[len(cells) :]


def border_of(cells: Sequence[object]) -> list[str]:
    """Return the other cells within `BORDER` steps of a grid's `cells`. Steps may be diagonal."""
    inside = {cell for name in cells if (cell := parse_cell(name))}
    steps, edge, border = list(product((-1, 0, 1), repeat=2)), inside, set[tuple[int, int, str]]()
    for _ in range(BORDER):
        neighbours = {(x + dx, y + dy, floor) for x, y, floor in edge for dx, dy in steps}
        border |= (edge := neighbours - inside - border)
    return [f"x{x}y{y}" + (floor and f"@{floor}") for x, y, floor in sorted(border)]


def _casefold(name: str) -> str:
    return normalize("NFC", name).casefold()
