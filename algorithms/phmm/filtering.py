"""The forward pass of equation 1, one visit at a time, and forecasts from its beliefs.

The next cell is forecast exactly. Later ones come from particles, each of which adds its whole
next-step distribution and not only the cell it lands in. Every forecast uses the same table of
random numbers, so it depends on nothing but the track so far.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiled import bare, inlined
from .histories import ARRIVAL
from .posterior import Posterior
from .predictive import extend_history, options_of, outcome_chances, pick, pick_state, propagate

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
