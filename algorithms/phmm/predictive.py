"""The predictive distributions of a posterior draw: of the next state, and of the outcome.

Each is a posterior mean, read from the draw's sparse counts: the counts of the longest history,
plus the concentration times the distribution of the next back-off level. A history that never
occurred has no counts, so it backs off entirely.
"""

from numpy.typing import NDArray

from ..kernels import inlined, vectorised
from .histories import PAIR
from .posterior import WITHHELD, Posterior
from .weights import AFTER_STATE, POOLED, POOLED_SHORTER, SHORTER

KEY, ITEM, COUNT = range(3)  # the columns of a sparse table
MIN_REMAINDER = 1e-15  # of the probability, for outcomes that are not candidates
ABSENT = -1  # in place of the number of a history that the model lacks


@inlined
def look_up_histories(model: Posterior, history: NDArray, recent: NDArray) -> None:
    """Fill `history` with the number, or ABSENT, of each length of the `recent` cells."""
    width = len(model.popularity)
    history[0] = 0
    history[1] = 1 + recent[0] if recent[0] >= 0 else ABSENT
    for length in range(2, len(history)):
        history[length] = ABSENT
        if history[length - 1] != ABSENT and recent[length - 1] >= 0:
            key = history[length - 1] * width + recent[length - 1]
            history[length] = find_key(model.history_keys, key)


@inlined
def candidates_of(model: Posterior, cell: int) -> tuple[int, int]:
    """Return where the cell's candidates begin, and how many. An unknown cell has none."""
    if cell < 0:
        return 0, 0
    first = model.candidate_starts[cell]
    return first, model.candidate_starts[cell + 1] - first


@inlined
def outcome_probs(
    model: Posterior, draw: int, history: NDArray, state: int, probs: NDArray
) -> float:
    """Fill `probs` with p(candidate | history, state). Return the probability that remains."""
    first, n_candidates = candidates_of(model, history[1] - 1)
    any_state = model.overall.shape[1]
    table, starts = model.outcome_table, model.outcome_starts[draw]
    for candidate in range(n_candidates):
        probs[candidate] = 0.0
    own, pooled = 1.0, 0.0  # the probability that has backed off so far, by state and pooled
    for length in range(model.outcome_concentration.shape[1] - 1, 0, -1):
        concentration = model.outcome_concentration[draw, length]
        begin, end, total, withheld = _entries(table, starts, history[length], state)
        own /= total + concentration[SHORTER] + concentration[POOLED]
        for entry in range(begin, end):
            probs[table[entry, ITEM]] += own * table[entry, COUNT]
        own *= 1 + withheld / (concentration[SHORTER] + concentration[POOLED])
        pooled += own * concentration[POOLED]
        own *= concentration[SHORTER]

        begin, end, total, withheld = _entries(table, starts, history[length], any_state)
        pooled /= total + concentration[POOLED_SHORTER]
        for entry in range(begin, end):
            probs[table[entry, ITEM]] += pooled * table[entry, COUNT]
        pooled *= concentration[POOLED_SHORTER] + withheld
    remainder = 1.0
    for candidate in range(n_candidates):
        move = model.candidate_move[first + candidate]
        probs[candidate] += own * model.move_weights[draw, move, state]
        probs[candidate] += pooled * model.move_weights[draw, move, any_state]
        remainder -= probs[candidate]
    return max(remainder, MIN_REMAINDER)


@inlined
def add_mixed_outcomes(
    model: Posterior, draw: int, history: NDArray, own: NDArray, out: NDArray
) -> None:
    """Add to `out` the sum of `outcome_probs` over the states, with the weights `own` (K,).

    It reads each count once, where a call for each state would search for it. `own` is used up.
    """
    first, n_candidates = candidates_of(model, history[1] - 1)
    outcomes, any_state, pooled = model.candidate_outcome[first:], len(own), 0.0
    table, starts = model.outcome_table, model.outcome_starts[draw]
    for length in range(model.outcome_concentration.shape[1] - 1, 0, -1):
        concentration = model.outcome_concentration[draw, length]
        both = concentration[SHORTER] + concentration[POOLED]
        begin, stop = _span(starts, history[length])
        while begin < stop and table[begin, KEY] < any_state:
            state = table[begin, KEY]
            begin, end, total, withheld = _entries_from(table, begin, stop, state)
            share = own[state] / (total + both)
            for entry in range(begin, end):
                out[outcomes[table[entry, ITEM]]] += share * table[entry, COUNT]
            own[state], begin = share * (both + withheld), end
        pooled += total_of(own) * concentration[POOLED] / both
        for state in range(any_state):
            own[state] *= concentration[SHORTER] / both

        begin, end, total, withheld = _entries_from(table, begin, stop, any_state)
        pooled /= total + concentration[POOLED_SHORTER]
        for entry in range(begin, end):
            out[outcomes[table[entry, ITEM]]] += pooled * table[entry, COUNT]
        pooled *= concentration[POOLED_SHORTER] + withheld
    for candidate in range(n_candidates):
        weights = model.move_weights[draw, model.candidate_move[first + candidate]]
        out[outcomes[candidate]] += _dot(own, weights) + pooled * weights[any_state]


@inlined
def mean_by_state(
    model: Posterior, draw: int, history: NDArray, values: NDArray, out: NDArray
) -> None:
    """Fill `out` (K,) with the sum of the candidates' `values` x each state's `outcome_probs`."""
    first, n_candidates = candidates_of(model, history[1] - 1)
    table, starts, any_state, pooled = (
        model.outcome_table,
        model.outcome_starts[draw],
        len(out),
        0.0,
    )
    for state in range(any_state):
        out[state] = 0.0
    for candidate in range(n_candidates):
        weights = model.move_weights[draw, model.candidate_move[first + candidate]]
        for state in range(any_state):
            out[state] += values[candidate] * weights[state]
        pooled += values[candidate] * weights[any_state]
    for length in range(1, model.outcome_concentration.shape[1]):
        concentration = model.outcome_concentration[draw, length]
        span = _entries(table, starts, history[length], any_state)
        pooled = _posterior_mean(table, span, values, concentration[POOLED_SHORTER], pooled)
        both = concentration[SHORTER] + concentration[POOLED]
        shorter = concentration[SHORTER] / both
        for state in range(any_state):
            out[state] = shorter * out[state] + (1 - shorter) * pooled
        begin, stop = _span(starts, history[length])
        while begin < stop and table[begin, KEY] < any_state:
            key = table[begin, KEY]
            span = _entries_from(table, begin, stop, key)
            out[key] = _posterior_mean(table, span, values, both, out[key])
            begin = span[1]


@vectorised
def total_of(values: NDArray) -> float:
    """The sum, which compiles faster than `values.sum()`."""
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@vectorised
def _dot(first: NDArray, second: NDArray) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@inlined
def propagate(model: Posterior, draw: int, history: NDArray, belief: NDArray, out: NDArray) -> None:
    """Fill `out` (K,) with the sum over previous states of `belief` x p(state | previous, pair)."""
    n_states, table, starts = len(belief), model.state_table, model.state_starts[draw]
    concentration = model.state_concentration[draw]
    backed_off = 0.0
    for state in range(n_states):
        out[state] = 0.0
        backed_off += belief[state]
    begin, stop = _span(starts, history[PAIR])
    while begin < stop and table[begin, KEY] < n_states:
        previous = table[begin, KEY]
        begin, end, total, _ = _entries_from(table, begin, stop, previous)
        share = belief[previous] / (total + concentration[AFTER_STATE])
        for entry in range(begin, end):
            out[table[entry, ITEM]] += share * table[entry, COUNT]
        backed_off -= share * total
        begin = end
    for level in range(PAIR, 0, -1):
        begin, end, total, _ = _entries(table, starts, history[level], n_states)
        backed_off /= total + concentration[level]
        for entry in range(begin, end):
            out[table[entry, ITEM]] += backed_off * table[entry, COUNT]
        backed_off *= concentration[level]
    for state in range(n_states):
        out[state] += backed_off * model.overall[draw, state]


@inlined
def pick_state(model: Posterior, draw: int, history: NDArray, previous: int, uniform: float) -> int:
    """Sample from p(state | previous state, pair of cells), with one uniform number."""
    table, starts, n_states = model.state_table, model.state_starts[draw], model.overall.shape[1]
    for level in range(AFTER_STATE, 0, -1):
        key = previous if level == AFTER_STATE else n_states
        begin, end, total, _ = _entries(table, starts, history[min(level, PAIR)], key)
        concentration = model.state_concentration[draw, level]
        uniform *= total + concentration
        for entry in range(begin, end):
            if uniform < table[entry, COUNT]:
                return table[entry, ITEM]
            uniform -= table[entry, COUNT]
        uniform /= concentration
    return pick(model.overall[draw], uniform)


@inlined
def pick_outcome(
    model: Posterior, cell: int, probs: NDArray, remainder: float, uniform: float
) -> int:
    """Sample the outcome of a visit to `cell`, from what `outcome_probs` gave for it."""
    if uniform < remainder:
        return pick(model.popularity, uniform / remainder)
    first, n_candidates = candidates_of(model, cell)
    return model.candidate_outcome[first + pick(probs[:n_candidates], uniform - remainder)]


@inlined
def pick(probs: NDArray, uniform: float) -> int:
    """Sample an index from `probs`, by inverting their cumulative sum at `uniform`."""
    for index in range(len(probs) - 1):
        uniform -= probs[index]
        if uniform < 0:
            return index
    return len(probs) - 1


@inlined
def _entries(table: NDArray, starts: NDArray, history: int, key: int) -> tuple[int, int, int, int]:
    """Return the span of a history's entries with this key, their total, and the withheld count.

    The total includes the withheld count, whose probability goes to the shorter history.
    """
    begin, stop = _span(starts, history)
    return _entries_from(table, bisect(table[:, KEY], key, begin, stop), stop, key)


@inlined
def _span(starts: NDArray, history: int) -> tuple[int, int]:
    return (0, 0) if history == ABSENT else (starts[history], starts[history + 1])


@inlined
def _entries_from(table: NDArray, begin: int, stop: int, key: int) -> tuple[int, int, int, int]:
    """As `_entries`, for those that start at `begin`."""
    end, total = begin, 0
    while end < stop and table[end, KEY] == key:
        total += table[end, COUNT]
        end += 1
    if begin < end and table[begin, ITEM] == WITHHELD:
        return begin + 1, end, total, int(table[begin, COUNT])
    return begin, end, total, 0


@inlined
def find_key(keys: NDArray, key: int) -> int:
    """Return the index of `key` in the ascending `keys`, or ABSENT."""
    index = bisect(keys, key, 0, len(keys))
    return index if index < len(keys) and keys[index] == key else ABSENT


@inlined
def bisect(keys: NDArray, key: int, low: int, high: int) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@inlined
def condition_on_next(
    model: Posterior, draw: int, history: NDArray, belief: NDArray, later: NDArray, ratio: NDArray
) -> None:
    """Update `belief` with `later`, the smoothed belief at the next visit, which has `history`."""
    n_states, table, starts = len(belief), model.state_table, model.state_starts[draw]
    concentration = model.state_concentration[draw]
    propagate(model, draw, history, belief, ratio)
    expected = 0.0  # the mean of the ratio under each back-off level in turn
    for state in range(n_states):
        ratio[state] = later[state] / ratio[state] if later[state] > 0 else 0.0
        expected += model.overall[draw, state] * ratio[state]
    for level in range(1, PAIR + 1):
        span = _entries(table, starts, history[level], n_states)
        expected = _posterior_mean(table, span, ratio, concentration[level], expected)
    for state in range(n_states):
        if belief[state] > 0:
            span = _entries(table, starts, history[PAIR], state)
            belief[state] *= _posterior_mean(
                table, span, ratio, concentration[AFTER_STATE], expected
            )


@inlined
def _posterior_mean(
    table: NDArray, span: tuple[int, ...], values: NDArray, concentration: float, prior_mean: float
) -> float:
    """Return the mean of `values` under the counts in `span` and their back-off level."""
    total = (concentration + span[3]) * prior_mean
    for entry in range(span[0], span[1]):
        total += table[entry, COUNT] * values[table[entry, ITEM]]
    return total / (span[2] + concentration)
