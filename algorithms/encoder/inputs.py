"""What the encoder reads at each step, and the registry that picks a codec for each space."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import Space

from ...core.errors import WayfoldError
from ..batches import SimilarityBatch
from ..spaces import Layout
from .codec import Codec
from .preprocessor import Preprocessor
from .soft_bins import SoftBinCodec

Spaces = tuple[Space[Any], Space[Any]]
"""An environment's observation space and action space."""

CODECS: list[type[Codec]] = [SoftBinCodec]
"""A space gets the first codec that accepts it. Keep SoftBinCodec last, since it accepts all."""


def codec_for(space: Space[Any]) -> type[Codec]:
    """Return the class of codec that handles `space`."""
    return next(codec for codec in CODECS if codec.accepts(space))


def layout_for(space: Space[Any]) -> Layout:
    """Return how the values of `space` become rows, or raise WayfoldError if no codec can say."""
    return codec_for(space).layout_for(space)


@dataclass(frozen=True)
class EncoderInputs:
    """The codec of the observation, and that of the previous action if the encoder reads it.

    Steps are kept as compact input rows, and become features only as they enter a memory. An input
    row is the observation's row, after any preprocessor. If actions are read, it goes on with the
    action's row and a flag, which is 0 after a reset and otherwise 1.
    """

    observation: Codec
    action: Codec | None = None
    preprocessor: Preprocessor | None = None
    """If there is one, `observation` is the codec of the columns that it hands to the memories."""

    @property
    def layout(self) -> Layout:
        """The layout of the environment's own observations."""
        return (self.preprocessor or self.observation).layout

    @property
    def policy_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest value of each feature that a policy reads."""
        extra = np.full(self.preprocessor.policy_size if self.preprocessor else 0, np.inf, "f4")
        low, high = self.observation.bounds
        return np.append(low, -extra), np.append(high, extra)

    @property
    def policy_size(self) -> int:
        return len(self.policy_bounds[0])

    @property
    def size(self) -> int:
        """The number of features: the observation's, then the action's."""
        return self.observation.size + (self.action.size if self.action else 0)

    @property
    def column_names(self) -> list[str]:
        """What reports call each column of the observation, and then of the action."""
        codecs = {"the observation": self.observation, "the action": self.action}
        names = []
        for name, layout in ((name, codec.layout) for name, codec in codecs.items() if codec):
            width = len(layout.sizes)
            numbered = [f"{name}[{i}]" if width > 1 else name for i in range(width)]
            names += [f"{name}'s {key}" for key in layout.names] or numbered
        return names

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Map input rows, (..., columns), to features, (..., size)."""
        features = self.observation.encode(rows[..., : self.observation.layout.width])
        if self.action is None:
            return features
        action_features = self.action.encode(rows[..., -1 - self.action.layout.width : -1])
        return np.concatenate([features, action_features * rows[..., -1:]], -1)

    def policy_features(self, rows: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return what a policy reads of the observations, from input rows and their `features`."""
        shared = features[..., : self.observation.size]
        if self.preprocessor is None:
            return shared
        own = rows[..., self.observation.layout.width :][..., : self.preprocessor.policy_size]
        return np.concatenate([shared, own], -1)

    def rows(self, observations: np.ndarray, actions: Any, acted: Any) -> np.ndarray:
        """Join the rows of observations and of actions, and the flags, into input rows."""
        if self.preprocessor:
            observations = self.preprocessor.apply(observations)
        if self.action is None:
            return observations
        return np.concatenate([observations, actions, acted[..., None]], axis=-1, dtype=np.float32)

    def batch_rows(self, batch: SimilarityBatch) -> np.ndarray:
        """Return the input row of each step of a batch: (steps, columns)."""
        return self.rows(batch.observations, batch.actions, batch.times > 0)

    def row(self, observation: Any, action: Any) -> np.ndarray:
        """Return the input row of an environment's own values. `action` is None after a reset."""
        row = self.layout.row(observation)
        if self.action is None:
            return self.rows(row, None, None)
        layout, acted = self.action.layout, action is not None
        action_row = layout.row(action) if acted else np.zeros(len(layout.sizes))
        return self.rows(row, action_row, np.array(acted))

    def episode_rows(self, observations: Sequence, actions: Sequence | None) -> np.ndarray:
        """Return the input rows of one episode's T observations and T - 1 actions."""
        rows = self.layout.rows(observations)
        if self.action is None or not len(rows):
            return replace(self, action=None).rows(rows, None, None)
        if actions is None or len(actions) != len(rows) - 1:
            raise WayfoldError(
                "This encoder reads the previous action too. Pass `actions`, one fewer than "
                f"the {len(rows)} observations."
            )
        action_rows = np.pad(self.action.layout.rows(actions), ((1, 0), (0, 0)))
        return self.rows(rows, action_rows, np.arange(len(rows)) > 0)
