"""The report of `wayfold release`. It is drawn from the released tables alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ...core.pages import new_figure, render
from ...tracks.visit_spec import VisitSpec
from ..pattern_words import duration
from .maps import CellMap, FloorPlans

MAX_ROWS = 300  # of each table


def release_report(
    result: Mapping[str, Any],
    tables: Mapping[str, pa.Table],
    spec: VisitSpec | None,
    plans: FloorPlans | None,
) -> str:
    """Return the page, given the fields of the run's result and its tables of counts."""
    cells = tables["cells"].to_pylist()
    usual = _usual_dwell(tables["dwell"], len(cells)) if "dwell" in tables else [""] * len(cells)
    cells = [row | {"dwell": words} for row, words in zip(cells, usual, strict=True)]
    odds = np.exp(result["epsilon"]) if result["epsilon"] < 30 else np.inf
    context = {
        "run": result,
        "odds": odds,
        "cells": sorted(cells, key=lambda row: -row["visits"])[:MAX_ROWS],
        "flows": tables["flows"][:MAX_ROWS].to_pylist(),
        "sizes": {name: len(table) for name, table in tables.items()},
        "noisy": {name: table["mostly_noise"].to_numpy().sum() for name, table in tables.items()},
        "map": spec and _visits_map(tables["cells"], spec, plans),
        "lengths": _lengths_figure(tables["lengths"]),
    }
    return render(__package__, "release.html", context)


def _usual_dwell(dwell: pa.Table, n_cells: int) -> list[str]:
    """Name the commonest length of each cell's visits, unless its count is mostly noise."""
    counts = dwell["visits"].to_numpy().reshape(n_cells, -1)
    words = []
    for row in dwell.take(counts.argmax(axis=1) + counts.shape[1] * np.arange(n_cells)).to_pylist():
        low, high = row["min_seconds"], row["max_seconds"]
        if row["mostly_noise"] or not (low or high):
            words.append("")
        elif low and high:
            words.append(f"{duration(low)} to {duration(high)}")
        else:
            words.append(f"over {duration(low)}" if low else f"under {duration(high)}")
    return words


def _visits_map(cells: pa.Table, spec: VisitSpec, plans: FloorPlans | None) -> Figure | None:
    visits = cells["visits"].to_numpy()
    values = np.where(cells["mostly_noise"].to_numpy(), np.nan, visits)
    cell_map = CellMap.of(cells["cell"].to_pylist(), visits + 1, spec, plans)
    if not cell_map or np.isnan(values[cell_map.cells]).all():
        return None
    figure, panels, shapes = cell_map.heat_map(values, Normalize(0, np.nanmax(values)))
    figure.colorbar(shapes, ax=list(panels.values()), label="visits", shrink=0.8)
    return figure


def _lengths_figure(lengths: pa.Table) -> Figure:
    """Draw the bins of length, without those at either end that are mostly noise."""
    clear = np.flatnonzero(~lengths["mostly_noise"].to_numpy())
    rows = (lengths[max(clear[0] - 3, 0) : clear[-1] + 4] if len(clear) else lengths).to_pylist()
    starts = np.array([row["min_visits"] for row in rows])
    widths = np.array([row["max_visits"] or row["min_visits"] for row in rows]) - starts + 1
    tracks, low, high = ([row[key] for row in rows] / widths for key in ("tracks", "low", "high"))
    colours = ["#c5ccd6" if row["mostly_noise"] else "#3b6ea5" for row in rows]
    figure, errors = new_figure(9, 3.2), [tracks - low, high - tracks]
    axes = figure.subplots()
    axes.bar(starts + (widths - 1) / 2, tracks, widths, yerr=errors, color=colours, ec="white")
    axes.locator_params("x", integer=True)
    axes.set(xlabel="visits in a track", ylabel="tracks")
    return figure
