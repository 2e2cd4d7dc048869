"""Geweke's test: sweeps that alternate with redrawing the data must keep the prior's joint law."""

from bisect import bisect
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest

from wayfold.algorithms.phmm import emissions, sampler
from wayfold.algorithms.phmm.beam import SliceCaps
from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.sampler import Chain, Draw, Hyperparameters, run_sweeps
from wayfold.algorithms.phmm.seating import Seating
from wayfold.algorithms.phmm.sequences import UNSEEN, Sequences
from wayfold.algorithms.phmm.weights import LogNormalPrior

CELLS, STATES, ORDER, TRACKS, LONGEST = 2, 3, 2, 16, 5
HYPER = Hyperparameters(
    n_states=STATES,
    emission=emissions.NiwPrior(variance=1.0, covariance_weight=5.0, mean_weight=3.0),
    concentration=LogNormalPrior(1.5, 0.6),
    caps=SliceCaps(transition=0.3, emission=0.3),  # so that both sides of each cap are common
)
BATCHES = 40
LIMIT = 4.0  # standard errors. A sound sampler passes all 68 comparisons 98 times in 100.


def redraw_data(model, rng):
    """Weights given the counts, then tracks, routes and features given those weights."""
    weights, seated = model.weights(rng.dirichlet), Counter()

    def pick(shares):
        totals = list(accumulate(shares))
        return bisect(totals, rng.random() * totals[-1])

    def visit(node):
        item, route = pick(weights(node)), 0
        while node:
            parents = model.parents(node)
            pulls = [
                c * (weights(up)[item] if up else 1 / model.size(node)) for c, up, _ in parents
            ]
            choice = pick([*pulls, seated[node, item]])
            seated[node, item] += 1
            if choice == len(parents):
                break
            _, node, bit = parents[choice]
            route |= 1 << bit
        return item, route

    rows = []
    for _ in range(TRACKS):
        cells, state = [int(rng.integers(CELLS))], 0
        while cells[-1] not in (CELLS, UNSEEN):
            state, state_backoff = visit(model.state_node(cells, state))
            is_cut = len(cells) == LONGEST
            outcome, route = (UNSEEN, 0) if is_cut else visit(model.outcome_node(cells, state))
            rows.append((cells[-1], outcome, len(cells) - 1, state, state_backoff, route))
            cells.append(outcome)
    cells, outcomes, steps, states, state_backoff, route = np.array(rows, np.int32).T.copy()

    # A Wishart matrix is a sum of outer products, one for each degree of freedom.
    variance, belief, mean_weight = HYPER.emission
    vectors = rng.standard_normal((STATES, 2, 2 + 1 + int(belief))) / np.sqrt(variance * belief)
    roots = np.linalg.cholesky(np.linalg.inv(vectors @ vectors.mT))
    means = roots @ rng.standard_normal((STATES, 2, 1)) / np.sqrt(mean_weight)
    features = (means[states] + roots[states] @ rng.standard_normal((len(rows), 2, 1)))[..., 0]
    seating = Seating(*(states.astype("u1"), state_backoff.astype("u1"), route.astype("u2")))
    draw = Draw(seating, model.state_concentration, model.outcome_concentration)
    return Sequences(cells, outcomes, steps, features, CELLS), draw


def from_prior(plain_model, rng):
    median, spread = HYPER.concentration
    values = median * np.exp(spread * rng.standard_normal(4 + 3 * (ORDER + 1)))
    return redraw_data(plain_model(CELLS, STATES, values[:4], values[4:].reshape(-1, 3)), rng)


def covariance(one, other, pairs):
    return np.mean(one[pairs] * (other[pairs] - other[pairs].mean()))


def measure(data, draw):
    states, state_backoff, outcome_backoff = draw.seating
    same, went_alike, same_cell = (
        np.equal.outer(it, it) for it in (states, data.outcomes, data.cells)
    )
    apart = np.log1p(((data.features[:, None] - data.features) ** 2).sum(axis=-1))
    came_from = np.where(data.steps > 0, np.roll(data.cells, 1), CELLS)
    pairs = np.tri(len(data), k=-1, dtype=bool)
    moved = pairs & np.outer(data.outcomes != UNSEEN, data.outcomes != UNSEEN)
    logs = np.log([*draw.state_concentration, *draw.outcome_concentration.ravel()])
    return [
        len(set(states)),
        same.mean(),
        np.mean((states == np.roll(states, 1)) * (data.steps > 0)),
        covariance(same, same_cell, pairs),
        covariance(same, went_alike, moved),
        covariance(same, went_alike, moved & same_cell & np.equal.outer(came_from, came_from)),
        covariance(same, apart, pairs),
        *np.mean(state_backoff[:, None] >> np.arange(4) & 1, axis=0),
        *np.mean(outcome_backoff[:, None] >> np.arange(3 * (ORDER + 1)) & 1, axis=0),
        *logs,
        np.var(logs),
    ]


@pytest.fixture(scope="module")
def prior_measures(plain_model):
    rng = np.random.default_rng(0)
    return np.array([measure(*from_prior(plain_model, rng)) for _ in range(800)])


def largest_z(plain_model, prior_measures, rounds):
    """Against draws from the prior, and also against each round's own start, which is sharper."""
    rng, before, after = np.random.default_rng(1), [], []
    data, draw = from_prior(plain_model, rng)
    for _ in range(rounds):
        before.append(measure(data, draw))
        visits = index_corpus(data, ORDER, np.zeros(2)).visits
        draw, rng, _ = run_sweeps(visits, Chain(draw, rng, sweeps=1), HYPER, 6).chain
        after.append(measure(data, draw))
        model = plain_model(CELLS, STATES, draw.state_concentration, draw.outcome_concentration)
        model.count(data, draw.seating)
        data, draw = redraw_data(model, rng)
    mean, variance = mean_and_its_variance(after)
    prior_mean, prior_variance = mean_and_its_variance(prior_measures)
    change, change_variance = mean_and_its_variance(np.subtract(after, before))
    z = [
        (mean - prior_mean) / np.sqrt(variance + prior_variance),
        change / np.sqrt(change_variance),
    ]
    return np.abs(z).max()


def mean_and_its_variance(measures):
    batches = np.reshape(measures, (BATCHES, -1, len(measures[0]))).mean(axis=1)
    return batches.mean(axis=0), batches.var(axis=0, ddof=1) / BATCHES


def test_the_sampler_keeps_the_joint_distribution(plain_model, prior_measures):
    assert largest_z(plain_model, prior_measures, 1200) < LIMIT


def ignore_the_next_cell(real):
    def resample_states(visits, *rest):
        blind = np.full_like(visits.event, UNSEEN)
        blind.flags.writeable = False
        return real(visits._replace(event=blind), *rest)

    return resample_states


def forget_the_half_in_the_exponent(real):
    return lambda *arguments: 2 * real(*arguments)


def favour_merges(real):
    return lambda *arguments: real(*arguments) - 10


def seat_one_table_for_each_dish(real):
    def seat_states(visits, seating, states, *rest):
        return real(visits, seating, states._replace(concentration=np.full(4, 1e-9)), *rest)

    return seat_states


@pytest.mark.parametrize(
    ("module", "name", "plant", "rounds"),
    [
        pytest.param(
            sampler, "resample_states", ignore_the_next_cell, 1200, marks=pytest.mark.slow
        ),
        (sampler, "seat_states", seat_one_table_for_each_dish, 120),
        (emissions, "draw_coefficients", forget_the_half_in_the_exponent, 280),
        (emissions, "log_split_evidence", favour_merges, 120),
    ],
)
@pytest.mark.slow
def test_a_planted_error_is_caught(
    plain_model, prior_measures, monkeypatch, module, name, plant, rounds
):
    monkeypatch.setattr(module, name, plant(getattr(module, name)))
    assert largest_z(plain_model, prior_measures, rounds) > LIMIT
