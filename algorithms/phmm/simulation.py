"""Monte Carlo particles that draw dwells and next cells until they arrive, leave or are too late.

Some follow the PHMM's states and others a habit. A particle's random numbers depend only on where
it starts, so a forecast is the same whichever others are asked for.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri

from ..kernels import bare, inlined, kernel
from .emissions import gaussians
from .filtering import ForwardState, shift
from .habits import N_DWELL_BINS, Habits, find_context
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
        return cls(
            scaling.mean[feature] + unit * means[..., feature],
            (unit * np.sqrt(variance)).clip(min=MIN_DEVIATION),
            float(scaling.knee[feature]),
        )

    def quantiles(self) -> NDArray:
        """Return (M, K, N_QUANTILES) equally likely dwells, in seconds."""
        scores = ndtri((np.arange(N_QUANTILES) + 0.5) / N_QUANTILES)
        return self._seconds(self.mean[..., None] + self.deviation[..., None] * scores)

    def medians(self) -> NDArray:
        """Return the (M, K) median dwells, in seconds."""
        return self._seconds(self.mean)

    def _seconds(self, compressed: NDArray) -> NDArray:
        logs = compressed
        if self.knee:
            logs = self.knee * np.sinh(compressed.clip(-_LOG_RANGE, _LOG_RANGE))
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
