"""What a move pays, or whether it ends the episode, from the moves that are most like it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...core.errors import WayfoldError
from ..automata.task_machine import START, TaskMachine

# Walks on discrete observations, as numbered places and the moves between them.

MAX_PLACES = 5_000
RESET = -1
"""In place of an action."""


class Moves(NamedTuple):
    """Every step after a reset, (steps,) each."""

    tasks: np.ndarray
    places: np.ndarray
    actions: np.ndarray
    arrivals: np.ndarray
    terminated: np.ndarray


class TransitionLog:
    """A place is a distinct observation. An entry is a place with the action that led to it."""

    def __init__(self) -> None:
        self.rows: list[np.ndarray] = []
        self.entries: dict[tuple[int, int], int] = {}
        self.trails: list[list[tuple[int, int]]] = []
        """Each walk's entries."""
        self.terminated: list[bool] = []
        self._place_of: dict[bytes, int] = {}

    def place(self, row: np.ndarray) -> int:
        place = self._place_of.setdefault(row.tobytes(), len(self.rows))
        if place == len(self.rows):
            self.rows.append(row)
        if len(self.rows) > MAX_PLACES:
            raise WayfoldError(
                f"Over {MAX_PLACES:,} distinct observations have turned up, and `policy='plan'` "
                "needs discrete ones that repeat. Use `policy='dqn'`."
            )
        return place

    def begin(self, place: int) -> None:
        self.trails.append([])
        self.terminated.append(False)
        self.extend(RESET, place, terminated=False)

    def extend(self, action: int, place: int, *, terminated: bool) -> None:
        self.entries.setdefault((action, place), len(self.entries))
        self.trails[-1].append((action, place))
        self.terminated[-1] = terminated

    def symbols(self, *, by_action: bool) -> np.ndarray:
        """(steps,), for the walks laid end to end."""
        entries = (entry for trail in self.trails for entry in trail)
        return np.array([self.entries[entry] if by_action else entry[1] for entry in entries])

    def follow(self, machine: TaskMachine, state: int, action: int, place: int) -> int:
        """A symbol that is new to the machine is taken to change nothing."""
        symbol = self.entries.get((action, place), -1) if machine.uses_actions else place
        return machine.step(state, symbol)

    def states(self, machine: TaskMachine) -> list[list[int]]:
        """After each entry of each walk."""
        found = []
        for trail in self.trails:
            state = START
            found.append([state := self.follow(machine, state, *entry) for entry in trail])
        return found

    def moves(self, machine: TaskMachine) -> Moves:
        rows = [
            (states[at - 1], trail[at - 1][1], *trail[at], ended and at == len(trail) - 1)
            for trail, states, ended in zip(
                self.trails, self.states(machine), self.terminated, strict=True
            )
            for at in range(1, len(trail))
        ]
        return Moves(*np.array(rows, dtype=np.int64).reshape(-1, len(Moves._fields)).T)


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
