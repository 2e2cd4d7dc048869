"""Reading a machine straight off batches that never contradict each other.

A machine is a table, (states, symbols), of next states. State START comes before the reset.
"""

from collections.abc import Sequence

import numpy as np

from ..batches import UNJUDGED, SimilarityBatch
from .task_machine import START


def moves_of(batch: SimilarityBatch, symbols: np.ndarray) -> np.ndarray:
    """The distinct rows of (previous, symbol, next), with the groups counted from 1."""
    following, previous = batch.groups + 1, batch.previous(batch.groups, UNJUDGED) + 1
    known = (following > 0) & ((previous > 0) | (batch.times == 0))
    shape = batch.group_count + 1, int(symbols.max()) + 1, batch.group_count + 1
    codes = np.ravel_multi_index((previous[known], symbols[known], following[known]), shape)
    return np.column_stack(np.unravel_index(np.unique(codes), shape))


def merge_states(moves: Sequence[np.ndarray], symbol_count: int) -> np.ndarray | None:
    """The machine behind several batches' moves, or None if there is none.

    One state and symbol lead to one state, which joins groups of different batches. Joining two
    groups of one batch is a contradiction. A symbol that a state never met leaves it as it is.
    """
    joined: list[int] = [START]
    batches_in: list[set[int]] = [set()]
    leads: list[dict[int, int]] = [{}]

    def root(node: int) -> int:
        while joined[node] != node:
            joined[node] = node = joined[joined[node]]
        return node

    for number, some in enumerate(moves):
        nodes = [START, *range(len(joined), len(joined) + some[:, ::2].max(initial=0))]
        joined += nodes[1:]
        batches_in += [{number} for _ in nodes[1:]]
        leads += [{} for _ in nodes[1:]]
        pending = [(nodes[before], symbol, nodes[after]) for before, symbol, after in some.tolist()]
        while pending:
            before, symbol, after = pending.pop()
            kept, other = sorted([root(leads[root(before)].setdefault(symbol, after)), root(after)])
            if kept != other:
                if batches_in[kept] & batches_in[other]:
                    return None
                joined[other] = kept
                batches_in[kept] |= batches_in[other]
                pending += [(kept, *lead) for lead in leads[other].items()]

    state_of = {node: state for state, node in enumerate(sorted({*map(root, joined)}))}
    table = np.indices((len(state_of), symbol_count))[0]
    for node, state in state_of.items():
        table[state, list(leads[node])] = [state_of[root(to)] for to in leads[node].values()]
    opening = table[START][table[START] != START]
    table[START, table[START] == START] = np.bincount(opening, minlength=1).argmax()
    return table
