"""The report of a fit, for a reader who is no statistician."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..algorithms.gate import Gate
from ..algorithms.phmm.findings import Findings
from ..algorithms.phmm.patterns import Patterns
from ..algorithms.phmm.sequences import Sequences
from ..storage.plan_images import Backdrop
from ..tracks.tally import CAUSES
from ..tracks.visits import Visits
from . import movement_figures as draw
from .maps import FloorPlan
from .page import render
from .pattern_words import duration

MOST_CELLS = 2000  # in the table
MOST_FLOWS = 15
STABLE = 0.6
QUIET = 5  # visits added to each cell's total, so that a cell seen once does not glow


def movement_report(
    figures: Mapping[str, Any],
    findings: Findings,
    visits: Visits,
    sequences: Sequences,
    names: Sequence[object],
    gate: Gate,
    backdrop: Backdrop | None = None,
) -> str:
    """Cells and flows that `gate` does not allow are in no map and no table."""
    shown = gate.allowed(sequences.cells, len(names))
    counts = np.bincount(sequences.cells, minlength=len(names)) * shown
    plan = FloorPlan.of(names, counts, visits.recipe, backdrop) if visits.recipe else None
    flows, seconds = _flows(sequences, gate, shown), _usual_stays(sequences, visits.features)
    patterns, mix = findings.patterns, findings.patterns.visits
    context = {
        "run": figures,
        "recipe": visits.recipe,
        "causes": CAUSES,
        "stable": STABLE,
        "trace_titles": draw.TRACE_TITLES,
        "accuracy": findings.scores and draw.accuracy_figure(findings.scores),
        "traces": draw.trace_figure(findings),
        "cards": [
            {
                **pattern,
                "map": plan and draw.pattern_map(plan, mix[:, at] / (counts + QUIET)),
                "places": [names[cell] for cell in _largest(mix[:, at], 3)],
                "examples": _examples(visits, patterns, at, plan),
            }
            for at, pattern in enumerate(figures["patterns"])
        ],
        "flow_map": plan and draw.flow_map(plan, counts, flows),
        "dwell_map": plan and seconds is not None and draw.dwell_map(plan, seconds),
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
    return render("movement.html", context)


def _flows(sequences: Sequences, gate: Gate, shown: NDArray) -> NDArray:
    """Rows of from, to and count, the largest first."""
    size = sequences.n_cells + 1
    keys = sequences.cells.astype(np.int64) * size + sequences.outcomes
    between_shown = shown[sequences.cells] & np.append(shown, False)[sequences.outcomes]
    pairs, counts = np.unique(keys[between_shown & gate.allows(keys)], return_counts=True)
    return np.column_stack([*np.divmod(pairs, size), counts])[np.argsort(-counts, kind="stable")]


def _usual_stays(sequences: Sequences, features: list[str]) -> NDArray | None:
    """Each cell's geometric mean of seconds."""
    if "log_dwell" not in features:
        return None
    log_dwell = sequences.features[:, features.index("log_dwell")].clip(-25, 25)
    return np.exp(ndimage.mean(log_dwell, sequences.cells, np.arange(sequences.n_cells)))


def _examples(visits: Visits, patterns: Patterns, pattern: int, plan: FloorPlan | None) -> Any:
    if visits.paths is None:
        return None
    surest = _largest(patterns.certainty * (patterns.typical == pattern), 3)
    return draw.example_figure(visits.paths[surest], plan.side if plan else None)


def _largest(values: NDArray, most: int) -> NDArray:
    order = np.argsort(-values, kind="stable")[:most]
    return order[values[order] > 0]
