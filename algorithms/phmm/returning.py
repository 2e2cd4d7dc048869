"""People who return: a forecast that also learns from that person's own earlier visits.

The shared model knows nobody, and lacks the places that few people use. So a forecast looks back
over the person's latest visits, and takes the cells that they have been to as *own candidates*. It
counts how often each one followed a situation like the present one, with weights that fade at
three speeds. A small neural network turns those counts into a weight, which is added to the
candidate's probability in the shared forecast, as in a pointer-sentinel mixture (Merity et al.,
2017). The sum is then normalised.

The network sees counts and never a cell, so it holds nothing about any person or place. The counts
are made from the visits being read, and are stored nowhere.

Shapes use R forecasts, C own candidates, F inputs and U hidden units.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..kernels import inlined, kernel
from .habits import DWELL, dwell_bins

DAYPART, WEEKEND = "daypart", "weekend"

WINDOW = 500  # how many visits back a forecast looks
MAX_CANDIDATES = 16
FADING = 0.5 ** (np.arange(WINDOW + 1)[:, None] / np.array([3, 20, 200]))
"""(WINDOW + 1, 3) the weight of a visit so many visits ago, for three half-lives."""
N_SITUATIONS = 8  # the ways in which `_likeness` compares two visits
N_COUNTS = N_SITUATIONS * FADING.shape[1]

# The columns of a candidate's tally, after its fading counts by situation and half-life.
LED_HERE, REPEATED, TWO_AFTER_HERE, AFTER_PREVIOUS, LATELY_AFTER_HERE = N_COUNTS + np.arange(5)
AGE, RANK, IS_HERE, IS_PREVIOUS, IS_LEAVING, IN_TRACK, TODAY = N_COUNTS + 5 + np.arange(7)
N_TALLIED = int(TODAY) + 1
N_OWN_INPUTS = N_TALLIED + N_COUNTS + N_SITUATIONS + 2
N_INPUTS = N_OWN_INPUTS + 6

LATER_HORIZON = 5  # Horizons beyond this are weighed like this one.
MIN_SHARED = 1e-4  # A smaller probability in the shared forecast is as good as none.
MAX_LOG_WEIGHT = 30.0


class PersonalVisits(NamedTuple):
    """N visits, one person after another, and each person's in order of time."""

    cells: NDArray[np.int64]  # (N,) the model's number or, if it has none, one above `leave`
    steps: NDArray[np.int64]  # (N,) from 0 in each track
    first: NDArray[np.int64]  # (N,) the index of that person's first visit
    times: NDArray[np.int64]  # (N, 3) the daypart, the weekend and the dwell's bin, or zeros
    leave: int  # the number of the outcome that ends a track

    @classmethod
    def in_order(
        cls,
        cells: NDArray,
        steps: NDArray,
        people: NDArray,
        times: NDArray,
        leave: int,
        order: NDArray,
    ) -> Self:
        """Take the rows of these columns in this (N,) `order`, which is by person and time."""
        is_first = np.diff(people[order], prepend=-1) != 0
        first = np.maximum.accumulate(np.arange(len(order)) * is_first)
        numbers = cells[order].astype(np.int64), steps[order].astype(np.int64)
        return cls(*numbers, first, times[order], leave)


class ReturnNetworks(NamedTuple):
    """Two networks with one hidden layer: for the next cell, and for later ones."""

    hidden: NDArray[np.float64]  # (2, F, U + 1) The last unit is linear, and the others are ReLU.
    output: NDArray[np.float64]  # (2, U + 1)


class OwnCandidates(NamedTuple):
    """The own candidates of R forecasts. Unused slots have the cell -1."""

    cells: NDArray[np.int64]  # (R, C)
    shared: NDArray[np.float64]  # (R, C) the probability of each in the shared forecast
    inputs: NDArray[np.float32]  # (R, C, F)


class OwnForecasts(NamedTuple):
    """R forecasts. An outcome that is no own candidate has `scale` times its shared probability."""

    cells: NDArray[np.int64]  # (R, C)
    probs: NDArray[np.float64]  # (R, C)
    scale: NDArray[np.float64]  # (R,)

    def likeliest(self, shared: NDArray) -> tuple[NDArray, NDArray]:
        """Return the (R,) likeliest outcomes and their probabilities, given (R, S + 1) shared."""
        cells = np.column_stack([self.cells, shared.argmax(axis=1)])
        probs = np.column_stack([self.probs, self.scale * shared.max(axis=1)])
        best = np.arange(len(cells)), probs.argmax(axis=1)
        return cells[best], probs[best].clip(max=1)


def own_numbers(model_numbers: NDArray, leave: int) -> NDArray[np.int64]:
    """Give each of some distinct cells its number in the model or, if it has none, a new one."""
    return np.where(model_numbers >= 0, model_numbers, leave + 1 + np.arange(len(model_numbers)))


def visit_times(features: NDArray, names: Sequence[str]) -> NDArray[np.int64]:
    """Return the `times` of `PersonalVisits`, from (N, D) unscaled features."""
    daypart, weekend, log_dwell = (
        features[:, [name == wanted for name in names]].sum(axis=1).clip(-1e9, 1e9)
        for wanted in (DAYPART, WEEKEND, DWELL)
    )
    return np.column_stack([daypart, weekend, dwell_bins(log_dwell) // 2]).astype(np.int64)


def own_forecasts(
    networks: ReturnNetworks, visits: PersonalVisits, rows: NDArray, shared: NDArray, horizon: int
) -> OwnForecasts:
    """Forecast from these `rows` of `visits`, given the (R, S + 1) `shared` forecasts."""
    candidates, network = own_candidates(visits, rows, shared, horizon), int(horizon > 1)
    weights = run_network(networks.hidden[network], networks.output[network], candidates.inputs)[1]
    return mix(candidates, weights)


def mix(candidates: OwnCandidates, weights: NDArray) -> OwnForecasts:
    """Add the network's (R, C) weights to the shared probabilities, and normalise."""
    weights = weights * (candidates.cells >= 0)
    scale = 1 / (1 + weights.sum(axis=1))
    return OwnForecasts(candidates.cells, (candidates.shared + weights) * scale[:, None], scale)


def run_network(hidden: NDArray, output: NDArray, inputs: NDArray) -> tuple[NDArray, NDArray]:
    """Return the (R * C, U + 1) activations and the (R, C) weights, for (R, C, F) inputs."""
    units = inputs.reshape(-1, N_INPUTS) @ hidden
    np.maximum(units[:, :-1], 0, out=units[:, :-1])
    log_weights = (units @ output).clip(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
    return units, np.exp(log_weights).reshape(inputs.shape[:2])


def own_candidates(
    visits: PersonalVisits,
    rows: NDArray,
    shared: NDArray,
    horizon: int,
    was_fitted: NDArray | bool = False,
) -> OwnCandidates:
    """List the candidates of each row with the network's inputs, of which the last is always 1.

    `was_fitted` (R,) marks rows that the shared model has learnt from, and so forecasts too well.
    """
    cells = np.full((len(rows), MAX_CANDIDATES), -1)
    inputs = np.zeros((*cells.shape, N_INPUTS), np.float32)
    _count_candidates(visits, rows.astype(np.int64), horizon, cells, inputs)
    is_known = (cells >= 0) & (cells <= visits.leave)
    probs = np.take_along_axis(shared, cells * is_known, axis=1) * is_known
    log_probs, fitted = np.log1p(probs / MIN_SHARED), np.reshape(was_fitted, (-1, 1))
    columns = log_probs, probs, np.log(min(horizon, LATER_HORIZON)), fitted, fitted * log_probs, 1
    for column, values in enumerate(columns, N_OWN_INPUTS):
        inputs[..., column] = values
    return OwnCandidates(cells, probs, inputs)


@kernel
def _count_candidates(
    visits: PersonalVisits, rows: NDArray, horizon: int, cells: NDArray, inputs: NDArray
) -> None:
    """Fill in each row's likeliest own candidates, and the inputs that come from their tallies."""
    listed, tallies = np.empty(WINDOW + 2, np.int64), np.empty((WINDOW + 2, N_TALLIED))
    slots, totals = np.empty(4 * (WINDOW + 2), np.int64), np.empty(N_TALLIED)
    promise = np.empty(WINDOW + 2)
    for row in range(len(rows)):
        slots[:] = -1
        count = _tally(visits, rows[row], horizon, slots, listed, tallies)
        totals[:] = 0.0
        for slot in range(count):
            tally = tallies[slot]
            for column in range(N_TALLIED):
                totals[column] += tally[column]
            # A rough forecast chooses the candidates: seen lately, often, or after this cell.
            promise[slot] = tally[0] + 0.3 * tally[1] + 3 * tally[4] + tally[5] + tally[IS_HERE]
        for candidate in range(min(count, MAX_CANDIDATES)):
            best = promise[:count].argmax()
            promise[best], cells[row, candidate] = -1.0, listed[best]
            _write_inputs(tallies[best], totals, count, inputs[row, candidate])


@inlined
def _tally(
    visits: PersonalVisits,
    now: int,
    horizon: int,
    slots: NDArray,
    listed: NDArray,
    tallies: NDArray,
) -> int:
    """Go back from visit `now`, and tally what followed each visit. Return the cells' number."""
    cells, steps, here = visits.cells, visits.steps, visits.cells[now]
    oldest, count = max(visits.first[now], now - WINDOW), 0
    track_end, is_today, lately = -1, True, 1.0  # The present track has no end yet.
    for then in range(now, oldest - 1, -1):
        age = now - then
        if age and steps[then + 1] == 0:
            track_end = then
        if age and visits.times[then, 0] > visits.times[then + 1, 0]:
            is_today = False
        for cell in (visits.leave if then == track_end else cells[then], cells[then]):
            place = _find_slot(slots, listed, cell)
            if slots[place] < 0:
                slots[place], listed[count], tally = count, cell, tallies[count]
                count += 1
                for column in range(N_TALLIED):
                    tally[column] = 0.0
                tally[AGE], tally[RANK], tally[TODAY] = age, count, is_today
                tally[IS_HERE], tally[IS_PREVIOUS] = cell == here, age == 1
                tally[IS_LEAVING], tally[IN_TRACK] = cell == visits.leave, track_end < 0
        if track_end < 0 and age < horizon:  # What followed is still unknown.
            continue

        outcome = visits.leave if 0 <= track_end < then + horizon else cells[then + horizon]
        tally, weight = tallies[slots[_find_slot(slots, listed, outcome)]], FADING[age, 1]
        alike = _likeness(visits, now, then)
        for situation in range(N_SITUATIONS):
            if alike[situation]:
                for speed in range(FADING.shape[1]):
                    tally[situation * FADING.shape[1] + speed] += FADING[age, speed]
        tally[REPEATED] += weight * (outcome == cells[then])
        tally[TWO_AFTER_HERE] += weight * (_previous(visits, then) == here)
        tally[AFTER_PREVIOUS] += weight * (cells[then] == _previous(visits, now))
        if cells[then] == here:
            tally[LATELY_AFTER_HERE] += lately
            lately *= 0.7
        if outcome == here:
            tallies[slots[_find_slot(slots, listed, cells[then])], LED_HERE] += weight
    return count


@inlined
def _likeness(visits: PersonalVisits, now: int, then: int) -> tuple[bool, ...]:
    """Return whether two visits are alike in each of the situations. In the first, any two are."""
    cell = visits.cells[then] == visits.cells[now]
    way_in = cell and _previous(visits, then) == _previous(visits, now)
    daypart = visits.times[then, 0] == visits.times[now, 0]
    weekend = visits.times[then, 1] == visits.times[now, 1]
    dwell = cell and visits.times[then, 2] == visits.times[now, 2]
    return True, cell, way_in, daypart, weekend, daypart and weekend, cell and daypart, dwell


@inlined
def _previous(visits: PersonalVisits, visit: int) -> int:
    return visits.cells[visit - 1] if visits.steps[visit] else visits.leave


@inlined
def _find_slot(slots: NDArray, listed: NDArray, cell: int) -> int:
    """Return the place in the hash table `slots` that holds the cell's slot, or that is free."""
    place = cell * 7919 % len(slots)
    while slots[place] >= 0 and listed[slots[place]] != cell:
        place = (place + 1) % len(slots)
    return place


@inlined
def _write_inputs(tally: NDArray, totals: NDArray, count: int, out: NDArray) -> None:
    """Write a candidate's log counts, its shares of the counts, and what all candidates share."""
    for column in range(N_TALLIED):
        is_count = column <= RANK and tally[column] > 0
        out[column] = np.log1p(3 * tally[column]) if is_count else tally[column]
    for column in range(N_COUNTS):
        out[N_TALLIED + column] = np.sqrt(tally[column] / (totals[column] + 0.5))
    for situation in range(N_SITUATIONS):
        out[N_TALLIED + N_COUNTS + situation] = np.log1p(totals[situation * FADING.shape[1] + 1])
    out[N_OWN_INPUTS - 2], out[N_OWN_INPUTS - 1] = totals[REPEATED] / (totals[1] + 1), np.log(count)
