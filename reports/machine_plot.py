"""A task machine as a drawing: tasks on a ring, and switches as arrows between them."""

import textwrap

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from ..algorithms.control.task_machine import TaskMachine
from .page import new_figure

MAX_TASKS, MAX_SWITCHES = 16, 40
_BEND = 0.14


def machine_plot(machine: TaskMachine) -> Figure | None:
    """None if it would be too crowded to read."""
    if machine.tasks > MAX_TASKS or not 0 < len(machine.switches) <= MAX_SWITCHES:
        return None
    # In the order in which a walk meets them, so that a chain or a cycle has no crossing.
    order: list[int | None] = [None]
    for task in order:
        order += [
            one.target for one in machine.switches if one.source == task and one.target not in order
        ]
    ring = [*order[1:], *(task for task in range(machine.tasks) if task not in order)]
    turns = np.pi - 2 * np.pi * np.arange(machine.tasks) / machine.tasks
    points = dict(zip(ring, np.column_stack([1.7 * np.cos(turns), np.sin(turns)]), strict=True))
    points[None] = np.array([-2.7, 0.0])

    figure = new_figure(7.5, 2.6 if machine.tasks < 5 else 3.6 if machine.tasks < 8 else 5.5)
    axes = figure.subplots()
    axes.set(xlim=(-2.9, 2.2), ylim=(-1.25, 1.25))
    axes.set_axis_off()
    for task, point in points.items():
        circle = {"boxstyle": "circle,pad=0.5", "facecolor": "#e3edf9", "edgecolor": "#2b5c9b"}
        text, box = ("reset", None) if task is None else (str(task), circle)
        axes.text(point[0], point[1], text, ha="center", va="center", bbox=box, zorder=3)
    for switch in machine.switches:
        start, end = points[switch.source], points[switch.target]
        is_only_start = (
            switch.source is None and sum(one.source is None for one in machine.switches) == 1
        )
        bend = 0 if is_only_start else _BEND
        arrow = FancyArrowPatch(
            start,
            end,
            connectionstyle=f"arc3,rad={bend}",
            arrowstyle="-|>",
            mutation_scale=14,
            shrinkA=18,
            shrinkB=15,
            color="#566173",
        )
        axes.add_patch(arrow)
        if not is_only_start:
            # Short of the middle, where the labels of crossing arrows would meet.
            at = start + 0.42 * (end - start) + bend / 2 * (end - start)[::-1] * [1, -1]
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 1, "alpha": 0.9}
            label = textwrap.fill(switch.label, 20)
            axes.text(at[0], at[1], label, ha="center", va="center", fontsize=8, bbox=backing)
    return figure
