"""What a source says beside its fixes: ids and times as they were written, and who was tracked."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import (
    Connection,
    Relation,
    aggregate_row,
    is_text,
    number_sql,
    quote_name,
    quote_text,
    read_sample,
)
from ..options import ReadOptions
from ..readers.gpx import read_gpx
from ..readers.petrack import petrack_comments, read_petrack
from ..readers.tables import check_file, is_parquet, open_table
from .columns import (
    METRES,
    Columns,
    PositionKind,
    find_columns,
    is_header,
    is_named_after,
    named_column,
    recording_candidates,
    unit_in,
)
from .rows import FIRST_DATE, RECORDINGS, ParsedSource, Selection, check_one_mover
from .stay_rows import start_sql, with_columns_of_stays, with_lengths, with_same_lengths
from .times import is_written

# Opening every kind of input, and choosing its columns.

Source: TypeAlias = str | PathLike[str] | pa.Table | Any
"""A file, an Arrow table, or a pandas or Polars data frame."""

ELSEWHERE = "elsewhere"


def is_path(source: Source) -> bool:
    return isinstance(source, str | PathLike)


def is_track_format(path: Path) -> bool:
    """Whether the file is of a kind that only ever holds raw tracks."""
    return path.suffix.lower() == ".gpx" or petrack_comments(path) is not None


def source_name(source: Source) -> str:
    return str(Path(source)) if is_path(source) else "the table"


def as_arrow(source: Source) -> pa.Table:
    try:
        return pa.table(_with_plain_columns(source) if hasattr(source, "iloc") else source)
    except (TypeError, ValueError) as error:
        raise WayfoldError(
            f"Cannot use this {type(source).__name__} as a table: {error}. "
            "Give a file, an Arrow table or a data frame."
        ) from None


def _with_plain_columns(frame: Any) -> Any:
    """A pandas column that Arrow or DuckDB cannot hold, as one of mixed objects, becomes text."""
    plain = frame.copy(deep=False)
    for at, kind in enumerate(frame.dtypes if frame.ndim == 2 else ()):
        if kind == np.float16:
            plain.isetitem(at, frame.iloc[:, at].astype(float))
        elif kind.kind in "Oc" and not _has_one_type(frame.iloc[:, at]):
            plain.isetitem(at, frame.iloc[:, at].astype(object).map(str, na_action="ignore"))
    return plain


def _has_one_type(column: Any) -> bool:
    try:
        kind = pa.array(column).type
    except (pa.ArrowException, TypeError, OverflowError):
        return False
    return not (pa.types.is_dictionary(kind) and isinstance(kind.value_type, pa.ExtensionType))


def open_source(
    database: Connection,
    source: Source,
    settings: ReadOptions,
    name: str,
    *,
    alone: bool,
    wanted: PositionKind = "coordinates",
    alike: Mapping[tuple[str, ...], Columns],
) -> ParsedSource:
    """`name` is the id of the source's track, if it has no ids.

    `alike` has the columns chosen for earlier sources, by their header. They are chosen again.
    """
    selection, label = Selection.of(database, settings), source_name(source)
    if not is_path(source):
        kind, rows = "a data frame", database.from_arrow(as_arrow(source))
    else:
        check_file(path := Path(source))
        if path.suffix.lower() == ".gpx":
            kind, settings = "GPX", ReadOptions(time_unit="s")
            rows = database.from_arrow(read_gpx(path, name))
        elif (comments := petrack_comments(path)) is not None:
            # Each recording numbers its people from 1.
            kind, prefix = "PeTrack", "" if alone else f"{name}:"
            rows, settings = read_petrack(database, path, comments, settings, prefix)
        else:
            kind = "Parquet" if is_parquet(path) else "CSV"
            rows = open_table(database, path, partial(is_header, settings=settings))
    sample, earlier = read_sample(database, rows), alike.get(tuple(rows.columns))
    columns = earlier or find_columns(rows.columns, settings, label, wanted)
    columns = earlier or with_columns_of_stays(columns, sample, settings)
    opened = ParsedSource(label, tuple(rows.columns), rows, sample, columns, {}, selection)
    roles = _roles(opened, settings, name)
    if not earlier:
        columns = replace(columns, recordings=_recordings(opened, roles["time"], settings))
    for role, column in (
        ("person", columns.person),
        *zip(RECORDINGS, columns.recordings, strict=False),
    ):
        if column:
            roles[role] = f"nullif({label_sql(rows, column)}, '')"
    opened = replace(opened, columns=columns, roles=roles)
    if earlier:
        return with_same_lengths(opened, settings)
    opened = with_lengths(opened, settings)
    check_one_mover(opened, settings)
    log.info(f"Reading {label} as {kind}: {_choices(opened, settings)}.")
    return opened


def _roles(opened: ParsedSource, settings: ReadOptions, name: str) -> dict[str, str]:
    rows, columns, source = opened.raw, opened.columns, opened.name
    track = label_sql(rows, columns.track) if columns.track else quote_text(name)
    floor = f"coalesce({label_sql(rows, columns.floor)}, '')" if columns.floor else "''"
    if columns.by_zone:
        # The whole cell takes the place of the floor, which is a label too.
        zone = f"nullif(nfc_normalize({label_sql(rows, columns.east)}), '')"
        zone = f"coalesce({zone}, {quote_text(ELSEWHERE)})"
        east = north = "0::DOUBLE"
        floor = f"concat_ws('@', {zone}, nullif({floor}, ''))"
    else:
        east, north = (
            number_sql(opened.sample, column, source, comma_is_decimal=columns.geographic)
            + f" * {1 if columns.geographic else metres_in(column, settings.unit, source)}::DOUBLE"
            for column in (columns.east, columns.north)
        )
    time = start_sql(opened, settings)
    return {"track": track, "time": time, "east": east, "north": north, "floor": floor}


def _recordings(opened: ParsedSource, time: str, settings: ReadOptions) -> tuple[str, ...]:
    """Columns such as `video` or `day`, in each of whose values the ids may start again."""
    names, columns = opened.raw.columns, opened.columns
    given = named_column(names, settings, "recording", opened.name)
    taken = columns.track, columns.person, columns.time, columns.east, settings.day_column, given
    found = [given] if given else []
    for column in recording_candidates([it for it in names if it not in taken], columns.track):
        values, rows, latest = aggregate_row(
            opened.sample, f"count(DISTINCT {quote_name(column)}), count(*), max({time})"
        )
        is_in_the_time = is_named_after(column, "day") and (latest or 0) > FIRST_DATE
        if 2 * values <= rows and not is_in_the_time:  # `seq` may number the rows
            found.append(column)
    return tuple(found[: len(RECORDINGS)])


def _choices(opened: ParsedSource, settings: ReadOptions) -> str:
    """The columns and units that were chosen, in words."""
    columns = opened.columns
    if columns.by_zone:
        place = f"zones in {columns.east}"
    else:
        unit = "degrees" if columns.geographic else settings.unit or unit_in(columns.east) or "m"
        place = f"positions in {columns.east} and {columns.north} ({unit})"
    length = columns.duration and _spelling(opened, columns.duration, "held")
    choices = [
        f"ids in {columns.track}" if columns.track else "no ids, so one track",
        columns.person and f"people in {columns.person}",
        f"times in {columns.time}{_spelling(opened, columns.time, 'time')}",
        columns.end and f"ends of stays in {columns.end}",
        columns.duration and f"lengths of stays in {columns.duration}{length}",
        place,
        columns.floor and f"floors in {columns.floor}",
    ]
    return "; ".join(filter(None, choices))


def _spelling(opened: ParsedSource, column: str, role: str) -> str:
    """One value and what it was read as, which shows the unit and the order of day and month."""
    values = opened.sample.project(f"{quote_name(column)}::VARCHAR, {opened.roles[role]} AS ms")
    for given, milliseconds in values.filter("ms > 0").limit(1).fetchall():
        is_date = role == "time" and FIRST_DATE < milliseconds < 1e14
        meant = np.datetime64(milliseconds // 1000, "s") if is_date else milliseconds / 1000
        return f" ({given} is {meant}{' UTC' if is_date else ' s'})"
    return ""


def label_sql(rows: Relation, column: str) -> str:
    text = f"{quote_name(column)}::VARCHAR"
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
            "or name degrees with `lat_column=` and `lon_column=`."
        )
    return METRES[unit]


def original_keys(opened: ParsedSource) -> pa.Table:
    """`track_id` and `time` of each fix in the store's order, fit to be joined to the source."""
    columns, raw = opened.columns, opened.raw
    source = opened.name if opened.name != "the table" else None
    time = quote_name(columns.time)
    if is_text(raw, columns.time) and not is_written(opened.sample, columns):
        time = number_sql(opened.sample, columns.time, source_name(source))
    named = f"{quote_name(columns.track) if columns.track else 'NULL'} AS given_id"
    rows = opened.rows(named, f"{time} AS given_time").filter("fault = 0")
    is_gpx = is_path(source) and Path(source).suffix.lower() == ".gpx"
    is_clock = columns.date and is_written(opened.sample, columns)
    chosen = [
        f"{'given_id' if columns.track and not opened.prefix else 'track'} AS track_id",
        f"{'to_timestamp(time / 1000)' if is_gpx or is_clock else 'given_time'} AS time",
    ]
    keys = rows.order("track, time, given_time").project(", ".join(chosen)).to_arrow_table()
    if is_path(source) and not is_parquet(Path(source)):
        with suppress(pa.ArrowInvalid):  # text has no types: ids are numbers if that loses nothing
            numbers = keys["track_id"].cast(pa.int64())
            if pc.all(pc.equal(numbers.cast(pa.string()), keys["track_id"])).as_py():
                keys = keys.set_column(0, "track_id", numbers)
    return keys
