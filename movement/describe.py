"""`wayfold describe`: a site in plain figures, by counting. It needs no fit and no Ray.

`site_tables.py` makes the tables, and `reports/describe.py` puts them into words.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.run import Record, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.ingest.site_clock import WEEKDAYS
from ..tracks.stages.tally import Tally
from ..tracks.stops import choose_stop_rule
from ..tracks.table_files import write_table
from ..tracks.timed_visits import TimedVisits, attribute_of_visits, dwell_warnings, time_visits
from ..tracks.visit_files import read_each_visits
from ..tracks.visits import Visits
from . import site_tables
from .options import DescribeOptions
from .reports.describe import SiteSection, describe_report, findings
from .reports.maps import read_floor_plans
from .sharing import GatedResult, nothing_to_share, restrict_if_personal
from .site_tables import SiteRows
from .summarise import are_raw_tracks, given_spec

MAX_GROUPS = 100
NO_VALUE = "(none)"


class JourneySeconds(Record):
    """The time from a track's start to its end. All are None if the visits have no dwell."""

    median: float | None
    p90: float | None
    """Nine in ten journeys are no longer."""
    mean: float | None


class TrackGroup(Record):
    """The tracks with one value of the column `by`."""

    value: str
    tracks: int
    journey_seconds: JourneySeconds


class DescribeResult(GatedResult):
    """What `describe` returns: the run's folder, and the contents of its `result.json`."""

    findings: list[str]
    """The main figures, in plain sentences."""
    tracks: int
    visits: int
    journey_seconds: JourneySeconds
    skip: list[str]
    """The cells that routes and flows pass over."""
    min_stay: float
    """They also pass over the visits that last no longer than this."""
    by: str | None
    """The column that splits the tracks."""
    groups: list[TrackGroup]
    """Its values that enough people have."""
    fixes: Tally | None
    """How many fixes were read and dropped, if that is known."""


@command(DescribeOptions)
def describe(options: DescribeOptions) -> DescribeResult:
    """Say how long people stay, when they come and which way they go, in the run folder `out`.

    Raw tracks are read as by `summarise`, but keep their exact times. Visits have no clock times,
    and their dwell may be rounded.

    Returns
    -------
    DescribeResult
        The `findings` and `journey_seconds`. Its folder has the report and the tables.

    Examples
    --------
    >>> import pandas as pd
    >>> from wayfold.envs.clinic import simulate_clinic
    >>> run = wayfold.describe(simulate_clinic(), by="pathway", group="HFA*", out="run")
    >>> [group.value for group in run.groups]
    ['glaucoma', 'retina', 'review']
    >>> pd.read_parquet(run.path / "cells.parquet").loc[0, ["pathway", "cell"]].tolist()
    ['glaucoma', 'waiting']
    """
    if not options.inputs:
        raise WayfoldError("There is nothing to describe. Name a file of tracks or of visits.")
    with new_run("describe", options) as run:
        timed = _read(options)
        visits, gate = timed.visits, timed.visits.gate(options.min_tracks)
        rule = choose_stop_rule(visits, options, for_report=True)
        plans = read_floor_plans(options, visits.spec, visits.numbered_cells()[0].to_pylist())
        sharing = restrict_if_personal(run, gate)

        rows = SiteRows.of(timed, rule, gate)
        days = site_tables.open_days(rows)
        whole = _section(None, rows, days, timed)
        if not len(whole.tables["cells"]):
            raise nothing_to_share("cell", gate)
        groups = [_section(*group, days, timed) for group in _split(rows, timed, options.by)]
        for name in whole.tables:
            table = _stacked(groups, name, options.by) if options.by else whole.tables[name]
            write_table(run.path / f"{name}.parquet", table)

        warnings = dwell_warnings(timed)
        if groups and (hidden := whole.tracks - sum(group.tracks for group in groups)):
            warnings.append(f"{hidden:,} tracks are in no group, as too few share their value.")
        result = DescribeResult(
            findings=findings(whole, groups, options.by, timed.clock),
            tracks=whole.tracks,
            visits=len(visits.table),
            journey_seconds=JourneySeconds(**whole.journey_seconds),
            skip=list(rule.skip),
            min_stay=rule.min_stay,
            by=options.by,
            groups=[TrackGroup(**group.summary()) for group in groups],
            fixes=visits.tally,
            warnings=warnings,
            **sharing,
        )
        run.log({"stage": "describe", "tracks": result.tracks})
        page = describe_report(result.model_dump(), whole, groups, rule, timed, plans)
        result = run.finish(result, page)
    for finding in result.findings:
        report_result(finding)
    report_finished_run(result)
    return result


def _read(options: DescribeOptions) -> TimedVisits:
    sources, by = options.inputs, options.by
    if are_raw_tracks(sources, options):
        return time_visits(sources, options, given_spec(sources, options), by=by)
    parts = read_each_visits(sources)
    visits = Visits.of_files(parts)
    if not by:
        return TimedVisits(visits)
    values = [attribute_of_visits(*pair, by) for pair in zip(sources, parts, strict=True)]
    return TimedVisits(visits, attribute=pa.concat_arrays(values))


def _section(
    value: str | None, rows: SiteRows, days: np.ndarray, timed: TimedVisits
) -> SiteSection:
    """Make all the tables of these tracks."""
    tables = {
        "cells": site_tables.cell_table(rows),
        "journeys": site_tables.journey_table(rows),
        "entries": site_tables.entry_table(rows),
        "flows": site_tables.flow_table(rows),
        "routes": site_tables.route_table(rows),
    }
    if timed.span is not None:
        tables["occupancy"] = site_tables.occupancy_table(rows, days, is_dated=timed.clock.is_dated)
    seconds = rows.journey[rows.is_first]
    levels = {
        "median": np.median(seconds),
        "p90": np.quantile(seconds, 0.9),
        "mean": seconds.mean(),
    }
    journey = {name: None if np.isnan(it) else round(it.item(), 6) for name, it in levels.items()}
    return SiteSection(value, rows.n_tracks, journey, tables)


def _split(rows: SiteRows, timed: TimedVisits, by: str | None) -> Iterator[tuple[str, SiteRows]]:
    """Yield each value of the attribute that enough people have, and its rows."""
    if timed.attribute is None:
        return
    encoded = pc.fill_null(timed.attribute, NO_VALUE).dictionary_encode()
    values, value_of_row = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()[rows.track]
    shown = np.flatnonzero(rows.gate.allowed_items(value_of_row, len(values)))
    if not len(shown):
        raise WayfoldError(
            f"No value of {by} is shared by {rows.gate.min_people} people. Give `by=` a column "
            "with fewer values, or add `min_tracks=1` for a run that you keep to yourself."
        )
    if len(shown) > MAX_GROUPS:
        raise WayfoldError(f"{by} has over {MAX_GROUPS} values. Give `by=` a column with fewer.")
    for number in sorted(shown, key=lambda number: _natural_order(values[number])):
        yield values[number], rows.select(value_of_row == number)


def _natural_order(value: str) -> tuple[int, list[Any]]:
    """Sort weekdays as the week goes, and "ward 2" before "ward 10"."""
    parts = re.split(r"([0-9]{1,18})", value.casefold())
    weekday = WEEKDAYS.index(value) if value in WEEKDAYS else len(WEEKDAYS)
    return weekday, [int(part) if i % 2 else part for i, part in enumerate(parts)]


def _stacked(groups: list[SiteSection], name: str, by: str) -> pa.Table:
    """Return the groups' tables as one, with their values in a last column named after `by`."""
    tables = [group.tables[name] for group in groups]
    column = f"by_{by}" if by in tables[0].column_names else by
    values = np.repeat(np.arange(len(groups)), list(map(len, tables)))
    labels = pa.array([group.value for group in groups]).take(values)
    return pa.concat_tables(tables).append_column(column, labels)
