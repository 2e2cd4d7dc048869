from collections import Counter
from functools import partial

import numpy as np
import pytest

from wayfold.algorithms.privacy import tables
from wayfold.algorithms.privacy.curator import Noisy
from wayfold.algorithms.privacy.membership import attack_power
from wayfold.algorithms.privacy.synthesis import RouteChain, Target, calibrate, denoise, sample_pool
from wayfold.algorithms.privacy.tables import NONE, CellTracks, RouteLevel, pair
from wayfold.algorithms.privacy.utility import utility_errors


def as_tracks(routes, n_cells=5):
    owners = np.arange(len(routes)).repeat([*map(len, routes)])
    return CellTracks(np.concatenate(routes), owners, n_cells, len(routes))


def as_routes(tracks):
    return [tuple(cells) for cells in np.split(tracks.cells, np.cumsum(tracks.lengths)[:-1])]


def exact_chain(tracks, order):
    levels = [RouteLevel(np.unique(tracks.moves[1]), tracks.n_cells + 1)]
    for _ in range(order - 1):
        heads, tails = np.nonzero(levels[-1].tails[:, None] == levels[-1].heads)
        levels.append(RouteLevel(pair(heads, tails, len(levels[-1].keys)), len(levels[-1].keys)))
    counts = [tables.count_routes(levels[: n + 1], tracks).sum(axis=0) for n in range(order)]
    return RouteChain.of(levels, counts)


def test_passing_over_a_cell_makes_no_second_visit_and_may_empty_a_track():
    tracks = as_tracks([[0, 2, 0, 0, 1], [2], [1, 2, 0]])
    kept, rows = tracks.renumbered(np.array([1, 0, NONE]), 2)
    assert as_routes(kept) == [(1, 1, 0), (), (0, 1)]
    assert rows.tolist() == [0, 3, 4, 6, 8]


@pytest.mark.parametrize(("order", "n_routes"), [(1, 4), (2, 4), (3, 2), (4, 2)])
def test_a_chain_remembers_as_many_cells_as_its_order(order, n_routes):
    real = as_tracks([[0, 2, 3, 4]] * 3 + [[1, 2, 3]])
    pool = sample_pool(exact_chain(real, order), 20_000, 10, np.random.default_rng(0))
    found = Counter(as_routes(pool))
    assert len(found) == n_routes
    expected = 0.75 if n_routes == 2 else 0.75**2
    assert found[0, 2, 3, 4] / pool.n_tracks == pytest.approx(expected, abs=0.03)


def test_calibration_restores_lengths_and_ends_that_the_chain_forgets():
    real = as_tracks([[0, 2, 3, 2, 0]] * 700 + [[1, 2, 1]] * 300)
    pool = sample_pool(exact_chain(real, 1), 20_000, 30, np.random.default_rng(0))
    rules = (
        partial(tables.count_lengths, np.arange(1, 9)),
        partial(tables.count_ends, *[np.arange(5)] * 2),
    )
    lengths, ends = (Target(rule, Noisy(rule(real).sum(axis=0), 1.0)) for rule in rules)
    weights = calibrate(pool, lengths, [ends])
    for rule, noisy, _ in lengths, ends:
        assert weights @ rule(pool) == pytest.approx(noisy.values, abs=15)


def test_denoising_clears_a_sparse_table_and_keeps_its_large_counts():
    rng, true = np.random.default_rng(0), np.r_[np.zeros(950), np.full(50, 400.0)]
    found = denoise(Noisy(true + rng.normal(0, 30, 1000), 30), np.full(1000, 20.0))
    assert found[:950].mean() < 2
    assert found[950:] == pytest.approx(400, abs=100)


def test_errors_worked_by_hand():
    real, other = as_tracks([[0, 1, 2]] * 2), as_tracks([[0, 1, 2], [0]], n_cells=3)
    assert utility_errors(real, real) == (0, 0, 0, 0)
    assert utility_errors(real, other) == pytest.approx((1 / 6, 0.5, 0.5, 0.5))


def test_the_bound_on_epsilon_is_close_below_that_of_laplace_noise():
    rng = np.random.default_rng(0)
    power = attack_power(rng.laplace(1.5, 1, 20_000), rng.laplace(0, 1, 20_000))
    assert power.leaks
    assert 1.3 < power.epsilon_at_least < 1.5
    blind = attack_power(np.zeros(500), np.zeros(500))
    assert (blind.auc, blind.leaks, blind.found, blind.epsilon_at_least) == (0.5, False, 0, 0)
