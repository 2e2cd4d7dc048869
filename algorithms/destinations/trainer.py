"""One block's training: the paper's triplet loss on PK batches, beside the head's loss."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..encoder.annealing import Annealing
from ..encoder.cell import GatedCell
from ..encoder.loss import triplet_loss
from .desk import ApproachBatch
from .ensemble import Ensemble, Member
from .head import head_shapes, scores
from .inputs import MEMORIES, input_count, relations
from .settings import DestinationSettings
from .steps import distances

SCORED = 256  # steps of a batch that the head learns from
HERE = 0.02  # of the site: how near a destination is that counts as this spot
LANDMARK_DROPOUT = 0.2
MEMORY_DROPOUT = 0.3
WEIGHT_DECAY = 0.1
AVERAGING = 0.02
ENERGY_WEIGHT = 5.0


class BlockTrainer:
    def __init__(self, blank: Ensemble, settings: DestinationSettings, seed: int) -> None:
        atlas, inputs = blank.atlas, input_count(blank.atlas, blank.scaling)
        self._blank, self._settings, self._rng = blank, settings, np.random.default_rng(seed)
        self._cell = GatedCell(inputs, settings.width, settings.dimension, marks_start=False)
        shapes = head_shapes(settings.dimension, settings.width, len(atlas.places))
        self._head = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
        usual = np.append(atlas.trips + 0.3, 0.05 * atlas.trips.sum())
        with torch.no_grad():
            # A gate that starts open reads the inputs, which already hold much of the past.
            self._cell.gate.bias.fill_(1.0)
            self._head.get_parameter("options.bias")[:] = torch.tensor(np.log(usual / usual.mean()))
        self._network = nn.ModuleList([self._cell, self._head])
        self._average = deepcopy(self._network).requires_grad_(False)
        self._optimiser = torch.optim.AdamW(
            self._network.parameters(),
            settings.learning_rate,
            weight_decay=WEIGHT_DECAY,
            fused=True,
        )
        self._annealing = Annealing(settings.p_hard)
        self._places = atlas.places.astype(np.float32)
        self._spread = np.append(atlas.spread, HERE).astype(np.float32)
        self._apart = torch.as_tensor(distances(self._places[:, None], self._places))
        self.updates = 0

    def update(self, batch: ApproachBatch) -> dict[str, float]:
        start = torch.zeros(batch.inputs.shape[1], self._settings.dimension)
        states = self._cell.unroll(self._thinned(batch.inputs), start).flatten(0, 1)
        loss = self._head_loss(states, batch)
        figures = {"head_loss": loss.item()}
        if len(batch.approaches) > 1:
            margin, p_hard = self._settings.margin, self._annealing.p_hard
            chosen = states[torch.tensor(batch.approaches)]
            found = triplet_loss(chosen, margin=margin, p_hard=p_hard, rng=self._rng)
            self._annealing.observe(*found.hardest)
            loss = loss + self._settings.triplet_weight * found.loss
            figures |= {"loss": found.loss.item(), "p_hard": p_hard}
            figures |= {"positive": found.positive, "negative": found.negative}
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), 1.0, foreach=True)
        self._optimiser.step()
        self.updates += 1
        for mean, now in zip(self._average.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(now.detach(), max(AVERAGING, 3 / (self.updates + 2)))
        return figures

    def member(self) -> Member:
        """A running average of the weights, which lacks their jitter."""
        cell, head = (
            {name: _as_array(value) for name, value in part.state_dict().items()}
            for part in self._average
        )
        return Member(cell, head)

    def state(self) -> list[Any]:
        """All that training has changed, without tensors."""
        parts = self._network, self._average, self._optimiser
        learned = [tree_map_only(Tensor, _as_array, part.state_dict()) for part in parts]
        return [learned, self._annealing.state(), self._rng, self.updates]

    def restore(self, state: list[Any]) -> None:
        learned, annealing, self._rng, self.updates = state
        parts: Any = self._network, self._average, self._optimiser
        for part, arrays in zip(parts, learned, strict=True):
            part.load_state_dict(tree_map_only((np.ndarray, np.generic), torch.tensor, arrays))
        self._annealing.restore(annealing)

    def _thinned(self, inputs: np.ndarray) -> Tensor:
        """Hide landmarks and whole memories, or the cell would learn the tracks by heart."""

        def mask(columns: int, share: float) -> np.ndarray:
            return (self._rng.random((inputs.shape[1], columns)) > share) / (1 - share)

        marks = len(self._blank.atlas.landmarks)
        end = (1 + MEMORIES) * marks
        kept = np.ones(inputs.shape[1:], dtype=np.float32)
        kept[:, :end] = mask(end, LANDMARK_DROPOUT)
        kept[:, marks:end] *= mask(MEMORIES, MEMORY_DROPOUT).repeat(marks, axis=1)
        return torch.as_tensor(inputs * kept)

    def _head_loss(self, states: Tensor, batch: ApproachBatch) -> Tensor:
        """The destination's negative log likelihood and, among points, the energy score."""
        weights = batch.weights.ravel()
        at = self._rng.choice(len(weights), SCORED, p=weights / weights.sum())
        bearings, goals = (it.reshape(len(weights), -1)[at] for it in (batch.bearings, batch.goals))
        lie = torch.as_tensor(relations(bearings, self._places))
        odds = scores(dict(self._head.named_parameters()), states[at], lie)
        to_places = distances(goals[:, None], self._places)
        misses = np.column_stack([to_places, distances(goals, bearings[:, :3])])
        # Student's t around each option, whose tails forgive a destination that is new.
        if self._blank.cells:
            fit = torch.as_tensor(-3 * np.log1p((to_places / self._spread[:-1]) ** 2))
            return -(odds[:, :-1].log_softmax(dim=1) + fit).logsumexp(dim=1).mean()
        fit = torch.as_tensor(-2 * np.log(self._spread + misses**2 / self._spread))
        logs = odds.log_softmax(dim=1)
        chances = logs.exp()
        there, here = chances[:, :-1], chances[:, -1:]
        away = torch.as_tensor(distances(bearings[:, None, :3], self._places))
        among = (there * (there @ self._apart / 2 + here * away)).sum(dim=1)
        energy = (chances * torch.as_tensor(misses)).sum(dim=1) - among
        return (ENERGY_WEIGHT * energy - (logs + fit).logsumexp(dim=1)).mean()


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).copy()
