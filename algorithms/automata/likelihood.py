"""The likelihood of imperfect batches under a task machine, and Viterbi training on it.

The model is Dirichlet-multinomial. Each state draws each batch's groups from a distribution of its
own, which is integrated out. So an expert that merges tasks or makes mistakes needs no special
case.

Viterbi training finds each step's task where symbols mark the switches only roughly. With regions
as symbols, a machine may switch a few steps early or late. So it only initialises a hidden Markov
model, whose transitions depend on the symbol and whose emissions are the labels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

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
        all_symbols, all_labels = (np.concatenate(a).astype(np.int32) for a in (symbols, labels))
        resets = np.concatenate([batch.times == 0 for batch in batches])
        changes = np.concatenate(excess_changes)
        return cls(all_symbols, resets, all_labels, label_starts, np.array(weights), changes)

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


_PASSES = 5
_MIN_SHARE_DISTINGUISHED = 0.1
_UNKNOWN_SWITCH_WEIGHT = 1e-6
"""The prior weight of a switch that the machine does not have at any symbol."""


def smoothed_states(evidence: Evidence, machine: TaskMachine) -> np.ndarray:
    """Return the most likely state after each step: (steps,).

    A step whose own label disagrees is UNJUDGED, since that may shift a switch by a step.
    """
    count, symbol_count = machine.table.shape
    state_pairs = np.stack([np.indices(machine.table.shape)[0].ravel(), machine.table.ravel()])
    states = evidence.states(machine)
    for passes_done in range(_PASSES):
        if passes_done:
            merged = _merge_duplicates(evidence, _label_counts(evidence, states, count))
            states, state_pairs = merged[states], merged[state_pairs]

        prior = np.full((count, count), _UNKNOWN_SWITCH_WEIGHT)
        prior[*state_pairs] = 1
        prior[:, np.bincount(states, minlength=count) == 0] = 0
        previous = np.where(evidence.resets, START, np.roll(states, 1))
        transitions = np.zeros((symbol_count, count, count))
        np.add.at(transitions, (evidence.symbols, previous, states), 1)
        transitions += prior * (0.002 * transitions.sum(axis=2, keepdims=True) + 0.05)

        emissions = _label_counts(evidence, states, count)
        for first, end in pairwise(evidence.label_starts):
            # Sharpened, or states that the machine's rough timing has blurred would stay so.
            sharpened = _normalised(emissions[first:end] + 1e-3, axis=0) ** 1.5
            emissions[first:end] = _normalised(sharpened + 1e-4, axis=0)
        emissions[UNJUDGED] = 1

        logs = np.log(_normalised(transitions, axis=2) + 1e-300), np.log(emissions)
        states = _viterbi(*logs, evidence.symbols, evidence.resets, evidence.labels)
    return np.where(emissions[evidence.labels, states] > 0.5, states, UNJUDGED)


def _label_counts(evidence: Evidence, states: np.ndarray, state_count: int) -> np.ndarray:
    """Count each label in each state: (labels + 1, states). The last row is for unjudged steps."""
    counts = np.zeros((evidence.label_starts[-1] + 1, state_count))
    np.add.at(counts, (evidence.labels, states), 1)
    return counts


def _merge_duplicates(evidence: Evidence, label_counts: np.ndarray) -> np.ndarray:
    """Map each state to the first one that the batches seldom distinguish from it: (states,).

    Rough symbols invite such duplicates, which stand for a switch that has perhaps been made.
    """
    differing = compared = np.zeros((label_counts.shape[1],) * 2)
    for first, end in pairwise(evidence.label_starts):
        steps, group = label_counts[first:end].sum(axis=0), label_counts[first:end].argmax(axis=0)
        weight = np.minimum.outer(steps, steps)
        differing, compared = differing + weight * (group[:, None] != group), compared + weight
    are_alike = differing < _MIN_SHARE_DISTINGUISHED * compared
    return (are_alike | np.eye(len(are_alike), dtype=bool)).argmax(axis=1)


def _normalised(counts: np.ndarray, axis: int) -> np.ndarray:
    return counts / counts.sum(axis=axis, keepdims=True)


@kernel
def _viterbi(
    log_transitions: np.ndarray,
    log_emissions: np.ndarray,
    symbols: np.ndarray,
    resets: np.ndarray,
    labels: np.ndarray,
) -> np.ndarray:
    """Decode the states. Transitions are (symbols, from, to), and emissions (labels, states)."""
    count = log_transitions.shape[1]
    came_from = np.zeros((len(symbols), count), np.int8)
    scores = np.zeros(count)
    for step in range(len(symbols)):
        earlier, scores = scores, np.full(count, -np.inf)
        for before in range(count):
            source = START if resets[step] else before
            for after in range(count):
                score = earlier[before] + log_transitions[symbols[step], source, after]
                if score > scores[after]:
                    scores[after], came_from[step, after] = score, before
        scores += log_emissions[labels[step]]
    states, state = np.empty(len(symbols), np.int64), scores.argmax()
    for step in range(len(symbols) - 1, -1, -1):
        states[step], state = state, came_from[step, state]
    return states
