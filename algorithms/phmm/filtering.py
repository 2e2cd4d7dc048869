"""The forward pass of equation 1, one visit at a time, and forecasts from its beliefs.

The next cell is forecast exactly. Later ones come from particles, each of which adds its whole
next-step distribution and not only the cell it lands in. Every forecast uses the same table of
random numbers, so it depends on nothing but the track so far.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import bare, inlined
from .histories import ARRIVAL
from .posterior import WITHHELD, Posterior
from .weights import AFTER_STATE, ANY_SHORTER, POOLED, SHORTER

# One draw's predictive distributions, read from its sparse counts. Unseen histories back off.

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


UNKNOWN = -1
"""A cell that training never saw."""

NEGLIGIBLE = 1e-12  # a state with less belief is passed over in a forecast


class Tracker(NamedTuple):
    """What is known about one track, and room to work in."""

    belief: NDArray[np.float64]  # (M, K) p(state | visits so far) under each draw
    recent: NDArray[np.int64]  # (max(O, 2),) the latest cells first
    history: NDArray[np.int64]  # (max(O, 2) + 1,)
    particle_recent: NDArray[np.int64]
    particle_history: NDArray[np.int64]
    chances: NDArray[np.float64]  # (most options,)
    scratch: NDArray[np.float64]  # (2, K)


def new_tracker(model: Posterior) -> Tracker:
    depth = max(model.outcome_concentration.shape[1] - 1, ARRIVAL)
    recent, history = np.zeros(depth, dtype=np.int64), np.zeros(depth + 1, dtype=np.int64)
    return Tracker(
        np.zeros_like(model.overall),
        recent,
        history,
        recent.copy(),
        history.copy(),
        np.zeros(np.diff(model.option_starts).max()),
        np.zeros((2, model.overall.shape[1])),
    )


@bare
def observe(
    model: Posterior, tracker: Tracker, first: bool, cell: int, statistics: NDArray
) -> float:
    """Take in one finished visit. Returns its log density given the earlier ones."""
    if first:
        tracker.recent[:] = len(model.popularity) - 1
        tracker.belief[:] = 0.0
        tracker.belief[:, 0] = 1.0
    elif cell != UNKNOWN:
        _weigh_by_move(model, tracker, cell)
    shift(tracker.recent, cell)
    extend_history(model, tracker.history, tracker.recent)
    prior, score = tracker.scratch[0], tracker.scratch[1]
    evidence = -np.inf
    for draw in range(len(tracker.belief)):
        belief = tracker.belief[draw]
        propagate(model, draw, tracker.history, belief, prior)
        score[:] = 0.0
        for column in range(len(statistics)):
            for state in range(len(score)):
                score[state] += statistics[column] * model.coefficients[draw, column, state]
        best, total = -np.inf, 0.0
        for state in range(len(score)):
            best = max(best, score[state])
        for state in range(len(score)):
            belief[state] = prior[state] * np.exp(score[state] - best)
            total += belief[state]
        for state in range(len(score)):
            belief[state] = belief[state] / total if belief[state] > NEGLIGIBLE * total else 0.0
        evidence = np.logaddexp(evidence, best + np.log(total))
    return evidence - np.log(len(tracker.belief))


@inlined
def _weigh_by_move(model: Posterior, tracker: Tracker, cell: int) -> None:
    """The cell that was entered is evidence about the state before."""
    first, n_options = options_of(model, tracker.recent[0])
    taken = -1
    for option in range(n_options):
        if model.option_outcome[first + option] == cell:
            taken = option
    for draw in range(len(tracker.belief)):
        for state in range(tracker.belief.shape[1]):
            if tracker.belief[draw, state] > 0:
                left = outcome_chances(model, draw, tracker.history, state, tracker.chances)
                chance = tracker.chances[taken] if taken >= 0 else 0.0
                tracker.belief[draw, state] *= chance + left * model.popularity[cell]


@bare
def forecast(model: Posterior, tracker: Tracker, uniforms: NDArray, out: NDArray) -> None:
    """Fill `out` (horizons, S + 1). `uniforms` is (horizons, particles, 2)."""
    n_draws, n_states = tracker.belief.shape
    leave, n_particles = len(model.popularity) - 1, uniforms.shape[1]
    out[:] = 0.0
    for draw in range(n_draws):
        for state in range(n_states):
            if tracker.belief[draw, state] > 0:
                outcome_chances(model, draw, tracker.history, state, tracker.chances)
                weight = tracker.belief[draw, state] / n_draws
                _add(model, tracker.recent[0], tracker.chances, weight, out[0])

    recent, history = tracker.particle_recent, tracker.particle_history
    for particle in range(n_particles if len(out) > 1 else 0):
        draw = particle % n_draws
        for index in range(len(recent)):
            recent[index] = tracker.recent[index]
        state = pick(tracker.belief[draw], uniforms[0, particle, 0])
        for horizon in range(len(out)):
            if recent[0] == leave:
                out[horizon, leave] += 1 / n_particles
                continue
            extend_history(model, history, recent)
            if horizon:
                state = pick_state(model, draw, history, state, uniforms[horizon, particle, 0])
            left = outcome_chances(model, draw, history, state, tracker.chances)
            if horizon:
                _add(model, recent[0], tracker.chances, 1 / n_particles, out[horizon])
            uniform = uniforms[horizon, particle, 1]
            first, n_options = options_of(model, recent[0])
            if uniform < left:
                shift(recent, pick(model.popularity, uniform / left))
            else:
                option = pick(tracker.chances[:n_options], uniform - left)
                shift(recent, model.option_outcome[first + option])

    for horizon in range(len(out)):
        left = max(1 - out[horizon].sum(), NEGLIGIBLE)
        for outcome in range(leave + 1):
            out[horizon, outcome] += left * model.popularity[outcome]


@inlined
def _add(model: Posterior, cell: int, chances: NDArray, weight: float, out: NDArray) -> None:
    first, n_options = options_of(model, cell)
    for option in range(n_options):
        out[model.option_outcome[first + option]] += weight * chances[option]


@inlined
def shift(recent: NDArray, cell: int) -> None:
    for index in range(len(recent) - 1, 0, -1):
        recent[index] = recent[index - 1]
    recent[0] = cell
