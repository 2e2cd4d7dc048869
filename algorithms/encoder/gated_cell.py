"""The paper's memory, in NumPy: the gated cell of section 4.1, with a nearest-centroid classifier.

Training uses the same cell in torch, from `gated_cell_torch.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from .memory import Memory


@dataclass(frozen=True)
class GatedCellMemory(Memory):
    """At each step the cell proposes a state, and one gate decides how far to move towards it."""

    kind = "gated_cell"

    weights: Mapping[str, np.ndarray]
    """The parameters of a trained `GatedCell`, by their torch names."""
    centroids: np.ndarray
    """(tasks, dimension). A state's task is that of the nearest centroid."""

    @property
    def dimension(self) -> int:
        return self.centroids.shape[1]

    @property
    def task_count(self) -> int:
        return len(self.centroids)

    def update(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        projected = np.maximum(self._linear("features", features), 0)
        hidden = self._linear("hidden", np.concatenate([projected, state], axis=-1))
        if "start" in self.weights:
            hidden += self.weights["start"] * ~state.any(axis=-1, keepdims=True)
        hidden = np.maximum(hidden, 0)
        half = hidden.shape[-1] // 2
        proposal = np.tanh(self._linear("proposal", hidden[..., :half]))
        gate = 0.5 + 0.5 * np.tanh(0.5 * self._linear("gate", hidden[..., half:]))  # A sigmoid.
        return state + gate * (proposal - state)

    def classify(self, states: np.ndarray) -> np.ndarray:
        return nearest_centroid(states, self.centroids)

    def snap(self, states: np.ndarray) -> np.ndarray:
        return self.centroids[self.classify(states)]

    def with_extra_features(self, count: int) -> Self:
        widened = np.pad(self.weights["features.weight"], ((0, 0), (0, count)))
        return replace(self, weights={**self.weights, "features.weight": widened})

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {**self.weights, "centroids": self.centroids}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], **common: Any) -> Self:
        weights = dict(arrays)
        return cls(weights, weights.pop("centroids"), **common)

    def _linear(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights[f"{layer}.weight"].T + self.weights[f"{layer}.bias"]


def nearest_centroid(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Map points, (..., dimension), to the indices, (...), of their nearest centroids."""
    return (points @ centroids.T - 0.5 * (centroids**2).sum(axis=1)).argmax(axis=-1)
