"""The beam sampler: redraw every track's states, looking only at the plausible ones.

The paper draws u ~ Uniform(0, p) under each transition's probability p, and keeps the transitions
above u. Here u ~ Uniform(0, min(p, cap)). A transition above the cap is then always kept, with its
own weight, which mixes faster. One below is kept at random, with the weight of the cap. A second
slice of that kind thins the states by their fit to the features. Both leave the posterior exact.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .compiled import inlined, kernel
from .histories import ARRIVAL, Visits
from .sequences import UNSEEN
from .weights import (
    LENGTH,
    OutcomeWeights,
    StateWeights,
    draw_outcome_weight,
    draw_state_weight,
    row_after,
)

BLOCK = 128  # visits scored at once, so that their scores stay in the processor's cache


class Caps(NamedTuple):
    transition: float = 0.1  # 1 is the paper's sampler
    fit: float = 0.03  # as a share of the best state's fit


class Beam(NamedTuple):
    """The states that survive at each visit of one track, packed end to end."""

    state: NDArray[np.uint8]
    belief: NDArray[np.float32]
    end: NDArray[np.int64]  # (longest + 1,) visit i owns end[i] up to end[i + 1]
    threshold: NDArray[np.float64]  # (longest,) the slice u


def allocate_beam(visits: Visits, n_states: int) -> Beam:
    longest = np.diff(np.flatnonzero(visits.first), append=len(visits.first)).max()
    return Beam(
        np.empty(longest * n_states, dtype=np.uint8),
        np.empty(longest * n_states, dtype=np.float32),
        np.zeros(longest + 1, dtype=np.int64),
        np.empty(longest),
    )


@kernel
def redraw_states(
    visits: Visits,
    path: NDArray,
    states: StateWeights,
    outcomes: OutcomeWeights,
    coefficients: NDArray,
    beam: Beam,
    caps: Caps,
    rng: np.random.Generator,
) -> float:
    """Replace `path` (N,). Returns the log probability of the old path and the data."""
    n_visits, n_states = len(path), coefficients.shape[1]
    # Fit is density times overall weight, or every unused state would fit a little.
    overall = np.empty(n_states)
    scoring = coefficients.astype(np.float32)
    for state in range(n_states):
        draw_state_weight(visits, states, 0, _row(visits, states, path, 0), state, rng)
        overall[state] = states.weight[0, state]
        scoring[0, state] += np.log(overall[state])
    scores = np.empty((BLOCK, n_states), dtype=np.float32)
    belief = np.empty(n_states)
    log_cap, log_probability, start = np.log(caps.fit), 0.0, 0
    for visit in range(n_visits):
        line = visit % BLOCK
        if line == 0:
            block = visits.statistics[visit : visit + BLOCK]
            np.dot(block, scoring, scores[: len(block)])
        if visits.first[visit]:
            start = visit
        step, old = visit - start, path[visit]

        taken = _transition(visits, states, visit, _row(visits, states, path, visit), old, rng)
        threshold = beam.threshold[step] = rng.random() * min(taken, caps.transition)
        taken *= _outcome(visits, outcomes, visit, old, rng) / overall[old]
        log_probability += scores[line, old] + np.log(taken)

        best = _largest(scores, line)
        floor = np.float32(min(scores[line, old], best + log_cap) - rng.standard_exponential())
        begin = end = beam.end[step]
        for state in range(n_states):
            beam.state[end] = state
            end += scores[line, state] >= floor

        total, kept = 0.0, begin
        for slot in range(begin, end):
            state = beam.state[slot]
            reach = _reach(visits, states, beam, visit, step, state, threshold, caps, rng)
            if reach > 0:
                fit = np.exp(max(scores[line, state] - best, log_cap)) / overall[state]
                belief[kept - begin] = reach * fit * _outcome(visits, outcomes, visit, state, rng)
                total += belief[kept - begin]
                beam.state[kept] = state
                kept += 1
        for slot in range(begin, kept):
            beam.belief[slot] = max(belief[slot - begin] / total, 1e-30)
        beam.end[step + 1] = kept

        if visit + 1 == n_visits or visits.first[visit + 1]:
            _sample_backward(visits, path, states, beam, start, visit, caps, belief, rng)
    return log_probability


@inlined
def _reach(
    visits: Visits,
    states: StateWeights,
    beam: Beam,
    visit: int,
    step: int,
    state: int,
    threshold: float,
    caps: Caps,
    rng: np.random.Generator,
) -> float:
    """The belief that flows into `state` through the transitions above the slice."""
    reach = 0.0
    begin, end = (beam.end[step - 1], beam.end[step]) if step else (0, 1)
    for slot in range(begin, end):
        row = row_after(states, visits.history[visit, ARRIVAL], beam.state[slot] if step else 0)
        weight = states.weight[row, state]
        # A weight cannot exceed what is left of its stick, so it often need not be drawn.
        if weight < 0 and states.stick[row, LENGTH] >= threshold:
            weight = np.float32(draw_state_weight(visits, states, visit, row, state, rng))
        if weight >= threshold:
            reach += max(weight, caps.transition) * (beam.belief[slot] if step else 1.0)
    return reach


@inlined
def _sample_backward(
    visits: Visits,
    path: NDArray,
    states: StateWeights,
    beam: Beam,
    first: int,
    last: int,
    caps: Caps,
    cumulative: NDArray,
    rng: np.random.Generator,
) -> None:
    for visit in range(last, first - 1, -1):
        step = visit - first
        begin, choices, total = beam.end[step], beam.end[step + 1] - beam.end[step], 0.0
        chosen = 0
        if choices > 1:
            for choice in range(choices):
                onward = 1.0
                if visit < last:
                    arrival = visits.history[visit + 1, ARRIVAL]
                    row = states.row_after[arrival, beam.state[begin + choice]]
                    weight = states.weight[row, path[visit + 1]]
                    onward = max(weight, caps.transition) * (weight >= beam.threshold[step + 1])
                total += beam.belief[begin + choice] * onward
                cumulative[choice] = total
            target = rng.random() * total
            while chosen < choices - 1 and cumulative[chosen] <= target:
                chosen += 1
        path[visit] = beam.state[begin + chosen]


@inlined
def _row(visits: Visits, states: StateWeights, path: NDArray, visit: int) -> int:
    before = 0 if visits.first[visit] else path[visit - 1]
    return states.row_after[visits.history[visit, ARRIVAL], before]


@inlined
def _transition(
    visits: Visits, states: StateWeights, visit: int, row: int, state: int, rng: np.random.Generator
) -> float:
    weight = states.weight[row, state]
    return weight if weight > 0 else draw_state_weight(visits, states, visit, row, state, rng)


@inlined
def _outcome(
    visits: Visits, outcomes: OutcomeWeights, visit: int, state: int, rng: np.random.Generator
) -> float:
    event = visits.event[visit, -1]
    if event == UNSEEN:
        return 1.0
    weight = outcomes.weight[event, state]
    return weight if weight > 0 else draw_outcome_weight(visits, outcomes, visit, state, rng)


@inlined
def _largest(scores: NDArray, line: int) -> float:
    best = scores[line, 0]
    for state in range(scores.shape[1]):
        best = max(best, scores[line, state])
    return best
