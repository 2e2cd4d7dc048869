"""Selecting the few registers that predict an outcome, by minimum description length.

The search is stepwise: it adds the register that gains most, and drops or replaces earlier ones.
A rule such as "the sum of two earlier symbols" shows in no single register, so where that stalls,
pairs and then triples of the simplest registers are tried together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from ..kernels import bare, inlined, kernel
from ..outcomes import CONCENTRATION, Outcomes, number_distinct
from .candidates import MAX_SYMBOL, age_registers, candidate_registers
from .register import Kind, Register, advance

MAX_REGISTERS = 8
MAX_STEPS, MAX_STEPS_FOR_COMBINATIONS = 8_000, 1_500
"""The search scores only the latest of the steps whose outcome is uncertain without memory."""
PAIRED, TRIPLED = 320, 48
"""How many of the simplest registers are tried in pairs, and in triples."""
REAL_LEVELS = 8
_MIN_NET_GAIN = 4.0
"""Nats that each register must gain beyond its cost, which makes a chance find rare."""

_advance = inlined(advance)  # `register.py` itself must load without numba.


@dataclass(frozen=True)
class Selection:
    """Some registers, with the levels to which the search rounded their values."""

    registers: list[Register]
    edges: list[np.ndarray]
    """For each register, the values at which its level rises."""
    cost: float
    """The description length, in nats."""

    def states(self, rows: np.ndarray, resets: np.ndarray) -> np.ndarray:
        """Number the combinations of levels after each row, (steps,), from 0."""
        pairs = zip(self.registers, self.edges, strict=True)
        levels = [_levels(register_values(each, rows, resets), edges) for each, edges in pairs]
        return number_distinct(np.zeros(len(rows), np.int64), *levels)

    def memories(self, observation_columns: int) -> "Selection":
        """Leave out the registers that only repeat the current observation."""
        kept = [i for i, each in enumerate(self.registers) if each.is_memory(observation_columns)]
        return Selection(
            [self.registers[i] for i in kept], [self.edges[i] for i in kept], self.cost
        )


def select_registers(
    rows: np.ndarray, resets: np.ndarray, outcomes: Outcomes, *, in_combination: bool = True
) -> Selection:
    """Return the registers that describe the outcomes most briefly, which may be none.

    `rows` is as `register_rows` gives it, and `resets`, (steps,), marks each episode's first.
    Without `in_combination`, it saves the time of trying pairs and triples.
    """
    if not len(outcomes):
        return Selection([], [], 0.0)
    outcomes = outcomes.last(MAX_STEPS)
    starts = np.flatnonzero(resets)
    first = starts[starts <= outcomes.rows[0]][-1]
    longest = int(np.diff(starts, append=len(rows)).max())

    # Of registers that give the same levels, the cheapest stands for all.
    distinct: dict[bytes, tuple[Register, np.ndarray, float]] = {}

    def select_with(more: dict[Register, float]) -> Selection:
        for register, cost in more.items():
            values = register_values(register, rows[first:], resets[first:])[outcomes.rows - first]
            levels = _levels(values, edges := _edges(values))
            if levels.min() < levels.max():
                distinct.setdefault(levels.tobytes(), (register, edges, cost + _MIN_NET_GAIN))
        if not distinct:
            return Selection([], [], 0.0)
        registers, all_edges, costs = zip(*distinct.values(), strict=True)
        table = np.frombuffer(b"".join(distinct), np.uint8).reshape(len(distinct), -1)
        chosen = sorted(_Stepwise(table, np.array(costs), outcomes).search(in_combination))
        cost = sum(costs[index] for index in chosen)
        return Selection([registers[i] for i in chosen], [all_edges[i] for i in chosen], cost)

    found = select_with(candidates := candidate_registers(rows, longest))
    ages: dict[Register, float] = {}
    for each in found.registers:
        if each.kind == Kind.SINCE:
            ages |= age_registers(each, candidates[each], longest)
    return select_with(ages) if ages else found


def register_values(register: Register, rows: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the register's value after each row of concatenated episodes: (steps,)."""
    values, storage = np.empty(len(rows)), np.zeros(register.storage_size)
    _run(Register(*map(int, register)), storage, np.asarray(rows, np.float32), resets, values)
    return values


@dataclass(frozen=True)
class _Stepwise:
    """The search, on a table of each candidate's level at each step: (candidates, steps)."""

    table: np.ndarray
    costs: np.ndarray
    outcomes: Outcomes

    def search(self, in_combination: bool) -> list[int]:
        chosen, score = self._improve([])
        for size, count in [(2, PAIRED), (3, TRIPLED)] * in_combination:
            for base in [[], *([chosen] if chosen and size == 2 else [])]:
                if self._is_exact(chosen):
                    return chosen
                other, other_score = self._improve(base + self._best_combination(base, size, count))
                if other_score > score:
                    chosen, score = other, other_score
        return chosen

    def _improve(self, chosen: list[int]) -> tuple[list[int], float]:
        """Make the best addition, removal or replacement, until none gains."""
        score = self._score(chosen)
        while True:
            best_score, best = max(self._neighbours(chosen), default=(score, chosen))
            if best_score <= score + 1e-6:
                return chosen, score
            chosen, score = best, best_score

    def _neighbours(self, chosen: list[int]) -> Iterator[tuple[float, list[int]]]:
        fewer = [[index for index in chosen if index != dropped] for dropped in chosen]
        yield from ((self._score(kept), kept) for kept in fewer)
        for kept in fewer + [chosen] * (len(chosen) < MAX_REGISTERS):
            scores = self._scores_with(kept, slice(None))
            yield scores.max(), [*kept, int(scores.argmax())]

    def _best_combination(self, base: list[int], size: int, count: int) -> list[int]:
        """Return the `size` registers, among the first `count`, that add most to `base`."""
        steps = MAX_STEPS_FOR_COMBINATIONS
        count = min(count, len(self.table))
        table = np.ascontiguousarray(self.table[[*range(count), *base], -steps:])
        short = _Stepwise(table, self.costs[[*range(count), *base]], self.outcomes.last(steps))
        best: tuple[float, list[int]] = -math.inf, []
        for others in combinations(range(count - 1), size - 1):
            after = others[-1] + 1
            scores = short._scores_with([*range(count, len(table)), *others], slice(after, count))
            best = max(best, (scores.max(), [*others, after + int(scores.argmax())]))
        return best[1]

    def _score(self, chosen: list[int]) -> float:
        if not chosen:
            return 0.0
        return float(self._scores_with(chosen[1:], slice(chosen[0], chosen[0] + 1))[0])

    def _scores_with(self, chosen: list[int], candidates: slice) -> np.ndarray:
        """Return the gain less the cost of `chosen`, with each of the candidates added in turn."""
        order, is_first = self._sorted_by_cell(chosen)
        values, priors = self.outcomes.values[order], self.outcomes.priors[order]
        levels = self.table[candidates]
        levels.flags.writeable = False  # numba would compile the kernel once for each case.
        gains = _gains(levels, order.astype("u4"), is_first.cumsum(), values.astype("u4"), priors)
        return gains - self.costs[candidates] - self.costs[chosen].sum()

    def _sorted_by_cell(self, chosen: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Order the steps by context and levels. Also mark where each run of equal ones begins."""
        keys = np.vstack([self.table[[*chosen]], self.outcomes.contexts.astype(np.uint16)])
        order = np.lexsort(keys)
        return order, np.append(True, np.diff(keys[:, order]).any(axis=0))

    def _is_exact(self, chosen: list[int]) -> bool:
        order, is_first = self._sorted_by_cell(chosen)
        return not (np.diff(self.outcomes.values[order]) * ~is_first[1:]).any()


def _edges(values: np.ndarray) -> np.ndarray:
    """Give each of a few whole numbers its own level, and cut other values at quantiles."""
    known = values[~np.isnan(values)]
    if not len(known):
        return known
    if np.ptp(known) <= MAX_SYMBOL and (known == known.round()).all():
        return np.arange(known.min(), known.max()) + 0.5
    distinct = np.unique(known)
    if len(distinct) <= 4 * REAL_LEVELS:
        return (distinct[1:] + distinct[:-1]) / 2
    return np.unique(np.quantile(known, np.arange(1, REAL_LEVELS) / REAL_LEVELS))


def _levels(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the level of each value, from 1. Having no value is level 0."""
    return np.where(np.isnan(values), 0, 1 + edges.searchsorted(values)).astype(np.uint8)


@bare
def _run(
    register: Register, storage: np.ndarray, rows: np.ndarray, resets: np.ndarray, out: np.ndarray
) -> None:
    for step in range(len(rows)):
        for slot in range(len(storage) if resets[step] else 0):
            storage[slot] = 0
        out[step] = _advance(register, rows[step], storage)


@kernel
def _gains(
    table: np.ndarray, order: np.ndarray, cells: np.ndarray, values: np.ndarray, priors: np.ndarray
) -> np.ndarray:
    """Return the gain of splitting the cells by each candidate's levels: (candidates,).

    The other arrays list the steps cell by cell. Predicting their outcomes one after another gives
    the Dirichlet-multinomial probability. Each count has a stamp, so that none has to be cleared.
    """
    most = 0
    for value in values:
        most = max(most, value)
    # The last column is each level's total.
    counts, stamps = np.zeros((256, most + 2)), np.zeros((256, most + 2), np.int64)
    gains, total = np.zeros(len(table)), np.uint32(most + 1)
    for candidate in range(len(table)):
        levels, numerator, denominator = table[candidate], 1.0, 1.0
        for i in range(len(order)):
            level, value, stamp = levels[order[i]], values[i], candidate * len(order) + cells[i]
            alike = counts[level, value] * (stamps[level, value] == stamp)
            seen = counts[level, total] * (stamps[level, total] == stamp)
            counts[level, value], counts[level, total] = alike + 1, seen + 1
            stamps[level, value] = stamps[level, total] = stamp
            numerator *= alike + CONCENTRATION * priors[i]
            denominator *= (seen + CONCENTRATION) * priors[i]
            if i % 32 == 31:
                gains[candidate] += math.log(numerator / denominator)
                numerator = denominator = 1.0
        gains[candidate] += math.log(numerator / denominator)
    return gains
