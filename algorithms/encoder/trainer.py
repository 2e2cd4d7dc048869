"""The base class of the `match`, `triplet` and `em` trainers. `rounds.TRAINERS` lists them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..adam import Adam
from ..batches import SimilarityBatch
from .gated_cell import GatedCellMemory
from .gated_cell_torch import GatedCell
from .inputs import EncoderInputs
from .memory import Memory
from .options import LearnerOptions

LogMetrics = Callable[[dict[str, float]], None]
"""Takes one row of named values for the training curves."""


class Trainer(ABC):
    """Trains the gated cell of one block, over several rounds."""

    extra_first_batches = 0
    """How many more batches to ask of each expert before the first round."""
    marks_start = False
    """Whether the cell needs its own bias to distinguish the zero state from the tasks' states."""

    def __init__(
        self,
        inputs: EncoderInputs,
        width: int,
        options: LearnerOptions,
        rng: np.random.Generator,
        log_update: LogMetrics,
    ) -> None:
        self.inputs, self.width, self.options, self.rng = inputs, width, options, rng
        self.cell = GatedCell(inputs.size, width, options.dimension, marks_start=self.marks_start)
        self._optimiser = Adam(self.cell.parameters(), max_norm=1)
        self._log_update = log_update

    @abstractmethod
    def fit(self, batches: list[SimilarityBatch]) -> Memory:
        """Train for one more round, and return the block. Most `batches` are the last round's."""

    def warm_start(self, block: Memory) -> None:
        """Start from the weights of a trained block, if it is a cell of the same width."""
        if isinstance(block, GatedCellMemory) and len(block.weights["features.bias"]) == self.width:
            self.cell.load_state_dict({name: torch.tensor(w) for name, w in block.weights.items()})

    def features(self, rows: np.ndarray) -> Tensor:
        return torch.as_tensor(self.inputs.encode(rows))

    def gradient_step(self, loss: Tensor, progress: float, **metrics: float) -> None:
        """Make one update. From `progress` 0.5 to 1 of a round, the step size falls to a tenth."""
        decay = float(np.interp(progress, [0.5, 1], [1, 0.1]))
        self._optimiser.step(loss, self.options.learning_rate * decay)
        self._log_update({"loss": loss.item(), **metrics})
