"""A tabular MDP over tasks and observations, estimated from a transition log: value iteration."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from ...core.errors import WayfoldError
from ..automata.task_machine import TaskMachine
from ..outcomes import number_distinct
from .transition_log import OutcomeModel, TransitionLog, Transitions

MAX_TRANSITIONS = 2_000_000
_SIGNIFICANCE = 1e-4
_TOLERANCE = 1e-9
_NEGLIGIBLE_DISCOUNT = 0.01


class MdpSolution(NamedTuple):
    """The result of value iteration. The first axis is the machine's states, START included."""

    gamma: float
    q_values: np.ndarray
    """(tasks, observations, actions): the expected discounted return, or -inf if never tried."""
    values: np.ndarray
    """(tasks, observations): the Q value of the best action."""

    @property
    def actions(self) -> np.ndarray:
        """The best actions, counted from 0: (tasks, observations)."""
        return self.q_values.argmax(axis=2)


class TabularModel:
    """The transition probabilities and the expected reward of every move under every task.

    The transitions are a sparse list: each has an origin, an index into the flattened Q values,
    and a target, an index into the flattened state values.
    """

    def __init__(
        self, log: TransitionLog, machine: TaskMachine, rewards: np.ndarray, action_count: int
    ) -> None:
        """`rewards` has one entry for each of the log's transitions."""
        logged = log.transitions(machine)
        self._shape = shape = machine.state_count, len(log.observations), action_count
        possible, probabilities = _possible_transitions(logged, shape)
        endings = OutcomeModel(logged, logged.terminated)
        # Terminations by chance or by the clock are too rare to estimate for each move.
        terminating = endings.expected(possible, finely=not endings.is_random)
        self._continuing = probabilities * (1 - terminating)
        self._origins = np.ravel_multi_index(possible[:3], shape)
        weighted_rewards = probabilities * OutcomeModel(logged, rewards).expected(possible)
        self._rewards = np.bincount(self._origins, weighted_rewards, np.prod(shape))
        self._rewards[np.bincount(self._origins, minlength=len(self._rewards)) == 0] = -np.inf
        self._rewards[_masked_moves(log, machine, shape).ravel()] = -np.inf
        steps = np.column_stack([possible.tasks, possible.actions, possible.next_ids]).tolist()
        next_tasks = np.array([log.next_task(machine, *step) for step in steps])
        self._targets = next_tasks * shape[1] + possible.next_ids
        self._worst_reward, self._reward_scale = min(rewards.min(), 0), np.abs(rewards).max()

    def solve(self, gamma: float) -> MdpSolution:
        """Run value iteration until it converges."""
        values = np.zeros(self._shape[:2])
        while True:
            q_values = self._backup(values, gamma)
            before, values = values, self._bounded(q_values.max(axis=2), gamma)
            if np.abs(values - before).max() <= _TOLERANCE * self._reward_scale:
                return MdpSolution(gamma, q_values, values)

    def loss_to_time_limit(
        self, plan: MdpSolution, starts: tuple[np.ndarray, np.ndarray], horizon: int, gamma: float
    ) -> float:
        """Return the share of the best return that the plan loses by not seeing the time left.

        `starts` holds the task and the observation id at the reset of each of some episodes.
        """
        if gamma**horizon < _NEGLIGIBLE_DISCOUNT or not len(starts[0]):
            return 0.0
        best = own = np.zeros(self._shape[:2])
        actions = plan.actions[..., None]
        for _ in range(horizon):
            best = self._bounded(self._backup(best, gamma).max(axis=2), gamma)
            taken = np.take_along_axis(self._backup(own, gamma), actions, axis=2)
            own = self._bounded(taken[..., 0], gamma)
        loss = (best - own)[starts].mean()
        return float(loss and loss / max(np.abs(best[starts]).mean(), loss))

    def _backup(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Return the Q values after one Bellman backup of these state values."""
        future = self._continuing * values.ravel()[self._targets]
        q_values = self._rewards + gamma * np.bincount(self._origins, future, len(self._rewards))
        return q_values.reshape(self._shape)

    def _bounded(self, values: np.ndarray, gamma: float) -> np.ndarray:
        """Give a state in which no action was tried the value of the worst reward for ever."""
        return np.maximum(values, self._worst_reward / (1 - gamma))


def _masked_moves(log: TransitionLog, machine: TaskMachine, shape: tuple[int, ...]) -> np.ndarray:
    """Return whether each action was masked at every visit to each task and observation."""
    is_seen, is_allowed = np.zeros((2, *shape), bool)
    tasks = log.tasks(machine) if log.masks else []
    for (trace, entry), mask in log.masks.items():
        state = tasks[trace][entry], log.traces[trace][entry][1]
        is_seen[state], is_allowed[state] = True, is_allowed[state] | mask
    return is_seen & ~is_allowed


def _possible_transitions(
    logged: Transitions, shape: tuple[int, int, int]
) -> tuple[Transitions, np.ndarray]:
    """Return every outcome of every tried move under every task, and their probabilities.

    All tasks share a move's outcomes, unless those differ between them by more than chance.
    """
    shared, counts = np.unique(np.column_stack(logged[1:4]), axis=0, return_counts=True)
    if shape[0] * len(shared) > MAX_TRANSITIONS:
        raise WayfoldError(
            f"Planning would take over {MAX_TRANSITIONS:,} transitions. Use `policy='dqn'`."
        )
    tasks = np.repeat(np.arange(shape[0]), len(shared))
    rows = np.column_stack([tasks, np.tile(shared, (shape[0], 1))])
    counts = np.tile(counts, shape[0])
    task_dependent = np.column_stack(logged[:4])[_depends_on_task(logged)]
    own, own_counts = np.unique(task_dependent, axis=0, return_counts=True)
    kept = ~np.isin(*(np.ravel_multi_index(table.T[:3], shape) for table in (rows, own)))
    rows, counts = np.vstack([rows[kept], own]), np.append(counts[kept], own_counts)
    origins = number_distinct(*rows.T[:3])
    probabilities = counts / np.bincount(origins, counts)[origins]
    return Transitions._make([*rows.T, np.zeros(len(rows), int)]), probabilities


def _depends_on_task(logged: Transitions) -> np.ndarray:
    """Return whether the outcome of each step's move depends on the task: (steps,).

    It is a likelihood-ratio test (G-test) on each move's table of tasks by next observations.
    """
    move = number_distinct(logged.observation_ids, logged.actions)
    by_task, by_next = number_distinct(move, logged.tasks), number_distinct(move, logged.next_ids)
    by_both = number_distinct(by_task, logged.next_ids)
    cell, row, column, total = (np.bincount(ids)[ids] for ids in (by_both, by_task, by_next, move))
    rows, columns = np.bincount(move, 1 / row).round(), np.bincount(move, 1 / column).round()
    if (cell == row).all():  # Nothing is random, so any difference counts.
        return columns[move] > 1
    statistic = 2 * np.bincount(move, np.log(cell * total / (row * column)))
    return (statistic > chdtri(np.maximum((rows - 1) * (columns - 1), 1), _SIGNIFICANCE))[move]
