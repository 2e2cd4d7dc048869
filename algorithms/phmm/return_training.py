"""Training the networks of `returning.py`, and testing whether people's own visits help at all.

They learn from the shared model as it was before it saw the held-out tracks. Half of the held-out
visits teach them how good that model is on new tracks, and the other half test them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..privacy.gate import Gate
from .forecasts import forecast_chunks
from .posterior import Posterior
from .returning import (
    LATER_HORIZON,
    MIN_SHARED,
    N_INPUTS,
    OwnCandidates,
    PersonalVisits,
    ReturnNetworks,
    mix,
    own_candidates,
    run_network,
)
from .sequences import Sequences, sample_tracks

MIN_RETURNS, MIN_RETURN_SHARE = 50, 0.25  # of the visits, without which no network is tried
MIN_ABSENCE = 3  # visits. Being back in a cell any sooner is only a step back.
MAX_READ = 150_000  # visits that go through the shared model's filter
MAX_ROWS, MAX_LATER_ROWS, MAX_TESTED = 50_000, 3000, 5000
MIN_GAIN = 0.1  # nats a visit, by which a network that is not right more often must be better

N_UNITS, BATCH, EPOCHS, MIN_UPDATES = 32, 128, 6, 150
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.1
INITIAL_LOG_WEIGHT = -2.0


class ReturnScores(NamedTuple):
    """How often the likeliest next cell was right, on visits that neither model had seen."""

    scored_visits: int
    shared_top1: float
    top1: float


class ReturnFit(NamedTuple):
    networks: ReturnNetworks
    scores: ReturnScores | None  # None if too few visits were held out


class _Examples(NamedTuple):
    """R forecasts, with what really followed."""

    candidates: OwnCandidates
    is_true: NDArray[np.bool_]  # (R, C)
    shared_of_truth: NDArray[np.float64]  # (R,)
    shared_best: NDArray[np.float64]  # (R,) the probability of the shared model's first guess
    is_shared_right: NDArray[np.bool_]  # (R,)


@dataclass(frozen=True)
class ReturnData:
    """N visits as the shared model reads them, and as each person made them."""

    model: Posterior
    blur: NDArray
    sequences: Sequences  # with the model's numbers of cells, and scaled features
    visits: PersonalVisits
    position: NDArray[np.int64]  # (N,) of each row of `sequences` in `visits`
    was_fitted: NDArray[np.bool_]  # (N,) whether `model` has learnt from that row

    def examples(self, wanted: NDArray[np.bool_], horizons: range) -> _Examples:
        """Return the forecasts from the rows in the mask `wanted`, at each of the `horizons`."""
        tracks, visits = self.sequences.tracks, self.visits
        is_read = np.isin(tracks, tracks[wanted])
        is_marked = self.was_fitted & ~self.was_fitted.all()  # Forecasts are like unmarked rows.
        left = np.bincount(tracks)[tracks] - self.sequences.steps  # visits, this one included
        read, row_of, parts = self.sequences.select(is_read), np.flatnonzero(is_read), []
        chunks = forecast_chunks(self.model, read, self.blur, horizons[-1], wanted[is_read])
        for read_rows, by_horizon in chunks:
            rows = row_of[read_rows]
            for horizon in horizons:
                shared, at = by_horizon[:, horizon - 1], self.position[rows]
                later = visits.cells[np.minimum(at + horizon, len(tracks) - 1)]
                truth = np.where(horizon < left[rows], later, visits.leave)
                own = own_candidates(visits, at, shared, horizon, is_marked[rows])
                of_truth = shared[np.arange(len(rows)), truth.clip(max=visits.leave)]
                results = of_truth * (truth <= visits.leave), shared.max(axis=1)
                is_right = shared.argmax(axis=1) == truth
                parts.append((*own, own.cells == truth[:, None], *results, is_right))
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        return _Examples(OwnCandidates(*columns[:3]), *columns[3:])


def people_return(visits: PersonalVisits, position: NDArray, gate: Gate) -> bool:
    """Return whether enough people come back to cells often enough to learn from that."""
    order = np.lexsort((visits.cells, visits.first))
    is_same = (np.diff(visits.cells[order]) == 0) & (np.diff(visits.first[order]) == 0)
    is_again = np.append(False, is_same)
    first_there = order[np.maximum.accumulate(np.arange(len(order)) * ~is_again)]
    returns = np.zeros(len(order), bool)
    returns[order] = order - first_there >= np.minimum(MIN_ABSENCE, visits.steps[order] + 1)
    are_many = returns.sum() >= max(MIN_RETURNS, MIN_RETURN_SHARE * len(order))
    return bool(are_many and gate.is_enough(gate.select(returns[position]).people))


def fit_returns(data: ReturnData, rng: Generator) -> ReturnFit | None:
    """Train the networks. Return None if the first forecasts no better than the shared model."""
    people = np.unique(data.visits.first, return_inverse=True)[1]
    is_read = sample_tracks(people, MAX_READ, rng)[data.position]
    held = is_read & ~data.was_fitted
    tested = _at_most(held, min(held.sum() // 2, MAX_TESTED), rng)
    training = is_read & ~tested
    examples = data.examples(_at_most(training, MAX_ROWS, rng), range(1, 2))
    first = _train(examples, rng)
    if is_tested := tested.sum() >= 10:
        examples = data.examples(tested, range(1, 2))
    is_right, gain = _compare(first, examples)
    more_right = is_right.astype(float) - examples.is_shared_right
    if not (_is_above(more_right, 0) or _is_above(gain, MIN_GAIN)):
        return None
    scores = ReturnScores(len(gain), examples.is_shared_right.mean(), is_right.mean())
    examples = data.examples(_at_most(training, MAX_LATER_ROWS, rng), range(2, LATER_HORIZON + 1))
    hidden, output = zip(first, _train(examples, rng), strict=True)
    networks = ReturnNetworks(np.array(hidden), np.array(output))
    return ReturnFit(networks, scores if is_tested else None)


def _at_most(mask: NDArray, size: int, rng: Generator) -> NDArray[np.bool_]:
    return np.bincount(rng.permutation(np.flatnonzero(mask))[:size], minlength=len(mask)) > 0


def _is_above(values: NDArray, level: float) -> bool:
    """Return whether the mean is above `level` by two standard errors."""
    return bool(values.mean() - 2 * values.std() / np.sqrt(len(values)) > level)


def _compare(network: tuple[NDArray, NDArray], examples: _Examples) -> tuple[NDArray, NDArray]:
    """Return whether each first guess is right, and the log of how much likelier the truth is."""
    candidates, is_true, shared_of_truth, shared_best, is_shared_right = examples
    own = mix(candidates, run_network(*network, candidates.inputs)[1])
    is_own_right = is_true[np.arange(len(is_true)), own.probs.argmax(axis=1)]
    is_own_best = own.probs.max(axis=1) >= own.scale * shared_best
    shared_of_truth = shared_of_truth + MIN_SHARED
    of_truth = np.maximum((own.probs * is_true).sum(axis=1), own.scale * shared_of_truth)
    return np.where(is_own_best, is_own_right, is_shared_right), np.log(of_truth / shared_of_truth)


def _train(examples: _Examples, rng: Generator) -> tuple[NDArray, NDArray]:
    """Minimise the log loss by AdamW, and return the weights of the two layers.

    It is written in NumPy, so that a fit need not import torch.
    """
    cells, _, inputs = examples.candidates
    is_listed, shared_of_truth = cells >= 0, examples.shared_of_truth + MIN_SHARED
    sample = inputs[:: len(inputs) // 2000 + 1][is_listed[:: len(inputs) // 2000 + 1]]
    mean, deviation = sample.mean(axis=0), sample.std(axis=0)
    # An input that never varied is ignored, but for the last, which gives each unit its bias.
    scale = np.where(deviation > 1e-3, 1 / (deviation + 0.05), 0).astype(np.float32)
    mean[-1], scale[-1] = 0, 1
    hidden = rng.normal(0, N_INPUTS**-0.5, (N_INPUTS, N_UNITS + 1)).astype(np.float32)
    output = np.append(np.zeros(N_UNITS), 1).astype(np.float32)
    hidden[:, -1], hidden[-3:-1] = 0, 0
    hidden[-1, -1] = INITIAL_LOG_WEIGHT

    moments = [(np.zeros_like(layer), np.zeros_like(layer)) for layer in (hidden, output)]
    n_updates = max(MIN_UPDATES, EPOCHS * len(cells) // BATCH)
    order = np.resize(rng.permutation(len(cells)), (n_updates, BATCH))
    for update, rows in enumerate(order, start=1):
        batch, is_true = (inputs[rows] - mean) * scale, examples.is_true[rows]
        units, weights = run_network(hidden, output, batch)
        weights *= is_listed[rows]
        total = 1 + weights.sum(axis=1, keepdims=True)
        of_truth = shared_of_truth[rows, None] + (weights * is_true).sum(axis=1, keepdims=True)
        errors = (weights * (1 / total - is_true / of_truth) / BATCH).astype(np.float32).ravel()
        errors[np.abs(errors) < 1e-12] = 0  # Denormal numbers would slow the products tenfold.
        unit_errors = np.outer(errors, output)
        unit_errors[:, :-1] *= units[:, :-1] > 0
        gradients = batch.reshape(-1, N_INPUTS).T @ unit_errors, errors @ units
        rate = LEARNING_RATE * (1 - (update - 1) / n_updates)
        for layer, gradient, (first, second) in zip(
            (hidden, output), gradients, moments, strict=True
        ):
            first += 0.1 * (gradient - first)
            second += 0.01 * (gradient**2 - second)
            step = first / (1 - 0.9**update) / (np.sqrt(second / (1 - 0.99**update)) + 1e-8)
            layer -= rate * (step + WEIGHT_DECAY * layer)

    # Fold the standardisation into the first layer.
    folded = hidden.astype(np.float64) * scale[:, None]
    folded[-1] -= mean @ folded
    return folded, output.astype(np.float64)
