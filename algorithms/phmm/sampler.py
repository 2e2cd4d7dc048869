"""One Gibbs chain. Its whole state is a value, so it can be sent, saved and resumed exactly."""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import emissions
from .beam import Caps, allocate_beam, redraw_states
from .histories import VisitArrays
from .seating import Seating, count_outcomes, count_states, seat_outcomes, seat_states
from .weights import AFTER_STATE, SHORTER, LogNormal, allocate, redraw_concentrations

IN_USE = 0.005
"""A state is in use when it holds this share of the visits. Smaller ones come and go."""

START = 20.0
"""The first concentrations. Small ones would pin each visit to its starting state."""

TRACED = ("log_fit", "states", "gamma", "alpha0", "alpha_arrival", "alpha1")
"""What each sweep records. None of it depends on how the states are numbered."""


@dataclass(frozen=True)
class Hyperparameters:
    n_states: int = 64
    emission: emissions.Prior = field(default_factory=emissions.Prior)
    concentration: LogNormal = field(default_factory=LogNormal)
    caps: Caps = field(default_factory=Caps)


class Draw(NamedTuple):
    """One sample. The weights and the Gaussians are integrated out."""

    seating: Seating
    state_concentration: NDArray[np.float64]  # (4,)
    outcome_concentration: NDArray[np.float64]  # (O + 1, 3)


class Chain(NamedTuple):
    draw: Draw
    rng: np.random.Generator
    sweeps: int = 0


class Stretch(NamedTuple):
    """What some sweeps gave."""

    chain: Chain
    trace: NDArray[np.float64]  # (sweeps, len(TRACED))
    kept: list[Draw]


def new_chain(
    visits: VisitArrays, states: NDArray, hyper: Hyperparameters, rng: np.random.Generator
) -> Chain:
    """Start from the given states, with a table for every visit at every level."""
    order = visits.event.shape[1] - 1
    every = np.full(len(states), np.iinfo(np.uint16).max, dtype=np.uint16)
    # Each visit turns to "any state" at a random length. A parent that begins with no visits
    # knows nothing, so that none choose it, and it never recovers.
    turn = rng.integers(order + 1, size=len(states))
    routes = every - (1 << (3 * turn + SHORTER)).astype(np.uint16)
    seating = Seating(states.astype(np.uint8), every.astype(np.uint8), routes)
    draw = Draw(seating, np.full(AFTER_STATE + 1, START), np.full((order + 1, 3), START))
    return Chain(draw, rng)


def advance(
    visits: VisitArrays,
    chain: Chain,
    hyper: Hyperparameters,
    sweeps: int,
    keep: tuple[int, ...] = (),
) -> Stretch:
    """Run more sweeps, and keep the draws whose numbers are in `keep`. `chain` is left as it is."""
    seating, rng = deepcopy(chain.draw.seating), deepcopy(chain.rng)
    states, outcomes = allocate(visits, hyper.n_states)
    states.concentration[:] = chain.draw.state_concentration
    outcomes.concentration[:] = chain.draw.outcome_concentration
    draw = Draw(seating, states.concentration, outcomes.concentration)
    beam = allocate_beam(visits, hyper.n_states)
    seated = [np.empty(it.weight.shape, dtype=np.int32) for it in (states, outcomes)]
    n_visits = len(seating.states)
    trace, kept = np.empty((sweeps, len(TRACED))), []

    for sweep in range(sweeps):
        tables = np.zeros_like(states.concentration), np.zeros_like(outcomes.concentration)
        count_states(visits, seating, states, tables[0])
        count_outcomes(visits, seating, outcomes, tables[1])
        # The starting tables are no draw from the posterior, and would mislead.
        if chain.sweeps + sweep > 0:
            redraw_concentrations(visits, states, outcomes, *tables, hyper.concentration, rng)
        totals = emissions.totals_by_state(visits.statistics, seating.states, hyper.n_states)
        coefficients = emissions.draw_coefficients(totals, hyper.emission, rng)
        log_fit = redraw_states(
            visits, seating.states, states, outcomes, coefficients, beam, hyper.caps, rng
        )
        seat_states(visits, seating, states, seated[0], rng)
        seat_outcomes(visits, seating, outcomes, seated[1], rng)

        in_use = np.count_nonzero(totals[:, 0] >= IN_USE * n_visits)
        trace[sweep] = np.append([log_fit / n_visits, in_use], states.concentration)
        if chain.sweeps + sweep + 1 in keep:
            kept.append(deepcopy(draw))
    return Stretch(Chain(draw, rng, chain.sweeps + sweeps), trace, kept)
