"""The registers that are worth trying on some episodes, each with its description length."""

import math
from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from ..batches import SimilarityBatch
from .register import EVERY_STEP, NO_ACTION, Kind, Register

MAX_LAG = 512
"""The longest delay line, and the depth of a stack or a queue."""
MAX_SYMBOL = 253
"""Only a column of whole numbers from 0 to this can define an event or be a key."""
MAX_FAMILY_SIZE = 1_200
"""A larger family is cut short or left out, so that wide observations stay affordable."""
_MAX_EARLY_STEP = 16
_MODULI = 2, 3, 4, 5


def register_rows(batch: SimilarityBatch, *, with_actions: bool = True) -> np.ndarray:
    """Return the rows that registers read: (steps, columns)."""
    actions = np.where(batch.times[:, None] > 0, batch.actions, NO_ACTION)
    return np.hstack([batch.observations, actions] if with_actions else [batch.observations])


def are_symbolic(rows: np.ndarray) -> np.ndarray:
    """Return whether each column holds only small whole numbers: (columns,)."""
    return ((rows == rows.round()) & (rows >= NO_ACTION) & (rows <= MAX_SYMBOL)).all(axis=0)


def candidate_registers(rows: np.ndarray, longest: int) -> dict[Register, float]:
    """Return the registers for episodes of up to `longest` rows, with costs in nats, least first.

    A register's cost is that of naming its family, and then naming it within the family.
    """
    families = [family for family in _families(rows, longest) if family]
    costs: dict[Register, float] = {}
    for family in families:
        # Small lags and early steps are likelier than large ones.
        weights = [1 / (1 + each.number * (each.kind <= Kind.EARLY)) for each in family]
        total = len(families) * sum(weights)
        costs |= {each: math.log(total / w) for each, w in zip(family, weights, strict=True)}
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def age_registers(since: Register, cost: float, longest: int) -> dict[Register, float]:
    """Return the variants of a SINCE register that count from the reset too, with their costs.

    There is one for each limit, which is too many to try for every event.
    """
    limits = range(min(longest, MAX_SYMBOL))
    return {since._replace(kind=Kind.AGE, number=n): cost + math.log(2 + n) for n in limits}


def _families(rows: np.ndarray, longest: int) -> Iterator[list[Register]]:
    columns = np.flatnonzero(np.ptp(rows, axis=0)).tolist()
    is_symbolic = are_symbolic(rows)
    symbolic = [column for column in columns if is_symbolic[column]]
    values = {c: [int(v) for v in np.unique(rows[:, c]) if v != NO_ACTION] for c in symbolic}
    equal = [(column, value, 0) for column in symbolic for value in values[column]]
    events = equal + [(c, value, 1) for c, value, _ in equal if len(values[c]) > 2]
    depth = min(longest, MAX_LAG)

    def affordable(*choices: list) -> Iterator[tuple]:
        return product(*choices) if math.prod(map(len, choices)) <= MAX_FAMILY_SIZE else iter(())

    per_column = max(MAX_FAMILY_SIZE // max(len(columns), 1), 2)
    lags = range(min(depth + 1, longest, per_column))
    yield [Register(Kind.LAG, c, lag, slots=lag + 1) for lag in lags for c in columns]
    steps = range(min(_MAX_EARLY_STEP, longest, per_column))
    yield [Register(Kind.EARLY, column, step) for step in steps for column in columns]
    yield [Register(kind, c) for kind in (Kind.LARGEST, Kind.SMALLEST, Kind.SUM) for c in columns]
    moduli = {c: {*_MODULI, values[c][-1] + 1} - {1} for c in symbolic}
    yield [Register(Kind.SUM, c, modulus) for c in symbolic for modulus in sorted(moduli[c])]
    yield [Register(Kind.COUNT, 0, modulus) for modulus in (0, *_MODULI)]

    for kind, numbers in [
        (Kind.COUNT, [0]),
        (Kind.COUNT, [*_MODULI]),
        (Kind.CAPPED_COUNT, [1]),
        (Kind.CAPPED_COUNT, [2, 3, 4]),
        (Kind.SINCE, [0]),
    ]:
        yield [Register(kind, 0, number, *event) for number, event in affordable(numbers, equal)]
    pairs = [(column, *pair) for column in symbolic for pair in combinations(values[column], 2)]
    yield [Register(Kind.BALANCE, c, less, c, more) for ((c, more, less),) in affordable(pairs)]

    for kind, numbers in [
        (Kind.LAG, [0]),
        (Kind.LAG, [1, 2, 3]),
        (Kind.EARLY, [0]),
        (Kind.SUM, [0]),
        (Kind.STACK, [0, 1, 2]),
        (Kind.QUEUE, [0, 1, 2]),
    ]:
        slots = {Kind.STACK: depth, Kind.QUEUE: depth}.get(kind, 0)
        yield [
            Register(kind, column, n, *event)._replace(slots=n + 1 if kind == Kind.LAG else slots)
            for n, column, event in affordable(numbers, columns, events)
            if event[0] != column or event[2]  # Otherwise it would keep a constant.
        ]

    # One slot more than there are values, for NO_ACTION.
    keys = [(k, q, max(values[k] + values[q]) + 2) for k, q in affordable(symbolic, symbolic)]
    for gates in [(EVERY_STEP, 0, 0)], events:
        yield [
            Register._make((Kind.TALLY, 0, 0, *event, key, query, slots))
            for event, (key, query, slots) in affordable(gates, keys)
        ]
        yield [
            Register._make((Kind.LOOKUP, column, 0, *event, key, query, 2 * slots))
            for column, event, (key, query, slots) in affordable(columns, gates, keys)
            if column != key
        ]
