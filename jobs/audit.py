"""`wayfold audit`: real attacks on the visits that the owner would hand over. It needs no Ray."""

from collections.abc import Iterator
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from pydantic import Field
from threadpoolctl import threadpool_limits

from ..algorithms.gate import Gate
from ..algorithms.privacy.advice import LEAST_LEAD, Option, recommend
from ..errors import WayfoldError
from ..progress import log
from ..reports.audit import audit_report
from ..reports.page import metres
from ..settings import Config
from ..storage.run_folder import FinishedRun, new_run
from ..tracks.database import scratch_database
from ..tracks.exposure import Exposure, measure_exposure
from ..tracks.fixes import FixStore, check_times_advance, gather
from ..tracks.grid import Grid
from ..tracks.personal_data import personal_data
from ..tracks.preparation import extent_of
from ..tracks.projection import choose_crs
from ..tracks.recipe import SAMPLE, Recipe, in_metres, new_recipe, with_trip_rule
from ..tracks.settings import MIN_TRACKS, SummarySettings
from ..tracks.sources import Source
from .sharing import apply_gate
from .track_input import SummaryOptions, as_arguments, flatten, recorded, saved_recipe, tell_end

OTHER_SIZES = (0.5, 2)  # times the cell's side


class AuditSettings(SummarySettings):
    inputs: tuple[str, ...] = ()
    """Track files."""
    min_tracks: int = Field(MIN_TRACKS, ge=1)
    """A cell is rare if fewer tracks, or people, use it."""
    seed: int = Field(0, ge=0, lt=2**63)


def audit(
    *tracks: Source,
    out: str | PathLike[str],
    min_tracks: int | None = None,
    seed: int | None = None,
    config: Config = None,
    overwrite: bool = False,
    **options: Unpack[SummaryOptions],
) -> FinishedRun:
    """Attack the visits that `summarise` would make of `tracks`, and write the run folder `out`.

    It tries each set of features, and half and twice the cell's side too.
    """
    sources = flatten(tracks)
    given = {"min_tracks": min_tracks, "seed": seed}
    settings = AuditSettings.resolve(
        config, given | as_arguments(options) | {"inputs": recorded(sources)}
    )
    if not (sources := sources or list(settings.inputs)):
        raise WayfoldError("There are no tracks to audit. Name at least one file.")
    if [settings.cell, settings.zones, settings.grid].count(None) < 2:
        raise WayfoldError("Give only one of --cell METRES, --zones GEOJSON and --grid VISITS.")
    with (
        new_run(out, "audit", settings, overwrite=overwrite) as run,
        scratch_database() as database,
    ):
        store = gather(database, sources, settings)
        check_times_advance(store)
        recipe, exposures = _asked_recipe(store, settings), []
        with threadpool_limits(1):  # sums then have one order
            for exposure in _exposures(store, recipe, settings):
                exposures.append(exposure)
                for option in exposure.options:
                    run.log(_spelt(option))
        people, counts_people = exposures[0].people, store.people is not None
        figures = apply_gate(run, Gate.of(people, settings.min_tracks), settings.min_tracks)
        figures |= _figures(exposures, recipe, settings, "people" if counts_people else "tracks")
        figures["tracks"] = len(people) if recipe.trips else len(store.tracks)
        figures["people"] = figures["people"] if counts_people else None
        finished = run.finish(figures, audit_report(figures))
    advice = finished["recommended"]
    log.info(f"Recommended: {advice['flags']}. {advice['reason']}")
    tell_end(finished)
    return finished


def _asked_recipe(store: FixStore, settings: AuditSettings) -> Recipe:
    if settings.grid:
        return with_trip_rule(saved_recipe(Path(settings.grid), settings), store, settings)
    if not (settings.cell or settings.zones):
        extent = extent_of(in_metres(store.sample(SAMPLE), choose_crs(store)))
        settings = settings.model_copy(update={"cell": float(f"{extent / 8:.1g}")})
    return new_recipe(store, settings)


def _exposures(store: FixStore, recipe: Recipe, settings: AuditSettings) -> Iterator[Exposure]:
    """Those of the cells that were asked for come first."""
    yield measure_exposure(store, recipe, settings.min_tracks, settings.seed)
    for factor in OTHER_SIZES if isinstance(recipe.places, Grid) else ():
        side = factor * recipe.places.scale
        try:
            # A cell's name means another place at another size.
            other = new_recipe(store, settings.model_copy(update={"cell": side, "end_zone": ()}))
            yield measure_exposure(store, other, settings.min_tracks, settings.seed)
        except WayfoldError as error:
            log.info(f"Cells of {side:g} m are left out. {error}")


def _figures(
    exposures: list[Exposure], recipe: Recipe, settings: AuditSettings, counted: str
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
            "With --keep-ids, anyone who knows an id needs no attack to find its track."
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
    size = f"--cell {option.cell:g} " if option.cell else ""
    error = metres(option.errors.regressor_mean)
    reason = (
        f"A visit's mean position stays unsure by {error}, and forecasts gain "
        f"{100 * option.lead:.0f} points over the cells alone."
        if option.features != "none"
        else f"No rounded features gained {100 * LEAST_LEAD:.0f} points in forecasts without "
        f"leaking. The cells alone leave a visit's mean position unsure by {error}."
    )
    return {"flags": f"{size}--features {option.features}", "reason": reason}


def _spelt(option: Option) -> dict[str, Any]:
    return asdict(option) | {"errors": option.errors._asdict(), "leaks": option.leaks}
