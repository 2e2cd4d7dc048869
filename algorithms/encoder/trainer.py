"""The interface that `match`, `triplet` and `em` share."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..batches import SimilarityBatch
from .encoder import Encoder
from .gated_cell import GatedCellMemory
from .gated_cell_torch import GatedCell
from .inputs import EncoderInputs
from .options import LearnerOptions

LogMetrics = Callable[[dict[str, float]], None]


class Trainer(ABC):
    """Trains one cell over several rounds."""

    extra_first_batches = 0
    """How many more to ask of each expert before the first round."""
    marks_start = False
    """Whether the cell needs help to tell the zero state from the tasks' states."""

    def __init__(
        self,
        inputs: EncoderInputs,
        width: int,
        settings: LearnerOptions,
        rng: np.random.Generator,
        record: LogMetrics,
    ) -> None:
        self.inputs, self.width, self.settings, self.rng = inputs, width, settings, rng
        self.cell = GatedCell(inputs.size, width, settings.dimension, marks_start=self.marks_start)
        self._optimiser = torch.optim.Adam(self.cell.parameters(), fused=True)
        self._record = record

    @abstractmethod
    def fit(self, batches: list[SimilarityBatch]) -> GatedCellMemory:
        """Train on for one round. Most of the `batches` are those of the last round."""

    def adopt(self, encoder: Encoder, expert: str) -> None:
        """Start from the expert's block, if it has one of this size."""
        at = encoder.block_of(expert)
        if at is not None and len(encoder.blocks[at].to_arrays()["features.bias"]) == self.width:
            weights = encoder.blocks[at].to_arrays()
            self.cell.load_state_dict(
                {name: torch.tensor(it) for name, it in weights.items() if name != "centroids"}
            )

    def features(self, rows: np.ndarray) -> Tensor:
        return torch.as_tensor(self.inputs.encode(rows))

    def descend(self, loss: Tensor, progress: float, **figures: float) -> None:
        """One update. The step size falls to a tenth over the last half of a round's `progress`."""
        slowing = float(np.interp(progress, [0.5, 1], [1, 0.1]))
        self._optimiser.param_groups[0]["lr"] = self.settings.learning_rate * slowing
        self._optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.cell.parameters(), 1.0, foreach=True)
        self._optimiser.step()
        self._record({"loss": loss.item(), **figures})
