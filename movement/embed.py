"""`wayfold embed`: an encoder of where each trip is heading, from raw tracks or from visits."""

import json
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.destinations.batches import BatchRules, draw_approaches
from ..algorithms.destinations.evaluation import (
    HELD_OUT,
    WITHHELD,
    DestinationEvaluation,
    deal_folds,
    group_trips,
    held_out_errors,
)
from ..algorithms.destinations.landmarks import Supported, find_landmarks
from ..algorithms.destinations.model import Ensemble
from ..algorithms.destinations.steps import Trips
from ..algorithms.destinations.training import learn_destinations, new_blocks, take_in
from ..algorithms.phmm.sequences import Scaling, sample_tracks
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log
from ..core.seeds import on_any_gpu, repeatable_torch
from ..distributed.runtime import ray_for_job
from ..distributed.track_experts import track_experts
from ..storage.files import write_whole
from ..storage.run import RunFolder, RunResult, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.ingest.sources import Source, source_name
from ..tracks.options import TripOptions
from ..tracks.stages.tally import Tally, log_tally
from ..tracks.trips import TripSpec, read_trips
from ..tracks.visit_files import is_visits, read_each_visits
from ..tracks.visit_trips import VisitTripSpec, goal_visits
from ..tracks.visits import Visits
from .destination_model import write_destinations
from .fit import MAX_FEATURES
from .options import EmbedOptions
from .reports.embed import place_report, track_report, visit_report
from .reports.stops import count_stops, place_layers, track_layers, visit_layers
from .sharing import apply_gate, nothing_to_share, rounded_outward, shared_spec

# The learning of `wayfold embed`: deal the trips to the experts, train, score and group.

AFTERWARDS = 0.4  # of the updates so far, with every track
FEW_UPDATES = 32  # if so few were best, the blocks start afresh with every track
SHORTEST_TRIP = 3  # steps
TRACKS_AN_EXPERT = 10  # at least, or its batches would hold few stops


def learn(
    trips: Trips,
    sources: NDArray,
    supported: Supported,
    gate: Gate,
    extent: float,
    cells: bool,
    settings: EmbedOptions,
    address: str | None,
    run: RunFolder,
) -> DestinationEvaluation:
    """`sources` has each step's file. `extent` is the site's size, in the units of the spots."""
    rng, learner = np.random.default_rng(settings.seed), settings.learner
    if len(sources) > settings.max_steps:
        log.info(f"Learning from {settings.max_steps:,} of {len(sources):,} steps (max_steps).")
        kept = sample_tracks(trips.steps.tracks, settings.max_steps, rng)
        trips, sources = trips.select(kept), sources[kept]
        supported, gate = supported.select(kept), gate.select(kept)
    separation = learner.separation / extent if learner.separation else 0.1
    vicinity = learner.vicinity / extent if learner.vicinity else separation / 5
    if vicinity >= separation:
        raise WayfoldError("learner.vicinity must be less than learner.separation. Lower it.")
    rules = BatchRules(learner.stops_per_batch, learner.approaches_per_stop, separation, vicinity)
    _check_enough(trips, extent, cells, rules, settings.stay)
    folds = deal_folds(trips, settings.held_out, learner.blocks, rng)
    held, folds = folds == HELD_OUT, np.where(supported.teaches, folds, WITHHELD)
    if gate.hides and len(np.unique(folds[supported.teaches & ~held])) < 2:
        raise nothing_to_share("destination", gate)
    owners, taught = _deal_tracks(trips, sources, settings.experts), supported.to_learn_from(trips)
    shares = [(taught.select(owners == one), folds[owners == one]) for one in np.unique(owners)]

    def blank_for(steps: NDArray[np.bool_]) -> Ensemble:
        known = supported.to_show(trips, steps)
        atlas = find_landmarks(known, extent, cells, rng)
        return Ensemble(atlas, Scaling.of(known.steps.motion), cells)

    with repeatable_torch(settings.seed), on_any_gpu(), ExitStack() as stack:
        stack.enter_context(ray_for_job(settings))
        blank = blank_for(~held)
        experts = stack.enter_context(track_experts(shares, blank, rules, rng))
        blocks = learn_destinations(
            experts,
            blank,
            learner,
            rng,
            lambda row: run.log({"stage": "encoder", **row}),
            run.checkpointer,
        )
        unseen = blank.with_members([block.member() for block in blocks])
        updates = math.ceil(AFTERWARDS * blocks[0].updates)
        if blocks[0].updates <= FEW_UPDATES:
            # The forecast is then mostly the places' own odds, so let every track add to them.
            blank, updates = blank_for(supported.teaches), blocks[0].updates
            experts = stack.enter_context(track_experts(shares, blank, rules, rng))
            blocks = new_blocks(blank, learner, rng)
        model = blank.with_members(take_in(experts, blocks, updates, rng, run.checkpointer))
        batch = next(experts.batches([WITHHELD], 1))
        errors = held_out_errors(unseen, trips, held)
        halfway, groups = group_trips(model, trips, settings.seed)
    return DestinationEvaluation(
        model, trips, supported, gate, rules, len(shares), batch, errors, halfway, groups
    )


def _check_enough(trips: Trips, extent: float, cells: bool, rules: BatchRules, stay: float) -> None:
    on_the_way = np.bincount(trips.numbers, ~trips.arrived)
    if on_the_way.max() < SHORTEST_TRIP - cells:
        remedy = (
            "Summarise with a smaller `cell=`" if cells else "Check `id_column=`, raise `max_gap=`"
        )
        raise WayfoldError(
            "The tracks are too short: none gets far before it stops or ends. "
            f"{remedy}, or raise `stay=` from {stay:g} s."
        )
    goals = trips.goals[trips.ends][on_the_way > 0] / [extent, extent, 1]
    if len(goals) < rules.stops:
        raise WayfoldError(
            f"There are too few stops: a batch takes {rules.stops}, and the tracks lead to "
            f"{len(goals)}. Add tracks, lower `stay=` from {stay:g} s, or lower "
            "learner.stops_per_batch in a `config=` file."
        )
    rng = np.random.default_rng(0)
    if all(len(draw_approaches(goals, rules, rng)) < 2 for _ in range(20)):
        raise WayfoldError(
            "There are too few stops for a batch: every trip leads to one place. Lower `stay=` "
            f"from {stay:g} s, or learner.separation from {rules.separation * extent:.3g} in a "
            "`config=` file."
        )


def _deal_tracks(trips: Trips, sources: NDArray, experts: int | None) -> NDArray:
    """Each step's expert. Files stay whole if there are enough to go round."""
    tracks = trips.steps.tracks
    files, file_of = np.unique(sources, return_inverse=True)
    enough = max(1, (tracks[-1] + 1) // TRACKS_AN_EXPERT)
    experts = experts or min(max(len(files), 2), 4, enough)
    return (file_of if len(files) >= experts else tracks) % experts


@command(EmbedOptions)
def embed(options: EmbedOptions) -> RunResult:
    """Learn a destination encoder, and write the run folder `out`.

    Each of `inputs` is a file, an Arrow table or a data frame. All hold raw tracks, or all hold
    visits. `EmbedOptions` explains the rest.
    """
    settings, address = options, options.address
    if not (sources := options.inputs):
        raise WayfoldError("There is nothing to learn from. Name a file of tracks or of visits.")
    with new_run("embed", options) as run:
        kinds = {is_visits(source): source_name(source) for source in sources}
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
    sources: list[Source], settings: EmbedOptions, address: str | None, run: RunFolder
) -> RunResult:
    survey = read_trips(sources, settings)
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
                trips, survey.people, gate.min_people, preparation.extent, rng
            )
        preparation = _shared_preparation(preparation, supported, settings)
    sharing = apply_gate(run, gate)
    if finished := run.begin([trips, survey.sources, *[supported.teaches] * gate.hides], RunResult):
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
        return run.finish(
            RunResult.model_validate(figures), track_report(figures, found, survey, log_rows)
        )
    stops = count_stops(found)
    _write_layers(run, place_layers(stops, preparation))
    return run.finish(
        RunResult.model_validate(figures),
        place_report(figures, stops, found.model.atlas, preparation, log_rows),
    )


def _shared_preparation(
    preparation: TripSpec, supported: Supported, settings: EmbedOptions
) -> TripSpec:
    """Without the names of floors that few use, and a window that tells nobody's furthest fix."""
    levels = np.unique(supported.spots[:, 2])
    floors = tuple(name * (level in levels) for level, name in enumerate(preparation.floors))
    window = preparation.window if settings.window else rounded_outward(preparation.window)
    return preparation.model_copy(update={"floors": floors, "window": window})


def _from_visits(
    sources: list[Source], settings: EmbedOptions, address: str | None, run: RunFolder
) -> RunResult:
    for name in TripOptions.model_fields.keys() - {"stay"}:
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
    if not (shown := gate.allowed_items(cells, len(names))).any():
        raise nothing_to_share("cell", gate)
    visits = replace(visits, spec=shared_spec(visits.spec, hides_cells=not shown.all()))
    chart = VisitTripSpec.of(visits, settings.stay, shown)
    trips = chart.trips(visits)
    # A home may lie in a cell that many pass through, so a destination counts only those who stop.
    goals = goal_visits(trips.steps)
    is_goal = np.bincount(goals, minlength=len(cells)) > 0
    is_destination = shown & gate.select(is_goal).allowed_items(cells[is_goal], len(names))
    supported = Supported.as_they_are(trips, shown[cells] & is_destination[cells[goals]])
    files = np.repeat(np.arange(len(parts)), [len(part.table) for part in parts])
    sharing = apply_gate(run, gate)
    if finished := run.begin([trips, files, *[supported.teaches] * gate.hides], RunResult):
        return finished
    found = learn(trips, files, supported, gate, chart.extent(trips), True, settings, address, run)
    write_destinations(run.path, found.model, chart)
    stops = count_stops(found)
    _write_layers(run, visit_layers(stops, chart))
    own = {"input": "visits", "stops": int(trips.steps.staying.sum()), "features": visits.features}
    figures = own | _figures(found, visits.tally, settings) | sharing
    return run.finish(
        RunResult.model_validate(figures),
        visit_report(figures, stops, chart, run.logged("encoder")),
    )


def _write_layers(run: RunFolder, layers: dict[str, list[dict[str, Any]]]) -> None:
    for name, features in layers.items():
        collection = {"type": "FeatureCollection", "features": features}
        write_whole(run.path / f"{name}.geojson", json.dumps(collection, allow_nan=False))


def _figures(
    found: DestinationEvaluation, tally: Tally | None, settings: EmbedOptions
) -> dict[str, Any]:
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


def _tell(run: RunResult) -> None:
    if errors := run["errors"]:
        spelt = "{:.1%} wrong cells" if run["input"] == "visits" else "{:,.1f} m"
        own, usual = (spelt.format(errors[name]["mean"]) for name in ("model", "usual"))
        log.info(f"Mean held-out error: {own}. By the usual destination from each spot: {usual}.")
    report_finished_run(run)
