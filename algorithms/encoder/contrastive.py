"""The paper's two trainers, `triplet` and `em`, which minimise a triplet loss.

They train on *PK batches*: P groups of one similarity batch, and K episode prefixes from each. The
loss draws the embeddings of one group together, and pushes groups apart. K-means then gives the
centroids that classify tasks. The trainers differ in how far back the gradient flows.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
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
from .gated_cell import GatedCellMemory, nearest_centroid
from .trainer import Trainer
from .triplet_loss import Annealing, triplet_loss

KMEANS_POINTS_PER_GROUP = 500


class ContrastiveTrainer(Trainer):
    """Draws episodes, has a subclass embed PK batches of them, and descends the triplet loss."""

    # A cell that first learns only the early switches seldom makes room for the later ones.
    extra_first_batches = 3
    marks_start = True
    draws_per_round: int
    episodes_per_draw: int
    switch_share: float
    """The share of each group's prefixes that end on a switch into it."""

    def fit(self, batches: list[SimilarityBatch]) -> GatedCellMemory:
        samplers = [PrefixSampler.of(batch) for batch in batches if batch.group_count > 1]
        sizes = np.array([len(sampler.weights) for sampler in samplers])
        has_trained = False
        for draw in range(self.draws_per_round):
            sampler = samplers[self.rng.choice(len(samplers), p=sizes / sizes.sum())]
            drawn = sampler.draw_episodes(self.episodes_per_draw, self.rng)
            for embeddings, penalty in self.embed(drawn):
                if len(embeddings) > 1:
                    self._update(embeddings, penalty, draw / self.draws_per_round)
                    has_trained = True
        if not has_trained:
            raise WayfoldError("No PK batch held two groups. Judge more steps of each episode.")
        richest = max(batches, key=lambda batch: (batch.group_count, len(batch.groups)))
        return self._fit_classifier(richest)

    @abstractmethod
    def embed(self, sampler: "PrefixSampler") -> Iterator[tuple[Tensor, Tensor | float]]:
        """Yield PK batches of embeddings, (P, K, dimension), each with a term to add to its loss.

        The cell is updated after each.
        """

    def states(self, batch: SimilarityBatch) -> np.ndarray:
        """Return the embedding after each step, (steps, dimension), without gradients."""
        return self.memory().run(self.inputs.encode, self.inputs.batch_rows(batch), batch.lengths)

    def memory(self) -> GatedCellMemory:
        """Return the cell as it is now, in NumPy and with no classifier."""
        return GatedCellMemory(self.cell.weights(), np.zeros((1, self.options.dimension)))

    def draw_pk(self, sampler: "PrefixSampler", steps: np.ndarray) -> np.ndarray:
        shape = self.options.groups_per_batch, self.options.prefixes_per_group
        return sampler.draw_pk(steps, shape, self.switch_share, self.rng)

    def may_anneal(self, embeddings: Tensor) -> bool:
        """Return whether this PK batch counts towards raising `p_hard`."""
        return True

    @cached_property
    def _annealing(self) -> Annealing:
        return Annealing(self.options.p_hard)

    def _update(self, embeddings: Tensor, penalty: Tensor | float, progress: float) -> None:
        p_hard = self._annealing.p_hard
        result = triplet_loss(embeddings, margin=self.options.margin, p_hard=p_hard, rng=self.rng)
        if self.may_anneal(embeddings):
            self._annealing.observe(*result.hardest)
        metrics = {"positive": result.positive, "negative": result.negative, "p_hard": p_hard}
        self.gradient_step(result.loss + penalty, progress, **metrics)

    def _fit_classifier(self, batch: SimilarityBatch) -> GatedCellMemory:
        """Return the block. It snaps, to stop drift, unless the state holds more than the task."""
        weights = self.cell.weights()
        centroids = task_centroids(self.states(batch), batch.groups, self.rng)
        blocks = [GatedCellMemory(weights, centroids, snaps=snaps) for snaps in (True, False)]
        scores = [batch_agreement(Encoder(self.inputs, [b]), batch).balanced for b in blocks]
        return blocks[np.argmax(scores)]


class TripletTrainer(ContrastiveTrainer):
    """Equation 9: gradients flow back through time, within a window of each episode.

    A window starts from the state that the cell reaches there. Short windows teach switches as well
    as long ones, at a third of the cost. The long ones teach the cell to remember.
    """

    draws_per_round, episodes_per_draw, switch_share = 200, 32, 0.25
    SHORT_WINDOW, LONG_WINDOW, LONG_SHARE = 32, 128, 0.25

    def embed(self, sampler: "PrefixSampler") -> Iterator[tuple[Tensor, Tensor | float]]:
        batch = sampler.batch
        longest = self.LONG_WINDOW if self.rng.random() < self.LONG_SHARE else self.SHORT_WINDOW
        window = min(int(batch.lengths.max()), longest)
        times = self._window_starts(batch, window) + np.arange(window)[:, None]
        steps = batch.starts + np.minimum(times, batch.lengths - 1)  # (window, episodes)
        state = np.zeros((len(batch.lengths), self.options.dimension), dtype=np.float32)
        if times[0].any():
            state = batch.previous(self.states(batch), 0)[steps[0]]
        features = self.features(self.inputs.batch_rows(batch)[steps])
        in_episode = times < batch.lengths
        states = self.cell.unroll(features, torch.as_tensor(state))[torch.as_tensor(in_episode)]
        yield states[torch.as_tensor(self.draw_pk(sampler, steps[in_episode]))], 0.0

    def _window_starts(self, batch: SimilarityBatch, window: int) -> np.ndarray:
        """Place each episode's window over a random switch, since little is learned elsewhere."""
        ranks = batch.switches + self.rng.random(len(batch.groups))
        switch_times = np.array([part.argmax() for part in np.split(ranks, batch.starts[1:])])
        starts = switch_times - self.rng.integers(window, size=len(switch_times))
        return starts.clip(0, np.maximum(batch.lengths - window, 0))


class EmTrainer(ContrastiveTrainer):
    """Equation 10: the E step fixes each previous state, so gradients pass through one step.

    Two things keep it from getting stuck. The E step corrects states that stray, as
    `corrected_states` explains. The M step penalises saturation, since a gate that has shut fully
    where the task should switch gets no gradient, and would never open again.
    """

    # Two groups that have merged differ only in the steps that enter them, so those weigh more.
    draws_per_round, episodes_per_draw, switch_share = 100, 64, 0.5
    M_STEPS = 5
    SATURATION_WEIGHT = 0.1

    def embed(self, sampler: "PrefixSampler") -> Iterator[tuple[Tensor, Tensor | float]]:
        batch, memory = sampler.batch, self.memory()
        rows = self.inputs.batch_rows(batch)

        def update(steps: np.ndarray, states: np.ndarray) -> np.ndarray:
            return memory.update(self.inputs.encode(rows[steps]), states)

        states = corrected_states(update, batch, self.options.dimension)
        previous = torch.as_tensor(batch.previous(states, 0))
        for _ in range(self.M_STEPS):
            chosen = self.draw_pk(sampler, np.arange(len(rows)))
            embeddings, saturation = self.cell.forward_with_saturation(
                self.features(rows[chosen]), previous[chosen], with_gate=True
            )
            yield embeddings, self.SATURATION_WEIGHT * saturation.mean()

    def may_anneal(self, embeddings: Tensor) -> bool:
        """Wait until all groups are a margin apart, as hard triplets keep merged ones together."""
        return bool(torch.pdist(embeddings.detach().mean(dim=1)).min() > self.options.margin)


def corrected_states(
    update: Callable[[np.ndarray, np.ndarray], np.ndarray], batch: SimilarityBatch, dimension: int
) -> np.ndarray:
    """Run a recurrence over the batch, and put each state that strays back at its group's mean.

    A state strays when it is nearer to the mean of another group. Left there, it would mislead
    every later step of its episode, and one-step gradients cannot reach back to the cause. So the
    cell trains on stretches that lengthen as it learns, until they are whole episodes.

    `update` maps the batch's row numbers and the states before them to the states after them. The
    means are over the steps so far. Returns the state after each row: (steps, dimension).
    """
    states = np.zeros((len(batch.groups), dimension), dtype=np.float32)
    sums, counts = np.zeros((batch.group_count, dimension)), np.zeros(batch.group_count)
    starts = batch.starts
    for time in range(batch.lengths.max()):
        steps = starts[batch.lengths > time] + time
        states[steps] = update(steps, states[steps - (time > 0)])  # A reset starts from zeros.
        judged = steps[batch.groups[steps] != UNJUDGED]
        np.add.at(sums, batch.groups[judged], states[judged])
        np.add.at(counts, batch.groups[judged], 1)
        if len(judged):
            seen, means = np.flatnonzero(counts), sums / counts.clip(1)[:, None]
            nearest = seen[nearest_centroid(states[judged], means[seen])]
            strays = judged[nearest != batch.groups[judged]]
            states[strays] = means[batch.groups[strays]]
    return states


@dataclass(frozen=True)
class PrefixSampler:
    """Draws from a batch so that every way into a group, from any other, has the same weight.

    Otherwise a task would be learned only from its commonest entrance, such as the reset.
    """

    batch: SimilarityBatch
    weights: np.ndarray
    """(steps,), and 0 for a step that was not judged."""

    @classmethod
    def of(cls, batch: SimilarityBatch) -> "PrefixSampler":
        entered_at = np.maximum.accumulate(np.arange(len(batch.groups)) * batch.switches)
        came_from = batch.previous(batch.groups, UNJUDGED)[entered_at]
        entrances = (came_from + 1) * (batch.group_count + 1) + batch.groups + 1
        _, entrance, counts = np.unique(entrances, return_inverse=True, return_counts=True)
        return cls(batch, (batch.groups != UNJUDGED) / counts[entrance])

    def draw_episodes(self, count: int, rng: np.random.Generator) -> "PrefixSampler":
        """Return a sampler over at most `count` of the episodes."""
        weights = np.add.reduceat(self.weights, self.batch.starts)
        count = min(count, int(np.count_nonzero(weights)))
        chosen = np.zeros(len(weights), dtype=bool)
        chosen[rng.choice(len(weights), count, replace=False, p=weights / weights.sum())] = True
        return PrefixSampler.of(self.batch.select_episodes(chosen))

    def draw_pk(
        self,
        steps: np.ndarray,
        shape: tuple[int, int],
        switch_share: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return positions in `steps`, (at most P, K), of which `switch_share` are switches."""
        max_groups, per_group = shape
        switch_count = int(switch_share * per_group)
        groups, weights = self.batch.groups[steps], self.weights[steps]
        switches = self.batch.switches[steps]

        def draw(among: np.ndarray, count: int) -> np.ndarray:
            return rng.choice(among, count, p=weights[among] / weights[among].sum())

        chosen = []
        for group in rng.permutation(np.setdiff1d(groups, UNJUDGED))[:max_groups]:
            members = np.flatnonzero(groups == group)
            chosen.append(draw(members, per_group))
            if len(entering := members[switches[members]]):
                chosen[-1][:switch_count] = draw(entering, switch_count)
        return np.array(chosen, dtype=np.int64).reshape(-1, per_group)


def task_centroids(states: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fit the K-means classifier of equation 7, with one centroid per group: (groups, dimension).

    The groups are sampled equally, and their means start the search. Otherwise K-means would
    sooner split a common task in two than give a rare one a cluster.
    """
    members = [states[groups == group] for group in range(groups.max() + 1)]
    means = np.array([points.mean(axis=0) for points in members])
    sample = np.concatenate([rng.choice(points, KMEANS_POINTS_PER_GROUP) for points in members])
    if len(np.unique(sample, axis=0)) < len(means):
        return means
    # It warns when tasks all but coincide, which the encoder's agreement shows better.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return KMeans(len(means), init=means, n_init=1).fit(sample).cluster_centers_
