"""The paper's trainers. Both minimise the triplet loss on PK batches."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..experts.batch import UNJUDGED, SimilarityBatch
from .annealing import Annealing
from .block import Block
from .classifier import task_centroids
from .loss import triplet_loss
from .pk import draw_episodes, draw_pk
from .trainer import Trainer


class ContrastiveTrainer(Trainer):
    updates_per_round: int
    episodes_per_draw: int

    def fit(self, batches: list[SimilarityBatch]) -> Block:
        usable = [batch for batch in batches if batch.group_count > 1]
        sizes = np.array([len(batch.groups) for batch in usable])
        update = 0
        while update < self.updates_per_round:
            batch = usable[self.rng.choice(len(usable), p=sizes / sizes.sum())]
            for embeddings in self.embed(draw_episodes(batch, self.episodes_per_draw, self.rng)):
                self._update(embeddings, update / self.updates_per_round)
                update += 1
        richest = max(usable, key=lambda batch: (batch.group_count, len(batch.groups)))
        centroids = task_centroids(self.states(richest), richest.groups, self.rng)
        return Block(self.cell.weights(), centroids, snaps=False)

    @abstractmethod
    def embed(self, episodes: SimilarityBatch) -> Iterator[Tensor]:
        """PK batches of embeddings, (P, K, dimension). The cell is updated after each."""

    def states(self, episodes: SimilarityBatch) -> np.ndarray:
        """The embedding after each row, without gradients."""
        unclassified = np.zeros((1, self.settings.dimension))
        block = Block(self.cell.weights(), unclassified, snaps=False)
        return block.run(self.inputs, self.inputs.batch_rows(episodes), episodes.lengths)

    def draw_pk(self, groups: np.ndarray, favoured: np.ndarray) -> np.ndarray:
        shape = self.settings.groups_per_batch, self.settings.prefixes_per_group
        return draw_pk(groups, favoured, shape, self.rng)

    @cached_property
    def _annealing(self) -> Annealing:
        return Annealing(self.settings.p_hard)

    def _update(self, embeddings: Tensor, progress: float) -> None:
        p_hard = self._annealing.p_hard
        found = triplet_loss(embeddings, margin=self.settings.margin, p_hard=p_hard, rng=self.rng)
        self._annealing.observe(found.positive, found.negative)
        self.descend(
            found.loss, progress, positive=found.positive, negative=found.negative, p_hard=p_hard
        )


class EmTrainer(ContrastiveTrainer):
    """Equation 10: gradients pass through the last step alone."""

    updates_per_round = 1_500
    episodes_per_draw = 64
    M_STEPS = 5

    def embed(self, episodes: SimilarityBatch) -> Iterator[Tensor]:
        rows = self.inputs.batch_rows(episodes)
        previous = torch.from_numpy(episodes.before(self.states(episodes), 0))
        for _ in range(self.M_STEPS):
            chosen = self.draw_pk(episodes.groups, episodes.switches)
            yield self.cell(self.features(rows[chosen]), previous[chosen])


class TripletTrainer(ContrastiveTrainer):
    """Equation 9: gradients pass through time."""

    updates_per_round = 200
    episodes_per_draw = 32
    MAX_UNROLL = 128
    """A longer episode gives a window, which starts from the state that the cell reaches there."""

    def embed(self, episodes: SimilarityBatch) -> Iterator[Tensor]:
        span = min(int(episodes.lengths.max()), self.MAX_UNROLL)
        times = self._window_starts(episodes, span) + np.arange(span)[:, None]
        at = episodes.starts + np.minimum(times, episodes.lengths - 1)
        groups = np.where(times < episodes.lengths, episodes.groups[at], UNJUDGED).ravel()
        state = np.zeros((len(episodes.lengths), self.settings.dimension), dtype=np.float32)
        if times[0].any():
            state = episodes.before(self.states(episodes), 0)[at[0]]
        features = self.features(self.inputs.batch_rows(episodes)[at])
        if len(np.setdiff1d(groups, UNJUDGED)) > 1:
            states = self.cell.unroll(features, torch.from_numpy(state)).flatten(0, 1)
            yield states[self.draw_pk(groups, episodes.switches[at].ravel())]

    def _window_starts(self, episodes: SimilarityBatch, span: int) -> np.ndarray:
        """Windows that hold a switch, since little is learned elsewhere."""
        ranks = episodes.switches + self.rng.random(len(episodes.groups))
        held = np.array([part.argmax() for part in np.split(ranks, episodes.starts[1:])])
        starts = held - self.rng.integers(span, size=len(held))
        return starts.clip(0, np.maximum(episodes.lengths - span, 0))
