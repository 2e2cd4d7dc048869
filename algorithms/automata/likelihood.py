"""Each step's state where symbols only roughly mark the switches, so groups must time them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ..batches import UNJUDGED, SimilarityBatch
from ..kernels import kernel
from .state_merging import START

# How well a machine's states explain batches, whatever their groups merge, skip or get wrong.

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
            previous = batch.previous(batch.groups, usual_opening)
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


_PASSES = 5
_LEAST_APART = 0.1
_STRAY = 1e-6
"""The weight of a switch that the machine does not have at any symbol."""


def smoothed_states(evidence: Evidence, table: np.ndarray) -> np.ndarray:
    """Viterbi training of a hidden Markov model on the machine's states and switches.

    A step whose own group disagrees is UNJUDGED, since that may shift a switch by a step.
    """
    count, symbols = table.shape
    switches = np.stack([np.indices(table.shape)[0].ravel(), table.ravel()])
    states = evidence.states(table)
    for done in range(_PASSES):
        if done:
            twin = _twins(_shown(evidence, states, count), evidence.edges)
            states, switches = twin[states], twin[switches]
        possible = np.full((count, count), _STRAY)
        possible[*switches] = 1
        possible[:, np.bincount(states, minlength=count) == 0] = 0
        previous = np.where(evidence.resets, START, np.roll(states, 1))
        moves = np.zeros((symbols, count, count))
        np.add.at(moves, (evidence.symbols, previous, states), 1)
        moves += possible * (0.002 * moves.sum(axis=2, keepdims=True) + 0.05)
        shown = _shown(evidence, states, count)
        for first, end in pairwise(evidence.edges):
            # Sharpened, or states that the rough run has blurred would stay so.
            shown[first:end] = _shares(_shares(shown[first:end] + 1e-3, 0) ** 1.5 + 1e-4, 0)
        shown[UNJUDGED] = 1
        log_moves = np.log(_shares(moves, 2) + 1e-300)
        states = _viterbi(
            log_moves, np.log(shown), evidence.symbols, evidence.resets, evidence.columns
        )
    return np.where(shown[evidence.columns, states] > 0.5, states, UNJUDGED)


def _shown(evidence: Evidence, states: np.ndarray, count: int) -> np.ndarray:
    """(columns + 1, states): how often they came together. The last row is for unjudged steps."""
    counts = np.zeros((evidence.edges[-1] + 1, count))
    np.add.at(counts, (evidence.columns, states), 1)
    return counts


def _twins(shown: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each state, the first that the batches seldom tell from it.

    Rough symbols invite such states: they stand for a switch that has perhaps been made.
    """
    apart = together = np.zeros((shown.shape[1],) * 2)
    for first, end in pairwise(edges):
        steps, group = shown[first:end].sum(axis=0), shown[first:end].argmax(axis=0)
        both = np.minimum.outer(steps, steps)
        apart, together = apart + both * (group[:, None] != group), together + both
    return ((apart < _LEAST_APART * together) | np.eye(len(apart), dtype=bool)).argmax(axis=1)


def _shares(counts: np.ndarray, axis: int) -> np.ndarray:
    return counts / counts.sum(axis=axis, keepdims=True)


@kernel
def _viterbi(
    moves: np.ndarray,
    shown: np.ndarray,
    symbols: np.ndarray,
    resets: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Log probabilities: `moves` is (symbols, from, to), and `shown` is (columns, states)."""
    count = moves.shape[1]
    came_from = np.zeros((len(symbols), count), np.int8)
    scores = np.zeros(count)
    for step in range(len(symbols)):
        earlier, scores = scores, np.full(count, -np.inf)
        for before in range(count):
            for after in range(count):
                score = (
                    earlier[before] + moves[symbols[step], START if resets[step] else before, after]
                )
                if score > scores[after]:
                    scores[after], came_from[step, after] = score, before
        scores += shown[columns[step]]
    states, state = np.empty(len(symbols), np.int64), scores.argmax()
    for step in range(len(symbols) - 1, -1, -1):
        states[step], state = state, came_from[step, state]
    return states
