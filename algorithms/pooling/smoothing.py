"""Each step's state where symbols only roughly mark the switches, so groups must time them."""

import numpy as np

from ..compiled import kernel
from ..experts.batch import UNJUDGED
from .evidence import Evidence
from .folding import START

_PASSES = 4
_STRAY = 1e-6
"""The weight of a switch that the machine does not have at any symbol."""


def smoothed_states(evidence: Evidence, table: np.ndarray) -> np.ndarray:
    """Viterbi training of a hidden Markov model on the machine's states and switches.

    A step whose own group disagrees is UNJUDGED, since that may shift a switch by a step.
    """
    count, symbols = table.shape
    possible = np.full((count, count), _STRAY)
    possible[np.arange(count)[:, None], table] = 1
    possible[:, START] = 0
    states = evidence.states(table)
    for _ in range(_PASSES):
        previous = np.where(evidence.resets, START, np.roll(states, 1))
        moves = np.zeros((symbols, count, count))
        np.add.at(moves, (evidence.symbols, previous, states), 1)
        moves += possible * (0.002 * moves.sum(axis=2, keepdims=True) + 0.05)
        shown = np.zeros((evidence.edges[-1] + 1, count))
        np.add.at(shown, (evidence.columns, states), 1)
        for first, end in zip(evidence.edges, evidence.edges[1:], strict=False):
            # Sharpened, or states that the rough run has blurred would stay so.
            shown[first:end] = _shares(_shares(shown[first:end] + 1e-3, 0) ** 1.5 + 1e-4, 0)
        shown[UNJUDGED] = 1
        log_moves = np.log(_shares(moves, 2) + 1e-300)
        states = _viterbi(
            log_moves, np.log(shown), evidence.symbols, evidence.resets, evidence.columns
        )
    return np.where(shown[evidence.columns, states] > 0.5, states, UNJUDGED)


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
