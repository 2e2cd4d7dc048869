"""A whole fit of the PHMM, by Gibbs sampling with a beam sampler for the states.

`fit_phmm` does these steps:

1. Hold out some tracks, scale the features, and number the cell histories that occur.
2. Score Markov baselines on the held-out visits.
3. Choose each chain's initial states, by K-means and merging.
4. Sample on the training tracks alone, and score the PHMM on the held-out visits.
5. Give the chains the held-out tracks too, sample on, and keep draws from after the warm-up.
6. Match the states across draws into patterns, and check that the chains agree.
7. Turn the draws into arrays of counts, without whatever too few people support.
8. Fit the habits, a second model that serves forecasts of arrival times.

A *sweep* resamples the concentrations, the Gaussians, every track's states, and the tables of the
Chinese restaurant franchise (`seating.py`). The model itself is defined in `__init__.py`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.errors import WayfoldError
from ...core.progress import log, report_progress
from ..cells import Cell
from ..privacy.gate import Gate
from .chains import ChainRun, ChainRunner, Chains
from .evaluation import MARKOV_ORDERS, Convergence, ForecastScorer, diagnose
from .forecasts import ForecastScores
from .habits import Habits, fit_habits
from .histories import Corpus, index_corpus
from .initialisation import extend_chain
from .options import PhmmOptions
from .patterns import Patterns, find_patterns
from .posterior import Posterior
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


@dataclass(frozen=True)
class PhmmFit:
    """The three parts of a fitted model, and all that the fit measured."""

    scaling: Scaling
    posterior: Posterior
    habits: Habits
    patterns: Patterns
    scores: dict[str, ForecastScores]  # by model, the PHMM first. Empty if nothing was held out.
    scored_visits: int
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

    def score_once(name: str, score: Callable[[], ForecastScores]) -> dict[str, ForecastScores]:
        """Checkpoint the generator with the scores, so that a resumed fit draws the same."""
        result, rng.bit_generator.state = checkpointer.load_or_compute(
            name, lambda: (score(), rng.bit_generator.state)
        )
        return {name: result}

    # 2. The baselines come first: they compile the chains' kernels once, and not in every worker.
    log.info("Fitting. The first fit on a machine takes a minute more, to compile.")
    scorer, scores, traces = None, dict[str, ForecastScores](), []
    if scoring_sweeps:
        training_gate = data.gate.select(~held)
        training_cells = ModelCells.of(data.cell_names, training.sequences.cells, training_gate)
        scorer = ForecastScorer(training, scaled, held, training_gate, training_cells, rng)
        for order in MARKOV_ORDERS:
            scores |= score_once(f"MM-{order}", partial(scorer.score_markov, order))

    with runner_context as runner:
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
            name = f"PHMM-{options.order}"
            scores = score_once(name, partial(scorer.score, _draws(runs), hyper)) | scores
            chains = [extend_chain(run.chain, training, whole, held, hyper) for run in runs]
            stage = Chains(whole, hyper, runner, checkpointer, "late")
        # 5. Sample on all the visits.
        sweeps = range(scoring_sweeps, options.sweeps)
        runs = _sample(stage, chains, sweeps, warm_up, options, log_metrics)

    draws = _draws(runs)
    trace = np.concatenate([*traces, [run.trace for run in runs]], axis=1)
    habit_rng = np.random.default_rng(options.seed)
    return PhmmFit(
        # 6. Patterns and convergence.
        patterns=_shared_patterns(data, draws),
        diagnostics=diagnose(trace[:, warm_up:]),
        # 7 and 8. The model, as it may be shared.
        posterior=shared_posterior(whole, draws, hyper, data.gate, data.model_cells),
        habits=fit_habits(raw, data.features, data.gate, data.model_cells, habit_rng),
        scaling=scaling,
        scores=scores,
        scored_visits=len(scorer) if scorer else 0,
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


def _shared_patterns(data: PhmmData, draws: Sequence[Draw]) -> Patterns:
    """Find the patterns, and leave out those, and the cells, that too few people support."""
    paths, raw = np.array([draw.seating.states for draw in draws]), data.sequences
    patterns = find_patterns(paths, raw.cells, raw.n_cells, raw.features)
    is_shown = data.gate.allowed_items(patterns.labels + 1, len(patterns.shares) + 1)[1:]
    return patterns.select(data.model_cells.is_named, is_shown)


def _check_histories(corpus: Corpus) -> None:
    if len(corpus.history_keys) > MAX_HISTORIES:
        raise WayfoldError(
            f"The visits have {len(corpus.history_keys):,} distinct histories, and a fit takes "
            f"{MAX_HISTORIES:,}. Lower `order=`, or use larger cells."
        )
