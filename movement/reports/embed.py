"""The report of `wayfold embed`, in three forms: for real tracks, shared tracks, and visits.

Each takes the fields of the run's result, and the rows of `metrics.jsonl`.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from matplotlib.colors import Normalize
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...algorithms.destinations.landmarks import SiteMap
from ...algorithms.destinations.sharing import DestinationCounts
from ...core.pages import render
from ...tracks.stages.tally import CAUSES
from ...tracks.trips import TripData, TripSpec
from ...tracks.visit_trips import VisitTripSpec
from . import embed_figures as draw
from .embed_figures import METHODS, MetricRows
from .maps import CellMap

Fields: TypeAlias = Mapping[str, Any]


def real_tracks_report(
    result: Fields, metrics: MetricRows, tracks: TripData, evaluation: DestinationEvaluation
) -> str:
    """Return the page of a run on raw tracks that hides nothing, with real paths and stops."""
    figures = draw.RealTrackFigures(tracks, evaluation)
    context = {
        "spec": tracks.spec,
        "cleaning": figures.cleaning(),
        "stops": figures.stops_and_batch(),
        "groups": figures.groups(),
        "batch": evaluation.sample_batch.approaches.shape,
    }
    return _page("embed_real_tracks.html", result, metrics, context)


def shared_tracks_report(
    result: Fields, metrics: MetricRows, counts: DestinationCounts, site: SiteMap, spec: TripSpec
) -> str:
    """Return the page of a run on raw tracks, with only the destinations that the gate allows."""
    origin = site.centre[:2] * (spec.crs is not None)
    stops, groups = draw.destination_figures(counts, site.to_metres(site.landmarks), origin)
    context = {"spec": spec, "stops": stops, "groups": groups, "count": len(counts.positions)}
    return _page("embed_shared_tracks.html", result, metrics, context)


def visits_report(
    result: Fields, metrics: MetricRows, counts: DestinationCounts, spec: VisitTripSpec
) -> str:
    """Return the page of a run on visits, with only the cells that the gate allows."""
    cells, stop_map = [spec.cells[index] for index in spec.cell_indices(counts.positions)], None
    if spec.visit_spec and (cell_map := CellMap.of(cells, counts.tracks, spec.visit_spec)):
        scale, label = Normalize(0, counts.tracks.max()), "tracks that stop there"
        stop_map, panels, shapes = cell_map.heat_map(counts.tracks, scale)
        stop_map.colorbar(shapes, ax=list(panels.values()), label=label, shrink=0.8)

    def busiest(tracks: NDArray, count: int) -> list[tuple[object, int]]:
        order = np.argsort(-tracks, kind="stable")[:count]
        return [(cells[index], tracks[index]) for index in order if tracks[index]]

    groups = zip(counts.group_sizes, counts.by_group, strict=True)
    context = {
        "spec": spec,
        "stop_map": stop_map,
        "stops": busiest(counts.tracks, 15),
        "groups": [(size, busiest(tracks, 4)) for size, tracks in groups],
    }
    return _page("embed_visits.html", result, metrics, context)


def _page(template: str, result: Fields, metrics: MetricRows, context: dict[str, Any]) -> str:
    by_cell = result["input"] == "visits"
    common = {
        "run": result,
        "causes": CAUSES,
        "methods": METHODS,
        "errors": result["errors"] and draw.error_figure(result["errors"], by_cell),
        "learning": draw.learning_figure(metrics, by_cell),
    }
    return render(__package__, template, common | context)
