"""The model written out plainly, node by node. It shares no code with the kernels."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

ANY = None


class PlainModel:
    """A node is (kind, level, cells from the latest back, state)."""

    def __init__(self, n_cells, n_states, state_concentration, outcome_concentration):
        self.n_cells, self.n_states = n_cells, n_states
        self.state_concentration = state_concentration
        self.outcome_concentration = outcome_concentration
        self.order = len(outcome_concentration) - 1
        self.counts = Counter()

    def state_node(self, cells, before):
        return "state", 3, self._recent(cells, 2), before

    def outcome_node(self, cells, state):
        return "outcome", self.order, self._recent(cells, self.order), state

    def parents(self, node):
        """Each parent's concentration, node (None: uniform), and bit in a route."""
        kind, level, cells, state = node
        if kind == "state":
            parent = (kind, level - 1, cells[: level - 1], ANY) if level else None
            return [(self.state_concentration[level], parent, level)]
        shorter = (kind, level - 1, cells[:-1], state) if level else None
        toward = self.outcome_concentration[level]
        if state is ANY:
            return [(toward[2], shorter, 3 * level + 2)]
        return [(toward[0], shorter, 3 * level), (toward[1], (*node[:3], ANY), 3 * level + 1)]

    def size(self, node):
        return self.n_states if node[0] == "state" else self.n_cells + 1

    def count(self, sequences, seating):
        for at, step in enumerate(sequences.steps):
            cells, state = sequences.cells[at - step : at + 1].tolist(), int(seating.states[at])
            before = int(seating.states[at - 1]) if step else 0
            self._follow(self.state_node(cells, before), state, int(seating.state_backoff[at]))
            if (outcome := int(sequences.outcomes[at])) >= 0:
                route = int(seating.outcome_backoff[at])
                self._follow(self.outcome_node(cells, state), outcome, route)

    def weights(self, from_shapes):
        """Each node's distribution, made by `from_shapes` from its Dirichlet parameters."""

        @cache
        def weights(node):
            shapes = np.array([self.counts[node, item] for item in range(self.size(node))], float)
            for concentration, parent, _ in self.parents(node):
                shapes += concentration * (weights(parent) if parent else 1 / len(shapes))
            return from_shapes(shapes)

        return weights

    def _follow(self, node, item, route):
        while node:
            self.counts[node, item] += 1
            node = next((up for _, up, bit in self.parents(node) if route >> bit & 1), None)

    def _recent(self, cells, length):
        return tuple([*cells[::-1], *[self.n_cells] * length][:length])


@pytest.fixture(scope="session")
def plain_model():
    return PlainModel
