"""The paper's trainers. Both minimise the triplet loss on PK batches."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from ...core.errors import WayfoldError
from ..batches import UNJUDGED, SimilarityBatch
from .encoder import Encoder
from .evaluation import batch_agreement
from .gated_cell import GatedCellMemory
from .trainer import Trainer
from .triplet_loss import Annealing, triplet_loss

# Drawing the paper's PK batches: P groups, and K prefixes from each.


@dataclass(frozen=True)
class Pool:
    """Episodes to draw from, in which every way into a group weighs alike.

    Otherwise a task would be learned from its commonest entrance alone, such as the reset.
    """

    episodes: SimilarityBatch
    weights: np.ndarray
    """(steps,), and 0 for a step that was not judged."""

    @classmethod
    def of(cls, batch: SimilarityBatch) -> "Pool":
        entered_at = np.maximum.accumulate(np.arange(len(batch.groups)) * batch.switches)
        came_from = batch.previous(batch.groups, UNJUDGED)[entered_at]
        ways = (came_from + 1) * (batch.group_count + 1) + batch.groups + 1
        _, way, counts = np.unique(ways, return_inverse=True, return_counts=True)
        return cls(batch, (batch.groups != UNJUDGED) / counts[way])

    def draw_episodes(self, count: int, rng: np.random.Generator) -> "Pool":
        batch = self.episodes
        weights = np.add.reduceat(self.weights, batch.starts)
        count = min(count, int(np.count_nonzero(weights)))
        chosen = np.zeros(len(weights), dtype=bool)
        chosen[rng.choice(len(weights), count, replace=False, p=weights / weights.sum())] = True
        kept = np.repeat(chosen, batch.lengths)
        columns = batch.observations[kept], batch.actions[kept], batch.groups[kept]
        return Pool.of(SimilarityBatch(*columns, batch.lengths[chosen]))

    def draw_pk(
        self, rows: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
    ) -> np.ndarray:
        """Positions in `rows`, (at most P, K). A quarter enter their group, if any rows do."""
        most_groups, per_group = shape
        groups, weights = self.episodes.groups[rows], self.weights[rows]
        switches = self.episodes.switches[rows]

        def draw(among: np.ndarray, count: int) -> np.ndarray:
            return rng.choice(among, count, p=weights[among] / weights[among].sum())

        chosen = []
        for group in rng.permutation(np.setdiff1d(groups, UNJUDGED))[:most_groups]:
            members = np.flatnonzero(groups == group)
            chosen.append(draw(members, per_group))
            if len(entering := members[switches[members]]):
                chosen[-1][: per_group // 4] = draw(entering, per_group // 4)
        return np.array(chosen, dtype=np.int64).reshape(-1, per_group)


# The K-means task classifier of equation 7.

MAX_POINTS_PER_GROUP = 500


def task_centroids(states: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One centroid per group of a batch: (groups, dimension).

    Groups weigh alike and seed the search, or K-means would split a common task in two sooner
    than give a rare one a cluster.
    """
    members = [states[groups == group] for group in range(groups.max() + 1)]
    means = np.array([points.mean(axis=0) for points in members])
    sample = np.concatenate([rng.choice(points, MAX_POINTS_PER_GROUP) for points in members])
    if len(np.unique(sample, axis=0)) < len(means):
        return means
    # It warns when tasks all but coincide, which the encoder's agreement shows better.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(len(means), init=means, n_init=1).fit(sample).cluster_centers_


class ContrastiveTrainer(Trainer):
    # A cell that first learns only the early switches seldom makes room for the later ones.
    extra_first_batches = 3
    marks_start = True
    draws_per_round: int
    episodes_per_draw: int

    def fit(self, batches: list[SimilarityBatch]) -> GatedCellMemory:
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
        block = GatedCellMemory(self.cell.weights(), unclassified, snaps=False)
        return block.run(self.inputs.encode, self.inputs.batch_rows(episodes), episodes.lengths)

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

    def _classified(self, batch: SimilarityBatch) -> GatedCellMemory:
        """Snapping stops drift, so it is used unless the state holds more than the task."""
        centroids = task_centroids(self.states(batch), batch.groups, self.rng)
        blocks = [
            GatedCellMemory(self.cell.weights(), centroids, snaps=snaps) for snaps in (True, False)
        ]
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
        previous = torch.as_tensor(pool.episodes.previous(self.states(pool.episodes), 0))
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
            state = episodes.previous(self.states(episodes), 0)[at[0]]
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
