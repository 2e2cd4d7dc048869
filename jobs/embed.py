"""`wayfold embed`: an encoder of where each trip is heading, from raw tracks or from visits."""

import json
from dataclasses import replace
from os import PathLike
from typing import Any, Unpack

import numpy as np
from threadpoolctl import threadpool_limits

from ..algorithms.destinations.evaluation import Findings
from ..algorithms.destinations.withholding import Supported
from ..algorithms.gate import Gate
from ..errors import WayfoldError
from ..progress import log
from ..reports.destinations import place_report, track_report, visit_report
from ..reports.geojson import place_layers, track_layers, visit_layers
from ..reports.stops import count_stops
from ..settings import Config
from ..storage.destination_files import write_destinations
from ..storage.files import write_whole
from ..storage.run_folder import FinishedRun, RunFolder, config_to_resume, new_run
from ..storage.visit_files import is_visits, read_each_visits
from ..tracks.preparation import Preparation
from ..tracks.settings import TripSettings
from ..tracks.sources import Source, describe
from ..tracks.survey import survey_tracks
from ..tracks.tally import Tally, log_tally
from ..tracks.visit_trips import CellChart, goal_visits
from ..tracks.visits import Visits
from .embed_learning import learn
from .embed_settings import EmbedSettings
from .fit_sampling import MAX_FEATURES
from .sharing import apply_gate, nothing_to_share, rounded_outward, shared_recipe
from .track_input import CleaningOptions, flatten, recorded, tell_end


def embed(
    *inputs: Source,
    out: str | PathLike[str],
    stay: float | None = None,
    stay_radius: float | None = None,
    min_tracks: int | None = None,
    seed: int | None = None,
    config: Config = None,
    address: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **options: Unpack[CleaningOptions],
) -> FinishedRun:
    """Learn a destination encoder, and write the run folder `out`.

    Each of `inputs` is a file, an Arrow table or a data frame. All hold raw tracks, or all hold
    visits. `EmbedSettings` explains the rest.
    """
    sources = flatten(inputs)
    given = {"stay": stay, "stay_radius": stay_radius, "min_tracks": min_tracks, "seed": seed}
    config = config_to_resume(out, config, resume=resume)
    settings = EmbedSettings.resolve(config, {**given, **options, "inputs": recorded(sources)})
    if not (sources := sources or list(settings.inputs)):
        raise WayfoldError("There is nothing to learn from. Name a file of tracks or of visits.")
    with new_run(out, "embed", settings, overwrite=overwrite, resume=resume) as run:
        kinds = {is_visits(source): describe(source) for source in sources}
        if len(kinds) > 1:
            raise WayfoldError(
                f"{kinds[True]} holds visits, and {kinds[False]} not. Give one kind."
            )
        finished = (_from_visits if True in kinds else _from_tracks)(
            sources, settings, address, run
        )
    _tell(finished)
    return finished


def _from_tracks(
    sources: list[Source], settings: EmbedSettings, address: str | None, run: RunFolder
) -> FinishedRun:
    survey = survey_tracks(sources, settings)
    preparation, tally = survey.preparation, survey.tally
    log_tally(tally.fixes, tally.dropped, tally.splits)
    stays, silent = len(survey.stops), int(survey.silent.sum())
    log.info(f"Stays of over {settings.stay:g} s: {stays:,}, of which {silent:,} show as a gap.")
    trips, gate = survey.trips, Gate.of(survey.people, settings.min_tracks)
    supported = Supported.as_they_are(trips, np.ones(len(survey.people), bool))
    if gate.hides:
        rng = np.random.default_rng(settings.seed)
        with threadpool_limits(1):  # sums then have one order
            supported = Supported.aggregated(
                trips, survey.people, gate.fewest, preparation.extent, rng
            )
        preparation = _shared_preparation(preparation, supported, settings)
    sharing = apply_gate(run, gate, settings.min_tracks)
    if finished := run.begin([trips, survey.sources, *[supported.teaches] * gate.hides]):
        return finished
    found = learn(
        trips, survey.sources, supported, gate, preparation.extent, False, settings, address, run
    )
    write_destinations(run.path, found.model, preparation)
    scales = {
        "extent": preparation.extent,
        "noise": preparation.motion.noise,
        "stay_radius": preparation.stay_radius,
        "separation": found.rules.separation * preparation.extent,
        "vicinity": found.rules.vicinity * preparation.extent,
    }
    own = {"input": "tracks", "stops": stays, "gap_stops": silent, "metres": scales}
    figures, log_rows = own | _figures(found, tally, settings) | sharing, run.logged("encoder")
    if not gate.hides:
        _write_layers(run, track_layers(survey, found))
        return run.finish(figures, track_report(figures, found, survey, log_rows))
    stops = count_stops(found)
    _write_layers(run, place_layers(stops, preparation))
    return run.finish(
        figures, place_report(figures, stops, found.model.atlas, preparation, log_rows)
    )


def _shared_preparation(
    preparation: Preparation, supported: Supported, settings: EmbedSettings
) -> Preparation:
    """Without the names of floors that few use, and a window that tells nobody's furthest fix."""
    levels = np.unique(supported.spots[:, 2])
    floors = tuple(name * (level in levels) for level, name in enumerate(preparation.floors))
    window = preparation.window if settings.window else rounded_outward(preparation.window)
    return preparation.model_copy(update={"floors": floors, "window": window})


def _from_visits(
    sources: list[Source], settings: EmbedSettings, address: str | None, run: RunFolder
) -> FinishedRun:
    for name in TripSettings.model_fields.keys() - {"stay"}:
        if getattr(settings, name) not in (None, ()):
            raise WayfoldError(f"--{name.replace('_', '-')} is for raw tracks. Drop it.")
    parts = read_each_visits(sources)
    visits = parts[0] if len(parts) == 1 else Visits.joined(parts)
    if len(visits.features) > MAX_FEATURES:
        raise WayfoldError(
            f"Every other numeric column is a feature. There are {len(visits.features)}, and "
            f"`embed` takes {MAX_FEATURES}. Drop some."
        )
    gate, (names, cells) = visits.gate(settings.min_tracks), visits.numbered_cells()
    if not (shown := gate.allowed(cells, len(names))).any():
        raise nothing_to_share("cell", gate)
    visits = replace(visits, recipe=shared_recipe(visits.recipe, hides_cells=not shown.all()))
    chart = CellChart.of(visits, settings.stay, shown)
    trips = chart.trips(visits)
    # A home may lie in a cell that many pass through, so a destination counts only those who stop.
    goals = goal_visits(trips.steps)
    is_goal = np.bincount(goals, minlength=len(cells)) > 0
    is_destination = shown & gate.select(is_goal).allowed(cells[is_goal], len(names))
    supported = Supported.as_they_are(trips, shown[cells] & is_destination[cells[goals]])
    files = np.repeat(np.arange(len(parts)), [len(part.table) for part in parts])
    sharing = apply_gate(run, gate, settings.min_tracks)
    if finished := run.begin([trips, files, *[supported.teaches] * gate.hides]):
        return finished
    found = learn(trips, files, supported, gate, chart.extent(trips), True, settings, address, run)
    write_destinations(run.path, found.model, chart)
    stops = count_stops(found)
    _write_layers(run, visit_layers(stops, chart))
    own = {"input": "visits", "stops": int(trips.steps.staying.sum()), "features": visits.features}
    figures = own | _figures(found, visits.tally, settings) | sharing
    return run.finish(figures, visit_report(figures, stops, chart, run.logged("encoder")))


def _write_layers(run: RunFolder, layers: dict[str, list[dict[str, Any]]]) -> None:
    for name, features in layers.items():
        collection = {"type": "FeatureCollection", "features": features}
        write_whole(run.path / f"{name}.geojson", json.dumps(collection, allow_nan=False))


def _figures(found: Findings, tally: Tally | None, settings: EmbedSettings) -> dict[str, Any]:
    errors, warnings = found.errors, []
    if errors and errors["model"]["mean"] > errors["usual"]["mean"]:
        warnings.append(
            "On held-out tracks, the encoder did no better than the usual destination from each "
            "spot. The tracks may be too few, or their past may not tell where they go."
        )
    return {
        "stay": settings.stay,
        "tracks": int(found.trips.steps.begins.sum()),
        "trips": int(found.trips.ends.sum()),
        "experts": found.experts,
        "groups": int(found.groups.max()) + 1,
        "errors": errors,
        "fixes": tally and tally.model_dump(),
        "warnings": warnings,
    }


def _tell(run: FinishedRun) -> None:
    if errors := run["errors"]:
        spelt = "{:.1%} wrong cells" if run["input"] == "visits" else "{:,.1f} m"
        own, usual = (spelt.format(errors[name]["mean"]) for name in ("model", "usual"))
        log.info(f"Mean held-out error: {own}. By the usual destination from each spot: {usual}.")
    tell_end(run)
