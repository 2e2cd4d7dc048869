"""The paper's trainers. Both minimise the triplet loss on PK batches."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...errors import WayfoldError
from ..experts.batch import SimilarityBatch
from .agreement import batch_agreement
from .annealing import Annealing
from .block import Block
from .classifier import task_centroids
from .encoder import Encoder
from .loss import triplet_loss
from .pk import Pool
from .trainer import Trainer


class ContrastiveTrainer(Trainer):
    # A cell that first learns only the early switches seldom makes room for the later ones.
    extra_first_batches = 3
    marks_start = True
    draws_per_round: int
    episodes_per_draw: int

    def fit(self, batches: list[SimilarityBatch]) -> Block:
        pools = [Pool.of(batch) for batch in batches if batch.group_count > 1]
        sizes = np.array([len(pool.weights) for pool in pools])
        trained = False
        for draw in range(self.draws_per_round):
            pool = pools[self.rng.choice(len(pools), p=sizes / sizes.sum())]
            for embeddings in self.embed(pool.draw_episodes(self.episodes_per_draw, self.rng)):
                if len(embeddings) > 1:
                    self._update(embeddings, draw / self.draws_per_round)
                    trained = True
        if not trained:
            raise WayfoldError("No PK batch held two groups. Judge more steps of each episode.")
        return self._classified(max(batches, key=lambda one: (one.group_count, len(one.groups))))

    @abstractmethod
    def embed(self, pool: Pool) -> Iterator[Tensor]:
        """PK batches of embeddings, (P, K, dimension). The cell is updated after each."""

    def states(self, episodes: SimilarityBatch) -> np.ndarray:
        """The embedding after each row, without gradients."""
        unclassified = np.zeros((1, self.settings.dimension))
        block = Block(self.cell.weights(), unclassified, snaps=False)
        return block.run(self.inputs, self.inputs.batch_rows(episodes), episodes.lengths)

    def draw_pk(self, pool: Pool, rows: np.ndarray) -> np.ndarray:
        shape = self.settings.groups_per_batch, self.settings.prefixes_per_group
        return pool.draw_pk(rows, shape, self.rng)

    @cached_property
    def _annealing(self) -> Annealing:
        return Annealing(self.settings.p_hard)

    def _update(self, embeddings: Tensor, progress: float) -> None:
        p_hard = self._annealing.p_hard
        found = triplet_loss(embeddings, margin=self.settings.margin, p_hard=p_hard, rng=self.rng)
        self._annealing.observe(*found.hardest)
        self.descend(
            found.loss, progress, positive=found.positive, negative=found.negative, p_hard=p_hard
        )

    def _classified(self, batch: SimilarityBatch) -> Block:
        """Snapping stops drift, so it is used unless the state holds more than the task."""
        centroids = task_centroids(self.states(batch), batch.groups, self.rng)
        blocks = [Block(self.cell.weights(), centroids, snaps) for snaps in (True, False)]
        return max(
            blocks, key=lambda one: batch_agreement(Encoder(self.inputs, [one]), batch).balanced
        )


class EmTrainer(ContrastiveTrainer):
    """Equation 10: gradients pass through the last step alone."""

    draws_per_round = 200
    episodes_per_draw = 64
    M_STEPS = 5

    def embed(self, pool: Pool) -> Iterator[Tensor]:
        rows = self.inputs.batch_rows(pool.episodes)
        previous = torch.as_tensor(pool.episodes.before(self.states(pool.episodes), 0))
        for _ in range(self.M_STEPS):
            chosen = self.draw_pk(pool, np.arange(len(rows)))
            yield self.cell(self.features(rows[chosen]), previous[chosen])


class TripletTrainer(ContrastiveTrainer):
    """Equation 9: gradients pass through time."""

    draws_per_round = 200
    episodes_per_draw = 32
    MAX_UNROLL = 128
    """A longer episode gives a window, which starts from the state that the cell reaches there."""
    SHORT_UNROLL, LONG_SHARE = 32, 0.25
    """Short windows teach switches as well at a third of the cost. The long ones teach memory."""

    def embed(self, pool: Pool) -> Iterator[Tensor]:
        episodes = pool.episodes
        longest = self.MAX_UNROLL if self.rng.random() < self.LONG_SHARE else self.SHORT_UNROLL
        span = min(int(episodes.lengths.max()), longest)
        times = self._window_starts(episodes, span) + np.arange(span)[:, None]
        at = episodes.starts + np.minimum(times, episodes.lengths - 1)
        state = np.zeros((len(episodes.lengths), self.settings.dimension), dtype=np.float32)
        if times[0].any():
            state = episodes.before(self.states(episodes), 0)[at[0]]
        features = self.features(self.inputs.batch_rows(episodes)[at])
        inside = times < episodes.lengths
        states = self.cell.unroll(features, torch.as_tensor(state))[torch.as_tensor(inside)]
        yield states[torch.as_tensor(self.draw_pk(pool, at[inside]))]

    def _window_starts(self, episodes: SimilarityBatch, span: int) -> np.ndarray:
        """Windows that hold a switch, since little is learned elsewhere."""
        ranks = episodes.switches + self.rng.random(len(episodes.groups))
        held = np.array([part.argmax() for part in np.split(ranks, episodes.starts[1:])])
        starts = held - self.rng.integers(span, size=len(held))
        return starts.clip(0, np.maximum(episodes.lengths - span, 0))
