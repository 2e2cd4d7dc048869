"""The HTML report of a fit, written for a reader who is not a statistician."""

from collections.abc import Mapping

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter
from numpy.typing import NDArray
from scipy import ndimage

from ...algorithms.phmm.forecasts import ForecastScores
from ...algorithms.phmm.habits import DWELL
from ...algorithms.phmm.patterns import Patterns
from ...algorithms.phmm.sampler import TRACED
from ...algorithms.phmm.sequences import Sequences
from ...algorithms.phmm.training import PhmmData, PhmmFit
from ...algorithms.privacy.gate import Gate
from ...core.pages import new_figure, render
from ...storage.run import RunResult
from ...tracks.stages.tally import CAUSES
from ...tracks.visits import Visits
from .maps import CellMap, FloorPlans
from .pattern_words import duration

MAX_LISTED_CELLS = 2000
MAX_LISTED_FLOWS = 15
MAX_ARROWS = 250
MIN_STABILITY = 0.6  # A pattern with less is marked as unstable.
PSEUDO_VISITS = 5  # added to each cell's total on a pattern's map, to tone down rare cells
TRACE_TITLES = {
    "log_fit": "fit to the features",
    "states": "patterns in use",
    "gamma": "tendency to add patterns",
    "alpha0": "similarity of the cells",
    "alpha_arrival": "similarity of the ways into a cell",
    "alpha1": "independence of the previous pattern",
}
_ROUND_SECONDS = (0.1, 0.3, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 7200, 36000, 172800)


def movement_report(
    result: RunResult, fitted: PhmmFit, visits: Visits, data: PhmmData, plans: FloorPlans | None
) -> str:
    """Render the page. Cells and flows that the gate does not allow are in no map and no table."""
    run = result.model_dump(by_alias=True, exclude_unset=True)
    sequences, names = data.sequences, data.cell_names
    is_shown = data.gate.allowed_items(sequences.cells, len(names))
    counts = np.bincount(sequences.cells, minlength=len(names)) * is_shown
    cell_map = CellMap.of(names, counts, visits.spec, plans) if visits.spec else None
    flows, seconds = _flows(sequences, data.gate, is_shown), None
    if DWELL in data.features:  # A cell's usual stay is the geometric mean of its dwells.
        log_dwell = sequences.features[:, data.features.index(DWELL)].clip(-25, 25)
        seconds = np.exp(ndimage.mean(log_dwell, sequences.cells, np.arange(sequences.n_cells)))
    patterns, paths, side = fitted.patterns, visits.paths, cell_map.side if cell_map else None
    mix = patterns.visits  # (cells, patterns)
    context = {
        "run": run,
        "spec": visits.spec,
        "causes": CAUSES,
        "min_stability": MIN_STABILITY,
        "trace_titles": TRACE_TITLES,
        "accuracy": fitted.scores and accuracy_figure(fitted.scores),
        "traces": trace_figure(fitted),
        "cards": [
            {
                **pattern,
                "map": cell_map and pattern_map(cell_map, mix[:, i] / (counts + PSEUDO_VISITS)),
                "top_cells": [names[cell] for cell in _largest(mix[:, i], 3)],
                "examples": None if paths is None else example_figure(paths, patterns, i, side),
            }
            for i, pattern in enumerate(run["patterns"])
        ],
        "flow_map": cell_map and flow_map(cell_map, counts, flows),
        "dwell_map": cell_map and seconds is not None and dwell_map(cell_map, seconds),
        "flows": [
            (names[source], names[target], count, count / counts[source])
            for source, target, count in flows[:MAX_LISTED_FLOWS]
        ],
        "cells": [
            {
                "name": names[cell],
                "visits": counts[cell],
                "stay": seconds is not None and duration(seconds[cell]),
                "mix": [(i + 1, mix[cell, i] / counts[cell]) for i in _largest(mix[cell], 6)],
            }
            for cell in _largest(counts, MAX_LISTED_CELLS)
        ],
    }
    return render(__package__, "movement.html", context)


def accuracy_figure(scores: Mapping[str, ForecastScores]) -> Figure:
    """Plot each model's top-1 accuracy and log loss against the horizon."""
    figure = new_figure()
    top1_axes, loss_axes = figure.subplots(1, 2)
    for i, (name, model_scores) in enumerate(scores.items()):
        horizons = np.arange(1, len(model_scores.top1) + 1)
        is_phmm = i == 0
        style: dict = {"linewidth": 2.5 if is_phmm else 1.2, "marker": "o" if is_phmm else "."}
        top1_axes.plot(horizons, model_scores.top1, label=name, **style)
        loss_axes.plot(horizons, model_scores.log_loss, **style)
    top1_axes.set(title="First guess right", ylim=(0, 1.02))
    top1_axes.yaxis.set_major_formatter(PercentFormatter(1))
    top1_axes.legend(frameon=False, ncols=2)
    loss_axes.set(title="Log loss (lower is better)", ylim=0)
    for axes in (top1_axes, loss_axes):
        axes.set(xlabel="visits ahead", xticks=horizons)
    return figure


def trace_figure(fitted: PhmmFit) -> Figure:
    """Plot each traced quantity against the sweep, with a line for each chain."""
    figure = new_figure(9, 4.6)
    sweeps = fitted.traces.shape[1]
    shown = np.arange(0, sweeps, max(1, sweeps // 1000))
    for i, axes in enumerate(figure.subplots(2, 3, sharex=True).flat):
        axes.plot(shown + 1, fitted.traces[:, shown, i].T, linewidth=0.7)
        axes.axvspan(0, fitted.warm_up, color="#eef1f5", zorder=0)
        axes.set_title(TRACE_TITLES[TRACED[i]], fontsize=10)
        axes.set(yscale="log" if i > 1 else "linear", xlabel="sweep" if i > 2 else "")
        axes.yaxis.set_minor_formatter(NullFormatter())
    return figure


def flow_map(cell_map: CellMap, visits: NDArray, flows: NDArray) -> Figure:
    """Map each cell's visits, with an arrow for each row (from, to, count) of `flows`."""
    figure, panels, shapes = cell_map.heat_map(visits, Normalize(0, 1.6 * visits.max()), "Blues")
    bar = figure.colorbar(shapes, ax=list(panels.values()), label="visits", shrink=0.8)
    bar.ax.set_ylim(0, visits.max())
    map_index = np.full(len(visits), -1)
    map_index[cell_map.cells] = np.arange(len(cell_map.cells))
    for source, target, count in flows[:MAX_ARROWS]:
        tail, head = map_index[source], map_index[target]
        if min(tail, head) < 0 or tail == head or cell_map.floors[tail] != cell_map.floors[head]:
            continue
        if axes := panels.get(cell_map.floors[tail]):
            start, step = cell_map.centres[tail], cell_map.centres[head] - cell_map.centres[tail]
            start = start + 0.1 * np.array([step[1], -step[0]])  # Opposite arrows lie side by side.
            size = np.sqrt(count / flows[0, 2])
            arrow = {"arrowstyle": "-|>", "color": "#a33b00", "shrinkA": 0, "shrinkB": 0}
            sized = {"linewidth": 3 * size, "mutation_scale": 3 + 9 * size, "alpha": 0.3 + size / 2}
            axes.annotate("", start + 0.8 * step, start + 0.2 * step, arrowprops=arrow | sized)
    return figure


def dwell_map(cell_map: CellMap, seconds: NDArray) -> Figure:
    """Map each cell's usual stay, on a logarithmic scale."""
    drawn = seconds[cell_map.cells]
    scale = LogNorm(drawn.min() / 1.2, drawn.max() * 1.2)
    figure, panels, shapes = cell_map.heat_map(seconds, scale)
    bar = figure.colorbar(shapes, ax=list(panels.values()), label="usual stay", shrink=0.8)
    bar.set_ticks([tick for tick in _ROUND_SECONDS if 0 <= scale(tick) <= 1] or [drawn.max()])
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda tick, _: duration(tick)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure


def pattern_map(cell_map: CellMap, shares: NDArray) -> Figure:
    """Map one pattern's share of each cell's visits."""
    figure, panels, shapes = cell_map.heat_map(shares, Normalize(0, shares.max() or 1), small=True)
    bar = figure.colorbar(shapes, ax=list(panels.values()), shrink=0.7, format=PercentFormatter(1))
    bar.ax.tick_params(labelsize=7)
    return figure


def example_figure(paths: NDArray, patterns: Patterns, pattern: int, side: float | None) -> Figure:
    """Draw the three visits of a pattern on which the most draws agree.

    `paths` is (visits, points, 2), in metres from the cell's corner.
    """
    paths = paths[_largest(patterns.agreement * (patterns.labels == pattern), 3)]
    figure = new_figure(2.6, 0.9)
    for i, axes in enumerate(figure.subplots(1, 3)):
        axes.set(xticks=[], yticks=[], visible=i < len(paths))
        axes.set_aspect("equal", adjustable="box" if side else "datalim")
        if side:
            axes.set(xlim=(0, side), ylim=(0, side))
        if i < len(paths):
            axes.plot(*paths[i].T, linewidth=1.2)
            axes.plot(*paths[i, 0], "o", color="C0", markersize=4, clip_on=False)
    return figure


def _flows(sequences: Sequences, gate: Gate, is_shown: NDArray) -> NDArray:
    """Return the moves that may be shown, as rows of from, to and count, the largest first."""
    size = sequences.n_cells + 1
    keys = sequences.cells.astype(np.int64) * size + sequences.outcomes
    between_shown = is_shown[sequences.cells] & np.append(is_shown, False)[sequences.outcomes]
    pairs, counts = np.unique(keys[between_shown & gate.allowed_rows(keys)], return_counts=True)
    return np.column_stack([*np.divmod(pairs, size), counts])[np.argsort(-counts, kind="stable")]


def _largest(values: NDArray, count: int) -> NDArray:
    """Return the indices of up to `count` positive values, the largest first."""
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]
