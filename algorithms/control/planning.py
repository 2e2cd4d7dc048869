"""Value iteration over tasks and places, on the dynamics that a survey has shown."""

from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from ...core.errors import WayfoldError
from ..automata.task_machine import TaskMachine
from .transition_log import Moves, Outcomes, TransitionLog, kinds_of

MAX_TRANSITIONS = 2_000_000
_FALSE_ALARM = 1e-4
_TOLERANCE = 1e-9
_NEGLIGIBLE = 0.01


class Solution(NamedTuple):
    gamma: float
    worth: np.ndarray
    """(states, places, actions): the expected discounted return, or -inf for an untried move."""
    values: np.ndarray
    """(states, places): that of the best action."""

    @property
    def actions(self) -> np.ndarray:
        """(states, places), counted from 0."""
        return self.worth.argmax(axis=2)


class Model:
    """The chances and the pay of every move under every task."""

    def __init__(
        self, atlas: TransitionLog, machine: TaskMachine, rewards: np.ndarray, action_count: int
    ) -> None:
        """`rewards` are those of the atlas's moves."""
        moves = atlas.moves(machine)
        self._shape = shape = len(machine.table), len(atlas.rows), action_count
        possible, chances = _transitions(moves, shape)
        endings = Outcomes(moves, moves.terminated)
        # Endings by chance or by the clock are too rare to estimate for each move.
        self._going_on = chances * (1 - endings.expected(possible, finely=not endings.are_random))
        self._origins = np.ravel_multi_index(possible[:3], shape)
        paid = chances * Outcomes(moves, rewards).expected(possible)
        self._pay = np.bincount(self._origins, paid, np.prod(shape))
        self._pay[np.bincount(self._origins, minlength=len(self._pay)) == 0] = -np.inf
        steps = np.column_stack([possible.tasks, possible.actions, possible.arrivals]).tolist()
        tasks = np.array([atlas.follow(machine, *step) for step in steps])
        self._targets = tasks * shape[1] + possible.arrivals
        self._worst_pay, self._largest_pay = min(rewards.min(), 0), np.abs(rewards).max()

    def solve(self, gamma: float) -> Solution:
        values = np.zeros(self._shape[:2])
        while True:
            worth = self._worth(values, gamma)
            before, values = values, self._floored(worth.max(axis=2), gamma)
            if np.abs(values - before).max() <= _TOLERANCE * self._largest_pay:
                return Solution(gamma, worth, values)

    def loss_to_time_limit(
        self, solution: Solution, starts: tuple[np.ndarray, np.ndarray], horizon: int, gamma: float
    ) -> float:
        """The share of the best return that a plan forgoes because it cannot see the clock."""
        if gamma**horizon < _NEGLIGIBLE or not len(starts[0]):
            return 0.0
        best = own = np.zeros(self._shape[:2])
        actions = solution.actions[..., None]
        for _ in range(horizon):
            best = self._floored(self._worth(best, gamma).max(axis=2), gamma)
            taken = np.take_along_axis(self._worth(own, gamma), actions, axis=2)
            own = self._floored(taken[..., 0], gamma)
        loss = (best - own)[starts].mean()
        return float(loss and loss / max(np.abs(best[starts]).mean(), loss))

    def _worth(self, values: np.ndarray, gamma: float) -> np.ndarray:
        onward = self._going_on * values.ravel()[self._targets]
        worth = self._pay + gamma * np.bincount(self._origins, onward, len(self._pay))
        return worth.reshape(self._shape)

    def _floored(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """A place that was never left is worth no more than the worst pay, for ever."""
        return np.maximum(values, self._worst_pay / (1 - gamma))


def _transitions(moves: Moves, shape: tuple[int, int, int]) -> tuple[Moves, np.ndarray]:
    """Every outcome of every tried move under every task, with its probability.

    All tasks share a move's outcomes, unless those differ between them by more than chance.
    """
    shared, counts = np.unique(np.column_stack(moves[1:4]), axis=0, return_counts=True)
    if shape[0] * len(shared) > MAX_TRANSITIONS:
        raise WayfoldError(
            f"Planning would take over {MAX_TRANSITIONS:,} transitions. Use `policy='dqn'`."
        )
    tasks = np.repeat(np.arange(shape[0]), len(shared))
    rows, counts = (
        np.column_stack([tasks, np.tile(shared, (shape[0], 1))]),
        np.tile(counts, shape[0]),
    )
    special = np.column_stack(moves[:4])[_follows_task(moves)]
    own, own_counts = np.unique(special, axis=0, return_counts=True)
    kept = ~np.isin(*(np.ravel_multi_index(some.T[:3], shape) for some in (rows, own)))
    rows, counts = np.vstack([rows[kept], own]), np.append(counts[kept], own_counts)
    origins = kinds_of([*rows.T[:3]])
    return Moves._make([*rows.T, np.zeros(len(rows), int)]), counts / np.bincount(origins, counts)[
        origins
    ]


def _follows_task(moves: Moves) -> np.ndarray:
    """(steps,): whether that move's outcome depends on the task, by a likelihood-ratio test."""
    move = kinds_of([moves.places, moves.actions])
    by_task, by_arrival = kinds_of([move, moves.tasks]), kinds_of([move, moves.arrivals])
    by_both = kinds_of([by_task, moves.arrivals])
    both, task, arrival, alike = (np.bincount(k)[k] for k in (by_both, by_task, by_arrival, move))
    tasks, arrivals = np.bincount(move, 1 / task).round(), np.bincount(move, 1 / arrival).round()
    if (both == task).all():  # Nothing is random, so any difference counts.
        return arrivals[move] > 1
    ratio = 2 * np.bincount(move, np.log(both * alike / (task * arrival)))
    return (ratio > chi2.isf(_FALSE_ALARM, np.maximum((tasks - 1) * (arrivals - 1), 1)))[move]
