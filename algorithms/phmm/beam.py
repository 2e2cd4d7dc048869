"""The beam sampler: redraw every track's states, looking only at the plausible ones.

The paper draws u ~ Uniform(0, p) under each transition's probability p, and keeps the transitions
above u. Here u ~ Uniform(0, min(p, cap)). A transition above the cap is then always kept, with its
own weight, which mixes faster. One below is kept at random, with the weight of the cap. A second
slice of that kind thins the states by their fit to the features. Both leave the posterior exact.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from ..kernels import bare, inlined, kernel, vectorised
from .histories import ARRIVAL, VisitArrays
from .weights import (
    AFTER_STATE,
    LENGTH,
    SMALLEST,
    OutcomeWeights,
    StateWeights,
    outcome_weight,
    row_after,
    state_weight,
)

BLOCK = 128  # visits scored at once, so that their scores stay in the processor's cache


class Caps(NamedTuple):
    transition: float = 0.1  # 1 is the paper's sampler
    fit: float = 0.2  # as a share of the best state's fit


class Beam(NamedTuple):
    """The states that survive at each visit of one track, packed end to end."""

    state: NDArray[np.uint8]
    belief: NDArray[np.float32]
    end: NDArray[np.int64]  # (longest + 1,) visit i owns end[i] up to end[i + 1]
    threshold: NDArray[np.float64]  # (longest,) the slice u
    scratch: NDArray[np.float64]  # (K,)


def allocate_beam(visits: VisitArrays, n_states: int) -> Beam:
    longest = int(visits.step.max()) + 1
    return Beam(
        np.empty(longest * n_states, dtype=np.uint8),
        np.empty(longest * n_states, dtype=np.float32),
        np.zeros(longest + 1, dtype=np.int64),
        np.empty(longest),
        np.empty(n_states),
    )


@kernel
def redraw_states(
    visits: VisitArrays,
    path: NDArray,
    states: StateWeights,
    outcomes: OutcomeWeights,
    coefficients: NDArray,
    beam: Beam,
    caps: Caps,
    rng: np.random.Generator,
) -> float:
    """Replace `path` (N,). Returns the log fit of the old path's states to the features."""
    n_states = coefficients.shape[1]
    # Fit is density times overall weight, or every unused state would fit a little.
    scoring = coefficients.astype(np.float32)
    for state in range(n_states):
        scoring[0, state] += np.log(state_weight(visits, states, 0, 0, 0, state, rng))
    buffer = np.empty((BLOCK, n_states), dtype=np.float32)
    log_fit = 0.0
    for offset in range(0, len(path), BLOCK):
        block = visits.statistics[offset : offset + BLOCK]
        scores = np.dot(block, scoring, buffer[: len(block)])
        log_fit += _filter(visits, path, states, outcomes, scores, offset, beam, caps, rng)
    return log_fit


@bare
def _filter(
    visits: VisitArrays,
    path: NDArray,
    states: StateWeights,
    outcomes: OutcomeWeights,
    scores: NDArray,
    offset: int,
    beam: Beam,
    caps: Caps,
    rng: np.random.Generator,
) -> float:
    """Filter forward through one block, and sample backward wherever a track ends."""
    overall, belief = states.weight[0], beam.scratch
    log_cap, log_fit = np.log(caps.fit), 0.0
    for line in range(len(scores)):
        visit = offset + line
        step, old, best = visits.step[visit], path[visit], _largest(scores[line])
        log_fit += scores[line, old]
        floor = np.float32(min(scores[line, old], best + log_cap) - rng.standard_exponential())
        begin = beam.end[step]
        end = _list_above(scores[line], floor, beam.state, begin)

        if end == begin + 1 and (step == 0 or begin == beam.end[step - 1] + 1):
            beam.belief[begin], kept = 1.0, end  # no choice here or before, so no weight matters
        else:
            row = _row(visits, states, path, visit)
            taken = state_weight(visits, states, visit, AFTER_STATE, row, old, rng)
            threshold = beam.threshold[step] = rng.random() * min(taken, caps.transition)
            total, kept = 0.0, begin
            for slot in range(begin, end):
                state = beam.state[slot]
                weight = _reach(visits, states, beam, visit, step, state, threshold, caps, rng)
                if weight == 0:
                    continue
                if end > begin + 1:
                    weight *= np.exp(max(scores[line, state] - best, log_cap)) / overall[state]
                    weight *= outcome_weight(visits, outcomes, visit, state, rng)
                beam.state[kept], belief[kept - begin] = state, weight
                total += weight
                kept += 1
            for slot in range(begin, kept):
                beam.belief[slot] = max(belief[slot - begin] / total, SMALLEST)
        beam.end[step + 1] = kept

        if visit + 1 == len(path) or visits.step[visit + 1] == 0:
            _sample_backward(visits, path, states, beam, visit - step, visit, caps, belief, rng)
    return log_fit


@inlined
def _reach(
    visits: VisitArrays,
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
            weight = np.float32(state_weight(visits, states, visit, AFTER_STATE, row, state, rng))
        if weight >= threshold:
            reach += max(weight, caps.transition) * (beam.belief[slot] if step else 1.0)
    return reach


@inlined
def _sample_backward(
    visits: VisitArrays,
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
def _row(visits: VisitArrays, states: StateWeights, path: NDArray, visit: int) -> int:
    before = path[visit - 1] if visits.step[visit] else 0
    return states.row_after[visits.history[visit, ARRIVAL], before]


@inlined
def _list_above(scores: NDArray, floor: np.float32, found: NDArray, end: int) -> int:
    """Write the states that reach `floor` into `found`, from `end` on. Returns the new end."""
    for word in range(0, len(scores), 64):
        bits = _bits_above(scores[word : word + 64], floor)
        while bits:
            found[end] = word + trailing_zeros(bits)  # type: ignore[call-arg]
            bits &= bits - 1
            end += 1
    return end


@vectorised
def _largest(scores: NDArray) -> float:
    best = scores[0]
    for state in range(len(scores)):
        best = scores[state] if scores[state] > best else best
    return best


@vectorised
def _bits_above(scores: NDArray, floor: np.float32) -> int:
    bits = 0
    for state in range(len(scores)):
        bits |= int(scores[state] >= floor) << state
    return bits
