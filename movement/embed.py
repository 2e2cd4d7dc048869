"""`wayfold embed`: learn where each trip is heading, from raw tracks or from visits.

Either input becomes trips, and the gate decides which of their steps may be learnt from. Track
experts on Ray then serve batches to the learner, and the model is scored, saved and reported.
"""

import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.destinations import batches, training
from ..algorithms.destinations.batches import HIDDEN_FOLD, TEST_FOLD, BatchSpec
from ..algorithms.destinations.evaluation import DestinationEvaluation, group_trips, held_out_errors
from ..algorithms.destinations.features import map_site
from ..algorithms.destinations.model import Ensemble
from ..algorithms.destinations.sharing import DestinationCounts, GatedTrips, count_destinations
from ..algorithms.destinations.steps import Trips
from ..algorithms.phmm.sequences import Scaling, sample_tracks
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..core.seeds import on_any_gpu, repeatable_torch
from ..distributed.runtime import ray_for_job
from ..distributed.track_experts import start_track_experts
from ..storage.run import Record, RunFolder, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.geometry.window import rounded_outward
from ..tracks.options import TripOptions
from ..tracks.stages.tally import Tally, log_tally
from ..tracks.trips import TripSpec, read_trips
from ..tracks.visit_files import read_each_visits
from ..tracks.visit_trips import VisitTripSpec, destination_steps
from ..tracks.visits import Visits
from .destination_model import write_destinations
from .fit_steps import MAX_FEATURES
from .options import EmbedOptions
from .reports import embed as reports
from .sharing import GatedResult, nothing_to_share, restrict_if_personal, shared_spec
from .summarise import are_visits

FINAL_UPDATES = 0.4  # on every track, as a share of the updates before early stopping
FEW_UPDATES = 32  # if early stopping chose no more, the blocks start afresh on every track
MIN_TRIP_STEPS = 3  # that some trip must have, and one fewer of visits
MIN_TRACKS_PER_EXPERT = 10  # or its batches would hold few stops


class DestinationErrors(Record):
    """One method's held-out error: in metres or, from visits, the share of wrong cells."""

    mean: float
    """The mean over the fixes or visits that are on their way."""
    median: float
    """The median over the same."""
    by_share_seen: list[float | None]
    """The mean in each fifth of a trip, or None where no step falls in it."""


class EmbedResult(GatedResult):
    """What `embed` returns: the run's folder, and the contents of its `result.json`."""

    input: Literal["tracks", "visits"]
    """What the run learnt from."""
    stay: int | float
    """The option: a halt of more seconds than this is a stay."""
    stops: int
    """How many stays were found."""
    gap_stops: int | None = None
    """How many of them show only as a gap in time. Raw tracks only."""
    tracks: int
    """How many tracks the model learnt from."""
    trips: int
    """How many trips they made."""
    experts: int
    """How many actors shared the tracks."""
    groups: int
    """How many groups of similar trips there are."""
    errors: dict[str, DestinationErrors] | None
    """The errors of the "model", the "usual" destination and staying "here", if any was scored."""
    metres: dict[str, float] | None = None
    """The "extent", "noise", "stay_radius", "separation" and "vicinity". Raw tracks only."""
    features: list[str] | None = None
    """The columns that the model reads beside the cell. Visits only."""
    fixes: dict[str, Any] | None = None
    """How many fixes were read, and how many were dropped for each cause, if that is known."""


@command(EmbedOptions)
def embed(options: EmbedOptions) -> EmbedResult:
    """Learn where trips are heading, and write the run folder `out`.

    A trip's destination is its next stay, or else the end of its track. From raw tracks, the
    learner sees positions. From visits, it sees only cells and their features.

    Returns
    -------
    EmbedResult
        The held-out errors and the run's folder, which `wayfold.load` and `wayfold.predict` take.

    Examples
    --------
    >>> import pandas as pd
    >>> routes = [["north door", "hall", "cafe"], ["south door", "hall", "gym"]] * 10
    >>> rows = [(track, *visit) for track, cells in enumerate(routes) for visit in enumerate(cells)]
    >>> visits = pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    >>> run = wayfold.embed(visits, out="run", config={"learner": {"blocks": 1, "updates": 60}})
    >>> run.trips
    20
    >>> wayfold.predict(run, visits[:2])["to_cell"].to_pylist()
    ['cafe', 'cafe']
    """
    if not options.inputs:
        raise WayfoldError("There is nothing to learn from. Name a file of tracks or of visits.")
    with new_run("embed", options) as run:
        embed_inputs = _embed_visits if are_visits(options.inputs) else _embed_tracks
        result = embed_inputs(options, run)
    if result.errors:
        unit = "{:.1%} wrong cells" if result.input == "visits" else "{:,.1f} m"
        model, usual = (unit.format(result.errors[name].mean) for name in ("model", "usual"))
        baseline = f"By the usual destination from each spot: {usual}."
        report_result(f"Mean held-out error: {model}. {baseline}")
    report_finished_run(result)
    return result


def _embed_tracks(options: EmbedOptions, run: RunFolder) -> EmbedResult:
    tracks = read_trips(options.inputs, options)
    spec, tally, trips = tracks.spec, tracks.tally, tracks.trips
    log_tally(tally.fixes, tally.dropped, tally.splits)
    stays, gaps = len(tracks.stay_seconds), int(tracks.stay_is_gap.sum())
    log.info(f"Stays of over {options.stay:g} s: {stays:,}, of which {gaps:,} show as a gap.")

    gate, rng = Gate.of(tracks.people, options.min_tracks), np.random.default_rng(options.seed)
    with threadpool_limits(1):  # so that sums have one order
        data = GatedTrips.of_positions(trips, gate, tracks.people, spec.extent, rng)
    if gate.hides:
        spec = _shared_trip_spec(spec, data, options)
    sharing = restrict_if_personal(run, gate)
    if finished := run.begin(_input_identity(data, tracks.files), EmbedResult):
        return finished

    evaluation, counts = _train(data, tracks.files, spec.extent, options, run, by_cell=False)
    write_destinations(run.path, evaluation.model, spec)
    batch = evaluation.batch_spec
    metres = {"extent": spec.extent, "noise": spec.motion.noise, "stay_radius": spec.stay_radius}
    metres["separation"] = batch.separation * spec.extent
    metres["vicinity"] = batch.vicinity * spec.extent
    fields = _common_fields(evaluation, tally, options) | sharing
    result = EmbedResult(input="tracks", stops=stays, gap_stops=gaps, metres=metres, **fields)
    values, metrics = _report_values(result, trips), run.logged("encoder")
    if gate.hides:
        reports.write_shared_layers(run.path, counts, spec)
        site = evaluation.model.site
        busy = reports.BusySquares.of(trips.steps.positions, gate, spec.extent)
        page = reports.shared_tracks_report(values, metrics, counts, site, spec, busy)
    else:
        reports.write_real_layers(run.path, tracks, evaluation)
        page = reports.real_tracks_report(values, metrics, tracks, evaluation)
    return run.finish(result, page)


def _embed_visits(options: EmbedOptions, run: RunFolder) -> EmbedResult:
    for name in TripOptions.model_fields.keys() - {"stay"}:
        if getattr(options, name) not in (None, ()):
            raise WayfoldError(f"`{name}=` is for raw tracks. Drop it.")
    parts = read_each_visits(options.inputs)
    visits = Visits.of_files(parts)
    files = np.repeat(np.arange(len(parts)), [len(part.table) for part in parts])
    if len(visits.features) > MAX_FEATURES:
        raise WayfoldError(
            f"Each further numeric column is a feature. There are {len(visits.features)}, and "
            f"`embed` takes {MAX_FEATURES}. Drop some."
        )

    gate, (names, cells) = visits.gate(options.min_tracks), visits.numbered_cells()
    if not (shown := gate.allowed_items(cells, len(names))).any():
        raise nothing_to_share("cell", gate)
    named = names.filter(shown).to_pylist()
    visits = replace(
        visits, spec=shared_spec(visits.spec, hides_cells=not shown.all(), cells=named)
    )
    spec = VisitTripSpec.of(visits, options.stay, shown)
    trips = spec.trips(visits)
    data = GatedTrips.of_cells(trips, gate, cells, destination_steps(trips.steps))
    sharing = restrict_if_personal(run, gate)
    if finished := run.begin(_input_identity(data, files), EmbedResult):
        return finished

    evaluation, counts = _train(data, files, spec.site_extent(trips), options, run, by_cell=True)
    write_destinations(run.path, evaluation.model, spec)
    reports.write_cell_layers(run.path, counts, spec)
    fields = _common_fields(evaluation, visits.tally, options) | sharing
    stays = int(trips.steps.staying.sum())
    result = EmbedResult(input="visits", stops=stays, features=visits.features, **fields)
    values, metrics = _report_values(result, trips), run.logged("encoder")
    return run.finish(result, reports.visits_report(values, metrics, counts, spec))


def _input_identity(data: GatedTrips, files: NDArray) -> list[object]:
    """Return what must be the same for a run to be resumed."""
    return [data.trips, files, data.allowed] if data.gate.hides else [data.trips, files]


def _train(
    data: GatedTrips,
    files: NDArray,
    extent: float,
    options: EmbedOptions,
    run: RunFolder,
    *,
    by_cell: bool,
) -> tuple[DestinationEvaluation, DestinationCounts]:
    """Train and evaluate the model. `files` has each step's input, and `extent` the site's size."""
    rng, learner = np.random.default_rng(options.seed), options.learner
    if len(files) > options.max_steps:
        log.info(f"Learning from {options.max_steps:,} of {len(files):,} steps (max_steps).")
        kept = sample_tracks(data.trips.steps.tracks, options.max_steps, rng)
        data, files = data.select(kept), files[kept]
    trips, batch_spec = data.trips, _batch_spec(options, extent)
    _check_enough_stops(trips, extent, batch_spec, options.stay, by_cell=by_cell)

    folds = batches.assign_folds(trips, options.held_out, learner.blocks, rng)
    is_test, folds = folds == TEST_FOLD, np.where(data.allowed, folds, HIDDEN_FOLD)
    if data.gate.hides and len(np.unique(folds[data.allowed & ~is_test])) < 2:
        raise nothing_to_share("destination", data.gate)
    expert, labelled = _assign_experts(trips, files, options.experts), data.for_training()
    shares = [(labelled.select(expert == e), folds[expert == e]) for e in np.unique(expert)]

    def untrained_model(steps: NDArray[np.bool_]) -> Ensemble:
        known = data.for_site_map(steps)
        site = map_site(known, extent, by_cell, rng)
        return Ensemble(site, Scaling.of(known.steps.motion), by_cell)

    def log_metrics(row: dict[str, float]) -> None:
        run.log({"stage": "encoder", **row})

    with repeatable_torch(options.seed), on_any_gpu(), ray_for_job(options), ExitStack() as stack:
        untrained = untrained_model(~is_test)
        experts = stack.enter_context(start_track_experts(shares, untrained, batch_spec, rng))
        trainers = training.train_with_early_stopping(
            experts, untrained, learner, rng, log_metrics, run.checkpointer
        )
        test_model = untrained.with_blocks([trainer.weights() for trainer in trainers])

        updates = math.ceil(FINAL_UPDATES * trainers[0].updates)
        if trainers[0].updates <= FEW_UPDATES:
            # The forecast is then mostly how common each candidate is, so count every track in.
            untrained, updates = untrained_model(data.allowed), trainers[0].updates
            experts = stack.enter_context(start_track_experts(shares, untrained, batch_spec, rng))
            trainers = training.new_trainers(untrained, learner, rng)
        blocks = training.train_on_all_folds(experts, trainers, updates, rng, run.checkpointer)
        model = untrained.with_blocks(blocks)

        batch = next(experts.batches([HIDDEN_FOLD], 1))
        errors = held_out_errors(test_model, trips, is_test)
        groups = group_trips(model, trips, options.seed)
    evaluation = DestinationEvaluation(model, trips, errors, groups, len(shares), batch_spec, batch)
    return evaluation, count_destinations(data, groups)


def _batch_spec(options: EmbedOptions, extent: float) -> BatchSpec:
    learner = options.learner
    separation = learner.separation / extent if learner.separation else 0.1
    vicinity = learner.vicinity / extent if learner.vicinity else separation / 5
    if vicinity >= separation:
        raise WayfoldError("learner.vicinity must be less than learner.separation. Lower it.")
    return BatchSpec(learner.stops_per_batch, learner.approaches_per_stop, separation, vicinity)


def _check_enough_stops(
    trips: Trips, extent: float, spec: BatchSpec, stay: float, *, by_cell: bool
) -> None:
    """Refuse trips from which no PK batch could be drawn."""
    steps_on_the_way = np.bincount(trips.numbers, ~trips.arrived)
    if steps_on_the_way.max() < MIN_TRIP_STEPS - by_cell:
        remedy = "Check `id_column=`, raise `max_gap=`"
        raise WayfoldError(
            "The tracks are too short: none gets far before it stops or ends. "
            f"{'Summarise with a smaller `cell=`' if by_cell else remedy}, "
            f"or raise `stay=` from {stay:g} s."
        )
    stops = trips.destinations[trips.ends][steps_on_the_way > 0] / [extent, extent, 1]
    if len(stops) < spec.stops:
        raise WayfoldError(
            f"There are too few stops: a batch takes {spec.stops}, and the tracks lead to "
            f"{len(stops)}. Add tracks, lower `stay=` from {stay:g} s, or lower "
            "learner.stops_per_batch in a `config=` file."
        )
    rng = np.random.default_rng(0)
    if all(len(batches.draw_approaches(stops, spec, rng)) < 2 for _ in range(20)):
        raise WayfoldError(
            "There are too few stops for a batch: every trip leads to one place. Lower `stay=` "
            f"from {stay:g} s, or learner.separation from {spec.separation * extent:.3g} in a "
            "`config=` file."
        )


def _assign_experts(trips: Trips, files: NDArray, n_experts: int | None) -> NDArray:
    """Return each step's expert. Files stay whole if there is one for every expert."""
    tracks = trips.steps.tracks
    distinct, file_of_step = np.unique(files, return_inverse=True)
    max_experts = max(1, (tracks[-1] + 1) // MIN_TRACKS_PER_EXPERT)
    n_experts = n_experts or min(max(len(distinct), 2), 4, max_experts)
    return (file_of_step if len(distinct) >= n_experts else tracks) % n_experts


def _shared_trip_spec(spec: TripSpec, data: GatedTrips, options: EmbedOptions) -> TripSpec:
    """Blank the names of floors that few use, and round a window that shows the outermost fix."""
    levels = np.unique(data.positions[:, 2])
    floors = tuple(name if level in levels else "" for level, name in enumerate(spec.floors))
    window = spec.window if options.window else rounded_outward(spec.window)
    return spec.model_copy(update={"floors": floors, "window": window})


def _report_values(result: EmbedResult, all_trips: Trips) -> dict[str, Any]:
    """Return the result's fields, and the number of tracks before `max_steps` took a sample."""
    return result.model_dump() | {"input_tracks": int(all_trips.steps.begins.sum())}


def _common_fields(
    evaluation: DestinationEvaluation, tally: Tally | None, options: EmbedOptions
) -> dict[str, Any]:
    """Return the fields of `EmbedResult` that both kinds of input have."""
    errors, warnings = evaluation.errors, []
    if errors and errors["model"]["mean"] > errors["usual"]["mean"]:
        warnings.append(
            "On held-out tracks, the encoder did no better than the usual destination from each "
            "spot. The tracks may be too few, or their past may not tell where they go."
        )
    return {
        "stay": options.stay,
        "tracks": int(evaluation.trips.steps.begins.sum()),
        "trips": int(evaluation.trips.ends.sum()),
        "experts": evaluation.experts,
        "groups": len(evaluation.groups.sizes),
        "errors": errors,
        "fixes": tally and tally.model_dump(),
        "warnings": warnings,
    }
