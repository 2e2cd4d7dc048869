"""The report of a fit, for a reader who is no statistician."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter
from numpy.typing import NDArray
from scipy import ndimage

from ...algorithms.phmm.evaluation import FitEvaluation
from ...algorithms.phmm.forecasts import Scores
from ...algorithms.phmm.patterns import Patterns
from ...algorithms.phmm.sampler import TRACED
from ...algorithms.phmm.sequences import Sequences
from ...algorithms.privacy.gate import Gate
from ...core.pages import new_figure, render
from ...tracks.stages.tally import CAUSES
from ...tracks.visits import Visits
from .maps import CellMap, FloorPlans
from .pattern_words import duration

# The figures of a fit's report.

MOST_ARROWS = 250
TRACE_TITLES = {
    "log_fit": "fit to the features",
    "states": "patterns in use",
    "gamma": "readiness for new patterns",
    "alpha0": "likeness of the cells",
    "alpha_arrival": "likeness of the ways in",
    "alpha1": "freedom from the pattern before",
}
_ROUND_SECONDS = (0.1, 0.3, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 7200, 36000, 172800)


def accuracy_figure(scores: Mapping[str, Scores]) -> Figure:
    figure = new_figure()
    right, surprise = figure.subplots(1, 2)
    for at, (name, found) in enumerate(scores.items()):
        horizons = np.arange(1, len(found.top1) + 1)
        style: dict = {"linewidth": 1.2, "marker": "."} if at else {"linewidth": 2.5, "marker": "o"}
        right.plot(horizons, found.top1, label=name, **style)
        surprise.plot(horizons, found.log_loss, **style)
    right.set(title="First guess right", ylim=(0, 1.02))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    right.legend(frameon=False, ncols=2)
    surprise.set(title="Log loss (lower is better)", ylim=0)
    for axes in (right, surprise):
        axes.set(xlabel="visits ahead", xticks=horizons)
    return figure


def trace_figure(findings: FitEvaluation) -> Figure:
    figure = new_figure(9, 4.6)
    sweeps = findings.traces.shape[1]
    shown = np.arange(0, sweeps, max(1, sweeps // 1000))
    for at, axes in enumerate(figure.subplots(2, 3, sharex=True).flat):
        axes.plot(shown + 1, findings.traces[:, shown, at].T, linewidth=0.7)
        axes.axvspan(0, findings.warm_up, color="#eef1f5", zorder=0)
        axes.set_title(TRACE_TITLES[TRACED[at]], fontsize=10)
        axes.set(yscale="log" if at > 1 else "linear", xlabel="sweep" if at > 2 else "")
        axes.yaxis.set_minor_formatter(NullFormatter())
    return figure


def flow_map(plan: CellMap, visits: NDArray, flows: NDArray) -> Figure:
    """`flows` has rows of from, to and count, the largest first."""
    figure, panels, shapes = plan.heat_map(visits, Normalize(0, 1.6 * visits.max()), "Blues")
    bar = figure.colorbar(shapes, ax=list(panels.values()), label="visits", shrink=0.8)
    bar.ax.set_ylim(0, visits.max())
    drawn = np.full(len(visits), -1)
    drawn[plan.cells] = np.arange(len(plan.cells))
    for source, target, count in flows[:MOST_ARROWS]:
        one, other = drawn[source], drawn[target]
        if min(one, other) < 0 or one == other or plan.floors[one] != plan.floors[other]:
            continue
        if axes := panels.get(plan.floors[one]):
            start, step = plan.centres[one], plan.centres[other] - plan.centres[one]
            start = start + 0.1 * np.array([step[1], -step[0]])  # each way keeps to its right
            size = np.sqrt(count / flows[0, 2])
            arrow = {"arrowstyle": "-|>", "color": "#a33b00", "shrinkA": 0, "shrinkB": 0}
            sized = {"linewidth": 3 * size, "mutation_scale": 3 + 9 * size, "alpha": 0.3 + size / 2}
            axes.annotate("", start + 0.8 * step, start + 0.2 * step, arrowprops=arrow | sized)
    return figure


def dwell_map(plan: CellMap, seconds: NDArray) -> Figure:
    drawn = seconds[plan.cells]
    scale = LogNorm(drawn.min() / 1.2, drawn.max() * 1.2)
    figure, panels, shapes = plan.heat_map(seconds, scale)
    bar = figure.colorbar(shapes, ax=list(panels.values()), label="usual stay", shrink=0.8)
    bar.set_ticks([tick for tick in _ROUND_SECONDS if 0 <= scale(tick) <= 1] or [drawn.max()])
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda tick, _: duration(tick)))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return figure


def pattern_map(plan: CellMap, shares: NDArray) -> Figure:
    figure, panels, shapes = plan.heat_map(shares, Normalize(0, shares.max() or 1), small=True)
    bar = figure.colorbar(shapes, ax=list(panels.values()), shrink=0.7, format=PercentFormatter(1))
    bar.ax.tick_params(labelsize=7)
    return figure


def example_figure(paths: NDArray, side: float | None) -> Figure:
    """`paths` is (examples, points, 2), in metres from the cell's corner."""
    figure = new_figure(2.6, 0.9)
    for at, axes in enumerate(figure.subplots(1, 3)):
        axes.set(xticks=[], yticks=[], visible=at < len(paths))
        axes.set_aspect("equal", adjustable="box" if side else "datalim")
        if side:
            axes.set(xlim=(0, side), ylim=(0, side))
        if at < len(paths):
            axes.plot(*paths[at].T, linewidth=1.2)
            axes.plot(*paths[at, 0], "o", color="C0", markersize=4, clip_on=False)
    return figure


MOST_CELLS = 2000  # in the table
MOST_FLOWS = 15
STABLE = 0.6
QUIET = 5  # visits added to each cell's total, so that a cell seen once does not glow


def movement_report(
    figures: Mapping[str, Any],
    findings: FitEvaluation,
    visits: Visits,
    sequences: Sequences,
    names: Sequence[object],
    gate: Gate,
    backdrop: FloorPlans | None = None,
) -> str:
    """Cells and flows that `gate` does not allow are in no map and no table."""
    shown = gate.allowed_items(sequences.cells, len(names))
    counts = np.bincount(sequences.cells, minlength=len(names)) * shown
    plan = CellMap.of(names, counts, visits.spec, backdrop) if visits.spec else None
    flows, seconds = _flows(sequences, gate, shown), _usual_stays(sequences, visits.features)
    patterns, mix = findings.patterns, findings.patterns.visits
    context = {
        "run": figures,
        "recipe": visits.spec,
        "causes": CAUSES,
        "stable": STABLE,
        "trace_titles": TRACE_TITLES,
        "accuracy": findings.scores and accuracy_figure(findings.scores),
        "traces": trace_figure(findings),
        "cards": [
            {
                **pattern,
                "map": plan and pattern_map(plan, mix[:, at] / (counts + QUIET)),
                "places": [names[cell] for cell in _largest(mix[:, at], 3)],
                "examples": _examples(visits, patterns, at, plan),
            }
            for at, pattern in enumerate(figures["patterns"])
        ],
        "flow_map": plan and flow_map(plan, counts, flows),
        "dwell_map": plan and seconds is not None and dwell_map(plan, seconds),
        "flows": [
            (names[source], names[target], count, count / counts[source])
            for source, target, count in flows[:MOST_FLOWS]
        ],
        "cells": [
            {
                "name": names[cell],
                "visits": counts[cell],
                "stay": seconds is not None and duration(seconds[cell]),
                "mix": [(at + 1, mix[cell, at] / counts[cell]) for at in _largest(mix[cell], 6)],
            }
            for cell in _largest(counts, MOST_CELLS)
        ],
    }
    return render(__package__, "movement.html", context)


def _flows(sequences: Sequences, gate: Gate, shown: NDArray) -> NDArray:
    """Rows of from, to and count, the largest first."""
    size = sequences.n_cells + 1
    keys = sequences.cells.astype(np.int64) * size + sequences.outcomes
    between_shown = shown[sequences.cells] & np.append(shown, False)[sequences.outcomes]
    pairs, counts = np.unique(keys[between_shown & gate.allowed_rows(keys)], return_counts=True)
    return np.column_stack([*np.divmod(pairs, size), counts])[np.argsort(-counts, kind="stable")]


def _usual_stays(sequences: Sequences, features: list[str]) -> NDArray | None:
    """Each cell's geometric mean of seconds."""
    if "log_dwell" not in features:
        return None
    log_dwell = sequences.features[:, features.index("log_dwell")].clip(-25, 25)
    return np.exp(ndimage.mean(log_dwell, sequences.cells, np.arange(sequences.n_cells)))


def _examples(visits: Visits, patterns: Patterns, pattern: int, plan: CellMap | None) -> Any:
    if visits.paths is None:
        return None
    surest = _largest(patterns.certainty * (patterns.typical == pattern), 3)
    return example_figure(visits.paths[surest], plan.side if plan else None)


def _largest(values: NDArray, most: int) -> NDArray:
    order = np.argsort(-values, kind="stable")[:most]
    return order[values[order] > 0]
