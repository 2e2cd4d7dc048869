import pickle

import numpy as np
import pytest
from hmmlearn.hmm import GaussianHMM
from scipy import stats

from wayfold.algorithms.phmm import emissions
from wayfold.algorithms.phmm.chains import Chains, InProcessRunner
from wayfold.algorithms.phmm.evaluation import NO_BLUR, diagnose, disagreeing, fit_markov
from wayfold.algorithms.phmm.forecasts import Forecasts, forecast_all, score
from wayfold.algorithms.phmm.histories import index_corpus
from wayfold.algorithms.phmm.initialisation import extend_chain
from wayfold.algorithms.phmm.posterior import build_posterior
from wayfold.algorithms.phmm.sampler import TRACED, Hyperparameters, new_chain, run_sweeps
from wayfold.algorithms.phmm.sequences import UNSEEN, Sequences
from wayfold.algorithms.phmm.weights import allocate_weights, beta_draw
from wayfold.envs.artificial import ArtificialModel

BLUR = np.array([0.01])


def artificial(model, rng, length=4000):
    cells, _, feature = model.sample(length, rng)
    return Sequences.of_tracks(cells, feature[:, None] / 3.5, np.array([length]), 6)


@pytest.mark.parametrize("n_states", [1, 5])
def test_it_finds_the_generating_model(n_states):
    hyper, gaps = Hyperparameters(), []
    for rng in map(np.random.default_rng, range(4)):
        model = ArtificialModel.draw(rng, order=2, n_states=n_states)
        corpus, test = index_corpus(artificial(model, rng), 2, BLUR), artificial(model, rng)
        (chain,) = Chains(corpus, hyper, InProcessRunner()).start([rng])
        block = run_sweeps(corpus.visits, chain, hyper, 100, (60, 80, 100))
        found = forecast_all(build_posterior(corpus, block.draws, hyper), test, BLUR, 1)
        best = model.forecast(test.cells, 3.5 * test.features[:, 0]).argmax(axis=1)
        gaps.append(np.mean(best == test.outcomes) - np.mean(test.outcomes == found.likeliest.T))
        assert abs(block.trace[-1, TRACED.index("states")] - n_states) <= 1
    assert np.mean(gaps) < 0.02


def test_a_chain_resumes_exactly_from_its_state():
    rng, hyper = np.random.default_rng(0), Hyperparameters(n_states=70)
    data = artificial(ArtificialModel.draw(rng, order=1, n_states=5), rng, 300)
    visits = index_corpus(data, 3, BLUR).visits
    chain = new_chain(visits, rng.integers(70, size=300), hyper, rng)
    whole, first = run_sweeps(visits, chain, hyper, 9), run_sweeps(visits, chain, hyper, 4)
    rest = run_sweeps(visits, pickle.loads(pickle.dumps(first.chain)), hyper, 5)
    np.testing.assert_array_equal(whole.trace, np.vstack([first.trace, rest.trace]))
    np.testing.assert_array_equal(whole.chain.draw.seating, rest.chain.draw.seating)


def test_visits_that_join_a_chain_get_the_states_that_fit_them():
    rng, hyper, true = np.random.default_rng(0), Hyperparameters(), np.tile([9, 4], 50)
    data = Sequences.of_tracks(np.zeros(100), np.sign(true - 5.0)[:, None], np.full(10, 10), 1)
    added = data.tracks > 6
    part, whole = index_corpus(data.select(~added), 2, BLUR), index_corpus(data, 2, BLUR)
    chain = extend_chain(
        new_chain(part.visits, true[~added], hyper, rng), part, whole, added, hyper
    )
    np.testing.assert_array_equal(chain.draw.seating.states, true)


def test_thousands_of_cells_at_order_3_cost_only_the_histories_that_occur():
    steps = np.random.default_rng(0).choice([-70, -1, 1, 70], 20_000)
    data = Sequences.of_tracks(
        steps.cumsum() % 4900, np.zeros((20_000, 0)), np.full(200, 100), 4900
    )
    _, outcomes = allocate_weights(index_corpus(data, 3, NO_BLUR).visits, 64)
    assert outcomes.weight.nbytes + outcomes.stick.nbytes < 100e6  # a full table would take 1e17


def test_a_move_learnt_on_a_grid_carries_over_to_a_cell_that_nobody_left():
    line = Sequences.of_tracks(np.arange(30), np.zeros((30, 0)), np.array([30]), 30)
    model = fit_markov(line.select(line.steps < 20), 2, np.arange(30), np.random.default_rng(0))
    np.testing.assert_array_equal(forecast_all(model, line, NO_BLUR, 2).likeliest[25], [26, 27])


@pytest.mark.parametrize(("shape", "rest"), [(3, 20), (0.3, 5), (0.2, 0.4), (4, 0.5)])
def test_beta_draws_follow_scipys_law(shape, rest):
    rng = np.random.default_rng(0)
    draws = [beta_draw(shape, rest, rng) for _ in range(5000)]
    assert stats.kstest(draws, stats.beta(shape, rest).cdf).pvalue > 0.001


def test_a_beta_draw_of_tiny_shapes_is_a_coin():
    rng = np.random.default_rng(0)
    assert np.mean([beta_draw(1e-20, 3e-20, rng) for _ in range(4000)]) == pytest.approx(
        0.25, abs=0.03
    )


def test_a_states_density_is_hmmlearns_gaussian():
    points = np.random.default_rng(0).multivariate_normal([1, 2], [[2, 1], [1, 3]], 50_000)
    moments = emissions.statistics(points, np.zeros(2))
    ours = moments[:5] @ emissions.expected_coefficients(
        moments.sum(axis=0)[None], emissions.NiwPrior()
    )
    peer = GaussianHMM(1, "full", n_iter=2).fit(points)
    np.testing.assert_allclose(ours[:, 0], [peer.score([point]) for point in points[:5]], atol=1e-3)


def test_blur_keeps_a_repeated_value_from_collapsing_a_state():
    moments = emissions.statistics(np.zeros((10**6, 1)), BLUR)
    coefficients = emissions.expected_coefficients(moments.sum(axis=0)[None], emissions.NiwPrior())
    assert coefficients[0, 0] == pytest.approx(stats.norm(0, 0.1).logpdf(0), abs=1e-3)


def test_chains_that_sit_apart_are_named():
    traces = np.random.default_rng(0).normal(size=(2, 400, len(TRACED)))
    traces[0, :, 0] += 2
    traces[:, :, 1] = [[5], [6]]
    traces[:, :, 2] = 1
    assert disagreeing(diagnose(traces)) == ["log_fit", "states"]
    assert diagnose(traces)["alpha1"].ess == pytest.approx(800, rel=0.3)


def test_scores_and_futures_worked_by_hand():
    data = Sequences.of_tracks(np.array([0, 1, 0, 1, 1]), np.zeros((5, 0)), np.array([3, 2]), 2)
    assert data.ahead(2).tolist() == [0, 2, 2, 2, 2]
    assert data.select(data.steps < 2).ahead(1).tolist() == [1, UNSEEN, 1, 2]
    chances = np.array([[0.5], [0.125], [1.0]])
    forecasts = Forecasts(np.array([[1], [1], [0]]), chances, chances)
    truth, is_named = np.array([[1], [0], [UNSEEN]]), np.ones((3, 1), bool)
    top1, log_loss, share = score(forecasts, truth, is_named, np.random.default_rng(0))
    assert (top1[0], log_loss[0]) == (0.5, pytest.approx(np.log(4)))
    assert share[0] == pytest.approx(0.3125, abs=0.1)
