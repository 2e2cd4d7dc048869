"""The Gibbs sampler: what one sweep of one chain does.

A chain's whole state is a plain value, so it can be sent to another process, saved and resumed
exactly. `run_sweeps` lists the steps of a sweep. `__init__.py` defines the model, and `weights.py`
its back-off levels.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import emissions
from .beam import SliceCaps, allocate_beam, resample_states
from .histories import VisitArrays
from .seating import Seating, count_seating, outcome_bit, seat_outcomes, seat_states
from .split_merge import split_or_merge
from .weights import AFTER_STATE, SHORTER, LogNormalPrior, allocate_weights, resample_concentrations

IN_USE_SHARE = 0.005
"""A state is in use when it holds this share of the visits. Smaller ones come and go."""

INITIAL_CONCENTRATION = 20.0
"""Every concentration starts here. A small one would pin each visit to its initial state."""

FULL_RATE_VISITS, MIN_RATE_SHARE = 5000, 0.05
"""A split or merge costs about as much as a sweep, so with more visits fewer are tried."""

TRACED = ("log_fit", "states", "gamma", "alpha0", "alpha_arrival", "alpha1")
"""The quantities that each sweep records. None depends on how the states are numbered.

`log_fit` is the mean log likelihood of a visit, and `states` the number in use. The other four are
the concentrations of the states' back-off levels: everywhere (`gamma`), in this cell (`alpha0`), in
this cell entered from that one (`alpha_arrival`), and the same after a given state (`alpha1`).
"""


@dataclass(frozen=True)
class Hyperparameters:
    """What stays fixed during sampling. `n_states` is K, the truncation of the weak-limit HDP."""

    n_states: int = 64
    emission: emissions.NiwPrior = field(default_factory=emissions.NiwPrior)
    concentration: LogNormalPrior = field(default_factory=LogNormalPrior)
    caps: SliceCaps = field(default_factory=SliceCaps)
    split_merge_rate: float = 0.5  # moves that are tried in a sweep, with few visits


class Draw(NamedTuple):
    """One posterior sample. The Dirichlet weights and the Gaussians are integrated out."""

    seating: Seating
    state_concentration: NDArray[np.float64]  # (4,) gamma, alpha0, alpha_arrival, alpha1
    outcome_concentration: NDArray[np.float64]  # (O + 1, 3)


class Chain(NamedTuple):
    """A chain's latest draw, its random generator, and how many sweeps it has made."""

    draw: Draw
    rng: np.random.Generator
    sweeps: int = 0


class SweepsOutcome(NamedTuple):
    """The result of some consecutive sweeps: the chain after them, their trace and kept draws."""

    chain: Chain
    trace: NDArray[np.float64]  # (sweeps, len(TRACED))
    draws: list[Draw]


def new_chain(
    visits: VisitArrays, states: NDArray, hyper: Hyperparameters, rng: np.random.Generator
) -> Chain:
    """Start a chain from (N,) `states`, with a table for every visit at every level."""
    order = visits.event.shape[1] - 1
    all_bits = np.full(len(states), np.iinfo(np.uint16).max, dtype=np.uint16)
    # Each visit backs off to the pooled distribution at a random length of history. A parent that
    # starts with no counts predicts nothing, so no visit chooses it, and it never recovers.
    pooling_length = rng.integers(order + 1, size=len(states))
    backoff = all_bits - np.uint16(outcome_bit(pooling_length, SHORTER))
    seating = Seating(states.astype(np.uint8), all_bits.astype(np.uint8), backoff)
    shapes = AFTER_STATE + 1, (order + 1, 3)
    return Chain(Draw(seating, *(np.full(shape, INITIAL_CONCENTRATION) for shape in shapes)), rng)


def run_sweeps(
    visits: VisitArrays,
    chain: Chain,
    hyper: Hyperparameters,
    sweeps: int,
    keep: tuple[int, ...] = (),
) -> SweepsOutcome:
    """Run `sweeps` more sweeps on a copy of `chain`.

    The draws of the sweeps in `keep` are kept. Those are counted from 1, from the chain's start.
    """
    seating, rng = deepcopy(chain.draw.seating), deepcopy(chain.rng)
    weights = state_weights, outcome_weights = allocate_weights(visits, hyper.n_states)
    state_weights.concentration[:] = chain.draw.state_concentration
    outcome_weights.concentration[:] = chain.draw.outcome_concentration
    draw = Draw(seating, state_weights.concentration, outcome_weights.concentration)
    beam = allocate_beam(visits, hyper.n_states)
    seated = [np.empty(hierarchy.weight.shape, dtype=np.int32) for hierarchy in weights]
    n_visits = len(seating.states)
    rate = hyper.split_merge_rate * np.clip(FULL_RATE_VISITS / n_visits, MIN_RATE_SHARE, 1)
    rate *= min(n_visits, hyper.n_states) > 1
    trace, draws = np.empty((sweeps, len(TRACED))), []

    for sweep in range(sweeps):
        # 1. Count the visits and the tables at each back-off level.
        tables = count_seating(visits, seating, *weights)
        # 2. Resample the concentrations, but not from the initial tables, which are arbitrary.
        if chain.sweeps + sweep > 0:
            resample_concentrations(visits, *weights, *tables, hyper.concentration, rng)
        # 3. Draw each state's Gaussian.
        totals = emissions.totals_by_state(visits.statistics, seating.states, hyper.n_states)
        coefficients = emissions.draw_coefficients(totals, hyper.emission, rng)
        # 4. Resample every track's states with the beam sampler.
        log_fit = resample_states(
            visits, seating.states, *weights, coefficients, beam, hyper.caps, rng
        )
        # 5. Resample the tables, given the new states.
        seat_states(visits, seating, state_weights, seated[0], rng)
        seat_outcomes(visits, seating, outcome_weights, seated[1], rng)
        # 6. Try to split a state, or to merge two.
        done = chain.sweeps + sweep
        for _ in range(ceil((done + 1) * rate) - ceil(done * rate)):
            split_or_merge(visits, seating, weights, hyper.emission, rng)

        in_use = np.count_nonzero(totals[:, 0] >= IN_USE_SHARE * n_visits)
        trace[sweep] = np.append([log_fit / n_visits, in_use], state_weights.concentration)
        if done + 1 in keep:
            draws.append(deepcopy(draw))
    return SweepsOutcome(Chain(draw, rng, chain.sweeps + sweeps), trace, draws)
