"""A trained Q network's greedy policy, in NumPy alone."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class QPolicy:
    layers: list[tuple[np.ndarray, np.ndarray]]
    """Weights (outputs, inputs) and biases, with a ReLU between each and the next."""
    first_action: int

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(..., inputs) -> (...,): the best actions, counted from 0."""
        for depth, (weight, bias) in enumerate(self.layers):
            inputs = (np.maximum(inputs, 0) if depth else inputs) @ weight.T + bias
        return inputs.argmax(axis=-1)

    def among(self, columns: np.ndarray, width: int) -> "QPolicy":
        """The same policy for inputs of `width` numbers, of which it reads those `columns`."""
        (weight, bias), *later = self.layers
        widened = np.zeros((len(weight), width), weight.dtype)
        widened[:, columns] = weight
        return QPolicy([(widened, bias), *later], self.first_action)

    def greedy(self, inputs: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self(inputs), memories
