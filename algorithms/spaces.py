"""Flattening the values of a Gymnasium space into rows of numbers, and checking them.

Code that meets an environment gets its layouts from `encoder.inputs.layout_for`, which lets each
codec choose. `Layout.of` is the layout for vectors, and for dictionaries and tuples of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..core.errors import WayfoldError

MAX_COLUMNS = 1_024
MAX_CATEGORIES = 4_096
"""The limit is on the sum over the columns, since each category is one input of a network."""


@dataclass(frozen=True)
class Part:
    """One array or scalar of a space. These field names are also a file format."""

    path: Sequence[str | int]
    """The keys and indices that lead to it through any Dict and Tuple spaces."""
    starts: Sequence[int]
    """Each column's first category."""
    sizes: Sequence[int]
    """Each column's number of categories, or 0 for a real number."""


@dataclass(frozen=True)
class Layout:
    """The columns of a space's rows. Categories count from 0, and real numbers are unchanged."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, space: Space[Any]) -> "Layout":
        """Return the layout of `space`, or raise WayfoldError if it is unsupported or too big."""
        layout = cls(tuple(_parts(space, [])))
        _check_columns(len(layout.sizes))
        if (categories := layout.sizes.sum()) > MAX_CATEGORIES:
            raise WayfoldError(
                f"The space has {categories:,} categories, and the limit is {MAX_CATEGORIES:,}. "
                "Split it into a MultiDiscrete of its factors, or make it a Box."
            )
        return layout

    @cached_property
    def sizes(self) -> np.ndarray:
        """(columns,): each column's number of categories, or 0 for a real number."""
        return np.array([size for part in self.parts for size in part.sizes], dtype=np.int64)

    @cached_property
    def starts(self) -> np.ndarray:
        """(columns,): what to add to a row to get the space's own numbers back."""
        return np.array([start for part in self.parts for start in part.starts], dtype=np.int64)

    def row(self, value: Any) -> np.ndarray:
        """Flatten one value to float32, (columns,). Raise WayfoldError if it does not fit."""
        numbers: list[float] = []
        for part in self.parts:
            try:
                flat = np.asarray(reduce(getitem, part.path, value), np.float64).ravel().tolist()
            except (LookupError, TypeError, ValueError):
                raise _not_in_space(value) from None
            if len(flat) != len(part.sizes):
                raise _not_in_space(value)
            for number, start, size in zip(flat, part.starts, part.sizes, strict=True):
                # NaN fails this comparison too. Past it, float32 would overflow.
                if not abs(number) < 1e38:
                    raise WayfoldError(
                        f"An observation holds NaN or infinity: {value!r:.200}. "
                        "Have the environment return finite numbers."
                    )
                if size and not (number.is_integer() and 0 <= number - start < size):
                    raise _not_in_space(value)
                numbers.append(number - start)
        return np.array(numbers, dtype=np.float32)

    def rows(self, values: Sequence[Any]) -> np.ndarray:
        """Flatten several values to float32, (len(values), columns)."""
        rows = [self.row(value) for value in values]
        return np.array(rows, dtype=np.float32).reshape(len(rows), len(self.sizes))


def row_keys(rows: np.ndarray) -> np.ndarray:
    """View each row as one opaque value. These sort far faster than `unique(axis=0)` does."""
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


def _not_in_space(value: Any) -> WayfoldError:
    return WayfoldError(
        f"{value!r:.200} is not in the environment's space. Pass the environment's own "
        "observations and actions, and check that the spaces it declares describe them."
    )


def _check_columns(columns: int) -> None:
    if not 0 < columns <= MAX_COLUMNS:
        raise WayfoldError(
            f"The space holds {columns:,} numbers, and wayfold takes 1 to {MAX_COLUMNS:,}. "
            "Wrap the environment so that it returns a short vector of features."
        )


def _parts(space: Space[Any], path: list[str | int]) -> Iterator[Part]:
    """Yield the arrays and scalars of the space at `path`, in the order of their columns."""
    match space:
        case spaces.Dict():
            for key, inner in space.items():
                yield from _parts(inner, [*path, key])
        case spaces.Tuple():
            for index, inner in enumerate(space):
                yield from _parts(inner, [*path, index])
        case spaces.Discrete():
            yield Part(path, [int(space.start)], [int(space.n)])
        case spaces.MultiDiscrete():
            yield Part(path, space.start.ravel().tolist(), space.nvec.ravel().tolist())
        case spaces.Box() if _is_image(space):
            raise WayfoldError(
                f"The observation is an image of shape {space.shape}, and wayfold has no "
                "convolutional encoder. Wrap the environment so that it returns a vector of "
                "features; for a small grid of symbols, use gymnasium.wrappers.FlattenObservation."
            )
        case spaces.Box() | spaces.MultiBinary():
            columns = int(np.prod(space.shape))
            _check_columns(columns)
            yield Part(path, [0] * columns, [0 if isinstance(space, spaces.Box) else 2] * columns)
        case _:
            raise WayfoldError(
                f"{type(space).__name__} spaces are not supported. Wrap the environment so that it "
                "uses Discrete, MultiDiscrete, MultiBinary, Box, Tuple or Dict."
            )


def _is_image(box: spaces.Box) -> bool:
    is_grey = len(box.shape) == 2 and (box.high.max() == 255 or box.low.size > MAX_COLUMNS)
    return len(box.shape) > 2 or bool(is_grey)
