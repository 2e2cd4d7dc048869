"""The probability that a track enters a goal within some seconds, and how many tracks do.

The PHMM gives a track's state and its next cell. From there, some particles follow the PHMM's
states and others follow the track's habit. The forecast is a weighted mean of the two kinds' shares
that arrive in time.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.signal import convolve
from scipy.special import logsumexp, softmax

from ...core.errors import WayfoldError
from ..kernels import kernel
from .filtering import ForwardState, forecast, observe
from .habits import CELL, CONTEXT, Habits, HabitState, find_context, find_event, observe_habit
from .posterior import Posterior
from .predictive import ABSENT
from .simulation import (
    MIN_DEVIATION,
    N_PARTICLES,
    ArrivalQuery,
    DwellModel,
    event_ends,
    longest_history,
    simulate_by_habit,
    simulate_by_state,
)

MIN_BELIEF = 0.01  # No particles start from a less likely state.
MIN_MOVE_PROB = 1e-4  # A less likely next cell is skipped.
ROUNDED_DEVIATION = 0.35  # of an unfinished visit's log dwell, where the model has only one value


class ArrivalCache(NamedTuple):
    """The simulated results for one query, which every track that asks it shares."""

    query: ArrivalQuery
    dwells: NDArray[np.float64]  # (M, K, quantiles)
    by_state: NDArray[np.uint8]  # (H, M, K) 1 + the particles that arrive. 0: not simulated yet.
    event_outcome: NDArray[np.int64]  # (E,)
    event_next_context: NDArray[np.int64]  # (E,) the context that follows, or ABSENT
    habit_seconds: NDArray[np.float32]  # (R, A, G, particles) until arriving, or infinity
    by_habit: NDArray[np.float64]  # (R, A, G) the share of the particles that arrive


def new_arrival_cache(
    model: Posterior, habits: Habits, dwell: DwellModel, query: ArrivalQuery
) -> ArrivalCache:
    """Simulate from every context and habit. States are simulated later, as tracks reach them."""
    by_state = np.zeros((len(model.history_keys), *model.overall.shape), dtype=np.uint8)
    outcomes, next_context = event_ends(habits, len(query.goal))
    seconds = simulate_by_habit(habits, outcomes, next_context, query)
    by_habit = np.isfinite(seconds).mean(axis=3)
    dwells = dwell.quantiles()
    return ArrivalCache(query, dwells, by_state, outcomes, next_context, seconds, by_habit)


@kernel
def arrival_probabilities(
    model: Posterior,
    habits: Habits,
    cache: ArrivalCache,
    forward: ForwardState,
    habit_state: HabitState,
    visits: tuple[NDArray, NDArray, NDArray, NDArray],
) -> NDArray:
    """Filter through N visits, and return the (N,) probability of arriving after each.

    `visits` holds their steps, cells, sufficient statistics and dwell bins.
    """
    steps, cells, statistics, bins = visits
    probs = np.empty(len(cells))
    for i in range(len(cells)):
        first, cell = steps[i] == 0, cells[i]
        observe(model, forward, first, cell, statistics[i])
        observe_habit(habits, habit_state, len(model.popularity), first, cell, bins[i])
        probs[i] = arrival_after(model, habits, cache, forward, habit_state)
    return probs


@kernel
def arrival_after(
    model: Posterior,
    habits: Habits,
    cache: ArrivalCache,
    forward: ForwardState,
    habit_state: HabitState,
) -> float:
    """Return the probability of arriving in time, counted from the end of the latest visit."""
    by_state = _probability_by_state(model, cache, forward)
    if not len(habits.switch_prob):
        return by_state
    goal, (n_fits, n_habits) = cache.query.goal, habit_state.belief.shape
    moves, arriving, total = np.empty((1, len(goal))), np.zeros(n_fits), np.zeros(n_fits)
    forecast(model, forward, np.zeros((1, 1, 2)), moves)
    for outcome, move in enumerate(moves[0]):
        if move < MIN_MOVE_PROB:
            continue
        event = find_event(habits, habit_state, len(goal), outcome)
        next_context = find_context(habits, len(goal), outcome, habit_state.latest[CELL])
        for fit in range(n_fits):
            for habit in range(n_habits):
                weight = move * habit_state.belief[fit, habit]
                if event != ABSENT:
                    weight *= habits.event_probs[fit, event, habit] / habits.pooled_probs[event]
                total[fit] += weight
                if goal[outcome]:
                    arriving[fit] += weight
                elif next_context != ABSENT:
                    arriving[fit] += weight * cache.by_habit[fit, next_context, habit]
                elif outcome < len(goal) - 1:
                    arriving[fit] += weight * by_state
    by_habit = 0.0
    for fit in range(n_fits):
        by_habit += (arriving[fit] / total[fit] if total[fit] else by_state) / n_fits
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


@kernel
def _probability_by_state(model: Posterior, cache: ArrivalCache, forward: ForwardState) -> float:
    """Return that probability by the PHMM's states alone, simulating those not yet cached."""
    cached, seconds, prob = cache.by_state[longest_history(forward)], np.empty(N_PARTICLES), 0.0
    for draw, belief in enumerate(forward.belief):
        arriving = total = 0.0
        for state in range(len(belief)):
            if belief[state] < min(MIN_BELIEF, 1 / (len(belief) + 1)):
                continue
            if not cached[draw, state]:
                simulate_by_state(model, cache.dwells, forward, cache.query, draw, state, seconds)
                cached[draw, state] = 1
                for arrival_time in seconds:
                    cached[draw, state] += np.isfinite(arrival_time)
            arriving += belief[state] * (cached[draw, state] - 1) / N_PARTICLES
            total += belief[state]
        prob += arriving / total
    return prob / len(cached)


def arrival_during(
    model: Posterior,
    habits: Habits,
    dwell: DwellModel,
    cache: ArrivalCache,
    filtered: tuple[ForwardState, HabitState],
    visit: tuple[bool, int, float],
) -> float:
    """Return the probability of arriving in time, counted from now, during an unfinished visit.

    `visit` holds whether it is the track's first, its cell, and its seconds so far. `filtered` is
    the track before that visit, and is not changed.
    """
    (forward, habit_state), (first, cell, elapsed) = deepcopy(filtered), visit
    query, width = cache.query, len(model.popularity)
    observe(model, forward, first, cell, np.zeros(model.coefficients.shape[1]))
    observe_habit(habits, habit_state, width, first, cell, 0)

    # By state: each is weighted by its probability of lasting this long.
    log_survival = dwell.log_survival(np.array(elapsed))[..., 0]
    belief = softmax(np.log(forward.belief.clip(min=1e-300)) + log_survival, axis=1)
    belief[belief < min(MIN_BELIEF, 1 / (belief.shape[1] + 1))] = 0
    seconds = np.full((*belief.shape, N_PARTICLES), np.inf)
    for draw, state in np.argwhere(belief):
        simulate_by_state(model, cache.dwells, forward, query, draw, state, seconds[draw, state])
    in_time = _ends_in_time(dwell, elapsed, query.within - seconds)
    by_state = float(np.mean((belief * in_time).sum(axis=1) / belief.sum(axis=1)))
    if (context := habit_state.latest[CONTEXT]) == ABSENT:
        return by_state

    # By habit: the same for each habit and each event that can follow this context.
    events = slice(*habits.event_starts[context : context + 2])
    outcomes, next_context = cache.event_outcome[events], cache.event_next_context[events]
    mean, deviation = habits.log_dwell[events, :, None].swapaxes(0, 1)
    deviation = np.where(deviation > MIN_DEVIATION, deviation, ROUNDED_DEVIATION)
    event_dwell = DwellModel(mean, deviation, knee=0.0)
    is_dead_end = next_context[:, None, None] == ABSENT
    seconds = np.where(is_dead_end, np.inf, cache.habit_seconds[:, next_context])
    seconds[:, query.goal[outcomes]] = 0
    weights = np.log(habit_state.belief[:, None] * habits.event_probs[:, events].astype(float))
    weights += event_dwell.log_survival(np.array(elapsed))[..., 0]
    weights = np.exp(weights - logsumexp(weights, axis=(1, 2), keepdims=True))
    in_time = _ends_in_time(event_dwell, elapsed, query.within - seconds)
    by_habit = float((weights * in_time).sum(axis=(1, 2)).mean())
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


def _ends_in_time(dwell: DwellModel, elapsed: float, spare: NDArray) -> NDArray:
    """Return the probability that the visit ends in `spare` seconds, averaged over particles."""
    now, then = np.array(elapsed), elapsed + spare.clip(min=0).astype(float)
    log_survival = (dwell.log_survival(then) - dwell.log_survival(now)).clip(max=0)
    return -np.expm1(log_survival).mean(axis=-1)


class ArrivalCount(NamedTuple):
    """The expected number of tracks that arrive, and an interval that holds the true number."""

    expected: float
    low: int
    high: int


def expected_arrivals(probabilities: ArrayLike, *, confidence: float = 0.9) -> ArrivalCount:
    """Count how many of some tracks will arrive, from each one's probability.

    Parameters
    ----------
    probabilities
        For each track, the probability that it arrives, as a filter's `arrival` gives it.
    confidence
        The probability that the interval holds the true number.

    Returns
    -------
    ArrivalCount
        A named tuple of `expected`, `low` and `high`. The interval is exact if the tracks are
        independent and the probabilities are right.

    Examples
    --------
    >>> wayfold.expected_arrivals([0.5, 0.5, 1.0, 0.0])
    ArrivalCount(expected=2.0, low=1, high=3)
    """
    probs = np.asarray(probabilities, dtype=float)
    if probs.ndim != 1 or not ((probs >= 0) & (probs <= 1)).all():
        raise WayfoldError("Give one probability, from 0 to 1, for each track.")
    if not 0 < confidence < 1:
        raise WayfoldError(f"The confidence cannot be {confidence!r}. Give a share, such as 0.9.")
    tail = (1 - confidence) / 2
    low, high = np.searchsorted(np.cumsum(_poisson_binomial(probs)), [tail, 1 - tail])
    return ArrivalCount(float(probs.sum()), int(low), min(int(high), len(probs)))


def _poisson_binomial(probs: NDArray) -> NDArray:
    """Return the distribution of the number of successes, by convolving those of two halves."""
    if len(probs) <= 1:
        return np.append(1 - probs.sum(), probs)
    return convolve(*map(_poisson_binomial, np.array_split(probs, 2)))
