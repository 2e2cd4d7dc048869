"""A trained trajectory encoder. It needs NumPy alone, and holds no episode's state."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from ...core.errors import WayfoldError
from ..batches import SimilarityBatch
from ..spaces import Layout
from .codecs import Inputs

# A trained gated cell and its task classifier, in NumPy alone.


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


@dataclass(frozen=True)
class Encoder:
    """One block per task machine. The embedding is their states side by side."""

    inputs: Inputs
    blocks: list[Block]

    @property
    def dimension(self) -> int:
        return sum(block.dimension for block in self.blocks)

    @property
    def task_count(self) -> int:
        return math.prod(len(block.centroids) for block in self.blocks)

    @property
    def uses_actions(self) -> bool:
        return self.inputs.action is not None

    def start(self, observation: Any) -> np.ndarray:
        """The embedding after a reset: (dimension,)."""
        return self.step(np.zeros(self.dimension, dtype=np.float32), observation)

    def step(self, embedding: np.ndarray, observation: Any, action: Any = None) -> np.ndarray:
        """The embedding after `action` has led to `observation`."""
        return self.read(embedding, observation, action)[1]

    def read(
        self, embedding: np.ndarray, observation: Any, action: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `step`, after the observation's own features. A policy takes both."""
        return self.read_row(embedding, self.row(observation, action))

    def row(self, observation: Any, action: Any) -> np.ndarray:
        row = self.inputs.observation.layout.row(observation)
        if channel := self.inputs.action:
            acted = action is not None
            done = channel.layout.row(action) if acted else np.zeros(len(channel.layout.sizes))
            row = self.inputs.rows(row, done, np.array(acted))
        return row

    def read_row(self, embedding: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features = self.inputs(row)
        states = [block.step(features, embedding[at]) for block, at in self.slices]
        return features[: self.inputs.observation.features.size], np.concatenate(states)

    def embed(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T, dimension) for one episode's T observations, from the reset on."""
        rows = self.inputs.observation.layout.rows(observations)
        if (channel := self.inputs.action) and len(rows):
            if actions is None or len(actions) != len(rows) - 1:
                raise WayfoldError(
                    "This encoder reads the previous action too. Pass `actions`, one fewer than "
                    f"the {len(rows)} observations."
                )
            done = np.pad(channel.layout.rows(actions), ((1, 0), (0, 0)))
            rows = self.inputs.rows(rows, done, np.arange(len(rows)) > 0)
        return self.embed_rows(rows, np.array([len(rows)]))

    def tasks(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T,) task numbers for one episode."""
        return self.classify(self.embed(observations, actions))

    def embed_rows(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """As `embed`, for episodes that are laid end to end."""
        return np.hstack([block.run(self.inputs, rows, lengths) for block in self.blocks])

    def batch_tasks(self, batch: SimilarityBatch) -> np.ndarray:
        return self.classify(self.embed_rows(self.inputs.batch_rows(batch), batch.lengths))

    def block_tasks(self, batch: SimilarityBatch) -> list[np.ndarray]:
        """Each block's own task numbers."""
        return [self.only(at).batch_tasks(batch) for at in range(len(self.blocks))]

    def only(self, block: int) -> "Encoder":
        return Encoder(self.inputs, [self.blocks[block]])

    def block_of(self, expert: str) -> int | None:
        """The newest block that holds this expert's tasks."""
        return max((at for at, b in enumerate(self.blocks) if expert in b.experts), default=None)

    def reading(self, inputs: Inputs) -> "Encoder":
        """The same function on `inputs`, which may add the action. The blocks then ignore it."""
        padding = (0, 0), (0, inputs.size - self.inputs.size)
        blocks = []
        for block in self.blocks:
            widened = {"features.weight": np.pad(block.weights["features.weight"], padding)}
            blocks.append(replace(block, weights={**block.weights, **widened}))
        return Encoder(inputs, blocks)

    def unsnapped(self, rows: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """The cells' own outputs after one step from each of the `previous` embeddings."""
        features = self.inputs(rows)
        return np.hstack([block.cell(features, previous[:, at]) for block, at in self.slices])

    def classify(self, embeddings: np.ndarray) -> np.ndarray:
        """(..., dimension) -> (...,): the number of each combination of the blocks' tasks."""
        tasks: Any = 0
        for block, at in self.slices:
            tasks = tasks * len(block.centroids) + block.classify(embeddings[..., at])
        return tasks

    def snapped(self, embedding: np.ndarray) -> np.ndarray:
        """Each block's nearest centroid."""
        return np.hstack(
            [block.centroids[block.classify(embedding[at])] for block, at in self.slices]
        )

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        channels = (self.inputs.observation, observation_space), (self.inputs.action, action_space)
        for channel, space in channels:
            if channel and channel.layout != Layout.of(space):
                raise WayfoldError(
                    f"The encoder was trained on another space than this environment's {space}. "
                    "Use the environment that it was trained on, or train a new encoder."
                )

    @cached_property
    def slices(self) -> list[tuple[Block, slice]]:
        """Each block with its columns of the embedding."""
        ends = np.cumsum([block.dimension for block in self.blocks]).tolist()
        pairs = zip(self.blocks, ends, strict=True)
        return [(block, slice(end - block.dimension, end)) for block, end in pairs]
