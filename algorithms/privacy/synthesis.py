"""Synthetic tracks from noisy counts. This is post-processing: it never sees the real tracks.

1. `denoise` estimates each table's true counts, by empirical Bayes.
2. `sample_pool` draws tracks from a Markov chain whose order varies with how common a route is.
3. `calibrate` weights those tracks so that they agree with all the tables at once, as a survey's
   answers are raked to a census. That brings in what no chain holds: lengths and trip ends.
4. `resample` picks the synthetic tracks by those weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.sparse import csr_array, hstack

from .curator import Noisy
from .tables import CellTracks, RouteLevel, Rule

RATIOS = np.r_[0, 2.0 ** np.arange(-5, 10.5, 0.5)]  # of a true count to the expected one
RATIO_SPREAD = 0.2  # The prior has a normal component at each ratio, with this relative width.
EM_STEPS = 60
LARGE_POOL, SMALL_POOL = 40, 4  # times the size of the synthetic data, up to these limits:
MAX_POOL_VISITS, MAX_CALIBRATED_VISITS = 2_500_000, 600_000
CALIBRATION_STEPS = 60
MAX_LOG_WEIGHT = 12.0


class Target(NamedTuple):
    """A table that the synthetic tracks should agree with."""

    rule: Rule
    noisy: Noisy
    estimate: NDArray | None = None
    """The denoised counts. If None, they are estimated with the chain's own counts as the prior."""


def synthesise(
    chain: "RouteChain",
    n_visits: float,
    max_length: int,
    lengths: Target,
    trip_ends: Target,
    others: Sequence[Target],
    rng: np.random.Generator,
) -> CellTracks:
    """Return tracks of the chain that agree with the tables, which count about `n_visits`.

    The tables with one count a track are cheap, so they first thin a far larger pool.
    """
    pool = sample_pool(chain, int(min(LARGE_POOL * n_visits, MAX_POOL_VISITS)), max_length, rng)
    weights = calibrate(pool, lengths, [trip_ends])
    pool = resample(pool, weights * np.clip(MAX_CALIBRATED_VISITS / n_visits, 1, SMALL_POOL), rng)
    return resample(pool, calibrate(pool, lengths, [trip_ends, *others]), rng)


def denoise(noisy: Noisy, expected: NDArray) -> NDArray[np.float64]:
    """Return the posterior mean of each true count, given what a simpler model expects of it.

    The distribution of the ratio between the two is fitted to the table itself. So a table that
    the simpler model explains loses most of its noise, and a sparse one gets its zeros back.
    """
    if not len(expected):
        return np.zeros(0)
    values, means = noisy.values[:, None], expected[:, None] * RATIOS
    spreads = (RATIO_SPREAD * means) ** 2
    variances = spreads + noisy.deviation**2
    log_likelihoods = -0.5 * ((values - means) ** 2 / variances + np.log(variances))
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    # A pseudocount on the ratios 0 and 1 decides where the table itself says little.
    pseudocounts = np.isin(RATIOS, (0, 1)) + 0.01
    prior = pseudocounts / pseudocounts.sum()
    for _ in range(EM_STEPS):
        prior = prior * (1 / (likelihoods @ prior) @ likelihoods) + pseudocounts
        prior /= prior.sum()
    estimates = (means + spreads / variances * (values - means)).clip(min=0)
    posterior_means = (likelihoods * estimates) @ prior / (likelihoods @ prior)
    # A count that no ratio explains is far above the noise, and stands as it was measured.
    return np.maximum(posterior_means, noisy.values - 4 * noisy.deviation)


def denoise_by_kind(
    noisy: Noisy, expected: NDArray, kinds: NDArray, *, rescale: bool = True
) -> NDArray[np.float64]:
    """Denoise the counts of each kind separately.

    With `rescale`, the `expected` counts of a kind are first scaled to its noisy total.
    """
    counts = np.zeros(len(kinds))
    for kind in np.unique(kinds):
        own, prior = Noisy(noisy.values[kinds == kind], noisy.deviation), expected[kinds == kind]
        if rescale:
            prior = prior * max(own.values.sum(), own.deviation) / prior.sum()
        counts[kinds == kind] = denoise(own, prior)
    return counts


class RouteChain(NamedTuple):
    """A Markov chain on contexts: the cells, outside, and the routes that have longer ones."""

    contexts: NDArray[np.int64]  # (E,) ascending: where each edge leads from
    counts: NDArray[np.float64]  # (E,) to which its probability is proportional
    cells: NDArray[np.int64]  # (E,) the cell that it enters
    next_contexts: NDArray[np.int64]  # (E,)
    n_cells: int

    @classmethod
    def of(cls, levels: Sequence[RouteLevel], counts: Sequence[NDArray]) -> "RouteChain":
        """Build the chain that always uses the longest route whose continuations were counted."""
        cells = context_of = np.arange(levels[0].width)
        edges, offset = [], 0
        for number, (level, count) in enumerate(zip(levels, counts, strict=True)):
            cells, context_of = cells[level.tails], context_of[level.tails]
            contexts, offset = offset + level.heads, offset + level.width
            if number + 1 < len(levels):
                totals = np.bincount(levels[number + 1].heads, counts[number + 1], len(cells))
                context_of = np.where(totals > 0, offset + np.arange(len(cells)), context_of)
            edges.append((contexts, count, cells, context_of))
        columns = [np.concatenate(column) for column in zip(*edges, strict=True)]
        contexts, count, cells, context_of = (column[columns[1] > 0] for column in columns)
        return cls(contexts, count, cells, context_of, levels[0].width - 1)


def sample_pool(
    chain: RouteChain, n_visits: int, max_length: int, rng: np.random.Generator
) -> CellTracks:
    """Draw tracks with about `n_visits` in all."""
    trial = _sample_tracks(chain, 200, max_length, rng)
    return _sample_tracks(chain, 1 + 200 * n_visits // len(trial.cells), max_length, rng)


def _sample_tracks(
    chain: RouteChain, n_tracks: int, max_length: int, rng: np.random.Generator
) -> CellTracks:
    """Step all the tracks at once. One ends on leaving, at a dead end, or at `max_length`."""
    n_cells = chain.n_cells
    totals = np.bincount(chain.contexts, chain.counts, chain.next_contexts.max() + 1)
    # Context c has the interval from c to c + 1, which its edges share by their probabilities.
    within = np.cumsum(chain.counts / totals[chain.contexts])
    firsts = np.searchsorted(chain.contexts, np.arange(len(totals) + 1))
    upper = chain.contexts + within - np.append(0, within)[firsts[chain.contexts]]
    tracks, contexts = np.arange(n_tracks), np.full(n_tracks, n_cells)
    steps: list[tuple[NDArray, NDArray]] = []
    while len(tracks) and len(steps) < max_length:
        edges = np.searchsorted(upper, contexts + rng.random(len(tracks)))
        edges = edges.clip(firsts[contexts], firsts[contexts + 1] - 1)
        is_inside = chain.cells[edges] != n_cells
        steps.append((chain.cells[edges[is_inside]], tracks[is_inside]))
        contexts = chain.next_contexts[edges]
        goes_on = is_inside & (totals[contexts] > 0)
        tracks, contexts = tracks[goes_on], contexts[goes_on]
    cells, owners = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(owners, kind="stable")
    return CellTracks(cells[order], owners[order], n_cells, n_tracks)


def calibrate(pool: CellTracks, lengths: Target, others: Sequence[Target]) -> NDArray[np.float64]:
    """Return a weight for each track, such that the weighted tracks nearly give every table.

    The weights are those of maximum entropy. A count may miss its target by one deviation of its
    noise for each factor of e by which it changes a track's weight.
    """
    by_length = lengths.rule(pool)
    n_tracks = max(lengths.noisy.values.sum(), lengths.noisy.deviation)
    in_pool = by_length.sum(axis=0)
    wanted = denoise(lengths.noisy, (in_pool + 1) * n_tracks / pool.n_tracks)
    weights = by_length @ (wanted / np.maximum(in_pool, 1))
    tables, targets, deviations = [by_length], [wanted], [lengths.noisy.deviation]
    for rule, noisy, estimate in others:
        tables.append(rule(pool))
        expected = weights @ tables[-1]
        estimate = denoise(noisy, expected + 1) if estimate is None else estimate
        # Bounding takes more from some tables than from others, so the lengths decide all totals.
        estimate = estimate * (expected > 0)
        targets.append(estimate * expected.sum() / max(estimate.sum(), 1e-9))
        deviations.append(noisy.deviation)
    slack = np.repeat(deviations, [len(target) for target in targets])
    return _rake(hstack(tables, format="csr"), weights, np.concatenate(targets), slack)


def _rake(counts: csr_array, weights: NDArray, targets: NDArray, slack: NDArray) -> NDArray:
    """Minimise the dual problem, which has a multiplier for each item."""
    scales = (weights @ counts + slack) ** -0.5

    def log_factors(scaled: NDArray) -> NDArray:
        return counts @ (scaled * scales)

    def dual(scaled: NDArray) -> tuple[float, NDArray]:
        multipliers, exponents = scaled * scales, log_factors(scaled)
        raked = weights * np.exp(exponents.clip(max=MAX_LOG_WEIGHT))
        total = raked @ (1 + (exponents - MAX_LOG_WEIGHT).clip(min=0))
        value = total - multipliers @ (targets - slack * multipliers / 2)
        return value, (raked @ counts - targets + slack * multipliers) * scales

    steps = {"maxiter": CALIBRATION_STEPS}
    best = minimize(dual, np.zeros(len(targets)), jac=True, method="L-BFGS-B", options=steps)
    return weights * np.exp(log_factors(best.x).clip(max=MAX_LOG_WEIGHT))


def resample(pool: CellTracks, weights: NDArray, rng: np.random.Generator) -> CellTracks:
    """Pick as many tracks as the weights add up to, by systematic sampling, in a random order."""
    n_tracks = max(1, round(weights.sum()))
    # Sorting stratifies the sample by first cell, last cell and length, which lowers its variance.
    order = np.lexsort((pool.lengths, pool.cells[pool.is_last], pool.cells[pool.is_first]))
    points = (np.arange(n_tracks) + rng.random()) * weights.sum() / n_tracks
    picked = np.searchsorted(np.cumsum(weights[order]), points).clip(max=len(order) - 1)
    return pool.take(rng.permutation(order[picked]))


def draw_columns(weights: NDArray, rows: NDArray, rng: np.random.Generator) -> NDArray[np.int64]:
    """Draw a column for each of `rows`, in proportion to that row of the positive `weights`."""
    upper = np.cumsum(weights / weights.sum(axis=1, keepdims=True), axis=1)
    upper += np.arange(len(weights))[:, None]
    found = np.searchsorted(upper.ravel(), rows + rng.random(len(rows)))
    return (found - rows * weights.shape[1]).clip(0, weights.shape[1] - 1)
