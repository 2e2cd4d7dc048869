"""The report of `wayfold describe`, and the findings in plain words with which it opens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...algorithms.cells import match_cells
from ...core.pages import render, time_span
from ...tracks.ingest.site_clock import WEEKDAYS, SiteClock
from ...tracks.ingest.sources import ELSEWHERE
from ...tracks.stages.tally import CAUSES
from ...tracks.stops import StopRule
from ...tracks.timed_visits import TimedVisits
from .maps import CellMap, FloorPlans

MAX_ROWS, MAX_GROUP_ROWS = 300, 30  # of a table of the whole site, and of one group
MAX_BUSY_CELLS = 6  # whose occupancy is shown
MAX_STOPS = 14  # of a route in a finding


class SiteSection(NamedTuple):
    """The figures of all the tracks, or of those with one `value` of an attribute."""

    value: str | None
    tracks: int
    journey_seconds: dict[str, float | None]
    tables: dict[str, pa.Table]

    def summary(self) -> dict[str, Any]:
        return {"value": self.value, "tracks": self.tracks, "journey_seconds": self.journey_seconds}


def findings(
    whole: SiteSection, groups: Sequence[SiteSection], by: str | None, clock: SiteClock
) -> list[str]:
    """Return a sentence for each question that the figures answer."""
    sentences = [*_how_long(whole, groups, by), *_where(whole), *_which_way(whole)]
    return sentences + list(_when(whole, clock) if clock.is_dated else ())


def _how_long(whole: SiteSection, groups: Sequence[SiteSection], by: str | None) -> Iterator[str]:
    median, p90 = whole.journey_seconds["median"], whole.journey_seconds["p90"]
    if median is None or p90 is None:
        yield f"There are {whole.tracks:,} journeys."
        return
    yield (
        f"The median journey takes {time_span(median)}, and one in ten of the "
        f"{whole.tracks:,} takes over {time_span(p90)}."
    )
    if len(groups) > 1:
        medians = sorted((group.journey_seconds["median"] or 0, group.value) for group in groups)
        (short, quickest), (long, slowest) = medians[0], medians[-1]
        yield (
            f"By {by}, the median journey runs from {time_span(short)} ({quickest}) to "
            f"{time_span(long)} ({slowest})."
        )


def _where(whole: SiteSection) -> Iterator[str]:
    cells = whole.tables["cells"]
    is_elsewhere = match_cells(list(map(str, cells["cell"].to_pylist())), ELSEWHERE)
    for top in cells.filter(~is_elsewhere)[:1].to_pylist():
        if top["time_share"] is None:
            yield f"The most visited place is {top['cell']}, in {top['reach']:.0%} of the journeys."
            continue
        yield (
            f"The place that takes most time is {top['cell']}, with {top['time_share']:.0%} of it "
            f"all. The median there is {time_span(top['median_seconds'])} a journey, and one in "
            f"ten spends over {time_span(top['p90_seconds'])}."
        )


def _which_way(whole: SiteSection) -> Iterator[str]:
    for top in whole.tables["routes"][:1].to_pylist():
        stops = [*map(str, top["route"][:MAX_STOPS]), *["…"] * (len(top["route"]) > MAX_STOPS)]
        route = " → ".join(stops) if len(stops) > 1 else f"a single stop, at {stops[0]}"
        yield f"The commonest route, of {top['share']:.0%} of the journeys, is {route}."
    flows = whole.tables["flows"]
    for top in flows.filter(pc.is_valid(flows["next_cell"]))[:1].to_pylist():
        yield (
            f"The commonest move is from {top['cell']} to {top['next_cell']}, which follows "
            f"{top['share']:.0%} of the stops there."
        )
    for top in whole.tables["entries"][:1].to_pylist():
        yield f"{top['share']:.0%} of journeys begin in {top['entry']} and end in {top['exit']}."


def _when(whole: SiteSection, clock: SiteClock) -> Iterator[str]:
    occupancy = whole.tables["occupancy"]
    site = occupancy.filter(pc.is_null(occupancy["cell"])).sort_by([("present", "descending")])
    slots, zone = site.to_pylist(), " UTC" if clock.is_utc else ""
    if usual := next((slot for slot in slots if not slot["weekday"]), None):
        sentence = (
            f"The busiest hour begins at {usual['hour']:02}:00{zone}, with {_present(usual)}."
        )
        if len({slot["weekday"] for slot in slots}) > 2:
            peak = next(slot for slot in slots if slot["weekday"])
            sentence += (
                f" The week's peak is on {peak['weekday']} at {peak['hour']:02}:00{zone}, "
                f"with {peak['present']:,.1f}."
            )
        yield sentence


def _present(slot: Mapping[str, Any]) -> str:
    return f"{slot['present']:,.1f} present on average"


def describe_report(
    result: Mapping[str, Any],
    whole: SiteSection,
    groups: Sequence[SiteSection],
    rule: StopRule,
    timed: TimedVisits,
    plans: FloorPlans | None,
) -> str:
    """Return the page, given the fields of the run's result."""
    context = {
        "run": result,
        "causes": CAUSES,
        "whole": _section_context(whole, MAX_ROWS),
        "groups": [_section_context(group, MAX_GROUP_ROWS) for group in groups],
        "passed_over": rule.in_words(),
        "clock": timed.clock,
        "time_map": _time_map(whole.tables["cells"], timed, rule, plans),
    }
    return render(__package__, "describe.html", context)


def _section_context(section: SiteSection, max_rows: int) -> dict[str, Any]:
    rows = {name: table[:max_rows].to_pylist() for name, table in section.tables.items()}
    return section.summary() | rows | {"occupancy": _occupancy_grids(section)}


def _occupancy_grids(section: SiteSection) -> dict[str, Any] | None:
    """Return the hours, and the site's and the busiest cells' rows of those present by hour."""
    if not (occupancy := section.tables.get("occupancy")):
        return None
    busiest = section.tables["cells"]["cell"][:MAX_BUSY_CELLS]
    is_shown = pc.or_(pc.is_null(occupancy["cell"]), pc.is_in(occupancy["cell"], busiest))
    by_hour: dict[tuple, dict[int, float]] = {}
    for slot in occupancy.filter(is_shown).to_pylist():
        by_hour.setdefault((slot["cell"], slot["weekday"]), {})[slot["hour"]] = slot["present"]
    site = {day or "All days": by_hour.get((None, day)) for day in (None, *WEEKDAYS)}
    cells = {cell: by_hour.get((cell, None)) for cell in busiest.to_pylist()}
    if len(hours := site["All days"] or {}) < 2:
        return None
    grids = [{label: row for label, row in grid.items() if row} for grid in (site, cells)]
    peaks = [max((max(row.values()) for row in grid.values()), default=0) or 1 for grid in grids]
    shown_hours = range(min(hours), max(hours) + 1)
    return {"hours": shown_hours, "grids": list(zip(grids, peaks, strict=True))}


def _time_map(
    cells: pa.Table, timed: TimedVisits, rule: StopRule, plans: FloorPlans | None
) -> Figure | None:
    """Map each cell's share of the time or, if the visits have no dwell, its reach."""
    spec, tracks, labels = timed.visits.spec, cells["tracks"].to_numpy(), cells["cell"].to_pylist()
    if not (cell_map := spec and CellMap.of(labels, tracks, spec, plans, rule.group)):
        return None
    has_time = not cells["time_share"].null_count
    shares = cells["time_share" if has_time else "reach"].to_numpy()
    scale = PowerNorm(0.5, 0, np.max(shares[cell_map.cells]))
    figure, panels, shapes = cell_map.heat_map(shares, scale)
    label = "share of all the time" if has_time else "share of the journeys"
    axes, ticks = list(panels.values()), PercentFormatter(1)
    figure.colorbar(shapes, ax=axes, label=label, shrink=0.8, format=ticks)
    return figure
