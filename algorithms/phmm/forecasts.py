"""Forecasts for many visits at once, and their scores."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import qmc

from ..kernels import kernel
from .emissions import statistics
from .filtering import Tracker, forecast, new_tracker, observe
from .posterior import Posterior
from .sequences import HIDDEN, UNSEEN, Sequences

MAX_HORIZON = 50
PARTICLES = 512
PAPER_PARTICLES = 100
CHUNK = 20_000  # visits whose statistics are held at once


class Forecasts(NamedTuple):
    """Each array is (visits, horizons)."""

    likeliest: NDArray[np.int32]
    probability: NDArray[np.float64]  # of the likeliest
    probability_of_truth: NDArray[np.float64]


class Scores(NamedTuple):
    """Each array is (horizons,)."""

    top1: NDArray[np.float64]
    log_loss: NDArray[np.float64]
    particle_share: NDArray[np.float64]


@cache
def particle_uniforms(horizons: int) -> NDArray:
    """(horizons, particles, 2) evenly spread numbers. Asking for more changes none before them."""
    points = qmc.Sobol(2 * MAX_HORIZON, seed=0).random(PARTICLES)
    # Particles take turns at the draws, and in Sobol's order every other point is alike.
    points = np.random.default_rng(0).permutation(points)
    return np.ascontiguousarray(points.reshape(PARTICLES, -1, 2).swapaxes(0, 1)[:horizons])


def forecast_all(
    model: Posterior,
    sequences: Sequences,
    blur: NDArray,
    horizons: int,
    wanted: NDArray[np.bool_] | None = None,
) -> Forecasts:
    """Forecast from each `wanted` visit, using it and the visits before it alone."""
    wanted = np.ones(len(sequences), dtype=bool) if wanted is None else wanted
    truth = truths(sequences, horizons)
    tracker, uniforms = new_tracker(model), particle_uniforms(horizons)
    parts = []
    for start in range(0, len(sequences), CHUNK):
        at = slice(start, start + CHUNK)
        visits = sequences.steps[at], sequences.cells[at], statistics(sequences.features[at], blur)
        parts.append(_run(model, tracker, uniforms, *visits, wanted[at], truth[at]))
    return Forecasts(*map(np.concatenate, zip(*parts, strict=True)))


def log_densities(model: Posterior, sequences: Sequences, blur: NDArray) -> NDArray:
    """(N,) of each visit's cell and features, given the earlier visits of its track."""
    moments = statistics(sequences.features, blur)
    return _filter(model, new_tracker(model), sequences.steps, sequences.cells, moments)


def truths(sequences: Sequences, horizons: int) -> NDArray[np.int32]:
    return np.column_stack([sequences.ahead(horizon + 1) for horizon in range(horizons)])


def score(
    forecasts: Forecasts, truth: NDArray, is_named: NDArray, rng: np.random.Generator
) -> Scores:
    """Average over the visits whose future is known.

    The log loss covers only the truths that the model names, since it gives others no probability.
    """
    known, chance = truth != UNSEEN, forecasts.probability_of_truth
    hits = rng.binomial(PAPER_PARTICLES, chance.clip(max=1) * (truth != HIDDEN)) / PAPER_PARTICLES
    named = known & is_named
    return Scores(
        np.mean(forecasts.likeliest == truth, axis=0, where=known),
        np.sum(-np.log(chance), axis=0, where=named) / named.sum(axis=0).clip(min=1),
        np.mean(hits, axis=0, where=known),
    )


@kernel
def _filter(
    model: Posterior, tracker: Tracker, steps: NDArray, cells: NDArray, statistics: NDArray
) -> NDArray:
    densities = np.empty(len(cells))
    for at in range(len(cells)):
        densities[at] = observe(model, tracker, steps[at] == 0, np.int64(cells[at]), statistics[at])
    return densities


@kernel
def _run(
    model: Posterior,
    tracker: Tracker,
    uniforms: NDArray,
    steps: NDArray,
    cells: NDArray,
    statistics: NDArray,
    wanted: NDArray,
    truth: NDArray,
) -> tuple[NDArray, NDArray, NDArray]:
    shape = np.count_nonzero(wanted), len(uniforms)
    likeliest, probability, of_truth = np.empty(shape, np.int32), np.empty(shape), np.ones(shape)
    chances, row = np.empty((len(uniforms), len(model.popularity))), 0
    for visit in range(len(cells)):
        observe(model, tracker, steps[visit] == 0, np.int64(cells[visit]), statistics[visit])
        if not wanted[visit]:
            continue
        forecast(model, tracker, uniforms, chances)
        for horizon in range(len(uniforms)):
            likeliest[row, horizon] = chances[horizon].argmax()
            probability[row, horizon] = min(chances[horizon, likeliest[row, horizon]], 1.0)
            if truth[visit, horizon] >= 0:
                of_truth[row, horizon] = chances[horizon, truth[visit, horizon]]
        row += 1
    return likeliest, probability, of_truth
