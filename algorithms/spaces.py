"""Flattening the values of a Gymnasium space into rows of numbers, and checking them.

Code that meets an environment gets its layouts from `encoder.inputs.layout_for`, which lets each
codec choose. `Layout.of` is the layout for vectors, images and text, and for dictionaries and
tuples of them.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from operator import getitem
from typing import Any
from zlib import crc32

import numpy as np
from gymnasium import Space, spaces

from ..core.errors import WayfoldError
from .frames import MAX_VECTOR_NUMBERS, ImagePart, is_image

MAX_CATEGORIES = 4_096
"""The limit is on the sum over the columns, since each category is one input of a network."""
MAX_IMAGES = 8
TEXT_COLUMNS = 64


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
class TextPart(Part):
    """A text, such as a mission. Each word, and each pair of words, sets one column by its hash."""

    def columns(self, text: str) -> list[float]:
        words = re.findall(r"\w+", text.casefold())
        terms = [*words, *map(" ".join, pairwise(words))]
        hashes = {crc32(term.encode()) % len(self.sizes) for term in terms}
        return [float(column in hashes) for column in range(len(self.sizes))]


@dataclass(frozen=True)
class Layout:
    """The columns of a space's rows. Categories count from 0, and real numbers are unchanged.

    A row is float32. With images it is uint8: the bytes of those numbers, and then each frame.
    """

    parts: tuple[Part, ...]
    images: tuple[ImagePart, ...] = ()

    @classmethod
    def of(cls, space: Space[Any]) -> "Layout":
        """Return the layout of `space`, or raise WayfoldError if it is unsupported or too big."""
        found = [*_parts(space, [])]
        images = tuple(part for part in found if isinstance(part, ImagePart))
        layout = cls(tuple(part for part in found if isinstance(part, Part)), images)
        if len(images) > MAX_IMAGES:
            raise WayfoldError(
                f"The space has {len(images)} images, and the limit is {MAX_IMAGES}. Drop some "
                "with gymnasium.wrappers.FilterObservation."
            )
        if len(layout.sizes) or not images:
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

    @property
    def names(self) -> list[str]:
        """Each column's name, such as `arm.joints[2]`, or nothing unless the space is a Dict."""
        if not all(part.path and isinstance(part.path[0], str) for part in self.parts):
            return []
        names = []
        for part in self.parts:
            keys = (f".{key}" if isinstance(key, str) else f"[{key}]" for key in part.path)
            name, width = "".join(keys)[1:], len(part.sizes)
            names += [f"{name}[{i}]" for i in range(width)] if width > 1 else [name]
        return names

    @property
    def is_numeric(self) -> bool:
        """Whether it has neither images nor text, so that a row gives the value back."""
        return not (self.images or any(isinstance(part, TextPart) for part in self.parts))

    @property
    def dtype(self) -> type:
        return np.uint8 if self.images else np.float32

    @cached_property
    def width(self) -> int:
        """The length of a row."""
        return self._frame_edges[-1] if self.images else len(self.sizes)

    def numbers(self, rows: np.ndarray) -> np.ndarray:
        """Return all but the images of some rows, as float32: (..., columns)."""
        return rows[..., : self._frame_edges[0]].copy().view("f4") if self.images else rows

    def frames(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return a view of each image of some rows, as uint8: (..., height, width, channels)."""
        _, *flat = np.split(rows, self._frame_edges[:-1], axis=-1)
        shapes = ((*rows.shape[:-1], *shape) for shape in self._frame_shapes)
        return [*map(np.reshape, flat, shapes)]

    def join(self, numbers: np.ndarray, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Make rows of numbers, (..., columns), and of flat frames, (..., bytes)."""
        numbers = np.ascontiguousarray(numbers, np.float32)
        return np.concatenate([numbers.view(np.uint8), *pixels], -1) if self.images else numbers

    def row(self, value: Any) -> np.ndarray:
        """Flatten one value, (width,). Raise WayfoldError if it does not fit."""
        numbers: list[float] = []
        for part in self.parts:
            try:
                leaf = reduce(getitem, part.path, value)
                if isinstance(part, TextPart):
                    numbers += part.columns(leaf)
                    continue
                flat = np.asarray(leaf, np.float64).ravel().tolist()
            except (LookupError, TypeError, ValueError, AttributeError):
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
        row = np.array(numbers, dtype=np.float32)
        return self.join(row, self._pixels(value)) if self.images else row

    def rows(self, values: Sequence[Any]) -> np.ndarray:
        """Flatten several values, (len(values), width)."""
        rows = [self.row(value) for value in values]
        return np.array(rows, dtype=self.dtype).reshape(len(rows), self.width)

    def stacked_rows(self, stacked: Any) -> np.ndarray:
        """Flatten the values of a vector environment, in which each leaf has a first axis."""
        parts: list[Part | ImagePart] = [*self.parts, *self.images]
        try:
            leaves = [reduce(getitem, part.path, stacked) for part in parts]
            values = [*zip(*leaves, strict=True)]
        except (LookupError, TypeError, ValueError):
            raise WayfoldError(
                f"{stacked!r:.200} is no batch of values. Stack them as a vector environment does."
            ) from None
        return self._by_position.rows(values)

    @cached_property
    def _by_position(self) -> "Layout":
        """The layout of a tuple of this one's leaves."""
        parts = (replace(part, path=[i]) for i, part in enumerate(self.parts))
        images = (replace(part, path=[i]) for i, part in enumerate(self.images, len(self.parts)))
        return Layout(tuple(parts), tuple(images))

    @cached_property
    def _frame_shapes(self) -> list[tuple[int, ...]]:
        return [image.frame_shape for image in self.images]

    @cached_property
    def _frame_edges(self) -> list[int]:
        return np.cumsum([4 * len(self.sizes), *map(math.prod, self._frame_shapes)]).tolist()

    def _pixels(self, value: Any) -> list[np.ndarray]:
        try:
            return [part.frame(reduce(getitem, part.path, value)).ravel() for part in self.images]
        except WayfoldError:
            raise
        except (LookupError, TypeError, ValueError):
            raise _not_in_space(value) from None


def is_text(space: Space[Any]) -> bool:
    """MiniGrid's missions are a space of their own, which declares only that it holds strings."""
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U")


def row_keys(rows: np.ndarray) -> np.ndarray:
    """View each row as one opaque value. These sort far faster than `unique(axis=0)` does."""
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


def _not_in_space(value: Any) -> WayfoldError:
    return WayfoldError(
        f"{value!r:.200} is not in the environment's space. Pass the environment's own "
        "observations and actions, and check that the spaces it declares describe them."
    )


def _check_columns(columns: int) -> None:
    if not 0 < columns <= MAX_VECTOR_NUMBERS:
        raise WayfoldError(
            f"The space holds {columns:,} numbers, and wayfold takes 1 to {MAX_VECTOR_NUMBERS:,}. "
            "Wrap the environment so that it returns a short vector of features."
        )


def _parts(space: Space[Any], path: list[str | int]) -> Iterator[Part | ImagePart]:
    """Yield the leaves of the space at `path`, in the order of their columns."""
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
        case spaces.Box() if is_image(space):
            yield ImagePart.of(space, path)
        case _ if is_text(space):
            yield TextPart(path, [0] * TEXT_COLUMNS, [2] * TEXT_COLUMNS)
        case spaces.Box() | spaces.MultiBinary():
            columns = int(np.prod(space.shape))
            _check_columns(columns)
            yield Part(path, [0] * columns, [0 if isinstance(space, spaces.Box) else 2] * columns)
        case _:
            raise WayfoldError(
                f"{type(space).__name__} spaces are not supported. Wrap the environment so that it "
                "uses Discrete, MultiDiscrete, MultiBinary, Box, Text, Tuple or Dict."
            )
