"""SQL that turns a time column into seconds, whether it holds timestamps, text, counts or frames.

The format is inferred from a sample. Where two readings are possible, as with 01/02/2024, the
error names the option that settles it.
"""

from itertools import product

from ...core.errors import WayfoldError
from .. import database as db
from ..database import Relation
from ..options import ReadOptions
from . import time_zones
from .columns import SECONDS, Columns, unit_in
from .time_zones import LocalTimes, format_offset, resolve_time_zone

# Since 1973, no count of seconds is as large as these counts of smaller units.
EPOCH_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"))

# Formats for strptime, which sees the text after its punctuation has been replaced by spaces.
_OFFSETS = ("", "%z", " %z")
_TIMES_OF_DAY = [
    clock + offset
    for clock in ("%H:%M:%S", "%H:%M:%S.%n", "%H:%M", "%I:%M:%S %p", "%I:%M:%S.%n %p", "%I:%M %p")
    for offset in _OFFSETS
]
_NAMED_MONTHS = [
    date.replace("%b", month)
    for date in ("%d %b %y", "%d %b %Y", "%b %d %Y", "%a %d %b %Y", "%a %b %d %Y", "%A %b %d %Y")
    for month in ("%b", "%B")
]
_UNAMBIGUOUS_DATES = ["%Y %m %d", *_NAMED_MONTHS]
_DATES = {"dmy": ["%d %m %y", "%d %m %Y"], "mdy": ["%m %d %y", "%m %d %Y"]}
_TIMESTAMPS = [
    stamp + offset
    for stamp in ("%Y%m%dT%H%M%S", "%Y%m%d %H%M%S", "%Y%m%d %H:%M:%S", "%a %b %d %H:%M:%S %Y")
    for offset in _OFFSETS
]

_NUMBER = r"[-+]?(\d+|[\d, '']*(\.\d+)?|[\d. '']*,\d+)([eE][-+]?\d+)?"
TIME_OF_DAY = r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?"
_CLOCK = r"\d:\d\d(?::\d\d)?(?:[.,]\d+)?(?:\s?[AaPp][Mm])?"
HAS_ZONE = rf"(?s).*({_CLOCK}|[T ]\d{{6}})\s?([Zz]|[-+]\d\d.*|[(\[]?([A-Za-z]{{3}}|[A-Z]T).*)"
_ABBREVIATION = rf"({_CLOCK})\s?\(?([A-Za-z]{{3,5}}|[A-Z]T)\)?$"


def seconds_sql(
    rows: Relation, sample: Relation, columns: Columns, options: ReadOptions, source: str
) -> str:
    """Return SQL for `columns.time` in seconds, which is NULL where the time cannot be read.

    In an hour that the clocks repeat, the result depends on the row's number. So use it on `rows`
    unfiltered, in a projection or through `aggregate_row`.
    """
    value, text = db.quote_name(columns.time), db.text_sql(columns.time)
    dtype, is_local = db.column_type(rows, columns.time), "true"
    if dtype.startswith(("INTERVAL", "TIMESTAMP WITH")):
        return f"epoch({value})"
    if dtype.startswith("DATE"):
        return _epoch_sql(value, options)
    is_text = db.is_text_column(rows, columns.time) or dtype.startswith("TIME")
    if dtype.startswith("TIMESTAMP"):
        seconds = _epoch_sql(value, options)
    elif is_text and not holds_numbers(sample, columns.time):
        text = _replace_abbreviations(rows, sample, text, options, source)
        seconds = _parse_text_sql(rows, sample, _with_date(sample, text, columns), options, source)
        is_local = f"NOT regexp_full_match({text}, '{HAS_ZONE}')"
    elif db.mostly_matches(sample, text, r"20\d\d(0\d|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d"):
        seconds = _epoch_sql(f"try_strptime({text}, '%Y%m%d%H%M%S')", options)
    else:
        return _count_sql(sample, columns, options, source)
    if not db.aggregate_row(sample, f"bool_or({is_local})")[0]:
        return seconds

    east, north = (
        "NULL::DOUBLE"
        if columns.by_zone
        else db.number_sql(sample, c, source, comma_is_decimal=True)
        for c in (columns.east, columns.north)
    )
    keys = map(db.quote_name, filter(None, (columns.track, columns.person, *columns.recordings)))
    times = LocalTimes(rows, seconds, is_local, ", ".join(keys) or "0", east, north)
    if options.time_zone:
        return time_zones.seconds_in_zone_sql(times, resolve_time_zone(options.time_zone), source)
    time_zones.check_no_clock_change(times, source)
    return seconds


def holds_numbers(sample: Relation, column: str) -> bool:
    """Return whether the column has plain numbers, as opposed to dates or times of day."""
    return db.mostly_matches(sample, db.text_sql(column), _NUMBER)


def frame_rate_of(columns: Columns, options: ReadOptions, source: str) -> float | None:
    """Return the frames a second if the time column counts frames, and else None."""
    if columns.counts_frames and options.frame_rate is None:
        raise WayfoldError(f"{source} counts frames and gives no rate. Add `frame_rate=`.")
    has_unit = options.time_unit or unit_in(columns.time)
    is_frames = columns.counts_frames or (options.time_column and not has_unit)
    return options.frame_rate if is_frames else None


def _epoch_sql(moment: str, options: ReadOptions) -> str:
    """The cast applies the database's zone, which is `time_zone=`. It is slow, so UTC skips it."""
    return f"epoch({moment}::TIMESTAMPTZ)" if options.time_zone else f"epoch({moment})"


def _count_sql(sample: Relation, columns: Columns, options: ReadOptions, source: str) -> str:
    """Return SQL for the seconds in a count of frames or of some unit of time."""
    number = db.number_sql(sample, columns.time, source)
    if rate := frame_rate_of(columns, options, source):
        return f"{number} / {rate!r}"
    unit = options.time_unit or unit_in(columns.time)
    if unit not in SECONDS:
        typical, spacing = db.aggregate_row(
            sample,
            f"coalesce(median(abs({number})), 0), "
            f"(max({number}) - min({number})) / count(DISTINCT {number})",
        )
        # Days since 1900, as spreadsheets count them, look like seconds that pass too slowly.
        if 30_000 < typical < 60_000 and 0 < spacing < 0.002:
            raise WayfoldError(
                f"In {source}, times such as {typical:.5f} could be a spreadsheet's days. "
                "Add `time_unit='days'`, or `time_unit='s'`."
            )
        unit = next((name for least, name in EPOCH_UNITS if typical >= least), "s")
    return f"{number} * {SECONDS[unit]!r}::DOUBLE"


def _replace_abbreviations(
    rows: Relation, sample: Relation, text: str, options: ReadOptions, source: str
) -> str:
    """Return SQL for the text with offsets in place of zones' abbreviations.

    DuckDB would guess at them, and takes BST for the time of Dhaka.
    """
    has_letters = f"bool_or(regexp_matches({text}, '{_CLOCK}.*([A-Za-z]{{3}}|[A-Z]T)'))"
    if not db.aggregate_row(sample, has_letters)[0]:
        return text
    for pattern, replacement in (
        (r"(\S+:\d\d [A-Z]{2,5}) (\d{4})$", r"\2 \1"),  # Mon Jul 01 12:00:00 BST 2024
        (r"(?:GMT|UTC)([-+])(\d(:\d\d)?)$", r"\10\2"),
        (r"(?:GMT|UTC)([-+]\d)", r"\1"),
        (r"([-+]\d\d:?\d\d) ?([A-Z]{2,5}|\(.*\)|\[.*\])$", r"\1"),  # the offset is enough
    ):
        text = f"regexp_replace({text}, '{pattern}', '{replacement}')"
    name = f"upper(regexp_extract({text}, '{_ABBREVIATION}', 2))"
    year = f"try_cast(regexp_extract({text}, '\\b(19|20)\\d\\d\\b') AS INTEGER)"
    named = rows.project(f"{name} AS name, {year} AS year").filter("name != ''")
    uses = named.aggregate("name, coalesce(max(year), year(today()))").order("name").fetchall()
    cases = " ".join(f"WHEN '{n}' THEN '{_iso_offset(n, y, options, source)}'" for n, y in uses)
    offset = f"CASE {name} {cases} ELSE '' END" if cases else "''"
    return f"(regexp_replace({text}, '{_ABBREVIATION}', '\\1') || {offset})"


def _iso_offset(name: str, year: int, options: ReadOptions, source: str) -> str:
    """Return an offset such as +01:00. It is empty for an unknown name, so `time_zone=` applies."""
    zone = options.time_zone and resolve_time_zone(options.time_zone)
    offsets = [*map(format_offset, sorted(time_zones.abbreviation_offsets(name, year, zone)))]
    if len(offsets) > 1 or not (offsets or zone):
        meaning = f"could be UTC{' or UTC'.join(offsets)}" if offsets else "is not known"
        raise WayfoldError(
            f"In {source}, the time zone {name} {meaning}. Give `time_zone=` the place where "
            "the times were written, such as Europe/London, America/Chicago or Asia/Kolkata."
        )
    return offsets[0] if offsets else ""


def _with_date(sample: Relation, text: str, columns: Columns) -> str:
    """Return SQL that puts a date before times of day: the date column's, or 1 January 1970."""
    if not db.mostly_matches(sample, text, rf"{TIME_OF_DAY}(Z|[-+]\d\d:?\d*)?"):
        return text
    if not columns.date:
        return f"('1970-01-01 ' || {text})"
    return f"(regexp_replace({db.text_sql(columns.date)}, '[ T]00:00:00.*', '') || ' ' || {text})"


def _parse_text_sql(
    rows: Relation, sample: Relation, text: str, options: ReadOptions, source: str
) -> str:
    """Return SQL for the seconds in text with a date, in the date order that parses most rows."""
    # DuckDB would read 01/02/24 as a day in the year 1, and guess at a zone such as CST.
    is_iso = f"substr({text}, 5, 1) IN ('-', '/') AND NOT suffix({text}, 'ST')"
    iso = f"if({is_iso}, epoch(try_cast({text} AS TIMESTAMPTZ)), NULL)"
    if db.aggregate_row(sample, f"count({iso}) = count({text})")[0]:
        return iso

    normalised = text
    for pattern, replacement in (
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"^(\w+)[-/.] ?(\w+)[-/.] ?(\d+)T?", r"\1 \2 \3 "),
        (r"(Z| UTC| GMT)$", " +00:00"),
        (r"[\s,\x{a0}\x{202f}]+", " "),
    ):
        normalised = f"regexp_replace({normalised}, '{pattern}', '{replacement}', 'g')"
    readings = []
    for order in [options.date_order] if options.date_order else _DATES:
        formats = map(" ".join, product(_DATES[order] + _UNAMBIGUOUS_DATES, _TIMES_OF_DAY))
        listed = ", ".join(map(db.quote_text, [*formats, *_TIMESTAMPS]))
        readings.append(f"coalesce({iso}, epoch(try_strptime({normalised}, [{listed}])))")
    if len(readings) == 1:
        return readings[0]
    dmy, mdy = readings
    n_dmy, n_mdy, ambiguous = db.aggregate_row(
        rows, f"count({dmy}), count({mdy}), min({text}) FILTER ({dmy} != {mdy})"
    )
    if ambiguous and n_dmy == n_mdy:
        raise WayfoldError(
            f"In {source}, the day and the month of {ambiguous} cannot be told apart. "
            "Add `date_order='dmy'` or `date_order='mdy'`."
        )
    return dmy if n_dmy >= n_mdy else mdy
