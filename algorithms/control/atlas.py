"""Walks on discrete observations, as numbered places and the moves between them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...errors import WayfoldError
from ..pooling.folding import START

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


@dataclass(frozen=True)
class Machine:
    """A task machine whose symbols are places, or with `by_action` the atlas's entries."""

    table: list[list[int]]
    by_action: bool


class Atlas:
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
                f"Over {MAX_PLACES:,} distinct observations have turned up, and --policy plan "
                "needs discrete ones that repeat. Use --policy dqn."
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

    def follow(self, machine: Machine, state: int, action: int, place: int) -> int:
        """A symbol that is new to the machine is taken to change nothing."""
        symbol = self.entries.get((action, place), -1) if machine.by_action else place
        leads = machine.table[state]
        return leads[symbol] if 0 <= symbol < len(leads) else state or leads[0]

    def states(self, machine: Machine) -> list[list[int]]:
        """After each entry of each walk."""
        found = []
        for trail in self.trails:
            state = START
            found.append([state := self.follow(machine, state, *entry) for entry in trail])
        return found

    def moves(self, machine: Machine) -> Moves:
        rows = [
            (states[at - 1], trail[at - 1][1], *trail[at], ended and at == len(trail) - 1)
            for trail, states, ended in zip(
                self.trails, self.states(machine), self.terminated, strict=True
            )
            for at in range(1, len(trail))
        ]
        return Moves(*np.array(rows, dtype=np.int64).reshape(-1, len(Moves._fields)).T)
