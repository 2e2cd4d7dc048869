"""Tables with a row for each stay: finding when each row starts, and how long it lasts.

A column named `duration` or `end` may also describe a whole trip, or something unrelated. Unless an
option names it, it is used only if its values fit between the starts of successive rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from .. import database as db
from ..database import SAMPLE_ROWS, Relation
from ..options import ReadOptions
from .columns import SECONDS, Columns, candidates, given_column, matching_day, unit_in
from .rows import DAY_MS, ParsedSource
from .time_zones import DAY_SECONDS
from .times import TIME_OF_DAY, holds_numbers, seconds_sql

EXAMINED_IDS, EXAMINED_ROWS = 200, 100_000
_ROLES = "end", "duration"


class _SuccessiveRows(NamedTuple):
    """The rows that are followed by another of their track. Arrays have shape (n_rows,)."""

    duration: NDArray  # seconds, according to the candidate column
    step: NDArray  # seconds from this row's start to the next row's
    previous_step: NDArray
    next_duration: NDArray
    same_floor: NDArray  # whether the next row has the same floor or zone


def adjust_columns(columns: Columns, sample: Relation, options: ReadOptions) -> Columns:
    """Correct the id and the time of a table of stays, which names alone can get wrong.

    Such a table may have an id for each row, and a date or a time of logging beside its start.
    """

    def distinct(*names: str | None) -> int:
        listed = ", ".join(db.quote_name(name) for name in names if name)
        return db.aggregate_row(sample, f"count(DISTINCT ({listed}))")[0]

    names, given = sample.columns, options.end_column or options.duration_column
    has_duration = given or candidates(names, "end") or candidates(names, "duration")
    if has_duration and columns.track and columns.person and not options.id_column:
        n_rows = distinct(columns.track, columns.person, columns.time)
        if distinct(columns.track) > 0.95 * n_rows > distinct(columns.person):
            columns = replace(columns, track=columns.person)
    starts = candidates(names, "start")
    has_start = len(starts) == 1 and (has_duration or columns.time in candidates(names, "date"))
    if options.time_column or not has_start or columns.time in starts:
        return columns
    is_per_row = distinct(columns.track, starts[0]) >= 0.9 * distinct(columns.track, columns.time)
    is_time = is_per_row and 2 * distinct(starts[0]) >= distinct(columns.time)  # not a station
    return columns.with_time(starts[0], names) if is_time else columns


def start_time_sql(source: ParsedSource, options: ReadOptions) -> str:
    """Return SQL for the millisecond at which a row begins. Its day may be in another column."""
    columns, day = source.columns, given_column(source.raw.columns, options, "day", source.name)
    seconds = _day_and_time_sql(source, columns, day, options)
    likely_day = matching_day(source.raw.columns, columns.time)
    is_time_of_day = f"coalesce(max({seconds}) < {2 * DAY_SECONDS}, false)"
    is_undecided = likely_day and not (day or options.time_column)
    if is_undecided and db.aggregate_row(source.sample, is_time_of_day)[0]:
        raise WayfoldError(
            f"In {source.name}, {columns.time} could count from the beginning of {likely_day}, or "
            f"from one moment for all the rows. Add `day_column={likely_day!r}` for the first, or "
            f"`time_column={columns.time!r}` for the second."
        )
    return _milliseconds_sql(seconds)


def find_duration(source: ParsedSource, options: ReadOptions) -> ParsedSource:
    """Return the source with the role `duration` if its rows are stays, and else unchanged."""
    names, given = source.raw.columns, (options.end_column, options.duration_column)
    if all(given):
        raise WayfoldError("Give one of `end_column=` and `duration_column=`.")
    if "none" in given:
        return source
    for role in _ROLES:
        if column := given_column(names, options, role, source.name):
            stays = _with_duration(source, role, column, options)
            _check_unit(stays, _read_successive_rows(stays), options)
            return stays
    for role in _ROLES:
        accepted = {
            column: result
            for column in candidates(names, role)
            if column not in vars(source.columns).values()
            and (result := _try_column(source, role, column, options))
        }
        if len(accepted) > 1:
            raise WayfoldError(
                f"In {source.name}, the {role} could be {' or '.join(accepted)}. "
                f"Choose with `{role}_column=`."
            )
        if accepted:
            return accepted.popitem()[1]
    return source


def with_chosen_duration(source: ParsedSource, options: ReadOptions) -> ParsedSource:
    """Add the role `duration` to a source whose columns were chosen for an earlier one."""
    for role in _ROLES:
        if column := getattr(source.columns, role):
            return _with_duration(source, role, column, options)
    return source


def _try_column(
    source: ParsedSource, role: str, column: str, options: ReadOptions
) -> ParsedSource | None:
    """Return the source with this column as its end or duration, or None if that does not fit."""
    pairs_with_start = role == "end" and bool(candidates([source.columns.time], "start"))
    try:
        stays = _with_duration(source, role, column, options)
    except WayfoldError as error:
        if pairs_with_start or role == "duration":
            remedy = f"If rows are not stays, add `{role}_column='none'`."
            raise WayfoldError(f"{error} {remedy}") from None
        return None  # a column that nobody asked for need not be readable
    is_mostly_valid = f"2 * count(*) FILTER ({stays.roles['duration']} >= 0) > count(*)"
    if not db.aggregate_row(stays.sample, is_mostly_valid)[0]:
        return None
    if pairs_with_start:
        return stays
    rows = _read_successive_rows(stays)
    if len(rows.step) and _are_regular_fixes(rows, stays.columns):
        return None
    _check_unit(stays, rows, options)
    return stays if not len(rows.step) or _fit_between_rows(rows, stays.columns) else None


def _read_successive_rows(stays: ParsedSource) -> _SuccessiveRows:
    """Read some whole tracks, since the first rows of a file may be in any order."""
    rows = stays.rows().filter("fault = 0")
    if db.aggregate_row(stays.sample, "count(*)")[0] >= SAMPLE_ROWS:
        ids = rows.limit(SAMPLE_ROWS).project("track").distinct().order("track").limit(EXAMINED_IDS)
        listed = ", ".join(["NULL", *(db.quote_text(track) for (track,) in ids.fetchall())])
        rows = rows.filter(f"track IN ({listed})").limit(EXAMINED_ROWS)
    over = f"OVER (PARTITION BY {stays.keys_sql} ORDER BY time, duration DESC)"
    rows = rows.distinct().project(
        f"""duration / 1000 AS seconds, (lead(time) {over} - time) / 1000 AS step,
            coalesce((time - lag(time) {over}) / 1000, 'inf') AS previous_step,
            lead(duration) {over} / 1000 AS next_duration, lead(floor) {over} = floor AS same"""
    )
    return _SuccessiveRows._make(map(np.asarray, rows.filter("step > 0").fetchnumpy().values()))


def _are_regular_fixes(rows: _SuccessiveRows, columns: Columns) -> bool:
    """Return whether the rows come at a steady rate, and the column explains no longer step."""
    usual = np.median(rows.step)
    if np.mean(np.abs(rows.step - usual) <= 0.2 * usual) < 0.7:
        return False
    is_long = rows.duration > 3 * usual
    if 2 * np.sum(is_long & (rows.duration <= 1.1 * rows.step)) > np.sum(is_long):
        return False
    if usual <= 2:
        return True
    if columns.end or (columns.by_zone and np.mean(rows.same_floor) < 0.5):
        return False
    # A stay of 10 minutes in every 15 is not a fix, and nor is one of 10 minutes a day.
    is_brief = np.median(rows.duration) < 30 and np.median(rows.duration / rows.step) < 0.5
    return bool(is_brief and np.ptp(rows.duration) > 0 and usual <= 3600)


def _fit_between_rows(rows: _SuccessiveRows, columns: Columns) -> bool:
    """Return whether the durations are plausible as those of stays that follow one another."""
    duration, step = rows.duration, rows.step
    slack = np.maximum(0.05 * step, np.minimum(1, 0.5 * step))
    overlaps = duration > step + slack
    is_next, is_previous = (np.abs(duration - s) <= slack for s in (step, rows.previous_step))
    if is_previous[np.isfinite(rows.previous_step)].sum() > max(2 * is_next.sum(), len(step) / 2):
        return False  # the column is the time since the last fix
    if columns.by_zone:
        # Nested zones overlap too, but each has a duration of its own and is named once.
        repeats = np.mean(overlaps & (duration == rows.next_duration)) > 0.5
        is_wrong = repeats or rows.same_floor.mean() > 0.5 or np.median(duration) > 7 * DAY_SECONDS
        return bool(overlaps.mean() <= 0.5 or not is_wrong)
    is_brief = np.median(duration) < 30 and np.median(duration / step) < 0.25
    return bool(overlaps.mean() <= 0.5 and not (is_brief and columns.duration))


def _check_unit(stays: ParsedSource, rows: _SuccessiveRows, options: ReadOptions) -> None:
    """Raise an error if durations with no stated unit may not be seconds, judging by the steps."""
    column = stays.columns.duration
    if not column or _duration_unit(stays.columns, options):
        return
    text = db.text_sql(column)
    example, all_have_two_parts = db.aggregate_row(
        stays.sample, rf"min({text}), bool_and(regexp_full_match({text}, '\d+:\d\d'))"
    )
    if all_have_two_parts and not (len(rows.step) and np.median(rows.duration / rows.step) > 0.1):
        raise WayfoldError(
            f"In {stays.name}, a {column} of {example} could be minutes and seconds, or hours and "
            "minutes. Add `duration_unit='min'` or `duration_unit='h'`."
        )
    if not (len(rows.step) and holds_numbers(stays.sample, column)):
        return
    share, usual = np.median(rows.duration / rows.step), np.median(rows.duration)
    other = ("ms", "milliseconds") if 500 < share < 1050 and np.ptp(rows.duration) else None
    for unit, word in ("min", "minutes"), ("h", "hours"):
        fits = np.mean(rows.duration * SECONDS[unit] <= 1.05 * rows.step) > 0.9
        is_tight = fits and share * SECONDS[unit] > 0.5
        is_short = 0 < usual <= 120 and share < 0.05 and (fits or stays.columns.by_zone)
        if is_tight or (is_short and unit == "min"):
            other = unit, word
    if other:
        raise WayfoldError(
            f"In {stays.name}, {column} could be in {other[1]} or in seconds. "
            f"Add `duration_unit={other[0]!r}` or `duration_unit='s'`. "
            "If rows are not stays, add `duration_column='none'`."
        )


def _with_duration(
    source: ParsedSource, role: str, column: str, options: ReadOptions
) -> ParsedSource:
    if role == "end":
        source = replace(source, columns=replace(source.columns, end=column))
        source, duration = _time_until_end_sql(source, column, options)
    else:
        source = replace(source, columns=replace(source.columns, duration=column))
        duration = _milliseconds_sql(_duration_sql(source, column, options))
    return replace(source, roles=source.roles | {"duration": duration})


def _time_until_end_sql(
    source: ParsedSource, column: str, options: ReadOptions
) -> tuple[ParsedSource, str]:
    """Return the source, perhaps with an added column, and SQL for a row's milliseconds."""
    names, start, began = source.raw.columns, source.columns, source.roles["time"]
    end, day = start.with_time(column, names), given_column(names, options, "day", source.name)
    end_day, is_time_of_day = matching_day(names, column), _holds_times_of_day(source, column)
    if is_time_of_day and not (end.date or day or _holds_times_of_day(source, start.time)):
        # The end has no date, so compare it with the start's time of day.
        clock = replace(start, time=f"clock of {start.time}")
        added = f"*, regexp_extract({db.text_sql(start.time)}, '{TIME_OF_DAY}')"
        added += f" AS {db.quote_name(clock.time)}"
        source = replace(source, raw=source.raw.project(added), sample=source.sample.project(added))
        began = _milliseconds_sql(_day_and_time_sql(source, clock, None, options))
    if not options.time_unit and not unit_in(column) and unit_in(start.time) in SECONDS:
        options = options.model_copy(update={"time_unit": unit_in(start.time)})
    if start.counts_frames:
        options = options.model_copy(update={"time_column": column})
    ended = _milliseconds_sql(_day_and_time_sql(source, end, day and (end_day or day), options))
    if (day or is_time_of_day) and not end_day:  # a stay may pass midnight
        return source, f"({ended} - {began} + {DAY_MS}) % {DAY_MS}"
    return source, f"({ended} - {began})"


def _day_and_time_sql(
    source: ParsedSource, columns: Columns, day: str | None, options: ReadOptions
) -> str:
    """Return SQL for `columns.time` in seconds, counted from the start of `day` if given."""

    def parse(columns: Columns, options: ReadOptions) -> str:
        return seconds_sql(source.raw, source.sample, columns, options, source.name)

    if day and _holds_times_of_day(source, columns.time) and not holds_numbers(source.sample, day):
        return parse(replace(columns, date=day), options)
    if day:
        in_days = options.model_copy(update={"time_unit": "days"})
        midnight = parse(replace(columns, time=day, date=None), in_days)
        return f"({midnight}) + ({parse(replace(columns, date=None), options)})"
    date = columns.date and matching_day([columns.date], columns.time)
    if date and holds_numbers(source.sample, date):  # the number of a day is not a date
        columns = replace(columns, date=None)
    return parse(columns, options)


def _duration_sql(source: ParsedSource, column: str, options: ReadOptions) -> str:
    """Return SQL for the seconds in a number, an interval, or text: 1:05:00, 1h 5m or PT1H5M."""
    unit, text = _duration_unit(source.columns, options), db.text_sql(column)
    if holds_numbers(source.sample, column):
        _check_no_thousands(source, column)
        number = db.number_sql(source.sample, column, source.name)
        if options.frame_rate and source.columns.counts_frames and not unit:
            return f"{number} / {options.frame_rate!r}"
        return f"{number} * {SECONDS[unit or 's']!r}::DOUBLE"
    if db.is_text_column(source.raw, column):
        if unit != "h":
            text = rf"regexp_replace({text}, '^(\d+):(\d\d(\.\d+)?)$', '\1 min \2 s')"
        text = rf"regexp_replace(regexp_replace({text}, '^P(\d+D)?T?', '\1 '), '(days?),', '\1')"
    return f"epoch(try_cast({text} AS INTERVAL))"


def _check_no_thousands(source: ParsedSource, column: str) -> None:
    """Raise an error at 1.500 beside whole numbers such as 200, where it probably means 1500."""
    text = db.text_sql(column)
    example, n_others, n_whole = db.aggregate_row(
        source.sample,
        rf"""min({text}) FILTER (regexp_full_match({text}, '[1-9]\d{{0,2}}\.\d\d0')),
             count(*) FILTER (NOT regexp_full_match({text}, '\d{{1,3}}(\.\d{{3}})*')),
             count(*) FILTER (regexp_full_match({text}, '[1-9]\d{{0,2}}'))""",
    )
    if example and n_whole and not n_others:
        raise WayfoldError(
            f"In {source.name}, {column} has values such as {example}, whose point could mark "
            "decimals or thousands. Save the file with no thousands marks."
        )


def _duration_unit(columns: Columns, options: ReadOptions) -> str | None:
    """Return the option's unit, or that in the column's name, or that of times in min or h."""
    named, of_times = unit_in(f"duration {columns.duration}"), unit_in(columns.time)
    if options.duration_unit or named in SECONDS:
        return options.duration_unit or named
    return next((unit for unit in (options.time_unit, of_times) if unit in ("min", "h")), None)


def _milliseconds_sql(seconds: str) -> str:
    return f"try_cast(round(1000 * ({seconds})) AS BIGINT)"


def _holds_times_of_day(source: ParsedSource, column: str) -> bool:
    return db.mostly_matches(source.sample, db.text_sql(column), TIME_OF_DAY)
