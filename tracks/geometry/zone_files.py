"""Zones as analysts draw or type them: GeoJSON polygons, or a table of rectangles."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import explain_read_errors, number_sql, read_sample, scratch_database
from ..ingest.columns import split_length
from ..ingest.sources import ELSEWHERE, label_sql, metres_in
from ..readers.tables import check_file, open_table
from .cells import Zone, Zones
from .window import project

MOST_ZONES = 10_000
Part = tuple[str, str | None, shapely.Geometry]
"""A name, a floor and a shape."""

_TABLES = (".csv", ".tsv", ".txt", ".parquet")
_NAME_KEYS = ("name", "zone", "label", "title", "id")
_FLOOR_KEYS = ("floor", "storey", "level")
_X, _Y = "(x|lon|lng|longitude)", "(y|lat|latitude)"
_TOTAL = re.compile(
    r"\b((grand|sub)?tota+l[est]?|totaux|(zwischen|end)?sum(s|me|ma|a)?|som+[ae]?|(ins)?gesamt\w*"
    r"|overall|ergebnis|yhteensä|razem|celkem|toplam|i alt|итого?|всего)\b|[合総总小][計计]|합계",
    re.IGNORECASE,
)
# Two opposite corners, or one and a size.
_CORNERS = (
    (f"{_X}min|min{_X}", f"{_Y}min|min{_Y}", f"{_X}max|max{_X}", f"{_Y}max|max{_Y}"),
    ("west|left", "south|bottom", "east|right", "north|top"),
    (f"{_X}0", f"{_Y}0", f"{_X}1", f"{_Y}1"),
    (f"{_X}1", f"{_Y}1", f"{_X}2", f"{_Y}2"),
    ("x", "y", "width|w", "height|depth|h"),
)


def read_zones(path: Path, crs: str | None, floors: Sequence[str] = ()) -> Zones:
    """The zones' floors are spelt as the tracks' `floors` are."""
    check_file(path)
    spelling = {_plain_floor(floor): floor for floor in floors}
    parts: dict[tuple[str, str | None], list[shapely.Geometry]] = {}
    for name, floor, shape in (_rectangles if path.suffix.lower() in _TABLES else _polygons)(path):
        floor = floor if not floor or floor in floors else spelling.get(_plain_floor(floor), floor)
        parts.setdefault((name, floor), []).append(shape)
        if len(parts) > MOST_ZONES:
            raise WayfoldError(f"{path} has over {MOST_ZONES:,} zones. Merge some, or use `cell=`.")
    if not parts:
        raise WayfoldError(f"{path} has no polygons or rectangles. Give each zone one.")
    if any(floors) and (unseen := {floor for _, floor in parts if floor} - set(floors)):
        log.warning(
            f"{path} has zones on floor {', '.join(sorted(unseen))}, where no track is. "
            f"The tracks' floors are: {', '.join(floors)[:200]}."
        )
    zones = []
    for (name, floor), shapes in parts.items():
        shapes = shapely.transform(shapes, lambda at: np.column_stack(project(crs, *at.T)))
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise WayfoldError(f"In {path}, {name} is far from the tracks. Put longitude first.")
        shape = shapely.union_all(shapely.make_valid(shapes))
        if name == ELSEWHERE or shape.area == 0:
            raise WayfoldError(f"In {path}, the zone {name} needs an area and a name of its own.")
        zones.append((round(shape.area, 6), Zone(name=name, floor=floor, outline=shape.wkt)))
    return Zones(zones=tuple(zone for _, zone in sorted(zones, key=lambda pair: pair[0])))


def _plain_floor(floor: str) -> str:
    """A data frame writes 1.0 for 1 if the column has a gap."""
    return re.sub(r"[.,]0+$", "", floor).casefold()


def _polygons(path: Path) -> Iterator[Part]:
    try:
        document = json.loads(path.read_bytes())
        for number, feature in enumerate(document.get("features", [document]), start=1):
            if (geometry := feature.get("geometry", feature)) is None:
                continue
            shape = shapely.from_geojson(json.dumps(geometry))
            if shape.area > 0 or "Polygon" in shape.geom_type:  # not a map's markers and lines
                yield *_name_and_floor(feature, number), shape
    except (ValueError, TypeError, AttributeError, ShapelyError) as error:
        raise WayfoldError(f"{path} is not GeoJSON: {error}. Export the zones again.") from None


def _name_and_floor(feature: dict[str, Any], number: int) -> tuple[str, str | None]:
    given = {"id": feature.get("id"), **(feature.get("properties") or {})}
    properties = {
        key.lower(): str(value) for key, value in given.items() if value not in (None, "")
    }
    name = next((properties[key] for key in _NAME_KEYS if key in properties), f"zone {number}")
    return name, properties.get("floor")


def _rectangles(path: Path) -> Iterator[Part]:
    with scratch_database() as database, explain_read_errors(path):
        rows = open_table(database, path, lambda row: bool(_corners(row)))
        named = _first(rows.columns, ["(zone|area)name", *_NAME_KEYS, "zoneid|area|room"])
        if not (corners := _corners(rows.columns)) or not named:
            raise WayfoldError(
                f"{path} is no table of zones, which has the columns name, x_min, y_min, x_max "
                f"and y_max. Its columns are: {', '.join(rows.columns)[:500]}."
            )
        sample, floor = read_sample(database, rows), _first(rows.columns, _FLOOR_KEYS)
        chosen = [label_sql(rows, named), label_sql(rows, floor) if floor else "NULL"]
        chosen += [number_sql(sample, column, str(path)) for column in corners]
        found = rows.project(", ".join(chosen)).limit(10 * MOST_ZONES + 1).fetchall()
    if len(found) > 10 * MOST_ZONES:
        raise WayfoldError(f"{path} has over {10 * MOST_ZONES:,} rectangles. Use `cell=`.")
    units = [
        1 if split_length(it)[1] in (None, "deg") else metres_in(it, None, str(path))
        for it in corners
    ]
    values = np.array([row[2:] for row in found], dtype=float).reshape(-1, 4) * units
    values[np.isinf(values)] = np.nan
    one, other = values[:, :2], values[:, 2:] + values[:, :2] * (split_length(corners[0])[0] == "x")
    boxes = np.hstack([np.minimum(one, other), np.maximum(one, other)])
    totals = _totals([row[0] or "" for row in found], values, boxes)
    for at, (name, level, *_) in enumerate(found):
        if at in totals:
            log.info(f"In {path}, row {at + 1} ({name or 'no name'}) is a total, and no zone.")
        elif name and np.isfinite(boxes[at]).all():
            yield name, level, shapely.box(*boxes[at])
        else:
            raise WayfoldError(
                f"In {path}, zone {at + 1} ({name or 'no name'}) lacks a name or one of "
                f"{', '.join(corners)}. Fill it in, or delete the row."
            )


def _totals(names: Sequence[str], values: NDArray, boxes: NDArray) -> set[int]:
    """The rows that only sum up others. A zone named Total with a rectangle of its own is none."""
    totals, is_named = set[int](), np.array([_TOTAL.search(it) for it in names], dtype=bool)
    is_part, rows = np.isfinite(values).all(axis=1), np.arange(len(names))
    for at in np.flatnonzero(is_named).tolist():
        # It may sum up the whole table, or the rows since the last total.
        others = is_part & (rows != at)
        scopes = others & ~is_named, others & (rows < at) & (rows > max(totals, default=-1))
        sums = [values[scope].sum(axis=0) for scope in scopes if scope.any()]
        parts, (low, high) = boxes[scopes[0]], boxes[at].reshape(2, 2)
        holds_all = len(parts) > 1 and (parts[:, :2] >= low).all() and (parts[:, 2:] <= high).all()
        is_sum = any(np.allclose(values[at], it, rtol=1e-3) for it in sums)
        # A name such as "Dim sum" or "Total Fitness" is not enough on its own.
        is_bare = re.sub(r"(?i)grand|\(.*\)|\W", "", _TOTAL.sub("", names[at])) == ""
        is_blank = np.isnan(values[at]).sum() > 1
        if is_sum or is_blank or (is_bare and (holds_all or not (high > low).all())):
            totals.add(at)
    if len(names) > 3 and np.allclose(values[-1], values[:-1].sum(axis=0)):  # in any language
        totals.add(len(names) - 1)
    return totals


def _corners(names: Sequence[str]) -> list[str]:
    for patterns in _CORNERS:
        found = [name for pattern in patterns if (name := _first(names, [pattern]))]
        if len(found) == len(patterns):
            return found
    return []


def _first(names: Sequence[str], patterns: Sequence[str]) -> str | None:
    found = (name for it in patterns for name in names if re.fullmatch(it, split_length(name)[0]))
    return next(found, None)
