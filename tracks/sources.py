"""Every kind of input as rows of one shape: track, millisecond, east, north, floor, fault."""

from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from ..errors import WayfoldError
from .columns import METRES, Columns, Wanted, find_columns, is_header, unit_in
from .database import Connection, Relation, identifier, literal, sample_of
from .delimited import check_file, open_table
from .gpx import read_gpx
from .numbers import number_sql
from .petrack import petrack_comments, read_petrack
from .selection import Selection
from .settings import ReadSettings
from .times import seconds_sql

Source: TypeAlias = str | PathLike[str] | pa.Table | Any
"""A file, an Arrow table, or a pandas or Polars data frame."""

ELSEWHERE = "elsewhere"
FAULTS = (
    "no_position",
    "no_time",
    "no_id",
    "no_lock",
    "not_on_earth",
    "excluded",
    "outside_period",
)
"""Why a row is no fix. A row's `fault` is its place here, from 1, or 0."""


@dataclass(frozen=True)
class Opened:
    name: str  # of the source, for messages
    raw: Relation  # the source as it is
    sample: Relation  # of that
    columns: Columns
    roles: str  # SQL for track, time, east, north and floor
    selection: Selection
    prefix: tuple[str, ...] = ()  # SQL for what else tells tracks of one id apart

    def rows(self, *more: str) -> Relation:
        """Those five, then `more` expressions on the source's own columns, then the fault."""
        geographic = self.columns.geographic
        faults = [
            "NOT coalesce(abs(east) < 1e15 AND abs(north) < 1e15, false)",
            "time IS NULL",
            "track IS NULL",
            f"{geographic} AND east = 0 AND north = 0",
            f"{geographic} AND (abs(north) > 90 OR east < -180 OR east > 360)",
            *self.selection,
        ]
        cases = " ".join(f"WHEN {test} THEN {code}" for code, test in enumerate(faults, start=1))
        rows = self.raw.project(", ".join([self.roles, *more]))
        rows = rows.project(f"*, CASE {cases} ELSE 0 END::TINYINT AS fault")
        if not self.prefix:
            return rows
        whole = f"concat_ws(':', {', '.join(self.prefix)}, track)"
        return rows.project(f"* REPLACE (if(fault = 0, {whole}, track) AS track)")


def is_path(source: Source) -> bool:
    return isinstance(source, str | PathLike)


def is_track_format(path: Path) -> bool:
    """Whether the file is of a kind that only ever holds raw tracks."""
    return path.suffix.lower() == ".gpx" or petrack_comments(path) is not None


def describe(source: Source) -> str:
    return str(Path(source)) if is_path(source) else "the table"


def as_arrow(source: Source) -> pa.Table:
    try:
        return pa.table(source)
    except (TypeError, ValueError) as error:
        raise WayfoldError(
            f"Cannot use this {type(source).__name__} as a table: {error}. "
            "Give a file, an Arrow table or a data frame."
        ) from None


def open_source(
    database: Connection,
    source: Source,
    settings: ReadSettings,
    name: str,
    *,
    alone: bool,
    wanted: Wanted = "coordinates",
) -> Opened:
    """`name` is the id of the source's track, if it has no ids."""
    selection = Selection.of(database, settings)
    if not is_path(source):
        rows = database.from_arrow(as_arrow(source))
    else:
        check_file(path := Path(source))
        if path.suffix.lower() == ".gpx":
            rows, settings = database.from_arrow(read_gpx(path, name)), ReadSettings(time_unit="s")
        elif (comments := petrack_comments(path)) is not None:
            # Each recording numbers its people from 1.
            prefix = "" if alone else f"{name}:"
            rows, settings = read_petrack(database, path, comments, settings, prefix)
        else:
            rows = open_table(database, path, partial(is_header, settings=settings))
    columns = find_columns(rows.columns, settings, describe(source), wanted)
    sample = sample_of(database, rows)
    roles = _roles(rows, sample, columns, settings, name, describe(source))
    return Opened(describe(source), rows, sample, columns, roles, selection)


def _roles(
    rows: Relation,
    sample: Relation,
    columns: Columns,
    settings: ReadSettings,
    name: str,
    source: str,
) -> str:
    track = label_sql(rows, columns.track) if columns.track else literal(name)
    floor = f"coalesce({label_sql(rows, columns.floor)}, '')" if columns.floor else "''"
    if columns.by_zone:
        # The whole cell takes the place of the floor, which is a label too.
        zone = f"nullif(nfc_normalize({label_sql(rows, columns.east)}), '')"
        zone = f"coalesce({zone}, {literal(ELSEWHERE)})"
        east = north = "0::DOUBLE"
        floor = f"concat_ws('@', {zone}, nullif({floor}, ''))"
    else:
        east, north = (
            number_sql(sample, column, source, comma_is_decimal=columns.geographic)
            + f" * {1 if columns.geographic else metres_in(column, settings.unit, source)}::DOUBLE"
            for column in (columns.east, columns.north)
        )
    seconds = seconds_sql(rows, sample, columns, settings, source)
    time = f"try_cast(round(1000 * ({seconds})) AS BIGINT)"
    roles = {"track": track, "time": time, "east": east, "north": north, "floor": floor}
    if columns.person:
        roles["person"] = f"nullif({label_sql(rows, columns.person)}, '')"
    return ", ".join(f"{sql} AS {role}" for role, sql in roles.items())


def label_sql(rows: Relation, column: str) -> str:
    text = f"{identifier(column)}::VARCHAR"
    # A data frame turns a column of whole numbers into floats as soon as one is missing.
    if str(rows.types[rows.columns.index(column)]) in ("DOUBLE", "FLOAT"):
        return f"nullif(regexp_replace({text}, '\\.0$', ''), 'nan')"
    return text


def metres_in(column: str, given: str | None, source: str) -> float:
    """How many there are in the column's unit."""
    unit = given or unit_in(column) or "m"
    if unit not in METRES:
        raise WayfoldError(
            f"In {source}, {column} is not in a unit of length. Convert it to metres, "
            "or name degrees with --lat-column and --lon-column."
        )
    return METRES[unit]
