"""Training curves, from the rows of `metrics.jsonl`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from .page import new_figure

Rows = Sequence[Mapping[str, Any]]


def encoder_plot(rows: Rows) -> Figure:
    """The loss and the agreement. For `em` and `triplet`, also the paper's figure 5."""
    updates = [row for row in rows if "loss" in row]
    rounds = [row for row in rows if "round" in row]
    is_contrastive = any("p_hard" in row for row in updates)
    figure = new_figure(height=5.2 if is_contrastive else 2.8)
    loss, agreement, *others = figure.subplots(1 + is_contrastive, 2).flat

    def draw(axes: Axes, title: str, *names: str) -> None:
        for name in names:
            axes.plot(_column(updates, "update"), _column(updates, name), label=name)
        axes.set(title=title, xlabel="Updates")

    draw(loss, "Loss", "loss")
    loss.set_yscale("linear" if is_contrastive else "log")
    agreement.plot(_column(rounds, "round"), _column(rounds, "agreement"), marker="o")
    agreement.set(title="Agreement on the next batches", xlabel="Round", ylim=(0, 1.05))
    agreement.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    agreement.yaxis.set_major_formatter(PercentFormatter(1))
    agreement.set_visible(bool(rounds))
    if is_contrastive:
        draw(others[0], "Mean distance from the anchor", "positive", "negative")
        others[0].legend(frameon=False)
        draw(others[1], "Share of hardest triplets (p_hard)", "p_hard")
        others[1].set_ylim(-0.02, 1.02)
    return figure


def return_plot(arms: Mapping[str, Sequence[Rows]], optimum: float | None) -> Figure:
    """Each label's median over its trainings, in a band from the worst to the best."""
    figure = new_figure(height=3.6)
    axes = figure.subplots()
    for number, (label, trainings) in enumerate(arms.items()):
        steps = np.unique(np.concatenate([_column(rows, "steps") for rows in trainings]))
        returns = [
            np.interp(steps, _column(rows, "steps"), _column(rows, "return")) for rows in trainings
        ]
        # Dashes keep an arm in sight when it lies on the one before.
        style = "--" if number == 2 else "-"
        (line,) = axes.plot(steps, np.median(returns, axis=0), style, label=label)
        band = np.min(returns, axis=0), np.max(returns, axis=0)
        axes.fill_between(steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
    if optimum is not None:
        axes.axhline(optimum, color="black", linestyle=":", linewidth=1, label="Optimum")
    axes.set(xlabel="Environment steps", ylabel="Mean return of the greedy policy")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])
