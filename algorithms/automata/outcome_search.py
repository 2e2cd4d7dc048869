"""Finding the smallest task machine that predicts an outcome, such as the reward.

It is an iterated local search on the machine's gain (see `outcomes.py`) less its description
length. Few symbols switch a task, so the search keeps a table with a column for each of those
*triggers*, and runs its candidates only over the steps that hold a trigger, or an outcome that
is uncertain without memory.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
from scipy.special import gammaln

from ..kernels import kernel
from ..outcomes import CONCENTRATION, CONTEXT_COST, Outcomes, number_distinct
from .task_machine import START

MAX_STATES = 32
_FIRST_TASK = START + 1
_STATE_COST = 1.0
_OVERHEAD = 5_000
"""Making one table in Python, or calling the kernel, takes as long as this many steps."""
_MAX_FRUITLESS_RESTARTS = 10
_MAX_CLEARING_SYMBOLS = 4
_COST_REDUCTION, _MAX_REDUCED_EDITS = 0.7, 4


@dataclass(frozen=True)
class TriggerMachine:
    """A task machine that lists only its triggers. Other symbols lead from START to task 1."""

    triggers: tuple[int, ...]
    table: np.ndarray
    """(states, triggers): the next state."""

    @classmethod
    def with_one_task(cls) -> "TriggerMachine":
        return cls((), np.zeros((2, 0), np.int8))

    def step(self, state: int, symbol: int) -> int:
        """Return the next state."""
        if symbol in self.triggers:
            return int(self.table[state, self.triggers.index(symbol)])
        return max(state, _FIRST_TASK)

    def states(self, symbols: np.ndarray, resets: np.ndarray) -> np.ndarray:
        """Return the state after each row of concatenated episodes: (rows,)."""
        is_read = resets | np.isin(symbols, self.triggers)
        state, read = START, zip(symbols[is_read].tolist(), resets[is_read].tolist(), strict=True)
        states = [state := self.step(START if reset else state, symbol) for symbol, reset in read]
        return np.array(states)[np.cumsum(is_read) - 1]

    def simplified(self) -> "TriggerMachine":
        """Drop the states that cannot be reached, and the triggers that then switch nothing."""
        reached = _reached(self.table[None])[0]
        table = (np.cumsum(reached) - 1)[self.table[reached]].astype(np.int8)
        switches = (table != _default_targets(len(table))[:, None]).any(axis=0)
        return TriggerMachine(tuple(np.array(self.triggers)[switches].tolist()), table[:, switches])


class MachineSearch:
    """Searches on fixed episodes, until its candidates have been run over `budget` steps in all."""

    def __init__(
        self, symbols: np.ndarray, resets: np.ndarray, outcomes: Outcomes, budget: float
    ) -> None:
        """`symbols` and `resets` have an entry for each row of concatenated episodes."""
        self._budget, self._symbol_count = budget, len(np.unique(symbols))
        self._largest_symbol = int(symbols.max())
        self._uncertain_symbols = np.unique(np.roll(symbols, -1)[outcomes.rows]).tolist()
        """Those that are entered by a step with an uncertain outcome."""
        # Each pair of a context and an outcome has a label. The last label is for all other steps.
        labels = number_distinct(outcomes.contexts, outcomes.values)
        first, counts = np.unique(labels, return_index=True, return_counts=True)[1:]
        row_labels = np.full(len(symbols), len(first))
        row_labels[outcomes.rows] = labels
        self._likelihood = _likelihood_tables(
            outcomes.contexts[first], outcomes.priors[first], counts
        )

        # What follows an episode's last uncertain outcome changes no score.
        episodes, last_uncertain = np.cumsum(resets), np.full(int(resets.sum()) + 1, -1)
        last_uncertain[episodes[outcomes.rows]] = outcomes.rows
        matters = np.arange(len(symbols)) <= last_uncertain[episodes]
        self._symbols, self._resets = symbols[matters], resets[matters]
        self._labels, self._distinct_symbols = row_labels[matters], {*self._symbols.tolist()}
        self._is_needed = self._resets | (self._labels < len(first))

    def cost(self, machine: TriggerMachine) -> float:
        """Return the machine's description length, in nats."""
        return float(_costs(machine.table[None], self._symbol_count)[0])

    def search(self, start: TriggerMachine, rng: np.random.Generator) -> TriggerMachine:
        """Climb from `start`. Then perturb the best machine so far and climb again, repeatedly."""
        if not len(self._symbols):
            return TriggerMachine.with_one_task()
        best, best_score = self._climb(start)
        if not best.triggers and len(self._uncertain_symbols) <= _MAX_CLEARING_SYMBOLS:
            climbed = self._climb(self._best_cleared_flag())
            best, best_score = climbed if climbed[1] > best_score else (best, best_score)
        failures = 0
        while self._budget > 0 and failures < (_MAX_FRUITLESS_RESTARTS if best.triggers else 1):
            if failures:
                nearby, _ = self._climb(*_perturb(best, rng))
            else:
                # Two edits may gain only together, and a reduced cost lets the first one in.
                weight = 1 - _COST_REDUCTION
                nearby, _ = self._climb(best, cost_weight=weight, max_edits=_MAX_REDUCED_EDITS)
            machine, score = self._climb(nearby)
            failures = 0 if score > best_score + 1e-6 else failures + 1
            if not failures:
                best, best_score = machine, score
        return best

    def _best_cleared_flag(self) -> TriggerMachine:
        """Return the best flag that one symbol sets, and that those with uncertain outcomes clear.

        If a reward can be earned again and again, a flag that stays set explains little of it. So
        no single edit of the machine with one task may gain.
        """
        clearing = self._uncertain_symbols
        table = np.full((3, len(clearing) + 1), _FIRST_TASK, np.int8)
        table[_FIRST_TASK:, -1] += 1
        setting = sorted(self._distinct_symbols.difference(clearing))
        return self._best_of([table], [(*clearing, symbol) for symbol in setting], 1)[0]

    def _climb(
        self,
        machine: TriggerMachine,
        excluded: int = -1,
        cost_weight: float = 1,
        max_edits: int = 1_000,
    ) -> tuple[TriggerMachine, float]:
        """Make the best edit until none gains. The symbol `excluded` does not become a trigger."""
        best_of = partial(self._best_of, cost_weight=cost_weight)
        score = best_of([machine.table], [machine.triggers])[1]
        for _ in range(max_edits):
            triggers, table = machine.triggers, machine.table
            edited, edited_score = best_of(_revisions(table), [triggers])
            # Only if those gain nothing is it worth trying every other symbol.
            if edited_score <= score + 1e-6 and self._budget > 0:
                others = sorted(self._distinct_symbols - {*triggers, excluded})
                edited, edited_score = best_of(_extensions(table), [(*triggers, s) for s in others])
            if edited_score <= score + 1e-6:
                break
            machine, score = edited.simplified(), edited_score
        return machine, score

    def _best_of(
        self, tables: Iterable[np.ndarray], trigger_lists: list[tuple[int, ...]], cost_weight: float
    ) -> tuple[TriggerMachine, float]:
        """Score each table with each list of triggers, and return the best with its score."""
        by_size: dict[int, dict[bytes, np.ndarray]] = defaultdict(dict)
        for table in tables:
            by_size[len(table)][table.tobytes()] = table
        stacks = [np.array([*alike.values()], np.int8) for alike in by_size.values()]
        prepared = [(stack, _costs(stack, self._symbol_count), _padded(stack)) for stack in stacks]
        self._budget -= _OVERHEAD * sum(map(len, stacks))
        best = TriggerMachine.with_one_task(), -math.inf
        for triggers in trigger_lists:
            column_of = np.full(max((self._largest_symbol, *triggers)) + 1, len(triggers))
            column_of[[*triggers]] = range(len(triggers))
            columns = column_of[self._symbols]
            kept = np.flatnonzero(self._is_needed | (columns < len(triggers)))
            steps = columns[kept], self._resets[kept], self._labels[kept]
            for stack, costs, padded in prepared:
                scores = _gains(padded, *steps, *self._likelihood) - cost_weight * costs
                self._budget -= len(stack) * (len(kept) + stack.shape[1] * len(self._likelihood[0]))
                if scores.max() > best[1]:
                    best = TriggerMachine(triggers, stack[scores.argmax()]), float(scores.max())
            self._budget -= 2 * len(columns) + _OVERHEAD * len(prepared)
        return best


def _revisions(table: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the tables that differ by one edit, on the same triggers."""
    defaults = _default_targets(len(table))
    switches = table != defaults[:, None]
    for column in range(table.shape[1]):
        yield from _column_edits(table, column)
        yield _with_entries(table, slice(None), column, defaults)
    for state, into in permutations(range(_FIRST_TASK, len(table)), 2):
        if state != _FIRST_TASK:
            yield np.where(table == state, into, table)
            # The merged state may also have the switches of both.
            both = np.where(switches[into], table[into], table[state])
            merged = _with_entries(table, into, slice(None), both)
            yield np.where(merged == state, into, merged)


def _extensions(table: np.ndarray) -> Iterator[np.ndarray]:
    """Yield tables with one more trigger, in a last column."""
    defaults = _default_targets(len(table))
    wider = np.column_stack([table, defaults])
    yield from _column_edits(wider, -1)
    for column in range(table.shape[1]):
        # The new trigger acts as an old one does: beside it, or in its place.
        yield (duplicated := _with_entries(wider, slice(None), -1, table[:, column]))
        yield _with_entries(duplicated, slice(None), column, defaults)


def _column_edits(table: np.ndarray, column: int) -> Iterator[np.ndarray]:
    """Yield the tables in which one trigger acts differently."""
    new = len(table)
    for target in range(_FIRST_TASK, new):
        yield _with_entries(table, slice(_FIRST_TASK, None), column, target)
        for state in range(new):
            yield _with_entries(table, state, column, target)
    for state in range(new if new < MAX_STATES else 0):
        # It leads to a new task, which is a dead end or else a copy of where it led before.
        old = table[state, column]
        copy = np.where(table[old] == old, new, table[old])
        for row in np.full_like(copy, new), copy:
            yield (longer := _with_entries(np.vstack([table, row]), state, column, new))
        # Or the task's other switches wait until the trigger has occurred: all of them, or one.
        waiting = np.flatnonzero((table[state] != state) & (old == state))
        for others in [waiting, *waiting] if len(waiting) else []:
            yield _with_entries(longer, state, others, state)
    if 2 < new <= MAX_STATES // 2:
        yield from _with_flag(table, column)


def _with_flag(table: np.ndarray, column: int) -> Iterator[np.ndarray]:
    """Yield products with a flag that the trigger sets, as for things to fetch in any order."""
    tasks = len(table) - _FIRST_TASK
    product = np.vstack([table, table[_FIRST_TASK:] + tasks])
    product[_FIRST_TASK:, column] = np.tile(table[_FIRST_TASK:, column] + tasks, 2)
    yield product
    # Whatever led back to the first task may also clear the flag.
    flagged, returns = _FIRST_TASK + tasks, table[_FIRST_TASK + 1 :] == _FIRST_TASK
    cleared = _with_entries(product, flagged, returns.all(axis=0), _FIRST_TASK)
    cleared[flagged + 1 :][returns] = _FIRST_TASK
    yield cleared
    # One such trigger may then work only from one task, and only with the flag, as a delivery does.
    for state, other in zip(*np.nonzero(returns), strict=True):
        waiting = _with_entries(cleared, slice(_FIRST_TASK, None), other, range(1, len(product)))
        yield _with_entries(waiting, flagged + 1 + state, other, _FIRST_TASK)


def _perturb(machine: TriggerMachine, rng: np.random.Generator) -> tuple[TriggerMachine, int]:
    """Remove a trigger, a task or everything. Also return a trigger to do without at first."""
    table, column = machine.table, int(rng.integers(len(machine.triggers)))
    match rng.integers(4):
        case 0:
            return TriggerMachine.with_one_task(), machine.triggers[column]
        case 1 if len(table) > _FIRST_TASK + 2:
            state, into = rng.integers([_FIRST_TASK + 1, _FIRST_TASK], len(table))
            table = np.where(table == state, into, table).astype(np.int8)
        case _:
            # Its switches are taken at once, so that the tasks behind them are kept.
            defaults = _default_targets(len(table))
            skipped = np.where(table[:, column] == _FIRST_TASK, defaults, table[:, column])
            skipped[: _FIRST_TASK + 1] = _FIRST_TASK
            table = _with_entries(skipped[table], slice(None), column, defaults)
    return TriggerMachine(machine.triggers, table).simplified(), machine.triggers[column]


def _with_entries(table: np.ndarray, states: Any, columns: Any, targets: Any) -> np.ndarray:
    edited = table.copy()
    edited[states, columns] = targets
    return edited


def _default_targets(state_count: int) -> np.ndarray:
    """Return each state's next state after a symbol that is no trigger: (states,)."""
    return np.arange(state_count, dtype=np.int8).clip(_FIRST_TASK)


def _padded(tables: np.ndarray) -> np.ndarray:
    """Add a column for all other symbols to a stack of tables, (tables, states, triggers)."""
    defaults = np.broadcast_to(_default_targets(tables.shape[1])[:, None], (*tables.shape[:2], 1))
    return np.concatenate([tables, defaults], axis=2).astype(np.uint8)


def _reached(tables: np.ndarray) -> np.ndarray:
    """Return whether each state of each table can be reached: (tables, states)."""
    reached = np.tile(np.arange(tables.shape[1]) <= _FIRST_TASK, (len(tables), 1))
    newest = reached.copy()
    while newest.any():
        which, states = np.nonzero(newest)
        before = reached.copy()
        reached[which[:, None], tables[which, states]] = True
        newest = reached & ~before
    return reached


def _costs(tables: np.ndarray, symbol_count: int) -> np.ndarray:
    """Return each table's description length in nats: (tables,).

    A trigger is named once. Then its switches are listed, unless it leads all tasks to one, sets
    a flag, which moves half of the tasks on by one distance, or acts as an earlier trigger does.
    """
    reached = _reached(tables)
    tasks = reached.sum(axis=1, keepdims=True) - 1
    switches = (tables != _default_targets(tables.shape[1])[:, None]) & reached[..., None]
    count = switches.sum(axis=1)
    which_states = gammaln(tasks + 2) - gammaln(count + 1) - gammaln(tasks + 2 - count)
    costs = which_states + count * np.log(tasks)
    is_first = (tables == tables[:, _FIRST_TASK, None]) | ~reached[..., None]
    is_uniform = is_first[:, _FIRST_TASK:].all(axis=1) & ~switches[:, START]
    costs = np.where(is_uniform, np.minimum(costs, np.log(tasks) + 1), costs)
    shifts = tables - _default_targets(tables.shape[1])[:, None]
    is_shift = ((shifts == shifts.max(axis=1, keepdims=True)) | ~switches).all(axis=1)
    costs = np.where(is_shift & (2 * count == tasks), np.minimum(costs, 2 * np.log(tasks)), costs)
    reached_tables = tables * reached[..., None]
    are_equal = (reached_tables[..., None] == reached_tables[:, :, None]).all(axis=1)
    is_duplicate = np.tril(are_equal, -1).any(axis=2)
    costs = np.where(is_duplicate, np.minimum(costs, math.log(1 + tables.shape[2])), costs)
    named = (costs + math.log(3 * symbol_count)) * (count > 0)
    return named.sum(axis=1) + _STATE_COST * (tasks[:, 0] - 1)


def _likelihood_tables(
    contexts: np.ndarray, priors: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the last four arguments of `_gains`, from each label's context, prior and count."""
    offsets = np.cumsum(counts + 1) - (counts + 1)
    seen = np.arange((counts + 1).sum()) - np.repeat(offsets, counts + 1)
    prior = np.repeat(priors, counts + 1)
    weight = CONCENTRATION * prior
    numerators = gammaln(weight + seen) - gammaln(weight) - seen * np.log(prior)
    denominators = gammaln(CONCENTRATION + np.arange(counts.sum() + 1)) - gammaln(CONCENTRATION)
    first_labels = np.append(np.unique(contexts, return_index=True)[1], len(contexts))
    return offsets, first_labels, numerators, denominators


@kernel
def _gains(
    tables: np.ndarray,
    columns: np.ndarray,
    resets: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    first_labels: np.ndarray,
    numerators: np.ndarray,
    denominators: np.ndarray,
) -> np.ndarray:
    """Return what `Outcomes.gain` would give for the states of each table: (tables,)."""
    gains = np.zeros(len(tables))
    counts = np.zeros((tables.shape[1], len(offsets) + 1), np.int32)
    for index in range(len(tables)):
        table, state = tables[index], np.uint8(START)
        counts.fill(0)
        for step in range(len(columns)):
            state = table[np.uint8(START) if resets[step] else state, np.uint64(columns[step])]
            counts[state, np.uint64(labels[step])] += 1
        for context in range(len(first_labels) - 1):
            gain = -CONTEXT_COST
            for task in range(_FIRST_TASK, len(counts)):
                total = 0
                for label in range(first_labels[context], first_labels[context + 1]):
                    gain += numerators[offsets[label] + counts[task, label]]
                    total += counts[task, label]
                gain -= denominators[total]
            gains[index] += max(gain, 0.0)
    return gains
