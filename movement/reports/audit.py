"""The report of `wayfold audit`. It names no cell and no track."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

from matplotlib.ticker import PercentFormatter

from ...algorithms.privacy.attacks import MIN_ERROR_SHARE
from ...core.pages import new_figure, render
from ...tracks.stages.tally import CAUSES


def audit_report(result: Mapping[str, Any]) -> str:
    """Return the page, given the fields of the run's result.

    Its figure has forecast accuracy against the attacker's error, a line for each set of features.
    """
    options, figure = result["options"], new_figure(9, 3.4)
    axes = figure.subplots()
    marker_of = dict(zip(dict.fromkeys(option["cell"] for option in options), cycle("^os")))
    for kind in dict.fromkeys(option["features"] for option in options):
        line = [option for option in options if option["features"] == kind]
        points = [(option["errors"]["regressor_mean"], option["top1"]) for option in line]
        colour = axes.plot(*zip(*points, strict=True), label=f"features: {kind}")[0].get_color()
        for option, point in zip(line, points, strict=True):
            axes.plot(*point, marker_of[option["cell"]], color=colour, clip_on=False)
            if option["recommended"]:
                axes.scatter(*point, 220, "none", edgecolors="#2e8540", linewidths=2)
    for cell, marker in marker_of.items():
        axes.plot([], [], marker, color="grey", label=f"{cell:g} m cells" if cell else "zones")
    axes.margins(0.1, 0.15)
    axes.set(xlabel="the attacker's error on the mean position, metres", xlim=0)
    axes.set_ylabel("next cell right")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(frameon=False, loc="outside right upper")
    context = {"run": result, "min_error_share": MIN_ERROR_SHARE, "causes": CAUSES}
    return render(__package__, "audit.html", context | {"trade_off": figure})


def membership_in_words(attack: Mapping[str, Any]) -> str:
    """Say in a sentence how a membership attack went."""
    if attack["reason"]:
        return f"not attacked. {attack['reason']}"
    verdict = "better than chance" if attack["leaks"] else "no better than chance explains"
    return f"a member outscores an outsider {attack['auc']:.0%} of the time, which is {verdict}."
