"""`wayfold audit`: real attacks on the visits that the owner would hand over. It needs no Ray.

For each cell size, the tracks are summarised once. Each set of features is then attacked, and
scored by how well it forecasts the next cell. The attacks are in `algorithms/privacy/`. Those on
a fit and on a release of the visits that were asked for are in `membership.py`.
"""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from ..algorithms.cells import grid_addresses
from ..algorithms.phmm.evaluation import next_cell_accuracy
from ..algorithms.phmm.sequences import Sequences, sample_tracks
from ..algorithms.privacy import attacks
from ..algorithms.privacy.attacks import AttackErrors, SharedVisits, TradeOff, TruePositions
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command, spell_as_flags
from ..core.pages import metres
from ..core.progress import log, report_progress, report_result
from ..core.threads import thread_pool
from ..storage.run import Record, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.database import scratch_database
from ..tracks.geometry.cells import FoundPlaces, Grid
from ..tracks.geometry.window import choose_crs
from ..tracks.ingest.checks import check_times_advance
from ..tracks.ingest.fixes import FixStore
from ..tracks.ingest.load import load_fixes
from ..tracks.options import Features
from ..tracks.pipeline import VisitPipeline
from ..tracks.stages.cleaning import in_metres
from ..tracks.stages.segmentation import DOWN, LEFT, MEAN_X, PAUSES, RIGHT, UP, chosen_features
from ..tracks.stages.stage import MeasuredVisits
from ..tracks.stages.tally import Tally
from ..tracks.trips import site_extent
from ..tracks.visit_spec import SAMPLE_FIXES, VisitSpec, adapt_visit_spec, new_visit_spec
from ..tracks.visits import PERSON, Visits
from .membership import MembershipAttack, attack_fit, attack_release
from .options import AuditOptions
from .reports.audit import audit_report, membership_in_words
from .sharing import GatedResult, restrict_if_personal
from .summarise import read_saved_spec

OTHER_SIZES = (0.5, 2)  # times the cell's side
MIN_VISITS, MAX_ATTACKED_VISITS = 40, 12_000
TEST_SHARE = 0.3  # whose true positions the attacker lacks
FEATURES_IN_WORDS = {
    "none": "",
    "rough": ", with each visit's rough dwell and direction, and whether it paused",
    "coarse": ", with each visit's rounded dwell, pauses and direction",
    "paper": ", with each visit's exact dwell and distances, and its mean position in the cell",
}


class AuditedOption(Record):
    """One cell size with one set of features."""

    cell: float | None
    """The side in metres, or None for zones."""
    features: str
    """The set of features."""
    errors: dict[str, float]
    """The attacker's median metres: "summing", "regressor_exit" and "regressor_mean"."""
    error_share: float
    """The best attack's error, as a share of its error from the cells alone."""
    leaks: bool
    """Whether that share is under 60%."""
    top1: float
    """The accuracy of next-cell forecasts."""
    lead: float
    """How much higher that is than with no features."""
    recommended: bool | None = None
    """In `AuditResult.options`: whether this is the recommended one."""
    flags: str | None = None
    """In `AuditResult.recommended`: how to ask `summarise` for it on the command line."""
    reason: str | None = None
    """In `AuditResult.recommended`: why."""


class AuditResult(GatedResult):
    """What `audit` returns. Its `people` is None unless the tracks say whose they are."""

    asked: AuditedOption
    """The cell size and the features that were asked for."""
    recommended: AuditedOption
    """Those that the audit recommends."""
    options: list[AuditedOption]
    """All that were tried."""
    cell_sizes: list[dict[str, Any]]
    """For each "cell": its "cells" and "visits", and the shares that are singled out by 1 to 4
    "known_cells", by "routes" and by "routes_without_rare_cells"."""
    membership: dict[str, MembershipAttack]
    """Whether an attacker can tell who is in a "fit" and, with `epsilon`, in a "release"."""
    counted: Literal["people", "tracks"]
    """What those are shares of, and what the membership attacks count."""
    tracks: int
    """How many tracks there are. Each trip of a reused tag counts as one."""
    personal_data: dict[str, str]
    """What each of wayfold's outputs would hold of the people, in words."""
    fixes: dict[str, Any]
    """How many fixes were read, and how many were dropped for each cause."""


class _CellSizeAudit(NamedTuple):
    cell: float | None  # the side in metres, or None for zones
    cells: int
    visits: int
    people: NDArray  # (trips,) whose each is
    tally: Tally
    uniqueness: attacks.Uniqueness
    trade_offs: list[TradeOff]  # one for each set of features
    table: Visits  # all the visits, with the spec's features and each trip's person


@command(AuditOptions)
def audit(options: AuditOptions) -> AuditResult:
    """Attack the visits that `summarise` would make of raw tracks, and write the run folder `out`.

    It tries each set of features, with the cell's side, half of it and twice it. An attack that
    succeeds proves a leak, and one that fails proves nothing.

    Returns
    -------
    AuditResult
        The run's folder, the attacker's errors for each choice, and a recommendation.

    Examples
    --------
    >>> from pathlib import Path
    >>> from wayfold.envs.store import simulate_store
    >>> _ = Path("zones.csv").write_text("name,x0,y0,x1,y1\\nwest,0,0,30,40\\neast,30,0,60,40")
    >>> run = wayfold.audit(simulate_store(30, rate=0.5), zones="zones.csv", out="run")
    >>> [option.features for option in run.options]
    ['none', 'rough', 'coarse', 'paper']
    >>> run.recommended.leaks
    False
    """
    if not options.inputs:
        raise WayfoldError("There are no tracks to audit. Name at least one file.")
    if options.n_kinds_of_cells > 1:
        raise WayfoldError("Give only one of `cell=METRES`, `zones=GEOJSON` and `grid=VISITS`.")
    with new_run("audit", options) as run, scratch_database() as database:
        if options.grid and (reading := read_saved_spec(Path(options.grid), options).reading):
            options = reading.applied_to(options, database, options.inputs[0])
        store = load_fixes(database, options.inputs, options)
        check_times_advance(store)
        spec, audits = _asked_spec(store, options), []
        if isinstance(spec.places, FoundPlaces):
            raise WayfoldError("Visits to found places have no path to attack. Give `cell=METRES`.")
        with threadpool_limits(1):  # so that sums have one order
            for size in _audit_cell_sizes(store, spec, options):
                audits.append(size)
                for trade_off in size.trade_offs:
                    run.log(_as_dict(trade_off))
            membership = _attack_membership(audits[0].table, options)
        sharing = restrict_if_personal(run, Gate.of(audits[0].people, options.min_tracks))
        if store.people is None:
            sharing["people"] = None
        n_tracks = len(audits[0].people) if spec.trips else len(store.tracks)
        result = _result(audits, spec, options, tracks=n_tracks, membership=membership, **sharing)
        result = run.finish(result, audit_report(result.model_dump()))
    report_result(f"Recommended: {result.recommended.flags}. {result.recommended.reason}")
    for target, attack in result.membership.items():
        report_result(f"Membership in a {target}: {membership_in_words(attack.model_dump())}")
    report_finished_run(result)
    return result


def _asked_spec(store: FixStore, options: AuditOptions) -> VisitSpec:
    """Return the spec that `summarise` would use. Unset, a cell is about an eighth of the site."""
    if options.grid:
        return adapt_visit_spec(read_saved_spec(Path(options.grid), options), store, options)
    if not options.n_kinds_of_cells:
        extent = site_extent(in_metres(store.sample(SAMPLE_FIXES), choose_crs(store)))
        options = options.model_copy(update={"cell": float(f"{extent / 8:.1g}")})
    return new_visit_spec(store, options)


def _audit_cell_sizes(
    store: FixStore, spec: VisitSpec, options: AuditOptions
) -> Iterator[_CellSizeAudit]:
    """Audit the cells that were asked for and then, on a grid, the other sizes."""
    yield _audit_cells(store, spec, options)
    for factor in OTHER_SIZES if isinstance(spec.places, Grid) else ():
        side = factor * spec.places.scale
        # An end zone is named by cells, and a name means another place at another size.
        resized = options.model_copy(update={"cell": side, "end_zone": ()})
        try:
            yield _audit_cells(store, new_visit_spec(store, resized), options)
        except WayfoldError as error:
            log.info(f"Cells of {side:g} m are left out. {error}")


def _audit_cells(store: FixStore, spec: VisitSpec, options: AuditOptions) -> _CellSizeAudit:
    rng = np.random.default_rng(options.seed)
    pipeline = VisitPipeline(store, spec, with_paths=True)
    visits = MeasuredVisits(*map(np.concatenate, zip(*pipeline, strict=True)))
    people, tally = pipeline.people(), pipeline.tally()
    names, all_cells = spec.name_cells(visits, store.floors)
    side = spec.places.side if isinstance(spec.places, Grid) else None
    if len(all_cells) < MIN_VISITS:
        raise WayfoldError(
            f"An audit needs {MIN_VISITS} visits, and there are {len(all_cells)}. "
            "Add tracks, or use a smaller `cell=`."
        )
    trips = np.cumsum(visits.first) - 1
    owners = people[trips]
    uniqueness = attacks.measure_uniqueness(all_cells, trips, owners, options.min_tracks, rng)
    table = _as_visits(visits, pa.array(names).take(all_cells), owners, spec)

    kept = sample_tracks(trips, MAX_ATTACKED_VISITS, rng)
    visits, cells = visits.select(kept), all_cells[kept]
    shared, truth = _shared_and_true(visits, cells, spec)
    lengths = np.diff(np.flatnonzero(visits.first), append=len(cells))

    def sequences(features: dict[str, NDArray]) -> Sequences:
        matrix = np.reshape(list(features.values()), (len(features), len(cells))).T
        return Sequences.of_tracks(cells, matrix, lengths, len(names))

    is_test = sequences({}).held_out(TEST_SHARE, rng)
    if not is_test.any():
        raise WayfoldError("The tracks are too short to attack. Use a smaller `cell=`.")
    scores: dict[str, tuple[AttackErrors, float]] = {}
    sizes, kinds = spec.places.corners_and_sizes(visits.code)[:, 2], get_args(Features)
    stage = f"Attacking {side:g} m cells" if side else "Attacking zones"
    features = {kind: chosen_features(kind, visits.measures, sizes) for kind in kinds}
    attack = partial(
        attacks.attack, shared, truth=truth, is_test=is_test, seed=options.seed % 2**32
    )
    with thread_pool() as pool:
        attacked = [pool.submit(attack, features[kind]) for kind in kinds]
        for kind, errors in zip(kinds, attacked, strict=True):
            report_progress(stage, len(scores), len(kinds))
            top1 = next_cell_accuracy(
                sequences(features[kind]), is_test, grid_addresses(names), rng
            )
            scores[kind] = errors.result(), top1
    base_errors, base_top1 = scores["none"]
    trade_offs = [
        TradeOff(side, kind, errors, errors.share_of(base_errors), top1, top1 - base_top1)
        for kind, (errors, top1) in scores.items()
    ]
    return _CellSizeAudit(
        side, len(names), len(all_cells), people, tally, uniqueness, trade_offs, table
    )


def _as_visits(visits: MeasuredVisits, cells: pa.Array, people: NDArray, spec: VisitSpec) -> Visits:
    tracks = np.cumsum(visits.first) - 1
    steps = np.arange(len(tracks)) - np.flatnonzero(visits.first)[tracks]
    sizes = spec.places.corners_and_sizes(visits.code)[:, 2]
    keys = {"track_id": tracks, "step": steps, "cell": cells, PERSON: people}
    return Visits(pa.table(keys | chosen_features(spec.features, visits.measures, sizes)), spec)


def _attack_membership(visits: Visits, options: AuditOptions) -> dict[str, MembershipAttack]:
    rng = np.random.default_rng(options.seed)
    found = {"fit": attack_fit(visits, options.min_tracks, rng)}
    if options.epsilon:
        found["release"] = attack_release(visits, options.epsilon, rng)
    return found


def _shared_and_true(
    visits: MeasuredVisits, cells: NDArray, spec: VisitSpec
) -> tuple[SharedVisits, TruePositions]:
    """Split the visits into what the attacker is given and what it must find."""
    places, measures = spec.places, visits.measures
    corners = places.corners_and_sizes(visits.code)[:, :2]
    if isinstance(places, Grid):
        low, high = corners, corners + places.side
    else:  # the last code is for "elsewhere", which may be anywhere in the window
        bounds = np.vstack([shapely.bounds(places.shapes), spec.window])[visits.code]
        low, high = bounds[:, :2], bounds[:, 2:]
    moves = measures[:, [RIGHT, UP]] - measures[:, [LEFT, DOWN]]
    track_start = np.maximum.accumulate(np.arange(len(moves)) * visits.first)
    travelled = np.cumsum(moves, axis=0) - moves
    entries = (corners + visits.paths[:, 0] - travelled)[track_start] + travelled
    truth = TruePositions(entries, corners + measures[:, MEAN_X:PAUSES], entries + moves)
    return SharedVisits(cells, visits.first, *map(np.ascontiguousarray, (low, high))), truth


def _result(
    audits: list[_CellSizeAudit], spec: VisitSpec, options: AuditOptions, **fields: Any
) -> AuditResult:
    """Gather the audits, of which the first is of the cells that were asked for."""
    asked, by_size = audits[0], sorted(audits, key=lambda size: size.cell or 0)
    trade_offs = [trade_off for size in by_size for trade_off in size.trade_offs]
    best = attacks.recommend(trade_offs, asked.cell)
    counted: Any = "tracks" if fields["people"] is None else "people"
    warnings = [
        f"Visits are still personal data. Whole routes single out {asked.uniqueness.routes:.0%} "
        f"of {counted}, and {asked.uniqueness.routes_without_rare_cells:.0%} even without the "
        "rare cells."
    ]
    for leak in (trade_off for trade_off in asked.trade_offs if trade_off.leaks):
        warnings.append(
            f"The {leak.features} features leak positions: an attacker's error falls to "
            f"{leak.error_share:.1%} of that from the cells alone."
        )
    if fields["membership"]["fit"].leaks:
        warnings.append(
            "An attacker who has somebody's tracks can tell better than by chance whether a fit "
            "used them. To publish, fit the synthetic visits of `wayfold release`."
        )
    if options.keep_ids:
        warnings.append(
            "With `keep_ids=True`, anyone who knows an id needs no attack to find its track."
        )
    as_asked = next(t for t in asked.trade_offs if t.features == spec.features)
    return AuditResult(
        asked=AuditedOption(**_as_dict(as_asked)),
        recommended=AuditedOption(**_as_dict(best), **_advice(best)),
        options=[AuditedOption(**_as_dict(t), recommended=t is best) for t in trade_offs],
        cell_sizes=[
            {"cell": s.cell, "cells": s.cells, "visits": s.visits, **s.uniqueness._asdict()}
            for s in by_size
        ],
        counted=counted,
        personal_data=_personal_data(spec.features, options),
        fixes=asked.tally.model_dump(),
        warnings=warnings,
        **fields,
    )


def _as_dict(trade_off: TradeOff) -> dict[str, Any]:
    return asdict(trade_off) | {"errors": trade_off.errors._asdict(), "leaks": trade_off.leaks}


def _advice(best: TradeOff) -> dict[str, Any]:
    """Return the `flags` and the `reason` of the recommendation."""
    size, error = f"`cell={best.cell:g}` " if best.cell else "", metres(best.errors.regressor_mean)
    reason = (
        f"An attacker misses a visit's mean position by {error}, and forecasts gain "
        f"{100 * best.lead:.0f} points over the cells alone."
        if best.features != "none"
        else f"No rounded features gained {100 * attacks.MIN_LEAD:.0f} points in forecasts "
        f"without leaking. From the cells alone, an attacker misses the mean position by {error}."
    )
    return {"flags": spell_as_flags(f"{size}`features='{best.features}'`"), "reason": reason}


def _personal_data(features: Features, options: AuditOptions) -> dict[str, str]:
    """Say in words what each output holds of the people who were tracked."""
    ids = "Ids and row order tell neither the tag nor the time."
    links = " A number that links each person's trips." if options.keep_people else ""
    holds = {
        "The visits file": "Each track's whole route through the cells"
        f"{FEATURES_IN_WORDS[features]}. {'Your own ids.' if options.keep_ids else ids}{links} "
        "No clock time.",
        "A fit or diff run, and a table from flows": "Counts for the cells and routes that at "
        "least `min_tracks=` people use. With `examples=True`, a fit also draws pieces of real "
        "paths.",
        "An embed run": "The destinations that at least `min_tracks=` people share, and weights "
        "that were learnt from the trips to them.",
        "A run on under twice that many people": "Everything, so only you can read it.",
        "A release": "Counts with noise, and synthetic tracks. It alone has a formal guarantee.",
        "Tables from predict": "The input's ids, and where each track will probably go. From raw "
        "tracks, also the clock times, and positions near the true ones.",
        "This audit": "Totals and shares alone, and the names of your files in config.toml.",
    }
    return {output: spell_as_flags(text) for output, text in holds.items()}
