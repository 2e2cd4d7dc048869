"""Each step's state where symbols only roughly mark the switches, so groups must time them."""

from itertools import pairwise

import numpy as np

from ..compiled import kernel
from ..experts.batch import UNJUDGED
from .evidence import Evidence
from .folding import START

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
