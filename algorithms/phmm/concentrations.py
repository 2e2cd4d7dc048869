"""Resampling the concentration of each back-off level, by random-walk Metropolis on its logarithm.

With the weights integrated out, a concentration `alpha` with `m` tables has the likelihood
alpha**m x the product over its rows of Gamma(alpha) / Gamma(alpha + the row's customers).
"""

from math import lgamma
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels import kernel
from .histories import VisitArrays
from .weights import AFTER_STATE, POOLED_SHORTER, SHAPE, OutcomeWeights, StateWeights

STEP_SIZES = (1.0, 0.3, 0.1, 0.03)  # Several, since the posterior narrows as the tables grow.


class LogNormalPrior(NamedTuple):
    """The prior of a concentration. By default 95% of it lies between 0.04 and 100."""

    median: float = 2.0
    log_deviation: float = 2.0


@kernel
def resample_concentrations(
    visits: VisitArrays,
    states: StateWeights,
    outcomes: OutcomeWeights,
    state_tables: NDArray,
    outcome_tables: NDArray,
    prior: LogNormalPrior,
    rng: np.random.Generator,
) -> None:
    """Resample every concentration in place, given the table counts of its level.

    Call it after counting and before any weight is drawn, while the sticks still hold the counts.
    """
    starts = visits.history_starts
    for level in range(AFTER_STATE + 1):
        end = states.rows_used[0] if level == AFTER_STATE else starts[level + 1]
        counts, own = states.stick[starts[level] : end, SHAPE:], slice(level, level + 1)
        _metropolis(states.concentration[own], state_tables[own], counts, prior, rng)
    for length in range(len(outcome_tables)):
        counts = outcomes.stick[starts[length] : starts[length + 1], :, SHAPE]
        values, tables = outcomes.concentration[length], outcome_tables[length]
        _metropolis(values[:POOLED_SHORTER], tables[:POOLED_SHORTER], counts[:, :-1], prior, rng)
        _metropolis(values[POOLED_SHORTER:], tables[POOLED_SHORTER:], counts[:, -1:], prior, rng)


@kernel
def _metropolis(
    values: NDArray,
    tables: NDArray,
    counts: NDArray,
    prior: LogNormalPrior,
    rng: np.random.Generator,
) -> None:
    """Update one level's concentrations in place. `counts` holds the customers of each row."""
    sizes, rows = _histogram(counts)
    current = _log_density(values, tables, sizes, rows, prior)
    for step in STEP_SIZES:
        for parent in range(len(values)):
            old_value = values[parent]
            values[parent] *= np.exp(step * rng.standard_normal())
            proposed = _log_density(values, tables, sizes, rows, prior)
            if proposed > current - rng.standard_exponential():
                current = proposed
            else:
                values[parent] = old_value


@kernel
def _histogram(counts: NDArray) -> tuple[NDArray, NDArray]:
    """Return the distinct counts, and how many rows have each."""
    rows = np.zeros(int(counts.max()) + 1, dtype=np.int32)
    for count in counts.flat:
        rows[int(count)] += 1
    sizes = np.flatnonzero(rows)
    return sizes, rows[sizes]


@kernel
def _log_density(
    values: NDArray, tables: NDArray, sizes: NDArray, rows: NDArray, prior: LogNormalPrior
) -> float:
    """Return the log posterior density of the logarithms of `values`, up to a constant."""
    total, density = values.sum(), 0.0
    for parent in range(len(values)):
        density += tables[parent] * np.log(values[parent])
        density -= (np.log(values[parent] / prior.median) / prior.log_deviation) ** 2 / 2
    empty = lgamma(total)
    for index in range(len(sizes)):
        density += rows[index] * (empty - lgamma(total + sizes[index]))
    return density
