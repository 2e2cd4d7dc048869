"""Stops and groups as GeoJSON features, in degrees or the tracks' own metres. No id or time."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..algorithms.destinations.evaluation import Findings
from ..tracks.preparation import Preparation
from ..tracks.projection import unproject
from ..tracks.survey import Survey
from ..tracks.visit_trips import CellChart
from .stops import Stops

Feature: TypeAlias = dict[str, Any]
MOST_LINES = 200  # of a group


def track_layers(survey: Survey, found: Findings) -> dict[str, list[Feature]]:
    """Every real stop and many real paths, for a run that hides nothing."""
    crs, floors = survey.preparation.crs, survey.preparation.floors

    def stop(spot: NDArray, kind: str, seconds: float | None) -> Feature:
        floor = {"floor": floors[int(spot[2])]} if any(floors) else {}
        return _feature("Point", _coordinates(spot, crs), kind=kind, seconds=seconds, **floor)

    stays = zip(survey.stops, survey.silent, survey.seconds.round(1).tolist(), strict=True)
    stops = [stop(spot, "gap" if silent else "stay", seconds) for spot, silent, seconds in stays]
    ends = survey.trips.ends & ~survey.trips.arrived
    stops += [stop(spot, "end", None) for spot in survey.trips.goals[ends]]
    groups = []
    for group, size in enumerate(np.bincount(found.groups).tolist()):
        paths = (np.vstack(halves) for halves in found.paths(group, MOST_LINES))
        lines = sorted(_coordinates(path, crs) for path in paths)
        groups.append(_feature("MultiLineString", lines, group=group + 1, trips=size))
    # Or their order would tell which stops are one track's.
    stops.sort(key=lambda it: it["geometry"]["coordinates"])
    return {"stops": stops, "groups": groups}


def place_layers(stops: Stops, preparation: Preparation) -> dict[str, list[Feature]]:
    """A point for each destination, and straight lines to those of each group from its middle."""
    crs, floors, points, groups = preparation.crs, preparation.floors, [], []
    for spot, tracks, is_stay in zip(
        stops.spots, stops.tracks.tolist(), stops.is_stay, strict=True
    ):
        about = {"kind": "stay" if is_stay else "end", "seconds": None, "tracks": tracks}
        floor = {"floor": floors[int(spot[2])]} if any(floors) else {}
        points.append(_feature("Point", _coordinates(spot, crs), **about, **floor))
    for group in np.flatnonzero(stops.by_group.any(axis=1)).tolist():
        ends = stops.spots[stops.by_group[group] > 0]
        lines = [_coordinates(np.array([stops.halfway[group], end]), crs) for end in ends]
        groups.append(
            _feature("MultiLineString", lines, group=group + 1, trips=int(stops.sizes[group]))
        )
    return {"stops": points, "groups": groups}


def visit_layers(stops: Stops, chart: CellChart) -> dict[str, list[Feature]]:
    """Cells are points at their centres, and have no geometry if the visits have no grid."""
    numbers = chart.numbers(stops.spots)
    centres = chart.centres()[numbers]

    def cells(counts: NDArray, **more: int) -> list[Feature]:
        return [
            _feature(
                "Point",
                _coordinates(centres[at], chart.recipe.crs if chart.recipe else None),
                cell=chart.cells[numbers[at]],
                tracks=int(counts[at]),
                **more,
            )
            for at in np.flatnonzero(counts)
        ]

    groups = [cells(counts, group=at + 1) for at, counts in enumerate(stops.by_group)]
    return {"stops": cells(stops.tracks), "groups": [one for group in groups for one in group]}


def _coordinates(spots: NDArray, crs: str | None) -> list:
    if np.isnan(spots).any():
        return []
    return (
        np.transpose(unproject(crs, spots[..., 0], spots[..., 1])).round(6 if crs else 2).tolist()
    )


def _feature(shape: str, coordinates: list, **properties: object) -> Feature:
    geometry = {"type": shape, "coordinates": coordinates} if coordinates else None
    return {"type": "Feature", "geometry": geometry, "properties": properties}
