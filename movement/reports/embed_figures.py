"""The figures of an `embed` report. Numbers are those of the first paper."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import setp
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...core.pages import new_figure
from ...tracks.ingest.fixes import Fixes
from ...tracks.trips import TripData
from .stops import Stops

GUESSES = {
    "model": "the encoder",
    "usual": "the usual destination from that spot",
    "here": "where the track is now",
}
GREY, RED, BLUE = "#c5ccd6", "#c62828", "#1f5fa8"
MOST_PATHS = 40  # of a group
CLOSE_UP = 40  # fixes


class Canvas:
    """Maps of one site, in metres from the middle of it."""

    def __init__(self, survey: TripData, found: DestinationEvaluation) -> None:
        self._survey, self._found = survey, found
        self._origin = found.model.atlas.centre[:2] * (survey.preparation.crs is not None)
        self._clean = self._lines(survey.filtered, survey.begins)
        low, high = np.quantile(found.trips.steps.spots[:, :2] - self._origin, [0.02, 0.98], 0)
        room = 0.12 * survey.preparation.extent
        self._view = np.array([low - room, high + room])
        self._shape = float(np.clip(np.divide(*np.ptp(self._view, axis=0)[::-1]), 0.5, 1.1))

    def cleaning(self) -> Figure:
        """Figure 6."""
        survey, figure = self._survey, new_figure(9, 3.3)
        before, after, close = figure.subplots(1, 3)
        raw = survey.raw.select(np.isfinite(survey.raw.x + survey.raw.y))
        lines = self._lines(raw, np.diff(raw.track, prepend=-1) != 0)
        before.add_collection(LineCollection(lines, colors=BLUE, linewidths=0.4, alpha=0.5))
        low, high = np.reshape(survey.preparation.window, (2, 2)) - self._origin
        before.add_patch(Rectangle(tuple(low), *high - low, fill=False, color=RED, linewidth=1))
        before.autoscale()
        before.set_aspect("equal", adjustable="datalim")
        self._map(after, BLUE, 0.4)

        clean = survey.filtered
        # A piece on the move, from the first tracks.
        steps = np.hypot(np.diff(clean.x), np.diff(clean.y)) * ~survey.begins[1:]
        brisk = np.minimum(steps, np.quantile(steps, 0.9))[:2_000]
        middle = int(np.convolve(brisk, np.hanning(CLOSE_UP), "same")[: len(brisk)].argmax())
        piece = clean.select(slice(max(0, middle - CLOSE_UP // 2), middle + CLOSE_UP // 2))
        piece = piece.select(piece.track == clean.track[middle])
        same = (raw.track == piece.track[0]) & (raw.time >= piece.time[0])
        close.plot(
            *self._points(raw.select(same & (raw.time <= piece.time[-1]))).T,
            ".",
            color="k",
            markersize=3,
        )
        close.plot(*self._points(piece).T, color=BLUE, linewidth=1.2)
        close.set_aspect("equal", adjustable="datalim")
        titles = "As read, and the window", "Cleaned and filtered", "Close up: fixes and filter"
        for axes, title in zip((before, after, close), titles, strict=True):
            axes.set_title(title, fontsize=10)
            axes.tick_params(labelsize=7)
        return figure

    def stops_and_batch(self) -> Figure:
        """Figure 3."""
        survey, found = self._survey, self._found
        figure = new_figure(9, 4.2 * self._shape + 0.9)
        stops, sample = figure.subplots(1, 2, sharey=True)
        for axes, title in ((stops, "Stops"), (sample, "One PK batch")):
            self._map(axes, GREY, 0.4)
            axes.set_title(title, fontsize=10)
        kinds = {
            "track's end": (survey.trips.goals[survey.trips.ends & ~survey.trips.arrived], "k"),
            "stay": (survey.stops[~survey.silent], RED),
            "stay in a gap": (survey.stops[survey.silent], BLUE),
        }
        for label, (spots, colour) in kinds.items():
            if len(spots):
                x, y = (spots[:20_000, :2] - self._origin).T
                stops.scatter(
                    x, y, 9, "none", edgecolors=colour, linewidths=0.6, label=label, zorder=3
                )
        stops.legend(
            frameon=False, ncols=3, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.07)
        )

        atlas, batch = found.model.atlas, found.batch
        spots, goals = (
            atlas.metres(it[..., :3])[..., :2] - self._origin
            for it in (batch.bearings, batch.goals)
        )
        for number, approaches in enumerate(batch.approaches):
            at = np.divmod(approaches, spots.shape[1])
            colour, stop = f"C{number % 10}", goals[at].mean(axis=0)
            paths = [spots[: time + 1, stretch] for time, stretch in zip(*at, strict=True)]
            onward = list(np.stack([spots[at], goals[at]], axis=1))
            sample.add_collection(LineCollection(onward, colors=colour, linewidths=0.3, alpha=0.5))
            sample.add_collection(LineCollection(paths, colors=colour, linewidths=1.5))
            sample.scatter(*spots[at].T, 6, colour, zorder=3)
            radius = found.rules.vicinity * atlas.extent[0]
            sample.add_patch(Circle(stop, radius, facecolor=colour, edgecolor="k", zorder=4))
        return figure

    def groups(self) -> Figure:
        """Figure 4."""
        sizes = np.bincount(self._found.groups)
        rows = -(-len(sizes) // 3)
        figure = new_figure(9, rows * (2.9 * self._shape + 0.3))
        for group, axes in enumerate(figure.subplots(rows, 3).flat):
            axes.set_axis_off()
            if group >= len(sizes):
                continue
            self._map(axes, "#e1e5eb", 0.3)
            axes.set_title(f"Group {group + 1}: {sizes[group]:,} trips", fontsize=9)
            halves = zip(*self._found.paths(group, MOST_PATHS), strict=True)
            seen, rest = ([path[:, :2] - self._origin for path in half] for half in halves)
            axes.add_collection(LineCollection(rest, colors=BLUE, linewidths=0.5, alpha=0.5))
            axes.add_collection(LineCollection(seen, colors=RED, linewidths=0.8, alpha=0.7))
            axes.scatter(*np.array([path[-1] for path in rest]).T, 7, "k", zorder=3)
        return figure

    def _map(self, axes: Axes, colour: str, width: float) -> None:
        axes.add_collection(LineCollection(self._clean, colors=colour, linewidths=width, alpha=0.6))
        axes.set(xlim=self._view[:, 0], ylim=self._view[:, 1], aspect="equal")
        axes.tick_params(labelsize=7)

    def _points(self, fixes: Fixes) -> NDArray:
        return np.column_stack([fixes.x, fixes.y]) - self._origin

    def _lines(self, fixes: Fixes, begins: NDArray) -> list[NDArray]:
        return np.split(self._points(fixes), np.flatnonzero(begins)[1:])


def place_figures(
    stops: Stops, landmarks: NDArray, origin: NDArray
) -> tuple[Figure, Figure | None]:
    """All the destinations, and those of each group that has any. Axes are metres from `origin`."""
    spots, landmarks = stops.spots[:, :2] - origin, landmarks[:, :2] - origin
    width, height = np.ptp(np.vstack([spots, landmarks]), axis=0) + 1e-9
    shape, largest = float(np.clip(height / width, 0.4, 0.8)), stops.tracks.max()

    def draw(axes: Axes, tracks: NDArray, size: float) -> None:
        axes.scatter(
            landmarks[:, 0],
            landmarks[:, 1],
            s=size / 40,
            c=GREY,
            marker="s",
            label="where many pass",
        )
        for label, colour, own in ("stay", RED, stops.is_stay), ("end", BLUE, ~stops.is_stay):
            if (own := own & (tracks > 0)).any():
                areas = size * tracks[own] / largest + 4
                axes.scatter(
                    spots[own, 0],
                    spots[own, 1],
                    s=areas,
                    c=colour,
                    alpha=0.6,
                    linewidths=0,
                    label=label,
                )
        axes.set_aspect("equal", adjustable="datalim")
        axes.tick_params(labelsize=7)

    overall = new_figure(9, 8 * shape)
    draw(overall.subplots(), stops.tracks, 500)
    legend = overall.legend(frameon=False, ncols=3, loc="outside lower center")
    for handle in filter(None, legend.legend_handles):
        setp(handle, sizes=[40])
    if not len(shown := np.flatnonzero(stops.by_group.any(axis=1))):
        return overall, None
    rows = -(-len(shown) // 3)
    groups = new_figure(9, rows * (2.9 * shape + 0.3))
    for at, group in enumerate(shown, start=1):
        axes = groups.add_subplot(rows, 3, at, xticks=[], yticks=[])
        draw(axes, stops.by_group[group], 200)
        axes.plot(*stops.halfway[group, :2] - origin, "kx")
        axes.set_title(f"Group {group + 1}: {stops.sizes[group]:,} trips", fontsize=9)
    return overall, groups


def error_figure(errors: Mapping[str, Any], cells: bool) -> Figure:
    figure = new_figure(9, 3.2)
    axes = figure.subplots()
    for name, label in GUESSES.items():
        values = np.array(errors[name]["by_share_seen"], dtype=float)
        middles, width = (
            (np.arange(len(values)) + 0.5) / len(values),
            2.5 if name == "model" else 1.2,
        )
        axes.plot(middles, values, marker="o", markersize=2 * width, linewidth=width, label=label)
    axes.set(xlabel="share of the trip seen", xlim=(0, 1), ylim=0)
    axes.set_ylabel("wrong cells" if cells else "mean error, metres")
    for axis in (axes.xaxis, axes.yaxis) if cells else (axes.xaxis,):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def learning_figure(rows: Sequence[Mapping[str, Any]], cells: bool) -> Figure:
    """Figure 7."""
    panels: dict[str, dict[str, str | None]] = {
        "Triplet loss": {"loss": None},
        "Distance between embeddings": {"positive": "same stop", "negative": "another stop"},
        f"Validation {'log loss' if cells else 'error, metres'}": {"validation": None},
    }
    figure = new_figure(9, 2.7)
    for axes, (title, lines) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name, label in lines.items():
            values = [row.get(name, np.nan) for row in rows]
            axes.plot([row["update"] for row in rows], values, marker=".", label=label)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("updates")
    figure.axes[1].legend(frameon=False)
    return figure
