"""Stops and groups as GeoJSON features, in degrees or the tracks' own metres. No id or time."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...algorithms.privacy.gate import count_distinct
from ...tracks.geometry.window import unproject
from ...tracks.trips import TripData, TripSpec
from ...tracks.visit_trips import VisitTripSpec

# The destinations of an `embed` run and of its groups of trips, as far as they may be shown.


class Stops(NamedTuple):
    """D destinations and G groups. A count that too few people support is 0."""

    spots: NDArray[np.float64]  # (D, 3)
    tracks: NDArray[np.int64]  # (D,) with a trip that leads there
    is_stay: NDArray[np.bool_]  # (D,) whether most of those trips end in a stay
    by_group: NDArray[np.int64]  # (G, D) tracks
    sizes: NDArray[np.int64]  # (G,) in trips
    halfway: NDArray[np.float64]  # (G, 3) the mean spot of a group's shown trips at halfway


def count_stops(found: DestinationEvaluation) -> Stops:
    trips, supported = found.trips, found.supported
    taught = np.flatnonzero(supported.teaches)
    spots, stop_of_taught = np.unique(supported.goals[taught], axis=0, return_inverse=True)
    stop_of = np.full(len(supported.teaches), -1)
    stop_of[taught] = stop_of_taught
    lasts = taught[np.diff(trips.numbers[taught], append=-1) != 0]
    stays = np.bincount(stop_of[lasts], trips.arrived[trips.ends][trips.numbers[lasts]])

    sizes, by_group, halfway = np.bincount(found.groups), [], []
    for group in range(len(sizes)):
        is_own = np.bincount(found.halfway[found.groups == group], minlength=len(stop_of)) > 0
        is_own &= supported.teaches
        allowed = found.gate.select(is_own).allowed_items(stop_of[is_own], len(spots))
        is_own &= allowed[stop_of]
        by_group.append(count_distinct(stop_of[is_own], trips.steps.tracks[is_own], len(spots)))
        halfway.append(supported.spots[is_own].sum(axis=0) / max(is_own.sum(), 1))
    tracks = count_distinct(stop_of_taught, trips.steps.tracks[taught])
    is_stay = 2 * stays > np.bincount(stop_of[lasts])
    return Stops(spots, tracks, is_stay, np.array(by_group), sizes, np.array(halfway))


Feature: TypeAlias = dict[str, Any]
MOST_LINES = 200  # of a group


def track_layers(survey: TripData, found: DestinationEvaluation) -> dict[str, list[Feature]]:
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


def place_layers(stops: Stops, preparation: TripSpec) -> dict[str, list[Feature]]:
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


def visit_layers(stops: Stops, chart: VisitTripSpec) -> dict[str, list[Feature]]:
    """Cells are points at their centres, and have no geometry if the visits have no grid."""
    numbers = chart.numbers(stops.spots)
    centres = chart.centres()[numbers]

    def cells(counts: NDArray, **more: int) -> list[Feature]:
        return [
            _feature(
                "Point",
                _coordinates(centres[at], chart.visit_spec.crs if chart.visit_spec else None),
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
