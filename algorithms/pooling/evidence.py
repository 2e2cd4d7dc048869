"""How well a machine's states explain batches, whatever their groups merge, skip or get wrong."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiled import kernel
from ..experts.batch import UNJUDGED, SimilarityBatch
from .folding import START

_CONCENTRATION = 0.5
"""Of each state's prior over a batch's groups. Below 1, it expects a state to keep to one."""


@dataclass(frozen=True)
class Evidence:
    """Batches laid end to end. Each group of each batch is a column."""

    symbols: np.ndarray
    resets: np.ndarray
    columns: np.ndarray
    """(steps,), or UNJUDGED."""
    edges: np.ndarray
    """(batches + 1,): where each batch's columns begin."""
    weights: np.ndarray
    """(batches,). A run of one group counts once, since a mistake may last as long as a run."""
    surprises: np.ndarray
    """(steps,): 1 where the group changes, less the batch's rate of changes."""

    @classmethod
    def of(cls, batches: Sequence[SimilarityBatch], symbols: Sequence[np.ndarray]) -> "Evidence":
        edges = np.cumsum([0, *(batch.group_count for batch in batches)])
        columns, weights, surprises = [], [], []
        for batch, first in zip(batches, edges, strict=False):
            judged = batch.groups != UNJUDGED
            usual_opening = int(np.bincount(batch.groups[batch.starts] + 1).argmax()) - 1
            previous = batch.before(batch.groups, usual_opening)
            paired = judged & (previous != UNJUDGED)
            changed = paired & (batch.groups != previous)
            rate = changed.sum() / max(paired.sum(), 1)
            columns.append(np.where(judged, batch.groups + first, UNJUDGED))
            weights.append(min(1, rate + len(batch.lengths) / judged.sum()))
            surprises.append(changed - rate * paired)
        return cls(
            np.concatenate(symbols).astype(np.int32),
            np.concatenate([batch.times == 0 for batch in batches]),
            np.concatenate(columns).astype(np.int32),
            edges,
            np.array(weights),
            np.concatenate(surprises),
        )

    def states(self, table: np.ndarray) -> np.ndarray:
        return _run(table, self.symbols, self.resets)

    def fit(self, table: np.ndarray) -> float:
        """The log probability of the groups, given the states."""
        return _fit(table, self.symbols, self.resets, self.columns, self.edges, self.weights)

    def suspects(self, table: np.ndarray) -> np.ndarray:
        """(states, symbols): how far above chance the groups change there, in standard errors."""
        previous = np.where(self.resets, START, np.roll(self.states(table), 1))
        cells = previous * table.shape[1] + self.symbols
        excess = np.bincount(cells, self.surprises, table.size)
        spread = np.sqrt((np.bincount(cells, minlength=table.size) + 1) * self.surprises.var())
        return (excess / (spread + 1e-12)).reshape(table.shape)


@kernel
def _run(table: np.ndarray, symbols: np.ndarray, resets: np.ndarray) -> np.ndarray:
    states, state = np.empty(len(symbols), np.int64), START
    for step in range(len(symbols)):
        states[step] = state = table[START if resets[step] else state, symbols[step]]
    return states


@kernel
def _fit(
    table: np.ndarray,
    symbols: np.ndarray,
    resets: np.ndarray,
    columns: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
) -> float:
    """Each state draws each batch's groups from a multinomial, with a Dirichlet prior."""
    # One more column, the last, takes the unjudged steps.
    counts, state = np.zeros((len(table), edges[-1] + 1), np.int32), START
    for step in range(len(symbols)):
        state = table[START if resets[step] else state, symbols[step]]
        counts[state, columns[step]] += 1
    total = 0.0
    for batch, weight in enumerate(weights):
        prior = _CONCENTRATION / (edges[batch + 1] - edges[batch])
        for row in counts[:, edges[batch] : edges[batch + 1]]:
            for count in row:
                if count:
                    total += math.lgamma(prior + weight * count) - math.lgamma(prior)
            total -= math.lgamma(_CONCENTRATION + weight * row.sum()) - math.lgamma(_CONCENTRATION)
    return total
