"""A register: a rule that turns the history of an episode into one number.

It reads *rows*: the columns of an observation, then those of the previous action. Most kinds attend
only to the steps at which an *event* occurs, such as "column 1 holds 3".
"""

from collections.abc import Sequence
from enum import IntEnum
from math import nan
from typing import Any, NamedTuple

NO_ACTION = -1
"""What the columns of the action hold after a reset."""
EVERY_STEP = -1
"""The `event_column` of a register that attends to all steps."""
_HEADER = 3
"""A register's storage begins with the number of events so far, and two numbers of its own."""


class Kind(IntEnum):
    """What a register gives. The numbers are a file format."""

    LAG = 0
    """The value at the event that came `number` events before the latest."""
    EARLY = 1
    """The value at the event with this `number`, counted from 0."""
    LARGEST = 2
    SMALLEST = 3
    SUM = 4
    """The sum of the values, modulo `number` unless that is 0."""
    COUNT = 5
    """The number of events, modulo `number` unless that is 0."""
    CAPPED_COUNT = 6
    """The number of events, up to `number`."""
    SINCE = 7
    """The steps since the latest event."""
    BALANCE = 8
    """The number of events, less the number of steps at which the value was `number`."""
    TALLY = 9
    """The number of events at which `key` held what `query` holds now."""
    LOOKUP = 10
    """The value at the latest earlier event at which `key` held what `query` holds now."""
    STACK = 11
    """Events push the value and other steps pop. With `number` 0 it gives the top, with 1 the
    value just popped, and with 2 the one popped before that."""
    QUEUE = 12
    """As STACK, but the oldest value leaves first."""
    AGE = 13
    """The steps since the latest event or else the reset, up to `number` unless that is 0."""


class Register(NamedTuple):
    """One rule. All fields are whole numbers, and their order is a file format."""

    kind: int
    column: int = 0
    """The column whose values it keeps."""
    number: int = 0
    event_column: int = EVERY_STEP
    event_value: int = 0
    event_differs: int = 0
    """1 if the event is that the column does not hold the value."""
    key: int = 0
    query: int = 0
    slots: int = 0
    """How many values it can hold."""

    @property
    def storage_size(self) -> int:
        return _HEADER + self.slots

    @property
    def columns(self) -> set[int]:
        """The columns that it reads."""
        return {self.column, self.event_column, self.key, self.query} - {EVERY_STEP}

    def is_memory(self, observation_columns: int) -> bool:
        """Return False if it only repeats a column of the current observation."""
        return (
            self != Register(Kind.LAG, self.column, slots=1) or self.column >= observation_columns
        )

    def describe(self, names: Sequence[str], offsets: Sequence[int]) -> str:
        """Say what it remembers. Adding a column's offset gives the environment's own numbers."""
        name, number = names[self.column], self.number
        event = "a step was taken"
        if is_gated := self.event_column != EVERY_STEP:
            value = self.event_value + offsets[self.event_column]
            event = f"{names[self.event_column]} was {'not ' * self.event_differs}{value}"
        when = f" when {event}" * is_gated
        modulo = f", modulo {number}" * bool(number)
        matching = f"{names[self.key]} was what {names[self.query]} is now{when}"
        match self.kind:
            case Kind.LAG if is_gated:
                earlier = f", {number} of those steps back" * bool(number)
                return f"{name} at the last step{when}{earlier}"
            case Kind.LAG:
                return f"{name} {number} step{'s' * (number > 1)} ago" if number else f"{name} now"
            case Kind.EARLY:
                return f"{name} at {f'step {number + 1}' if number else 'the first step'}{when}"
            case Kind.LARGEST | Kind.SMALLEST | Kind.SUM:
                return f"the {Kind(self.kind).name.lower()} of {name} so far{when}{modulo}"
            case Kind.COUNT:
                return f"how often {event}{modulo}" if is_gated else f"the step's number{modulo}"
            case Kind.CAPPED_COUNT:
                return f"how often {event}, up to {number}" if number > 1 else f"whether {event}"
            case Kind.SINCE:
                return f"how many steps ago {event}"
            case Kind.AGE:
                limit = f", up to {number}" * bool(number)
                return f"how many steps ago {event} or the episode began{limit}"
            case Kind.BALANCE:
                return f"how much more often {event} than {number + offsets[self.column]}"
            case Kind.TALLY:
                return f"how often {matching}"
            case Kind.LOOKUP:
                return f"{name} at the last step at which {matching}"
        order = "a stack" if self.kind == Kind.STACK else "a queue"
        return f"{order} of {name}, which grows{when} and otherwise shrinks"


def advance(register: Register, row: Any, storage: Any) -> float:
    """Update the storage, which starts as zeros, with one row. Return the value, or NaN for none.

    An agent runs this as it is. The search compiles it with numba, so it keeps to plain numbers.
    """
    kind, number, slots = register.kind, register.number, register.slots
    value = row[register.column]
    is_event = register.event_column == EVERY_STEP or (
        (row[register.event_column] != register.event_value) == register.event_differs
    )
    earlier = int(storage[0])
    count = storage[0] = earlier + is_event

    if kind == Kind.LAG:
        if is_event:
            storage[_HEADER + earlier % slots] = value
        return storage[_HEADER + count % slots] if count > number else nan
    if kind == Kind.EARLY:
        if is_event and earlier == number:
            storage[1] = value
        return storage[1] if count > number else nan
    if kind == Kind.LARGEST or kind == Kind.SMALLEST:
        if is_event and (earlier == 0 or (value > storage[1]) == (kind == Kind.LARGEST)):
            storage[1] = value
        return storage[1] if count else nan
    if kind == Kind.SUM:
        storage[1] += value * is_event
        return storage[1] % number if number else storage[1]
    if kind == Kind.COUNT:
        return count % number if number else count
    if kind == Kind.CAPPED_COUNT:
        return min(count, number)
    if kind == Kind.SINCE:
        storage[1] = 0 if is_event else storage[1] + 1
        return storage[1] if count else nan
    if kind == Kind.AGE:
        age = 0 if is_event else storage[1]
        storage[1] = age + 1
        return min(age, number) if number else age
    if kind == Kind.BALANCE:
        storage[1] += value == number
        return count - storage[1]
    if kind == Kind.TALLY:
        storage[_HEADER + int(row[register.key]) % slots] += is_event
        return storage[_HEADER + int(row[register.query]) % slots]
    if kind == Kind.LOOKUP:
        # Each key has two slots: whether it has a value, and the value.
        read = _HEADER + 2 * int(row[register.query]) % slots
        found = storage[read + 1] if storage[read] else nan
        if is_event:
            written = _HEADER + 2 * int(row[register.key]) % slots
            storage[written], storage[written + 1] = 1, value
        return found
    if kind == Kind.STACK:
        # It holds the depth, and the depth after the last push. Popped values stay in their slots.
        depth = max(int(storage[1]), 0) + 1 if is_event else int(storage[1]) - 1
        if is_event:
            storage[_HEADER + (depth - 1) % slots], storage[2] = value, depth
        storage[1], index = depth, depth - 1 + number
        return storage[_HEADER + index % slots] if 0 <= index < storage[2] else nan
    # A queue holds how many values have left it, and how many had at the last push.
    if is_event:
        storage[_HEADER + earlier % slots] = value
        storage[1] = storage[2] = min(storage[1], earlier)
    else:
        storage[1] += 1
    index = int(storage[1]) - number
    return storage[_HEADER + index % slots] if storage[2] <= index < count else nan
