"""Beam sampling (Van Gael et al., 2008): resample each track's states among the plausible ones.

The original draws a slice variable u ~ Uniform(0, p) under each transition's probability p, and
keeps the transitions above u. Here u ~ Uniform(0, min(p, cap)). A transition above the cap is then
always kept, with its own weight, which mixes faster. One below it is kept at random, with the
weight of the cap. A second slice variable of that kind thins the states by their emission score.
Both leave the posterior exact.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from ..kernels import inlined, kernel, vectorised
from .histories import PAIR, VisitArrays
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

BLOCK_VISITS = 128  # visits scored at once, so that their scores stay in the processor's cache


class SliceCaps(NamedTuple):
    """The upper limits of the two slice variables."""

    transition: float = 0.1  # 1 gives the original beam sampler
    emission: float = 0.2  # as a share of the best state's emission score


class Beam(NamedTuple):
    """The states that survive at each visit of one track, packed end to end."""

    state: NDArray[np.uint8]  # (longest * K,), where `longest` is the longest track's visits
    belief: NDArray[np.float32]  # (longest * K,) the forward probability of each entry
    end: NDArray[np.int64]  # (longest + 1,) step i has the entries from end[i] to end[i + 1]
    slice_variable: NDArray[np.float64]  # (longest,) u of the transition into each step
    scratch: NDArray[np.float64]  # (K,)


def allocate_beam(visits: VisitArrays, n_states: int) -> Beam:
    """Allocate a beam with room for the longest track."""
    longest = int(visits.step.max()) + 1
    state, belief = np.empty(longest * n_states, np.uint8), np.empty(longest * n_states, np.float32)
    end = np.zeros(longest + 1, np.int64)
    return Beam(state, belief, end, slice_variable=np.empty(longest), scratch=np.empty(n_states))


@kernel
def resample_states(
    visits: VisitArrays,
    path: NDArray,
    states: StateWeights,
    outcomes: OutcomeWeights,
    coefficients: NDArray,
    beam: Beam,
    caps: SliceCaps,
    rng: np.random.Generator,
) -> float:
    """Resample the (N,) states in `path`, in place, given the Gaussians' (P, K) `coefficients`.

    Returns the sum of the log emission scores of the old states.
    """
    n_states = coefficients.shape[1]
    # The emission score is density x overall weight, or every unused state would score a little.
    scoring = coefficients.astype(np.float32)
    for state in range(n_states):
        scoring[0, state] += np.log(state_weight(visits, states, 0, 0, 0, state, rng))
    buffer = np.empty((BLOCK_VISITS, n_states), dtype=np.float32)
    log_fit = 0.0
    for offset in range(0, len(path), BLOCK_VISITS):
        block = visits.statistics[offset : offset + BLOCK_VISITS]
        scores = np.dot(block, scoring, buffer[: len(block)])
        log_fit += _sample_block(visits, path, states, outcomes, scores, offset, beam, caps, rng)
    return log_fit


@inlined
def _sample_block(
    visits: VisitArrays,
    path: NDArray,
    states: StateWeights,
    outcomes: OutcomeWeights,
    scores: NDArray,
    offset: int,
    beam: Beam,
    caps: SliceCaps,
    rng: np.random.Generator,
) -> float:
    """Filter forward through one block of visits, and sample backward wherever a track ends.

    `scores` (block, K) holds the log emission scores of the visits from `offset` on.
    """
    overall, belief = states.weight[0], beam.scratch
    log_cap, log_fit = np.log(caps.emission), 0.0
    for i in range(len(scores)):
        visit = offset + i
        step, old_state, best = visits.step[visit], path[visit], _largest(scores[i])
        log_fit += scores[i, old_state]
        # The log of a uniform number under the capped score.
        capped_score = min(scores[i, old_state], best + log_cap)
        emission_slice = np.float32(capped_score - rng.standard_exponential())
        begin = beam.end[step]
        end = _list_above(scores[i], emission_slice, beam.state, begin)

        if end == begin + 1 and (step == 0 or begin == beam.end[step - 1] + 1):
            beam.belief[begin], kept = 1.0, end  # One state here and before: no weight matters.
        else:
            row = _transition_row(visits, states, path, visit)
            old_weight = state_weight(visits, states, visit, AFTER_STATE, row, old_state, rng)
            u = beam.slice_variable[step] = rng.random() * min(old_weight, caps.transition)
            total, kept = 0.0, begin
            for slot in range(begin, end):
                state = beam.state[slot]
                weight = _incoming_mass(visits, states, beam, visit, step, state, u, caps, rng)
                if weight == 0:
                    continue
                if end > begin + 1:
                    weight *= np.exp(max(scores[i, state] - best, log_cap)) / overall[state]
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
def _incoming_mass(
    visits: VisitArrays,
    states: StateWeights,
    beam: Beam,
    visit: int,
    step: int,
    state: int,
    u: float,
    caps: SliceCaps,
    rng: np.random.Generator,
) -> float:
    """Return the forward probability that enters `state` by transitions above the slice `u`."""
    mass = 0.0
    begin, end = (beam.end[step - 1], beam.end[step]) if step else (0, 1)
    for slot in range(begin, end):
        row = row_after(states, visits.history[visit, PAIR], beam.state[slot] if step else 0)
        weight = states.weight[row, state]
        # A weight cannot exceed the rest of its stick, so it often need not be drawn.
        if weight < 0 and states.stick[row, LENGTH] >= u:
            weight = np.float32(state_weight(visits, states, visit, AFTER_STATE, row, state, rng))
        if weight >= u:
            mass += max(weight, caps.transition) * (beam.belief[slot] if step else 1.0)
    return mass


@inlined
def _sample_backward(
    visits: VisitArrays,
    path: NDArray,
    states: StateWeights,
    beam: Beam,
    first: int,
    last: int,
    caps: SliceCaps,
    cumulative: NDArray,
    rng: np.random.Generator,
) -> None:
    """Sample the states of the track from visit `first` to `last`, backward through its beam."""
    for visit in range(last, first - 1, -1):
        step = visit - first
        begin, choices, total = beam.end[step], beam.end[step + 1] - beam.end[step], 0.0
        chosen = 0
        if choices > 1:
            for choice in range(choices):
                transition = 1.0
                if visit < last:
                    pair = visits.history[visit + 1, PAIR]
                    row = states.row_after[pair, beam.state[begin + choice]]
                    weight = states.weight[row, path[visit + 1]]
                    is_in_slice = weight >= beam.slice_variable[step + 1]
                    transition = max(weight, caps.transition) * is_in_slice
                total += beam.belief[begin + choice] * transition
                cumulative[choice] = total
            target = rng.random() * total
            while chosen < choices - 1 and cumulative[chosen] <= target:
                chosen += 1
        path[visit] = beam.state[begin + chosen]


@inlined
def _transition_row(visits: VisitArrays, states: StateWeights, path: NDArray, visit: int) -> int:
    """Return the row of weights from which the visit's current state was drawn."""
    previous = path[visit - 1] if visits.step[visit] else 0
    return states.row_after[visits.history[visit, PAIR], previous]


@inlined
def _list_above(scores: NDArray, floor: np.float32, out: NDArray, end: int) -> int:
    """Append the states that score at least `floor` to `out`, at `end`. Return the new end."""
    for word in range(0, len(scores), 64):
        bits = _bits_above(scores[word : word + 64], floor)
        while bits:
            out[end] = word + trailing_zeros(bits)  # type: ignore[call-arg]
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
    """Return a bit mask of which of up to 64 scores are at least `floor`."""
    bits = 0
    for state in range(len(scores)):
        bits |= int(scores[state] >= floor) << state
    return bits
