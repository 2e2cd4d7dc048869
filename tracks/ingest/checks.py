"""Checks on a source: whether it was misread or is too large, and whether its clocks are wrong.

A source may have a few bad rows. One with many was probably misread, and is refused.

A receiver's date may be wrong by years for some of a track's fixes. GPS counts weeks in ten bits,
so a date may be off by 1,024 weeks (the week number rollover), which can be corrected. A clock that
has lost its setting starts again from a day such as 1 January 1970, which cannot, and so those
fixes are dropped.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date
from itertools import combinations, groupby

import numpy as np
from numpy.typing import NDArray

from ...algorithms.cells import pattern_regex
from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import Connection, aggregate_row, quote_name, text_sql
from ..options import ReadOptions
from .fixes import FixStore
from .rows import DAY_MS, ParsedSource
from .spool import Spool

MAX_FIXES = 10**9


def check_fix_count(count: int) -> None:
    if count > MAX_FIXES:
        raise WayfoldError(
            f"There are over {MAX_FIXES:,} fixes, the most that one command takes. Summarise "
            "some of the files at a time, the later ones with `grid=` and the first's visits."
        )


def check_same_kind(one: ParsedSource, other: ParsedSource) -> None:
    """Raise an error unless two sources have the same kind of position and of row."""

    def kind(source: ParsedSource) -> str:
        columns = source.columns
        unit = "by zone" if columns.by_zone else "in degrees" if columns.geographic else "in metres"
        return f"{unit} with a row for each stay" if source.has_stays else unit

    if kind(one) != kind(other):
        raise WayfoldError(
            f"{one.name} is {kind(one)} and {other.name} {kind(other)}. Summarise them apart."
        )


def check_times_advance(store: FixStore) -> None:
    if (store.began == store.ended).all() and store.sizes.max() > 1:
        raise WayfoldError(
            "All the fixes of each track have the same time, so no visit has a duration. "
            "Export the tracks with their real times, or check `time_column=` and `id_column=`."
        )


def check_exclusions(names: Sequence[str], excluded_ids: Collection[str]) -> None:
    """Warn of a name in `exclude=` that matched no id.

    Raise an error for one such as `cart?` that is both an id and a pattern for other ids.
    """
    ids, given = set(map(str.lower, excluded_ids)), [name.strip().lower() for name in names]
    for name, lowered in zip(names, given, strict=True):
        matched = set(filter(re.compile(pattern_regex(lowered)).fullmatch, ids))
        if lowered in ids and (others := matched.difference(given)):
            escaped = re.sub(r"[*?]", r"[\g<0>]", name)
            raise WayfoldError(
                f"`exclude='{name}'` is a tag, and also a pattern for others such as {min(others)}."
                f" For that tag alone give '{escaped}'. Give the others their own `exclude=`."
            )
        if lowered not in ids and not matched:
            log.warning(f"`exclude='{name}'` matches no id. Give each its own `exclude=`.")


def check_usable(source: ParsedSource, faults: Counter[str]) -> None:
    """Raise an error if most rows have the same fault, which means that a column was misread.

    `faults` counts the rows by their fault. A few bad rows are only dropped and counted.
    """
    columns, rows, name = source.columns, faults.total(), source.name
    no_position, no_time = faults["no_position"], faults["no_time"]

    def example(column: str) -> str:
        value = source.sample.project(text_sql(column)).limit(1).fetchall()[0][0]
        return f" The first is {value[:60]!r}." if value else ""

    if not rows:
        log.warning("%s has no rows.", name)
    elif no_position == rows:
        raise WayfoldError(
            f"{name} has no readable position in {columns.east} and {columns.north}."
            f"{example(columns.east)} Give plain numbers: metres or decimal degrees."
        )
    elif 2 * no_position > rows and (unreadable := _unreadable_position(source)):
        raise WayfoldError(
            f"{name} has readable positions on only {rows - no_position:,} of {rows:,} rows. "
            f"One of the others is {unreadable[:60]!r}. Give plain numbers: metres or degrees."
        )
    elif 2 * no_time > rows - no_position:
        raise WayfoldError(
            f"{name} has readable times on only {rows - no_position - no_time:,} of {rows:,} "
            f"points, and a visit needs them.{example(columns.time)} Export it with times such "
            "as 2024-01-31 09:30:00, or check `time_column=` and `date_order=`."
        )
    elif 2 * faults["no_id"] > rows:
        raise WayfoldError(f"In {name}, {columns.track} is mostly empty. Set `id_column=`.")
    elif 2 * faults["not_on_earth"] > rows:
        raise WayfoldError(
            f"In {name}, {columns.north} and {columns.east} are no latitude and longitude in "
            "degrees. If they are swapped or in metres, set `lat_column=` or `x_column=`."
        )
    elif 2 * faults["no_end"] > rows:
        role, column = ("end", columns.end) if columns.end else ("duration", columns.duration)
        raise WayfoldError(
            f"In {name}, most rows have no readable {column}, or end before they begin."
            f"{example(str(column))} Check `{role}_column=`, or give `{role}_column='none'` for "
            "ordinary fixes."
        )


def _unreadable_position(source: ParsedSource) -> str | None:
    """Return an example, if most rows have a position that is present but cannot be read."""
    text = text_sql(source.columns.east)
    is_bad = f"{source.roles['east']} IS NULL AND regexp_matches({text}, '\\d')"
    example = f"if(2 * count(*) FILTER ({is_bad}) > count(*), min({text}) FILTER ({is_bad}), NULL)"
    return aggregate_row(source.sample, example)[0]


def check_one_path_per_id(source: ParsedSource, options: ReadOptions) -> None:
    """Raise an error if a track alternates between paths that an unused column tells apart."""
    columns = source.columns
    if columns.by_zone or options.ids == "shared" or source.has_stays:
        return
    used = *vars(columns).values(), *columns.recordings
    unused = [name for name in source.raw.columns if name not in used]
    hashes = [f"hash({quote_name(name)}) AS unused{i}" for i, name in enumerate(unused)]
    rows = replace(source, raw=source.sample).rows(*hashes).filter("fault = 0")
    fixes = rows.project(f"hash({source.keys_sql}) AS key, *").order("key, time").fetchnumpy()
    key, position = fixes["key"], fixes["east"] + 1j * fixes["north"]
    same_track = key[1:] == key[:-1]
    if not same_track.any() or np.median(np.diff(fixes["time"])[same_track]) > 60_000:
        return
    length = np.abs(np.diff(position))[same_track].sum()
    for i, name in enumerate(unused):
        values = fixes[f"unused{i}"]
        alternates = np.mean((values[1:] != values[:-1])[same_track]) > 0.1
        if alternates and _separates_paths(key ^ values, position, length):
            raise WayfoldError(
                f"In {source.name}, a track goes back and forth between paths that {name} tells "
                f"apart. Add `{'recording' if columns.track else 'id'}_column={name!r}` if they "
                "are different tracks, or `ids='shared'` if not."
            )


def _separates_paths(group: NDArray, position: NDArray, length: float) -> bool:
    """Return whether each group's fixes make a path, and those add up to far less than `length`.

    `group` and `position`, which is x + iy, have shape (n_fixes,).
    """
    order = np.argsort(group, kind="stable")
    same_group, position = np.diff(group[order]) == 0, position[order]
    starts = np.flatnonzero(np.append(True, ~same_group))
    if 5 * len(starts) > len(position):
        return False
    steps = np.abs(np.diff(position))[same_group]
    # The fixes in one cell or near one beacon are close together too, but they go nowhere.
    sizes = np.diff(starts, append=len(position))
    reach = np.maximum.reduceat(np.abs(position - position[starts].repeat(sizes)), starts)
    return bool(5 * steps.sum() < length and np.median(reach) > 4 * steps.mean())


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
            offsets = (early[0] - (origin - _EPOCH).days for origin in _ORIGINS)
            is_at_origin = early[0] < 0 or any(-1 <= offset <= TOLERANCE_DAYS for offset in offsets)
            days = round((late[0] - early[0]) / ROLLOVER_DAYS) * ROLLOVER_DAYS
            if days and max(early[0] + days - late[1], late[0] - early[1] - days) <= TOLERANCE_DAYS:
                is_future = late[0] > (date.today() - _EPOCH).days + TOLERANCE_DAYS
                shifts[late if is_future else early] = -days if is_future else days
            elif is_at_origin and late[0] > early[1] + 5 * GAP_DAYS:
                resets.add(early)
    if not (shifts or resets):
        return None
    if shifts:
        log.info("Some dates were off by 1,024 weeks, as a GPS receiver's can be, and were moved.")
    cases = [f"WHEN {_within_sql(period)} THEN {days * DAY_MS}" for period, days in shifts.items()]
    time = f"time + CASE {' '.join(cases)} ELSE 0 END" if shifts else "time"
    is_reset = " OR ".join(map(_within_sql, sorted(resets))) or "false"
    return [replace(source, corrected_time=time, clock_reset=is_reset) for source in sources]


def _within_sql(period: Period) -> str:
    return f"time BETWEEN {period[0] * DAY_MS} AND {(period[1] + 1) * DAY_MS - 1}"
