"""The probability that a track enters a goal within some seconds, and how many tracks do.

The PHMM gives a track's state and its next cell. From there, some particles follow the PHMM's
states and others follow the track's habit. The forecast is a weighted mean of the two kinds' shares
that arrive in time.

A Monte Carlo particle draws dwells and next cells until it arrives, leaves or is too late. Its
random numbers depend only on where it starts, so a forecast is the same whichever others are asked
for.
"""

from copy import deepcopy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import log_ndtr, logsumexp, ndtri, softmax

from ...core.errors import WayfoldError
from ..kernels import bare, inlined, kernel
from .emissions import gaussians
from .filtering import ForwardState, forecast, observe, shift
from .habits import (
    CELL,
    CONTEXT,
    N_DWELL_BINS,
    Habits,
    HabitState,
    find_context,
    find_event,
    observe_habit,
)
from .posterior import Posterior
from .predictive import ABSENT, look_up_histories, outcome_probs, pick, pick_outcome, pick_state
from .sequences import Scaling

N_PARTICLES = 16  # from each start
MAX_STEPS = 5_000  # of one particle
N_QUANTILES = 64
MIN_DEVIATION = 1e-3  # of log seconds
_LOG_RANGE = 25.0


class DwellModel(NamedTuple):
    """A dwell distribution for each draw and state: the `log_dwell` margin of its Gaussian.

    It is normal in log seconds, after the tail above `knee` is compressed as in `Scaling`.
    """

    mean: NDArray[np.float64]  # (M, K)
    deviation: NDArray[np.float64]  # (M, K)
    knee: float

    @classmethod
    def of(cls, model: Posterior, scaling: Scaling, feature: int) -> Self:
        """Take the margin of the feature with this index, and undo its standardisation."""
        means, covariances = gaussians(model.coefficients)
        unit = scaling.deviation[feature] if np.isfinite(scaling.deviation[feature]) else 0.0
        # The blur only kept the sampler's states from collapsing, so it is taken out again.
        variance = (covariances[..., feature, feature] - scaling.blur[feature]).clip(min=0)
        mean = scaling.mean[feature] + unit * means[..., feature]
        deviation = (unit * np.sqrt(variance)).clip(min=MIN_DEVIATION)
        return cls(mean, deviation, float(scaling.knee[feature]))

    def quantiles(self) -> NDArray:
        """Return (M, K, N_QUANTILES) equally likely dwells, in seconds."""
        scores = ndtri((np.arange(N_QUANTILES) + 0.5) / N_QUANTILES)
        return self._seconds(self.mean[..., None] + self.deviation[..., None] * scores)

    def medians(self) -> NDArray:
        """Return the (M, K) median dwells, in seconds."""
        return self._seconds(self.mean)

    def _seconds(self, compressed: NDArray) -> NDArray:
        bounded = compressed.clip(-_LOG_RANGE, _LOG_RANGE)
        logs = self.knee * np.sinh(bounded) if self.knee else compressed
        return np.exp(logs.clip(-_LOG_RANGE, _LOG_RANGE))

    def log_survival(self, seconds: NDArray) -> NDArray:
        """Return log p(dwell > seconds). `seconds` is a scalar array or (M, K, any)."""
        logs = np.log(seconds.clip(min=np.exp(-2 * _LOG_RANGE)))
        compressed = np.arcsinh(logs / self.knee) if self.knee else logs
        return log_ndtr((self.mean[..., None] - compressed) / self.deviation[..., None])


class ArrivalQuery(NamedTuple):
    """Asks whether a track enters one of some cells within a time."""

    goal: NDArray[np.bool_]  # (S + 1,) the cells that count as arriving
    within: float  # seconds


@bare
def simulate_by_state(
    model: Posterior,
    dwells: NDArray,
    forward: ForwardState,
    query: ArrivalQuery,
    draw: int,
    start: int,
    out: NDArray,
) -> None:
    """Fill `out` with each particle's seconds from the latest visit's end to the goal, or inf.

    `dwells` is (M, K, quantiles), and `start` is that visit's state under this `draw`.
    """
    recent, history = forward.particle_recent, forward.particle_history
    origin = (longest_history(forward) * len(dwells) + draw) * dwells.shape[1] + start
    for particle in range(len(out)):
        stream = origin * len(out) + particle
        for index in range(len(recent)):
            recent[index] = forward.recent[index]
        look_up_histories(model, history, recent)
        state, seconds, out[particle] = start, 0.0, np.inf
        for step in range(MAX_STEPS):
            uniform = _uniform(stream, 3 * step)
            if step == 0:  # The first move is stratified over the particles.
                uniform = (particle + uniform) / len(out)
            remainder = outcome_probs(model, draw, history, state, forward.probs)
            cell = pick_outcome(model, recent[0], forward.probs, remainder, uniform)
            if query.goal[cell]:
                out[particle] = seconds
            if query.goal[cell] or cell == len(query.goal) - 1:
                break
            shift(recent, cell)
            look_up_histories(model, history, recent)
            state = pick_state(model, draw, history, state, _uniform(stream, 3 * step + 1))
            seconds += dwells[draw, state, int(dwells.shape[2] * _uniform(stream, 3 * step + 2))]
            if seconds > query.within:
                break


@inlined
def longest_history(forward: ForwardState) -> int:
    """Return the number of the longest known history, which is all that the model remembers."""
    longest = 0
    for number in forward.history:
        longest = max(longest, number)
    return longest


@kernel
def simulate_by_habit(
    habits: Habits, outcomes: NDArray, next_context: NDArray, query: ArrivalQuery
) -> NDArray:
    """Return the (R, A, G, particles) seconds from each context and habit to the goal, or inf."""
    n_fits, _, n_habits = habits.event_probs.shape
    shape = n_fits, len(habits.context_keys), n_habits, N_PARTICLES
    times = np.full(shape, np.inf, np.float32)
    stream = -1
    for fit, start, start_habit, particle in np.ndindex(shape):
        context, habit, seconds, stream = start, start_habit, 0.0, stream + 1
        for step in range(MAX_STEPS):
            switch = _uniform(stream, 3 * step) / habits.switch_prob[fit]
            if switch < 1:
                habit = int(switch * n_habits)
            uniform = _uniform(stream, 3 * step + 1)
            if step == 0:
                uniform = (particle + uniform) / N_PARTICLES
            first, end = habits.event_starts[context], habits.event_starts[context + 1]
            event = first + pick(habits.event_probs[fit, first:end, habit], uniform)
            z_score = np.sqrt(12) * (_uniform(stream, 3 * step + 2) - 0.5)
            seconds += np.exp(habits.log_dwell[event, 0] + habits.log_dwell[event, 1] * z_score)
            if seconds > query.within:
                break
            if query.goal[outcomes[event]]:
                times[fit, start, start_habit, particle] = seconds
                break
            context = next_context[event]
            if context == ABSENT:
                break
    return times


@kernel
def event_ends(habits: Habits, width: int) -> tuple[NDArray, NDArray]:
    """Return the (E,) outcome of each event, and the (E,) context that follows it or ABSENT."""
    outcomes, next_context = np.empty_like(habits.event_keys), np.empty_like(habits.event_keys)
    for event, key in enumerate(habits.event_keys):
        context, outcomes[event] = divmod(key // N_DWELL_BINS, width)
        cell = habits.context_keys[context] // width % width
        next_context[event] = find_context(habits, width, outcomes[event], cell)
    return outcomes, next_context


@inlined
def _uniform(stream: int, position: int) -> float:
    """Return the uniform number at a position of a stream, by the SplitMix64 generator."""
    bits = np.uint64(stream * 3 * MAX_STEPS + position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


MIN_BELIEF = 0.01  # No particles start from a less likely state.
MIN_MOVE_PROB = 1e-4  # A less likely next cell is skipped.
RECENT_STARTS = (
    262_147  # whose particles' times are kept, for tracks that are asked again and again
)
ROUNDED_DEVIATION = 0.35  # of an unfinished visit's log dwell, where the model has only one value


class ArrivalCache(NamedTuple):
    """The simulated results for one query, which every track that asks it shares."""

    query: ArrivalQuery
    dwells: NDArray[np.float64]  # (M, K, quantiles)
    by_state: NDArray[np.uint8]  # (H, M, K) 1 + the particles that arrive. 0: not simulated yet.
    event_outcome: NDArray[np.int64]  # (E,)
    event_next_context: NDArray[np.int64]  # (E,) the context that follows, or ABSENT
    habit_seconds: NDArray[np.float32]  # (R, A, G, particles) until arriving, or infinity
    by_habit: NDArray[np.float64]  # (R, A, G) the share of the particles that arrive
    recent_starts: NDArray[np.int64]  # (C,) 1 + an index into the flat `by_state`, modulo C, or 0
    recent_seconds: NDArray[np.float64]  # (C, particles) from that start to the goal, or infinity


def new_arrival_cache(
    model: Posterior, habits: Habits, dwell: DwellModel, query: ArrivalQuery
) -> ArrivalCache:
    """Simulate from every context and habit. States are simulated later, as tracks reach them."""
    by_state = np.zeros((len(model.history_keys), *model.overall.shape), dtype=np.uint8)
    outcomes, next_context = event_ends(habits, len(query.goal))
    seconds = simulate_by_habit(habits, outcomes, next_context, query)
    by_habit = np.isfinite(seconds).mean(axis=3)
    dwells = dwell.quantiles()
    recent = np.zeros(RECENT_STARTS, np.int64), np.zeros((RECENT_STARTS, N_PARTICLES))
    return ArrivalCache(query, dwells, by_state, outcomes, next_context, seconds, by_habit, *recent)


@kernel
def arrival_probabilities(
    model: Posterior,
    habits: Habits,
    cache: ArrivalCache,
    forward: ForwardState,
    habit_state: HabitState,
    visits: tuple[NDArray, NDArray, NDArray, NDArray],
) -> NDArray:
    """Filter through N visits, and return the (N,) probability of arriving after each.

    `visits` holds their steps, cells, sufficient statistics and dwell bins.
    """
    steps, cells, statistics, bins = visits
    probs = np.empty(len(cells))
    for i in range(len(cells)):
        first, cell = steps[i] == 0, cells[i]
        observe(model, forward, first, cell, statistics[i])
        observe_habit(habits, habit_state, len(model.popularity), first, cell, bins[i])
        probs[i] = arrival_after(model, habits, cache, forward, habit_state)
    return probs


@kernel
def arrival_after(
    model: Posterior,
    habits: Habits,
    cache: ArrivalCache,
    forward: ForwardState,
    habit_state: HabitState,
) -> float:
    """Return the probability of arriving in time, counted from the end of the latest visit."""
    by_state = _probability_by_state(model, cache, forward)
    if not len(habits.switch_prob):
        return by_state
    goal, (n_fits, n_habits) = cache.query.goal, habit_state.belief.shape
    moves, arriving, total = np.empty((1, len(goal))), np.zeros(n_fits), np.zeros(n_fits)
    forecast(model, forward, np.zeros((1, 1, 2)), moves)
    for outcome, move in enumerate(moves[0]):
        if move < MIN_MOVE_PROB:
            continue
        event = find_event(habits, habit_state, len(goal), outcome)
        next_context = find_context(habits, len(goal), outcome, habit_state.latest[CELL])
        for fit in range(n_fits):
            for habit in range(n_habits):
                weight = move * habit_state.belief[fit, habit]
                if event != ABSENT:
                    weight *= habits.event_probs[fit, event, habit] / habits.pooled_probs[event]
                total[fit] += weight
                if goal[outcome]:
                    arriving[fit] += weight
                elif next_context != ABSENT:
                    arriving[fit] += weight * cache.by_habit[fit, next_context, habit]
                elif outcome < len(goal) - 1:
                    arriving[fit] += weight * by_state
    by_habit = 0.0
    for fit in range(n_fits):
        by_habit += (arriving[fit] / total[fit] if total[fit] else by_state) / n_fits
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


@kernel
def _probability_by_state(model: Posterior, cache: ArrivalCache, forward: ForwardState) -> float:
    """Return that probability by the PHMM's states alone, simulating those not yet cached."""
    cached, seconds, prob = cache.by_state[longest_history(forward)], np.empty(N_PARTICLES), 0.0
    for draw, belief in enumerate(forward.belief):
        arriving = total = 0.0
        for state in range(len(belief)):
            if belief[state] < min(MIN_BELIEF, 1 / (len(belief) + 1)):
                continue
            if not cached[draw, state]:
                simulate_by_state(model, cache.dwells, forward, cache.query, draw, state, seconds)
                cached[draw, state] = 1
                for arrival_time in seconds:
                    cached[draw, state] += np.isfinite(arrival_time)
            arriving += belief[state] * (cached[draw, state] - 1) / N_PARTICLES
            total += belief[state]
        prob += arriving / total
    return prob / len(cached)


def arrival_during(
    model: Posterior,
    habits: Habits,
    dwell: DwellModel,
    cache: ArrivalCache,
    filtered: tuple[ForwardState, HabitState],
    visit: tuple[bool, int, float],
) -> float:
    """Return the probability of arriving in time, counted from now, during an unfinished visit.

    `visit` holds whether it is the track's first, its cell, and its seconds so far. `filtered` is
    the track before that visit, and is not changed.
    """
    (forward, habit_state), (first, cell, elapsed) = deepcopy(filtered), visit
    query, width = cache.query, len(model.popularity)
    observe(model, forward, first, cell, np.zeros(model.coefficients.shape[1]))
    observe_habit(habits, habit_state, width, first, cell, 0)

    # By state: each is weighted by its probability of lasting this long.
    log_survival = dwell.log_survival(np.array(elapsed))[..., 0]
    belief = softmax(np.log(forward.belief.clip(min=1e-300)) + log_survival, axis=1)
    belief[belief < min(MIN_BELIEF, 1 / (belief.shape[1] + 1))] = 0
    seconds = _seconds_by_state(model, cache, forward, belief)
    in_time = _ends_in_time(dwell, elapsed, query.within - seconds)
    by_state = float(np.mean((belief * in_time).sum(axis=1) / belief.sum(axis=1)))
    if (context := habit_state.latest[CONTEXT]) == ABSENT:
        return by_state

    # By habit: the same for each habit and each event that can follow this context.
    events = slice(*habits.event_starts[context : context + 2])
    outcomes, next_context = cache.event_outcome[events], cache.event_next_context[events]
    mean, deviation = habits.log_dwell[events, :, None].swapaxes(0, 1)
    deviation = np.where(deviation > MIN_DEVIATION, deviation, ROUNDED_DEVIATION)
    event_dwell = DwellModel(mean, deviation, knee=0.0)
    is_dead_end = next_context[:, None, None] == ABSENT
    seconds = np.where(is_dead_end, np.inf, cache.habit_seconds[:, next_context])
    seconds[:, query.goal[outcomes]] = 0
    weights = np.log(habit_state.belief[:, None] * habits.event_probs[:, events].astype(float))
    weights += event_dwell.log_survival(np.array(elapsed))[..., 0]
    weights = np.exp(weights - logsumexp(weights, axis=(1, 2), keepdims=True))
    in_time = _ends_in_time(event_dwell, elapsed, query.within - seconds)
    by_habit = float((weights * in_time).sum(axis=(1, 2)).mean())
    return min(by_state + float(habits.weight[0]) * (by_habit - by_state), 1.0)


@kernel
def _seconds_by_state(
    model: Posterior, cache: ArrivalCache, forward: ForwardState, belief: NDArray
) -> NDArray:
    """Return the (M, K, particles) seconds to the goal, from each state that has some `belief`."""
    n_draws, n_states = belief.shape
    seconds = np.full((n_draws, n_states, N_PARTICLES), np.inf)
    for draw in range(n_draws):
        for state in range(n_states):
            if belief[draw, state] > 0:
                start = 1 + (longest_history(forward) * n_draws + draw) * n_states + state
                kept = cache.recent_seconds[start % RECENT_STARTS]
                if cache.recent_starts[start % RECENT_STARTS] != start:
                    simulate_by_state(model, cache.dwells, forward, cache.query, draw, state, kept)
                    cache.recent_starts[start % RECENT_STARTS] = start
                for particle in range(N_PARTICLES):
                    seconds[draw, state, particle] = kept[particle]
    return seconds


def _ends_in_time(dwell: DwellModel, elapsed: float, spare: NDArray) -> NDArray:
    """Return the probability that the visit ends in `spare` seconds, averaged over particles."""
    shape, n_particles = spare.shape[:-1], spare.shape[-1]
    # Most particles are too late in any case.
    rows, particles = np.nonzero((spare := spare.reshape(-1, n_particles)) > 0)
    mean, deviation = (np.broadcast_to(it, shape).ravel()[rows] for it in dwell[:2])
    then = elapsed + spare[rows, particles, None].astype(float)
    log_survival = DwellModel(mean, deviation, dwell.knee).log_survival(then)[:, 0]
    so_far = np.broadcast_to(dwell.log_survival(np.array(elapsed))[..., 0], shape).ravel()[rows]
    ends = -np.expm1((log_survival - so_far).clip(max=0))
    return np.bincount(rows, ends, len(spare)).reshape(shape) / n_particles


class ArrivalCount(NamedTuple):
    """The expected number of tracks that arrive, and an interval that holds the true number."""

    expected: float
    low: int
    high: int


def expected_arrivals(probabilities: ArrayLike, *, confidence: float = 0.9) -> ArrivalCount:
    """Count how many of some tracks will arrive, from each one's probability.

    Parameters
    ----------
    probabilities
        For each track, the probability that it arrives, as a filter's `arrival` gives it.
    confidence
        The probability that the interval holds the true number.

    Returns
    -------
    ArrivalCount
        A named tuple of `expected`, `low` and `high`. The interval is exact if the tracks are
        independent and the probabilities are right.

    Examples
    --------
    >>> wayfold.expected_arrivals([0.5, 0.5, 1.0, 0.0])
    ArrivalCount(expected=2.0, low=1, high=3)
    """
    probs = np.asarray(probabilities, dtype=float)
    if probs.ndim != 1 or not ((probs >= 0) & (probs <= 1)).all():
        raise WayfoldError("Give one probability, from 0 to 1, for each track.")
    if not 0 < confidence < 1:
        raise WayfoldError(f"The confidence cannot be {confidence!r}. Give a share, such as 0.9.")
    tail = (1 - confidence) / 2
    low, high = np.searchsorted(np.cumsum(poisson_binomial(probs)), [tail, 1 - tail])
    return ArrivalCount(float(probs.sum()), int(low), min(int(high), len(probs)))


def poisson_binomial(probs: NDArray) -> NDArray:
    """Return the distribution of the number of successes, by convolving those of two halves."""
    if len(probs) <= 1:
        return np.append(1 - probs.sum(), probs)
    from scipy.signal import convolve  # slow to import, and `predict` does without

    return convolve(*map(poisson_binomial, np.array_split(probs, 2)))
