"""The report of `wayfold embed`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...algorithms.destinations.landmarks import Landmarks
from ...core.pages import render
from ...tracks.stages.tally import CAUSES
from ...tracks.trips import TripData, TripSpec
from ...tracks.visit_trips import VisitTripSpec
from .embed_figures import GUESSES, Canvas, error_figure, learning_figure, place_figures
from .maps import CellMap
from .stops import Stops

Rows = Sequence[Mapping[str, Any]]


def track_report(
    figures: Mapping[str, Any], found: DestinationEvaluation, survey: TripData, log: Rows
) -> str:
    """With real paths and stops, for a run that hides nothing."""
    canvas = Canvas(survey, found)
    context = {
        "preparation": survey.preparation,
        "cleaning": canvas.cleaning(),
        "stops": canvas.stops_and_batch(),
        "groups": canvas.groups(),
        "batch": found.batch.approaches.shape,
    }
    return render(
        __package__, "destination_tracks.html", _shared(figures, log, cells=False) | context
    )


def place_report(
    figures: Mapping[str, Any], stops: Stops, atlas: Landmarks, preparation: TripSpec, log: Rows
) -> str:
    """Of raw tracks, with only the destinations that enough people share."""
    origin = atlas.centre[:2] * (preparation.crs is not None)
    places, groups = place_figures(stops, atlas.metres(atlas.landmarks), origin)
    context = {
        "preparation": preparation,
        "stops": places,
        "groups": groups,
        "count": len(stops.spots),
    }
    return render(
        __package__, "destination_places.html", _shared(figures, log, cells=False) | context
    )


def visit_report(figures: Mapping[str, Any], stops: Stops, chart: VisitTripSpec, log: Rows) -> str:
    cells = [chart.cells[at] for at in chart.numbers(stops.spots)]

    def busiest(counts: NDArray, most: int) -> list[tuple[object, int]]:
        order = np.argsort(-counts, kind="stable")[:most]
        return [(cells[at], counts[at]) for at in order if counts[at]]

    context = {
        "chart": chart,
        "stop_map": _stop_map(cells, stops.tracks, chart),
        "stops": busiest(stops.tracks, 15),
        "groups": [
            (size, busiest(it, 4)) for size, it in zip(stops.sizes, stops.by_group, strict=True)
        ],
    }
    return render(
        __package__, "destination_visits.html", _shared(figures, log, cells=True) | context
    )


def _shared(figures: Mapping[str, Any], log: Rows, *, cells: bool) -> dict[str, Any]:
    return {
        "run": figures,
        "causes": CAUSES,
        "guesses": GUESSES,
        "errors": figures["errors"] and error_figure(figures["errors"], cells),
        "learning": learning_figure(log, cells),
    }


def _stop_map(cells: Sequence[object], tracks: NDArray, chart: VisitTripSpec) -> Figure | None:
    plan = chart.visit_spec and CellMap.of(cells, tracks, chart.visit_spec)
    if not plan:
        return None
    figure, panels, shapes = plan.heat_map(tracks, Normalize(0, tracks.max()))
    figure.colorbar(shapes, ax=list(panels.values()), label="tracks that stop there", shrink=0.8)
    return figure
