"""A trained trajectory encoder: codecs turn each step into features, and memories fold them up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from gymnasium import Space

from ...core.errors import WayfoldError
from ..batches import SimilarityBatch
from .gated_cell import GatedCellMemory
from .inputs import EncoderInputs, layout_for
from .memory import Memory

MEMORIES: list[type[Memory]] = [GatedCellMemory]
"""The kinds of memory that a stored encoder may hold."""


@dataclass(frozen=True)
class Encoder:
    inputs: EncoderInputs
    blocks: list[Memory]

    @property
    def dimension(self) -> int:
        """The size of the embedding."""
        return sum(block.dimension for block in self.blocks)

    @property
    def task_count(self) -> int:
        """The number of tasks, counting each combination of the blocks' own tasks as one."""
        return math.prod(block.task_count for block in self.blocks)

    @property
    def uses_actions(self) -> bool:
        """Whether the encoder reads the previous action as well as the observation."""
        return self.inputs.action is not None

    def start(self, observation: Any) -> np.ndarray:
        return self.step(np.zeros(self.dimension, dtype=np.float32), observation)

    def step(self, embedding: np.ndarray, observation: Any, action: Any = None) -> np.ndarray:
        return self.step_row(embedding, self.inputs.row(observation, action))[1]

    def embed(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        rows = self.inputs.episode_rows(observations, actions)
        return self.embed_rows(rows, np.array([len(rows)]))

    def tasks(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        return self.classify(self.embed(observations, actions))

    def classify(self, embeddings: np.ndarray) -> np.ndarray:
        tasks: Any = 0
        for block, columns in self._blocks_with_columns:
            tasks = tasks * block.task_count + block.classify(embeddings[..., columns])
        return tasks

    # The methods below serve wayfold's own code, which works on input rows and on single blocks.

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Raise WayfoldError unless the encoder can read an environment with these spaces."""
        pairs = (self.inputs.observation, observation_space), (self.inputs.action, action_space)
        for codec, space in pairs:
            if codec and codec.layout != layout_for(space):
                raise WayfoldError(
                    f"The encoder was trained on another space than this environment's {space}. "
                    "Use the environment that it was trained on, or train a new encoder."
                )

    def step_row(self, embedding: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a policy's inputs after one input row: observation features, and the embedding."""
        features = self.inputs.encode(row)
        states = [
            block.step(features, embedding[columns]) for block, columns in self._blocks_with_columns
        ]
        return features[: self.inputs.observation.size], np.concatenate(states)

    def step_unsnapped(self, rows: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Step each `previous` embedding, (n, dimension), by its input row, and do not snap."""
        features, blocks = self.inputs.encode(rows), self._blocks_with_columns
        return np.hstack([block.update(features, previous[:, cols]) for block, cols in blocks])

    def snap(self, embedding: np.ndarray) -> np.ndarray:
        """Return the embedding, (dimension,), that stands for the task of the given one."""
        return np.hstack([block.snap(embedding[cols]) for block, cols in self._blocks_with_columns])

    def embed_rows(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the embeddings, (steps, dimension), of concatenated episodes of these lengths."""
        return np.hstack([block.run(self.inputs.encode, rows, lengths) for block in self.blocks])

    def batch_tasks(self, batch: SimilarityBatch) -> np.ndarray:
        """Return the task number at each step of a batch: (steps,)."""
        return self.classify(self.embed_rows(self.inputs.batch_rows(batch), batch.lengths))

    def block_of(self, expert: str) -> int | None:
        """Return the index of the newest block that tracks this expert's tasks, if any does."""
        indices = (index for index, block in enumerate(self.blocks) if expert in block.experts)
        return max(indices, default=None)

    def single_block(self, index: int) -> "Encoder":
        """Return an encoder of one of the blocks alone."""
        return Encoder(self.inputs, [self.blocks[index]])

    @cached_property
    def block_columns(self) -> list[slice]:
        """The columns of the embedding that hold each block's state."""
        edges = accumulate((block.dimension for block in self.blocks), initial=0)
        return [slice(*edge) for edge in pairwise(edges)]

    @cached_property
    def _blocks_with_columns(self) -> list[tuple[Memory, slice]]:
        return list(zip(self.blocks, self.block_columns, strict=True))
