"""The report of `wayfold embed`, its figures, and the run's two GeoJSON files.

The report has three forms: for real tracks, for shared tracks, and for visits. Each takes the
fields of the run's result and the rows of `metrics.jsonl`.

Figure numbers are those of *Trajectory Representation Learning for Multi-Task NMRDPs Planning*.

The GeoJSON files hold the stops, and the groups of similar trips. Coordinates are in degrees or in
the tracks' own metres. No feature has an id or a clock time.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import setp
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...algorithms.destinations.features import SiteMap
from ...algorithms.destinations.sharing import DestinationCounts
from ...algorithms.privacy.gate import Gate
from ...core.pages import new_figure, render
from ...storage.files import write_whole
from ...tracks.geometry.window import unproject
from ...tracks.ingest.fixes import Fixes
from ...tracks.stages.tally import CAUSES
from ...tracks.trips import TripData, TripSpec
from ...tracks.visit_trips import VisitTripSpec
from .maps import CellMap

MetricRows: TypeAlias = Sequence[Mapping[str, Any]]
METHODS = {
    "model": "the encoder",
    "usual": "the usual destination from that spot",
    "here": "where the track is now",
}
GREY, RED, BLUE = "#c5ccd6", "#c62828", "#1f5fa8"
MAX_PATHS = 40  # of a group
CLOSE_UP_FIXES = 40
SQUARES_ACROSS = (48, 32, 20, 12)  # the site, in the grids that may go under a shared map


def error_figure(errors: Mapping[str, Any], by_cell: bool) -> Figure:
    """Draw each method's held-out error against the share of the trip seen."""
    figure = new_figure(9, 3.2)
    axes = figure.subplots()
    for name, label in METHODS.items():
        values = np.array(errors[name]["by_share_seen"], dtype=float)
        middles = (np.arange(len(values)) + 0.5) / len(values)
        width = 2.5 if name == "model" else 1.2
        axes.plot(middles, values, marker="o", markersize=2 * width, linewidth=width, label=label)
    axes.set(xlabel="share of the trip seen", xlim=(0, 1), ylim=0)
    axes.set_ylabel("wrong cells" if by_cell else "mean error, metres")
    for axis in (axes.xaxis, axes.yaxis) if by_cell else (axes.xaxis,):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return figure


def learning_figure(rows: MetricRows, by_cell: bool) -> Figure:
    """Draw the learning curves, as in Figure 7."""
    panels: dict[str, dict[str, str | None]] = {
        "Triplet loss": {"loss": None},
        "Distance between embeddings": {"positive": "same stop", "negative": "another stop"},
        f"Validation {'log loss' if by_cell else 'error, metres'}": {"validation": None},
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


class BusySquares(NamedTuple):
    """The squares of a fine grid that enough people pass through, which show the site's ways."""

    corners: NDArray  # (squares, 2) in metres
    people: NDArray  # (squares,)
    side: float

    @classmethod
    def of(cls, positions: NDArray, gate: Gate, extent: float) -> Self:
        """Take the finest grid in which the gate allows the squares of most of the steps."""
        for side in extent / np.array(SQUARES_ACROSS):
            indices = np.floor(positions[:, :2] / side)
            keys, square_of = np.unique(indices[:, 0] + 1j * indices[:, 1], return_inverse=True)
            people = gate.count(square_of, len(keys))
            if (is_shown := gate.is_enough(people))[square_of].mean() > 0.7:
                break
        corners = side * np.column_stack([keys.real, keys.imag])
        return cls(corners[is_shown], people[is_shown], side)


def destination_figures(
    counts: DestinationCounts, busy: BusySquares, origin: NDArray
) -> tuple[Figure, Figure | None]:
    """Draw all the shared destinations, then those of each group, in metres from `origin`."""
    points, corners = counts.positions[:, :2] - origin, busy.corners - origin
    squares = corners[:, None] + busy.side * np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    # A few far squares would shrink the rest of the map.
    drawn = np.vstack([points, corners + busy.side / 2])
    weights = np.append(counts.tracks / counts.tracks.sum(), busy.people / busy.people.sum())
    low, high = np.quantile(drawn, [0.005, 0.995], 0, weights=weights, method="inverted_cdf")
    margin = busy.side + 0.04 * (high - low).max()
    (low, high), largest = (low - margin, high + margin), counts.tracks.max()
    aspect = float(np.clip((high - low)[1] / (high - low)[0], 0.3, 0.9))
    kinds = ("stay", RED, counts.is_stay), ("track's end", BLUE, ~counts.is_stay)

    def draw(axes: Axes, tracks: NDArray, size: float) -> None:
        shades = 0.12 + 0.38 * np.sqrt(busy.people / busy.people.max(initial=1))
        colours = colormaps["Greys"](shades)
        axes.add_collection(PolyCollection(list(squares), color=colours, linewidths=0.1))
        for label, colour, is_kind in kinds:
            if (shown := is_kind & (tracks > 0)).any():
                (x, y), areas = points[shown].T, size * tracks[shown] / largest + size / 25
                axes.scatter(
                    x, y, areas, colour, alpha=0.8, ec="white", lw=0.5, label=label, zorder=3
                )
        axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
        axes.tick_params(labelsize=7)

    overall = new_figure(9, 8 * aspect + 0.5)
    draw(overall.subplots(), counts.tracks, 600)
    legend = overall.legend(frameon=False, ncols=2, loc="outside lower center")
    for handle in filter(None, legend.legend_handles):
        setp(handle, sizes=[40])
    if not len(groups := np.flatnonzero(counts.by_group.any(axis=1))):
        return overall, None
    n_columns = 2 if len(groups) in (1, 2, 4) else 3
    n_rows = -(-len(groups) // n_columns)
    by_group = new_figure(9, n_rows * (8.7 / n_columns * aspect + 0.3))
    for panel, group in enumerate(groups, start=1):
        axes = by_group.add_subplot(n_rows, n_columns, panel, xticks=[], yticks=[])
        draw(axes, counts.by_group[group], 300)
        halfway = counts.halfway[group, :2] - origin
        onward = [np.array([halfway, point]) for point in points[counts.by_group[group] > 0]]
        axes.add_collection(LineCollection(onward, colors="k", linewidths=0.7))
        axes.plot(*halfway, "kx", zorder=4)
        axes.set_title(f"Group {group + 1}: {counts.group_sizes[group]:,} trips", fontsize=9)
    return overall, by_group


class RealTrackFigures:
    """Maps with real paths on them. Tracks in degrees are drawn from the middle of the site."""

    def __init__(self, tracks: TripData, evaluation: DestinationEvaluation) -> None:
        self._tracks, self._evaluation = tracks, evaluation
        self._origin = evaluation.model.site.centre[:2] * (tracks.spec.crs is not None)
        self._clean_lines = self._lines(tracks.preview.filtered, tracks.preview.begins)
        points = evaluation.trips.steps.positions[:, :2] - self._origin
        (low, high), margin = np.quantile(points, [0.02, 0.98], 0), 0.12 * tracks.spec.extent
        self._view = np.array([low - margin, high + margin])
        self._aspect = float(np.clip(np.divide(*np.ptp(self._view, axis=0)[::-1]), 0.5, 1.1))

    def cleaning(self) -> Figure:
        """Draw the tracks as read, as cleaned, and close up, as in Figure 6."""
        (raw, clean, begins), figure = self._tracks.preview, new_figure(9, 3.3)
        before, after, close_up = figure.subplots(1, 3)
        raw = raw.select(np.isfinite(raw.x + raw.y))
        lines = self._lines(raw, np.diff(raw.track, prepend=-1) != 0)
        before.add_collection(LineCollection(lines, colors=BLUE, linewidths=0.4, alpha=0.5))
        low, high = np.reshape(self._tracks.spec.window, (2, 2)) - self._origin
        before.add_patch(Rectangle(tuple(low), *high - low, fill=False, color=RED, linewidth=1))
        before.autoscale()
        before.set_aspect("equal", adjustable="datalim")
        self._draw_tracks(after, BLUE, 0.4)

        # The close-up is of the piece of the first tracks that moves most steadily.
        moves = np.hypot(np.diff(clean.x), np.diff(clean.y)) * ~begins[1:]
        moves = np.minimum(moves, np.quantile(moves, 0.9))[:2_000]
        middle = int(np.convolve(moves, np.hanning(CLOSE_UP_FIXES), "same")[: len(moves)].argmax())
        half = CLOSE_UP_FIXES // 2
        piece = clean.select(slice(max(0, middle - half), middle + half))
        piece = piece.select(piece.track == clean.track[middle])
        is_during = (raw.time >= piece.time[0]) & (raw.time <= piece.time[-1])
        fixes = raw.select((raw.track == piece.track[0]) & is_during)
        close_up.plot(*self._points(fixes).T, "k.", markersize=3)
        close_up.plot(*self._points(piece).T, color=BLUE, linewidth=1.2)
        close_up.set_aspect("equal", adjustable="datalim")
        titles = "As read, and the window", "Cleaned and filtered", "Close up: fixes and filter"
        for axes, title in zip((before, after, close_up), titles, strict=True):
            axes.set_title(title, fontsize=10)
            axes.tick_params(labelsize=7)
        return figure

    def stops_and_batch(self) -> Figure:
        """Draw every stop, and one PK batch, as in Figure 3."""
        tracks, trips = self._tracks, self._tracks.trips
        figure = new_figure(9, 4.2 * self._aspect + 0.9)
        left, right = figure.subplots(1, 2, sharey=True)
        for axes, title in ((left, "Stops"), (right, "One PK batch")):
            self._draw_tracks(axes, GREY, 0.4)
            axes.set_title(title, fontsize=10)
        kinds = {
            "track's end": (trips.destinations[trips.ends & ~trips.arrived], "k"),
            "stay": (tracks.stay_positions[~tracks.stay_is_gap], RED),
            "stay in a gap": (tracks.stay_positions[tracks.stay_is_gap], BLUE),
        }
        for label, (positions, colour) in kinds.items():
            if len(positions):
                x, y = (positions[:20_000, :2] - self._origin).T
                left.scatter(x, y, 9, "none", edgecolors=colour, lw=0.6, label=label, zorder=3)
        below = (0.5, -0.07)
        left.legend(frameon=False, ncols=3, fontsize=8, loc="upper center", bbox_to_anchor=below)

        site, batch = self._evaluation.model.site, self._evaluation.sample_batch
        radius = self._evaluation.batch_spec.vicinity * site.extent[0]
        points = site.to_metres(batch.geometry[..., :3])[..., :2] - self._origin
        destinations = site.to_metres(batch.destinations)[..., :2] - self._origin
        for number, approaches in enumerate(batch.approaches):
            index = np.divmod(approaches, points.shape[1])
            colour, stop = f"C{number % 10}", destinations[index].mean(axis=0)
            paths = [points[: time + 1, segment] for time, segment in zip(*index, strict=True)]
            onward = list(np.stack([points[index], destinations[index]], axis=1))
            right.add_collection(LineCollection(onward, colors=colour, linewidths=0.3, alpha=0.5))
            right.add_collection(LineCollection(paths, colors=colour, linewidths=1.5))
            right.scatter(*points[index].T, 6, colour, zorder=3)
            right.add_patch(Circle(stop, radius, facecolor=colour, edgecolor="k", zorder=4))
        return figure

    def groups(self) -> Figure:
        """Draw some trips of each group, as in Figure 4."""
        groups, trips = self._evaluation.groups, self._evaluation.trips
        n_rows = -(-len(groups.sizes) // 3)
        figure = new_figure(9, n_rows * (2.9 * self._aspect + 0.3))
        for group, size in enumerate(groups.sizes):
            axes = figure.add_subplot(n_rows, 3, group + 1)
            axes.set_axis_off()
            self._draw_tracks(axes, "#e1e5eb", 0.3)
            axes.set_title(f"Group {group + 1}: {size:,} trips", fontsize=9)
            halves = zip(*groups.paths(trips, group, MAX_PATHS), strict=True)
            seen, rest = ([path[:, :2] - self._origin for path in half] for half in halves)
            axes.add_collection(LineCollection(rest, colors=BLUE, linewidths=0.5, alpha=0.5))
            axes.add_collection(LineCollection(seen, colors=RED, linewidths=0.8, alpha=0.7))
            x, y = np.array([path[-1] for path in rest]).T
            axes.scatter(x, y, 7, "k", zorder=3)
        return figure

    def _draw_tracks(self, axes: Axes, colour: str, width: float) -> None:
        lines = LineCollection(self._clean_lines, colors=colour, linewidths=width, alpha=0.6)
        axes.add_collection(lines)
        axes.set(xlim=self._view[:, 0], ylim=self._view[:, 1], aspect="equal")
        axes.tick_params(labelsize=7)

    def _points(self, fixes: Fixes) -> NDArray:
        return np.column_stack([fixes.x, fixes.y]) - self._origin

    def _lines(self, fixes: Fixes, begins: NDArray) -> list[NDArray]:
        return np.split(self._points(fixes), np.flatnonzero(begins)[1:])


Feature: TypeAlias = dict[str, Any]
MAX_LINES = 200  # of a group


def write_real_layers(folder: Path, tracks: TripData, evaluation: DestinationEvaluation) -> None:
    """Write every real stop and many real paths, for a run on raw tracks that hides nothing."""
    spec, trips, seconds = tracks.spec, tracks.trips, tracks.stay_seconds.round(1).tolist()
    kinds = np.where(tracks.stay_is_gap, "gap", "stay").tolist()
    stays = zip(tracks.stay_positions, kinds, seconds, strict=True)
    stops = [_stop(position, spec, kind=kind, seconds=length) for position, kind, length in stays]
    track_ends = trips.destinations[trips.ends & ~trips.arrived]
    stops += [_stop(position, spec, kind="end", seconds=None) for position in track_ends]
    # Sorted, or their order would tell which stops are one track's.
    stops.sort(key=lambda stop: stop["geometry"]["coordinates"])
    groups = []
    for group, size in enumerate(evaluation.groups.sizes.tolist()):
        paths = evaluation.groups.paths(evaluation.trips, group, MAX_LINES)
        lines = sorted(_coordinates(np.vstack(halves), spec.crs) for halves in paths)
        groups.append(_feature("MultiLineString", lines, group=group + 1, trips=size))
    _write(folder, stops=stops, groups=groups)


def write_shared_layers(folder: Path, counts: DestinationCounts, spec: TripSpec) -> None:
    """Write a point for each destination, and lines to a group's destinations from its middle."""
    kinds, groups = np.where(counts.is_stay, "stay", "end").tolist(), []
    stops = [
        _stop(position, spec, kind=kind, seconds=None, tracks=int(tracks))
        for position, kind, tracks in zip(counts.positions, kinds, counts.tracks, strict=True)
    ]
    for group in np.flatnonzero(counts.by_group.any(axis=1)).tolist():
        ends, size = counts.positions[counts.by_group[group] > 0], int(counts.group_sizes[group])
        lines = [_coordinates(np.array([counts.halfway[group], end]), spec.crs) for end in ends]
        groups.append(_feature("MultiLineString", lines, group=group + 1, trips=size))
    _write(folder, stops=stops, groups=groups)


def write_cell_layers(folder: Path, counts: DestinationCounts, spec: VisitTripSpec) -> None:
    """Write a point for each destination cell. It has no geometry if the visits have no map."""
    indices, crs = spec.cell_indices(counts.positions), spec.visit_spec and spec.visit_spec.crs
    cells, points = [spec.cells[index] for index in indices], spec.map_points()[indices]

    def features(tracks: list[int], **more: int) -> list[Feature]:
        return [
            _feature("Point", _coordinates(point, crs or None), cell=cell, tracks=count, **more)
            for cell, point, count in zip(cells, points, tracks, strict=True)
            if count
        ]

    rows = enumerate(counts.by_group.tolist(), start=1)
    groups = [feature for group, tracks in rows for feature in features(tracks, group=group)]
    _write(folder, stops=features(counts.tracks.tolist()), groups=groups)


def _stop(position: NDArray, spec: TripSpec, **properties: object) -> Feature:
    floor = {"floor": spec.floors[int(position[2])]} if any(spec.floors) else {}
    return _feature("Point", _coordinates(position, spec.crs), **properties, **floor)


def _coordinates(positions: NDArray, crs: str | None) -> list:
    if np.isnan(positions).any():
        return []
    points = np.transpose(unproject(crs, positions[..., 0], positions[..., 1]))
    return points.round(6 if crs else 2).tolist()


def _feature(shape: str, coordinates: list, **properties: object) -> Feature:
    geometry = {"type": shape, "coordinates": coordinates} if coordinates else None
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def _write(folder: Path, **layers: list[Feature]) -> None:
    for name, features in layers.items():
        collection = {"type": "FeatureCollection", "features": features}
        write_whole(folder / f"{name}.geojson", json.dumps(collection, allow_nan=False))


Fields: TypeAlias = Mapping[str, Any]


def real_tracks_report(
    result: Fields, metrics: MetricRows, tracks: TripData, evaluation: DestinationEvaluation
) -> str:
    """Return the page of a run on raw tracks that hides nothing, with real paths and stops."""
    figures = RealTrackFigures(tracks, evaluation)
    context = {"spec": tracks.spec, "batch": evaluation.sample_batch.approaches.shape}
    maps = {"cleaning": figures.cleaning(), "stops": figures.stops_and_batch()}
    maps["groups"] = figures.groups()
    return _page("embed_real_tracks.html", result, metrics, context | maps)


def shared_tracks_report(
    result: Fields,
    metrics: MetricRows,
    counts: DestinationCounts,
    site: SiteMap,
    spec: TripSpec,
    busy: BusySquares,
) -> str:
    """Return the page of a run on raw tracks, with only the destinations that the gate allows."""
    origin = site.centre[:2] * (spec.crs is not None)
    stops, groups = destination_figures(counts, busy, origin)
    context = {"spec": spec, "stops": stops, "groups": groups, "count": len(counts.positions)}
    return _page("embed_shared_tracks.html", result, metrics, context)


def visits_report(
    result: Fields, metrics: MetricRows, counts: DestinationCounts, spec: VisitTripSpec
) -> str:
    """Return the page of a run on visits, with only the cells that the gate allows."""
    indices, stop_map = spec.cell_indices(counts.positions), None
    cells = [spec.cells[index] for index in indices]
    # Every cell that the run names is drawn, so that the destinations lie on the site's ways.
    stopping = np.bincount(indices, counts.tracks, len(spec.cells))
    if spec.visit_spec and (cell_map := CellMap.of(spec.cells, 1 + stopping, spec.visit_spec)):
        scale, label = Normalize(0.5, counts.tracks.max() + 0.5), "tracks that stop there"
        colours = colormaps["YlOrRd"].with_extremes(under="#e1e5eb")
        stop_map, panels, shapes = cell_map.heat_map(stopping, scale, colours)
        stop_map.colorbar(shapes, ax=list(panels.values()), label=label, shrink=0.8)

    def busiest(tracks: NDArray, count: int) -> list[tuple[object, int]]:
        order = np.argsort(-tracks, kind="stable")[:count]
        return [(cells[index], tracks[index]) for index in order if tracks[index]]

    by_group = zip(counts.group_sizes, counts.by_group, strict=True)
    stops, groups = busiest(counts.tracks, 15), [(size, busiest(row, 4)) for size, row in by_group]
    context = {"spec": spec, "stop_map": stop_map, "stops": stops, "groups": groups}
    return _page("embed_visits.html", result, metrics, context)


def _page(template: str, result: Fields, metrics: MetricRows, context: dict[str, Any]) -> str:
    by_cell = result["input"] == "visits"
    common: dict[str, Any] = {"run": result, "causes": CAUSES, "methods": METHODS}
    common["errors"] = result["errors"] and error_figure(result["errors"], by_cell)
    common["learning"] = learning_figure(metrics, by_cell)
    return render(__package__, template, common | context)
