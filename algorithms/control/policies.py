"""Trained policies in NumPy alone, and the interface through which they are run and stored.

To add a kind of policy, subclass `Policy` in a new file and enter it in `POLICY_TYPES`, which
is in `agent.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from ..encoder.gated_cell import nearest_centroid

Description = dict[str, Any]
"""The plain values that are stored as JSON beside a policy's tensors."""


class Policy(ABC):
    """Chooses an action from an input: the observation's features, then the episode's embedding."""

    file_name: ClassVar[str] = "policy.safetensors"
    """Its file in a run's folder. Kinds may share it. A new name goes in `storage.run_contents`."""
    first_action: int
    """The `start` of the action space, which the agent adds to the result of `act`."""

    @abstractmethod
    def act(self, inputs: np.ndarray) -> np.ndarray:
        """Return the actions (...,), counted from 0, for inputs (..., features)."""

    @abstractmethod
    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        """Return what is stored. The description must have a `kind`, its key in `POLICY_TYPES`.

        Only a plan's file has none.
        """

    @classmethod
    @abstractmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a policy from what `to_tensors` returned."""

    def greedy(self, inputs: np.ndarray, lstm_state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions and the unchanged `lstm_state`, as `evaluate` expects of a policy."""
        return self.act(inputs), lstm_state


@dataclass(frozen=True)
class QPolicy(Policy):
    """The greedy policy of a feed-forward Q network."""

    layers: list[tuple[np.ndarray, np.ndarray]]
    """Each layer's weights (outputs, inputs) and biases (outputs,), with ReLUs between layers."""
    first_action: int

    def act(self, inputs: np.ndarray) -> np.ndarray:
        for depth, (weight, bias) in enumerate(self.layers):
            inputs = (np.maximum(inputs, 0) if depth else inputs) @ weight.T + bias
        return inputs.argmax(axis=-1)

    def widened(self, columns: np.ndarray, width: int) -> "QPolicy":
        """Return the same policy for inputs of `width` features, of which it reads `columns`."""
        (weight, bias), *later_layers = self.layers
        wide_weight = np.zeros((len(weight), width), weight.dtype)
        wide_weight[:, columns] = weight
        return QPolicy([(wide_weight, bias), *later_layers], self.first_action)

    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        tensors: dict[str, np.ndarray] = {}
        for depth, (weight, bias) in enumerate(self.layers):
            tensors |= {f"layer{depth}/weight": weight, f"layer{depth}/bias": bias}
        description = {"kind": "dqn", "layers": len(self.layers), "first_action": self.first_action}
        return description, tensors

    @classmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        names = [f"layer{depth}" for depth in range(description["layers"])]
        layers = [(tensors[f"{name}/weight"], tensors[f"{name}/bias"]) for name in names]
        return cls(layers, description["first_action"])


@dataclass(frozen=True)
class TablePolicy(Policy):
    """A plan: one action for each task and observation.

    An observation or embedding that is not in the table counts as the nearest one that is.
    """

    file_name = "plan.safetensors"
    _STORED_NAMES: ClassVar = ("places", "tasks", "columns", "actions")
    """The file's names for the four arrays below, in their order."""

    observations: np.ndarray
    """(observations, features): each known observation, binned."""
    task_embeddings: np.ndarray
    """(tasks, len(task_columns)): the embedding of each task."""
    task_columns: np.ndarray
    """The columns of the input that hold the task's embedding."""
    actions: np.ndarray
    """(tasks, observations): the action to take, counted from 0."""
    first_action: int

    def act(self, inputs: np.ndarray) -> np.ndarray:
        task = nearest_centroid(inputs[..., self.task_columns], self.task_embeddings)
        binned = inputs[..., : self.observations.shape[1]]
        return self.actions[task, nearest_centroid(binned, self.observations)]

    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        arrays = self.observations, self.task_embeddings, self.task_columns, self.actions
        tensors = dict(zip(self._STORED_NAMES, arrays, strict=True))
        # This file's format has no `kind`: a description without one is that of a plan.
        return {"first_action": self.first_action}, tensors

    @classmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        observations, embeddings, columns, actions = (tensors[name] for name in cls._STORED_NAMES)
        return cls(observations, embeddings, columns, actions, description["first_action"])
