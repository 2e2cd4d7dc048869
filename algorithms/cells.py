"""Cells as users name them."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import TypeAlias
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from ..errors import WayfoldError

Cell: TypeAlias = str | int | float
Place: TypeAlias = Cell | Sequence[Cell]
"""One or more cells. A name may leave out the floor, or be a pattern such as `till*`."""

MOST_LISTED = 8
_PATTERN_PART = r"(?s)\[(\w-\w|[*?])\]|."


def cell_key(cell: Cell) -> str:
    """7, 7.0 and "7" are one cell, since a CSV file or a data frame may turn one into another."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)


def place_names(place: Place) -> list[str]:
    return [cell_key(name) for name in np.ravel(np.array(place, dtype=object))]


def find_place(cells: Sequence[Cell], place: Place, flag: str) -> NDArray[np.bool_]:
    """Which of `cells` belong to the place. Each of its names must match one."""
    keys, found = [cell_key(cell) for cell in cells], np.zeros(len(cells), dtype=bool)
    if not (names := place_names(place)):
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
