"""Finding receivers whose date is wrong by years for some of a track's fixes.

GPS counts weeks in ten bits, so a date may be off by 1,024 weeks (the week number rollover), which
can be corrected. A clock that has lost its setting starts again from a day such as 1 January 1970,
which cannot, and so those fixes are dropped.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from itertools import combinations, groupby

from ...core.progress import log
from ..database import Connection
from .rows import DAY_MS, ParsedSource
from .spool import Spool

ROLLOVER_DAYS = 1024 * 7
TOLERANCE_DAYS = 31
GAP_DAYS = 366  # without a fix, between two periods of a track

_EPOCH = date(1970, 1, 1)
# Where clocks start: Unix, DOS and GPS, GPS's second count of weeks, and most clock chips.
_ORIGINS = _EPOCH, date(1980, 1, 1), date(1999, 8, 22), date(2000, 1, 1)
Period = tuple[int, int]
"""The first and the last day, counted from 1970."""


def correct_clock_faults(
    database: Connection, spool: Spool, sources: Sequence[ParsedSource]
) -> list[ParsedSource] | None:
    """Return the sources with their faulty dates moved or marked, or None if they have none."""
    _, began, ended = spool.track_spans()
    if (ended - began).max() < GAP_DAYS * DAY_MS:
        return None
    periods = database.sql(
        f"""WITH days AS (SELECT DISTINCT track, floor(time / {DAY_MS})::BIGINT AS day
                          FROM read_parquet('{spool.path}')),
            marked AS (SELECT *, day - lag(day, 1, day) OVER own > {GAP_DAYS} AS is_new FROM days
                       WINDOW own AS (PARTITION BY track ORDER BY day)),
            numbered AS (SELECT *, sum(is_new::INT) OVER (PARTITION BY track ORDER BY day) AS period
                         FROM marked)
            SELECT track, min(day), max(day) FROM numbered GROUP BY track, period ORDER BY ALL"""
    ).fetchall()
    shifts, resets = dict[Period, int](), set[Period]()
    for _, rows in groupby(periods, key=lambda row: row[0]):
        for early, late in combinations([row[1:] for row in rows], 2):
            days = round((late[0] - early[0]) / ROLLOVER_DAYS) * ROLLOVER_DAYS
            if days and max(early[0] + days - late[1], late[0] - early[1] - days) <= TOLERANCE_DAYS:
                is_future = late[0] > (date.today() - _EPOCH).days + TOLERANCE_DAYS
                shifts[late if is_future else early] = -days if is_future else days
            elif _starts_at_origin(early) and late[0] > early[1] + 5 * GAP_DAYS:
                resets.add(early)
    if not (shifts or resets):
        return None
    if shifts:
        log.info("Some dates were off by 1,024 weeks, as a GPS receiver's can be, and were moved.")
    cases = [f"WHEN {_within_sql(period)} THEN {days * DAY_MS}" for period, days in shifts.items()]
    time = f"time + CASE {' '.join(cases)} ELSE 0 END" if shifts else "time"
    is_reset = " OR ".join(map(_within_sql, sorted(resets))) or "false"
    return [replace(source, corrected_time=time, clock_reset=is_reset) for source in sources]


def _starts_at_origin(period: Period) -> bool:
    offsets = (period[0] - (origin - _EPOCH).days for origin in _ORIGINS)
    return period[0] < 0 or any(-1 <= offset <= TOLERANCE_DAYS for offset in offsets)


def _within_sql(period: Period) -> str:
    return f"time BETWEEN {period[0] * DAY_MS} AND {(period[1] + 1) * DAY_MS - 1}"
