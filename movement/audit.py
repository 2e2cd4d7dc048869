"""`wayfold audit`: real attacks on the visits that the owner would hand over. It needs no Ray."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
import shapely
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.cells import grid_addresses
from ..algorithms.phmm.evaluation import next_cell_accuracy
from ..algorithms.phmm.sequences import Sequences, sample_tracks
from ..algorithms.privacy.attacks import (
    LEAST_LEAD,
    Errors,
    Option,
    Secret,
    SharedVisits,
    Uniqueness,
    attack,
    recommend,
    uniqueness,
)
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.pages import metres
from ..core.progress import log, report_progress
from ..storage.run import RunResult, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.database import scratch_database
from ..tracks.geometry.cells import Grid
from ..tracks.geometry.window import choose_crs
from ..tracks.ingest.fixes import FixStore, check_times_advance, load_fixes
from ..tracks.options import Features, SummaryOptions
from ..tracks.pipeline import MeasuredVisits, VisitPipeline, name_cells
from ..tracks.stages.segmentation import DOWN, LEFT, MEAN_X, PAUSES, RIGHT, UP, chosen_features
from ..tracks.stages.tally import Tally
from ..tracks.trips import site_extent
from ..tracks.visit_spec import SAMPLE_FIXES, VisitSpec, adapt_visit_spec, in_metres, new_visit_spec
from .options import AuditOptions
from .reports.audit import audit_report
from .sharing import apply_gate
from .summarise import read_saved_spec

# What each output holds of the people who were tracked, in words for an audit.

_FEATURES = {
    "none": "",
    "rough": ", with each visit's rough dwell and direction, and whether it paused",
    "coarse": ", with each visit's rounded dwell, pauses and direction",
    "paper": ", with each visit's exact dwell and distances, and its mean position in the cell",
}


def personal_data(features: Features, settings: SummaryOptions) -> dict[str, str]:
    ids = (
        "Your own ids."
        if settings.keep_ids
        else "Ids and row order tell neither the tag nor the time."
    )
    links = " A number that links each person's trips." if settings.keep_people else ""
    return {
        "The visits file": f"Each track's whole route through the cells{_FEATURES[features]}. "
        f"{ids}{links} No clock time.",
        "A fit or diff run, and a table from flows": "Counts for the cells and routes that "
        "at least `min_tracks=` people use. With `examples=True`, a fit also draws pieces of real paths.",
        "An embed run": "The destinations that at least `min_tracks=` people share, and weights "
        "that were learnt from the trips to them.",
        "A run on under twice that many people": "Everything, so only you can read it.",
        "Tables from predict": "The input's ids, and where each track will probably go. From raw "
        "tracks, also the clock times, and positions near the true ones.",
        "This audit": "Totals and shares alone, and the names of your files in config.toml.",
    }


# Measuring what one way of summarising gives away, and what it is good for.

MOST_ATTACKED = 12_000  # visits
FEWEST_VISITS = 40
HELD_OUT = 0.3


class Exposure(NamedTuple):
    """Of one set of cells."""

    cell: float | None
    cells: int
    visits: int
    people: NDArray  # of each trip
    tally: Tally
    uniqueness: Uniqueness
    options: list[Option]


def measure_exposure(store: FixStore, recipe: VisitSpec, fewest: int, seed: int) -> Exposure:
    rng = np.random.default_rng(seed)
    measuring = VisitPipeline(store, recipe, with_paths=True)
    visits = MeasuredVisits(*map(np.concatenate, zip(*measuring, strict=True)))
    people, tally = measuring.people(), measuring.tally()
    names, cells = name_cells(visits, store, recipe)
    side = recipe.places.side if isinstance(recipe.places, Grid) else None
    if len(cells) < FEWEST_VISITS:
        raise WayfoldError(
            f"An audit needs {FEWEST_VISITS} visits, and there are {len(cells)}. "
            "Add tracks, or use a smaller `cell=`."
        )
    pieces = np.cumsum(visits.first) - 1
    singled_out = uniqueness(cells, pieces, people[pieces], fewest, rng)

    kept = sample_tracks(pieces, MOST_ATTACKED, rng)
    visits, numbers = MeasuredVisits._make(column[kept] for column in visits), cells[kept]
    route, secret = _route_and_secret(visits, numbers, recipe)
    lengths = np.diff(np.flatnonzero(visits.first), append=len(numbers))

    def sequences(features: dict[str, NDArray]) -> Sequences:
        matrix = np.reshape(list(features.values()), (len(features), len(numbers))).T
        return Sequences.of_tracks(numbers, matrix, lengths, len(names))

    held = sequences({}).held_out(HELD_OUT, rng)
    if not held.any():
        raise WayfoldError("The tracks are too short to attack. Use a smaller `cell=`.")
    found: dict[str, tuple[Errors, float]] = {}
    sizes, kinds = recipe.places.corners_and_sizes(visits.code)[:, 2], get_args(Features)
    for kind in kinds:
        report_progress(
            f"Attacking {f'{side:g} m cells' if side else 'zones'}", len(found), len(kinds)
        )
        features = chosen_features(kind, visits.measures, sizes)
        top1 = next_cell_accuracy(sequences(features), held, grid_addresses(names), rng)
        found[kind] = attack(route, features, secret, held, seed % 2**32), top1
    alone, markov = found["none"]
    options = [
        Option(side, kind, errors, errors.share_of(alone), top1, top1 - markov)
        for kind, (errors, top1) in found.items()
    ]
    return Exposure(side, len(names), len(cells), people, tally, singled_out, options)


def _route_and_secret(
    visits: MeasuredVisits, cells: NDArray, recipe: VisitSpec
) -> tuple[SharedVisits, Secret]:
    places, measures = recipe.places, visits.measures
    corners = places.corners_and_sizes(visits.code)[:, :2]
    if isinstance(places, Grid):
        low, high = corners, corners + places.side
    else:  # elsewhere comes last, and may be anywhere
        bounds = np.vstack([shapely.bounds(places.shapes), recipe.window])[visits.code]
        low, high = bounds[:, :2], bounds[:, 2:]
    moves = measures[:, [RIGHT, UP]] - measures[:, [LEFT, DOWN]]
    first = np.maximum.accumulate(np.arange(len(moves)) * visits.first)
    walked = np.cumsum(moves, axis=0) - moves
    entries = (corners + visits.paths[:, 0] - walked)[first] + walked
    secret = Secret(entries, corners + measures[:, MEAN_X:PAUSES], entries + moves)
    return SharedVisits(
        cells, visits.first, np.ascontiguousarray(low), np.ascontiguousarray(high)
    ), secret


OTHER_SIZES = (0.5, 2)  # times the cell's side


@command(AuditOptions)
def audit(options: AuditOptions) -> RunResult:
    """Attack the visits that `summarise` would make of `tracks`, and write the run folder `out`.

    It tries each set of features, and half and twice the cell's side too.
    """
    settings = options
    if not (sources := options.inputs):
        raise WayfoldError("There are no tracks to audit. Name at least one file.")
    if [settings.cell, settings.zones, settings.grid].count(None) < 2:
        raise WayfoldError("Give only one of `cell=METRES`, `zones=GEOJSON` and `grid=VISITS`.")
    with (
        new_run("audit", options) as run,
        scratch_database() as database,
    ):
        store = load_fixes(database, sources, settings)
        check_times_advance(store)
        recipe, exposures = _asked_recipe(store, settings), []
        with threadpool_limits(1):  # sums then have one order
            for exposure in _exposures(store, recipe, settings):
                exposures.append(exposure)
                for option in exposure.options:
                    run.log(_spelt(option))
        people, counts_people = exposures[0].people, store.people is not None
        figures = apply_gate(run, Gate.of(people, settings.min_tracks))
        figures |= _figures(exposures, recipe, settings, "people" if counts_people else "tracks")
        figures["tracks"] = len(people) if recipe.trips else len(store.tracks)
        figures["people"] = figures["people"] if counts_people else None
        finished = run.finish(RunResult.model_validate(figures), audit_report(figures))
    advice = finished["recommended"]
    log.info(f"Recommended: {advice['flags']}. {advice['reason']}")
    report_finished_run(finished)
    return finished


def _asked_recipe(store: FixStore, settings: AuditOptions) -> VisitSpec:
    if settings.grid:
        return adapt_visit_spec(read_saved_spec(Path(settings.grid), settings), store, settings)
    if not (settings.cell or settings.zones):
        extent = site_extent(in_metres(store.sample(SAMPLE_FIXES), choose_crs(store)))
        settings = settings.model_copy(update={"cell": float(f"{extent / 8:.1g}")})
    return new_visit_spec(store, settings)


def _exposures(store: FixStore, recipe: VisitSpec, settings: AuditOptions) -> Iterator[Exposure]:
    """Those of the cells that were asked for come first."""
    yield measure_exposure(store, recipe, settings.min_tracks, settings.seed)
    for factor in OTHER_SIZES if isinstance(recipe.places, Grid) else ():
        side = factor * recipe.places.scale
        try:
            # A cell's name means another place at another size.
            other = new_visit_spec(
                store, settings.model_copy(update={"cell": side, "end_zone": ()})
            )
            yield measure_exposure(store, other, settings.min_tracks, settings.seed)
        except WayfoldError as error:
            log.info(f"Cells of {side:g} m are left out. {error}")


def _figures(
    exposures: list[Exposure], recipe: VisitSpec, settings: AuditOptions, counted: str
) -> dict[str, Any]:
    first = exposures[0]
    exposures = sorted(exposures, key=lambda it: it.cell or 0)
    options = [option for exposure in exposures for option in exposure.options]
    asked = next(it for it in first.options if it.features == recipe.features)
    advised = recommend(options, first.cell)
    warnings = [
        f"Visits are still personal data. Whole routes single out {first.uniqueness.routes:.0%} "
        f"of {counted}, and {first.uniqueness.routes_without_rare_cells:.0%} even without the "
        "rare cells."
    ]
    for leak in (it for it in first.options if it.leaks):
        warnings.append(
            f"The {leak.features} features leak positions: an attacker's error falls to "
            f"{leak.error_share:.1%} of that from the cells alone."
        )
    if settings.keep_ids:
        warnings.append(
            "With `keep_ids=True`, anyone who knows an id needs no attack to find its track."
        )
    return {
        "asked": _spelt(asked),
        "recommended": _spelt(advised) | _advice(advised),
        "options": [_spelt(it) | {"recommended": it is advised} for it in options],
        "counted": counted,
        "cell_sizes": [
            {"cell": it.cell, "cells": it.cells, "visits": it.visits, **it.uniqueness._asdict()}
            for it in exposures
        ],
        "personal_data": personal_data(recipe.features, settings),
        "fixes": first.tally.model_dump(),
        "warnings": warnings,
    }


def _advice(option: Option) -> dict[str, str]:
    size = f"`cell={option.cell:g}` " if option.cell else ""
    error = metres(option.errors.regressor_mean)
    reason = (
        f"A visit's mean position stays unsure by {error}, and forecasts gain "
        f"{100 * option.lead:.0f} points over the cells alone."
        if option.features != "none"
        else f"No rounded features gained {100 * LEAST_LEAD:.0f} points in forecasts without "
        f"leaking. The cells alone leave a visit's mean position unsure by {error}."
    )
    return {"flags": f"{size}`features={option.features}`", "reason": reason}


def _spelt(option: Option) -> dict[str, Any]:
    return asdict(option) | {"errors": option.errors._asdict(), "leaks": option.leaks}
