"""`wayfold diff`: what changed between two periods or layouts. It needs no fit and no Ray.

The tests themselves are in `algorithms/changes.py`.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from ..algorithms import changes as permutation
from ..algorithms.cells import cell_key, parse_cell
from ..algorithms.changes import DWELL, MIN_TRACKS_PER_PERIOD, Changes
from ..algorithms.phmm import habits
from ..algorithms.phmm.sequences import UNSEEN, Sequences
from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.run import Record, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.geometry.cells import Zones
from ..tracks.ingest.sources import ELSEWHERE
from ..tracks.options import SummaryOptions
from ..tracks.readers.base import source_name
from ..tracks.stops import (
    StopRule,
    choose_stop_rule,
    find_stops,
    group_cells,
    group_names,
    is_skipped,
)
from ..tracks.table_files import write_table
from ..tracks.timed_visits import TimedVisits, dwell_warnings, time_visits
from ..tracks.visit_files import read_each_visits
from ..tracks.visits import Visits
from .options import DiffOptions, SummariseOptions
from .reports.diff import change_in_words, diff_report, verdict
from .reports.maps import read_floor_plans
from .sharing import GatedResult, nothing_to_share, restrict_if_personal
from .summarise import are_raw_tracks, given_spec

CHANGES_FILE = "changes.parquet"
MEASURE_NAMES = ("reach", "dwell", "flow")
MAX_PRINTED = 8  # changes


class ChangedMeasure(Record):
    """A measure that differs by more than ordinary variation."""

    measure: Literal["reach", "dwell", "flow"]
    """The share of tracks that visit the cell, their time there, or a move's share of visits."""
    cell: Any
    """The cell, as the visits name it."""
    next_cell: Any
    """Where a flow leads. None for leaving, and for the other measures."""
    before: float
    """The level in the earlier period: a share or, for dwell, a geometric mean in seconds."""
    after: float
    """The level in the later period."""
    change: float
    """The difference. For dwell, it is a share of the level before."""
    low: float
    """The lower end of the change's interval."""
    high: float
    """Its upper end."""
    tracks: int
    """How many tracks reach the cell or make the move, in the periods whose level is shown."""


class JourneyChange(Record):
    """How the time from a track's start to its end differs between the periods."""

    before: float
    """The median seconds in the earlier period."""
    after: float
    """The same in the later period."""
    change: float
    """How much longer the later journeys are, as a share, by their trimmed geometric means."""
    low: float
    """The lower end of the change's interval."""
    high: float
    """Its upper end."""
    changed: bool
    """Whether the interval leaves out zero."""
    is_rounded: bool
    """Whether the lengths are sums of rounded dwell, and so only rough."""


class DiffResult(GatedResult):
    """What `diff` returns: the run's folder, and the contents of its `result.json`."""

    changed: bool
    """Whether the journeys or any measure changed."""
    verdict: str
    """The same, in words."""
    journey_seconds: JourneyChange | None
    """Whole journeys, if their lengths are known."""
    added: list[str]
    """The zones that only the later period has."""
    removed: list[str]
    """The zones that only the earlier period has."""
    reshaped: list[str]
    """The zones with one name and two outlines. They are compared as one."""
    compared: int
    """How many measures were compared. `changes.parquet` has them all."""
    confidence: float
    """The probability that all the intervals hold at once."""
    tracks: dict[str, int]
    """How many tracks there are "before" and "after"."""
    changes: list[ChangedMeasure]
    """The measures that changed, the most significant first."""


@command(DiffOptions)
def diff(options: DiffOptions) -> DiffResult:
    """Compare two periods in their journeys, and in each cell's reach, dwell and flows.

    Both are raw tracks, or both are visits. Zones are matched by name, so the layouts may differ.
    The intervals all hold at once, and the run folder `out` has a report.

    Returns
    -------
    DiffResult
        The run's folder, and the `changes` that are beyond ordinary variation.

    Examples
    --------
    >>> import pandas as pd
    >>> def period(to_display):
    ...     routes = [["door", "display"]] * to_display + [["door"]] * (100 - to_display)
    ...     rows = [(i, *visit) for i, cells in enumerate(routes) for visit in enumerate(cells)]
    ...     return pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    >>> run = wayfold.diff(period(20), period(60), out="run")
    >>> [(c.cell, c.before, c.after) for c in run.changes if c.measure == "reach"]
    [('display', 0.2, 0.6)]
    """
    given = [source for source in (options.before, options.after) if source is not None]
    options = options.model_copy(update={"inputs": given or options.inputs})
    if len(options.inputs) != 2:
        raise WayfoldError(
            "Name two files of tracks or visits: the earlier period, then the later."
        )
    with new_run("diff", options) as run:
        timed = _read_periods(options)
        periods = [period.visits for period in timed]
        sizes = [len(period.lengths) for period in periods]
        if min(sizes) < MIN_TRACKS_PER_PERIOD:
            raise WayfoldError(
                f"A period needs {MIN_TRACKS_PER_PERIOD} tracks, and "
                f"{source_name(options.inputs[np.argmin(sizes)])} has {min(sizes)}. "
                "If they are reused tags, summarise them with `split_idle=`."
            )
        both, spec = Visits.joined(periods), periods[1].spec or periods[0].spec
        floor_plans = read_floor_plans(options, spec, both.numbered_cells()[0].to_pylist())
        gate, rule = both.gate(options.min_tracks), choose_stop_rule(both, options, for_report=True)
        sharing = restrict_if_personal(run, gate)

        # Journeys get half of the allowed error, and all the other measures share the rest.
        has_dwell = habits.DWELL in both.features
        confidence = (1 + options.confidence) / 2 if has_dwell else options.confidence
        is_after = np.arange(sum(sizes)) >= sizes[0]
        journey = _compare_journeys(timed, gate, confidence)
        layouts = _compare_layouts(periods, rule)
        unmatched = layouts.unmatched() if layouts else []
        rule = rule.model_copy(update={"skip": tuple(dict.fromkeys([*rule.skip, *unmatched]))})
        rng, noise = np.random.default_rng(options.seed), [period.noise for period in periods]
        table = _compare_cells(both, is_after, noise, rule, unmatched, gate, confidence, rng)
        if not (len(table) or journey):
            raise nothing_to_share("cell", gate)

        write_table(run.path / CHANGES_FILE, table)
        changes = table.filter(table["changed"]).drop_columns("changed").to_pylist()
        layouts = layouts or _layouts_in_use(periods, rule, changes)
        fields = {
            "changed": bool(changes or (journey and journey.changed)),
            "journey_seconds": journey and journey.model_dump(),
            **layouts._asdict(),
            "compared": len(table),
            "confidence": options.confidence,
            "tracks": {"before": sizes[0], "after": sizes[1]},
            "changes": changes,
            "warnings": _warnings(timed),
        }
        result = DiffResult(verdict=" ".join(verdict(fields)), **fields, **sharing)
        run.log({"compared": result.compared, "changed": result.changed})
        result = run.finish(
            result, diff_report(result.model_dump(), table, spec, floor_plans, rule)
        )
    for sentence in verdict(fields):
        report_result(sentence)
    for change in changes[:MAX_PRINTED]:
        words = change_in_words(change, sharing)
        report_result("  {measure} {place}: {before} to {after}".format_map(words))
    report_finished_run(result)
    return result


def _read_periods(options: DiffOptions) -> list[TimedVisits]:
    """Read both periods. The later raw tracks are cleaned and cut as the earlier ones were."""
    # Here `before` is the earlier period, and not the time that ends one.
    given = {name: getattr(options, name) for name in SummaryOptions.model_fields}
    given["before"] = None
    reading = SummariseOptions(**given, min_tracks=options.min_tracks)
    if not are_raw_tracks(sources := options.inputs, reading):
        if options.zones_after:
            raise WayfoldError("`zones_after=` is for raw tracks, and these are visits. Drop it.")
        return [TimedVisits(visits) for visits in read_each_visits(sources, any_zones=True)]
    if options.zones_after and not options.zones:
        raise WayfoldError("Give `zones_after=` together with `zones=`, the earlier layout.")
    early = time_visits(sources[:1], reading, given_spec(sources, reading), on_site_clock=False)
    spec = None if options.zones_after else early.visits.spec
    reading = reading.model_copy(update={"zones": options.zones_after or options.zones})
    return [early, time_visits(sources[1:], reading, spec, on_site_clock=False)]


def _warnings(periods: list[TimedVisits]) -> list[str]:
    """Return warnings on how the periods were made."""
    (early, late), warnings = (period.visits.spec for period in periods), []
    if any(period.visits.noise for period in periods):
        warnings.append(
            "These are synthetic tracks of a private release, so the intervals are widened for its "
            "noise. They do not allow for all that synthetic tracks lose of real ones."
        )
    elif early and late and not early.cuts_trips_like(late):
        warnings.append(
            "The periods were cut into trips by different rules, which can pass for a change. "
            "Summarise one with `grid=` and the other's name."
        )
    if habits.DWELL not in periods[0].visits.features:
        warnings.append(f"The visits have no {habits.DWELL}, so dwell is not compared.")
    return warnings


def _compare_journeys(
    periods: list[TimedVisits], gate: Gate, confidence: float
) -> JourneyChange | None:
    """Return None if the journeys' lengths are unknown, or too few people stand for them."""
    before, after = (period.journey_seconds() for period in periods)
    period_of_row = np.repeat([0, 1], [len(period.visits.table) for period in periods])
    if before is None or after is None or not gate.allowed_items(period_of_row, 2).all():
        return None
    early, late = (np.log(seconds.clip(min=1e-6)) for seconds in (before, after))
    shift, margin = permutation.shift_between(early, late, confidence)
    noise = np.linalg.norm([period.visits.noise / len(period.visits.lengths) for period in periods])
    margin = float(np.hypot(margin, permutation.NOISE_DEVIATIONS * permutation.DWELL_NOISE * noise))
    change, low, high = np.expm1([shift, shift - margin, shift + margin]).tolist()
    return JourneyChange(
        before=np.median(before).round(6),
        after=np.median(after).round(6),
        change=change,
        low=low,
        high=high,
        changed=low > 0 or high < 0,
        is_rounded=any(map(dwell_warnings, periods)),
    )


class _LayoutChanges(NamedTuple):
    added: list[str]
    removed: list[str]
    reshaped: list[str]

    def unmatched(self) -> list[str]:
        """The cells that cannot be compared. Any change of zones also changes `ELSEWHERE`."""
        return [*self.added, *self.removed, ELSEWHERE] if any(self) else []


def _compare_layouts(periods: list[Visits], rule: StopRule) -> _LayoutChanges | None:
    """Match the two periods' zones by name. Return None unless both have a file of zones."""
    layouts: list[dict[str, set]] = [{}, {}]
    for period, outlines in zip(periods, layouts, strict=True):
        zones = period.spec and period.spec.places
        if not (isinstance(zones, Zones) and zones.kind == "zones" and zones.zones):
            return None
        names = group_names([zone.name for zone in zones.zones], rule.group)
        for name, zone, shape in zip(names, zones.zones, zones.shapes, strict=True):
            outlines.setdefault(name, set()).add((zone.floor, shape.normalize().wkt))
    early, late = layouts
    reshaped = [name for name in early.keys() & late.keys() if early[name] != late[name]]
    return _LayoutChanges(
        *map(sorted, (late.keys() - early.keys(), early.keys() - late.keys(), reshaped))
    )


def _layouts_in_use(periods: list[Visits], rule: StopRule, changes: list[dict]) -> _LayoutChanges:
    """List the named zones that one period alone uses, where that is beyond ordinary variation."""
    cells = [period.numbered_cells()[0].to_pylist() for period in periods]
    early, late = (set(group_names(names, rule.group)) for names in cells)
    changed = {cell_key(row["cell"]) for row in changes if row["measure"] == "reach"}
    zones = {name for name in changed if not parse_cell(name) and name != ELSEWHERE}
    return _LayoutChanges(sorted(zones - early), sorted(zones - late), [])


def _compare_cells(
    both: Visits,
    is_after: np.ndarray,
    noise: list[float],
    rule: StopRule,
    unmatched: list[str],
    gate: Gate,
    confidence: float,
    rng: np.random.Generator,
) -> pa.Table:
    """Compare each cell's reach and dwell over all its visits, and the flows between stops."""
    grouped, stops = group_cells(both, rule.group), find_stops(both, rule)
    names, cells = grouped.numbered_cells()
    rows, outcomes = np.flatnonzero(stops.begins()), np.full(len(cells), UNSEEN, np.int32)
    is_last = np.diff(both.tracks[rows], append=-1) != 0
    outcomes[rows] = np.where(is_last, len(names), np.roll(cells[rows], -1))
    sequences = Sequences.of_tracks(cells, np.zeros((len(cells), 0)), both.lengths, len(names))
    sequences = replace(sequences, outcomes=outcomes)

    log_dwell = both.table[habits.DWELL].to_numpy() if habits.DWELL in both.features else None
    measures = permutation.measures_of(sequences, log_dwell, gate)
    measures = measures.select(~np.isin(measures.cell, cells[is_skipped(grouped, unmatched)]))
    compared = permutation.find_changes(measures, is_after, confidence, rng)
    compared = permutation.with_release_noise(compared, noise)
    return _to_table(permutation.shared_changes(compared, sequences, is_after, gate), names)


def _to_table(changes: Changes, names: pa.Array) -> pa.Table:
    """Return a row for each measure, as in `ChangedMeasure`, the most significant first."""
    change, margin, is_dwell = changes.after - changes.before, changes.margin, changes.kind == DWELL
    is_cell = (changes.outcome >= 0) & (changes.outcome < len(names))
    columns = {"measure": pa.array(MEASURE_NAMES).take(changes.kind)}
    columns["cell"] = names.take(changes.cell)
    columns["next_cell"] = names.take(pa.array(changes.outcome, mask=~is_cell))
    for name, level in ("before", changes.before), ("after", changes.after):
        columns[name] = np.where(is_dwell, np.exp(level), level)
    for name, value in ("change", change), ("low", change - margin), ("high", change + margin):
        columns[name] = np.where(is_dwell, np.expm1(value.clip(max=50)), value.clip(-1, 1))
    columns |= {"changed": changes.changed, "tracks": changes.tracks.sum(axis=1)}
    return pa.table(columns).take(np.argsort(-np.abs(change) / margin, kind="stable"))
