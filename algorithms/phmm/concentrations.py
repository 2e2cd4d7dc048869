"""Each level's concentration, given its tables, with the weights integrated out."""

from math import lgamma
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiled import kernel
from .histories import Visits
from .weights import AFTER_STATE, ANY_SHORTER, SHAPE, OutcomeWeights, StateWeights

STEP_SIZES = (1.0, 0.3, 0.1, 0.03)  # the posterior's width falls as the tables grow


class LogNormal(NamedTuple):
    """A prior. By default a concentration lies between 0.04 and 100, 19 times in 20."""

    median: float = 2.0
    log_deviation: float = 2.0


@kernel
def redraw_concentrations(
    visits: Visits,
    states: StateWeights,
    outcomes: OutcomeWeights,
    state_tables: NDArray,
    outcome_tables: NDArray,
    prior: LogNormal,
    rng: np.random.Generator,
) -> None:
    """Call it between counting and the first draw of a weight, while sticks hold the counts."""
    starts = visits.history_starts
    for level in range(AFTER_STATE + 1):
        end = states.rows_used[0] if level == AFTER_STATE else starts[level + 1]
        counts, one = states.stick[starts[level] : end, SHAPE:], slice(level, level + 1)
        _metropolis(states.concentration[one], state_tables[one], counts, prior, rng)
    for length in range(len(outcome_tables)):
        counts = outcomes.stick[starts[length] : starts[length + 1], :, SHAPE]
        values, tables = outcomes.concentration[length], outcome_tables[length]
        _metropolis(values[:ANY_SHORTER], tables[:ANY_SHORTER], counts[:, :-1], prior, rng)
        _metropolis(values[ANY_SHORTER:], tables[ANY_SHORTER:], counts[:, -1:], prior, rng)


@kernel
def _metropolis(
    values: NDArray, tables: NDArray, counts: NDArray, prior: LogNormal, rng: np.random.Generator
) -> None:
    """Update in place the concentrations toward each parent of rows with these counts."""
    sizes, rows = _tally(counts)
    current = _log_density(values, tables, sizes, rows, prior)
    for step in STEP_SIZES:
        for parent in range(len(values)):
            before = values[parent]
            values[parent] *= np.exp(step * rng.standard_normal())
            proposed = _log_density(values, tables, sizes, rows, prior)
            if proposed > current - rng.standard_exponential():
                current = proposed
            else:
                values[parent] = before


@kernel
def _tally(counts: NDArray) -> tuple[NDArray, NDArray]:
    """The distinct counts, and how many rows have each."""
    rows = np.zeros(int(counts.max()) + 1, dtype=np.int32)
    for count in counts.flat:
        rows[int(count)] += 1
    sizes = np.flatnonzero(rows)
    return sizes, rows[sizes]


@kernel
def _log_density(
    values: NDArray, tables: NDArray, sizes: NDArray, rows: NDArray, prior: LogNormal
) -> float:
    """Of the logarithms of `values`, up to a constant."""
    total, density = values.sum(), 0.0
    for parent in range(len(values)):
        density += tables[parent] * np.log(values[parent])
        density -= (np.log(values[parent] / prior.median) / prior.log_deviation) ** 2 / 2
    empty = lgamma(total)
    for index in range(len(sizes)):
        density += rows[index] * (empty - lgamma(total + sizes[index]))
    return density
