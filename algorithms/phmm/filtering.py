"""The forward algorithm, one visit at a time, and forecasts from its filtered beliefs.

The next cell is forecast exactly. Later ones come from particles, each of which adds its whole
next-step distribution and not only the cell that it samples (Rao-Blackwellisation). Every forecast
uses the same table of random numbers, so it depends on nothing but the track so far.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import bare, inlined
from .histories import PAIR
from .posterior import Posterior
from .predictive import (
    candidates_of,
    look_up_histories,
    outcome_probs,
    pick,
    pick_outcome,
    pick_state,
    propagate,
)

UNKNOWN = -1
"""The number of a cell that the model never saw, or hides."""

NEGLIGIBLE = 1e-12  # A state with less probability is skipped in a forecast.


class ForwardState(NamedTuple):
    """The state of the forward algorithm for one track, with its scratch arrays."""

    belief: NDArray[np.float64]  # (M, K) p(state | visits so far) under each draw
    recent: NDArray[np.int64]  # (max(O, 2),) the latest cells first
    history: NDArray[np.int64]  # (max(O, 2) + 1,) the number of the history of each length
    particle_recent: NDArray[np.int64]  # scratch like `recent`, for one particle
    particle_history: NDArray[np.int64]  # scratch like `history`
    probs: NDArray[np.float64]  # scratch for the probabilities of one cell's candidates
    scratch: NDArray[np.float64]  # (2, K)


def new_forward_state(model: Posterior) -> ForwardState:
    """Allocate a state. It may be used for one track after another."""
    depth = max(model.outcome_concentration.shape[1] - 1, PAIR)
    recent, history = np.zeros(depth, dtype=np.int64), np.zeros(depth + 1, dtype=np.int64)
    return ForwardState(
        np.zeros_like(model.overall),
        recent,
        history,
        recent.copy(),
        history.copy(),
        np.zeros(np.diff(model.candidate_starts).max()),
        np.zeros((2, model.overall.shape[1])),
    )


@bare
def observe(
    model: Posterior, forward: ForwardState, first: bool, cell: int, statistics: NDArray
) -> float:
    """Update `forward` with one finished visit. Return its log density given the earlier ones.

    `first` starts a new track. `statistics` (P,) are those of the visit's scaled features.
    """
    if first:
        forward.recent[:] = len(model.popularity) - 1
        forward.belief[:] = 0.0
        forward.belief[:, 0] = 1.0
    elif cell != UNKNOWN:
        _condition_on_move(model, forward, cell)
    shift(forward.recent, cell)
    look_up_histories(model, forward.history, forward.recent)
    prior, score = forward.scratch[0], forward.scratch[1]
    evidence = -np.inf
    for draw in range(len(forward.belief)):
        belief = forward.belief[draw]
        propagate(model, draw, forward.history, belief, prior)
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
    return evidence - np.log(len(forward.belief))


@inlined
def _condition_on_move(model: Posterior, forward: ForwardState, cell: int) -> None:
    """Weight the belief in each previous state by its probability of leading to `cell`."""
    first, n_candidates = candidates_of(model, forward.recent[0])
    taken = -1
    for candidate in range(n_candidates):
        if model.candidate_outcome[first + candidate] == cell:
            taken = candidate
    for draw in range(len(forward.belief)):
        for state in range(forward.belief.shape[1]):
            if forward.belief[draw, state] > 0:
                remainder = outcome_probs(model, draw, forward.history, state, forward.probs)
                prob = forward.probs[taken] if taken >= 0 else 0.0
                forward.belief[draw, state] *= prob + remainder * model.popularity[cell]


@bare
def forecast(model: Posterior, forward: ForwardState, uniforms: NDArray, out: NDArray) -> None:
    """Fill `out` (horizons, S + 1) with the probability of each outcome at each horizon.

    `uniforms` (horizons, particles, 2) holds the random numbers for each state and outcome.
    """
    n_draws, n_states = forward.belief.shape
    leave, n_particles = len(model.popularity) - 1, uniforms.shape[1]
    out[:] = 0.0
    # The next outcome, exactly.
    for draw in range(n_draws):
        for state in range(n_states):
            if forward.belief[draw, state] > 0:
                outcome_probs(model, draw, forward.history, state, forward.probs)
                weight = forward.belief[draw, state] / n_draws
                _add_candidates(model, forward.recent[0], forward.probs, weight, out[0])

    # Later outcomes, by particles.
    recent, history = forward.particle_recent, forward.particle_history
    for particle in range(n_particles if len(out) > 1 else 0):
        draw = particle % n_draws
        for index in range(len(recent)):
            recent[index] = forward.recent[index]
        state = pick(forward.belief[draw], uniforms[0, particle, 0])
        for horizon in range(len(out)):
            if recent[0] == leave:
                out[horizon, leave] += 1 / n_particles
                continue
            look_up_histories(model, history, recent)
            if horizon:
                state = pick_state(model, draw, history, state, uniforms[horizon, particle, 0])
            remainder = outcome_probs(model, draw, history, state, forward.probs)
            if horizon:
                _add_candidates(model, recent[0], forward.probs, 1 / n_particles, out[horizon])
            uniform = uniforms[horizon, particle, 1]
            shift(recent, pick_outcome(model, recent[0], forward.probs, remainder, uniform))

    # Whatever no candidate took is spread by popularity.
    for horizon in range(len(out)):
        remainder = max(1 - out[horizon].sum(), NEGLIGIBLE)
        for outcome in range(leave + 1):
            out[horizon, outcome] += remainder * model.popularity[outcome]


@inlined
def _add_candidates(
    model: Posterior, cell: int, probs: NDArray, weight: float, out: NDArray
) -> None:
    first, n_candidates = candidates_of(model, cell)
    for candidate in range(n_candidates):
        out[model.candidate_outcome[first + candidate]] += weight * probs[candidate]


@inlined
def shift(recent: NDArray, cell: int) -> None:
    """Put `cell` at the front of the `recent` cells, and drop the oldest."""
    for index in range(len(recent) - 1, 0, -1):
        recent[index] = recent[index - 1]
    recent[0] = cell
