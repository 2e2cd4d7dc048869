"""What a move pays, or whether it ends the episode, from the moves that are most like it."""

from dataclasses import dataclass

import numpy as np

from .atlas import Moves

_LIKENESSES = (
    ("tasks", "arrivals"),
    ("tasks", "actions", "arrivals"),
    ("tasks", "places", "actions", "arrivals"),
)
"""From the coarsest to the finest."""


@dataclass(frozen=True)
class Outcomes:
    moves: Moves
    values: np.ndarray

    @property
    def follow_arrival(self) -> bool:
        """Whether the task and the place entered settle the value."""
        return self._is_settled_by(_LIKENESSES[0])

    @property
    def are_random(self) -> bool:
        return not self._is_settled_by(_LIKENESSES[-1])

    def expected(self, asked: Moves, *, finely: bool = True) -> np.ndarray:
        """The mean over the most alike moves. With none under that task, the lowest value seen."""
        found = np.full(len(asked.tasks), float(self.values.min()))
        for fields in _LIKENESSES if finely else _LIKENESSES[:1]:
            kinds = kinds_of([np.append(getattr(self.moves, f), getattr(asked, f)) for f in fields])
            seen, sought = np.split(kinds, [len(self.values)])
            counts = np.bincount(seen, minlength=kinds.max() + 1)[sought]
            sums = np.bincount(seen, self.values, kinds.max() + 1)[sought]
            np.divide(sums, counts, out=found, where=counts > 0)
        return found

    def _is_settled_by(self, fields: tuple[str, ...]) -> bool:
        kinds = kinds_of([getattr(self.moves, field) for field in fields])
        one_of_each = np.zeros(kinds.max() + 1)
        one_of_each[kinds] = self.values
        return np.allclose(one_of_each[kinds], self.values, rtol=1e-6, atol=0)


def kinds_of(columns: list[np.ndarray]) -> np.ndarray:
    """Equal rows of whole numbers get equal numbers, from 0."""
    codes = np.ravel_multi_index(columns, [column.max() + 1 for column in columns])
    return np.unique(codes, return_inverse=True)[1]
