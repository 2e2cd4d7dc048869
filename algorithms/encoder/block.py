"""A trained gated cell and its task classifier, in NumPy alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Block:
    """The encoder for one task machine. Its state starts at zero."""

    weights: Mapping[str, np.ndarray]
    """`GatedCell`'s parameters, by their torch names."""
    centroids: np.ndarray
    """(tasks, dimension). A state's task is the nearest one."""
    snaps: bool
    """Whether each state is replaced by its centroid, which stops drift in long episodes."""
    experts: tuple[str, ...] = ()
    """The names of those whose tasks these are."""

    @property
    def dimension(self) -> int:
        return self.centroids.shape[1]

    def cell(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        """(..., features), (..., dimension) -> the next state, before any snapping."""
        seen = np.maximum(self._linear("features", features), 0)
        hidden = self._linear("hidden", np.concatenate([seen, state], axis=-1))
        if "start" in self.weights:
            hidden += self.weights["start"] * ~state.any(axis=-1, keepdims=True)
        hidden = np.maximum(hidden, 0)
        half = hidden.shape[-1] // 2
        proposal = np.tanh(self._linear("proposal", hidden[..., :half]))
        gate = 0.5 + 0.5 * np.tanh(0.5 * self._linear("gate", hidden[..., half:]))  # A sigmoid.
        return state + gate * (proposal - state)

    def step(self, features: np.ndarray, state: np.ndarray) -> np.ndarray:
        state = self.cell(features, state)
        return self.centroids[self.classify(state)] if self.snaps else state

    def classify(self, states: np.ndarray) -> np.ndarray:
        return nearest(states, self.centroids)

    def run(
        self, featurise: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """The state after each row of episodes that are laid end to end: (steps, dimension)."""
        states = np.empty((len(rows), self.dimension), dtype=np.float32)
        state = np.zeros((len(lengths), self.dimension), dtype=np.float32)
        # Longest first, so that the episodes still running are always a leading slice.
        order = np.argsort(-lengths, kind="stable")
        starts = (np.cumsum(lengths) - lengths)[order]
        still_running = np.searchsorted(-lengths[order], -np.arange(lengths.max(initial=0)))
        for time, running in enumerate(still_running):
            now = starts[:running] + time
            states[now] = state = self.step(featurise(rows[now]), state[:running])
        return states

    def _linear(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights[f"{layer}.weight"].T + self.weights[f"{layer}.bias"]


def nearest(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    return (points @ centroids.T - 0.5 * (centroids**2).sum(axis=1)).argmax(axis=-1)
