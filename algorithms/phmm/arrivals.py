"""How many of some independent tracks arrive."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.signal import convolve
from scipy.special import logsumexp, softmax

from ...core.errors import WayfoldError
from ..kernels import bare, inlined, kernel
from .filtering import (
    ABSENT,
    Tracker,
    extend_history,
    forecast,
    observe,
    options_of,
    outcome_chances,
    pick,
    pick_state,
    shift,
)
from .habits import (
    ARRIVAL,
    CELL,
    DOUBLINGS,
    LEAST_DEVIATION,
    Dwell,
    Follower,
    Habits,
    find_arrival,
    find_event,
    follow,
)
from .posterior import Posterior

# Simulated walkers, which draw dwells and next cells until they arrive, leave or are too late.
#
# A walker's random numbers depend on where it starts and on nothing else, so a forecast is the same
# whichever others are asked for.

WALKERS = 16  # from each start
MOST_STEPS = 5_000  # of one walker


class Question(NamedTuple):
    goal: NDArray[np.bool_]  # (S + 1,) the cells that count as arriving
    within: float  # seconds


@bare
def walk_by_state(
    model: Posterior,
    dwells: NDArray,
    tracker: Tracker,
    question: Question,
    draw: int,
    start: int,
    out: NDArray,
) -> None:
    """Fill `out` with the seconds from the latest visit's end to the goal, or infinity.

    `dwells` is (M, K, quantiles), and `start` that visit's state.
    """
    recent, history = tracker.particle_recent, tracker.particle_history
    origin = (longest_history(tracker) * len(dwells) + draw) * dwells.shape[1] + start
    for walker in range(len(out)):
        stream = origin * len(out) + walker
        for index in range(len(recent)):
            recent[index] = tracker.recent[index]
        extend_history(model, history, recent)
        state, seconds, out[walker] = start, 0.0, np.inf
        for step in range(MOST_STEPS):
            uniform = _uniform(stream, 3 * step)
            if step == 0:  # the first moves are spread evenly
                uniform = (walker + uniform) / len(out)
            left = outcome_chances(model, draw, history, state, tracker.chances)
            first, n_options = options_of(model, recent[0])
            if uniform < left:
                cell = pick(model.popularity, uniform / left)
            else:
                option = pick(tracker.chances[:n_options], uniform - left)
                cell = model.option_outcome[first + option]
            if question.goal[cell]:
                out[walker] = seconds
            if question.goal[cell] or cell == len(question.goal) - 1:
                break
            shift(recent, cell)
            extend_history(model, history, recent)
            state = pick_state(model, draw, history, state, _uniform(stream, 3 * step + 1))
            seconds += dwells[draw, state, int(dwells.shape[2] * _uniform(stream, 3 * step + 2))]
            if seconds > question.within:
                break


@inlined
def longest_history(tracker: Tracker) -> int:
    """The number of the longest known one, which is all that the model remembers of the route."""
    longest = 0
    for number in tracker.history:
        longest = max(longest, number)
    return longest


@kernel
def walk_by_habit(
    habits: Habits, outcomes: NDArray, onward: NDArray, question: Question
) -> NDArray:
    """(R, A, G, WALKERS) seconds from each arrival to the goal, or infinity."""
    n_fits, _, n_habits = habits.chances.shape
    shape = n_fits, len(habits.arrival_keys), n_habits, WALKERS
    times = np.full(shape, np.inf, np.float32)
    stream = -1
    for fit, start, start_habit, walker in np.ndindex(shape):
        arrival, habit, seconds, stream = start, start_habit, 0.0, stream + 1
        for step in range(MOST_STEPS):
            afresh = _uniform(stream, 3 * step) / habits.switching[fit]
            if afresh < 1:
                habit = int(afresh * n_habits)
            uniform = _uniform(stream, 3 * step + 1)
            if step == 0:
                uniform = (walker + uniform) / WALKERS
            first, end = habits.event_starts[arrival], habits.event_starts[arrival + 1]
            event = first + pick(habits.chances[fit, first:end, habit], uniform)
            score = np.sqrt(12) * (_uniform(stream, 3 * step + 2) - 0.5)
            seconds += np.exp(habits.log_dwell[event, 0] + habits.log_dwell[event, 1] * score)
            if seconds > question.within:
                break
            if question.goal[outcomes[event]]:
                times[fit, start, start_habit, walker] = seconds
                break
            arrival = onward[event]
            if arrival == ABSENT:
                break
    return times


@kernel
def event_ends(habits: Habits, width: int) -> tuple[NDArray, NDArray]:
    """(E,) each event's outcome, and the arrival that follows it or ABSENT."""
    outcomes, onward = np.empty_like(habits.event_keys), np.empty_like(habits.event_keys)
    for event, key in enumerate(habits.event_keys):
        arrival, outcomes[event] = divmod(key // DOUBLINGS, width)
        cell = habits.arrival_keys[arrival] // width % width
        onward[event] = find_arrival(habits, width, outcomes[event], cell)
    return outcomes, onward


@inlined
def _uniform(stream: int, position: int) -> float:
    """SplitMix64's number at that position of a stream."""
    bits = np.uint64(stream * 3 * MOST_STEPS + position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


# The chance of entering a goal within some seconds.
#
# The PHMM gives a track's state and its next cell. From there, some walkers follow the PHMM's
# states and others the track's habit, and the forecast is a weighted mean of the two.

LEAST_BELIEF = 0.01  # a less likely state sends no walkers
LEAST_MOVE = 1e-4  # a less likely next cell is passed over
ROUNDED_SPREAD = 0.35  # of a running visit's log dwell, where the model knows but one value


class Walks(NamedTuple):
    """What the walkers have found for one question."""

    question: Question
    dwells: NDArray[np.float64]  # (M, K, quantiles)
    by_state: NDArray[np.uint8]  # (H, M, K) one more than those who arrive. 0: none sent yet.
    event_outcome: NDArray[np.int64]  # (E,)
    event_onward: NDArray[np.int64]  # (E,) the arrival that follows, or ABSENT
    habit_seconds: NDArray[np.float32]  # (R, A, G, walkers)
    by_habit: NDArray[np.float64]  # (R, A, G) the share who arrive


def new_walks(model: Posterior, habits: Habits, dwell: Dwell, question: Question) -> Walks:
    by_state = np.zeros((len(model.history_keys), *model.overall.shape), dtype=np.uint8)
    outcomes, onward = event_ends(habits, len(question.goal))
    seconds = walk_by_habit(habits, outcomes, onward, question)
    by_habit = np.isfinite(seconds).mean(axis=3)
    return Walks(question, dwell.quantiles(), by_state, outcomes, onward, seconds, by_habit)


@kernel
def follow_visits(
    model: Posterior,
    habits: Habits,
    walks: Walks,
    tracker: Tracker,
    follower: Follower,
    visits: tuple[NDArray, NDArray, NDArray, NDArray],
) -> NDArray:
    """The chance from the end of each of `visits`: steps, cells, statistics and doublings."""
    steps, cells, statistics, doublings = visits
    chances = np.empty(len(cells))
    for at in range(len(cells)):
        first, cell = steps[at] == 0, cells[at]
        observe(model, tracker, first, cell, statistics[at])
        follow(habits, follower, len(model.popularity), first, cell, doublings[at])
        chances[at] = chance_after(model, habits, walks, tracker, follower)
    return chances


@kernel
def chance_after(
    model: Posterior, habits: Habits, walks: Walks, tracker: Tracker, follower: Follower
) -> float:
    """From the end of the latest visit."""
    by_state = _chance_by_state(model, walks, tracker)
    if not len(habits.switching):
        return by_state
    goal, (n_fits, n_habits) = walks.question.goal, follower.belief.shape
    moves, arriving, total = np.empty((1, len(goal))), np.zeros(n_fits), np.zeros(n_fits)
    forecast(model, tracker, np.zeros((1, 1, 2)), moves)
    for outcome, move in enumerate(moves[0]):
        if move < LEAST_MOVE:
            continue
        event = find_event(habits, follower, len(goal), outcome)
        onward = find_arrival(habits, len(goal), outcome, follower.latest[CELL])
        for fit in range(n_fits):
            for habit in range(n_habits):
                weight = move * follower.belief[fit, habit]
                if event != ABSENT:
                    weight *= habits.chances[fit, event, habit] / habits.shared[event]
                total[fit] += weight
                if goal[outcome]:
                    arriving[fit] += weight
                elif onward != ABSENT:
                    arriving[fit] += weight * walks.by_habit[fit, onward, habit]
                elif outcome < len(goal) - 1:
                    arriving[fit] += weight * by_state
    by_habit = 0.0
    for fit in range(n_fits):
        by_habit += (arriving[fit] / total[fit] if total[fit] else by_state) / n_fits
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


@kernel
def _chance_by_state(model: Posterior, walks: Walks, tracker: Tracker) -> float:
    known, seconds, chance = walks.by_state[longest_history(tracker)], np.empty(WALKERS), 0.0
    for draw, belief in enumerate(tracker.belief):
        arriving = total = 0.0
        for state in range(len(belief)):
            if belief[state] < min(LEAST_BELIEF, 1 / (len(belief) + 1)):
                continue
            if not known[draw, state]:
                walk_by_state(model, walks.dwells, tracker, walks.question, draw, state, seconds)
                known[draw, state] = 1
                for taken in seconds:
                    known[draw, state] += np.isfinite(taken)
            arriving += belief[state] * (known[draw, state] - 1) / WALKERS
            total += belief[state]
        chance += arriving / total
    return chance / len(known)


def chance_during(
    model: Posterior,
    habits: Habits,
    dwell: Dwell,
    walks: Walks,
    followed: tuple[Tracker, Follower],
    visit: tuple[bool, int, float],
) -> float:
    """From now, in a `visit` that goes on: whether it is the first, its cell and its seconds."""
    (tracker, follower), (first, cell, elapsed) = deepcopy(followed), visit
    question, width = walks.question, len(model.popularity)
    observe(model, tracker, first, cell, np.zeros(model.coefficients.shape[1]))
    follow(habits, follower, width, first, cell, 0)

    lasting = dwell.log_outlasts(np.array(elapsed))[..., 0]
    belief = softmax(np.log(tracker.belief.clip(min=1e-300)) + lasting, axis=1)
    belief[belief < min(LEAST_BELIEF, 1 / (belief.shape[1] + 1))] = 0
    seconds = np.full((*belief.shape, WALKERS), np.inf)
    for draw, state in np.argwhere(belief):
        walk_by_state(model, walks.dwells, tracker, question, draw, state, seconds[draw, state])
    in_time = _in_time(dwell, elapsed, question.within - seconds)
    by_state = float(np.mean((belief * in_time).sum(axis=1) / belief.sum(axis=1)))
    if (arrival := follower.latest[ARRIVAL]) == ABSENT:
        return by_state

    events = slice(*habits.event_starts[arrival : arrival + 2])
    outcomes, onward = walks.event_outcome[events], walks.event_onward[events]
    mean, deviation = habits.log_dwell[events, :, None].swapaxes(0, 1)
    own = Dwell(mean, np.where(deviation > LEAST_DEVIATION, deviation, ROUNDED_SPREAD), 0.0)
    seconds = np.where(onward[:, None, None] == ABSENT, np.inf, walks.habit_seconds[:, onward])
    seconds[:, question.goal[outcomes]] = 0
    weights = np.log(follower.belief[:, None] * habits.chances[:, events].astype(float))
    weights += own.log_outlasts(np.array(elapsed))[..., 0]
    weights = np.exp(weights - logsumexp(weights, axis=(1, 2), keepdims=True))
    in_time = _in_time(own, elapsed, question.within - seconds)
    by_habit = float((weights * in_time).sum(axis=(1, 2)).mean())
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


def _in_time(dwell: Dwell, elapsed: float, spare: NDArray) -> NDArray:
    """The chance that the visit ends within a walker's `spare` seconds, over the last axis."""
    now, then = np.array(elapsed), elapsed + spare.clip(min=0).astype(float)
    goes_on = (dwell.log_outlasts(then) - dwell.log_outlasts(now)).clip(max=0)
    return -np.expm1(goes_on).mean(axis=-1)


class Arrivals(NamedTuple):
    """A number of tracks, and the interval that holds it."""

    expected: float
    low: int
    high: int


def expected_arrivals(probabilities: ArrayLike, *, confidence: float = 0.9) -> Arrivals:
    """From one probability for each track. The interval is exact if they are."""
    chances = np.asarray(probabilities, dtype=float)
    if chances.ndim != 1 or not ((chances >= 0) & (chances <= 1)).all():
        raise WayfoldError("Give one probability, from 0 to 1, for each track.")
    if not 0 < confidence < 1:
        raise WayfoldError(f"The confidence cannot be {confidence!r}. Give a share, such as 0.9.")
    tail = (1 - confidence) / 2
    low, high = np.searchsorted(np.cumsum(_distribution(chances)), [tail, 1 - tail])
    return Arrivals(float(chances.sum()), int(low), min(int(high), len(chances)))


def _distribution(chances: np.ndarray) -> np.ndarray:
    """The Poisson binomial, by halves."""
    if len(chances) <= 1:
        return np.append(1 - chances.sum(), chances)
    return convolve(*map(_distribution, np.array_split(chances, 2)))
