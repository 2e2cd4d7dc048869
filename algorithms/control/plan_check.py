"""Checking a plan's model against the environment, on the plan's episodes and on probes.

A probe is a rollout that is chosen to bring out a hidden state. The check has two findings: that
the model is incomplete, and that the observation and the task are not a Markov state.

The second rests on a test of whether a move's outcome depends on the episode so far. Outcomes are
split into better and worse than the move's mean. For each move and each value of some feature of
the history, the steps with that value are compared with the move's other steps. The statistic is
their marginal likelihood apart over their maximum likelihood together. Under chance alone it is
bounded by a martingale, so it keeps its level although earlier outcomes decided which moves were
tried.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

import numpy as np
from scipy.special import betaln, xlogy

from ..automata.consistency import history_ids
from ..automata.task_machine import TaskMachine
from ..episodes import Rollout
from ..outcomes import number_distinct
from .systematic_exploration import SystematicExplorer
from .tabular_model import MdpSolution
from .transition_log import Trace, Transitions

_SIGNIFICANCE = 1e-4
_MIN_STEPS = 8
_PERIODS = 2, 3, 4, 5
_MAX_LANDMARKS = 200


def depends_on_history(moves: np.ndarray, better: np.ndarray, features: list[np.ndarray]) -> bool:
    """Whether some feature predicts a better outcome of some move.

    Every array is (steps,). `moves` numbers each step's move, and features count from 0.
    """
    varied = np.bincount(moves, better)[moves] > 0
    if not varied.any():
        return False
    moves, better = moves[varied], better[varied]
    move_steps, move_wins = np.bincount(moves), np.bincount(moves, better)
    by_feature = []
    for feature in features:
        cells = number_distinct(moves, feature[varied])
        steps, wins = np.bincount(cells), np.bincount(cells, better)
        move_of_cell = np.zeros(len(steps), int)
        move_of_cell[cells] = moves
        total, won = move_steps[move_of_cell], move_wins[move_of_cell]
        apart = _log_evidence(wins, steps) + _log_evidence(won - wins, total - steps)
        together = xlogy(won, won / total) + xlogy(total - won, 1 - won / total)
        by_feature.append((apart - together)[steps >= _MIN_STEPS])
    log_ratios = np.concatenate(by_feature)
    return bool(len(log_ratios) and log_ratios.max() > np.log(len(log_ratios) / _SIGNIFICANCE))


def better_than_mean(moves: np.ndarray, outcomes: np.ndarray, tolerance: float) -> np.ndarray:
    """Return whether each step's outcome exceeds the mean outcome of its move: (steps,)."""
    means = np.bincount(moves, outcomes)[moves] / np.bincount(moves)[moves]
    return outcomes > means + tolerance


def history_features(
    transitions: Transitions, rewards: np.ndarray, times: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield features, (steps,), that were known before each step. `times` is 0 after each reset."""
    ids, first_steps = transitions.observation_ids, np.arange(len(times)) - times

    def previous(values: np.ndarray) -> np.ndarray:
        return np.where(times == 0, 0, np.roll(values, 1) + 1)

    def count_so_far(events: np.ndarray) -> np.ndarray:
        earlier = np.cumsum(events) - events
        return earlier - earlier[first_steps]

    def steps_since(events: np.ndarray) -> np.ndarray:
        latest = np.where(np.roll(events, 1) | (times == 0), np.arange(len(times)), 0)
        return np.arange(len(times)) - np.maximum.accumulate(latest)

    yield history_ids(np.column_stack([previous(transitions.actions), ids]), times)
    yield times
    yield np.log2(times + 1).astype(int)
    yield from (times % period for period in _PERIODS)
    yield ids[first_steps]
    yield previous(ids)
    yield previous(transitions.actions)
    yield steps_since(transitions.next_ids != ids)
    is_rewarded = rewards > np.median(rewards)
    yield count_so_far(is_rewarded)
    yield steps_since(is_rewarded)
    # Whether the episode has passed a landmark, which may have held a key that no expert judged.
    visits = np.bincount(np.unique(np.column_stack([ids, np.cumsum(times == 0)]), axis=0)[:, 0])
    for landmark in np.argsort(-visits)[:_MAX_LANDMARKS]:
        yield (count_so_far(ids == landmark) > 0).astype(np.int8)


def _log_evidence(wins: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the log probability of these outcomes under Jeffreys' prior on the chance of a win."""
    return betaln(wins + 0.5, steps - wins + 0.5) - betaln(0.5, 0.5)


RolloutRewards = Callable[[Sequence[Rollout]], list[np.ndarray]]
"""Takes rollouts, and returns the reward of each one's steps."""

MAX_SHORTFALL = 0.05
"""A plan that misses the expected return by a smaller share than this is left as it is."""
PROBING_STEPS, MAX_PROBING_STEPS = 1_200, 20_000
"""The first is for an exact model. Others get as many steps as were explored, up to the second."""
_MIN_REPEATS, _MAX_REPEATS = 16, 300
"""How often a probe repeats its last action."""
_MAX_PASSES = 20
_REPLAYS, _MAX_DIVERGED_REPLAYS = 64, 4
_TOLERANCE = 1e-6


class PlanCheck:
    """Holds a copy of the explorer's log, and adds the plan's episodes and then the probes to it.

    Its arrays have one entry for each step, in that order.
    """

    def __init__(
        self,
        explorer: SystematicExplorer,
        machine: TaskMachine,
        solution: MdpSolution,
        rewards: np.ndarray,
        get_rewards: RolloutRewards,
    ) -> None:
        """`rewards` are those of the explorer's steps, from which the `solution` was found."""
        self._explorer, self._machine, self._solution = explorer, machine, solution
        self._log, self._rewards, self._get_rewards = deepcopy(explorer.log), rewards, get_rewards
        self._played = slice(len(rewards), len(rewards))
        """The steps of the plan's own episodes."""
        self.probes: list[Rollout] = []
        self._has_hidden_state = False
        self._add([])
        self._was_exact = self._fits_exactly()

    def run(
        self, played: Sequence[Rollout], rewards: list[np.ndarray], held_out: Sequence[Rollout]
    ) -> None:
        """Add the plan's episodes with their rewards, and other fresh rollouts. Then probe."""
        self._add(played, rewards)
        self._played = slice(self._played.start, len(self._rewards))
        budget = PROBING_STEPS
        if not self._was_exact:
            budget = int(np.clip(self._played.start, 4 * PROBING_STEPS, MAX_PROBING_STEPS))
        self.probes = [*held_out, *self._repeating_probes(self._tried_moves(), budget)]
        self._add(self.probes, self._get_rewards(self.probes))
        if replays := self._replays(budget):
            self._add(replays, self._get_rewards(replays))
        self._has_hidden_state = self._test_for_hidden_state()
        # The explorer finds its way by the model, so it misses what lies behind a hidden state.
        budget = MAX_PROBING_STEPS
        for _ in range(_MAX_PASSES if self._has_hidden_state else 0):
            if not (probes := self._repeating_probes(self._untried_moves(), budget)):
                break
            self.probes += probes
            self._add(probes, self._get_rewards(probes))
            budget -= sum(probe.steps for probe in probes)

    @property
    def horizon(self) -> int:
        """The steps of the longest rollout, which no episode of the plan exceeds."""
        return int(self._times.max()) + 1

    @property
    def starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The task and observation id at the reset of each of the plan's episodes, if modelled."""
        firsts = self._played.start + np.flatnonzero(self._times[self._played] == 0)
        firsts = firsts[self._steps.observation_ids[firsts] < len(self._explorer.log.observations)]
        return self._steps.tasks[firsts], self._steps.observation_ids[firsts]

    def contradicts_model(self) -> bool:
        """Whether the new rollouts show something that the model does not."""
        if len(self._log.observations) > len(self._explorer.log.observations):
            return True
        if self._was_exact:
            return not self._fits_exactly()
        # Discounted, an episode's errors add up to its return less the one that was expected.
        errors = self._sum_by_episode(self._td_errors() * self._solution.gamma**self._times)
        allowed = MAX_SHORTFALL * np.abs(self._solution.values[self.starts]).mean()
        return bool(-errors.mean() > allowed + 3 * errors.std() / len(errors) ** 0.5)

    def suffers_from_hidden_state(self) -> bool:
        """Whether the environment has a hidden state, and the plan may lose by not knowing it."""
        return self._has_hidden_state and bool(self._untried_moves() or not self._is_near_best())

    def _add(self, rollouts: Sequence[Rollout], rewards: Sequence[np.ndarray] = ()) -> None:
        """Log these rollouts, and compute the arrays over all steps anew."""
        for rollout in rollouts:
            self._explorer.write_trace(rollout, self._log)
        self._rewards = np.concatenate([self._rewards, *rewards])
        self._steps = self._log.transitions(self._machine)
        self._moves = number_distinct(*self._steps[:3])
        """A number for each step's task, observation and action."""
        by_trace = self._log.tasks(self._machine)
        self._next_tasks = np.array([task for tasks in by_trace for task in tasks[1:]])
        self._times = np.concatenate([np.arange(len(tasks) - 1) for tasks in by_trace])
        self._traces = np.repeat(np.arange(len(by_trace)), [len(tasks) - 1 for tasks in by_trace])

    def _sum_by_episode(self, values: np.ndarray) -> np.ndarray:
        """Sum these values of all steps over each of the plan's episodes."""
        traces = self._traces[self._played]
        return np.bincount(traces - traces[0], values[self._played])

    def _next_values(self) -> np.ndarray:
        """Return the model's discounted value after each step, or 0 at a new observation."""
        values = self._solution.values
        values = np.pad(values, ((0, 0), (0, len(self._log.observations) - values.shape[1])))
        discounts = self._solution.gamma * (1 - self._steps.terminated)
        return discounts * values[self._next_tasks, self._steps.next_ids]

    def _td_errors(self) -> np.ndarray:
        """Return each step's temporal-difference error, or 0 for a move that the model lacks."""
        errors = self._rewards + self._next_values() - self._solution.q_values[self._steps[:3]]
        return np.where(np.isfinite(errors), errors, 0)

    def _fits_exactly(self) -> bool:
        return bool(np.abs(self._td_errors()).max() <= _TOLERANCE * np.abs(self._rewards).max())

    def _test_for_hidden_state(self) -> bool:
        """Whether some move's reward or next value depends on the episode so far."""
        splits = self._outcome_splits()
        if not any(better.any() for _, better, _ in splits):
            return False
        is_played = np.zeros(len(self._times), np.int8)
        is_played[self._played] = 1
        features = [is_played, *history_features(self._steps, self._rewards, self._times)]
        return any(depends_on_history(moves, better, features) for moves, better, _ in splits)

    def _outcome_splits(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For rewards and for next values: each step's move, whether it did well, and its value."""
        tolerance = _TOLERANCE * np.abs(self._rewards).max()
        # A time limit may end an episode as if it had terminated, so last steps are set apart.
        is_last = self._times == self.horizon - 1
        apart = np.where(is_last, self._moves.max() + 1, self._moves)
        outcomes = (self._moves, self._rewards), (apart, np.where(is_last, 0, self._next_values()))
        return [(ids, better_than_mean(ids, values, tolerance), values) for ids, values in outcomes]

    def _is_near_best(self) -> bool:
        """Whether the plan earns about what it could if every move had its best outcome so far."""
        steps, width = self._steps, len(self._log.observations)
        origins = steps.tasks * width + steps.observation_ids
        targets = self._next_tasks * width + steps.next_ids
        best = _first_of_each(
            number_distinct(origins, targets, steps.terminated), by=-self._rewards
        )
        values = np.zeros(self._machine.state_count * width)
        for _ in range(self.horizon):
            q_values = self._rewards[best] + (1 - steps.terminated[best]) * values[targets[best]]
            values[origins[best]] = -np.inf
            np.maximum.at(values, origins[best], q_values)
        bound = self._sum_by_episode(values[origins] * (self._times == 0)).mean()
        shortfall = bound - self._sum_by_episode(self._rewards).mean()
        return bool(shortfall <= MAX_SHORTFALL * abs(bound))

    def _trace_through(self, step: int) -> Trace:
        """Return the trace from the reset up to and including this step."""
        return self._log.traces[self._traces[step]][: self._times[step] + 2]

    def _tried_moves(self) -> list[tuple[Trace, int]]:
        """Return the way to each move and its action, shuffled. Those that stay put come first."""
        steps = self._explorer.rng.permutation(_first_of_each(self._moves, by=self._times))
        moved = self._steps.observation_ids[steps] != self._steps.next_ids[steps]
        traces = map(self._trace_through, steps[np.argsort(moved, kind="stable")])
        return [(trace[:-1], trace[-1][0]) for trace in traces]

    def _untried_moves(self) -> list[tuple[Trace, int]]:
        """Return the way to each state that was reached, with each action never taken in it."""
        tasks, ids = self._next_tasks, self._steps.next_ids
        tried = {*map(tuple, np.unique(np.column_stack(self._steps[:3]), axis=0).tolist())}
        is_over = self._steps.terminated | (self._times == self.horizon - 1)
        return [
            (self._trace_through(step), action)
            for step in _first_of_each(number_distinct(tasks, ids, is_over), by=self._times)
            for action in range(self._explorer.action_count)
            if not is_over[step] and (tasks[step], ids[step], action) not in tried
        ]

    def _repeating_probes(self, moves: list[tuple[Trace, int]], budget: int) -> list[Rollout]:
        """Go to each move and keep repeating its action, which the explorer would never do.

        That finds the end of a corridor whose cells look alike, or a door that opens in time.
        """
        repeats = int(np.clip(budget // max(len(moves), 1), _MIN_REPEATS, _MAX_REPEATS))
        probes = []
        for ((_, start), *trace), last_action in moves:
            if budget <= 0:
                break
            actions = [action for action, _ in trace] + [last_action] * repeats
            probes.append(self._explorer.probe(self._log.observations[start], actions[:budget]))
            budget -= probes[-1].steps
        return probes

    def _replays(self, budget: int) -> list[Rollout]:
        """Repeat, on fresh seeds, the ways to a better and to a worse outcome of the same move.

        Chance would change those outcomes, and a hidden state repeats them. The moves whose
        outcomes differ most come first.
        """
        pairs = []
        for moves, better, values in self._outcome_splits():
            steps = _first_of_each(2 * moves + better, by=self._times)
            for index in np.flatnonzero(better[steps]):
                bad, good = steps[index - 1], steps[index]
                pairs.append((values[good] - values[bad], good, bad))
        ordered = (step for _, *pair in sorted(pairs, reverse=True) for step in pair)
        replays: list[Rollout] = []
        for step in dict.fromkeys(ordered):
            start, *expected = (self._log.observations[i] for _, i in self._trace_through(step))
            actions, diverged = [action for action, _ in self._trace_through(step)[1:]], 0
            for _ in range(_REPLAYS):
                replays.append(replay := self._explorer.probe(start, actions))
                if (budget := budget - replay.steps) <= 0:
                    return replays
                diverged += not np.array_equal(replay.rows(self._explorer.layouts)[0][1:], expected)
                if diverged == _MAX_DIVERGED_REPLAYS:
                    break
        return replays


def _first_of_each(groups: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Return, for each group in order, the index of its member with the lowest value of `by`."""
    order = np.lexsort([by, groups])
    return order[np.unique(groups[order], return_index=True)[1]]
