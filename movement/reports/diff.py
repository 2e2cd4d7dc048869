"""The report of `wayfold diff`: for each kind of measure, a map and tables of its changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ...core.pages import render
from ...tracks.visit_spec import VisitSpec
from .maps import CellMap, FloorPlans
from .pattern_words import duration

MAX_CHANGED, MAX_UNCHANGED = 500, 10  # rows in the tables of one kind of measure


def diff_report(
    result: Mapping[str, Any], table: pa.Table, spec: VisitSpec | None, plans: FloorPlans | None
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
                "map": changed and measure != "flow" and spec and _change_map(rows, spec, plans),
            }
    return render(__package__, "diff.html", {"run": result, "sections": sections})


def change_in_words(row: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, str]:
    """Format a row of `changes.parquet`. In a run that hides, a level of 0 may be a hidden one."""
    is_dwell = row["measure"] == "dwell"
    format_level, unit = (duration, "%") if is_dwell else ("{:.1%}".format, " points")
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


def _change_map(rows: list[dict], spec: VisitSpec, plans: FloorPlans | None) -> Figure | None:
    """Draw the cells of one measure. Only changes beyond ordinary variation have a colour."""
    cells, tracks = [row["cell"] for row in rows], np.array([row["tracks"] for row in rows])
    changes = np.array([row["change"] if row["changed"] else np.nan for row in rows])
    cell_map = CellMap.of(cells, tracks, spec, plans)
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
