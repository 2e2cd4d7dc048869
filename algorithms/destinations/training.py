"""The learner, which trains the blocks on the track experts' batches.

A block's loss is that of its head, plus the paper's triplet loss on the PK batch. Training has two
phases: `train_with_early_stopping`, which never sees the test fold, then `train_on_all_folds`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.progress import report_progress
from ..encoder.gated_cell_torch import GatedCell
from ..encoder.triplet_loss import Annealing, triplet_loss
from .batches import HIDDEN_FOLD, TEST_FOLD, ApproachBatch
from .features import N_HISTORIES, candidate_relations, input_count
from .model import BlockWeights, Ensemble, head_logits, head_shapes
from .options import DestinationOptions
from .steps import distances

PATIENCE = 100  # updates without a gain, or half as many as the last gain took
HEAD_SAMPLES = 256  # steps of a batch that the head learns from
HERE_WIDTH = 0.02  # of the site: how near a destination is that counts as the present position
LANDMARK_DROPOUT = 0.2
HISTORY_DROPOUT = 0.3
WEIGHT_DECAY = 0.1
AVERAGING_RATE = 0.02
ENERGY_WEIGHT = 5.0

GeneratorState = tuple[dict[str, Any], int]
"""A random generator's state, and how many others it has spawned."""


class ApproachSource(Protocol):
    """The track experts together, as the learner sees them."""

    def batches(self, excluded: list[int], count: int) -> Iterator[ApproachBatch]:
        """Yield `count` batches, in which no step of the `excluded` folds has any weight."""

    def validate(self, blocks: list[BlockWeights]) -> float:
        """Return the mean loss, with each block scored on the fold of its own number."""


def train_with_early_stopping(
    experts: ApproachSource,
    untrained: Ensemble,
    options: DestinationOptions,
    rng: np.random.Generator,
    log_metrics: Callable[[dict[str, float]], None],
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> list["BlockTrainer"]:
    """Train each block without its own fold, and return them as they were at the best validation.

    `rng` is the one that the experts draw with, so that a resumed job gets the same batches.
    """
    n_trips = untrained.site.trip_counts.sum()
    budget = options.updates or int(min(100 + 30 * np.sqrt(n_trips), 3_000))
    best = trainers = new_trainers(untrained, options, rng)
    best_loss, done = np.inf, 0
    if checkpoint := checkpointer.load("blocks"):
        best = deepcopy(trainers)
        best_loss, done, states, rng_state = checkpoint
        for trainer, state in zip([*trainers, *best], states, strict=True):
            trainer.restore(state)
        _restore_generator(rng, rng_state)
    while done < min(budget, best[0].updates + max(PATIENCE, best[0].updates // 2)):
        count = min(int(np.clip(done // 3, 8, 150)), budget - done)
        metrics = defaultdict(list)
        for fold, trainer in enumerate(trainers):
            for batch in experts.batches([TEST_FOLD, HIDDEN_FOLD, fold], count):
                for name, value in trainer.update(batch).items():
                    metrics[name].append(value)
        done += count
        loss = experts.validate([trainer.weights() for trainer in trainers])
        means = {name: float(np.mean(values)) for name, values in metrics.items()}
        log_metrics({"update": done, **means, "validation": loss})
        report_progress("Learning", done, budget, f"validation loss {loss:.4g}")
        if loss <= best_loss:
            best_loss, best = loss, deepcopy(trainers)
        states = [trainer.state() for trainer in [*trainers, *best]]
        checkpointer.save("blocks", (best_loss, done, states, _generator_state(rng)))
    return best


def train_on_all_folds(
    experts: ApproachSource,
    trainers: list["BlockTrainer"],
    updates: int,
    rng: np.random.Generator,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> list[BlockWeights]:
    """Give each block more updates, on all but the hidden fold. The experts draw with `rng`."""

    def train(trainer: BlockTrainer) -> tuple[BlockWeights, GeneratorState]:
        for batch in experts.batches([HIDDEN_FOLD], updates):
            trainer.update(batch)
        return trainer.weights(), _generator_state(rng)

    blocks = []
    for number, trainer in enumerate(trainers):
        report_progress("Learning from every track", number, len(trainers), "blocks")
        weights, rng_state = checkpointer.load_or_compute(f"block{number}", partial(train, trainer))
        blocks.append(weights)
        _restore_generator(rng, rng_state)
    return blocks


def new_trainers(
    untrained: Ensemble, options: DestinationOptions, rng: np.random.Generator
) -> list["BlockTrainer"]:
    """Return a trainer for each block, with fresh weights."""
    seeds = rng.integers(2**63, size=options.blocks)
    return [BlockTrainer(untrained, options, seed) for seed in seeds]


class BlockTrainer:
    """One block in torch, with its optimiser and a running average of its weights."""

    def __init__(self, untrained: Ensemble, options: DestinationOptions, seed: int) -> None:
        site, n_inputs = untrained.site, input_count(untrained.site, untrained.scaling)
        self._untrained, self._options, self._rng = untrained, options, np.random.default_rng(seed)
        self._cell = GatedCell(n_inputs, options.width, options.dimension, marks_start=False)
        shapes = head_shapes(options.dimension, options.width, len(site.candidates))
        self._head = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
        prior = np.append(site.trip_counts + 0.3, 0.05 * site.trip_counts.sum())
        with torch.no_grad():
            # A gate that starts open reads the inputs, which already hold much of the past.
            self._cell.gate.bias.fill_(1.0)
            self._head.get_parameter("options.bias")[:] = torch.tensor(np.log(prior / prior.mean()))
        self._network = nn.ModuleList([self._cell, self._head])
        self._average = deepcopy(self._network).requires_grad_(False)
        self._optimiser = torch.optim.AdamW(
            self._network.parameters(), options.learning_rate, weight_decay=WEIGHT_DECAY, fused=True
        )
        self._annealing = Annealing(options.p_hard)
        self._candidates = candidates = site.candidates.astype(np.float32)
        self._widths = np.append(site.candidate_widths, HERE_WIDTH).astype(np.float32)
        self._between_candidates = torch.as_tensor(distances(candidates[:, None], candidates))
        self.updates = 0

    def update(self, batch: ApproachBatch) -> dict[str, float]:
        """Take one gradient step, and return its metrics."""
        start = torch.zeros(batch.inputs.shape[1], self._options.dimension)
        states = self._cell.unroll(self._with_dropout(batch.inputs), start).flatten(0, 1)
        loss = self._head_loss(states, batch)
        metrics = {"head_loss": loss.item()}
        if len(batch.approaches) > 1:
            margin, p_hard = self._options.margin, self._annealing.p_hard
            approaches = states[torch.tensor(batch.approaches)]
            triplets = triplet_loss(approaches, margin=margin, p_hard=p_hard, rng=self._rng)
            self._annealing.observe(*triplets.hardest)
            loss = loss + self._options.triplet_weight * triplets.loss
            metrics |= {"loss": triplets.loss.item(), "p_hard": p_hard}
            metrics |= {"positive": triplets.positive, "negative": triplets.negative}
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._network.parameters(), 1.0, foreach=True)
        self._optimiser.step()
        self.updates += 1
        for mean, now in zip(self._average.parameters(), self._network.parameters(), strict=True):
            mean.lerp_(now.detach(), max(AVERAGING_RATE, 3 / (self.updates + 2)))
        return metrics

    def weights(self) -> BlockWeights:
        """Return the running average of the weights, which lacks the noise of single updates."""
        return BlockWeights(*(_convert(part.state_dict()) for part in self._average))

    def state(self) -> list[Any]:
        """Return all that training has changed, without tensors, for a checkpoint."""
        parts = self._network, self._average, self._optimiser
        arrays = [_convert(part.state_dict()) for part in parts]
        return [arrays, self._annealing.state(), self._rng, self.updates]

    def restore(self, state: list[Any]) -> None:
        """Go back to what `state` returned."""
        arrays, annealing, self._rng, self.updates = state
        parts: Any = self._network, self._average, self._optimiser
        for part, state_dict in zip(parts, arrays, strict=True):
            part.load_state_dict(_convert(state_dict))
        self._annealing.restore(annealing)

    def _with_dropout(self, inputs: np.ndarray) -> Tensor:
        """Drop single landmarks and whole histories, or the cell would memorise the tracks."""

        def mask(columns: int, rate: float) -> np.ndarray:
            return (self._rng.random((inputs.shape[1], columns)) > rate) / (1 - rate)

        n_landmarks = len(self._untrained.site.landmarks)
        end = (1 + N_HISTORIES) * n_landmarks
        kept = np.ones(inputs.shape[1:], dtype=np.float32)
        kept[:, :end] = mask(end, LANDMARK_DROPOUT)
        kept[:, n_landmarks:end] *= mask(N_HISTORIES, HISTORY_DROPOUT).repeat(n_landmarks, axis=1)
        return torch.as_tensor(inputs * kept)

    def _head_loss(self, states: Tensor, batch: ApproachBatch) -> Tensor:
        """Return the destination's negative log likelihood plus, for points, the energy score."""
        weights = batch.weights.ravel()
        rows = self._rng.choice(len(weights), HEAD_SAMPLES, p=weights / weights.sum())
        geometry = batch.geometry.reshape(len(weights), -1)[rows]
        destinations = batch.destinations.reshape(len(weights), -1)[rows]
        relations = torch.as_tensor(candidate_relations(geometry, self._candidates))
        logits = head_logits(dict(self._head.named_parameters()), states[rows], relations)
        errors = distances(destinations[:, None], self._candidates)
        # The likelihood is a mixture of Student's t, whose tails allow for a new destination.
        if self._untrained.by_cell:
            log_density = torch.as_tensor(-3 * np.log1p((errors / self._widths[:-1]) ** 2))
            return -(logits[:, :-1].log_softmax(dim=1) + log_density).logsumexp(dim=1).mean()
        errors = np.column_stack([errors, distances(destinations, geometry[:, :3])])
        log_density = torch.as_tensor(-2 * np.log(self._widths + errors**2 / self._widths))
        log_probabilities = logits.log_softmax(dim=1)
        probabilities = log_probabilities.exp()
        # The energy score is E|X - y| - E|X - X'| / 2, for two draws from the forecast.
        there, here = probabilities[:, :-1], probabilities[:, -1:]
        from_here = torch.as_tensor(distances(geometry[:, None, :3], self._candidates))
        spread = (there * (there @ self._between_candidates / 2 + here * from_here)).sum(dim=1)
        energy = (probabilities * torch.as_tensor(errors)).sum(dim=1) - spread
        return (ENERGY_WEIGHT * energy - (log_probabilities + log_density).logsumexp(dim=1)).mean()


def _convert(state: Any) -> Any:
    """Copy a nested state dict, with its tensors turned into arrays and its arrays into tensors."""
    if isinstance(state, dict):
        return {key: _convert(value) for key, value in state.items()}
    if isinstance(state, Tensor):
        return state.numpy(force=True).copy()
    return torch.tensor(state) if isinstance(state, np.ndarray | np.generic) else deepcopy(state)


def _generator_state(rng: Any) -> GeneratorState:
    return rng.bit_generator.state, rng.bit_generator.seed_seq.n_children_spawned


def _restore_generator(rng: Any, state: GeneratorState) -> None:
    rng.bit_generator.state, children = state
    rng.spawn(children - _generator_state(rng)[1])
