"""A whole fit of the PHMM, by Gibbs sampling with a beam sampler for the states.

`fit_phmm` does these steps:

1. Hold out some tracks, scale the features, and number the cell histories that occur.
2. Score Markov baselines on the held-out visits.
3. Choose each chain's initial states, by K-means and merging.
4. Sample on the training tracks alone, and score the PHMM on the held-out visits.
5. Give the chains the held-out tracks too, sample on, and keep draws from after the warm-up.
6. Find the draws' consensus, which gives the patterns, and find the journey types.
7. Turn the draws into arrays of counts, without whatever too few people support.
8. Fit the habits, a second model that serves forecasts of arrival times.
9. If people return, learn how much their own earlier visits add to a forecast.

A *sweep* resamples the concentrations, the Gaussians, every track's states, and the tables of the
Chinese restaurant franchise (`seating.py`), and may split or merge states. The model itself is
defined in `__init__.py`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.errors import WayfoldError
from ...core.progress import log, report_progress
from ..cells import Cell
from ..privacy.gate import Gate
from .chains import ChainRun, ChainRunner, Chains
from .compiling import compile_other_kernels
from .evaluation import MARKOV_ORDERS, Convergence, ForecastScorer, HeldOutScores, diagnose
from .habits import Habits, fit_habits
from .histories import Corpus, index_corpus
from .initialisation import extend_chain
from .journeys import Journeys, find_journeys
from .options import PhmmOptions
from .patterns import Patterns, find_patterns, ways_out
from .posterior import Posterior
from .return_training import ReturnData, ReturnFit, fit_returns, people_return
from .returning import PersonalVisits, own_numbers, visit_times
from .sampler import Chain, Draw, Hyperparameters
from .sequences import Scaling, Sequences
from .sharing import ModelCells, shared_posterior

N_DRAWS = 32  # kept from all the chains together, so a model's size is independent of the sweeps
SCORING_SHARE = 0.4  # of the sweeps, which run without the held-out visits
MAX_HISTORIES = 10**6


@dataclass(frozen=True)
class PhmmData:
    """The visits to fit, and what may be shared of them."""

    sequences: Sequences  # with unscaled features
    cell_names: tuple[Cell, ...]  # (S,) of every cell, hidden ones too
    features: tuple[str, ...]  # (D,) names
    gate: Gate
    model_cells: ModelCells
    is_stop: NDArray[np.bool_]  # (N,) whether a visit is more than passing through
    people: NDArray[np.int64]  # (N,) whose each visit is, as far as that is known
    by_person: NDArray[np.int64]  # (N,) the visits in order of person, and then of time


@dataclass(frozen=True)
class PhmmFit:
    """The parts of a fitted model, and all that the fit measured."""

    scaling: Scaling
    posterior: Posterior
    habits: Habits
    patterns: Patterns
    journeys: Journeys
    returns: ReturnFit | None  # None if people's own earlier visits add nothing
    scores: dict[str, HeldOutScores]  # by model, the PHMM first. Empty if nothing was held out.
    is_scored: NDArray[np.bool_]  # (N,)
    traces: NDArray[np.float64]  # (chains, sweeps, len(TRACED))
    warm_up: int  # sweeps
    diagnostics: dict[str, Convergence]


def fit_phmm(
    data: PhmmData,
    options: PhmmOptions,
    runner_context: AbstractContextManager[ChainRunner],
    log_metrics: Callable[[dict[str, Any]], None],
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> PhmmFit:
    """Fit the model. The result depends on the seed, and not on the runner or on any resuming.

    `runner_context` is entered only while the chains run. `log_metrics` gets the metrics' rows.
    """
    # 1. Split, scale and index. `addresses` are the cells' grid coordinates, and `scaling.blur`
    # is the smallest variance that a state may give each feature.
    raw, addresses = data.sequences, data.model_cells.data_addresses
    own_seed, *chain_seeds = np.random.SeedSequence(options.seed).spawn(1 + options.chains)
    rng = np.random.default_rng(own_seed)
    held = raw.held_out(options.held_out, rng)
    scaling = Scaling.of(raw.features[~held])
    scaled = replace(raw, features=scaling.apply(raw.features))
    whole = index_corpus(scaled, options.order, scaling.blur, addresses)
    _check_histories(whole)
    training = index_corpus(scaled.select(~held), options.order, scaling.blur, addresses)
    hyper = Hyperparameters(n_states=options.max_states if raw.features.size else 1)
    scoring_sweeps = max(1, int(SCORING_SHARE * options.sweeps)) if held.any() else 0
    warm_up = options.sweeps // 2

    def score_once(name: str, score: Callable[[], HeldOutScores]) -> dict[str, HeldOutScores]:
        """Checkpoint the generator with the scores, so that a resumed fit draws the same."""
        result, rng.bit_generator.state = checkpointer.load_or_compute(
            f"scores-{name}", lambda: (score(), rng.bit_generator.state)
        )
        return {name: result}

    scorer, scores, traces = None, dict[str, HeldOutScores](), []
    with runner_context as runner:
        compile_other_kernels()
        # 2. Score the baselines.
        if scoring_sweeps:
            training_gate = data.gate.select(~held)
            training_cells = ModelCells.of(data.cell_names, training.sequences.cells, training_gate)
            scorer = ForecastScorer(training, scaled, held, training_gate, training_cells, rng)
            for order in MARKOV_ORDERS:
                scores |= score_once(f"MM-{order}", partial(scorer.score_markov, order))
        # 3. Initialise.
        log.info("Choosing where the chains start.")
        stage = Chains(training, hyper, runner, checkpointer, "early")
        chains = stage.start(chain_seeds)
        # 4. Sample without the held-out visits, and score on them.
        if scorer:
            sweeps = range(scoring_sweeps)
            runs = _sample(stage, chains, sweeps, scoring_sweeps // 2, options, log_metrics)
            traces.append([run.trace for run in runs])
            report_progress("Scoring", 0, 1, "on held-out visits")
            early = shared_posterior(training, _draws(runs), hyper, training_gate, training_cells)
            scores = score_once(f"PHMM-{options.order}", partial(scorer.score, early)) | scores
            chains = [extend_chain(run.chain, training, whole, held, hyper) for run in runs]
            stage = Chains(whole, hyper, runner, checkpointer, "late")
        # 5. Sample on all the visits.
        sweeps = range(scoring_sweeps, options.sweeps)
        runs = _sample(stage, chains, sweeps, warm_up, options, log_metrics)

    draws, gate, cells = _draws(runs), data.gate, data.model_cells
    trace = np.concatenate([*traces, [run.trace for run in runs]], axis=1)
    # 7. The model, as it may be shared.
    posterior = shared_posterior(whole, draws, hyper, gate, cells)
    tested = (early, training_cells) if scorer else (posterior, cells)
    habit_rng, return_rng = (np.random.default_rng(options.seed) for _ in range(2))
    return PhmmFit(
        # 6. Patterns, journey types and convergence.
        patterns=_shared_patterns(data, draws, hyper),
        journeys=find_journeys(cells.renumber(raw), data.is_stop, gate),
        diagnostics=diagnose(trace[:, warm_up:]),
        # 8 and 9. Habits, and people who return.
        habits=fit_habits(raw, data.features, gate, cells, habit_rng),
        returns=_fit_returns(data, scaled, scaling, *tested, ~held, return_rng),
        posterior=posterior,
        scaling=scaling,
        scores=scores,
        is_scored=scorer.is_scored if scorer else held,
        traces=trace,
        warm_up=warm_up,
    )


def _sample(
    stage: Chains,
    chains: Sequence[Chain],
    sweeps: range,
    warm_up: int,
    options: PhmmOptions,
    log_metrics: Callable[[dict[str, Any]], None],
) -> list[ChainRun]:
    """Run these `sweeps` of the fit, and keep evenly spaced draws from after sweep `warm_up`.

    The chains count their sweeps from the start of the stage, and the metrics from that of the fit.
    """
    draws_per_chain, first_kept = math.ceil(N_DRAWS / len(chains)), warm_up - sweeps.start + 1
    keep = np.linspace(len(sweeps), first_kept, draws_per_chain)  # The last sweep is always kept.

    def on_task(row: dict[str, Any], stage_sweeps: int) -> None:
        log_metrics(row | {"sweep": sweeps.start + row["sweep"]})
        done, total = sweeps.start * len(chains) + stage_sweeps, options.sweeps * len(chains)
        report_progress("Sampling", done, total, f"{row['states']:.0f} states in use")

    return stage.sample(chains, len(sweeps), tuple(keep.round().astype(int).tolist()), on_task)


def _draws(runs: Sequence[ChainRun]) -> list[Draw]:
    return [draw for run in runs for draw in run.draws]


def _shared_patterns(data: PhmmData, draws: Sequence[Draw], hyper: Hyperparameters) -> Patterns:
    """Find the patterns, and leave out their visits to the cells that too few people use."""
    paths, raw = np.array([draw.seating.states for draw in draws]), data.sequences
    ways = ways_out(raw.cells, raw.steps, data.cell_names)
    patterns = find_patterns(paths, hyper.n_states, raw, data.features, ways, data.gate)
    return replace(patterns, visits=patterns.visits * data.model_cells.is_named[:, None])


def _fit_returns(
    data: PhmmData,
    scaled: Sequences,
    scaling: Scaling,
    model: Posterior,
    cells: ModelCells,
    was_fitted: NDArray[np.bool_],
    rng: np.random.Generator,
) -> ReturnFit | None:
    """Learn what people's own visits add to `model`, which has these `cells`."""
    raw, order, leave = data.sequences, data.by_person, int(cells.number[-1])
    own_cells = own_numbers(cells.number[:-1], leave)[raw.cells]
    columns = own_cells, raw.steps, data.people, visit_times(raw.features, data.features)
    visits, position = PersonalVisits.in_order(*columns, leave, order), np.argsort(order)
    if not people_return(visits, position, data.gate):
        return None
    log.info("Learning from the people who return.")
    sequences = cells.renumber(scaled)
    with threadpool_limits(1):  # With one thread, sums are always taken in the same order.
        return fit_returns(
            ReturnData(model, scaling.blur, sequences, visits, position, was_fitted), rng
        )


def _check_histories(corpus: Corpus) -> None:
    if len(corpus.history_keys) > MAX_HISTORIES:
        raise WayfoldError(
            f"The visits have {len(corpus.history_keys):,} distinct histories, and a fit takes "
            f"{MAX_HISTORIES:,}. Lower `order=`, or use larger cells."
        )
