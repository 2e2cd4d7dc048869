"""The artificial data of Jitta and Klami's section 4, and the best forecast that it allows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

N_CELLS = 6
SPARSITY = 0.1  # the Dirichlet parameter of every transition
SPACING = 2.5  # between the states' means, in standard deviations


@dataclass(frozen=True)
class ArtificialModel:
    """A PHMM with known parameters, one feature, and no leaving."""

    next_cell: NDArray[np.float64]  # (state, cell before, cell, next cell)
    next_state: NDArray[np.float64]  # (state before, cell before, cell, state)
    means: NDArray[np.float64]  # (state,)

    @classmethod
    def draw(cls, rng: np.random.Generator, *, order: int, n_states: int) -> Self:
        before = {1: 1, 2: N_CELLS}[order]
        next_cell = rng.dirichlet(np.full(N_CELLS, SPARSITY), (n_states, before, N_CELLS))
        return cls(
            np.broadcast_to(next_cell, (n_states, N_CELLS, N_CELLS, N_CELLS)),
            rng.dirichlet(np.full(n_states, SPARSITY), (n_states, N_CELLS, N_CELLS)),
            SPACING * (np.arange(n_states) - (n_states - 1) / 2),
        )

    def sample(self, length: int, rng: np.random.Generator) -> tuple[NDArray, NDArray, NDArray]:
        """The cells, states and features of one track."""
        cells, states = np.zeros((2, length + 2), dtype=np.int64)
        cells[:2] = rng.integers(N_CELLS, size=2)
        for step in range(2, length + 2):
            state, before, last = states[step - 1], cells[step - 2], cells[step - 1]
            cells[step] = rng.choice(N_CELLS, p=self.next_cell[state, before, last])
            states[step] = rng.choice(len(self.means), p=self.next_state[state, last, cells[step]])
        return cells[2:], states[2:], rng.normal(self.means[states[2:]])

    def forecast(self, cells: NDArray, features: NDArray) -> NDArray:
        """(visits, cells) the chance of each next cell. The first row is a blind guess."""
        chances = np.full((len(cells), N_CELLS), 1 / N_CELLS)
        fit = np.exp(-((features[:, None] - self.means) ** 2) / 2)
        belief = fit[0]
        for step in range(1, len(cells)):
            last, cell = cells[step - 1], cells[step]
            if step > 1:
                belief = belief * self.next_cell[:, cells[step - 2], last, cell]
            belief = belief @ self.next_state[:, last, cell] * fit[step]
            belief /= belief.sum()
            chances[step] = belief @ self.next_cell[:, last, cell]
        return chances
