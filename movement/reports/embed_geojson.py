"""The two GeoJSON files of an `embed` run: its stops, and its groups of similar trips.

Coordinates are in degrees or in the tracks' own metres. No feature has an id or a clock time.
"""

import json
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...algorithms.destinations.evaluation import DestinationEvaluation
from ...algorithms.destinations.sharing import DestinationCounts
from ...storage.files import write_whole
from ...tracks.geometry.projection import unproject
from ...tracks.trips import TripData, TripSpec
from ...tracks.visit_trips import VisitTripSpec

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
