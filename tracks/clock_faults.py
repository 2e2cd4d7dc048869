"""Receivers whose date is wrong by years for some of a track's fixes.

GPS counts weeks in ten bits, so a date may be off by 1,024 weeks, which can be put right. A clock
that has lost its setting starts again from a day such as 1 January 1970, which cannot.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from itertools import combinations, groupby

from ..progress import log
from .database import Connection
from .opened import DAY, Opened
from .spool import Spool

ROLLOVER = 1024 * 7  # days
NEAR = 31  # days
APART = 366  # days without a fix, between two periods of a track


def _day(year: int, month: int, day: int) -> int:
    return (date(year, month, day) - date(1970, 1, 1)).days


# Where clocks start: Unix, DOS and GPS, GPS's second count of weeks, and most clock chips.
ORIGINS = 0, _day(1980, 1, 1), _day(1999, 8, 22), _day(2000, 1, 1)
Period = tuple[int, int]
"""The first and the last day, from 1970."""


def with_true_clocks(
    database: Connection, spool: Spool, every: Sequence[Opened]
) -> list[Opened] | None:
    """The sources with their faulty dates moved or marked, or None if they have none."""
    _, began, ended = spool.spans()
    if (ended - began).max() < APART * DAY:
        return None
    periods = database.sql(
        f"""WITH days AS (SELECT DISTINCT track, floor(time / {DAY})::BIGINT AS day
                          FROM read_parquet('{spool.path}')),
            marked AS (SELECT *, day - lag(day, 1, day) OVER own > {APART} AS is_new FROM days
                       WINDOW own AS (PARTITION BY track ORDER BY day)),
            numbered AS (SELECT *, sum(is_new::INT) OVER (PARTITION BY track ORDER BY day) AS period
                         FROM marked)
            SELECT track, min(day), max(day) FROM numbered GROUP BY track, period ORDER BY ALL"""
    ).fetchall()
    moved, reset = dict[Period, int](), set[Period]()
    for _, own in groupby(periods, key=lambda row: row[0]):
        for early, late in combinations([row[1:] for row in own], 2):
            days = round((late[0] - early[0]) / ROLLOVER) * ROLLOVER
            if days and early[0] + days <= late[1] + NEAR and late[0] <= early[1] + days + NEAR:
                is_future = late[0] > _day(*date.today().timetuple()[:3]) + NEAR
                moved[late if is_future else early] = -days if is_future else days
            elif _is_at_origin(early) and late[0] > early[1] + 5 * APART:
                reset.add(early)
    if not (moved or reset):
        return None
    if moved:
        log.info("Some dates were off by 1,024 weeks, as a GPS receiver's can be, and were moved.")
    shifts = [f"WHEN {_within(period)} THEN {days * DAY}" for period, days in moved.items()]
    true_time = f"time + CASE {' '.join(shifts)} ELSE 0 END" if moved else "time"
    is_reset = " OR ".join(map(_within, sorted(reset))) or "false"
    return [replace(it, true_time=true_time, clock_reset=is_reset) for it in every]


def _is_at_origin(period: Period) -> bool:
    return period[0] < 0 or any(-1 <= period[0] - origin <= NEAR for origin in ORIGINS)


def _within(period: Period) -> str:
    return f"time BETWEEN {period[0] * DAY} AND {(period[1] + 1) * DAY - 1}"
