"""Exact inference of task machines by state merging, for experts that never contradict themselves.

Each group of each batch starts as a state of its own. A machine is deterministic, so two states
must be the same if one state and symbol lead to both. Merging them joins up the groups of different
batches. If two groups of one batch would have to merge, no machine fits.
"""

from collections.abc import Sequence

import numpy as np

from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from .consistency import count_symbols, skips_by_task
from .task_machine import START, TaskMachine


def infer_machines(
    batches: NamedBatches, symbols: Sequence[np.ndarray], *, with_actions: bool = False
) -> tuple[list[tuple[TaskMachine, list[int]]], list[str]]:
    """Return the distinct machines of the consistent experts, and the names of the other experts.

    Each machine comes with the indices of the batches that it was inferred from. `symbols` has an
    array for each batch, and `with_actions` says whether they include the action.
    """
    symbol_count = count_symbols(symbols)
    pairs = [(batch, own) for (_, batch), own in zip(batches, symbols, strict=True)]
    transitions = [_distinct_transitions(*pair) for pair in pairs]

    def merge(indices: list[int]) -> TaskMachine | None:
        return merge_states([transitions[i] for i in indices], symbol_count, with_actions)

    inferred: list[tuple[TaskMachine, list[int]]] = []
    inconsistent = []
    for name in dict(batches):
        own = [index for index, (sender, _) in enumerate(batches) if sender == name]
        if not all(merge([index]) and not skips_by_task(*pairs[index]) for index in own):
            inconsistent.append(name)
            continue
        # An expert that probes its reward finds tasks as it goes, which outdates its early batches.
        while not (machine := merge(own)):
            own = own[1:]
        for position, (_, others) in enumerate(inferred):
            if shared := merge(others + own):
                inferred[position] = shared, sorted(others + own)
                break
        else:
            inferred.append((machine, own))
    return inferred, inconsistent


def merge_states(
    transitions: Sequence[np.ndarray], symbol_count: int, with_actions: bool = False
) -> TaskMachine | None:
    """Return the machine behind several batches, or None if they contradict each other.

    Each batch gives rows of (previous, symbol, next), in which 0 is START and its groups count
    from 1. A symbol that never occurred in a state leaves that state as it is.
    """
    # A union-find forest, with a node for each group of each batch.
    parent: list[int] = [START]
    batches_in: list[set[int]] = [set()]
    edges: list[dict[int, int]] = [{}]

    def root(node: int) -> int:
        while parent[node] != node:
            parent[node] = node = parent[parent[node]]
        return node

    for batch, rows in enumerate(transitions):
        nodes = [START, *range(len(parent), len(parent) + rows[:, ::2].max(initial=0))]
        parent += nodes[1:]
        batches_in += [{batch} for _ in nodes[1:]]
        edges += [{} for _ in nodes[1:]]
        pending = [(nodes[before], symbol, nodes[after]) for before, symbol, after in rows.tolist()]
        while pending:
            before, symbol, after = pending.pop()
            kept, other = sorted([root(edges[root(before)].setdefault(symbol, after)), root(after)])
            if kept != other:
                if batches_in[kept] & batches_in[other]:
                    return None
                parent[other] = kept
                batches_in[kept] |= batches_in[other]
                pending += [(kept, *edge) for edge in edges[other].items()]

    state_of = {node: state for state, node in enumerate(sorted({*map(root, parent)}))}
    table = np.indices((len(state_of), symbol_count))[0]
    for node, state in state_of.items():
        table[state, list(edges[node])] = [state_of[root(end)] for end in edges[node].values()]
    # A symbol that never began an episode leads to the commonest first task.
    first_tasks = table[START][table[START] != START]
    table[START, table[START] == START] = np.bincount(first_tasks, minlength=1).argmax()
    return TaskMachine(table, with_actions)


def _distinct_transitions(batch: SimilarityBatch, symbols: np.ndarray) -> np.ndarray:
    """Return the batch's distinct rows of (previous, symbol, next), for `merge_states`."""
    following, previous = batch.groups + 1, batch.previous(batch.groups, UNJUDGED) + 1
    known = (following > 0) & ((previous > 0) | (batch.times == 0))
    shape = batch.group_count + 1, int(symbols.max()) + 1, batch.group_count + 1
    flat = np.ravel_multi_index((previous[known], symbols[known], following[known]), shape)
    return np.column_stack(np.unravel_index(np.unique(flat), shape))
