"""The learner: it trains blocks on the experts' batches, and stops when they stop gaining."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.progress import report_progress
from ..encoder.gated_cell_torch import GatedCell
from ..encoder.triplet_loss import Annealing, triplet_loss
from .batches import ApproachBatch
from .evaluation import HELD_OUT, WITHHELD
from .model import MEMORIES, Ensemble, Member, head_shapes, input_count, relations, scores
from .options import DestinationOptions
from .steps import distances

# One block's training: the paper's triplet loss on PK batches, beside the head's loss.

SCORED = 256  # steps of a batch that the head learns from
HERE = 0.02  # of the site: how near a destination is that counts as this spot
LANDMARK_DROPOUT = 0.2
MEMORY_DROPOUT = 0.3
WEIGHT_DECAY = 0.1
AVERAGING = 0.02
ENERGY_WEIGHT = 5.0


class BlockTrainer:
    def __init__(self, blank: Ensemble, settings: DestinationOptions, seed: int) -> None:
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


PATIENCE = 100  # updates without a gain, or half as many as the last gain took

Place = tuple[dict[str, Any], int]
"""How far a generator has got: its state, and how many others it has spawned."""


class Experts(Protocol):
    def batches(self, hidden: list[int], count: int) -> Iterator[ApproachBatch]:
        """That many, which teach nothing of the `hidden` folds."""

    def check(self, members: list[Member]) -> float:
        """The mean loss, with each block on the fold of its own number."""


def learn_destinations(
    experts: Experts,
    blank: Ensemble,
    settings: DestinationOptions,
    rng: np.random.Generator,
    record: Callable[[dict[str, float]], None],
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> list[BlockTrainer]:
    """The blocks as they were at their best. They never see the held-out tracks."""
    most = settings.updates or int(min(100 + 30 * np.sqrt(blank.atlas.trips.sum()), 3_000))
    best = blocks = new_blocks(blank, settings, rng)
    least, done = np.inf, 0
    if earlier := checkpointer.load("blocks"):
        best = deepcopy(blocks)
        least, done, states, place = earlier
        for block, state in zip([*blocks, *best], states, strict=True):
            block.restore(state)
        _move_to(place, rng)
    while done < min(most, best[0].updates + max(PATIENCE, best[0].updates // 2)):
        count = min(int(np.clip(done // 3, 8, 150)), most - done)
        figures = defaultdict(list)
        for fold, block in enumerate(blocks):
            for batch in experts.batches([HELD_OUT, WITHHELD, fold], count):
                for name, value in block.update(batch).items():
                    figures[name].append(value)
        done += count
        loss = experts.check([block.member() for block in blocks])
        means = {name: float(np.mean(values)) for name, values in figures.items()}
        record({"update": done, **means, "validation": loss})
        report_progress("Learning", done, most, f"validation loss {loss:.4g}")
        if loss <= least:
            least, best = loss, deepcopy(blocks)
        states = [block.state() for block in [*blocks, *best]]
        checkpointer.save("blocks", (least, done, states, _place(rng)))
    return best


def take_in(
    experts: Experts,
    blocks: list[BlockTrainer],
    updates: int,
    rng: np.random.Generator,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> list[Member]:
    """Train on every track. `rng` is the one that the experts draw with."""

    def trained(block: BlockTrainer) -> tuple[Member, Place]:
        for batch in experts.batches([WITHHELD], updates):
            block.update(batch)
        return block.member(), _place(rng)

    members = []
    for number, block in enumerate(blocks):
        report_progress("Taking in every track", number, len(blocks), "blocks")
        member, place = checkpointer.load_or_compute(f"member{number}", partial(trained, block))
        members.append(member)
        _move_to(place, rng)
    return members


def new_blocks(
    blank: Ensemble, settings: DestinationOptions, rng: np.random.Generator
) -> list[BlockTrainer]:
    seeds = rng.integers(2**63, size=settings.blocks)
    return [BlockTrainer(blank, settings, seed) for seed in seeds]


def _place(rng: Any) -> Place:
    return rng.bit_generator.state, rng.bit_generator.seed_seq.n_children_spawned


def _move_to(place: Place, rng: Any) -> None:
    rng.bit_generator.state, children = place
    rng.spawn(children - _place(rng)[1])
