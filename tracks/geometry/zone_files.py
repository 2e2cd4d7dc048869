"""Reading zones: GeoJSON polygons, or a table with a rectangle or a geometry on each row."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray
from pyproj import CRS, Transformer
from shapely.errors import ShapelyError

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import explain_read_errors, label_sql, number_sql, read_sample, scratch_database
from ..ingest.columns import metres_per_unit, split_length_name
from ..ingest.positions import crs_of, geometry_sql
from ..ingest.sources import ELSEWHERE
from ..options import ZoneTable
from ..readers.base import check_file
from ..readers.data_frame import as_arrow
from ..readers.registry import open_table
from .cells import Zone, Zones
from .window import project

MAX_ZONES = 10_000
ZoneShape = tuple[str, str | None, shapely.Geometry]
"""A name, a floor and a shape. Shapes with the same name and floor make one zone."""

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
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


def read_zones(
    source: str | Path | ZoneTable, crs: str | None, floors: Sequence[str] = ()
) -> Zones:
    """Read zones and project them to metres. Their floors are spelt as in the tracks' `floors`."""
    path = "the table of zones" if isinstance(source, ZoneTable) else Path(source)
    if isinstance(path, Path):
        check_file(path)
    spelling = {_normalise_floor(floor): floor for floor in floors}
    parts: dict[tuple[str, str | None], list[shapely.Geometry]] = {}
    if isinstance(path, Path) and path.suffix.lower() not in _TABLE_SUFFIXES:
        found = _read_polygons(path)
    else:
        found = _read_table(source, str(path), is_for_degrees=crs is not None)
    for name, floor, shape in found:
        if floor and floor not in floors:
            floor = spelling.get(_normalise_floor(floor), floor)
        parts.setdefault((name, floor), []).append(shape)
        if len(parts) > MAX_ZONES:
            raise WayfoldError(f"{path} has over {MAX_ZONES:,} zones. Merge some, or use `cell=`.")
    if not parts:
        raise WayfoldError(f"{path} has no polygons or rectangles. Give each zone one.")
    if any(floors) and (unseen := {floor for _, floor in parts if floor} - set(floors)):
        log.warning(
            f"{path} has zones on floor {', '.join(sorted(unseen))}, where no track is. "
            f"The tracks' floors are: {', '.join(floors)[:200]}."
        )
    zones = []
    for (name, floor), shapes in parts.items():
        shapes = shapely.transform(shapes, lambda xy: np.column_stack(project(crs, *xy.T)))
        if not np.isfinite(shapely.get_coordinates(shapes)).all():
            raise WayfoldError(f"In {path}, {name} is far from the tracks. Put longitude first.")
        shape = shapely.union_all(shapely.make_valid(shapes))
        if name == ELSEWHERE or shape.area == 0:
            raise WayfoldError(f"In {path}, the zone {name} needs an area and a name of its own.")
        zones.append((round(shape.area, 6), Zone(name=name, floor=floor, outline=shape.wkt)))
    return Zones(zones=tuple(zone for _, zone in sorted(zones, key=lambda pair: pair[0])))


def _normalise_floor(floor: str) -> str:
    """Ignore letter case, and the .0 that a data frame adds if the column has a missing value."""
    return re.sub(r"[.,]0+$", "", floor).casefold()


def _read_polygons(path: Path) -> Iterator[ZoneShape]:
    try:
        document = json.loads(path.read_bytes())
        for number, feature in enumerate(document.get("features", [document]), start=1):
            if (geometry := feature.get("geometry", feature)) is None:
                continue
            shape = shapely.from_geojson(json.dumps(geometry))
            if shape.area > 0 or "Polygon" in shape.geom_type:  # not a map's markers and lines
                given = {"id": feature.get("id"), **(feature.get("properties") or {})}
                known = {key.lower(): str(v) for key, v in given.items() if v not in (None, "")}
                name = next((known[key] for key in _NAME_KEYS if key in known), f"zone {number}")
                yield name, known.get("floor"), shape
    except (ValueError, TypeError, AttributeError, ShapelyError) as error:
        raise WayfoldError(f"{path} is not GeoJSON: {error}. Export the zones again.") from None


def _read_table(
    source: str | Path | ZoneTable, path: str, *, is_for_degrees: bool
) -> Iterator[ZoneShape]:
    with scratch_database() as database, explain_read_errors(path):
        if isinstance(source, ZoneTable):
            rows = database.from_arrow(as_arrow(source.frame))
        else:
            rows = open_table(database, Path(source), lambda row: bool(_corner_columns(row)))
        names = _first_match(rows.columns, ["(zone|area)name", *_NAME_KEYS, "zoneid|area|room"])
        sample, corners = read_sample(database, rows), _corner_columns(rows.columns)
        outlines = {
            it: sql for it in rows.columns if not corners and (sql := geometry_sql(sample, it))
        }
        if not (corners or outlines) or not names:
            raise WayfoldError(
                f"{path} is no table of zones, which has the columns name, x_min, y_min, x_max "
                "and y_max, or name and geometry. "
                f"Its columns are: {', '.join(rows.columns)[:500]}."
            )
        floors = _first_match(rows.columns, _FLOOR_KEYS)
        selected = [label_sql(rows, names), label_sql(rows, floors) if floors else "NULL"]
        selected += [number_sql(sample, column, path) for column in corners] or outlines.values()
        records = rows.project(", ".join(selected)).limit(10 * MAX_ZONES + 1).fetchall()
        stated = crs_of(sample, next(iter(outlines))) if outlines and is_for_degrees else None
    if len(records) > 10 * MAX_ZONES:
        raise WayfoldError(f"{path} has over {10 * MAX_ZONES:,} rectangles. Use `cell=`.")
    return _rectangles(records, corners, path) if corners else _geometries(records, stated, path)


def _geometries(records: list[tuple], stated: CRS | None, path: str) -> Iterator[ZoneShape]:
    """Each record has a name, a floor and well-known text. With `stated`, return degrees."""
    to_degrees = stated and Transformer.from_crs(stated, "EPSG:4326", always_xy=True)
    for row, (name, floor, text, *_) in enumerate(records, start=1):
        shape = shapely.from_wkt((text or "").rpartition(";")[2], on_invalid="ignore")
        if not name or shape is None:
            raise WayfoldError(
                f"In {path}, zone {row} ({name or 'no name'}) lacks a name or a polygon. "
                "Fill it in, or delete the row."
            )
        if to_degrees:
            shape = shapely.transform(
                shape, lambda xy: np.column_stack(to_degrees.transform(*xy.T))
            )
        yield name, floor, shape


def _rectangles(records: list[tuple], corners: list[str], path: str) -> Iterator[ZoneShape]:
    """Each record has a name, a floor and the numbers in the columns `corners`."""
    factors = [
        1 if split_length_name(c)[1] in (None, "deg", "px") else metres_per_unit(c, None, path)
        for c in corners
    ]
    values = np.array([record[2:] for record in records], dtype=float).reshape(-1, 4) * factors
    values[np.isinf(values)] = np.nan
    has_sizes = split_length_name(corners[0])[0] == "x"
    corner, opposite = values[:, :2], values[:, 2:] + values[:, :2] * has_sizes
    boxes = np.hstack([np.minimum(corner, opposite), np.maximum(corner, opposite)])
    totals = _rows_of_totals([record[0] or "" for record in records], values, boxes)
    for row, (name, floor, *_) in enumerate(records):
        if row in totals:
            log.info(f"In {path}, row {row + 1} ({name or 'no name'}) is a total, and no zone.")
        elif name and np.isfinite(boxes[row]).all():
            yield name, floor, shapely.box(*boxes[row])
        else:
            raise WayfoldError(
                f"In {path}, zone {row + 1} ({name or 'no name'}) lacks a name or one of "
                f"{', '.join(corners)}. Fill it in, or delete the row."
            )


def _rows_of_totals(names: Sequence[str], values: NDArray, boxes: NDArray) -> set[int]:
    """Return the rows that only sum up others, as a spreadsheet's totals do.

    A zone named Total with a rectangle of its own is not one. `values` has the table's numbers and
    `boxes` the rectangles' bounds, both of shape (n_rows, 4).
    """
    totals, says_total = set[int](), np.array(list(map(_TOTAL.search, names)), dtype=bool)
    is_complete, rows = np.isfinite(values).all(axis=1), np.arange(len(names))
    for row in np.flatnonzero(says_total).tolist():
        # It may sum up the whole table, or the rows since the last total.
        others = is_complete & (rows != row)
        scopes = others & ~says_total, others & (rows < row) & (rows > max(totals, default=-1))
        sums = [values[scope].sum(axis=0) for scope in scopes if scope.any()]
        zones, (low, high) = boxes[scopes[0]], boxes[row].reshape(2, 2)
        holds_all = len(zones) > 1 and (zones[:, :2] >= low).all() and (zones[:, 2:] <= high).all()
        is_sum = any(np.allclose(values[row], total, rtol=1e-3) for total in sums)
        # A name such as "Dim sum" or "Total Fitness" is not enough on its own.
        says_only_total = re.sub(r"(?i)grand|\(.*\)|\W", "", _TOTAL.sub("", names[row])) == ""
        is_blank = np.isnan(values[row]).sum() > 1
        if is_sum or is_blank or (says_only_total and (holds_all or not (high > low).all())):
            totals.add(row)
    if len(names) > 3 and np.allclose(values[-1], values[:-1].sum(axis=0)):  # in any language
        totals.add(len(names) - 1)
    return totals


def _corner_columns(names: Sequence[str]) -> list[str]:
    """Return the four columns that define a rectangle, or none if some are missing."""
    for patterns in _CORNERS:
        columns = [name for pattern in patterns if (name := _first_match(names, [pattern]))]
        if len(columns) == len(patterns):
            return columns
    return []


def _first_match(names: Sequence[str], patterns: Sequence[str]) -> str | None:
    matches = (n for p in patterns for n in names if re.fullmatch(p, split_length_name(n)[0]))
    return next(matches, None)
