"""The likelihood of imperfect batches under a task machine: a Dirichlet-multinomial model.

Each state draws each batch's groups from a distribution of its own, which is integrated out. So an
expert that merges tasks or makes mistakes needs no special case.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..batches import UNJUDGED, SimilarityBatch
from ..kernels import kernel
from .task_machine import START, TaskMachine

_CONCENTRATION = 0.5
"""The total of each Dirichlet prior. Below 1, it expects a state to keep to one group."""


@dataclass(frozen=True)
class Evidence:
    """Concatenated batches, prepared for scoring many machines.

    Group numbers mean nothing across batches, so each group of each batch gets its own *label*.
    """

    symbols: np.ndarray
    """(steps,)."""
    resets: np.ndarray
    """(steps,): whether the step begins an episode."""
    labels: np.ndarray
    """(steps,): from 0, or UNJUDGED."""
    label_starts: np.ndarray
    """(batches + 1,): each batch's first label, and then the number of labels."""
    weights: np.ndarray
    """(batches,): the weight of a step. A run of one group counts once, as a mistake may last."""
    excess_changes: np.ndarray
    """(steps,): 1 where the group changes and otherwise 0, less the batch's rate of changes."""

    @classmethod
    def of(cls, batches: Sequence[SimilarityBatch], symbols: Sequence[np.ndarray]) -> "Evidence":
        label_starts = np.cumsum([0, *(batch.group_count for batch in batches)])
        labels, weights, excess_changes = [], [], []
        for batch, first_label in zip(batches, label_starts, strict=False):
            judged = batch.groups != UNJUDGED
            usual_first_group = int(np.bincount(batch.groups[batch.starts] + 1).argmax()) - 1
            previous = batch.previous(batch.groups, usual_first_group)
            both_judged = judged & (previous != UNJUDGED)
            changed = both_judged & (batch.groups != previous)
            rate = changed.sum() / max(both_judged.sum(), 1)
            labels.append(np.where(judged, batch.groups + first_label, UNJUDGED))
            weights.append(min(1, rate + len(batch.lengths) / judged.sum()))
            excess_changes.append(changed - rate * both_judged)
        return cls(
            np.concatenate(symbols).astype(np.int32),
            np.concatenate([batch.times == 0 for batch in batches]),
            np.concatenate(labels).astype(np.int32),
            label_starts,
            np.array(weights),
            np.concatenate(excess_changes),
        )

    def states(self, machine: TaskMachine) -> np.ndarray:
        """Return the machine's state after each step: (steps,)."""
        return _run_machine(machine.table, self.symbols, self.resets)

    def log_likelihood(self, machine: TaskMachine) -> float:
        """Return the log probability of the labels, given the machine's states."""
        steps = self.symbols, self.resets, self.labels
        return _log_likelihood(machine.table, *steps, self.label_starts, self.weights)

    def change_z_scores(self, machine: TaskMachine) -> np.ndarray:
        """Return how far above chance the group changes at each transition: (states, symbols)."""
        table = machine.table
        previous = np.where(self.resets, START, np.roll(self.states(machine), 1))
        transitions = previous * table.shape[1] + self.symbols
        excess = np.bincount(transitions, self.excess_changes, table.size)
        variance = (np.bincount(transitions, minlength=table.size) + 1) * self.excess_changes.var()
        return (excess / (np.sqrt(variance) + 1e-12)).reshape(table.shape)


@kernel
def _run_machine(table: np.ndarray, symbols: np.ndarray, resets: np.ndarray) -> np.ndarray:
    states, state = np.empty(len(symbols), np.int64), START
    for step in range(len(symbols)):
        states[step] = state = table[START if resets[step] else state, symbols[step]]
    return states


@kernel
def _log_likelihood(
    table: np.ndarray,
    symbols: np.ndarray,
    resets: np.ndarray,
    labels: np.ndarray,
    label_starts: np.ndarray,
    weights: np.ndarray,
) -> float:
    # One more column, the last, takes the unjudged steps.
    counts, state = np.zeros((len(table), label_starts[-1] + 1), np.int32), START
    for step in range(len(symbols)):
        state = table[START if resets[step] else state, symbols[step]]
        counts[state, labels[step]] += 1
    total = 0.0
    for batch, weight in enumerate(weights):
        prior = _CONCENTRATION / (label_starts[batch + 1] - label_starts[batch])
        for row in counts[:, label_starts[batch] : label_starts[batch + 1]]:
            for count in row:
                if count:
                    total += math.lgamma(prior + weight * count) - math.lgamma(prior)
            total -= math.lgamma(_CONCENTRATION + weight * row.sum()) - math.lgamma(_CONCENTRATION)
    return total
