"""What a source says beside its fixes: ids and times as they were written, and who was tracked."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import WayfoldError
from .database import identifier
from .delimited import is_parquet
from .fixes import FixStore
from .numbers import is_text, number_sql
from .opened import Opened
from .sources import Source, describe, is_path, label_sql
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


def people_of(store: FixStore, column: str) -> NDArray[np.int64]:
    """A number for the person of each track. A track that names nobody is a person of its own."""
    person_of: dict[str, str] = {}
    for opened in store.opened:
        names = opened.raw.columns
        found = [name for name in names if name.casefold() == column.strip().casefold()]
        if not found:
            raise WayfoldError(
                f"There is no column {column} for --person-column. "
                f"The columns are: {', '.join(names)[:500]}."
            )
        rows = opened.rows(f"{label_sql(opened.raw, found[0])} AS owner")
        pairs = rows.filter("fault = 0 AND owner IS NOT NULL").project("track, owner").distinct()
        for track, person in pairs.order("track, owner").fetchall():
            if person_of.setdefault(track, person) != person:
                raise WayfoldError(
                    f"Track {track} belongs to both {person_of[track]} and {person}. "
                    "Give each person's tracks ids of their own, or check --person-column."
                )
    numbers: dict[object, int] = {}
    keys = (person_of.get(track, at) for at, track in enumerate(store.tracks))
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])
