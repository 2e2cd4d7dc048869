"""`wayfold fit`: movement patterns and a next-cell model, from visits or raw tracks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ..algorithms.cells import Cell
from ..algorithms.phmm.emissions import n_statistics
from ..algorithms.phmm.evaluation import (
    MARKOV_ORDERS,
    FitEvaluation,
    HeldOutScorer,
    diagnose,
    disagreeing,
)
from ..algorithms.phmm.forecasts import Scores
from ..algorithms.phmm.habits import DWELL, habits_of
from ..algorithms.phmm.histories import index_corpus
from ..algorithms.phmm.initialisation import widen_chain
from ..algorithms.phmm.patterns import find_patterns
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.sampler import TRACED, Chain, Draw, Hyperparameters, Stretch
from ..algorithms.phmm.sequences import Scaling, Sequences
from ..algorithms.phmm.sharing import ModelCells, shared_posterior, without_rare_stays
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress
from ..distributed.chains import ChainRun, Chains
from ..distributed.executor import TaskOutcome
from ..distributed.runtime import ray_for_job
from ..storage.run import RunFolder, RunResult, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.ingest.sources import Source
from ..tracks.options import SummaryOptions
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_all_visits
from ..tracks.visits import Visits
from .model import MovementModel
from .model_file import SavedFit, write_fit
from .options import FitOptions
from .reports.fit import movement_report
from .reports.maps import read_floor_plans
from .reports.pattern_words import describe_patterns
from .sharing import apply_gate, nothing_to_share, shared_spec
from .summarise import summarise_inputs

# The sampling of a fit: warm up on the training tracks, score, then learn from every track.

DRAWS = 32  # kept from all the chains together, so a model's size does not follow the sweeps
SCORING_SWEEPS = 0.4  # the share that runs without the held-out visits
FEWEST_VISITS = 10
MAX_FEATURES = 32
MAX_STATISTICS = 10**9  # 4 GB: 22 million visits of 8 features
MAX_HISTORIES = 10**6


def sample_posterior(
    raw: Sequences,
    names: Sequence[Cell],
    gate: Gate,
    cells: ModelCells,
    settings: FitOptions,
    address: str | None,
    run: RunFolder,
) -> tuple[Posterior, Scaling, FitEvaluation]:
    addresses = cells.data_addresses
    own_seed, *seeds = np.random.SeedSequence(settings.seed).spawn(1 + settings.chains)
    rng = np.random.default_rng(own_seed)
    held = raw.held_out(settings.held_out, rng)
    scaling = Scaling.of(raw.features[~held])
    sequences = replace(raw, features=scaling.apply(raw.features))
    whole = index_corpus(sequences, settings.order, scaling.blur, addresses)
    if len(whole.history_keys) > MAX_HISTORIES:
        raise WayfoldError(
            f"The visits have {len(whole.history_keys):,} distinct histories, and a fit takes "
            f"{MAX_HISTORIES:,}. Lower `order=`, or use larger cells."
        )
    part = index_corpus(sequences.select(~held), settings.order, scaling.blur, addresses)
    hyper = Hyperparameters(n_states=settings.max_states if raw.features.size else 1)
    early = max(1, int(SCORING_SWEEPS * settings.sweeps)) if held.any() else 0
    warm_up = settings.sweeps // 2
    scores: dict[str, Scores] = {}
    traces = []

    def scored(name: str, score: Callable[[], Scores]) -> dict[str, Scores]:
        found, rng.bit_generator.state = run.checkpointer.load_or_compute(
            name, lambda: (score(), rng.bit_generator.state)
        )
        return {name: found}

    # The baselines share the chains' kernels, which are so compiled once and not in every worker.
    log.info("Fitting. The first fit on a machine takes a minute more, to compile.")
    exam, of_part = None, gate.select(~held)
    if early:
        part_cells = ModelCells.of(names, part.sequences.cells, of_part)
        exam = HeldOutScorer(part, sequences, held, of_part, part_cells, rng)
        for order in MARKOV_ORDERS:
            scores |= scored(f"MM-{order}", partial(exam.score_markov, order))

    with ray_for_job(settings) as cluster:
        log.info("Choosing where the chains start.")
        runner = Chains(part, hyper, settings.at_once, cluster, run.checkpointer, "early")
        chains = runner.start(seeds)
        if exam:
            runs = _run(runner, chains, range(early), early // 2, settings, run)
            traces.append([np.concatenate(done.traces) for done in runs])
            report_progress("Scoring", 0, 1, "on held-out visits")
            own = scored(f"PHMM-{settings.order}", lambda: exam.score(_draws(runs), hyper))
            scores = own | scores
            chains = [widen_chain(done.chain, part, whole, held, hyper) for done in runs]
            runner = Chains(whole, hyper, settings.at_once, cluster, run.checkpointer, "late")
        runs = _run(runner, chains, range(early, settings.sweeps), warm_up, settings, run)

    trace = np.concatenate([*traces, [np.concatenate(done.traces) for done in runs]], axis=1)
    paths = np.array([draw.seating.states for done in runs for draw in done.kept])
    patterns = find_patterns(paths, raw.cells, raw.n_cells, raw.features)
    is_shown = gate.allowed_items(patterns.typical + 1, len(patterns.shares) + 1)[1:]
    patterns = patterns.select(cells.is_named, is_shown)
    diagnostics = diagnose(trace[:, warm_up:])
    findings = FitEvaluation(
        patterns, scores, len(exam) if exam else 0, trace, warm_up, diagnostics
    )
    return shared_posterior(whole, _draws(runs), hyper, gate, cells), scaling, findings


def _run(
    runner: Chains,
    chains: Sequence[Chain],
    sweeps: range,
    warm_up: int,
    settings: FitOptions,
    run: RunFolder,
) -> list[ChainRun]:
    """Run the fit's `sweeps`, which the chains count from 0, and keep draws after `warm_up`."""
    keep = np.linspace(len(sweeps), warm_up - sweeps.start + 1, -(-DRAWS // len(chains)))
    reached = dict.fromkeys(range(len(chains)), sweeps.start)
    reached |= {row["chain"]: row["sweep"] for row in run.logged(None)}

    def record(number: int, stretch: Stretch, seconds: float, done: TaskOutcome) -> None:
        latest = dict(zip(TRACED, stretch.trace[-1].tolist(), strict=True))
        reached[number] = sweep = sweeps.start + stretch.chain.sweeps
        task = {"seconds": round(seconds, 3), "host": done.host, "restarts": done.losses}
        run.log({"chain": number, "sweep": sweep, **task, **latest})
        detail = f"{latest['states']:.0f} states in use"
        report_progress("Sampling", sum(reached.values()), settings.sweeps * len(chains), detail)

    return runner.run(chains, len(sweeps), tuple(keep.round().astype(int).tolist()), record)


def _draws(runs: Sequence[ChainRun]) -> list[Draw]:
    return [draw for done in runs for draw in done.kept]


def check_size(sequences: Sequences) -> None:
    n_visits, n_features = sequences.features.shape
    if n_visits < FEWEST_VISITS:
        raise WayfoldError(
            f"A fit needs at least {FEWEST_VISITS} visits, and there are {n_visits}. "
            "Add tracks, or use smaller cells."
        )
    if n_features > MAX_FEATURES:
        raise WayfoldError(
            f"Every other numeric column is a feature. There are {n_features}, and a fit takes "
            f"{MAX_FEATURES}. Drop some."
        )
    if n_visits > (most := MAX_STATISTICS // n_statistics(max(n_features, 8))):
        raise WayfoldError(
            f"There are {n_visits:,} visits, and a fit takes {most:,} with these features. "
            "Fit a sample of the tracks."
        )


PATTERNS = "patterns.parquet"
MOST_VISITS = MAX_STATISTICS // n_statistics(8)


@command(FitOptions)
def fit(options: FitOptions) -> RunResult:
    """Fit the partially hidden Markov model, and write the run folder `out`.

    Each of `inputs` is a file, an Arrow table or a data frame. They hold visits or, if `cell`,
    `zones`, `grid` or `zone_column` is given, raw tracks. `FitOptions` explains the rest.
    """
    settings, address = options, options.address
    with new_run("fit", options) as run:
        visits = _read(options.inputs, settings)
        names, numbers = visits.numbered_cells()
        features = visits.feature_matrix(visits.features)
        sequences = Sequences.of_tracks(numbers, features, visits.lengths, len(names))
        cells = tuple(names.to_pylist())
        backdrop = read_floor_plans(settings, visits.spec, cells)
        check_size(sequences)
        gate = visits.gate(settings.min_tracks)
        shown = ModelCells.of(cells, numbers, gate)
        if not shown.named:
            raise nothing_to_share("cell", gate)
        sharing = apply_gate(run, gate, shows_paths=settings.examples)
        if finished := run.begin([sequences, [*map(str, cells)], visits.features], RunResult):
            return finished
        if gate.hides and DWELL in visits.features:
            sequences = without_rare_stays(sequences, visits.table[DWELL].to_numpy(), gate)
        posterior, scaling, findings = sample_posterior(
            sequences, cells, gate, shown, settings, address, run
        )
        rng = np.random.default_rng(settings.seed)
        habits = habits_of(sequences, visits.features, gate, shown, rng)
        model = MovementModel(
            shown.named, tuple(visits.features), scaling, posterior, habits, shown.border
        )
        recipe = shared_spec(visits.spec, hides_cells=len(shown.named) < len(cells))
        write_fit(run.path, SavedFit(model, names.type, recipe))
        write_table(run.path / PATTERNS, _patterns_by_cell(names, findings))
        figures = _figures(visits, sequences, findings, settings) | sharing
        figures["hidden_cells"] = len(cells) - len(shown.named)
        page = movement_report(figures, findings, visits, sequences, cells, gate, backdrop)
        finished = run.finish(RunResult.model_validate(figures), page)
    _tell(finished)
    return finished


def _read(sources: list[Source], settings: FitOptions) -> Visits:
    if not sources:
        raise WayfoldError("There is nothing to fit. Name a visits file, or tracks and `cell=`.")
    if settings.cell or settings.zones or settings.grid or settings.zone_column:
        # Ids stay replaced: they would change the tracks' order, and a run holds none anyway.
        anonymous = settings.model_copy(update={"keep_ids": False, "keep_people": True})
        return summarise_inputs(sources, anonymous, with_paths=settings.examples)
    for name in (*SummaryOptions.model_fields, "examples"):
        if getattr(settings, name):
            flag = "--" + name.replace("_", "-")
            raise WayfoldError(f"{flag} is for raw tracks. Drop it, or add `cell=` or `zones=`.")
    return read_all_visits(sources, MOST_VISITS)


def _patterns_by_cell(names: pa.Array, findings: FitEvaluation) -> pa.Table:
    visits = findings.patterns.visits
    cell, pattern = np.nonzero(visits)
    shares = visits[cell, pattern] / visits.sum(axis=1)[cell]
    return pa.table({"cell": names.take(cell), "pattern": pattern + 1, "share": shares})


def _figures(
    visits: Visits, sequences: Sequences, findings: FitEvaluation, settings: FitOptions
) -> dict[str, Any]:
    patterns = findings.patterns
    words = describe_patterns(patterns.means, sequences.features, visits.features, visits.spec)
    warnings = []
    if apart := disagreeing(findings.diagnostics):
        warnings.append(
            f"The chains disagree on {', '.join(apart)}. Forecasts average over them and are "
            "scored as such, but trust only the stable patterns. More `sweeps=` may help."
        )
    if len(words) >= 0.9 * settings.max_states > 1:
        warnings.append(
            f"Nearly all {settings.max_states} states are in use. For finer patterns, "
            "raise max_states in a `config=` file."
        )
    return {
        "states": len(words),
        "order": settings.order,
        "tracks": len(visits.lengths),
        "visits": len(sequences),
        "cells": sequences.n_cells,
        "features": visits.features,
        "scored_visits": findings.scored,
        "scores": {
            name: {measure: values.tolist() for measure, values in scores._asdict().items()}
            for name, scores in findings.scores.items()
        },
        "diagnostics": {name: found._asdict() for name, found in findings.diagnostics.items()},
        "patterns": [
            {
                "pattern": at + 1,
                "description": description,
                "share": float(patterns.shares[at]),
                "stability": float(patterns.stability[at]),
                "means": dict(zip(visits.features, patterns.means[at].tolist(), strict=True)),
            }
            for at, description in enumerate(words)
        ],
        "fixes": visits.tally and visits.tally.model_dump(),
        "warnings": warnings,
    }


def _tell(run: RunResult) -> None:
    log.info(f"Patterns in use: {run['states']}. Features: {', '.join(run['features']) or 'none'}.")
    if hidden := run.to_dict().get("hidden_cells"):
        log.info(f"Hidden: {hidden:,} cells that fewer than {run['min_tracks']} people use.")
    if run["scores"]:
        right = ", ".join(f"{name} {it['top1'][0]:.1%}" for name, it in run["scores"].items())
        log.info(f"Next cell right on {run['scored_visits']:,} held-out visits: {right}.")
    report_finished_run(run)
