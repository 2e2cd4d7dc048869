"""Tables with a row for each stay: finding the column that says how long a row lasts.

A column named `duration` or `end` may also describe a whole trip, or something unrelated. Unless a
flag names it, it is used only if its values fit between the rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ..database import SAMPLE, Relation, aggregate_row, is_text, number_sql, quote_name, quote_text
from ..options import ReadOptions
from .columns import SECONDS, Columns, candidates, day_beside, named_column, unit_in, with_time
from .rows import ParsedSource
from .times import is_written, seconds_sql

NONE = "none"  # as `end_column=` or `duration_column=`: the rows are ordinary fixes
DAY = 86_400  # seconds
EXAMINED_IDS, EXAMINED_ROWS = 200, 100_000
_CLOCK = r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?"


class _Rows(NamedTuple):
    """Each row that another of its track follows, in seconds."""

    held: NDArray  # by the column in question
    step: NDArray  # to the next row's start
    step_before: NDArray
    next_held: NDArray
    stays_put: NDArray  # whether the next row has the same floor or zone


def with_columns_of_stays(columns: Columns, sample: Relation, settings: ReadOptions) -> Columns:
    """A table of stays may have an id for each row, and a date or log time beside its start."""

    def distinct(*names: str | None) -> int:
        listed = ", ".join(quote_name(name) for name in names if name)
        return aggregate_row(sample, f"count(DISTINCT ({listed}))")[0]

    names, flagged = sample.columns, settings.end_column or settings.duration_column
    has_length = flagged or candidates(names, "end") or candidates(names, "duration")
    if has_length and columns.track and columns.person and not settings.id_column:
        rows = distinct(columns.track, columns.person, columns.time)
        if distinct(columns.track) > 0.95 * rows > distinct(columns.person):
            columns = replace(columns, track=columns.person)
    starts = candidates(names, "start")
    is_rival = len(starts) == 1 and (has_length or columns.time in candidates(names, "date"))
    if settings.time_column or not is_rival or columns.time in starts:
        return columns
    is_per_row = distinct(columns.track, starts[0]) >= 0.9 * distinct(columns.track, columns.time)
    is_time = is_per_row and 2 * distinct(starts[0]) >= distinct(columns.time)  # and no station
    return with_time(columns, names, starts[0]) if is_time else columns


def start_sql(opened: ParsedSource, settings: ReadOptions) -> str:
    """The millisecond at which a row begins. Its day may be in a column of its own."""
    columns = opened.columns
    day = named_column(opened.raw.columns, settings, "day", opened.name)
    seconds = _moment_sql(opened, columns, day, settings)
    rival = day_beside(opened.raw.columns, columns.time)
    is_open = rival and not (day or settings.time_column)
    if is_open and aggregate_row(opened.sample, f"coalesce(max({seconds}) < {2 * DAY}, false)")[0]:
        raise WayfoldError(
            f"In {opened.name}, {columns.time} could count from the beginning of {rival}, or from "
            f"one moment for all the rows. Add `day_column={rival}` for the first, or "
            f"`time_column={columns.time}` for the second."
        )
    return _milliseconds(seconds)


def with_lengths(opened: ParsedSource, settings: ReadOptions) -> ParsedSource:
    """The source with the role `held`, if its rows are stays."""
    names, given = opened.raw.columns, (settings.end_column, settings.duration_column)
    if all(given):
        raise WayfoldError("Give one of `end_column=` and `duration_column=`.")
    if NONE in given:
        return opened
    for role in ("end", "duration"):
        if column := named_column(names, settings, role, opened.name):
            stays = _reading(opened, role, column, settings)
            _check_unit(stays, _examine(stays), settings)
            return stays
    for role in ("end", "duration"):
        found = [
            tried
            for column in candidates(names, role)
            if column not in vars(opened.columns).values()
            and (tried := _tried(opened, role, column, settings))
        ]
        if len(found) > 1:
            rivals = " or ".join(str(it.columns.end or it.columns.duration) for it in found)
            raise WayfoldError(
                f"In {opened.name}, the {role} could be {rivals}. Choose with --{role}-column."
            )
        if found:
            return found[0]
    return opened


def with_same_lengths(opened: ParsedSource, settings: ReadOptions) -> ParsedSource:
    """For a source whose columns were chosen for an earlier one."""
    for role in ("end", "duration"):
        if column := getattr(opened.columns, role):
            return _reading(opened, role, column, settings)
    return opened


def _tried(
    opened: ParsedSource, role: str, column: str, settings: ReadOptions
) -> ParsedSource | None:
    is_pair = role == "end" and bool(candidates([opened.columns.time], "start"))
    try:
        stays = _reading(opened, role, column, settings)
    except WayfoldError as error:
        if is_pair or role == "duration":
            raise WayfoldError(
                f"{error} If rows are not stays, add --{role}-column {NONE}."
            ) from None
        return None  # a column that nobody asked for need not be readable
    held = stays.roles["held"]
    if not aggregate_row(stays.sample, f"2 * count(*) FILTER ({held} >= 0) > count(*)")[0]:
        return None
    if is_pair:
        return stays
    rows = _examine(stays)
    if len(rows.step) and _are_steady_fixes(rows, stays.columns):
        return None
    _check_unit(stays, rows, settings)
    return stays if not len(rows.step) or _fit_between(rows, stays.columns) else None


def _are_steady_fixes(rows: _Rows, columns: Columns) -> bool:
    """Whether the rows come at a steady rate, and the column explains no longer step."""
    usual = np.median(rows.step)
    if np.mean(np.abs(rows.step - usual) <= 0.2 * usual) < 0.7:
        return False
    is_long = rows.held > 3 * usual
    if 2 * np.count_nonzero(is_long & (rows.held <= 1.1 * rows.step)) > np.count_nonzero(is_long):
        return False
    if usual <= 2:
        return True
    if columns.end or (columns.by_zone and np.mean(rows.stays_put) < 0.5):
        return False
    # A stay of 10 minutes in every 15 is no fix, and nor is one of 10 minutes a day.
    is_brief = np.median(rows.held) < 30 and np.median(rows.held / rows.step) < 0.5
    return bool(is_brief and np.ptp(rows.held) > 0 and usual <= 3600)


def _fit_between(rows: _Rows, columns: Columns) -> bool:
    slack = np.maximum(0.05 * rows.step, np.minimum(1, 0.5 * rows.step))
    overlaps = np.mean(rows.held > rows.step + slack)
    fits, looks_back = (np.abs(rows.held - it) <= slack for it in (rows.step, rows.step_before))
    if looks_back[np.isfinite(rows.step_before)].sum() > max(2 * fits.sum(), len(fits) / 2):
        return False  # the time since the last fix
    if columns.by_zone:
        # Nested zones overlap too, but each has a length of its own and is named once.
        repeats = np.mean((rows.held > rows.step + slack) & (rows.held == rows.next_held))
        is_wrong = repeats > 0.5 or np.mean(rows.stays_put) > 0.5 or np.median(rows.held) > 7 * DAY
        return bool(overlaps <= 0.5 or not is_wrong)
    is_brief = np.median(rows.held) < 30 and np.median(rows.held / rows.step) < 0.25
    return bool(overlaps <= 0.5 and not (is_brief and columns.duration))


def _check_unit(stays: ParsedSource, rows: _Rows, settings: ReadOptions) -> None:
    """A plain number is seconds, unless the steps between the rows suggest another unit."""
    column = stays.columns.duration
    if not column or _unit(stays.columns, settings):
        return
    text = f"{quote_name(column)}::VARCHAR"
    example, all_have_two_parts = aggregate_row(
        stays.sample, rf"min({text}), bool_and(regexp_full_match({text}, '\d+:\d\d'))"
    )
    if all_have_two_parts and not (len(rows.step) and np.median(rows.held / rows.step) > 0.1):
        raise WayfoldError(
            f"In {stays.name}, a {column} of {example} could be minutes and seconds, or hours and "
            "minutes. Add `duration_unit='min'` or `duration_unit='h'`."
        )
    if not (len(rows.step) and _is_number(stays, column)):
        return
    share, usual = np.median(rows.held / rows.step), np.median(rows.held)
    rivals = {"ms": "milliseconds"} if 500 < share < 1050 and np.ptp(rows.held) else {}
    for unit, word in ("min", "minutes"), ("h", "hours"):
        fit = np.mean(rows.held * SECONDS[unit] <= 1.05 * rows.step) > 0.9
        is_tight = fit and share * SECONDS[unit] > 0.5
        is_short = 0 < usual <= 120 and share < 0.05 and (fit or stays.columns.by_zone)
        if is_tight or (is_short and unit == "min"):
            rivals = {unit: word}
    for unit, word in rivals.items():
        raise WayfoldError(
            f"In {stays.name}, {column} could be in {word} or in seconds. Add `duration_unit=` "
            f"{unit} or `duration_unit='s'`. If rows are not stays, add `duration_column={NONE}`."
        )


def _examine(stays: ParsedSource) -> _Rows:
    """Whole tracks are examined, since the first rows of a file may be in any order."""
    rows = stays.rows().filter("fault = 0")
    if aggregate_row(stays.sample, "count(*)")[0] >= SAMPLE:
        ids = rows.limit(SAMPLE).project("track").distinct().order("track").limit(EXAMINED_IDS)
        listed = ", ".join(["NULL", *(quote_text(track) for (track,) in ids.fetchall())])
        rows = rows.filter(f"track IN ({listed})").limit(EXAMINED_ROWS)
    over = f"OVER (PARTITION BY {stays.keys} ORDER BY time, held DESC)"
    found = rows.distinct().project(
        f"""held / 1000 AS held, (lead(time) {over} - time) / 1000 AS step,
            coalesce((time - lag(time) {over}) / 1000, 'inf') AS step_before,
            lead(held) {over} / 1000 AS next_held, lead(floor) {over} = floor AS stays_put"""
    )
    return _Rows(**{k: np.asarray(it) for k, it in found.filter("step > 0").fetchnumpy().items()})


def _reading(opened: ParsedSource, role: str, column: str, settings: ReadOptions) -> ParsedSource:
    if role == "end":
        opened = replace(opened, columns=replace(opened.columns, end=column))
        opened, held = _until_sql(opened, column, settings)
    else:
        opened = replace(opened, columns=replace(opened.columns, duration=column))
        held = _milliseconds(_duration_sql(opened, column, settings))
    return replace(opened, roles=opened.roles | {"held": held})


def _until_sql(
    opened: ParsedSource, column: str, settings: ReadOptions
) -> tuple[ParsedSource, str]:
    """The milliseconds from a row's start to its end."""
    names, start = opened.raw.columns, opened.columns
    end = with_time(start, names, column)
    day = named_column(names, settings, "day", opened.name)
    own_day = day_beside(names, column)
    began = opened.roles["time"]
    if _is_clock(opened, column) and not (end.date or day or _is_clock(opened, start.time)):
        # The end has no date, so compare it with the start's time of day.
        clock = replace(start, time=f"clock of {start.time}")
        more = f"*, regexp_extract({quote_name(start.time)}::VARCHAR, '{_CLOCK}')"
        more += f" AS {quote_name(clock.time)}"
        opened = replace(opened, raw=opened.raw.project(more), sample=opened.sample.project(more))
        began = _milliseconds(_moment_sql(opened, clock, None, settings))
    if not settings.time_unit and not unit_in(column) and unit_in(start.time) in SECONDS:
        settings = settings.model_copy(update={"time_unit": unit_in(start.time)})
    if start.counts_frames:
        settings = settings.model_copy(update={"time_column": column})
    seconds = _moment_sql(opened, end, day and (own_day or day), settings)
    held = f"({_milliseconds(seconds)} - {began})"
    if (day or _is_clock(opened, column)) and not own_day:  # a stay may pass midnight
        held = f"({held} + {1000 * DAY}) % {1000 * DAY}"
    return opened, held


def _moment_sql(
    opened: ParsedSource, columns: Columns, day: str | None, settings: ReadOptions
) -> str:
    def read(columns: Columns, settings: ReadOptions) -> str:
        return seconds_sql(opened.raw, opened.sample, columns, settings, opened.name)

    if day and _is_clock(opened, columns.time) and not _is_number(opened, day):
        return read(replace(columns, date=day), settings)
    if day:
        in_days = settings.model_copy(update={"time_unit": "days"})
        midnight = read(replace(columns, time=day, date=None), in_days)
        return f"({midnight}) + ({read(replace(columns, date=None), settings)})"
    own_day = columns.date and day_beside([columns.date], columns.time)
    if own_day and _is_number(opened, own_day):  # the number of a day is no date
        columns = replace(columns, date=None)
    return read(columns, settings)


def _duration_sql(opened: ParsedSource, column: str, settings: ReadOptions) -> str:
    """Seconds, from a number, an interval, or text such as 1:05:00, 1h 5m or PT1H5M."""
    unit, text = _unit(opened.columns, settings), f"{quote_name(column)}::VARCHAR"
    if _is_number(opened, column):
        _check_no_thousands(opened, column)
        number = number_sql(opened.sample, column, opened.name)
        if settings.frame_rate and opened.columns.counts_frames and not unit:
            return f"{number} / {settings.frame_rate!r}"
        return f"{number} * {SECONDS[unit or 's']!r}::DOUBLE"
    if not is_text(opened.raw, column):
        return f"epoch(try_cast({text} AS INTERVAL))"
    if unit != "h":
        text = rf"regexp_replace({text}, '^(\d+):(\d\d(\.\d+)?)$', '\1 min \2 s')"
    text = rf"regexp_replace(regexp_replace({text}, '^P(\d+D)?T?', '\1 '), '(days?),', '\1')"
    return f"epoch(try_cast({text} AS INTERVAL))"


def _check_no_thousands(opened: ParsedSource, column: str) -> None:
    """Beside whole numbers such as 200, the point in 1.500 is probably no decimal point."""
    text = f"{quote_name(column)}::VARCHAR"
    example, others, whole = aggregate_row(
        opened.sample,
        rf"""min({text}) FILTER (regexp_full_match({text}, '[1-9]\d{{0,2}}\.\d\d0')),
             count(*) FILTER (NOT regexp_full_match({text}, '\d{{1,3}}(\.\d{{3}})*')),
             count(*) FILTER (regexp_full_match({text}, '[1-9]\d{{0,2}}'))""",
    )
    if example and whole and not others:
        raise WayfoldError(
            f"In {opened.name}, {column} has values such as {example}, whose point could mark "
            "decimals or thousands. Save the file with no thousands marks."
        )


def _unit(columns: Columns, settings: ReadOptions) -> str | None:
    """That of the durations: the flag's, their name's, or that of times in minutes or hours."""
    own, of_times = unit_in(f"duration {columns.duration}"), unit_in(columns.time)
    if settings.duration_unit or own in SECONDS:
        return settings.duration_unit or own
    return next((unit for unit in (settings.time_unit, of_times) if unit in ("min", "h")), None)


def _milliseconds(seconds: str) -> str:
    return f"try_cast(round(1000 * ({seconds})) AS BIGINT)"


def _is_number(opened: ParsedSource, column: str) -> bool:
    return not is_written(opened.sample, replace(opened.columns, time=column))


def _is_clock(opened: ParsedSource, column: str) -> bool:
    text = f"{quote_name(column)}::VARCHAR"
    return aggregate_row(
        opened.sample,
        f"2 * count(*) FILTER (regexp_full_match({text}, '{_CLOCK}')) > count({text})",
    )[0]
