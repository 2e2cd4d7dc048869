"""The interface of a memory, which turns an episode's history into an embedding.

Each block of an `Encoder` is one memory. To add another kind, subclass `Memory` in a new file and
add it to `encoder.MEMORIES`. The encoder, the wrapper and the stored files then handle it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Memory(ABC):
    """A recurrence over features, with a classifier from its states to tasks, in NumPy alone.

    The state starts at zero, and the caller holds it. Subclasses are frozen dataclasses of arrays
    and plain values, so that checkpoints can hold them.
    """

    kind: ClassVar[str]
    """The name by which stored files refer to this class."""

    snaps: bool = False
    """Whether each step ends with `snap`, which stops drift in long episodes."""
    experts: tuple[str, ...] = ()
    """The names of the experts whose tasks this memory tracks."""

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The size of the state."""

    @property
    @abstractmethod
    def task_count(self) -> int:
        """The number of tasks that `classify` can return."""

    @abstractmethod
    def update(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Map features, (..., features), and states, (..., dimension), to unsnapped next states."""

    @abstractmethod
    def classify(self, states: np.ndarray) -> np.ndarray:
        """Map states, (..., dimension), to task numbers, (...)."""

    @abstractmethod
    def snap(self, states: np.ndarray) -> np.ndarray:
        """Replace each state, (..., dimension), by the one that stands for its task."""

    @abstractmethod
    def with_extra_features(self, count: int) -> Self:
        """Return an equivalent memory that takes `count` more features, and ignores them."""

    @abstractmethod
    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the parameters, under the names that they have in a stored file."""

    @classmethod
    @abstractmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], **common: Any) -> Self:
        """Rebuild a memory from the result of `to_arrays`. `common` has `snaps` and `experts`."""

    @property
    def visible_dimension(self) -> int:
        """How many of the state's first columns wayfold's own policies read."""
        return self.dimension

    @property
    def is_task_machine(self) -> bool:
        """Whether the next task follows from the task and the step, as a plan needs."""
        return True

    def describe(self, names: Sequence[str], offsets: Sequence[int]) -> list[str]:
        """Say in words what is remembered, given each input column's name and first category."""
        return []

    def step(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return the next state: `update`, and then `snap` if this memory snaps."""
        state = self.update(features, state)
        return self.snap(state) if self.snaps else state

    def run(
        self, encode: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Return the state after each row of concatenated episodes: (steps, dimension).

        `encode` maps rows to features, and `lengths` has the number of rows in each episode.
        """
        states = np.empty((len(rows), self.dimension), dtype=np.float32)
        state = np.zeros((len(lengths), self.dimension), dtype=np.float32)
        # Longest first, so that the episodes still running are always a leading slice.
        order = np.argsort(-lengths, kind="stable")
        starts = (np.cumsum(lengths) - lengths)[order]
        still_running = np.searchsorted(-lengths[order], -np.arange(lengths.max(initial=0)))
        for time, running in enumerate(still_running):
            now = starts[:running] + time
            states[now] = state = self.step(encode(rows[now]), state[:running])
        return states
