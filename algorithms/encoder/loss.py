"""The relaxed batch-hard triplet loss of equations 9, 12 and 13."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus


@dataclass(frozen=True)
class TripletLoss:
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
    """The mean over a PK batch, (P, K, dimension), of softplus(margin + positive - negative).

    An anchor takes its hardest pair with probability `p_hard`, and else a random one.
    """
    group_count, per_group, _ = embeddings.shape
    if group_count < 2 or per_group < 2:
        raise ValueError(f"A {group_count} x {per_group} batch holds no triplet.")
    points = embeddings.flatten(0, 1)
    groups = torch.arange(group_count).repeat_interleave(per_group)
    same = groups[:, None] == groups
    with torch.no_grad():
        hard = torch.from_numpy(rng.random((len(points), 1)) < p_hard)
        chance = torch.from_numpy(rng.random(same.shape, dtype=np.float32))
        distances = torch.cdist(points, points)
        farthest = distances.masked_fill(~same, 0).amax(dim=1).mean().item()
        nearest = distances.masked_fill(same, torch.inf).amin(dim=1).mean().item()
        ranks = torch.where(hard, distances, chance).fill_diagonal_(-1)
        positives = ranks.masked_fill(~same, -torch.inf).argmax(dim=1)
        negatives = ranks.masked_fill(same, torch.inf).argmin(dim=1)
    positive = torch.linalg.vector_norm(points - points[positives], dim=1)
    negative = torch.linalg.vector_norm(points - points[negatives], dim=1)
    loss = softplus(margin + positive - negative).mean()
    return TripletLoss(loss, positive.mean().item(), negative.mean().item(), (farthest, nearest))
