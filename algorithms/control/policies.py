"""Trained policies in NumPy alone, and the interface through which they are run and stored.

To add a kind of policy, subclass `Policy` in a new file and enter it in `POLICY_TYPES`, which
is in `agent.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from ..actions import ActionMap
from ..encoder.gated_cell import nearest_centroid

Description = dict[str, Any]
"""The plain values that are stored as JSON beside a policy's tensors."""


class Policy(ABC):
    """Chooses an action from an input: the observation's features, then the episode's embedding."""

    file_name: ClassVar[str] = "policy.safetensors"
    """Its file in a run's folder. Kinds may share it. A new name goes in `storage.run_contents`."""
    actions: ActionMap
    """Turns the results of `act` into the environment's own actions."""

    @abstractmethod
    def act(self, inputs: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        """Return the best allowed action for each of the inputs, (..., features)."""

    @abstractmethod
    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        """Return what is stored. The description must have a `kind`, its key in `POLICY_TYPES`.

        Only a plan's file has none.
        """

    @classmethod
    @abstractmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        """Rebuild a policy from what `to_tensors` returned."""

    def greedy(
        self, inputs: np.ndarray, lstm_state: np.ndarray, masks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions and the unchanged `lstm_state`, as `evaluate` expects of a policy."""
        return self.act(inputs, masks), lstm_state


@dataclass(frozen=True)
class NetworkPolicy(Policy):
    """A feed-forward network that gives a score for each choice, or the mean of each real number.

    The scores are Q values for DQN, and logits for PPO and SAC.
    """

    layers: list[tuple[np.ndarray, np.ndarray]]
    """Each layer's weights (outputs, inputs) and biases (outputs,), with ReLUs between layers."""
    actions: ActionMap
    kind: str = "dqn"

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        for depth, (weight, bias) in enumerate(self.layers):
            inputs = (np.maximum(inputs, 0) if depth else inputs) @ weight.T + bias
        return inputs

    def act(self, inputs: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        if not self.actions.is_continuous:
            return self.actions.best(self.outputs(inputs), masks)
        means = self.outputs(inputs)[..., : self.actions.low.size]  # SAC's deviations follow.
        return np.tanh(means) if self.kind == "sac" else means

    def widened(self, columns: np.ndarray, width: int) -> "NetworkPolicy":
        """Return the same policy for inputs of `width` features, of which it reads `columns`."""
        (weight, bias), *later_layers = self.layers
        wide_weight = np.zeros((len(weight), width), weight.dtype)
        wide_weight[:, columns] = weight
        return replace(self, layers=[(wide_weight, bias), *later_layers])

    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        tensors: dict[str, np.ndarray] = {}
        for depth, (weight, bias) in enumerate(self.layers):
            tensors |= {f"layer{depth}/weight": weight, f"layer{depth}/bias": bias}
        description, actions = {"kind": self.kind, "layers": len(self.layers)}, self.actions
        if not (actions.low.ndim or actions.is_continuous):
            return description | {"first_action": int(actions.low)}, tensors
        bounds = {"action_bounds": np.stack([actions.low, actions.high])}
        return description | {"joint_actions": actions.is_joint}, tensors | bounds

    @classmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        names = [f"layer{depth}" for depth in range(description["layers"])]
        layers = [(tensors[f"{name}/weight"], tensors[f"{name}/bias"]) for name in names]
        if "first_action" in description:
            actions = ActionMap.discrete(description["first_action"], len(layers[-1][1]))
        else:
            low, high = map(np.asarray, tensors["action_bounds"])
            actions = ActionMap(low, high, description["joint_actions"])
        return cls(layers, actions, description["kind"])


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
    table: np.ndarray
    """(tasks, observations): the action to take, counted from 0."""
    first_action: int

    @cached_property
    def actions(self) -> ActionMap:  # type: ignore[override]
        return ActionMap.discrete(self.first_action, int(self.table.max()) + 1)

    def act(self, inputs: np.ndarray, masks: np.ndarray | None = None) -> np.ndarray:
        task = nearest_centroid(inputs[..., self.task_columns], self.task_embeddings)
        binned = inputs[..., : self.observations.shape[1]]
        planned = self.table[task, nearest_centroid(binned, self.observations)]
        if masks is None:
            return planned
        return self.actions.best(planned[..., None] == np.arange(masks.shape[-1]), masks)

    def to_tensors(self) -> tuple[Description, dict[str, np.ndarray]]:
        arrays = self.observations, self.task_embeddings, self.task_columns, self.table
        tensors = dict(zip(self._STORED_NAMES, arrays, strict=True))
        # This file's format has no `kind`: a description without one is that of a plan.
        return {"first_action": self.first_action}, tensors

    @classmethod
    def from_tensors(cls, description: Description, tensors: Mapping[str, np.ndarray]) -> Self:
        observations, embeddings, columns, actions = (tensors[name] for name in cls._STORED_NAMES)
        return cls(observations, embeddings, columns, actions, description["first_action"])
