"""Opening one source: find its reader, choose its columns, and build the SQL for each role."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.progress import log
from .. import database as db
from ..database import Connection
from ..options import ReadOptions
from ..readers.base import ReadRequest, Source, TrackReader, TrackTable, is_path, source_name
from ..readers.registry import find_reader
from . import stay_rows
from .checks import check_one_path_per_id
from .columns import (
    Columns,
    PositionKind,
    candidates,
    find_columns,
    given_column,
    is_header,
    is_named_after,
    metres_per_unit,
    recording_candidates,
    unit_in,
)
from .pixels import homography_matrix, to_metres_sql
from .positions import infer_axes, with_position_columns
from .rows import FIRST_DATE_MS, RECORDING_ROLES, ParsedSource, RowFilter
from .time_columns import best_of_equal_times, with_time_column
from .time_zones import resolve_time_zone
from .times import holds_numbers

ELSEWHERE = "elsewhere"
"""The cell of a fix that is in no zone."""


def open_source(
    database: Connection,
    source: Source,
    options: ReadOptions,
    name: str,
    is_only_source: bool,
    position_kind: PositionKind,
    chosen_columns: Mapping[tuple[str, ...], Columns],
) -> ParsedSource:
    """Open a source and work out how to read it, from its header and its first rows.

    `name` is the id of its track if it has no ids. `chosen_columns` has the columns of earlier
    sources by their header. A source with one of those headers gets the same, unchecked.
    """
    if options.time_zone:
        database.execute(f"SET TimeZone = {db.quote_text(resolve_time_zone(options.time_zone))}")
    row_filter, label = RowFilter.from_options(database, options), source_name(source)
    reader, table = open_rows(database, source, options, name, is_only_source, position_kind)
    raw, options = table

    header, sample = tuple(raw.columns), db.read_sample(database, raw)
    earlier = chosen_columns.get(header)
    if not options.time_column and len(tied := candidates(header, "time")) > 1:
        trials = (options.model_copy(update={"time_column": column}) for column in tied)
        choices = [find_columns(header, trial, label, position_kind) for trial in trials]
        parsed = ParsedSource(label, reader, header, raw, sample, choices[0], {}, row_filter)
        time = earlier.time if earlier else best_of_equal_times(parsed, choices, options)
        options = options.model_copy(update={"time_column": time})
    columns = earlier or stay_rows.adjust_columns(
        find_columns(header, options, label, position_kind), sample, options
    )
    parsed = ParsedSource(label, reader, header, raw, sample, columns, {}, row_filter)
    roles = _required_roles(parsed, options, name)
    if not (earlier or columns.geographic or columns.by_zone):
        axes = options.axes or infer_axes(replace(parsed, roles=roles), options)
        if (columns := columns.with_axes(axes)).geographic:
            parsed = replace(parsed, columns=columns)
            roles = _required_roles(parsed, options, name)
    if not earlier:
        columns = replace(columns, recordings=_find_recordings(parsed, roles["time"], options))
    keys = zip(("person", *RECORDING_ROLES), (columns.person, *columns.recordings), strict=False)
    roles |= {role: f"nullif({db.label_sql(raw, column)}, '')" for role, column in keys if column}
    parsed = replace(
        parsed, columns=columns, roles=roles, is_own_recording=options.ids == "restart"
    )
    if earlier:
        return stay_rows.with_chosen_duration(parsed, options)
    parsed = stay_rows.find_duration(parsed, options)
    check_one_path_per_id(parsed, options)
    log.info(f"Reading {label} as {reader.format_name}: {_describe_columns(parsed, options)}.")
    return parsed


def open_rows(
    database: Connection,
    source: Source,
    options: ReadOptions,
    name: str,
    is_only_source: bool,
    position_kind: PositionKind,
) -> tuple[TrackReader, TrackTable]:
    """Return a source's reader and its rows, with columns added for a position or a time."""
    reader = find_reader(source := Path(source) if is_path(source) else source, options)
    request = ReadRequest(database, options, name, is_only_source, partial(is_header, options))
    table = with_time_column(reader.open(source, request))
    return reader, with_position_columns(database, table, source_name(source), position_kind)


def original_keys(source: ParsedSource) -> pa.Table:
    """Return `track_id` and `time` for each fix, in the store's order, as the source has them.

    The user can then join results to their own table.
    """
    columns = source.columns
    time, is_number = db.quote_name(columns.time), holds_numbers(source.sample, columns.time)
    if is_number and db.is_text_column(source.raw, columns.time):
        time = db.number_sql(source.sample, columns.time, source.name)
    track = db.quote_name(columns.track) if columns.track else "NULL"
    rows = source.rows(f"{track} AS given_id", f"{time} AS given_time").filter("fault = 0")
    as_timestamp = source.reader.has_unix_times or (columns.date and not is_number)
    ids = "given_id" if columns.track and not source.id_prefix else "track"
    times = "to_timestamp(time / 1000)" if as_timestamp else "given_time"
    selected = f"{ids} AS track_id, {times} AS time"
    keys = rows.order("track, time, given_time").project(selected).to_arrow_table()
    if not source.reader.has_typed_ids:
        with suppress(pa.ArrowInvalid):  # ids become numbers if that loses nothing
            numbers = keys["track_id"].cast(pa.int64())
            if pc.all(pc.equal(numbers.cast(pa.string()), keys["track_id"])).as_py():
                keys = keys.set_column(0, "track_id", numbers)
    return keys


def _required_roles(source: ParsedSource, options: ReadOptions, default_id: str) -> dict[str, str]:
    """Return the SQL for the five roles that every source has."""
    raw, columns, name = source.raw, source.columns, source.name
    track = db.label_sql(raw, columns.track) if columns.track else db.quote_text(default_id)
    floor = f"coalesce({db.label_sql(raw, columns.floor)}, '')" if columns.floor else "''"
    if columns.by_zone:
        # The cell, `zone` or `zone@floor`, is stored in place of the floor, which is a label too.
        zone = f"nullif(nfc_normalize({db.label_sql(raw, columns.east)}), '')"
        floor = f"concat_ws('@', coalesce({zone}, {db.quote_text(ELSEWHERE)}), nullif({floor}, ''))"
        east = north = "0::DOUBLE"
    else:
        in_degrees = columns.geographic
        unit = "px" if options.homography else options.unit
        east, north = (
            db.number_sql(source.sample, column, name, comma_is_decimal=in_degrees)
            + f" * {1 if in_degrees else metres_per_unit(column, unit, name)}::DOUBLE"
            for column in (columns.east, columns.north)
        )
        if options.homography and not in_degrees:
            east, north = to_metres_sql(homography_matrix(options.homography), east, north)
    time = stay_rows.start_time_sql(source, options)
    return {"track": track, "time": time, "east": east, "north": north, "floor": floor}


def _find_recordings(source: ParsedSource, time: str, options: ReadOptions) -> tuple[str, ...]:
    """Return columns such as `video` or `day`, in each of whose values the ids may start again."""
    columns, given = source.columns, given_column(source.header, options, "recording", source.name)
    used = columns.track, columns.person, columns.time, columns.east, options.day_column, given
    recordings = [given] if given else []
    for column in recording_candidates([n for n in source.header if n not in used], columns.track):
        n_values, n_rows, latest = db.aggregate_row(
            source.sample, f"count(DISTINCT {db.quote_name(column)}), count(*), max({time})"
        )
        repeats_the_date = is_named_after(column, "day") and (latest or 0) > FIRST_DATE_MS
        if 2 * n_values <= n_rows and not repeats_the_date:  # `seq` may only number the rows
            recordings.append(column)
    return tuple(recordings[: len(RECORDING_ROLES)])


def _describe_columns(source: ParsedSource, options: ReadOptions) -> str:
    """Return the chosen columns and units in words, so that the user can see a wrong guess."""
    columns = source.columns
    if columns.by_zone:
        position = f"zones in {columns.east}"
    else:
        unit = "degrees" if columns.geographic else options.unit or unit_in(columns.east) or "m"
        unit = "px, by the homography" if options.homography and not columns.geographic else unit
        position = f"positions in {columns.east} and {columns.north} ({unit})"
    duration = columns.duration and _example(source, columns.duration, "duration")
    choices = [
        f"ids in {columns.track}" if columns.track else "no ids, so one track",
        columns.person and f"people in {columns.person}",
        f"times in {columns.time}{_example(source, columns.time, 'time')}",
        columns.end and f"ends of stays in {columns.end}",
        columns.duration and f"lengths of stays in {columns.duration}{duration}",
        position,
        columns.floor and f"floors in {columns.floor}",
    ]
    return "; ".join(filter(None, choices))


def _example(source: ParsedSource, column: str, role: str) -> str:
    """Return one value and how it was read, which shows the unit and the order of day and month."""
    values = source.sample.project(f"{db.text_sql(column)}, {source.roles[role]} AS ms")
    for text, milliseconds in values.filter("ms > 0").limit(1).fetchall():
        if role == "time" and FIRST_DATE_MS < milliseconds < 1e14:
            return f" ({text} is {np.datetime64(milliseconds // 1000, 's')} UTC)"
        return f" ({text} is {milliseconds / 1000} s)"
    return ""
