"""What a source says beside its fixes: ids and times as they were written, and who was tracked."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from .database import identifier
from .delimited import is_parquet
from .numbers import is_text, number_sql
from .opened import Opened
from .sources import Source, describe, is_path
from .times import is_written


def given_keys(opened: Opened, source: Source) -> pa.Table:
    """`track_id` and `time` of each fix in the store's order, fit to be joined to the source."""
    columns, raw = opened.columns, opened.raw
    time = identifier(columns.time)
    if is_text(raw, columns.time) and not is_written(opened.sample, columns):
        time = number_sql(opened.sample, columns.time, describe(source))
    named = f"{identifier(columns.track) if columns.track else 'NULL'} AS given_id"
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
