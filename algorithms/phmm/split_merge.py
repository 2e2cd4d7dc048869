"""A Metropolis-Hastings move that splits one state in two, or merges two states into one.

The beam sampler changes one track at a time, so it hardly ever does either. This is the
sequentially allocated split-merge of Dahl (2003), in the Chinese restaurant franchise. Two visits,
the *anchors*, are picked without looking at their states. If they share a state, its visits, the
*members*, are divided between it and an unused state. Otherwise the two states are merged.

The Gaussians and the Dirichlet weights are integrated out, but for the pooled outcome weights,
which are held fixed. One pass over the visits then both proposes and scores: each member draws its
state and its tables from their distribution given the visits before it. The visit after a member
draws its tables again too, since its row of transitions has changed. A second pass gives the
probability with which the reverse move would have led to the present seating.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import expit

from ..kernels import bare, inlined
from . import emissions
from .histories import PAIR, VisitArrays
from .seating import Seating, outcome_bit
from .sequences import UNSEEN
from .weights import (
    AFTER_STATE,
    POOLED,
    POOLED_SHORTER,
    SHAPE,
    SHORTER,
    UNDRAWN,
    OutcomeWeights,
    StateWeights,
    row_after,
)

RIVALS = (1, 4, 16)  # The second anchor is the most like the first of this many random visits.
GUIDED_SHARE = 0.5
"""The share of the moves that the features guide. Only the others can undo a split that has little
to do with the features, and so merge two states that are alike."""
LAUNCH_STEPS = 2  # of EM, for the two Gaussians that guide a split
MAX_LOG_ODDS = 20.0


class Allocation(NamedTuple):
    """What one pass over the visits does with the members of two states."""

    kept: int  # the state of the first anchor, and of all members after a merge
    other: int  # the state of the second anchor after a split
    first_anchor: int
    second_anchor: int
    odds: NDArray[np.float64]  # (members,) of `other` against `kept`, by the features alone
    is_split: bool
    is_proposal: bool  # whether to draw the members' states and tables, or to score them


def split_or_merge(
    visits: VisitArrays,
    seating: Seating,
    weights: tuple[StateWeights, OutcomeWeights],
    prior: emissions.NiwPrior,
    rng: Generator,
) -> bool:
    """Try one move on `seating`, in place, and return whether it was accepted.

    Call it after the tables are resampled. It overwrites all the `weights` but the pooled ones.
    """
    first, second = _pick_anchors(visits.statistics, rng)
    kept, other = int(seating.states[first]), int(seating.states[second])
    unused = np.flatnonzero(np.bincount(seating.states, minlength=weights[0].weight.shape[1]) == 0)
    if splits := kept == other:
        if not len(unused):
            return False
        other = int(rng.choice(unused))
    members = np.flatnonzero((seating.states == kept) | (seating.states == other))
    statistics = visits.statistics[members].astype(np.float64)
    odds = np.ones(len(members))
    if rng.random() < GUIDED_SHARE:
        odds = _launch(statistics, np.searchsorted(members, [first, second]), prior)

    proposal, pair = deepcopy(seating), (kept, other, first, second, odds)
    log_ratio = _allocate(visits, proposal, *weights, Allocation(*pair, splits, True), rng)
    log_ratio -= _allocate(visits, seating, *weights, Allocation(*pair, not splits, False), rng)
    is_other = (proposal if splits else seating).states[members] == other
    totals = np.array([~is_other, is_other]) @ statistics
    # A split also chooses which of the unused states it takes.
    for_split = emissions.log_split_evidence(totals, prior) + np.log(len(unused) + (not splits))
    if not log_ratio + (for_split if splits else -for_split) > -rng.standard_exponential():
        return False
    for name in Seating._fields:
        np.copyto(getattr(seating, name), getattr(proposal, name))
    _seat_pooled(visits, seating, weights[1], np.zeros(visits.n_events, np.int32), rng)
    return True


def _pick_anchors(statistics: NDArray, rng: Generator) -> tuple[int, int]:
    first, count = rng.integers(len(statistics)), RIVALS[rng.integers(len(RIVALS))]
    rivals = (first + rng.integers(1, len(statistics), count)) % len(statistics)
    return int(first), int(rivals[_distances(statistics[rivals], statistics[first]).argmin()])


def _distances(statistics: NDArray, anchor: NDArray) -> NDArray:
    """Return the squared distances between features, which follow the statistics' constant."""
    features = slice(1, 1 + emissions.n_features(len(anchor)))
    return ((statistics[:, features] - anchor[features]) ** 2).sum(axis=1)


def _launch(statistics: NDArray, anchors: NDArray, prior: emissions.NiwPrior) -> NDArray:
    """Fit two Gaussians to the members, beginning at the anchors. Return each member's odds.

    It must not look at the members' present states, or the move would not be reversible.
    """
    to_first, to_second = (_distances(statistics, statistics[anchor]) for anchor in anchors)
    share = (1 + np.sign(to_first - to_second)) / 2
    for _ in range(LAUNCH_STEPS):
        totals = np.array([1 - share, share]) @ statistics
        log_odds = statistics @ (emissions.expected_coefficients(totals, prior) @ [-1, 1])
        share = expit(log_odds)
    return np.exp(log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))


@bare
def _allocate(
    visits: VisitArrays,
    seating: Seating,
    states: StateWeights,
    outcomes: OutcomeWeights,
    move: Allocation,
    rng: Generator,
) -> float:
    """Seat the visits one by one. Return the log of their probability over that of proposing them.

    The features are left out. Each weight holds UNDRAWN minus its count, as after `count_seating`.
    """
    _clear_counts(states, outcomes, move)
    log_weight, weight, member, follows_member = 0.0, 1.0, 0, False
    for visit in range(len(visits.step)):
        state, is_later = int(seating.states[visit]), visits.step[visit] > 0
        previous = seating.states[visit - 1] if is_later else 0
        row = row_after(states, visits.history[visit, PAIR], previous)
        is_member = state == move.kept or state == move.other
        if is_member:
            state, factor = _choose(visits, states, outcomes, move, visit, row, state, member, rng)
            seating.states[visit], member, weight = state, member + 1, weight * factor
            _seat_outcome(visits, seating, outcomes, visit, move.is_proposal, rng)
        elif follows_member and is_later:
            weight *= _state_probability(visits, states, visit, AFTER_STATE, row, state)
        is_free = is_member or (follows_member and is_later)
        if is_free and move.is_proposal:
            seating.state_backoff[visit] = _draw_tables(visits, states, visit, row, state, rng)
        of_tables = _count_state(visits, states, visit, row, state, seating.state_backoff[visit])
        weight, follows_member = weight * (1.0 if is_free else of_tables), is_member
        if not 1e-100 < weight < 1e100:
            log_weight, weight = log_weight + np.log(weight), 1.0
    return log_weight + np.log(weight)


@inlined
def _clear_counts(states: StateWeights, outcomes: OutcomeWeights, move: Allocation) -> None:
    states.rows_used[0] = len(states.row_after)
    for row in range(len(states.row_after)):
        states.stick[row, SHAPE] = 0.0
        for state in range(states.weight.shape[1]):
            states.weight[row, state], states.row_after[row, state] = UNDRAWN, 0
    for state in (move.kept, move.other):
        for event in range(len(outcomes.weight)):
            outcomes.weight[event, state] = UNDRAWN
        for history in range(len(outcomes.stick)):
            outcomes.stick[history, state, SHAPE] = 0.0


@inlined
def _choose(
    visits: VisitArrays,
    states: StateWeights,
    outcomes: OutcomeWeights,
    move: Allocation,
    visit: int,
    row: int,
    state: int,
    member: int,
    rng: Generator,
) -> tuple[int, float]:
    """Return a member's state, and its probability with the outcome over that of proposing it."""
    of_kept = _joint_probability(visits, states, outcomes, visit, row, move.kept)
    if not move.is_split or visit == move.first_anchor:
        return move.kept, of_kept
    of_other = _joint_probability(visits, states, outcomes, visit, row, move.other)
    if visit == move.second_anchor:
        return move.other, of_other
    total = of_kept + of_other * move.odds[member]
    if move.is_proposal:
        state = move.kept if rng.random() * total < of_kept else move.other
    return state, total if state == move.kept else total / move.odds[member]


@inlined
def _joint_probability(
    visits: VisitArrays,
    states: StateWeights,
    outcomes: OutcomeWeights,
    visit: int,
    row: int,
    state: int,
) -> float:
    probability = _state_probability(visits, states, visit, AFTER_STATE, row, state)
    if visits.event[visit, 0] == UNSEEN:
        return probability
    order = visits.event.shape[1] - 1
    return probability * _outcome_probability(visits, outcomes, visit, order, state)


@inlined
def _state_probability(
    visits: VisitArrays, states: StateWeights, visit: int, level: int, row: int, state: int
) -> float:
    """Return p(state) at a back-off level, given the counts so far. Level -1 is uniform."""
    probability = 1.0 / states.weight.shape[1]
    for depth in range(level + 1):
        depth_row = row if depth == AFTER_STATE else visits.history[visit, depth]
        count, prior = UNDRAWN - states.weight[depth_row, state], states.concentration[depth]
        probability = (count + prior * probability) / (states.stick[depth_row, SHAPE] + prior)
    return probability


@inlined
def _draw_tables(
    visits: VisitArrays, states: StateWeights, visit: int, row: int, state: int, rng: Generator
) -> int:
    """Draw the levels at which the visit's state opens a table, as bits."""
    bits = 0
    for level in range(AFTER_STATE, -1, -1):
        level_row = row if level == AFTER_STATE else visits.history[visit, level]
        prior = states.concentration[level]
        prior *= _state_probability(visits, states, visit, level - 1, row, state)
        if rng.random() * (prior + (UNDRAWN - states.weight[level_row, state])) > prior:
            break
        bits |= 1 << level
    return bits


@inlined
def _count_state(
    visits: VisitArrays, states: StateWeights, visit: int, row: int, state: int, bits: int
) -> float:
    """Count the visit, and return the probability that its state and tables had."""
    probability = 1.0
    for level in range(AFTER_STATE, -1, -1):
        level_row = row if level == AFTER_STATE else visits.history[visit, level]
        count, prior = UNDRAWN - states.weight[level_row, state], states.concentration[level]
        probability /= states.stick[level_row, SHAPE] + prior
        states.weight[level_row, state] -= 1
        states.stick[level_row, SHAPE] += 1
        if not bits & (1 << level):
            return probability * count
        probability *= prior
    return probability / states.weight.shape[1]


@inlined
def _outcome_probability(
    visits: VisitArrays, outcomes: OutcomeWeights, visit: int, length: int, state: int
) -> float:
    """Return p(the visit's outcome | state, history of this length), given the counts so far."""
    probability = 1.0 / visits.n_moves
    for depth in range(length + 1):
        event, prior = visits.event[visit, depth], outcomes.concentration[depth]
        count = UNDRAWN - outcomes.weight[event, state]
        count += prior[SHORTER] * probability + prior[POOLED] * outcomes.weight[event, -1]
        total = outcomes.stick[visits.history[visit, depth], state, SHAPE]
        probability = count / (total + prior[SHORTER] + prior[POOLED])
    return probability


@inlined
def _seat_outcome(
    visits: VisitArrays,
    seating: Seating,
    outcomes: OutcomeWeights,
    visit: int,
    is_drawn: bool,
    rng: Generator,
) -> None:
    """Count a member's outcome under its state, at the tables that it has or that it draws."""
    if visits.event[visit, 0] == UNSEEN:
        return
    state, bits = int(seating.states[visit]), 0 if is_drawn else int(seating.outcome_backoff[visit])
    for length in range(visits.event.shape[1] - 1, -1, -1):
        event, prior = visits.event[visit, length], outcomes.concentration[length]
        if is_drawn:
            shorter = _outcome_probability(visits, outcomes, visit, length - 1, state)
            shorter, pooled = prior[SHORTER] * shorter, prior[POOLED] * outcomes.weight[event, -1]
            choice = rng.random() * (shorter + pooled + (UNDRAWN - outcomes.weight[event, state]))
            if choice <= shorter + pooled:
                bits |= outcome_bit(length, SHORTER if choice <= shorter else POOLED)
        outcomes.weight[event, state] -= 1
        outcomes.stick[visits.history[visit, length], state, SHAPE] += 1
        if not bits & outcome_bit(length, SHORTER):
            break
    seating.outcome_backoff[visit] = bits


@bare
def _seat_pooled(
    visits: VisitArrays, seating: Seating, outcomes: OutcomeWeights, seated: NDArray, rng: Generator
) -> None:
    """Resample the tables of the pooled distributions, whose customers a move has changed."""
    for visit in range(len(visits.step)):
        if visits.event[visit, 0] == UNSEEN:
            continue
        bits, is_customer = int(seating.outcome_backoff[visit]), False
        for length in range(visits.event.shape[1] - 1, -1, -1):
            bits &= ~outcome_bit(length, POOLED_SHORTER)
            if is_customer or bits & outcome_bit(length, POOLED):
                event, shorter = visits.event[visit, length], visits.event[visit, length - 1]
                parent = outcomes.weight[shorter, -1] if length else 1.0 / visits.n_moves
                prior = outcomes.concentration[length, POOLED_SHORTER] * parent
                is_customer = rng.random() * (prior + seated[event]) <= prior
                seated[event] += 1
                bits |= outcome_bit(length, POOLED_SHORTER) * is_customer
        seating.outcome_backoff[visit] = bits
