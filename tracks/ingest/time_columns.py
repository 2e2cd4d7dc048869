"""Tables with several columns of time: one for each part of a date, or several that agree."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...core.errors import WayfoldError
from .. import database as db
from ..options import ReadOptions
from ..readers.base import TrackTable
from .columns import Columns, candidates
from .rows import DAY_MS, FIRST_DATE_MS, ParsedSource
from .stay_rows import start_time_sql

_PARTS = ("year|yr|yyyy", "month|mon", "day|dd", "hours?|hr|hh", "min(ute)?s?", "sec(ond)?s?|ss")


def with_time_column(table: TrackTable) -> TrackTable:
    """Join the columns of year, month, day, hour, minute and any second, if there is no time."""
    rows, options = table
    if options.time_column or candidates(rows.columns, "time"):
        return table
    parts = [
        next((name for name in rows.columns if re.fullmatch(part, name.casefold())), None)
        for part in _PARTS
    ]
    if not all(parts[:5]):
        return table
    used = [db.quote_name(name) for name in parts if name]
    numbers = [f"replace({name}::VARCHAR, ',', '.')::DOUBLE" for name in used]
    whole = ", ".join(f"{number}::BIGINT" for number in numbers[:5])
    time = f"try(make_timestamp({whole}, {numbers[5] if parts[5] else 0}))"
    return TrackTable(rows.project(f"* EXCLUDE ({', '.join(used)}), {time} AS time"), options)


def best_of_equal_times(
    source: ParsedSource, choices: Sequence[Columns], options: ReadOptions
) -> str | None:
    """Return one of the choices' time columns, or None unless their clocks all run alike.

    It prefers a time with a date, and then the finest.
    """
    try:
        clocks = [start_time_sql(replace(source, columns=it), options) for it in choices]
    except WayfoldError:
        return None
    selected = ", ".join(f"coalesce({sql}::DOUBLE, 'nan') AS t{i}" for i, sql in enumerate(clocks))
    times = np.array(list(source.sample.project(selected).fetchnumpy().values()))
    is_read = np.isfinite(times).all(axis=0)
    if 2 * is_read.sum() <= len(is_read):
        return None
    elapsed = (times := times[:, is_read]) - times[:, :1]
    # A time of day starts again at midnight, and any clock may be rounded to the second.
    drift = np.abs((elapsed - elapsed[0] + DAY_MS / 2) % DAY_MS - DAY_MS / 2).max()
    if not drift <= min(1000, np.ptp(elapsed[0]) / 10 - 1):
        return None
    scores = [(it.max() > FIRST_DATE_MS, np.ptp(it) >= DAY_MS, len(np.unique(it))) for it in times]
    return choices[scores.index(max(scores))].time
