"""A sweep's scores over two of its settings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from .page import new_figure

PREFERRED = ["learner.margin", "learner.dimension"]
MOST_LABELLED_COLUMNS = 12


def heat_map(figures: Mapping[str, Any]) -> Figure:
    """Each cell shows the best trial with its two values, whatever the other settings were."""
    space, trials = figures["space"], figures["trials"]
    names = sorted(space, key=lambda name: (len(space[name]) < 2, name not in PREFERRED))[:2]
    down, across = [None, *sorted(names, key=lambda name: name != PREFERRED[0])][-2:]
    rows, columns = space.get(down, [None]), space[across]
    cells: dict[tuple[int, int], Any] = {}
    for trial in trials:  # The best comes first.
        values = trial["settings"]
        cells.setdefault((rows.index(values.get(down)), columns.index(values[across])), trial)
    scores = np.full((len(rows), len(columns)), np.nan)
    for place, trial in cells.items():
        scores[place] = trial["score"]

    is_share = figures["scored_by"] == "agreement"
    figure = new_figure(height=min(1.4 + 0.7 * len(rows), 9))
    axes = figure.subplots()
    image = axes.imshow(scores, aspect="auto", origin="lower")
    bar = figure.colorbar(image, label=figures["scored_by"].capitalize())
    if is_share:
        bar.formatter = PercentFormatter(1)
    axes.set(xlabel=across, ylabel=down)
    axes.set_xticks(range(len(columns)), map(str, columns))
    axes.set_yticks(range(len(rows) if down else 0), map(str, rows if down else []))
    for (row, column), trial in cells.items() if max(scores.shape) <= MOST_LABELLED_COLUMNS else ():
        text = format(trial["score"], ".1%" if is_share else ".4g") + "*" * trial["stopped"]
        colour = "black" if trial["score"] > np.mean(image.get_clim()) else "white"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    row, column = next(iter(cells))
    axes.add_patch(
        Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, color="red", lw=2, clip_on=False)
    )
    return figure
