"""One draw's predictive distributions, read from its sparse counts. Unseen histories back off."""

from numpy.typing import NDArray

from ..compiled import inlined
from .histories import ARRIVAL
from .posterior import WITHHELD, Posterior
from .weights import AFTER_STATE, ANY_SHORTER, POOLED, SHORTER

KEY, ITEM, COUNT = range(3)  # the columns of a sparse table
ABSENT = -1


@inlined
def extend_history(model: Posterior, history: NDArray, recent: NDArray) -> None:
    """Fill `history` with the number of each length of `recent`, latest cell first, or ABSENT."""
    width = len(model.popularity)
    history[0] = 0
    history[1] = 1 + recent[0] if recent[0] >= 0 else ABSENT
    for length in range(2, len(history)):
        history[length] = ABSENT
        if history[length - 1] != ABSENT and recent[length - 1] >= 0:
            key = history[length - 1] * width + recent[length - 1]
            at = bisect(model.history_keys, key, 0, len(model.history_keys))
            if at < len(model.history_keys) and model.history_keys[at] == key:
                history[length] = at


@inlined
def options_of(model: Posterior, cell: int) -> tuple[int, int]:
    """Where the cell's options begin, and how many it has. A negative cell is unknown."""
    if cell < 0:
        return 0, 0
    return model.option_starts[cell], model.option_starts[cell + 1] - model.option_starts[cell]


@inlined
def outcome_chances(
    model: Posterior, draw: int, history: NDArray, state: int, chances: NDArray
) -> float:
    """Fill `chances` with p(option | history, state). Returns the probability that is left."""
    first, n_options = options_of(model, history[1] - 1)
    any_state = model.overall.shape[1]
    table, starts = model.outcome_table, model.outcome_starts[draw]
    for option in range(n_options):
        chances[option] = 0.0
    own, pooled = 1.0, 0.0  # what has been passed down so far, with the state and without
    for length in range(model.outcome_concentration.shape[1] - 1, 0, -1):
        concentration = model.outcome_concentration[draw, length]
        begin, end, total, withheld = _row(table, starts, history[length], state)
        own /= total + concentration[SHORTER] + concentration[POOLED]
        for entry in range(begin, end):
            chances[table[entry, ITEM]] += own * table[entry, COUNT]
        own *= 1 + withheld / (concentration[SHORTER] + concentration[POOLED])
        pooled += own * concentration[POOLED]
        own *= concentration[SHORTER]

        begin, end, total, withheld = _row(table, starts, history[length], any_state)
        pooled /= total + concentration[ANY_SHORTER]
        for entry in range(begin, end):
            chances[table[entry, ITEM]] += pooled * table[entry, COUNT]
        pooled *= concentration[ANY_SHORTER] + withheld
    left = 1.0
    for option in range(n_options):
        move = model.option_move[first + option]
        chances[option] += own * model.move_weights[draw, state, move]
        chances[option] += pooled * model.move_weights[draw, any_state, move]
        left -= chances[option]
    return max(left, 1e-15)


@inlined
def propagate(model: Posterior, draw: int, history: NDArray, belief: NDArray, out: NDArray) -> None:
    """`out` = sum over the state before of `belief` x p(state | that state, this arrival)."""
    n_states, table, starts = len(belief), model.state_table, model.state_starts[draw]
    concentration = model.state_concentration[draw]
    passed_up = 0.0
    for state in range(n_states):
        out[state] = 0.0
    for before in range(n_states):
        if belief[before] > 0:
            begin, end, total, _ = _row(table, starts, history[ARRIVAL], before)
            share = belief[before] / (total + concentration[AFTER_STATE])
            for entry in range(begin, end):
                out[table[entry, ITEM]] += share * table[entry, COUNT]
            passed_up += share * concentration[AFTER_STATE]
    for level in range(ARRIVAL, 0, -1):
        begin, end, total, _ = _row(table, starts, history[level], n_states)
        passed_up /= total + concentration[level]
        for entry in range(begin, end):
            out[table[entry, ITEM]] += passed_up * table[entry, COUNT]
        passed_up *= concentration[level]
    for state in range(n_states):
        out[state] += passed_up * model.overall[draw, state]


@inlined
def pick_state(model: Posterior, draw: int, history: NDArray, before: int, uniform: float) -> int:
    """A draw from p(state | state before, arrival), made from one uniform number."""
    table, n_states = model.state_table, model.overall.shape[1]
    for level in range(AFTER_STATE, 0, -1):
        key = before if level == AFTER_STATE else n_states
        begin, end, total, _ = _row(
            table, model.state_starts[draw], history[min(level, ARRIVAL)], key
        )
        concentration = model.state_concentration[draw, level]
        uniform *= total + concentration
        for entry in range(begin, end):
            if uniform < table[entry, COUNT]:
                return table[entry, ITEM]
            uniform -= table[entry, COUNT]
        uniform /= concentration
    return pick(model.overall[draw], uniform)


@inlined
def pick(chances: NDArray, uniform: float) -> int:
    for index in range(len(chances) - 1):
        uniform -= chances[index]
        if uniform < 0:
            return index
    return len(chances) - 1


@inlined
def _row(table: NDArray, starts: NDArray, history: int, key: int) -> tuple[int, int, int, int]:
    """The span of a history's entries with this key, their total count, and the withheld count.

    The total includes what was withheld, whose probability goes to the shorter history.
    """
    if history == ABSENT:
        return 0, 0, 0, 0
    begin = end = bisect(table[:, KEY], key, starts[history], starts[history + 1])
    total = 0
    while end < starts[history + 1] and table[end, KEY] == key:
        total += table[end, COUNT]
        end += 1
    if begin < end and table[begin, ITEM] == WITHHELD:
        return begin + 1, end, total, int(table[begin, COUNT])
    return begin, end, total, 0


@inlined
def bisect(keys: NDArray, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low
