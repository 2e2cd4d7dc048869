"""The artificial data of Jitta and Klami's section 4, and the best possible forecast of it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

N_CELLS = 6
SPARSITY = 0.1  # the Dirichlet parameter of every transition
SPACING = 2.5  # between the states' means, in standard deviations


@dataclass(frozen=True)
class ArtificialModel:
    """A partially hidden Markov model with known parameters, one feature and no end to its tracks.

    A track moves between six cells. Use `draw` to make a model with random parameters.

    Parameters
    ----------
    next_cell : ndarray of shape (states, cells, cells, cells)
        The probability of the next cell, given the state, the previous cell and the current one.
    next_state : ndarray of shape (states, cells, cells, states)
        The probability of a visit's state, given the previous state, the previous cell and the
        visit's own cell.
    means : ndarray of shape (states,)
        The feature's mean in each state. Its standard deviation is 1.

    Examples
    --------
    >>> import numpy as np
    >>> from wayfold.envs.artificial import ArtificialModel
    >>> rng = np.random.default_rng(0)
    >>> model = ArtificialModel.draw(rng, order=2, n_states=3)
    >>> cells, states, features = model.sample(50, rng)
    >>> model.forecast(cells, features).shape
    (50, 6)
    """

    next_cell: NDArray[np.float64]
    next_state: NDArray[np.float64]
    means: NDArray[np.float64]

    @classmethod
    def draw(cls, rng: np.random.Generator, *, order: int, n_states: int) -> Self:
        """Draw a model whose transition probabilities come from a sparse Dirichlet distribution.

        Parameters
        ----------
        rng : numpy.random.Generator
            The source of randomness.
        order : {1, 2}
            On how many of the latest cells the next one depends.
        n_states : int
            The number of hidden states.

        Returns
        -------
        ArtificialModel

        Examples
        --------
        >>> import numpy as np
        >>> from wayfold.envs.artificial import ArtificialModel
        >>> rng = np.random.default_rng(0)
        >>> model = ArtificialModel.draw(rng, order=1, n_states=3)
        >>> model.means.tolist()
        [-2.5, 0.0, 2.5]
        """
        contexts = {1: 1, 2: N_CELLS}[order]
        next_cell = rng.dirichlet(np.full(N_CELLS, SPARSITY), (n_states, contexts, N_CELLS))
        return cls(
            np.broadcast_to(next_cell, (n_states, N_CELLS, N_CELLS, N_CELLS)),
            rng.dirichlet(np.full(n_states, SPARSITY), (n_states, N_CELLS, N_CELLS)),
            SPACING * (np.arange(n_states) - (n_states - 1) / 2),
        )

    def sample(self, length: int, rng: np.random.Generator) -> tuple[NDArray, NDArray, NDArray]:
        """Sample one track.

        Parameters
        ----------
        length : int
            The number of visits.
        rng : numpy.random.Generator
            The source of randomness.

        Returns
        -------
        cells, states, features : ndarray of shape (length,)
            Each visit's cell, hidden state and feature.

        Examples
        --------
        >>> import numpy as np
        >>> from wayfold.envs.artificial import ArtificialModel
        >>> rng = np.random.default_rng(0)
        >>> model = ArtificialModel.draw(rng, order=1, n_states=3)
        >>> [part.shape for part in model.sample(20, rng)]
        [(20,), (20,), (20,)]
        """
        cells, states = np.zeros((2, length + 2), dtype=np.int64)
        cells[:2] = rng.integers(N_CELLS, size=2)
        for step in range(2, length + 2):
            state, before, last = states[step - 1], cells[step - 2], cells[step - 1]
            cells[step] = rng.choice(N_CELLS, p=self.next_cell[state, before, last])
            states[step] = rng.choice(len(self.means), p=self.next_state[state, last, cells[step]])
        return cells[2:], states[2:], rng.normal(self.means[states[2:]])

    def forecast(self, cells: NDArray, features: NDArray) -> NDArray:
        """Forecast the next cell after each visit of a track, by the forward algorithm.

        Parameters
        ----------
        cells, features : ndarray of shape (visits,)
            Each visit's cell and feature.

        Returns
        -------
        ndarray of shape (visits, cells)
            The probability of each next cell. The first row is uniform.

        Examples
        --------
        >>> import numpy as np
        >>> from wayfold.envs.artificial import ArtificialModel
        >>> rng = np.random.default_rng(0)
        >>> model = ArtificialModel.draw(rng, order=1, n_states=3)
        >>> cells, _, features = model.sample(20, rng)
        >>> np.allclose(model.forecast(cells, features).sum(axis=1), 1)
        True
        """
        probabilities = np.full((len(cells), N_CELLS), 1 / N_CELLS)
        likelihoods = np.exp(-((features[:, None] - self.means) ** 2) / 2)
        belief = likelihoods[0]
        for step in range(1, len(cells)):
            last, cell = cells[step - 1], cells[step]
            if step > 1:
                belief = belief * self.next_cell[:, cells[step - 2], last, cell]
            belief = belief @ self.next_state[:, last, cell] * likelihoods[step]
            belief /= belief.sum()
            probabilities[step] = belief @ self.next_cell[:, last, cell]
        return probabilities
