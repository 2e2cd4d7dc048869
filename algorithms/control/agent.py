"""A trained encoder and policy, as `wayfold.load` returns them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.errors import WayfoldError
from ..encoder.encoder import Encoder, nearest

# A trained Q network's greedy policy, in NumPy alone.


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


# A plan: one action for each task and place.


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


Policy = QPolicy | TablePolicy


class Agent:
    """Plays one episode at a time, from the environment's own observations."""

    def __init__(self, encoder: Encoder, policy: Policy | None) -> None:
        self.encoder, self.policy = encoder, policy
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call this after every reset of the environment."""
        self._embedding = np.zeros(self.encoder.dimension, dtype=np.float32)
        self._action: int | None = None

    def act(self, observation: Any) -> int:
        """The action for this step. Call it once per step, and take the action that it gives."""
        if self.policy is None:
            raise WayfoldError(
                "This run has an encoder and no policy. Train one with `wayfold train "
                "`encoder=RUN``, or with `resume=True` if its job was stopped, or use `embed`, `tasks` "
                "and `encoder`."
            )
        seen, self._embedding = self.encoder.read(self._embedding, observation, self._action)
        self._action = self.policy.first_action + int(self.policy(np.append(seen, self._embedding)))
        return self._action

    def embed(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T, dimension) for one episode. `actions` matter only if `encoder.uses_actions`."""
        return self.encoder.embed(observations, actions)

    def tasks(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T,) task numbers for one episode."""
        return self.encoder.tasks(observations, actions)
