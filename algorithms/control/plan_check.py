"""Comparing a plan's model with the environment, on the plan's episodes and on probing walks."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

import numpy as np
from scipy.special import betaln, xlogy

from ..automata.task_machine import TaskMachine
from ..episodes import Rollout
from .planning import Solution
from .systematic_exploration import SystematicExplorer
from .transition_log import Moves, kinds_of

# A test of whether a move's outcome depends on the episode so far, beyond the task and the place.
#
# Outcomes are split into better and worse than the move's mean. For each move and each value of some
# feature of the history, the steps with that value are compared with the move's other steps. The
# statistic is their marginal likelihood apart over their maximum likelihood together. Under chance
# alone it is bounded by a martingale, so it keeps its level although earlier outcomes decided which
# moves were tried.

_FALSE_ALARM = 1e-4
_LEAST_STEPS = 8
_PERIODS = 2, 3, 4, 5
_MOST_LANDMARKS = 200


def better_than_mean(groups: np.ndarray, outcomes: np.ndarray, tolerance: float) -> np.ndarray:
    means = np.bincount(groups, outcomes)[groups] / np.bincount(groups)[groups]
    return outcomes > means + tolerance


def depends_on_history(groups: np.ndarray, better: np.ndarray, features: list[np.ndarray]) -> bool:
    """All have one entry for each step. `groups` number the moves, and `features` are from 0."""
    varied = np.bincount(groups, better)[groups] > 0
    if not varied.any():
        return False
    groups, better = groups[varied], better[varied]
    all_steps, all_wins = np.bincount(groups), np.bincount(groups, better)
    ratios = []
    for feature in features:
        cells = kinds_of([groups, feature[varied]])
        steps, wins = np.bincount(cells), np.bincount(cells, better)
        group = np.zeros(len(steps), int)
        group[cells] = groups
        total, won = all_steps[group], all_wins[group]
        apart = _log_evidence(wins, steps) + _log_evidence(won - wins, total - steps)
        alike = xlogy(won, won / total) + xlogy(total - won, 1 - won / total)
        ratios.append((apart - alike)[steps >= _LEAST_STEPS])
    found = np.concatenate(ratios)
    return bool(len(found) and found.max() > np.log(len(found) / _FALSE_ALARM))


def history_features(moves: Moves, rewards: np.ndarray, times: np.ndarray) -> Iterator[np.ndarray]:
    """Things that were known before each step. `times` count the steps of each walk from 0."""
    firsts = np.arange(len(times)) - times
    walks = np.cumsum(times == 0)

    def before(values: np.ndarray) -> np.ndarray:
        return np.where(times == 0, 0, np.roll(values, 1) + 1)

    def count_so_far(events: np.ndarray) -> np.ndarray:
        earlier = np.cumsum(events) - events
        return earlier - earlier[firsts]

    def steps_since(events: np.ndarray) -> np.ndarray:
        latest = np.where(np.roll(events, 1) | (times == 0), np.arange(len(times)), 0)
        return np.arange(len(times)) - np.maximum.accumulate(latest)

    yield _whole_histories(moves, times)
    yield times
    yield np.log2(times + 1).astype(int)
    yield from (times % period for period in _PERIODS)
    yield moves.places[firsts]
    yield before(moves.places)
    yield before(moves.actions)
    yield steps_since(moves.arrivals != moves.places)
    is_paid = rewards > np.median(rewards)
    yield count_so_far(is_paid)
    yield steps_since(is_paid)
    # Whether the walk has been at some place, which may have held a key that no expert judged.
    visits = np.bincount(np.unique(np.column_stack([moves.places, walks]), axis=0)[:, 0])
    for place in np.argsort(-visits)[:_MOST_LANDMARKS]:
        yield (count_so_far(moves.places == place) > 0).astype(np.int8)


def _whole_histories(moves: Moves, times: np.ndarray) -> np.ndarray:
    """Steps get one number if their walks are the same up to them."""
    numbers: dict[tuple[int, int, int], int] = {}
    found, history, last_action = [], -1, -1
    for time, place, action in np.column_stack([times, moves.places, moves.actions]).tolist():
        key = (history, last_action, place) if time else (-1, -1, place)
        found.append(history := numbers.setdefault(key, len(numbers)))
        last_action = action
    return np.array(found)


def _log_evidence(wins: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The probability of these outcomes under Jeffreys' prior on the chance of a win."""
    return betaln(wins + 0.5, steps - wins + 0.5) - betaln(0.5, 0.5)


Trail = list[tuple[int, int]]
"""As in an `Atlas`: each action from the reset on, with the place that it led to."""
Pay = Callable[[Sequence[Rollout]], list[np.ndarray]]
"""Walks -> the reward of each one's steps."""

MOST_SHORTFALL = 0.05
"""Of a return. A plan that misses what was expected by less than this is left as it is."""
PROBING_STEPS, MOST_PROBING_STEPS = 1_200, 20_000
"""The first where nothing is random. Otherwise as many as the survey took, up to the second."""
_HELD_STEPS = 16, 300
_MOST_PASSES = 20
_REPLAYS, _MOST_MISSES = 64, 4
_TOLERANCE = 1e-6


class PlanCheck:
    """Holds every step of the survey, then of the plan's episodes, and then of other new walks."""

    def __init__(
        self,
        survey: SystematicExplorer,
        machine: TaskMachine,
        solution: Solution,
        rewards: np.ndarray,
        pay: Pay,
    ) -> None:
        """`rewards` are those of the survey's steps, from which the `solution` was found."""
        self._survey, self._machine, self._solution, self._pay = survey, machine, solution, pay
        self._atlas, self._rewards = deepcopy(survey.atlas), rewards
        self._surveyed = self._played = len(rewards)
        self.probes: list[Rollout] = []
        self._has_hidden_state = False
        self._add([])
        self._is_sure = self._fits_exactly()

    def run(
        self, played: Sequence[Rollout], paid: list[np.ndarray], others: Sequence[Rollout]
    ) -> None:
        """Take in the plan's episodes with their pay, and `others` on fresh seeds. Then probe."""
        self._add(played, paid)
        self._played = len(self._rewards)
        budget = PROBING_STEPS
        if not self._is_sure:
            budget = int(np.clip(self._surveyed, 4 * PROBING_STEPS, MOST_PROBING_STEPS))
        self.probes = [*others, *self._holding_walks(self._tried(), budget)]
        self._add(self.probes, self._pay(self.probes))
        if replays := self._replays(budget):
            self._add(replays, self._pay(replays))
        self._has_hidden_state = self._test_for_hidden_state()
        # The survey finds its way by the model, so it misses what lies behind a hidden state.
        budget = MOST_PROBING_STEPS
        for _ in range(_MOST_PASSES if self._has_hidden_state else 0):
            if not (walks := self._holding_walks(self._untried(), budget)):
                break
            self.probes += walks
            self._add(walks, self._pay(walks))
            budget -= sum(walk.steps for walk in walks)

    @property
    def horizon(self) -> int:
        """The steps of the longest walk, which no episode of the plan exceeds."""
        return int(self._times.max()) + 1

    @property
    def starts(self) -> tuple[np.ndarray, np.ndarray]:
        """The task and the place at the reset of each of the plan's episodes."""
        firsts = self._surveyed + np.flatnonzero(self._times[self._surveyed : self._played] == 0)
        firsts = firsts[self._moves.places[firsts] < len(self._survey.atlas.rows)]
        return self._moves.tasks[firsts], self._moves.places[firsts]

    def is_surprised(self) -> bool:
        """Whether the new walks show something that the model does not."""
        if len(self._atlas.rows) > len(self._survey.atlas.rows):
            return True
        if self._is_sure:
            return not self._fits_exactly()
        # Discounted, an episode's errors add up to its return less the one that was expected.
        errors = self._by_episode(self._errors() * self._solution.gamma**self._times)
        expected = np.abs(self._solution.values[self.starts]).mean()
        return bool(
            -errors.mean() > MOST_SHORTFALL * expected + 3 * errors.std() / len(errors) ** 0.5
        )

    def is_misled(self) -> bool:
        """Whether the environment has a hidden state, and the plan may lose by not knowing it."""
        return self._has_hidden_state and bool(self._untried() or not self._is_near_best())

    def _test_for_hidden_state(self) -> bool:
        """Whether the pay or the worth of some move's arrival depends on the episode so far."""
        splits = self._splits()
        if not any(better.any() for _, better, _ in splits):
            return False
        is_played = np.zeros(len(self._times), np.int8)
        is_played[self._surveyed : self._played] = 1
        features = [is_played, *history_features(self._moves, self._rewards, self._times)]
        return any(depends_on_history(groups, better, features) for groups, better, _ in splits)

    def _is_near_best(self) -> bool:
        """Whether the plan earns about what it could if every move had its best outcome so far."""
        moves, width = self._moves, len(self._atlas.rows)
        origins, targets = moves.tasks * width + moves.places, self._next * width + moves.arrivals
        kinds = kinds_of([origins, targets, moves.terminated])
        order = np.lexsort([-self._rewards, kinds])
        best = order[np.unique(kinds[order], return_index=True)[1]]
        values = np.zeros(len(self._machine.table) * width)
        for _ in range(self.horizon):
            worth = self._rewards[best] + (1 - moves.terminated[best]) * values[targets[best]]
            values[origins[best]] = -np.inf
            np.maximum.at(values, origins[best], worth)
        bound = self._by_episode(values[origins] * (self._times == 0)).mean()
        return bool(bound - self._by_episode(self._rewards).mean() <= MOST_SHORTFALL * abs(bound))

    def _add(self, walks: Sequence[Rollout], paid: Sequence[np.ndarray] = ()) -> None:
        for walk in walks:
            self._survey.enter(walk, self._atlas)
        self._rewards = np.concatenate([self._rewards, *paid])
        self._moves = self._atlas.moves(self._machine)
        states = self._atlas.states(self._machine)
        self._next = np.array([state for walk in states for state in walk[1:]])
        self._times = np.concatenate([np.arange(len(walk) - 1) for walk in states])
        self._walks = np.repeat(np.arange(len(states)), [len(walk) - 1 for walk in states])

    def _by_episode(self, values: np.ndarray) -> np.ndarray:
        """The sum over each of the plan's episodes."""
        played = slice(self._surveyed, self._played)
        return np.bincount(self._walks[played] - self._walks[played][0], values[played])

    def _onward(self) -> np.ndarray:
        """What the model expects after each step. A place that is new to it is worth nothing."""
        values = self._solution.values
        values = np.pad(values, ((0, 0), (0, len(self._atlas.rows) - values.shape[1])))
        going_on = self._solution.gamma * (1 - self._moves.terminated)
        return going_on * values[self._next, self._moves.arrivals]

    def _errors(self) -> np.ndarray:
        """Each step's temporal-difference error, or 0 for a move that the survey never tried."""
        errors = self._rewards + self._onward() - self._solution.worth[self._moves[:3]]
        return np.where(np.isfinite(errors), errors, 0)

    def _fits_exactly(self) -> bool:
        return bool(np.abs(self._errors()).max() <= _TOLERANCE * np.abs(self._rewards).max())

    def _splits(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For the pay and for what follows: each step's move, if it did well, and its value."""
        groups, tolerance = kinds_of([*self._moves[:3]]), _TOLERANCE * np.abs(self._rewards).max()
        # A time limit may end an episode as if it had terminated, so last steps are set apart.
        is_last = self._times == self.horizon - 1
        apart = np.where(is_last, groups.max() + 1, groups)
        outcomes = (groups, self._rewards), (apart, np.where(is_last, 0, self._onward()))
        return [(by, better_than_mean(by, values, tolerance), values) for by, values in outcomes]

    def _earliest(self, kinds: np.ndarray) -> np.ndarray:
        """For each kind in order, the step of that kind that comes soonest after a reset."""
        order = np.lexsort([self._times, kinds])
        return order[np.unique(kinds[order], return_index=True)[1]]

    def _trail_to(self, step: int) -> Trail:
        return self._atlas.trails[self._walks[step]][: self._times[step] + 2]

    def _tried(self) -> list[tuple[Trail, int]]:
        """The way to each move and its action, shuffled. Those that stay in place come first."""
        steps = self._survey.rng.permutation(self._earliest(kinds_of([*self._moves[:3]])))
        moved = self._moves.places[steps] != self._moves.arrivals[steps]
        trails = map(self._trail_to, steps[np.argsort(moved, kind="stable")])
        return [(trail[:-1], trail[-1][0]) for trail in trails]

    def _untried(self) -> list[tuple[Trail, int]]:
        """The same for the moves that no walk has made under a task with which it got there."""
        moves = self._moves
        tried = {*map(tuple, np.unique(np.column_stack(moves[:3]), axis=0).tolist())}
        is_over = moves.terminated | (self._times == self.horizon - 1)
        return [
            (self._trail_to(step), action)
            for step in self._earliest(kinds_of([self._next, moves.arrivals, is_over]))
            for action in range(self._survey.action_count)
            if not is_over[step] and (self._next[step], moves.arrivals[step], action) not in tried
        ]

    def _holding_walks(self, moves: list[tuple[Trail, int]], budget: int) -> list[Rollout]:
        """Each goes to a move and keeps repeating its action, which no survey would do.

        That finds the end of a corridor whose cells look alike, or a door that opens in time.
        """
        held, walks = int(np.clip(budget // max(len(moves), 1), *_HELD_STEPS)), []
        for ((_, start), *trail), last in moves:
            if budget <= 0:
                break
            actions = [action for action, _ in trail] + [last] * held
            walks.append(self._survey.probe(self._atlas.rows[start], actions[:budget]))
            budget -= walks[-1].steps
        return walks

    def _replays(self, budget: int) -> list[Rollout]:
        """Repeat, on fresh seeds, a walk to a better and to a worse outcome of the same move.

        Chance would change those outcomes, and a hidden state repeats them.
        """
        pairs = []
        for groups, better, values in self._splits():
            steps = self._earliest(2 * groups + better)
            for at in np.flatnonzero(better[steps]):
                worse, good = steps[at - 1], steps[at]
                pairs.append((values[good] - values[worse], good, worse))
        walks: list[Rollout] = []
        for step in dict.fromkeys(
            step for _, *both in sorted(pairs, reverse=True) for step in both
        ):
            (_, start), *trail = self._trail_to(step)
            rows, misses = [self._atlas.rows[place] for _, place in trail], 0
            for _ in range(_REPLAYS):
                walk = self._survey.probe(self._atlas.rows[start], [action for action, _ in trail])
                walks.append(walk)
                if (budget := budget - walk.steps) <= 0:
                    return walks
                misses += not np.array_equal(walk.rows(self._survey.layouts)[0][1:], rows)
                if misses == _MOST_MISSES:
                    break
        return walks
