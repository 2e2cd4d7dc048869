"""The forward pass and the forecasts, against the enumeration of every path."""

from copy import deepcopy
from itertools import product

import numpy as np
import pytest

from wayfold.algorithms.phmm import forecasts
from wayfold.algorithms.phmm.emissions import statistics
from wayfold.algorithms.phmm.filtering import (
    UNKNOWN,
    forecast,
    new_forward_state,
    observe,
    smooth_votes,
)
from wayfold.algorithms.phmm.forecasts import particle_uniforms
from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.posterior import WITHHELD, Retained, build_posterior
from wayfold.algorithms.phmm.predictive import outcome_probs
from wayfold.algorithms.phmm.sampler import Hyperparameters, new_chain, run_sweeps
from wayfold.algorithms.phmm.sequences import Sequences

CELLS, STATES, BLUR = 3, 3, np.zeros(2)


def small_fit(order, rng):
    """So few visits that many histories are unseen."""
    data = Sequences.of_tracks(
        rng.integers(CELLS, size=30), rng.normal(size=(30, 2)), np.array([12, 1, 9, 8]), CELLS
    )
    corpus, hyper = index_corpus(data, order, BLUR), Hyperparameters(n_states=STATES)
    chain = new_chain(corpus.visits, rng.integers(STATES, size=30), hyper, rng)
    draw = run_sweeps(corpus.visits, chain, hyper, 2).chain.draw
    return data, draw, build_posterior(corpus, [draw], hyper)


def joint(model, weights, cells, densities):
    """p(cells after the first, the features given, last state), summed over every state path."""
    totals = np.zeros(STATES)
    for path in product(range(STATES), repeat=len(cells)):
        chance = 1.0
        for step, state in enumerate(path):
            before = path[step - 1] if step else 0
            if step:
                chance *= weights(model.outcome_node(cells[:step], before))[cells[step]]
            chance *= weights(model.state_node(cells[: step + 1], before))[state]
            chance *= densities[step, state] if step < len(densities) else 1
        totals[path[-1]] += chance
    return totals


@pytest.mark.parametrize("order", [1, 2, 3, 4])
@pytest.mark.parametrize("seed", range(2))
def test_beliefs_and_forecasts_equal_the_sum_over_all_paths(plain_model, order, seed):
    rng = np.random.default_rng([order, seed])
    data, draw, posterior = small_fit(order, rng)
    model = plain_model(CELLS, STATES, draw.state_concentration, draw.outcome_concentration)
    model.count(data, draw.seating)
    weights = model.weights(lambda shapes: shapes / shapes.sum())
    cells = [*data.cells[:3].tolist(), int(rng.integers(CELLS))]
    moments = statistics(rng.normal(size=(4, 2)), BLUR)
    densities = np.exp(moments @ posterior.coefficients[0])

    forward, log_density = new_forward_state(posterior), 0.0
    for step, cell in enumerate(cells):
        log_density += observe(posterior, forward, step == 0, cell, moments[step])
        exact = joint(model, weights, cells[: step + 1], densities)
        np.testing.assert_allclose(forward.belief[0], exact / exact.sum(), atol=1e-9)
        assert log_density == pytest.approx(np.log(exact.sum()), abs=1e-9)

    expected = np.zeros((3, CELLS + 1))
    for ahead in range(3):
        expected[ahead, CELLS] = expected[ahead - 1, CELLS]  # who has left stays gone
        for between in product(range(CELLS), repeat=ahead):
            route = [*cells, *between]
            for state, chance in enumerate(joint(model, weights, route, densities) / exact.sum()):
                expected[ahead] += chance * weights(model.outcome_node(route, state))
    found = np.empty_like(expected)
    forecast(posterior, forward, particle_uniforms(3), found)
    np.testing.assert_allclose(found[0], expected[0], atol=1e-9)
    np.testing.assert_allclose(found, expected, atol=0.03)
    forecast(posterior, forward, rng.random((3, 200_000, 2)), found)
    np.testing.assert_allclose(found, expected, atol=0.005)


@pytest.mark.parametrize("order", [1, 3])
def test_smoothed_beliefs_equal_the_sum_over_all_paths(plain_model, order):
    rng = np.random.default_rng(order)
    data, draw, posterior = small_fit(order, rng)
    model = plain_model(CELLS, STATES, draw.state_concentration, draw.outcome_concentration)
    model.count(data, draw.seating)
    weights = model.weights(lambda shapes: shapes / shapes.sum())
    track = Sequences.of_tracks(data.cells[:4], rng.normal(size=(4, 2)), np.array([4]), CELLS)
    cells, moments = track.cells.tolist(), statistics(track.features, BLUR)
    densities = np.exp(moments @ posterior.coefficients[0])
    leaves = [weights(model.outcome_node(cells, state))[CELLS] for state in range(STATES)]

    exact = np.zeros((4, STATES))
    for step, state in np.ndindex(exact.shape):
        forced = densities.copy()
        forced[step] *= np.arange(STATES) == state
        exact[step, state] = joint(model, weights, cells, forced) @ leaves
    visits = track.steps, track.cells, track.outcomes, moments
    votes = np.eye(STATES, dtype=np.float32)[None]
    found = smooth_votes(posterior, new_forward_state(posterior), *visits, votes)
    np.testing.assert_allclose(found, exact / exact.sum(axis=1, keepdims=True), atol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_with_withheld_counts_the_states_together_equal_each_state_alone(seed):
    rng = np.random.default_rng(seed)
    data, draw, _ = small_fit(2, rng)
    corpus = index_corpus(data, 2, BLUR)
    kept = Retained.everything(corpus, 1, STATES)
    events = ~np.isin(np.arange(len(kept.events)), corpus.visits.event[::2, 2])
    kept = kept._replace(events=events, summed=~events)
    posterior = build_posterior(corpus, [draw], Hyperparameters(n_states=STATES), kept)
    assert WITHHELD in posterior.outcome_table[:, 1]

    forward, moments = new_forward_state(posterior), statistics(data.features, BLUR)
    found, nothing = np.empty((1, CELLS + 1)), np.zeros_like(moments[0])
    for step, cell in enumerate(data.cells[:11].tolist()):
        observe(posterior, forward, step == 0, cell, moments[step])
        candidates = posterior.candidate_outcome[
            slice(*posterior.candidate_starts[cell : cell + 2])
        ]
        expected = np.zeros(CELLS + 1)
        for state, belief in enumerate(forward.belief[0]):
            remainder = outcome_probs(posterior, 0, forward.history, state, forward.probs)
            expected += belief * remainder * posterior.popularity
            expected[candidates] += belief * forward.probs[: len(candidates)]
        forecast(posterior, forward, particle_uniforms(1), found)
        np.testing.assert_allclose(found[0], expected, atol=1e-9)
        following = int(data.cells[step + 1])
        log_density = observe(posterior, deepcopy(forward), False, following, nothing)
        assert np.exp(log_density) == pytest.approx(expected[following])


def test_forecasts_do_not_depend_on_how_the_tracks_are_shared_among_threads(monkeypatch):
    data, _, posterior = small_fit(2, np.random.default_rng(0))
    wanted = np.arange(30) % 3 > 0
    whole = forecasts.forecast_all(posterior, data, BLUR, 2, wanted)
    monkeypatch.setattr(forecasts, "CHUNK_FORECASTS", 8)
    np.testing.assert_equal(forecasts.forecast_all(posterior, data, BLUR, 2, wanted), whole)


def test_unknown_cells_and_wild_features_leave_a_distribution():
    rng = np.random.default_rng(0)
    _, _, posterior = small_fit(3, rng)
    forward, found = new_forward_state(posterior), np.empty((4, CELLS + 1))
    for step, cell in enumerate([UNKNOWN, 0, UNKNOWN, UNKNOWN, 2, 2]):
        observe(posterior, forward, step == 0, cell, statistics(np.full((1, 2), 1e3), BLUR)[0])
        forecast(posterior, forward, particle_uniforms(4), found)
        assert (found > 0).all()
        np.testing.assert_allclose(found.sum(axis=1), 1)
