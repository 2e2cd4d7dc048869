"""A plan: one action for each task and place."""

from dataclasses import dataclass

import numpy as np

from ..encoder.block import nearest


@dataclass(frozen=True)
class TablePolicy:
    """It reads what a `QPolicy` reads. An observation that is new counts as the nearest known."""

    places: np.ndarray
    """(places, features)."""
    tasks: np.ndarray
    """(tasks, len(columns)): the embedding of each."""
    columns: np.ndarray
    """Those of the input that hold the task."""
    actions: np.ndarray
    """(tasks, places)."""
    first_action: int

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(..., inputs) -> (...,): the best actions, counted from 0."""
        task = nearest(inputs[..., self.columns], self.tasks)
        return self.actions[task, nearest(inputs[..., : self.places.shape[1]], self.places)]

    def greedy(self, inputs: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self(inputs), memories
