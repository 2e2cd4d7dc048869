"""Forecasts from many visits at once, and their scores against what happened."""

from collections.abc import Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.threads import thread_pool
from ..kernels import kernel
from .emissions import statistics
from .filtering import ForwardState, forecast, new_forward_state, observe
from .posterior import Posterior
from .sequences import HIDDEN, UNSEEN, Sequences

MAX_HORIZON = 50
PARTICLES = 512
PAPER_PARTICLES = 100  # in the particle share, which is Jitta and Klami's score
CHUNK_VISITS = 20_000  # visits whose statistics are held at once
CHUNK_FORECASTS, CHUNK_PROBABILITIES = 2000, 2_000_000  # the most that are held at once


class Forecasts(NamedTuple):
    """The forecasts from some visits. Each array is (visits, horizons)."""

    likeliest: NDArray[np.int32]  # the likeliest outcome
    probability: NDArray[np.float64]  # of the likeliest
    probability_of_truth: NDArray[np.float64]


class ForecastScores(NamedTuple):
    """How good some forecasts were. Each array is (horizons,)."""

    top1: NDArray[np.float64]  # how often the likeliest outcome is right
    log_loss: NDArray[np.float64]  # in nats
    particle_share: NDArray[np.float64]  # the share of samples from the forecast that are right


@cache
def particle_uniforms(horizons: int) -> NDArray:
    """Return (horizons, particles, 2) Sobol points. Adding horizons changes no earlier one."""
    if horizons == 1:  # The next outcome is forecast exactly.
        return np.zeros((1, PARTICLES, 2))
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(2 * MAX_HORIZON, seed=0).random(PARTICLES)
    # Particles cycle through the draws, and in Sobol's order every other point is alike.
    points = np.random.default_rng(0).permutation(points)
    return np.ascontiguousarray(points.reshape(PARTICLES, -1, 2).swapaxes(0, 1)[:horizons])


def forecast_all(
    model: Posterior,
    sequences: Sequences,
    blur: NDArray,
    horizons: int,
    wanted: NDArray[np.bool_] | None = None,
) -> Forecasts:
    """Forecast from each visit in the mask `wanted`, using it and its track's earlier visits."""
    truth = truths(sequences, horizons)
    wanted = np.ones(len(sequences), dtype=bool) if wanted is None else wanted  # once for all parts

    def forecast_part(part: slice) -> list[tuple[NDArray, NDArray, NDArray]]:
        found = []
        for rows, probs in forecast_chunks(model, sequences, blur, horizons, wanted, part):
            of_truth = np.take_along_axis(probs, truth[rows, :, None].clip(min=0), axis=2)[..., 0]
            of_truth = np.where(truth[rows] >= 0, of_truth, 1)
            found.append((probs.argmax(2).astype(np.int32), probs.max(2).clip(max=1), of_truth))
        return found

    starts = np.flatnonzero(sequences.steps == 0)
    cuts = starts[np.flatnonzero(np.diff(starts // (CHUNK_FORECASTS // horizons))) + 1].tolist()
    first, *others = map(slice, [0, *cuts], [*cuts, len(sequences)])
    # The first part may have to compile, which a signal can interrupt only in this thread.
    found = forecast_part(first)
    with thread_pool() as pool:
        found += chain.from_iterable(pool.map(forecast_part, others))
    return Forecasts(*map(np.concatenate, zip(*found, strict=True)))


def forecast_chunks(
    model: Posterior,
    sequences: Sequences,
    blur: NDArray,
    horizons: int,
    wanted: NDArray[np.bool_] | None = None,
    part: slice = slice(None),
) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield the `wanted` rows a few at a time, with their (rows, horizons, S + 1) probabilities.

    `part` has the rows of some whole tracks, and the others are skipped.
    """
    wanted = np.ones(len(sequences), dtype=bool) if wanted is None else wanted
    forward, uniforms = new_forward_state(model), particle_uniforms(horizons)
    size = min(CHUNK_PROBABILITIES // (horizons * len(model.popularity)) + 1, CHUNK_FORECASTS)
    begin, end, _ = part.indices(len(sequences))
    for start in range(begin, end, size):
        rows = slice(start, min(start + size, end))
        stats = statistics(sequences.features[rows], blur)
        visits = sequences.steps[rows], sequences.cells[rows], stats, wanted[rows]
        probs = np.empty((np.count_nonzero(wanted[rows]), horizons, len(model.popularity)))
        filter_visits(model, forward, uniforms, *visits, probs)
        yield start + np.flatnonzero(wanted[rows]), probs


def log_densities(model: Posterior, sequences: Sequences, blur: NDArray) -> NDArray:
    """Return the (N,) log density of each visit's cell and features, given its track so far."""
    stats, wanted = statistics(sequences.features, blur), np.zeros(len(sequences), dtype=bool)
    visits, unused = (sequences.steps, sequences.cells, stats, wanted), np.empty((0, 0, 0))
    return filter_visits(model, new_forward_state(model), unused, *visits, unused)


def truths(sequences: Sequences, horizons: int) -> NDArray[np.int32]:
    """Return the (N, horizons) outcomes that really followed each visit."""
    return np.column_stack([sequences.ahead(horizon + 1) for horizon in range(horizons)])


def score(
    forecasts: Forecasts, truth: NDArray, is_named: NDArray, rng: np.random.Generator
) -> ForecastScores:
    """Score the forecasts whose `truth` is known. Both it and `is_named` are (visits, horizons).

    The log loss covers only the outcomes that the model names, since it gives others no
    probability.
    """
    known, prob = truth != UNSEEN, forecasts.probability_of_truth
    hits = rng.binomial(PAPER_PARTICLES, prob.clip(max=1) * (truth != HIDDEN)) / PAPER_PARTICLES
    named = known & is_named
    return ForecastScores(
        np.mean(forecasts.likeliest == truth, axis=0, where=known),
        np.sum(-np.log(prob), axis=0, where=named) / named.sum(axis=0).clip(min=1),
        np.mean(hits, axis=0, where=known),
    )


@kernel
def filter_visits(
    model: Posterior,
    forward: ForwardState,
    uniforms: NDArray,
    steps: NDArray,
    cells: NDArray,
    statistics: NDArray,
    wanted: NDArray,
    out: NDArray,
) -> NDArray:
    """Return the visits' log densities, and fill `out` with the forecasts from the `wanted`."""
    densities, row = np.empty(len(cells)), 0
    for visit in range(len(cells)):
        is_first = steps[visit] == 0
        densities[visit] = observe(model, forward, is_first, cells[visit], statistics[visit])
        if wanted[visit]:
            forecast(model, forward, uniforms, out[row])
            row += 1
    return densities
