"""The HTML report of a fit, written for a reader who is not a statistician."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter
from numpy.typing import NDArray
from scipy import ndimage

from ...algorithms.phmm.forecasts import ForecastScores
from ...algorithms.phmm.habits import DWELL
from ...algorithms.phmm.patterns import Patterns
from ...algorithms.phmm.sampler import TRACED
from ...algorithms.phmm.training import PhmmData, PhmmFit
from ...core.pages import new_figure, render
from ...tracks.stages.tally import CAUSES
from ...tracks.stops import StopRule
from ...tracks.visits import Visits
from ..fit_result import MIN_STABILITY, FitResult, are_patterns_unsure
from ..journey_routes import JourneyRoute, count_moves
from ..pattern_words import duration
from .maps import CellMap, FloorPlans

MAX_LISTED_CELLS = 2000
MAX_LISTED_FLOWS = 15
MAX_ARROWS = 250
MIN_ARROW_SHARE = 0.15  # of the commonest move of a journey type, for another to be drawn
JOURNEY_MAP_SCALE = 1.5
PSEUDO_VISITS = 5  # added to each cell's total on a pattern's map, to tone down rare cells
TRACE_TITLES = {"log_fit": "How well the visits are explained", "states": "Hidden states in use"}
_ROUND_SECONDS = (0.1, 0.3, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 7200, 36000, 172800)


def movement_report(
    result: FitResult,
    fitted: PhmmFit,
    routes: Sequence[JourneyRoute],
    visits: Visits,
    data: PhmmData,
    rules: tuple[StopRule | None, StopRule],
    plans: FloorPlans | None,
) -> str:
    """Render the page. Cells and flows that the gate does not allow are in no map and no table.

    The `rules` say what the model passed over, and what else the routes and flows do.
    """
    run = result.model_dump(by_alias=True, exclude_unset=True)
    sequences, names, (model_rule, report_rule) = data.sequences, data.cell_names, rules
    is_shown = data.gate.allowed_items(sequences.cells, len(names))
    counts = np.bincount(sequences.cells, minlength=len(names)) * is_shown
    groups = model_rule.group if model_rule else ()
    cell_map = CellMap.of(names, counts, visits.spec, plans, groups) if visits.spec else None
    patterns, paths, side = fitted.patterns, visits.paths, cell_map.side if cell_map else None
    flows, seconds = count_moves(data, data.is_stop), None
    arrows = count_moves(data, np.ones(len(sequences), bool)) if side else flows
    stops = _count_stops(data)
    if DWELL in data.features:  # A cell's usual stay is the geometric mean of its dwells.
        log_dwell = sequences.features[:, data.features.index(DWELL)].clip(-25, 25)
        seconds = np.exp(ndimage.mean(log_dwell, sequences.cells, np.arange(sequences.n_cells)))
    mix = patterns.visits  # (cells, patterns)
    scores = {name: model.scores for name, model in fitted.scores.items()}
    context = {
        "run": run,
        "spec": visits.spec,
        "causes": CAUSES,
        "min_stability": MIN_STABILITY,
        "model_passes_over": model_rule and model_rule.in_words(),
        "report_passes_over": report_rule.in_words(),
        "accuracy": scores and accuracy_figure(scores),
        "traces": are_patterns_unsure(fitted) and trace_figure(fitted),
        "journeys": [
            {
                **journey,
                "map": cell_map and journey_map(cell_map, route),
                "mix": _pattern_mix(data, fitted, i),
            }
            for i, (journey, route) in enumerate(zip(run["journeys"], routes, strict=True))
        ],
        "cards": [
            {
                **pattern,
                "map": cell_map and pattern_map(cell_map, mix[:, i] / (counts + PSEUDO_VISITS)),
                "top_cells": [names[cell] for cell in _largest(mix[:, i], 3)],
                "examples": None if paths is None else example_figure(paths, patterns, i, side),
            }
            for i, pattern in enumerate(run["patterns"])
        ],
        "flow_map": cell_map and flow_map(cell_map, counts, arrows),
        "dwell_map": cell_map and seconds is not None and dwell_map(cell_map, seconds),
        "flows": [
            (names[source], names[target], count, count / stops[source])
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
    """Plot how well each chain fits, and how many states it uses, against the sweep."""
    figure, sweeps = new_figure(9, 2.6), fitted.traces.shape[1]
    shown = np.arange(0, sweeps, max(1, sweeps // 1000))
    for axes, (name, title) in zip(figure.subplots(1, 2), TRACE_TITLES.items(), strict=True):
        axes.plot(shown + 1, fitted.traces[:, shown, TRACED.index(name)].T, linewidth=0.7)
        axes.axvspan(0, fitted.warm_up, color="#eef1f5", zorder=0)
        axes.set(title=title, xlabel="sweep")
    return figure


def journey_map(cell_map: CellMap, route: JourneyRoute) -> Figure:
    """Map where one type's tracks go, with their usual moves and the stops of their route."""
    figure, panels, _ = cell_map.heat_map(route.reach, Normalize(0, 1.8), "Blues", small=True)
    figure.set_size_inches(JOURNEY_MAP_SCALE * figure.get_size_inches())
    is_usual = route.moves[:, 2] >= MIN_ARROW_SHARE * route.moves[:, 2].max(initial=0)
    _draw_arrows(cell_map, panels, route.moves[is_usual][: MAX_ARROWS // 3], width=2)
    numbers: dict[int, list[str]] = {}
    for number, cell in enumerate(route.cells, start=1):
        numbers.setdefault(cell, []).append(str(number))
    badge = {"boxstyle": "round,pad=0.2", "facecolor": "white", "linewidth": 0.6}
    for cell, centre, floor in zip(cell_map.cells, cell_map.centres, cell_map.floors, strict=True):
        if cell in numbers and floor in panels:
            text = ",".join(numbers.pop(cell))
            panels[floor].annotate(text, centre, fontsize=7, ha="center", va="center", bbox=badge)
    return figure


def flow_map(cell_map: CellMap, visits: NDArray, flows: NDArray) -> Figure:
    """Map each cell's visits, with an arrow for each row (from, to, count) of `flows`."""
    figure, panels, shapes = cell_map.heat_map(visits, Normalize(0, 1.6 * visits.max()), "Blues")
    bar = figure.colorbar(shapes, ax=list(panels.values()), label="visits", shrink=0.8)
    bar.ax.set_ylim(0, visits.max())
    _draw_arrows(cell_map, panels, flows[:MAX_ARROWS], width=3)
    return figure


def _draw_arrows(cell_map: CellMap, panels: dict[str, Axes], flows: NDArray, width: float) -> None:
    map_index = {cell: index for index, cell in enumerate(cell_map.cells)}
    for source, target, count in flows:
        tail, head = map_index.get(source, -1), map_index.get(target, -1)
        if min(tail, head) < 0 or tail == head or cell_map.floors[tail] != cell_map.floors[head]:
            continue
        if axes := panels.get(cell_map.floors[tail]):
            start, step = cell_map.centres[tail], cell_map.centres[head] - cell_map.centres[tail]
            start = start + 0.1 * np.array([step[1], -step[0]])  # Opposite arrows lie side by side.
            size = np.sqrt(count / flows[0, 2])
            style: dict = {"arrowstyle": "-|>", "color": "#a33b00", "shrinkA": 0, "shrinkB": 0}
            style |= {"linewidth": width * size, "mutation_scale": 3 + 3 * width * size}
            style |= {"alpha": 0.3 + size / 2, "zorder": 2, "in_layout": False}
            axes.add_artist(FancyArrowPatch(start + 0.2 * step, start + 0.8 * step, **style))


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
    bar = figure.colorbar(shapes, ax=list(panels.values()), shrink=0.7, fraction=0.2)
    bar.formatter = FuncFormatter(lambda share, _: f"{100 * share:g}%")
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


def _count_stops(data: PhmmData) -> NDArray:
    """Return each cell's number of stops. Two with only passing visits between are one."""
    rows, sequences = np.flatnonzero(data.is_stop), data.sequences
    pairs = sequences.tracks[rows] * sequences.n_cells + sequences.cells[rows]
    is_new = (np.diff(pairs, prepend=-1) != 0) | (np.diff(rows, prepend=-1) == 1)
    return np.bincount(sequences.cells[rows[is_new]], minlength=sequences.n_cells)


def _pattern_mix(data: PhmmData, fitted: PhmmFit, journey: int) -> list[tuple[int, float]]:
    """Return the number and the share of the commonest patterns of one journey type's visits."""
    is_own = (fitted.journeys.labels == journey)[data.sequences.tracks]
    labels, size = fitted.patterns.labels[is_own], len(fitted.patterns.shares)
    shares = np.bincount(labels, minlength=size) / len(labels)
    shares *= data.gate.select(is_own).allowed_items(labels, size)
    return [(pattern + 1, float(shares[pattern])) for pattern in np.sort(_largest(shares, 12))]


def _largest(values: NDArray, count: int) -> NDArray:
    """Return the indices of up to `count` positive values, the largest first."""
    order = np.argsort(-values, kind="stable")[:count]
    return order[values[order] > 0]
