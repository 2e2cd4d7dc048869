"""Drawing the paper's PK batches: P groups, and K prefixes from each."""

import numpy as np

from ..experts.batch import UNJUDGED, SimilarityBatch


def draw_episodes(batch: SimilarityBatch, count: int, rng: np.random.Generator) -> SimilarityBatch:
    """Up to `count` episodes. Groups take turns to pick one, so that rare groups are there."""
    episode_of = np.repeat(np.arange(len(batch.lengths)), batch.lengths)
    turns = np.resize(rng.permutation(batch.group_count), max(count, 2))
    chosen = np.concatenate(
        [
            rng.choice(episode_of[batch.groups == group], times)
            for group, times in zip(*np.unique(turns, return_counts=True), strict=True)
        ]
    )
    kept = np.isin(episode_of, chosen)
    lengths = batch.lengths[np.unique(chosen)]
    return SimilarityBatch(
        batch.observations[kept], batch.actions[kept], batch.groups[kept], lengths
    )


def draw_pk(
    groups: np.ndarray, switches: np.ndarray, shape: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Row numbers, (at most P, K). A quarter are rows that enter the group, if there are any."""
    most_groups, per_group = shape
    chosen = []
    for group in rng.permutation(np.setdiff1d(groups, UNJUDGED))[:most_groups]:
        members = np.flatnonzero(groups == group)
        drawn = rng.choice(members, per_group)
        if len(entering := members[switches[members]]):
            drawn[: per_group // 4] = rng.choice(entering, per_group // 4)
        chosen.append(drawn)
    return np.array(chosen)
