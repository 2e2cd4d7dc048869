"""`wayfold fit`: movement patterns and a next-cell model, from visits or raw tracks."""

from os import PathLike
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from ..algorithms.phmm.diagnostics import disagreeing
from ..algorithms.phmm.dwell import DWELL
from ..algorithms.phmm.emissions import n_statistics
from ..algorithms.phmm.findings import Findings
from ..algorithms.phmm.habits import habits_of
from ..algorithms.phmm.model import MovementModel
from ..algorithms.phmm.sequences import Sequences
from ..algorithms.phmm.withholding import ModelCells, without_rare_stays
from ..errors import WayfoldError
from ..progress import log
from ..reports.movement import movement_report
from ..reports.pattern_words import describe_patterns
from ..settings import Config
from ..storage.movement_files import SavedFit, write_fit
from ..storage.plan_images import read_backdrop
from ..storage.run_folder import FinishedRun, config_to_resume, new_run
from ..storage.tables import write_table
from ..storage.visit_files import read_all_visits
from ..tracks.settings import SummarySettings
from ..tracks.sources import Source
from ..tracks.visits import Visits
from .fit_sampling import MAX_STATISTICS, check_size, sample_posterior
from .fit_settings import FitSettings
from .sharing import apply_gate, nothing_to_share, shared_recipe
from .track_input import FitOptions, as_arguments, flatten, recorded, tell_end, visits_of_tracks

PATTERNS = "patterns.parquet"
MOST_VISITS = MAX_STATISTICS // n_statistics(8)


def fit(
    *inputs: Source,
    out: str | PathLike[str],
    order: int | None = None,
    chains: int | None = None,
    sweeps: int | None = None,
    examples: bool | None = None,
    min_tracks: int | None = None,
    seed: int | None = None,
    config: Config = None,
    address: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **options: Unpack[FitOptions],
) -> FinishedRun:
    """Fit the partially hidden Markov model, and write the run folder `out`.

    Each of `inputs` is a file, an Arrow table or a data frame. They hold visits or, if `cell`,
    `zones`, `grid` or `zone_column` is given, raw tracks. `FitSettings` explains the rest.
    """
    sources = flatten(inputs)
    given = {"order": order, "chains": chains, "sweeps": sweeps, "examples": examples, "seed": seed}
    given |= {"min_tracks": min_tracks}
    config = config_to_resume(out, config, resume=resume)
    settings = FitSettings.resolve(
        config, given | as_arguments(options) | {"inputs": recorded(sources)}
    )
    with new_run(out, "fit", settings, overwrite=overwrite, resume=resume) as run:
        visits = _read(sources or list(settings.inputs), settings)
        names, numbers = visits.numbered_cells()
        features = visits.feature_matrix(visits.features)
        sequences = Sequences.of_tracks(numbers, features, visits.lengths, len(names))
        cells = tuple(names.to_pylist())
        backdrop = read_backdrop(settings, visits.recipe, cells)
        check_size(sequences)
        gate = visits.gate(settings.min_tracks)
        shown = ModelCells.of(cells, numbers, gate)
        if not shown.named:
            raise nothing_to_share("cell", gate)
        sharing = apply_gate(run, gate, settings.min_tracks, shows_paths=settings.examples)
        if finished := run.begin([sequences, [*map(str, cells)], visits.features]):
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
        recipe = shared_recipe(visits.recipe, hides_cells=len(shown.named) < len(cells))
        write_fit(run.path, SavedFit(model, names.type, recipe))
        write_table(run.path / PATTERNS, _patterns_by_cell(names, findings))
        figures = _figures(visits, sequences, findings, settings) | sharing
        figures["hidden_cells"] = len(cells) - len(shown.named)
        page = movement_report(figures, findings, visits, sequences, cells, gate, backdrop)
        finished = run.finish(figures, page)
    _tell(finished)
    return finished


def _read(sources: list[Source], settings: FitSettings) -> Visits:
    if not sources:
        raise WayfoldError("There is nothing to fit. Name a visits file, or tracks and --cell.")
    if settings.cell or settings.zones or settings.grid or settings.zone_column:
        # Ids stay replaced: they would change the tracks' order, and a run holds none anyway.
        anonymous = settings.model_copy(update={"keep_ids": False, "keep_people": True})
        return visits_of_tracks(sources, anonymous, with_paths=settings.examples)
    for name in (*SummarySettings.model_fields, "examples"):
        if getattr(settings, name):
            flag = "--" + name.replace("_", "-")
            raise WayfoldError(f"{flag} is for raw tracks. Drop it, or add --cell or --zones.")
    return read_all_visits(sources, MOST_VISITS)


def _patterns_by_cell(names: pa.Array, findings: Findings) -> pa.Table:
    visits = findings.patterns.visits
    cell, pattern = np.nonzero(visits)
    shares = visits[cell, pattern] / visits.sum(axis=1)[cell]
    return pa.table({"cell": names.take(cell), "pattern": pattern + 1, "share": shares})


def _figures(
    visits: Visits, sequences: Sequences, findings: Findings, settings: FitSettings
) -> dict[str, Any]:
    patterns = findings.patterns
    words = describe_patterns(patterns.means, sequences.features, visits.features, visits.recipe)
    warnings = []
    if apart := disagreeing(findings.diagnostics):
        warnings.append(
            f"The chains disagree on {', '.join(apart)}. Forecasts average over them and are "
            "scored as such, but trust only the stable patterns. More --sweeps may help."
        )
    if len(words) >= 0.9 * settings.max_states > 1:
        warnings.append(
            f"Nearly all {settings.max_states} states are in use. For finer patterns, "
            "raise max_states in a --config file."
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


def _tell(run: FinishedRun) -> None:
    log.info(f"Patterns in use: {run['states']}. Features: {', '.join(run['features']) or 'none'}.")
    if hidden := run.figures.get("hidden_cells"):
        log.info(f"Hidden: {hidden:,} cells that fewer than {run['min_tracks']} people use.")
    if run["scores"]:
        right = ", ".join(f"{name} {it['top1'][0]:.1%}" for name, it in run["scores"].items())
        log.info(f"Next cell right on {run['scored_visits']:,} held-out visits: {right}.")
    tell_end(run)
