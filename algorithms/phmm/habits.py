"""Habits: a second hidden state that rarely changes, and so remembers where a track has been.

The PHMM looks a few cells back, which serves the next cell and not the next minutes. Each habit
has its own chances for the *events* that can follow an *arrival*. An arrival is a cell with the
one before it, and an event adds the doubling that the dwell falls in and the next cell. Several
independent fits are kept, since each divides the tracks in its own way.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri

from ..kernels import inlined, kernel
from ..privacy.gate import Gate
from .emissions import gaussians
from .filtering import ABSENT, bisect
from .posterior import Posterior
from .sequences import HIDDEN, UNSEEN, Scaling, Sequences, sample_tracks
from .sharing import ModelCells

# How long a visit lasts in each state: the `log_dwell` margin of the state's Gaussian.

DWELL = "log_dwell"
QUANTILES = 64
LEAST_DEVIATION = 1e-3  # of log seconds
_LOG_RANGE = 25.0


class Dwell(NamedTuple):
    """Normal in log seconds, once bent at `knee` as `Scaling` bends a feature."""

    mean: NDArray[np.float64]  # (M, K)
    deviation: NDArray[np.float64]  # (M, K)
    knee: float

    @classmethod
    def of(cls, model: Posterior, scaling: Scaling, feature: int) -> Self:
        means, covariances = gaussians(model.coefficients)
        unit = scaling.deviation[feature] if np.isfinite(scaling.deviation[feature]) else 0.0
        # The blur kept the sampler's states from collapsing, and is no part of a visit.
        variance = (covariances[..., feature, feature] - scaling.blur[feature]).clip(min=0)
        return cls(
            scaling.mean[feature] + unit * means[..., feature],
            (unit * np.sqrt(variance)).clip(min=LEAST_DEVIATION),
            float(scaling.knee[feature]),
        )

    def quantiles(self) -> NDArray:
        """(M, K, QUANTILES) equally likely seconds."""
        scores = ndtri((np.arange(QUANTILES) + 0.5) / QUANTILES)
        return self._seconds(self.mean[..., None] + self.deviation[..., None] * scores)

    def medians(self) -> NDArray:
        return self._seconds(self.mean)

    def _seconds(self, bent: NDArray) -> NDArray:
        logs = self.knee * np.sinh(bent.clip(-_LOG_RANGE, _LOG_RANGE)) if self.knee else bent
        return np.exp(logs.clip(-_LOG_RANGE, _LOG_RANGE))

    def log_outlasts(self, seconds: NDArray) -> NDArray:
        """Log p(dwell > seconds). `seconds` has a last axis of its own, or none at all."""
        logs = np.log(seconds.clip(min=np.exp(-2 * _LOG_RANGE)))
        bent = np.arcsinh(logs / self.knee) if self.knee else logs
        return log_ndtr((self.mean[..., None] - bent) / self.deviation[..., None])


FITS, HABITS, PASSES = 8, 12, 25
PRIOR_VISITS = 1.0  # that draw a habit's chances toward everyone's
DOUBT_VISITS = 10_000  # with far fewer, habits weigh as much as states. With far more, all.
MOST_VISITS = 100_000
LONGEST_STRETCH = 200  # visits that are left out and put back together
DOUBLINGS = 64
ARRIVAL, DOUBLING, CELL = range(3)  # of a follower's latest visit


class Habits(NamedTuple):
    """R fits of G habits, over A arrivals and E events. `width` is the cells and leaving."""

    # (A,) ascending: cell * width + the cell before, or (width + cell) * width if from anywhere
    arrival_keys: NDArray[np.int64]
    event_keys: NDArray[np.int64]  # (E,) ascending: (arrival * width + next) * DOUBLINGS + doubling
    event_starts: NDArray[np.int64]  # (A + 1,)
    log_dwell: NDArray[np.float64]  # (E, 2) mean and standard deviation
    shared: NDArray[np.float64]  # (E,) p(event | arrival)
    chances: NDArray[np.float32]  # (R, E, G) p(event | arrival, habit)
    switching: NDArray[np.float64]  # (R,) the chance that a visit draws its habit afresh
    weight: NDArray[np.float64]  # (1,) of the habits' forecast, against that of the states


class Follower(NamedTuple):
    """What is known of one track's habit."""

    belief: NDArray[np.float64]  # (R, G) as the latest visit began
    latest: NDArray[np.int64]  # (3,)


def no_habits() -> Habits:
    keys, starts = np.zeros(0, np.int64), np.zeros(1, np.int64)
    chances = np.zeros((0, 0, HABITS), np.float32)
    none = np.zeros(0)
    return Habits(keys, keys, starts, np.zeros((0, 2)), none, chances, none, np.zeros(1))


def doublings(log_dwell: NDArray) -> NDArray[np.int64]:
    return (np.round(log_dwell / np.log(2)) + DOUBLINGS // 2).clip(0, DOUBLINGS - 1).astype(int)


def habits_of(
    sequences: Sequences,
    features: Sequence[str],
    gate: Gate,
    cells: ModelCells,
    rng: np.random.Generator,
) -> Habits:
    """Learn them from unscaled features, if one is the dwell, and from what `gate` allows."""
    if DWELL not in features:
        return no_habits()
    sampled, own = sample_tracks(sequences.tracks, MOST_VISITS, rng), cells.renumber(sequences)
    keys, enters = (it[sampled] for it in _allowed_arrivals(own, len(cells.named), gate))
    sample, gate, width = own.select(sampled), gate.select(sampled), own.n_cells + 1
    firsts = np.flatnonzero(sample.steps == 0)
    counted = (sample.outcomes != UNSEEN) & (keys != ABSENT)
    seen = np.insert(counted, firsts, enters[firsts])
    if not counted.any():
        return no_habits()

    def with_entries(column: NDArray, entering: NDArray | int) -> NDArray:
        """A track's first event is to come in from outside, since where it does tells its habit."""
        return np.insert(column, firsts, entering)[seen]

    keys = with_entries(keys, width * width - 1)
    outcomes = with_entries(sample.outcomes, sample.cells[firsts])
    log_dwell = with_entries(sample.features[:, features.index(DWELL)], 0)
    tracks = with_entries(sample.tracks, sample.tracks[firsts])
    steps = np.arange(len(tracks)) - np.searchsorted(tracks, tracks)
    is_visit, gate = with_entries(counted, False), gate.select(counted)
    arrival_keys, arrivals = np.unique(keys, return_inverse=True)
    keys = (arrivals * width + outcomes) * DOUBLINGS + doublings(log_dwell)
    event_keys, events, counts = np.unique(keys, return_inverse=True, return_counts=True)
    arrival_of = event_keys // (width * DOUBLINGS)
    shared = counts / np.bincount(arrivals)[arrival_of]
    mean = np.bincount(events, log_dwell) / counts
    deviation = np.sqrt(np.bincount(events, (log_dwell - mean[events]) ** 2) / counts)
    if gate.hides:  # or the mean could be one visit's exact dwell
        is_thin = ~gate.allowed_items(events[is_visit], len(event_keys))
        mean[is_thin] = (event_keys[is_thin] % DOUBLINGS - DOUBLINGS // 2) * np.log(2)
        deviation[is_thin] = 0

    edges = np.append(np.flatnonzero(steps % LONGEST_STRETCH == 0), len(events))
    fits = []
    for _ in range(FITS):
        shares = np.eye(HABITS)[rng.integers(HABITS, size=len(edges) - 1).repeat(np.diff(edges))]
        chances, switching = _fit(events, arrival_of, shared, edges, shares)
        if gate.hides:  # a habit may have become one person's own
            chances[:, ~gate.allowed_items(shares[is_visit].argmax(axis=1), HABITS)] = shared[
                :, None
            ]
        fits.append((chances, switching))
    return Habits(
        arrival_keys,
        event_keys,
        np.searchsorted(arrival_of, np.arange(len(arrival_keys) + 1)),
        np.column_stack([mean, deviation]),
        shared,
        np.array([chances for chances, _ in fits], np.float32),
        np.array([switching for _, switching in fits]),
        np.array([1 - DOUBT_VISITS / (len(sample) + DOUBT_VISITS) / 2]),
    )


def _allowed_arrivals(sequences: Sequences, n_named: int, gate: Gate) -> tuple[NDArray, NDArray]:
    """The arrival that each visit counts under, or ABSENT, and whether its way in is allowed.

    A visit whose way in and out together have too few people counts under its cell alone.
    """
    cells, outcomes, width = (
        sequences.cells.astype(np.int64),
        sequences.outcomes,
        sequences.n_cells + 1,
    )
    before = np.where(sequences.steps > 0, np.roll(cells, 1), width - 1)
    route = np.array([before, cells, outcomes])
    is_named = (route >= 0) & (route < n_named) | (route == width - 1)

    def allows(part: NDArray) -> NDArray:
        return gate.allowed_rows(
            np.ravel_multi_index(tuple(part - HIDDEN), [width - HIDDEN] * len(part))
        )

    enters = is_named[:2].all(axis=0) & allows(route[:2])
    leaves = is_named[1:].all(axis=0) & allows(route[1:])
    passes = enters & leaves & allows(route)
    return np.select(
        [passes, leaves], [cells * width + before, (width + cells) * width], ABSENT
    ), enters


def new_follower(habits: Habits) -> Follower:
    return Follower(np.zeros_like(habits.chances.sum(axis=1), float), np.zeros(3, np.int64))


@kernel
def follow(
    habits: Habits, follower: Follower, width: int, first: bool, cell: int, doubling: int
) -> None:
    """Take in one visit. The cell that it entered completes the event before it."""
    if first:
        follower.belief[:] = 1.0
        follower.latest[ARRIVAL] = find_arrival(habits, width, width - 1, width - 1)
        follower.latest[DOUBLING], follower.latest[CELL] = DOUBLINGS // 2, width - 1
    event = find_event(habits, follower, width, cell)
    for fit in range(len(follower.belief)):
        belief, total = follower.belief[fit], 0.0
        for habit in range(len(belief)):
            if event != ABSENT:
                belief[habit] *= habits.chances[fit, event, habit]
            total += belief[habit]
        for habit in range(len(belief)):
            belief[habit] *= (1 - habits.switching[fit]) / total
            belief[habit] += habits.switching[fit] / len(belief)
    follower.latest[ARRIVAL] = find_arrival(habits, width, cell, follower.latest[CELL])
    follower.latest[DOUBLING], follower.latest[CELL] = doubling, cell


@inlined
def find_arrival(habits: Habits, width: int, cell: int, before: int) -> int:
    """That from the cell `before` or, failing that, the cell's arrival from anywhere."""
    at = ABSENT if min(cell, before) < 0 else _find(habits.arrival_keys, cell * width + before)
    return at if at != ABSENT or cell < 0 else _find(habits.arrival_keys, (width + cell) * width)


@inlined
def find_event(habits: Habits, follower: Follower, width: int, outcome: int) -> int:
    """That of the latest visit, if it ends so."""
    arrival, doubling = follower.latest[ARRIVAL], follower.latest[DOUBLING]
    if min(arrival, outcome) < 0:
        return ABSENT
    return _find(habits.event_keys, (arrival * width + outcome) * DOUBLINGS + doubling)


@inlined
def _find(keys: NDArray, key: int) -> int:
    at = bisect(keys, key, 0, len(keys))
    return at if at < len(keys) and keys[at] == key else ABSENT


@kernel
def _fit(
    events: NDArray, arrival_of: NDArray, shared: NDArray, edges: NDArray, shares: NDArray
) -> tuple[NDArray, float]:
    """Forward-backward on each stretch, under the counts of all the others (CVB0).

    `shares` is (N, G): each visit's habits, from which the passes start.
    """
    n_habits, switching = shares.shape[1], 0.02
    counts, totals = np.zeros((len(shared), n_habits)), np.zeros((arrival_of[-1] + 1, n_habits))
    fits, later = np.empty((LONGEST_STRETCH, n_habits)), np.empty(n_habits)
    _count(events, arrival_of, shares, 1.0, counts, totals)
    for _ in range(PASSES):
        switches = 0.1
        for stretch in range(len(edges) - 1):
            own = slice(edges[stretch], edges[stretch + 1])
            seen, share = events[own], shares[own]
            _count(seen, arrival_of, share, -1.0, counts, totals)
            for at, event in enumerate(seen):
                evidence = 0.0
                for habit in range(n_habits):
                    fits[at, habit] = max(counts[event, habit], 0) + PRIOR_VISITS * shared[event]
                    fits[at, habit] /= totals[arrival_of[event], habit] + PRIOR_VISITS
                    held = share[at - 1, habit] if at else 1 / n_habits
                    share[at, habit] = (held + switching * (1 / n_habits - held)) * fits[at, habit]
                    evidence += share[at, habit]
                for habit in range(n_habits):
                    share[at, habit] /= evidence
                    fits[at, habit] /= evidence
            later[:] = 1.0
            for at in range(len(seen) - 1, -1, -1):
                afresh = 0.0
                for habit in range(n_habits):
                    share[at, habit] *= later[habit]
                    later[habit] *= fits[at, habit]
                    afresh += switching * later[habit] / n_habits
                for habit in range(n_habits):
                    later[habit] = (1 - switching) * later[habit] + afresh
                switches += afresh if at else 0.0
            _count(seen, arrival_of, share, 1.0, counts, totals)
        switching = switches / (len(events) + 1)
    for event in range(len(shared)):
        for habit in range(n_habits):
            counts[event, habit] = max(counts[event, habit], 0) + PRIOR_VISITS * shared[event]
            counts[event, habit] /= totals[arrival_of[event], habit] + PRIOR_VISITS
    return counts, switching


@inlined
def _count(
    events: NDArray,
    arrival_of: NDArray,
    shares: NDArray,
    sign: float,
    counts: NDArray,
    totals: NDArray,
) -> None:
    for at in range(len(events)):
        for habit in range(shares.shape[1]):
            counts[events[at], habit] += sign * shares[at, habit]
            totals[arrival_of[events[at]], habit] += sign * shares[at, habit]
