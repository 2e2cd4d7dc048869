"""The report of `wayfold diff`: for each kind of measure, a map and tables of its changes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ...core.pages import render, time_span
from ...tracks.stops import StopRule
from ...tracks.visit_spec import VisitSpec
from .maps import CellMap, FloorPlans

MAX_CHANGED, MAX_UNCHANGED = 500, 10  # rows in the tables of one kind of measure
MAX_LISTED = 12  # zones in a sentence


def verdict(result: Mapping[str, Any]) -> Iterator[str]:
    """Yield the findings, given the fields of the run's result. Whole journeys come first."""
    if journey := result["journey_seconds"]:
        yield _journey_in_words(journey)
    for key in ("added", "removed", "reshaped"):
        if names := result[key]:
            more = [f"and {len(names) - MAX_LISTED:,} more"] * (len(names) > MAX_LISTED)
            yield f"Zones {key}: {', '.join([*names[:MAX_LISTED], *more])}."
    n_changed = len(result["changes"])
    yield (
        f"{n_changed:,} of {result['compared']:,} measures changed. "
        f"{'The rest' if n_changed else 'All'} are within ordinary variation."
    )


def _journey_in_words(journey: Mapping[str, Any]) -> str:
    before, after = time_span(journey["before"]), time_span(journey["after"])
    change, low, high = (journey[name] for name in ("change", "low", "high"))
    median = "The median journey" + ", by rounded dwell," * journey["is_rounded"]
    if not journey["changed"]:
        interval = f"{low:+.0%} to {high:+.0%}"
        return f"{median} took {before} and then {after}, which is no clear change ({interval})."
    moved = "fell" if journey["after"] < journey["before"] else "rose"
    moved = "went" if before == after else moved
    least, most = sorted([abs(low), abs(high)])
    return (
        f"{median} {moved} from {before} to {after}. Journeys are {abs(change):.0%} "
        f"{'shorter' if change < 0 else 'longer'} (between {least:.0%} and {most:.0%})."
    )


def diff_report(
    result: Mapping[str, Any],
    table: pa.Table,
    spec: VisitSpec | None,
    plans: FloorPlans | None,
    rule: StopRule,
) -> str:
    """Return the page, given the fields of the run's result and the table of every measure."""
    all_rows, sections = table.to_pylist(), {}
    for measure in ("reach", "dwell", "flow"):
        if rows := [row for row in all_rows if row["measure"] == measure]:
            changed = [row for row in rows if row["changed"]]
            unchanged = [row for row in rows if not row["changed"]]
            sections[measure] = {
                "compared": len(rows),
                "count": len(changed),
                "changed": [change_in_words(row, result) for row in changed[:MAX_CHANGED]],
                "ordinary": [change_in_words(row, result) for row in unchanged[:MAX_UNCHANGED]],
                "map": measure != "flow" and spec and _change_map(rows, spec, plans, rule),
            }
    context = {"run": result, "verdict": list(verdict(result)), "sections": sections}
    return render(__package__, "diff.html", context | {"passed_over": rule.in_words()})


def change_in_words(row: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, str]:
    """Format a row of `changes.parquet`. In a run that hides, a level of 0 may be a hidden one."""
    is_dwell = row["measure"] == "dwell"
    format_level, unit = (time_span, "%") if is_dwell else ("{:.1%}".format, " points")
    change, low, high = (
        f"{100 * row[name]:+,.{0 if is_dwell else 1}f}" for name in ("change", "low", "high")
    )
    zero = f"under {result['min_tracks']} people" if result["hides"] else "0.0%"
    place = str(row["cell"])
    if row["measure"] == "flow":
        place += f" → {'(has left)' if row['next_cell'] is None else row['next_cell']}"
    return {
        "measure": row["measure"],
        "place": place,
        "before": format_level(row["before"]) if row["before"] else zero,
        "after": format_level(row["after"]) if row["after"] else zero,
        "change": change + unit,
        "interval": f"{low} to {high}{unit}",
    }


def _change_map(
    rows: list[dict], spec: VisitSpec, plans: FloorPlans | None, rule: StopRule
) -> Figure | None:
    """Draw the cells of one measure. Only changes beyond ordinary variation have a colour."""
    cells, tracks = [row["cell"] for row in rows], np.array([row["tracks"] for row in rows])
    changes = np.array([row["change"] if row["changed"] else np.nan for row in rows])
    cell_map = CellMap.of(cells, tracks, spec, plans, rule.group)
    if not cell_map or np.isnan(changes[cell_map.cells]).all():
        return None
    is_dwell = rows[0]["measure"] == "dwell"
    values = np.log2(1 + changes) if is_dwell else 100 * changes
    scale = CenteredNorm(0, 1.2 * np.nanmax(np.abs(values)))
    figure, panels, shapes = cell_map.heat_map(values, scale, "RdBu_r")
    label = "change in dwell" if is_dwell else "change in reach, in points"
    ticks = FuncFormatter(lambda tick, _: f"{2**tick - 1:+.0%}" if is_dwell else f"{tick:+g}")
    figure.colorbar(shapes, ax=list(panels.values()), label=label, shrink=0.8, format=ticks)
    return figure
