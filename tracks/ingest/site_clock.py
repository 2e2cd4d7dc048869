"""The clock on the site's wall, which gives each moment its hour of the day and its weekday.

Fixes are stored in milliseconds since 1970, whichever clock their source was written on.
"""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo, available_timezones

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import log
from .. import database as db
from ..options import ReadOptions
from ..readers.base import Source, is_path
from ..readers.parquet import ParquetReader
from .fixes import FixStore
from .rows import DAY_MS, FIRST_DATE_MS, ParsedSource
from .time_zones import format_offset, resolve_time_zone
from .times import HAS_ZONE, holds_numbers

HOUR_MS = 3_600_000
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_OFFSET = r"\d:\d\d(?::\d\d)?(?:[.,]\d+)?\s?(?:GMT|UTC)?([-+]\d\d):?(\d\d)?$"
_UTC_NAMES = ("UTC", "Etc/UTC", "Z", "+00:00")


class SiteClock(NamedTuple):
    """How stored times become local ones."""

    zone: str | None
    """A zone's name or an offset such as +02:00. None takes the times as they stand."""
    is_dated: bool
    """False if the times count from the start of a recording or of a day."""
    is_utc: bool = False
    """True if the site's zone is unknown, so that times stay in UTC."""

    @classmethod
    def of(
        cls,
        store: FixStore,
        sources: Sequence[Source],
        options: ReadOptions,
        saved_zone: str | None = None,
    ) -> Self:
        """Take the option's zone, or that which the times state, or else `saved_zone`."""
        first = store.sources[0]
        if store.ended.max() < FIRST_DATE_MS:
            has_clock_times = not holds_numbers(first.sample, first.columns.time)
            is_shifted = options.time_zone and has_clock_times
            return cls(resolve_time_zone(str(options.time_zone)) if is_shifted else None, False)
        if options.time_zone:
            return cls(resolve_time_zone(options.time_zone), True)
        if _is_wall_time(first):
            return cls(None, True)
        zone = _zone_of_type(sources[0], first) or _zone_of_offsets(store.sources) or saved_zone
        if zone is None:
            log.warning("Hours and weekdays are in UTC. For the site's own, add `time_zone=`.")
        return cls(zone, True, is_utc=zone is None)

    def local(self, milliseconds: NDArray) -> NDArray[np.int64]:
        """Return the moments as milliseconds since the site's clock showed 1 January 1970."""
        moments = np.round(milliseconds).astype(np.int64)
        if self.zone is None:
            return moments
        local = pc.local_timestamp(pa.array(moments, pa.timestamp("ms", self.zone)))
        return local.cast(pa.int64()).to_numpy()

    def dayparts(self, milliseconds: NDArray, hours: int) -> dict[str, NDArray[np.int32]]:
        """Return the features `daypart` and `weekend`. Without dates, no day is a weekend's."""
        local = self.local(milliseconds)
        daypart = local % DAY_MS // HOUR_MS // hours * hours
        is_weekend = (weekday_of(local // DAY_MS) >= WEEKDAYS.index("Saturday")) & self.is_dated
        return {"daypart": daypart.astype(np.int32), "weekend": is_weekend.astype(np.int32)}


def weekday_of(days: NDArray) -> NDArray:
    """Return the index in `WEEKDAYS` of days that are counted from 1 January 1970."""
    return (days + WEEKDAYS.index("Thursday")) % 7


def _is_wall_time(source: ParsedSource) -> bool:
    """Return whether the times are dates and hours that name no zone."""
    time, text = source.columns.time, db.text_sql(source.columns.time)
    if holds_numbers(source.sample, time):
        return db.mostly_matches(source.sample, text, r"20\d{12}")  # as in 20240304080000
    return not db.mostly_matches(source.sample, text, HAS_ZONE)


def _zone_of_type(source: Source, parsed: ParsedSource) -> str | None:
    """Return the zone of a column of timestamps, which DuckDB does not keep."""
    if isinstance(parsed.reader, ParquetReader):
        source = pq.read_schema(Path(source)).empty_table()
    frame = None if is_path(source) else nw.from_native(source, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return None
    zone = getattr(frame.schema.get(parsed.columns.time), "time_zone", None)
    zone = zone and re.sub(r"^UTC(?=[-+])", "", zone)
    return None if zone in _UTC_NAMES else zone


def _zone_of_offsets(sources: Sequence[ParsedSource]) -> str | None:
    """Return a zone that has the offsets which the times end in."""
    stated = []
    for source in sources:
        if not db.is_text_column(source.raw, source.columns.time):
            continue
        text = db.text_sql(source.columns.time)
        offset = f"regexp_extract({text}, '{_OFFSET}', ['hours', 'minutes'])"
        rows = source.rows(f"{offset} AS stated").filter("fault = 0 AND stated.hours != ''")
        daily = "stated.hours, stated.minutes, min(time), max(time)"
        for hours, minutes, *times in rows.aggregate(
            daily, f"stated.hours, stated.minutes, time // {DAY_MS}"
        ).fetchall():
            sign = -1 if hours.startswith("-") else 1
            shift = timedelta(hours=int(hours), minutes=sign * int(minutes or 0))
            stated += [(datetime.fromtimestamp(time / 1000, UTC), shift) for time in times]
    if not any(shifts := {shift for _, shift in stated}):
        return None
    if len(shifts) == 1:
        return format_offset(int(shifts.pop().total_seconds()))
    for name in sorted(available_timezones()):
        if all(moment.astimezone(ZoneInfo(name)).utcoffset() == shift for moment, shift in stated):
            return name
    raise WayfoldError(
        f"The times in {sources[0].name} have the offsets of several time zones, so their hours "
        "are on no one clock. Give the site's with `time_zone=`."
    )
