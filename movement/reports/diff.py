"""The report of `wayfold diff`."""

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

MOST_CHANGES = 500  # of one measure, in its table
MOST_ORDINARY = 10


def changes_report(
    figures: Mapping[str, Any],
    table: pa.Table,
    recipe: VisitSpec | None,
    backdrop: FloorPlans | None,
) -> str:
    rows, sections = table.to_pylist(), {}
    for measure in ("reach", "dwell", "flow"):
        if own := [row for row in rows if row["measure"] == measure]:
            changed = [row for row in own if row["changed"]]
            sections[measure] = {
                "compared": len(own),
                "count": len(changed),
                "changed": list(map(change_in_words, changed[:MOST_CHANGES])),
                "ordinary": list(map(change_in_words, own[len(changed) :][:MOST_ORDINARY])),
                "map": changed and measure != "flow" and recipe and _map(own, recipe, backdrop),
            }
    return render(__package__, "changes.html", {"run": figures, "sections": sections})


def change_in_words(row: Mapping[str, Any]) -> dict[str, str]:
    is_dwell = row["measure"] == "dwell"
    level, unit = (duration, "%") if is_dwell else ("{:.1%}".format, " points")
    change, low, high = (
        f"{100 * row[name]:+,.{0 if is_dwell else 1}f}" for name in ("change", "low", "high")
    )
    place = str(row["cell"])
    if row["measure"] == "flow":
        place += f" → {'(has left)' if row['next_cell'] is None else row['next_cell']}"
    return {
        "place": place,
        "what": f"{row['measure']} {place}",
        "before": level(row["before"]),
        "after": level(row["after"]),
        "change": change + unit,
        "interval": f"{low} to {high}",
    }


def _map(
    rows: list[dict[str, Any]], recipe: VisitSpec, backdrop: FloorPlans | None
) -> Figure | None:
    """Only the changes beyond ordinary variation have a colour."""
    cells, tracks = [row["cell"] for row in rows], np.array([row["tracks"] for row in rows])
    if not (plan := CellMap.of(cells, tracks, recipe, backdrop)):
        return None
    changes = np.array([row["change"] if row["changed"] else np.nan for row in rows])
    if np.isnan(changes[plan.cells]).all():
        return None
    is_dwell = rows[0]["measure"] == "dwell"
    values = np.log2(1 + changes) if is_dwell else 100 * changes
    scale = CenteredNorm(0, 1.2 * np.nanmax(np.abs(values)))
    figure, panels, shapes = plan.heat_map(values, scale, "RdBu_r")
    label = "change in dwell" if is_dwell else "change in reach, in points"
    words = FuncFormatter(lambda tick, _: f"{2**tick - 1:+.0%}" if is_dwell else f"{tick:+g}")
    figure.colorbar(shapes, ax=list(panels.values()), label=label, shrink=0.8, format=words)
    return figure
