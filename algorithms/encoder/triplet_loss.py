"""The relaxed batch-hard triplet loss of equations 9, 12 and 13, and its annealing (appendix A).

A triplet is an anchor, a *positive* from the anchor's group and a *negative* from another group.
The hardest positive is the farthest one, and the hardest negative is the nearest one.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus


@dataclass(frozen=True)
class TripletLoss:
    """The loss of one PK batch, with the distances behind it."""

    loss: Tensor
    positive: float
    """The mean distance from an anchor to its positive."""
    negative: float
    """The mean distance from an anchor to its negative."""
    hardest: tuple[float, float]
    """Those two means as they would be if every anchor took its hardest pair."""


def triplet_loss(
    embeddings: Tensor, *, margin: float, p_hard: float, rng: np.random.Generator
) -> TripletLoss:
    """Average softplus(margin + distance to positive - distance to negative) over all anchors.

    `embeddings` is a PK batch, (P groups, K prefixes, dimension).
    An anchor takes its hardest pair with probability `p_hard`, and else a random one.
    """
    group_count, per_group, _ = embeddings.shape
    if group_count < 2 or per_group < 2:
        raise ValueError(f"A {group_count} x {per_group} batch holds no triplet.")
    points = embeddings.flatten(0, 1)
    anchors = np.arange(len(points))
    group_starts = anchors - anchors % per_group
    # Random cyclic offsets, within the anchor's group and then past its end.
    any_positive = group_starts + (anchors + rng.integers(1, per_group, len(points))) % per_group
    any_negative = (group_starts + rng.integers(per_group, len(points), len(points))) % len(points)
    with torch.no_grad():
        farthest = torch.cdist(embeddings, embeddings).flatten(0, 1).max(dim=1)
        distances = torch.cdist(points, points)
        own_group = distances.view(group_count, per_group, group_count, per_group).diagonal(0, 0, 2)
        own_group.fill_(torch.inf)
        nearest = distances.min(dim=1)
    hard = rng.random(len(points)) < p_hard
    positives = np.where(hard, group_starts + farthest.indices.numpy(force=True), any_positive)
    negatives = np.where(hard, nearest.indices.numpy(force=True), any_negative)
    positive = torch.linalg.vector_norm(points - points[positives], dim=1)
    negative = torch.linalg.vector_norm(points - points[negatives], dim=1)
    loss = softplus(margin + positive - negative).mean()
    hardest = farthest.values.mean().item(), nearest.values.mean().item()
    return TripletLoss(loss, positive.mean().item(), negative.mean().item(), hardest)


class Annealing:
    """Raises `p_hard` once a whole window of batches has kept positives nearer than negatives."""

    def __init__(self, p_hard: float, *, window: int = 50, rise: float = 0.05) -> None:
        self.p_hard = p_hard
        self._rise = rise
        self._means: deque[tuple[float, float]] = deque(maxlen=window)

    def observe(self, positive: float, negative: float) -> None:
        """Take one batch's mean distances to the hardest positive and the hardest negative.

        Means over random pairs pass long before hard triplets help, which then undo the learning.
        """
        self._means.append((positive, negative))
        positives, negatives = zip(*self._means, strict=True)
        if len(self._means) == self._means.maxlen and max(positives) < min(negatives):
            self.p_hard = min(1.0, self.p_hard + self._rise)
            self._means.clear()

    def state(self) -> tuple[float, list[tuple[float, float]]]:
        """Return what `restore` needs, for a checkpoint."""
        return self.p_hard, [*self._means]

    def restore(self, state: tuple[float, list[tuple[float, float]]]) -> None:
        self.p_hard, self._means = state[0], deque(state[1], self._means.maxlen)
