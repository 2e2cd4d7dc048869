"""The last part of a release's mechanism: measuring features, and giving them to synthetic visits.

A *symbol* is one combination of feature values. The counts go from coarse to fine, and each is the
prior of the next: overall, by the turn that a visit makes, and by its *context*, which is its cell
with those before and after it. The synthetic tracks decide which of those are counted.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from . import tables
from .curator import MAX_ITEMS, Noisy
from .private_tracks import PrivateTracks
from .synthesis import denoise_by_kind, draw_columns
from .tables import CellTracks, Classifier, pair

MAX_SYMBOLS = 96  # in the synthetic visits
SIGNIFICANT = 3.5  # deviations. One invented stay of hours would outweigh many real ones.
FITTING_STEPS = 5


def add_features(
    private: PrivateTracks,
    synthetic: CellTracks,
    positions: NDArray | None,
    plan: Mapping[str, float],
    rng: np.random.Generator,
) -> tuple[range, Noisy, NDArray]:
    """Return the levels of dwell, their counts by cell, and each synthetic visit's symbol."""
    symbols, weights = _common_symbols(private, plan["values"])
    dwell_of = symbols // (private.n_symbols // private.n_dwell_levels)
    levels = range(dwell_of.min(), dwell_of.max() + 1)
    level_of = dwell_of - levels.start
    is_level = level_of[:, None] == np.arange(len(levels))

    # Each level of dwell is denoised separately: long stays occur in far fewer places than short.
    denoise_by_level = partial(denoise_by_kind, rescale=False)

    def refine(classify: Classifier, prior: NDArray, share: float) -> NDArray:
        """Measure a (classes, symbols) table's largest entries, and keep the prior's others."""
        entries = np.sort(np.argsort(-prior.ravel(), kind="stable")[:MAX_ITEMS])
        keys = pair(entries // len(symbols), symbols[entries % len(symbols)], private.n_symbols)
        noisy, counts = private.measure_symbols(classify, keys, share), prior.copy()
        counts.flat[entries] = denoise_by_level(
            noisy, prior.flat[entries], level_of[entries % len(symbols)]
        )
        return counts + 1e-3 * prior

    prior = len(synthetic.cells) * weights[None] / weights.sum()
    usual = refine(lambda tracks: 0 * tracks.cells, prior, plan["symbols"])[0]
    usual /= usual.sum()
    turns, classify = tables.classes_of(synthetic, partial(tables.turns, positions))
    by_turn = refine(classify, np.outer(np.bincount(turns), usual), plan["turns"])

    dwell = private.measure_dwell(levels, plan["dwell"])
    expected = np.outer(tables.count_visits(synthetic).sum(axis=0) + 1, usual @ is_level + 1e-9)
    flat, columns = Noisy(dwell.values.ravel(), dwell.deviation), np.indices(expected.shape)[1]
    by_cell = denoise_by_level(flat, expected.ravel(), columns.ravel()).reshape(expected.shape)
    by_cell += 1e-3 * expected

    contexts, classify = tables.classes_of(synthetic, tables.contexts)
    example, sizes = np.unique(contexts, return_index=True)[1], np.bincount(contexts)[:, None]
    counts, cells = by_turn[turns[example]], synthetic.cells[example]
    for _ in range(FITTING_STEPS):  # Iterative proportional fitting, to the sizes and the dwell
        counts *= sizes / counts.sum(axis=1, keepdims=True)
        fitted = np.full(by_cell.shape, 1e-9)
        np.add.at(fitted, cells, counts @ is_level)
        counts *= (by_cell / fitted)[cells][:, level_of]
    counts *= sizes / counts.sum(axis=1, keepdims=True)
    if plan["contexts"]:
        counts = refine(classify, counts, plan["contexts"])
    return levels, dwell, symbols[draw_columns(counts, contexts, rng)]


def _common_symbols(private: PrivateTracks, share: float) -> tuple[NDArray, NDArray]:
    """Return the symbols whose values many people have, ascending, and rough weights."""
    noisy, factors = private.measure_values(share), []
    for values in np.split(noisy.values, [private.n_dwell_levels]):
        is_common = values >= min(SIGNIFICANT * noisy.deviation, values.max())
        factors.append(is_common * values.clip(min=1))
    weights = np.outer(factors[0], factors[1]).ravel()
    symbols = np.sort(
        np.argsort(-weights, kind="stable")[: min(MAX_SYMBOLS, np.count_nonzero(weights))]
    )
    return symbols, weights[symbols]
