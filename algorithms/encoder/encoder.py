"""A trained trajectory encoder: codecs turn each step into features, and memories embed them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from .preprocessor import Preprocessor
from .register_memory import RegisterMemory

MEMORIES: list[type[Memory]] = [GatedCellMemory, RegisterMemory]
"""The kinds of memory that a stored encoder may hold."""


@dataclass(frozen=True)
class Encoder:
    """Turns the history of an episode into an embedding, from which the current task follows.

    `train` learns one, and ``wayfold.load(run).encoder`` opens it. It needs NumPy alone. It holds
    no episode's state, so one encoder can serve many environments at once.

    Parameters
    ----------
    inputs : EncoderInputs
        The codecs that turn an observation, and perhaps the previous action, into features.
    blocks : list of Memory
        One memory for each task machine. The embedding is their states side by side.

    Examples
    --------
    On this corridor of three cells, the task is to reach one end, and then the other.

    >>> grid = {"size": (3, 1), "targets": [(0, 0), (2, 0)]}
    >>> run = wayfold.train("wayfold/Grid-v0", env_options=grid, policy="none", out="run")
    >>> encoder = wayfold.load(run).encoder
    >>> encoder.task_count, encoder.dimension, encoder.uses_actions
    (2, 16, False)
    >>> there_and_back = [(1, 0), (0, 0), (1, 0)]
    >>> encoder.embed(there_and_back).shape
    (3, 16)
    >>> tasks = encoder.tasks(there_and_back)
    >>> bool(tasks[0] != tasks[2])  # The same cell, under another task.
    True

    The same episode, one step at a time:

    >>> embedding = encoder.start((1, 0))
    >>> for observation in there_and_back[1:]:
    ...     embedding = encoder.step(embedding, observation)
    >>> bool(encoder.classify(embedding) == tasks[2])
    True
    """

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
        """Embed the first observation of an episode.

        Parameters
        ----------
        observation : object
            The observation that the environment's `reset` returned.

        Returns
        -------
        numpy.ndarray
            The embedding, (dimension,), to pass to `step`.

        Examples
        --------
        See `Encoder`, whose example trains one.
        """
        return self.step(np.zeros(self.dimension, dtype=np.float32), observation)

    def step(self, embedding: np.ndarray, observation: Any, action: Any = None) -> np.ndarray:
        """Extend a history by one step.

        Parameters
        ----------
        embedding : numpy.ndarray
            The last result of `start` or `step`, (dimension,). It is not changed.
        observation : object
            The observation that the environment's `step` returned.
        action : object, optional
            The action that led to it. Give it if `uses_actions`, and otherwise it is ignored.

        Returns
        -------
        numpy.ndarray
            The new embedding, (dimension,).

        Examples
        --------
        See `Encoder`, whose example trains one.
        """
        return self.step_row(embedding, self.inputs.row(observation, action))[1]

    def embed(self, observations: Sequence, actions: Sequence | None = None) -> np.ndarray:
        """Embed every prefix of one episode.

        Parameters
        ----------
        observations : sequence
            The episode's T observations, from the reset on.
        actions : sequence, optional
            The T - 1 actions between them. They are needed only if `uses_actions`.

        Returns
        -------
        numpy.ndarray
            The embedding after each observation, (T, dimension).

        Examples
        --------
        See `Encoder`, whose example trains one.
        """
        rows = self.inputs.episode_rows(observations, actions)
        return self.embed_rows(rows, np.array([len(rows)]))

    def tasks(self, observations: Sequence, actions: Sequence | None = None) -> np.ndarray:
        """Find the task at every step of one episode.

        Parameters
        ----------
        observations : sequence
            The episode's T observations, from the reset on.
        actions : sequence, optional
            The T - 1 actions between them. They are needed only if `uses_actions`.

        Returns
        -------
        numpy.ndarray
            The task number after each observation, (T,), as `classify` gives it.

        Examples
        --------
        See `Encoder`, whose example trains one.
        """
        return self.classify(self.embed(observations, actions))

    def classify(self, embeddings: np.ndarray) -> np.ndarray:
        """Find the task of each embedding.

        Parameters
        ----------
        embeddings : numpy.ndarray
            One embedding, (dimension,), or any array of them, (..., dimension).

        Returns
        -------
        numpy.ndarray
            Task numbers, (...), below `task_count`. Each combination of the blocks' own tasks has
            one. Their order means nothing.

        Examples
        --------
        See `Encoder`, whose example trains one.
        """
        tasks: Any = 0
        for block, columns in self._blocks_with_columns:
            tasks = tasks * block.task_count + block.classify(embeddings[..., columns])
        return tasks

    # The methods below serve wayfold's own code, which works on input rows and on single blocks.

    def check_spaces(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Raise WayfoldError unless the encoder can read an environment with these spaces.

        Parameters
        ----------
        observation_space, action_space : gymnasium.Space
            The environment's spaces. The second is checked only if `uses_actions`.
        """
        action_layout = self.inputs.action.layout if self.inputs.action else None
        for layout, space in (self.inputs.layout, observation_space), (action_layout, action_space):
            if layout and layout != layout_for(space):
                raise WayfoldError(
                    f"The encoder was trained on another space than this environment's {space}. "
                    "Use the environment that it was trained on, or train a new encoder."
                )

    def step_row(self, embedding: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Take one step. Return a policy's inputs: the observation's features, and the embedding.

        Parameters
        ----------
        embedding : numpy.ndarray
            The embedding before the step, (dimension,), or one for each of several episodes.
        row : numpy.ndarray
            The step's input row, from `inputs.row`, or one for each of those episodes.
        """
        features = self.inputs.encode(row)
        return self.inputs.policy_features(row, features), self.step_features(embedding, features)

    def step_features(self, embedding: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Take one step, and return the embedding.

        Parameters
        ----------
        embedding, features : numpy.ndarray
            The embedding before the step, and what `inputs.encode` gives for the step.
        """
        blocks = self._blocks_with_columns
        return np.concatenate([it.step(features, embedding[..., own]) for it, own in blocks], -1)

    def step_stacked(
        self, embeddings: np.ndarray, observations: Any, actions: Any, are_resets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take one step in each of n episodes. Return as `step_row` does.

        Parameters
        ----------
        embeddings : numpy.ndarray
            The embeddings before the step, (n, dimension).
        observations, actions
            The values of a vector environment. The actions may be None if all are resets.
        are_resets : numpy.ndarray
            Whether each observation is the first of an episode, (n,).
        """
        codec, acted, action_rows = self.inputs.action, ~are_resets, None
        if codec:
            blank = np.zeros((len(acted), codec.layout.width))
            action_rows = blank if actions is None else codec.layout.stacked_rows(actions)
        rows = self.inputs.rows(self.inputs.layout.stacked_rows(observations), action_rows, acted)
        return self.step_row(embeddings * acted[:, None], rows)

    def step_unsnapped(self, rows: np.ndarray, previous: np.ndarray) -> np.ndarray:
        """Take n separate steps, and return the embeddings before snapping: (n, dimension).

        Parameters
        ----------
        rows : numpy.ndarray
            The input row of each step, (n, columns).
        previous : numpy.ndarray
            The embedding before each step, (n, dimension).
        """
        features, blocks = self.inputs.encode(rows), self._blocks_with_columns
        return np.hstack([block.update(features, previous[:, cols]) for block, cols in blocks])

    def snap(self, embedding: np.ndarray) -> np.ndarray:
        """Return the embedding that stands for the task of the given one.

        Parameters
        ----------
        embedding : numpy.ndarray
            One embedding, (dimension,).
        """
        return np.hstack([block.snap(embedding[cols]) for block, cols in self._blocks_with_columns])

    def embed_rows(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the embedding after each step of several episodes: (steps, dimension).

        Parameters
        ----------
        rows : numpy.ndarray
            The input rows of the concatenated episodes, (steps, columns).
        lengths : numpy.ndarray
            The number of rows in each episode, (episodes,).
        """
        return np.hstack([block.run(self.inputs.encode, rows, lengths) for block in self.blocks])

    def batch_tasks(self, batch: SimilarityBatch) -> np.ndarray:
        """Return the task number at each step of a batch: (steps,).

        Parameters
        ----------
        batch : SimilarityBatch
            The episodes. Their groups are not read.
        """
        return self.classify(self.embed_rows(self.inputs.batch_rows(batch), batch.lengths))

    def block_of(self, expert: str) -> int | None:
        """Return the index of the newest block that tracks an expert's tasks, or None.

        Parameters
        ----------
        expert : str
            The expert's name.
        """
        indices = (index for index, block in enumerate(self.blocks) if expert in block.experts)
        return max(indices, default=None)

    def single_block(self, index: int) -> "Encoder":
        """Return an encoder that has only one of the blocks.

        Parameters
        ----------
        index : int
            The block's position in `blocks`.
        """
        return Encoder(self.inputs, [self.blocks[index]])

    def with_preprocessor(self, preprocessor: Preprocessor | None) -> "Encoder":
        """Return an encoder with the same blocks, which reads what this preprocessor makes.

        Parameters
        ----------
        preprocessor : Preprocessor or None
            With None, it reads rows of the old preprocessor's `memory_space`, as in training.
        """
        return Encoder(replace(self.inputs, preprocessor=preprocessor), self.blocks)

    def describe(self, index: int) -> list[str]:
        """Say in words what a block of registers remembers. Other blocks give an empty list.

        Parameters
        ----------
        index : int
            The block's position in `blocks`.
        """
        codecs = filter(None, (self.inputs.observation, self.inputs.action))
        offsets = [start for codec in codecs for start in codec.layout.starts.tolist()]
        return self.blocks[index].describe(self.inputs.column_names, offsets)

    @property
    def block_columns(self) -> list[slice]:
        """The columns of the embedding that hold each block's state."""
        edges = accumulate((block.dimension for block in self.blocks), initial=0)
        return [slice(*edge) for edge in pairwise(edges)]

    @cached_property
    def _blocks_with_columns(self) -> list[tuple[Memory, slice]]:
        return list(zip(self.blocks, self.block_columns, strict=True))
