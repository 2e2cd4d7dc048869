"""The sampling of a fit: warm up on the training tracks, score, then learn from every track."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..algorithms.cells import Cell
from ..algorithms.gate import Gate
from ..algorithms.phmm.diagnostics import diagnose
from ..algorithms.phmm.emissions import n_statistics
from ..algorithms.phmm.evaluation import MARKOV_ORDERS, Exam
from ..algorithms.phmm.findings import Findings
from ..algorithms.phmm.forecasts import Scores
from ..algorithms.phmm.histories import index_corpus
from ..algorithms.phmm.patterns import find_patterns
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.sampler import TRACED, Chain, Draw, Hyperparameters, Stretch
from ..algorithms.phmm.scaling import Scaling
from ..algorithms.phmm.sequences import Sequences
from ..algorithms.phmm.start import widen_chain
from ..algorithms.phmm.withholding import ModelCells, shared_posterior
from ..distributed.chains import ChainRun, Chains
from ..distributed.errands import Done
from ..errors import WayfoldError
from ..progress import log, report_progress
from ..storage.run_folder import RunFolder
from .fit_settings import FitSettings
from .launch import launched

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
    settings: FitSettings,
    address: str | None,
    run: RunFolder,
) -> tuple[Posterior, Scaling, Findings]:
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
            f"{MAX_HISTORIES:,}. Lower --order, or use larger cells."
        )
    part = index_corpus(sequences.select(~held), settings.order, scaling.blur, addresses)
    hyper = Hyperparameters(n_states=settings.max_states if raw.features.size else 1)
    early = max(1, int(SCORING_SWEEPS * settings.sweeps)) if held.any() else 0
    warm_up = settings.sweeps // 2
    scores: dict[str, Scores] = {}
    traces = []

    def scored(name: str, score: Callable[[], Scores]) -> dict[str, Scores]:
        found, rng.bit_generator.state = run.memo.once(
            name, lambda: (score(), rng.bit_generator.state)
        )
        return {name: found}

    # The baselines share the chains' kernels, which are so compiled once and not in every worker.
    log.info("Fitting. The first fit on a machine takes a minute more, to compile.")
    exam, of_part = None, gate.select(~held)
    if early:
        part_cells = ModelCells.of(names, part.sequences.cells, of_part)
        exam = Exam(part, sequences, held, of_part, part_cells, rng)
        for order in MARKOV_ORDERS:
            scores |= scored(f"MM-{order}", partial(exam.score_markov, order))

    with launched(address, settings.cluster, run) as cluster:
        log.info("Choosing where the chains start.")
        runner = Chains(part, hyper, settings.at_once, cluster, run.memo, "early")
        chains = runner.start(seeds)
        if exam:
            runs = _run(runner, chains, range(early), early // 2, settings, run)
            traces.append([np.concatenate(done.traces) for done in runs])
            report_progress("Scoring", 0, 1, "on held-out visits")
            own = scored(f"PHMM-{settings.order}", lambda: exam.score(_draws(runs), hyper))
            scores = own | scores
            chains = [widen_chain(done.chain, part, whole, held, hyper) for done in runs]
            runner = Chains(whole, hyper, settings.at_once, cluster, run.memo, "late")
        runs = _run(runner, chains, range(early, settings.sweeps), warm_up, settings, run)

    trace = np.concatenate([*traces, [np.concatenate(done.traces) for done in runs]], axis=1)
    paths = np.array([draw.seating.states for done in runs for draw in done.kept])
    patterns = find_patterns(paths, raw.cells, raw.n_cells, raw.features)
    is_shown = gate.allowed(patterns.typical + 1, len(patterns.shares) + 1)[1:]
    patterns = patterns.select(cells.is_named, is_shown)
    diagnostics = diagnose(trace[:, warm_up:])
    findings = Findings(patterns, scores, len(exam) if exam else 0, trace, warm_up, diagnostics)
    return shared_posterior(whole, _draws(runs), hyper, gate, cells), scaling, findings


def _run(
    runner: Chains,
    chains: Sequence[Chain],
    sweeps: range,
    warm_up: int,
    settings: FitSettings,
    run: RunFolder,
) -> list[ChainRun]:
    """Run the fit's `sweeps`, which the chains count from 0, and keep draws after `warm_up`."""
    keep = np.linspace(len(sweeps), warm_up - sweeps.start + 1, -(-DRAWS // len(chains)))
    reached = dict.fromkeys(range(len(chains)), sweeps.start)
    reached |= {row["chain"]: row["sweep"] for row in run.logged(None)}

    def record(number: int, stretch: Stretch, seconds: float, done: Done) -> None:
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
