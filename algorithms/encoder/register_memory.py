"""A memory made of registers, for what no table of tasks could hold: see `algorithms/registers`.

Its state has three parts:

1. The belief: each task's probability. It is left out where there are many tasks.
2. Each register's value, in soft bins and as a scaled number. These two parts are for a policy.
3. The task's number and the registers' storage, such as a delay line. These are scaled to be tiny,
   so a network that is given the whole embedding is not distracted by them.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan
from typing import Any, NamedTuple, Self

import numpy as np

from ..registers.register import Kind, Register, advance
from .memory import Memory

NO_VALUE = -1e30
"""What the tree reads for a register that has no value yet."""


class TaskTree(NamedTuple):
    """A decision tree from the registers' values to a task. Each array has a row for each node."""

    registers: np.ndarray
    """The register that the node tests, or a negative number at a leaf."""
    thresholds: np.ndarray
    children: np.ndarray
    """(nodes, 2): where a value up to the threshold leads, and where a higher one does."""
    tasks: np.ndarray
    beliefs: np.ndarray
    """(nodes, tasks), or (nodes, 0)."""


@dataclass(frozen=True)
class RegisterMemory(Memory):
    """Runs its registers on rows that it decodes from the features. With none, it is constant."""

    kind = "registers"

    registers: list[Register]
    knots: list[np.ndarray]
    """The centres of each register's soft bins."""
    tree: TaskTree
    decoder: np.ndarray
    """(1 + features, columns): an offset, and then the linear map from features to a row."""
    is_symbolic: np.ndarray
    """(columns,): whether the column holds whole numbers, which are rounded after decoding."""
    scale: float
    """The factor on the third part of the state. It is a power of 2, and so loses nothing."""

    @cached_property
    def visible_dimension(self) -> int:
        return self.tree.beliefs.shape[1] + sum(len(knots) + 2 for knots in self.knots)

    @cached_property
    def dimension(self) -> int:
        storage = sum(register.storage_size for register in self.registers)
        return self.visible_dimension + (storage and 1 + storage)

    @property
    def task_count(self) -> int:
        return max(int(self.tree.tasks.max()) + 1, self.tree.beliefs.shape[1])

    @property
    def is_task_machine(self) -> bool:
        return not self.registers

    def describe(self, names: Sequence[str], offsets: Sequence[int]) -> list[str]:
        return [register.describe(names, offsets) for register in self.registers]

    def update(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        rows = self.decoder[0] + features.reshape(-1, features.shape[-1]) @ self.decoder[1:]
        rows = np.where(self.is_symbolic, rows.round(), rows)
        stored = state.reshape(len(rows), -1)[:, self.visible_dimension + 1 :] / self.scale
        states = [*map(self._next_state, rows.tolist(), stored.tolist())]
        following = np.array(states, np.float32)
        following[:, self.visible_dimension :] *= self.scale
        return following.reshape(state.shape)

    def classify(self, states: np.ndarray) -> np.ndarray:
        if not self.registers:
            return np.zeros(states.shape[:-1], np.int64)
        return (states[..., self.visible_dimension] / self.scale).astype(np.int64)

    def snap(self, states: np.ndarray) -> np.ndarray:
        """Return the states as they are, since registers do not drift."""
        return states

    def with_extra_features(self, count: int) -> Self:
        return replace(self, decoder=np.pad(self.decoder, ((0, count), (0, 0))))

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {f"tree.{name}": array for name, array in self.tree._asdict().items()}
        arrays |= {f"knots.{index}": knots for index, knots in enumerate(self.knots)}
        return arrays | {
            "registers": np.array(self.registers, np.int64).reshape(-1, len(Register._fields)),
            "decoder": self.decoder,
            "is_symbolic": self.is_symbolic,
            "scale": np.array([self.scale]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], **common: Any) -> Self:
        registers = [Register(*fields) for fields in arrays["registers"].tolist()]
        if unknown := {register.kind for register in registers} - {*Kind}:
            raise ValueError(f"Unknown kinds of register: {unknown}.")
        knots = [arrays[f"knots.{index}"] for index in range(len(registers))]
        tree = TaskTree(*(arrays[f"tree.{name}"] for name in TaskTree._fields))
        rest = arrays["decoder"], arrays["is_symbolic"], float(arrays["scale"][0])
        return cls(registers, knots, tree, *rest, **common)

    def _next_state(self, row: list[float], stored: list[float]) -> list[float]:
        """Take one step. Plain lists are several times faster than arrays at these sizes."""
        knots, nodes = self._as_lists
        values, readouts, storages = [], list[float](), list[float]()
        for register, own_knots in zip(self.registers, knots, strict=True):
            storage = stored[len(storages) : len(storages) + register.storage_size]
            value = advance(register, row, storage)
            values.append(NO_VALUE if isnan(value) else value)
            readouts += _readout(value, own_knots)
            storages += storage
        tested, threshold, children, task, belief = nodes[0]
        while tested >= 0:
            tested, threshold, children, task, belief = nodes[children[values[tested] > threshold]]
        return [*belief, *readouts, task, *storages] if storages else belief

    @cached_property
    def _as_lists(self) -> tuple[list[list[float]], list[Any]]:
        nodes = zip(*(array.tolist() for array in self.tree), strict=True)
        return [knots.tolist() for knots in self.knots], [*nodes]


def _readout(value: float, knots: list[float]) -> list[float]:
    """Return a weight for each knot, the value scaled from -1 to 1, and a flag for no value."""
    readout = [0.0] * (len(knots) + 2)
    if isnan(value):
        readout[-1] = 1
    elif len(knots) == 1:
        readout[0] = 1
    else:
        value = min(max(value, knots[0]), knots[-1])
        above = max(bisect_left(knots, value), 1)
        share = (value - knots[above - 1]) / (knots[above] - knots[above - 1])
        readout[above - 1 : above + 1] = 1 - share, share
        readout[-2] = 2 * (value - knots[0]) / (knots[-1] - knots[0]) - 1
    return readout
