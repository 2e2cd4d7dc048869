"""The report of `wayfold audit`. It names no cell and no track."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...algorithms.privacy.attacks import LEAST_SHARE
from ...core.pages import new_figure, render
from ...tracks.stages.tally import CAUSES


def audit_report(figures: Mapping[str, Any]) -> str:
    trade = _trade_figure(figures["options"])
    context = {"run": figures, "trade": trade, "least_share": LEAST_SHARE, "causes": CAUSES}
    return render(__package__, "audit.html", context)


def _trade_figure(options: Sequence[Mapping[str, Any]]) -> Figure:
    figure = new_figure(9, 3.4)
    axes = figure.subplots()
    for kind in dict.fromkeys(it["features"] for it in options):
        own = [it for it in options if it["features"] == kind]
        points = [(it["errors"]["regressor_mean"], it["top1"]) for it in own]
        axes.plot(*zip(*points, strict=True), marker="o", linewidth=1, label=kind)
        for it, point in zip(own, points, strict=True):
            name = f"{it['cell']:g} m" if it["cell"] else "zones"
            axes.annotate(name, point, xytext=(6, 4), textcoords="offset points", fontsize=8)
            if it["recommended"]:
                axes.scatter(*point, 220, "none", edgecolors="#2e8540", linewidths=2)
    axes.margins(0.1, 0.15)
    axes.set(xlabel="the attacker's error on the mean position, metres", xlim=0)
    axes.set_ylabel("next cell right")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(title="features", frameon=False, loc="outside right upper")
    return figure
