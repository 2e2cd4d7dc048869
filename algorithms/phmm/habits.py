"""Habits: a second, sticky hidden Markov model that remembers where a track has been.

The PHMM looks a few cells back, which is enough for the next cell but not for the next minutes. A
*habit* is a hidden state that rarely changes, so it can stand for a shopping list. Each habit has
its own distribution over the *events* that can follow a *context*. A context is a cell with the one
before it. An event adds the next cell and the visit's dwell, rounded to a power of two. (In
`histories.py`, an event has no dwell.)

The model is fitted by collapsed variational Bayes (CVB0). Several independent fits are kept, since
each divides the tracks in its own way.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..kernels import inlined, kernel
from ..privacy.gate import Gate
from .predictive import ABSENT, find_key
from .sequences import HIDDEN, UNSEEN, Sequences, sample_tracks
from .sharing import ModelCells

DWELL = "log_dwell"
"""The name of the feature that holds the natural logarithm of a visit's seconds."""

N_FITS, N_HABITS, N_PASSES = 8, 12, 25
PRIOR_VISITS = 1.0  # the concentration of a habit's distribution around the pooled one
HALFWAY_VISITS = 10_000  # With this many, the habits' weight is halfway from 1/2 to 1.
MAX_VISITS = 100_000
MAX_SEGMENT = 200  # the most visits of one track that CVB0 updates together
N_DWELL_BINS = 64
CONTEXT, DWELL_BIN, CELL = range(3)  # the entries of `HabitState.latest`


class Habits(NamedTuple):
    """R fits of G habits, over A contexts and E events. `width` is S + 1, the cells and leaving."""

    # (A,) ascending: cell * width + the cell before, or (width + cell) * width if from anywhere
    context_keys: NDArray[np.int64]
    # (E,) ascending: (context * width + outcome) * N_DWELL_BINS + dwell bin
    event_keys: NDArray[np.int64]
    event_starts: NDArray[np.int64]  # (A + 1,) where each context's events begin
    log_dwell: NDArray[np.float64]  # (E, 2) mean and standard deviation
    pooled_probs: NDArray[np.float64]  # (E,) p(event | context)
    event_probs: NDArray[np.float32]  # (R, E, G) p(event | context, habit)
    switch_prob: NDArray[np.float64]  # (R,) the probability that a visit redraws its habit
    weight: NDArray[np.float64]  # (1,) of the habits' forecast, against that of the states


class HabitState(NamedTuple):
    """The state of the habits' forward algorithm for one track."""

    belief: NDArray[np.float64]  # (R, G) p(habit) at the start of the latest visit
    latest: NDArray[np.int64]  # (3,) that visit's context, dwell bin and cell


def no_habits() -> Habits:
    """Return the habits of a model that has none: zero fits."""
    keys, starts = np.zeros(0, np.int64), np.zeros(1, np.int64)
    probs = np.zeros((0, 0, N_HABITS), np.float32)
    none = np.zeros(0)
    return Habits(keys, keys, starts, np.zeros((0, 2)), none, probs, none, np.zeros(1))


def dwell_bins(log_dwell: NDArray) -> NDArray[np.int64]:
    """Return each dwell's bin: the nearest power of two, with one second in the middle bin."""
    bins = np.round(log_dwell / np.log(2)) + N_DWELL_BINS // 2
    return bins.clip(0, N_DWELL_BINS - 1).astype(int)


def fit_habits(
    sequences: Sequences, features: Sequence[str], gate: Gate, cells: ModelCells, rng: Generator
) -> Habits:
    """Fit the habits to what `gate` allows of `sequences`, whose features are unscaled.

    There are none unless one of the `features` is the dwell.
    """
    if DWELL not in features:
        return no_habits()
    # Sample the visits, and find the context that each may count under.
    sampled = sample_tracks(sequences.tracks, MAX_VISITS, rng)
    renumbered = cells.renumber(sequences)
    keys, enters = _allowed_contexts(renumbered, len(cells.named), gate)
    keys, enters = keys[sampled], enters[sampled]
    sample, gate, width = renumbered.select(sampled), gate.select(sampled), renumbered.n_cells + 1
    firsts = np.flatnonzero(sample.steps == 0)
    counted = (sample.outcomes != UNSEEN) & (keys != ABSENT)
    seen = np.insert(counted, firsts, enters[firsts])
    if not counted.any():
        return no_habits()

    def with_entries(column: NDArray, entering: NDArray | int) -> NDArray:
        """Put an event for coming in before each track, since where it enters shows its habit."""
        return np.insert(column, firsts, entering)[seen]

    # Number the contexts and the events.
    keys = with_entries(keys, width * width - 1)
    outcomes = with_entries(sample.outcomes, sample.cells[firsts])
    log_dwell = with_entries(sample.features[:, features.index(DWELL)], 0)
    tracks = with_entries(sample.tracks, sample.tracks[firsts])
    steps = np.arange(len(tracks)) - np.searchsorted(tracks, tracks)
    is_visit, gate = with_entries(counted, False), gate.select(counted)
    context_keys, contexts = np.unique(keys, return_inverse=True)
    keys = (contexts * width + outcomes) * N_DWELL_BINS + dwell_bins(log_dwell)
    event_keys, events, counts = np.unique(keys, return_inverse=True, return_counts=True)
    context_of = event_keys // (width * N_DWELL_BINS)
    pooled_probs = counts / np.bincount(contexts)[context_of]
    mean = np.bincount(events, log_dwell) / counts
    deviation = np.sqrt(np.bincount(events, (log_dwell - mean[events]) ** 2) / counts)
    if gate.hides:  # Otherwise the mean could be one visit's exact dwell.
        is_rounded = ~gate.allowed_items(events[is_visit], len(event_keys))
        mean[is_rounded] = (event_keys[is_rounded] % N_DWELL_BINS - N_DWELL_BINS // 2) * np.log(2)
        deviation[is_rounded] = 0

    # Fit several times, each from a random habit for every segment of a track.
    edges = np.append(np.flatnonzero(steps % MAX_SEGMENT == 0), len(events))
    fits = []
    for _ in range(N_FITS):
        initial = rng.integers(N_HABITS, size=len(edges) - 1)
        beliefs = np.eye(N_HABITS)[initial.repeat(np.diff(edges))]
        probs, switch_prob = fit_cvb0(events, context_of, pooled_probs, edges, beliefs)
        if gate.hides:  # A habit may have become one person's own.
            is_rare = ~gate.allowed_items(beliefs[is_visit].argmax(axis=1), N_HABITS)
            probs[:, is_rare] = pooled_probs[:, None]
        fits.append((probs, switch_prob))
    event_probs, switch_probs = zip(*fits, strict=True)
    starts = np.searchsorted(context_of, np.arange(len(context_keys) + 1))
    shared = context_keys, event_keys, starts, np.column_stack([mean, deviation]), pooled_probs
    weight = np.array([1 - HALFWAY_VISITS / (len(sample) + HALFWAY_VISITS) / 2])
    return Habits(*shared, np.array(event_probs, np.float32), np.array(switch_probs), weight)


def _allowed_contexts(sequences: Sequences, n_named: int, gate: Gate) -> tuple[NDArray, NDArray]:
    """Return the key of each visit's context, or ABSENT, and whether its way in is allowed.

    A visit whose ways in and out together have too few people counts under its cell alone.
    """
    cells, outcomes = sequences.cells.astype(np.int64), sequences.outcomes
    width = sequences.n_cells + 1
    before = np.where(sequences.steps > 0, np.roll(cells, 1), width - 1)
    route = np.array([before, cells, outcomes])
    is_named = (route >= 0) & (route < n_named) | (route == width - 1)

    def allows(part: NDArray) -> NDArray:
        keys = np.ravel_multi_index(tuple(part - HIDDEN), [width - HIDDEN] * len(part))
        return gate.allowed_rows(keys)

    enters = is_named[:2].all(axis=0) & allows(route[:2])
    leaves = is_named[1:].all(axis=0) & allows(route[1:])
    passes = enters & leaves & allows(route)
    keys = np.select([passes, leaves], [cells * width + before, (width + cells) * width], ABSENT)
    return keys, enters


def new_habit_state(habits: Habits) -> HabitState:
    """Allocate a state. It may be used for one track after another."""
    return HabitState(np.zeros_like(habits.event_probs.sum(axis=1), float), np.zeros(3, np.int64))


@kernel
def observe_habit(
    habits: Habits, habit_state: HabitState, width: int, first: bool, cell: int, dwell_bin: int
) -> None:
    """Update `habit_state` with one visit, whose cell completes the previous visit's event."""
    if first:
        habit_state.belief[:] = 1.0
        habit_state.latest[CONTEXT] = find_context(habits, width, width - 1, width - 1)
        habit_state.latest[DWELL_BIN], habit_state.latest[CELL] = N_DWELL_BINS // 2, width - 1
    event = find_event(habits, habit_state, width, cell)
    for fit in range(len(habit_state.belief)):
        belief, total = habit_state.belief[fit], 0.0
        for habit in range(len(belief)):
            if event != ABSENT:
                belief[habit] *= habits.event_probs[fit, event, habit]
            total += belief[habit]
        for habit in range(len(belief)):
            belief[habit] *= (1 - habits.switch_prob[fit]) / total
            belief[habit] += habits.switch_prob[fit] / len(belief)
    habit_state.latest[CONTEXT] = find_context(habits, width, cell, habit_state.latest[CELL])
    habit_state.latest[DWELL_BIN], habit_state.latest[CELL] = dwell_bin, cell


@inlined
def find_context(habits: Habits, width: int, cell: int, before: int) -> int:
    """Return the context of `cell` after `before`, or else of `cell` from anywhere, or ABSENT."""
    if cell < 0:
        return ABSENT
    context = ABSENT if before < 0 else find_key(habits.context_keys, cell * width + before)
    return context if context != ABSENT else find_key(habits.context_keys, (width + cell) * width)


@inlined
def find_event(habits: Habits, habit_state: HabitState, width: int, outcome: int) -> int:
    """Return the event that the latest visit would be if it ended in `outcome`, or ABSENT."""
    context, dwell_bin = habit_state.latest[CONTEXT], habit_state.latest[DWELL_BIN]
    if min(context, outcome) < 0:
        return ABSENT
    return find_key(habits.event_keys, (context * width + outcome) * N_DWELL_BINS + dwell_bin)


@kernel
def fit_cvb0(
    events: NDArray, context_of: NDArray, pooled_probs: NDArray, edges: NDArray, beliefs: NDArray
) -> tuple[NDArray, float]:
    """Run forward-backward on each segment between `edges`, under the counts of all the others.

    `beliefs` (N, G) is p(habit) at each visit, and is updated in place. Returns the (E, G)
    probabilities of the events, and the probability of a switch.
    """
    n_habits, switch_prob = beliefs.shape[1], 0.02
    counts = np.zeros((len(pooled_probs), n_habits))
    totals = np.zeros((context_of[-1] + 1, n_habits))
    likelihood, backward = np.empty((MAX_SEGMENT, n_habits)), np.empty(n_habits)
    _add_counts(events, context_of, beliefs, 1.0, counts, totals)
    for _ in range(N_PASSES):
        switches = 0.1
        for segment in range(len(edges) - 1):
            rows = slice(edges[segment], edges[segment + 1])
            observed, belief = events[rows], beliefs[rows]
            _add_counts(observed, context_of, belief, -1.0, counts, totals)
            for t, event in enumerate(observed):  # forward
                evidence = 0.0
                for habit in range(n_habits):
                    count = max(counts[event, habit], 0) + PRIOR_VISITS * pooled_probs[event]
                    likelihood[t, habit] = count / (totals[context_of[event], habit] + PRIOR_VISITS)
                    previous = belief[t - 1, habit] if t else 1 / n_habits
                    predicted = previous + switch_prob * (1 / n_habits - previous)
                    belief[t, habit] = predicted * likelihood[t, habit]
                    evidence += belief[t, habit]
                for habit in range(n_habits):
                    belief[t, habit] /= evidence
                    likelihood[t, habit] /= evidence
            backward[:] = 1.0
            for t in range(len(observed) - 1, -1, -1):  # backward
                redrawn = 0.0
                for habit in range(n_habits):
                    belief[t, habit] *= backward[habit]
                    backward[habit] *= likelihood[t, habit]
                    redrawn += switch_prob * backward[habit] / n_habits
                for habit in range(n_habits):
                    backward[habit] = (1 - switch_prob) * backward[habit] + redrawn
                switches += redrawn if t else 0.0
            _add_counts(observed, context_of, belief, 1.0, counts, totals)
        switch_prob = switches / (len(events) + 1)
    for event in range(len(pooled_probs)):
        for habit in range(n_habits):
            counts[event, habit] = max(counts[event, habit], 0) + PRIOR_VISITS * pooled_probs[event]
            counts[event, habit] /= totals[context_of[event], habit] + PRIOR_VISITS
    return counts, switch_prob


@inlined
def _add_counts(
    events: NDArray,
    context_of: NDArray,
    beliefs: NDArray,
    sign: float,
    counts: NDArray,
    totals: NDArray,
) -> None:
    """Add the expected counts of these visits or, with a `sign` of -1, remove them."""
    for t in range(len(events)):
        for habit in range(beliefs.shape[1]):
            counts[events[t], habit] += sign * beliefs[t, habit]
            totals[context_of[events[t]], habit] += sign * beliefs[t, habit]
