"""What the encoder reads at each step: the observation, and optionally the previous action."""

from dataclasses import dataclass

import numpy as np

from ..experts.batch import SimilarityBatch
from ..layout import Layout
from .features import Features


@dataclass(frozen=True)
class Channel:
    layout: Layout
    features: Features

    @classmethod
    def fit(cls, layout: Layout, rows: np.ndarray) -> "Channel":
        return cls(layout, Features.fit(layout, rows))


@dataclass(frozen=True)
class Inputs:
    """Steps travel as compact rows, and become features only as they enter a cell.

    With actions, a row is the observation, the action, and a 1 unless the step is a reset.
    """

    observation: Channel
    action: Channel | None = None

    @property
    def size(self) -> int:
        return self.observation.features.size + (self.action.features.size if self.action else 0)

    def rows(self, observations: np.ndarray, actions: np.ndarray, acted: np.ndarray) -> np.ndarray:
        if self.action is None:
            return observations
        return np.concatenate([observations, actions, acted[..., None]], axis=-1, dtype=np.float32)

    def batch_rows(self, batch: SimilarityBatch) -> np.ndarray:
        return self.rows(batch.observations, batch.actions, batch.times > 0)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """(..., row) -> (..., size)."""
        seen = self.observation.features(rows)
        if self.action is None:
            return seen
        done = self.action.features(rows[..., len(self.observation.layout.sizes) :])
        return np.concatenate([seen, done * rows[..., -1:]], axis=-1)
