"""Each kind of register against its definition on the whole history."""

from math import nan

import numpy as np
import pytest

from wayfold.algorithms.registers.candidates import age_registers, candidate_registers
from wayfold.algorithms.registers.register import EVERY_STEP, Kind, Register, advance
from wayfold.algorithms.registers.selection import register_values

LENGTH = 24


def item(values, index):
    return values[index] if 0 <= index < len(values) else nan


def defined_value(register, history):
    kind, column, number, event_column, event_value, differs, key, query, _ = register
    flags = [
        event_column == EVERY_STEP or (row[event_column] != event_value) == bool(differs)
        for row in history
    ]
    events = [row for row, flag in zip(history, flags, strict=True) if flag]
    values, asked = [row[column] for row in events], history[-1][query]
    match kind:
        case Kind.LAG:
            return item(values[::-1], number)
        case Kind.EARLY:
            return item(values, number)
        case Kind.LARGEST:
            return max(values, default=nan)
        case Kind.SMALLEST:
            return min(values, default=nan)
        case Kind.SUM:
            return sum(values) % (number or np.inf)
        case Kind.COUNT:
            return len(events) % (number or np.inf)
        case Kind.CAPPED_COUNT:
            return min(len(events), number)
        case Kind.SINCE:
            return flags[::-1].index(True) if events else nan
        case Kind.AGE:
            return min([True, *flags[1:]][::-1].index(True), number or np.inf)
        case Kind.BALANCE:
            return len(events) - sum(row[column] == number for row in history)
        case Kind.TALLY:
            return sum(row[key] == asked for row in events)
        case Kind.LOOKUP:
            earlier = events[: len(events) - flags[-1]]
            return item([row[column] for row in earlier if row[key] == asked][::-1], 0)
    held, taken = [], []
    for row, flag in zip(history, flags, strict=True):
        if flag:
            held.append(row[column])
            taken = []
        else:
            taken.append(held.pop(-1 if kind == Kind.STACK else 0) if held else nan)
    if number == 0:
        return item(held[::-1] if kind == Kind.STACK else held, 0)
    return item(taken[::-1], number - 1)


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_a_register_gives_what_its_definition_does(kind):
    rng = np.random.default_rng(kind)
    rows = rng.integers(0, [3, 3], (3 * LENGTH, 2)).astype(np.float32)
    resets = np.arange(len(rows)) % LENGTH == 0
    ages = age_registers(Register(Kind.SINCE, event_column=1, event_value=2), 0, 8)
    candidates = [each for each in candidate_registers(rows, LENGTH) | ages if each.kind == kind]
    assert candidates
    for index in rng.permutation(len(candidates))[:12]:
        register, expected, stepped = candidates[index], [], []
        for episode in rows.reshape(-1, LENGTH, 2).tolist():
            storage = [0.0] * register.storage_size
            stepped += [advance(register, row, storage) for row in episode]
            expected += [defined_value(register, episode[: t + 1]) for t in range(LENGTH)]
        np.testing.assert_array_equal(stepped, expected, err_msg=str(register))
        np.testing.assert_array_equal(register_values(register, rows, resets), expected)


def test_the_costs_are_those_of_a_code():
    rows = np.random.default_rng(0).integers(0, 4, (200, 2))
    costs = np.array([*candidate_registers(rows, 50).values()])
    assert np.exp(-costs).sum() == pytest.approx(1)


def test_wide_observations_give_a_bounded_number_of_candidates():
    rows = np.random.default_rng(0).integers(0, 5, (100, 500))
    assert len(candidate_registers(rows, 1_000)) < 10_000


@pytest.mark.parametrize(
    ("register", "words"),
    [
        (Register(Kind.LAG, 0, 32), "the card 32 steps ago"),
        (Register(Kind.EARLY, 0, 0), "the card at the first step"),
        (Register(Kind.COUNT, 0, 3, 1, 2), "how often the lamp was 12, modulo 3"),
        (Register(Kind.TALLY, key=0, query=1), "how often the card was what the lamp is now"),
    ],
)
def test_it_says_what_it_remembers_in_the_environments_own_numbers(register, words):
    assert register.describe(["the card", "the lamp"], [0, 10]) == words
