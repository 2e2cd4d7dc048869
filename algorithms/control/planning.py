"""Value iteration over tasks and places, on the dynamics that a survey has shown."""

import numpy as np
from scipy.stats import chi2

from ...errors import WayfoldError
from .atlas import Atlas, Machine, Moves
from .outcomes import Outcomes, kinds_of

MAX_TRANSITIONS = 2_000_000
_FALSE_ALARM = 1e-4
_TOLERANCE = 1e-9


def best_actions(
    atlas: Atlas, machine: Machine, rewards: np.ndarray, action_count: int, gamma: float
) -> np.ndarray:
    """(states, places), counted from 0. `rewards` are those of the atlas's moves."""
    moves = atlas.moves(machine)
    shape = len(machine.table), len(atlas.rows), action_count
    possible, chances = _transitions(moves, shape)
    endings = Outcomes(moves, moves.terminated)
    # Endings by chance or by the clock are too rare to estimate for each move.
    going_on = chances * (1 - endings.expected(possible, finely=not endings.are_random))
    origins = np.ravel_multi_index(possible[:3], shape)
    pay = np.bincount(
        origins, chances * Outcomes(moves, rewards).expected(possible), np.prod(shape)
    )
    pay[np.bincount(origins, minlength=len(pay)) == 0] = -np.inf
    steps = zip(
        *(column.tolist() for column in (possible.tasks, possible.actions, possible.arrivals)),
        strict=True,
    )
    targets = (
        np.array([atlas.follow(machine, *step) for step in steps]) * shape[1] + possible.arrivals
    )

    # A place that was never left is worth no more than the worst pay, for ever.
    unknown = min(rewards.min(), 0) / (1 - gamma)
    values = np.zeros(shape[0] * shape[1])
    while True:
        worth = (pay + gamma * np.bincount(origins, going_on * values[targets], len(pay))).reshape(
            shape
        )
        before, values = values, np.maximum(worth.max(axis=2).ravel(), unknown)
        if np.abs(values - before).max() <= _TOLERANCE * np.abs(rewards).max():
            return worth.argmax(axis=2)


def _transitions(moves: Moves, shape: tuple[int, int, int]) -> tuple[Moves, np.ndarray]:
    """Every outcome of every tried move under every task, with its probability.

    All tasks share a move's outcomes, unless those differ between them by more than chance.
    """
    shared, counts = np.unique(np.column_stack(moves[1:4]), axis=0, return_counts=True)
    if shape[0] * len(shared) > MAX_TRANSITIONS:
        raise WayfoldError(
            f"Planning would take over {MAX_TRANSITIONS:,} transitions. Use --policy dqn."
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
