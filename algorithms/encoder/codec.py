"""The interface of an observation codec, which turns the values of a space into features.

A value is converted in two stages. The codec's `Layout` flattens it into a compact *row*, which is
what experts send and batches hold. The fitted codec then expands rows into the *features* that a
network reads. Actions go through the same stages.

To support another kind of space, subclass `Codec` in a new file and add it to `inputs.CODECS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import Space

from ..spaces import Layout


@dataclass(frozen=True)
class Codec(ABC):
    """A fitted map from rows to features, in NumPy alone.

    Subclasses are frozen dataclasses of arrays and plain values, so that checkpoints can hold them.
    """

    kind: ClassVar[str]
    """The name by which stored files refer to this class."""

    layout: Layout
    """How a value of the space becomes a row."""

    @classmethod
    @abstractmethod
    def accepts(cls, space: Space[Any]) -> bool:
        """Return whether this class is the one to use for `space`."""

    @classmethod
    @abstractmethod
    def layout_for(cls, space: Space[Any]) -> Layout:
        """Return the layout of the rows of `space`, or raise WayfoldError if it is unusable."""

    @classmethod
    @abstractmethod
    def fit(cls, space: Space[Any], rows: np.ndarray) -> Self:
        """Return a codec for `space` that is scaled to sample rows, (steps, columns)."""

    @abstractmethod
    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Map float32 rows, (..., columns), to float32 features, (..., size)."""

    @property
    @abstractmethod
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each feature, (size,) each."""

    @abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted parameters, under the names that they have in a stored file."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, layout: Layout, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a codec from its layout and the result of `to_arrays`."""

    @cached_property
    def size(self) -> int:
        """The number of features."""
        return len(self.bounds[0])

    def share_out_of_range(self, rows: np.ndarray) -> float:
        """Return the share of rows outside the fitted range. A high one makes training refit."""
        return 0.0

    def binned_columns(self) -> np.ndarray:
        """Return (columns, size): 1 at the features of each real column that has over two bins."""
        return np.zeros((0, self.size), np.float32)
