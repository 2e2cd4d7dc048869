"""The chance of entering a goal within some seconds.

The PHMM gives a track's state and its next cell. From there, some walkers follow the PHMM's
states and others the track's habit, and the forecast is a weighted mean of the two.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from ..compiled import kernel
from .dwell import LEAST_DEVIATION, Dwell
from .filtering import Tracker, forecast, observe
from .habits import ARRIVAL, CELL, Follower, Habits, find_arrival, find_event, follow
from .posterior import Posterior
from .predictive import ABSENT
from .walkers import WALKERS, Question, event_ends, longest_history, walk_by_habit, walk_by_state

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
