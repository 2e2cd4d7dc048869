"""A task machine as a drawing: tasks on a ring, and switches as arrows between them."""

import textwrap

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from ..algorithms.control.task_machine import TaskMachine
from .page import new_figure

MAX_TASKS, MAX_LABELS = 16, 10


def machine_plot(machine: TaskMachine) -> Figure | None:
    """An arrow's colour says what triggers it. None if the drawing would be too crowded."""
    openings = sum(switch.source is None for switch in machine.switches)
    named = [one for one in machine.switches if one.source is not None or openings > 1]
    labels = [*dict.fromkeys(switch.label for switch in named)]
    if machine.tasks > MAX_TASKS or not 0 < len(labels) <= MAX_LABELS:
        return None
    colours = dict(zip(labels, map(colormaps["tab10"], range(MAX_LABELS)), strict=False))
    points = _ring(machine)

    figure = new_figure(7.5, 2.4 if machine.tasks < 6 else 4.2)
    axes = figure.subplots()
    axes.set(xlim=(-1.9, 1.2), ylim=(-1.2, 1.2))
    axes.set_axis_off()
    circle = {"boxstyle": "circle,pad=0.5", "facecolor": "#e3edf9", "edgecolor": "#2b5c9b"}
    for task, (x, y) in points.items():
        text, box = ("reset", None) if task is None else (str(task), circle)
        axes.text(x, y, text, ha="center", va="center", bbox=box, zorder=3)
    for switch in machine.switches:
        arrow = FancyArrowPatch(
            points[switch.source],
            points[switch.target],
            connectionstyle=f"arc3,rad={-0.12 * (switch in named)}",
            arrowstyle="-|>",
            mutation_scale=14,
            linewidth=1.5,
            shrinkA=18,
            shrinkB=15,
            color=colours[switch.label] if switch in named else "#566173",
        )
        axes.add_patch(arrow)
    keys = [Line2D([], [], color=colour) for colour in colours.values()]
    texts = [textwrap.fill(label, 32) for label in labels]
    figure.legend(keys, texts, loc="outside right center", title="On", frameon=False)
    return figure


def _ring(machine: TaskMachine) -> dict[int | None, tuple[float, float]]:
    """In the order in which walks meet them, so that a chain or a cycle has no crossing."""
    order: list[int | None] = [None]
    for task in order:
        targets = [switch.target for switch in machine.switches if switch.source == task]
        order += [target for target in targets if target not in order]
    ring = [*order[1:], *(task for task in range(machine.tasks) if task not in order)]
    turns = np.pi - 2 * np.pi * np.arange(machine.tasks) / machine.tasks
    return {
        None: (-1.7, 0.0),
        **dict(zip(ring, zip(np.cos(turns), np.sin(turns), strict=True), strict=True)),
    }
