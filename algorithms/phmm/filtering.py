"""The forward algorithm on a posterior's draws, and its forecasts.

It takes in one visit at a time. The next cell is forecast exactly. Later ones come from particles,
each of which adds its whole next-step distribution and not only the cell that it samples
(Rao-Blackwellisation). Every forecast uses the same table of random numbers, so it depends on
nothing but the track so far. To label visits, a backward pass adds what came later.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import bare, inlined, kernel, vectorised
from .histories import PAIR
from .posterior import Posterior
from .predictive import (
    MIN_REMAINDER,
    add_mixed_outcomes,
    candidates_of,
    condition_on_next,
    look_up_histories,
    mean_by_state,
    outcome_probs,
    pick,
    pick_outcome,
    pick_state,
    propagate,
    total_of,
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
    belief, scratch = np.zeros_like(model.overall), np.zeros((2, model.overall.shape[1]))
    probs = np.zeros(np.diff(model.candidate_starts).max())
    return ForwardState(belief, recent, history, recent.copy(), history.copy(), probs, scratch)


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
        best, total = _score_states(model.coefficients[draw], statistics, score), 0.0
        last_score, density = best, 1.0
        for state in range(len(score)):
            if score[state] != last_score:  # The unused states, which are many, score alike.
                last_score, density = score[state], np.exp(score[state] - best)
            belief[state] = prior[state] * density
            total += belief[state]
        scale = 1 / total
        for state in range(len(score)):
            belief[state] *= scale * (belief[state] > NEGLIGIBLE * total)
        evidence = np.logaddexp(evidence, best + np.log(total))
    return evidence - np.log(len(forward.belief))


@vectorised
def _score_states(coefficients: NDArray, statistics: NDArray, score: NDArray) -> float:
    """Fill `score` (K,) with each state's log density of the features, and return the largest."""
    for state in range(len(score)):
        score[state] = 0.0
    for column in range(len(statistics)):
        statistic, row = statistics[column], coefficients[column]
        for state in range(len(score)):
            score[state] += statistic * row[state]
    best = score[0]
    for state in range(len(score)):
        best = max(best, score[state])
    return best


@inlined
def _condition_on_move(model: Posterior, forward: ForwardState, cell: int) -> None:
    """Weight the belief in each previous state by its probability of leading to `cell`."""
    first, n_candidates = candidates_of(model, forward.recent[0])
    # What no candidate takes is spread by popularity, so each one's probability comes off that.
    popularity, gains = model.popularity[cell], forward.scratch[0]
    for candidate in range(n_candidates):
        forward.probs[candidate] = (model.candidate_outcome[first + candidate] == cell) - popularity
    for draw in range(len(forward.belief)):
        mean_by_state(model, draw, forward.history, forward.probs, gains)
        belief = forward.belief[draw]
        for state in range(len(belief)):
            belief[state] *= max(popularity + gains[state], MIN_REMAINDER * popularity)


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
            forward.scratch[0, state] = forward.belief[draw, state] / n_draws
        add_mixed_outcomes(model, draw, forward.history, forward.scratch[0], out[0])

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
        remainder = max(1 - total_of(out[horizon]), NEGLIGIBLE)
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


@kernel
def smooth_votes(
    model: Posterior,
    forward: ForwardState,
    steps: NDArray,
    cells: NDArray,
    outcomes: NDArray,
    statistics: NDArray,
    votes: NDArray,
) -> NDArray:
    """Return the (visits, G) expectation of the (M, K, G) `votes`, summed over the draws.

    The visits are consecutive ones of a track, and each state is conditioned on them all.
    """
    n_draws, n_states = forward.belief.shape
    beliefs, before = np.empty((len(cells), n_draws, n_states)), np.empty((n_draws, n_states))
    histories = np.empty((len(cells), len(forward.history)), np.int64)
    for visit in range(len(cells)):
        observe(model, forward, steps[visit] == 0, cells[visit], statistics[visit])
        _copy(forward.history, histories[visit])
        _copy(forward.belief.reshape(-1), before.reshape(-1))
        if outcomes[visit] >= 0:
            _condition_on_move(model, forward, outcomes[visit])
        _copy(forward.belief.reshape(-1), beliefs[visit].reshape(-1))
        _copy(before.reshape(-1), forward.belief.reshape(-1))

    result = np.zeros((len(cells), votes.shape[2]))
    for draw in range(n_draws):
        for visit in range(len(cells) - 1, -1, -1):
            belief = beliefs[visit, draw]
            if visit + 1 < len(cells):
                later = beliefs[visit + 1, draw]
                condition_on_next(model, draw, histories[visit + 1], belief, later, before[0])
            total = total_of(belief)
            for state in range(n_states):
                belief[state] /= total
                for group in range(votes.shape[2]):
                    result[visit, group] += belief[state] * votes[draw, state, group]
    return result


@inlined
def _copy(source: NDArray, target: NDArray) -> None:
    """Assign to `target`. numba takes seconds to compile the assignment of a slice."""
    for index in range(len(source)):
        target[index] = source[index]
