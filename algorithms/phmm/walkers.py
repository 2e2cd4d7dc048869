"""Simulated walkers, which draw dwells and next cells until they arrive, leave or are too late.

A walker's random numbers depend on where it starts and on nothing else, so a forecast is the same
whichever others are asked for.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiled import bare, inlined, kernel
from .filtering import Tracker, shift
from .habits import DOUBLINGS, Habits, find_arrival
from .posterior import Posterior
from .predictive import ABSENT, extend_history, options_of, outcome_chances, pick, pick_state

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
