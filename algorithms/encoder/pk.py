"""Drawing the paper's PK batches: P groups, and K prefixes from each."""

from dataclasses import dataclass

import numpy as np

from ..experts.batch import UNJUDGED, SimilarityBatch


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
        came_from = batch.before(batch.groups, UNJUDGED)[entered_at]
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
