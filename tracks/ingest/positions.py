"""Positions that a table does not give as two plain columns of metres.

They may be boxes around people, a geometry such as `POINT (11 48)`, or two numbers in one field.
`with_position_columns` adds two columns for those. `infer_axes` recognises degrees that are not
named so, and `pixels.py` turns pixels into metres.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from pyproj import CRS
from pyproj.exceptions import CRSError

from ...core.errors import WayfoldError
from .. import database as db
from ..database import Connection, Relation
from ..options import Axes, ReadOptions, SummaryOptions
from ..readers.base import TrackTable
from .columns import PositionKind, candidates, given_column, split_length_name, unit_in
from .rows import ParsedSource

EARTH_RADIUS = 6_378_137  # metres, as the web's Mercator projection has it
MAX_DEGREES_A_SECOND = 0.003  # about the speed of sound

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_POINT = rf"(?i)\s*(?:SRID=\d+;)?POINT\s*Z?M?\s*\(\s*({_NUMBER})\s+({_NUMBER})[^)]*\)\s*"
_PAIR = rf"\s*[\[(]?\s*({_NUMBER})\s*[,; ]\s*({_NUMBER})\s*[\])]?\s*"
_GEOMETRY = r"(?is)\s*(SRID=\d+;)?(MULTI)?(POINT|POLYGON)\s*Z?M?\s*\(.*"
_FIRST_OF_PAIR = "the first of "
_BOX = "(?:bb|bbox|box)"
_BOXES = {  # patterns for the four columns of each kind of box
    "corner": (
        f"{_BOX}?left|{_BOX}x",
        f"{_BOX}?top|{_BOX}y",
        f"{_BOX}?w(idth)?",
        f"{_BOX}?h(eight)?",
    ),
    "centre": ("xcent(er|re)|cx|xc", "ycent(er|re)|cy|yc", "w(idth)?", "h(eight)?"),
    "corners": (
        f"{_BOX}?(x1|xmin|xtl|left)",
        f"{_BOX}?(y1|ymin|ytl|top)",
        f"{_BOX}?(x2|xmax|xbr|right)",
        f"{_BOX}?(y2|ymax|ybr|bottom)",
    ),
}
_FEET = {
    "corner": ("{0} + {2} / 2", "{1} + {3}"),
    "centre": ("{0}", "{1} + {3} / 2"),
    "corners": ("({0} + {2}) / 2", "greatest({1}, {3})"),
}


def with_position_columns(
    database: Connection, table: TrackTable, source: str, position_kind: PositionKind
) -> TrackTable:
    """Add columns for x and y if the rows hold their positions otherwise, and name those."""
    rows, options = table
    names, field = rows.columns, given_column(rows.columns, options, "position", source)
    is_named = options.x_column or options.lat_column or options.zone_column
    if box := _box_columns(names, options, source) if options.box or not is_named else None:
        return _with_feet(table, db.read_sample(database, rows), *box, source)
    has_coordinates = any(candidates(names, role) for role in ("x", "lat"))
    if not field and (is_named or has_coordinates):
        return table
    sample, zones = db.read_sample(database, rows), candidates(names, "zone")
    for column in [field] if field else [*candidates(names, "position"), *names]:
        is_for_zones = position_kind == "zones" or (position_kind == "either" and zones != [column])
        if zones and is_for_zones and not field:
            continue
        geometry = geometry_sql(sample, column)
        may_be_pair = field or candidates([column], "position")
        if geometry and db.mostly_matches(sample, geometry, _POINT):
            return _with_points(table, column, geometry, crs_of(sample, column))
        if may_be_pair and db.mostly_matches(sample, db.text_sql(column), _PAIR):
            return _with_pairs(table, column)
    if field:
        raise WayfoldError(
            f"In {source}, {field} holds no positions such as POINT (11.5 48.1) or 11.5,48.1. "
            "Check `position_column=`."
        )
    return table


def geometry_sql(sample: Relation, column: str) -> str | None:
    """Return SQL for the column as well-known text, or None if it holds no geometries."""
    value, text, dtype = db.quote_name(column), db.text_sql(column), db.column_type(sample, column)
    if dtype == "BLOB":
        text = f"try(st_geomfromwkb({value}))::VARCHAR"
    elif not (dtype.startswith("GEOMETRY") or db.is_text_column(sample, column)):
        return None
    elif db.mostly_matches(sample, text, "0[01][0-9A-Fa-f]{40,}"):  # as PostGIS writes them
        text = f"try(st_geomfromwkb(unhex({text})))::VARCHAR"
    return text if db.mostly_matches(sample, text, _GEOMETRY) else None


def crs_of(sample: Relation, column: str) -> CRS | None:
    """Return the coordinate system that a column of geometries states, in its type or its text."""
    typed = re.fullmatch(r"(?s)GEOMETRY\('(.*)'\)", db.column_type(sample, column))
    (srid,) = db.aggregate_row(
        sample, rf"max(regexp_extract({db.text_sql(column)}, '^SRID=(\d+)', 1))"
    )
    with suppress(CRSError):
        return CRS(typed[1] if typed else f"EPSG:{srid}") if typed or srid else None
    return None


def infer_axes(source: ParsedSource, options: ReadOptions) -> Axes:
    """Return whether two columns with no stated unit are metres, or degrees in some order.

    They are degrees if, as metres, nobody would move and the cells could tell nothing apart.
    """
    columns = source.columns
    if options.unit or options.homography or unit_in(columns.east):
        return "xy"
    roles = ", ".join(
        f"{source.roles[role]} AS {role}" for role in ("track", "time", "east", "north")
    )
    rows = source.sample.project(roles).filter("isfinite(east + north + time) AND east != 0")
    fixes = rows.project("hash(track) AS track, time, east, north").order("1, 2").fetchnumpy()
    points = np.column_stack([fixes["east"], fixes["north"]])
    seconds = np.diff(fixes["time"]) / 1000
    steps = np.hypot(*np.diff(points, axis=0).T)
    if not (moves := (np.diff(fixes["track"]) == 0) & (seconds > 0) & (steps > 0)).any():
        return "xy"
    low, high = np.quantile(points, [0.01, 0.99], axis=0)
    reach, extent = np.maximum(-low, high), (high - low).max()
    cell = options.cell if isinstance(options, SummaryOptions) else None
    is_tiny = cell > 4 * extent if cell else reach.max() > 2 * extent + 1
    is_slow = np.quantile(steps[moves] / seconds[moves], 0.75) < MAX_DEGREES_A_SECOND
    is_slow &= np.median(steps[moves]) < 0.2
    if not (is_tiny and is_slow and reach.max() <= 180 and reach.min() <= 90):
        return "xy"
    if columns.east.startswith(_FIRST_OF_PAIR) and reach.max() <= 90:
        raise WayfoldError(
            f"In {source.name}, {columns.east.removeprefix(_FIRST_OF_PAIR)} could be latitude and "
            "longitude, or the other way round. Add `axes='latlon'` or `axes='lonlat'`."
        )
    return "latlon" if reach[1] > 90 else "lonlat"


def _box_columns(
    names: Sequence[str], options: ReadOptions, source: str
) -> tuple[str, list[str]] | None:
    """Return the kind of box and its four columns. Plain x and y win, unless the box is MOT's."""
    plain_x = next(iter(candidates(names, "x")), None)
    if options.box and (x := given_column(names, options, "x", source) or plain_x):
        if len(columns := list(names[names.index(x) :][:4])) < 4:
            raise WayfoldError(f"In {source}, no three columns follow {x}. Drop `box=`.")
        return options.box, columns
    for kind, patterns in _BOXES.items():
        matches = ([n for n in names if re.fullmatch(p, split_length_name(n)[0])] for p in patterns)
        if len(columns := [found[0] for found in matches if found]) == len(patterns):
            is_mot = plain_x and split_length_name(columns[0])[0] == "bbleft"
            if is_mot or not (plain_x or candidates(names, "lat")):
                return options.box or kind, columns
    return None


def _with_feet(
    table: TrackTable, sample: Relation, kind: str, columns: list[str], source: str
) -> TrackTable:
    """Take the middle of each box's lower edge. In an image, y grows downward."""
    numbers = [f"({db.number_sql(sample, column, source)})" for column in columns]
    x, y = (formula.format(*numbers) for formula in _FEET[kind])
    world_x = [] if table.options.box else candidates(table.rows.columns, "x")
    if world_x and db.aggregate_row(sample, f"count(DISTINCT {db.quote_name(world_x[0])}) > 1")[0]:
        return table  # The tracker has filled in the position on the floor.
    return _with_columns(table, {"foot x [px]": x, "foot y [px]": y}, table.options.axes)


def _with_points(table: TrackTable, column: str, text: str, crs: CRS | None) -> TrackTable:
    x, y = _numbers(text, _POINT)
    axes: Axes | None = ("lonlat" if crs.is_geographic else "xy") if crs else table.options.axes
    if crs and crs.to_epsg() == 3857:  # Its lengths are far from true, away from the equator.
        x, y = f"degrees({x} / {EARTH_RADIUS})", f"degrees(atan(sinh({y} / {EARTH_RADIUS})))"
        axes = "lonlat"
    elif crs and crs.is_projected:
        x, y = (f"{axis} * {crs.axis_info[0].unit_conversion_factor!r}" for axis in (x, y))
    return _with_columns(table, {f"x of {column}": x, f"y of {column}": y}, axes)


def _with_pairs(table: TrackTable, column: str) -> TrackTable:
    name, axes = re.sub(r"[\W_]", "", column.casefold()), table.options.axes
    if not axes and (order := re.search("(lat).*(lon|lng)|(lon|lng).*(lat)", name)):
        axes = "latlon" if order[1] else "lonlat"
    x, y = _numbers(db.text_sql(column), _PAIR)
    return _with_columns(table, {_FIRST_OF_PAIR + column: x, f"the second of {column}": y}, axes)


def _numbers(text: str, pattern: str) -> tuple[str, str]:
    x, y = (f"try_cast(regexp_extract({text}, '^{pattern}$', {n}) AS DOUBLE)" for n in (1, 2))
    return x, y


def _with_columns(table: TrackTable, columns: dict[str, str], axes: Axes | None) -> TrackTable:
    added = ", ".join(f"{sql} AS {db.quote_name(name)}" for name, sql in columns.items())
    named = dict(zip(("x_column", "y_column"), columns, strict=True)) | {"axes": axes}
    return TrackTable(table.rows.project(f"*, {added}"), table.options.model_copy(update=named))
