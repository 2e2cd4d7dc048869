"""SQL that turns a time column into seconds: timestamps, text, epoch numbers or frames."""

from itertools import product

from ...core.errors import WayfoldError
from ..database import Relation, aggregate_row, is_text, number_sql, quote_name, quote_text
from ..options import ReadOptions
from .columns import SECONDS, Columns, unit_in
from .time_zones import LocalTimes, check_no_change, offsets_of, seconds_in_zone, zone_named

# Since 1973, no count of seconds is as large as these counts of smaller units.
_EPOCH_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"))

_ZONES = ("", "%z", " %z")
_CLOCKS = [
    f"{clock}{zone}"
    for clock in ("%H:%M:%S", "%H:%M:%S.%n", "%H:%M", "%I:%M:%S %p", "%I:%M:%S.%n %p", "%I:%M %p")
    for zone in _ZONES
]
_NAMED_MONTHS = [
    date.replace("%b", month)
    for date in ("%d %b %y", "%d %b %Y", "%b %d %Y", "%a %d %b %Y", "%a %b %d %Y", "%A %b %d %Y")
    for month in ("%b", "%B")
]
_UNAMBIGUOUS = ["%Y %m %d", *_NAMED_MONTHS]
_DATES = {"dmy": ["%d %m %y", "%d %m %Y"], "mdy": ["%m %d %y", "%m %d %Y"]}
_WHOLE = [
    whole + zone
    for whole in ("%Y%m%dT%H%M%S", "%Y%m%d %H%M%S", "%Y%m%d %H:%M:%S", "%a %b %d %H:%M:%S %Y")
    for zone in _ZONES
]
_CLOCK = r"\d:\d\d(?::\d\d)?(?:[.,]\d+)?(?:\s?[AaPp][Mm])?"
_NAMES_ZONE = rf"(?s).*({_CLOCK}|[T ]\d{{6}})\s?([Zz]|[-+]\d\d.*|[(\[]?([A-Za-z]{{3}}|[A-Z]T).*)"
_ZONE_NAME = rf"({_CLOCK})\s?\(?([A-Za-z]{{3,5}}|[A-Z]T)\)?$"


def seconds_sql(
    rows: Relation, sample: Relation, columns: Columns, settings: ReadOptions, source: str
) -> str:
    """An expression that is NULL where the time cannot be read.

    Over a repeated hour it depends on each row's position, so use it on `rows` unfiltered,
    in a projection or through `aggregate_row`.
    """
    value = quote_name(columns.time)
    kind, is_local = str(rows.types[rows.columns.index(columns.time)]), "true"
    text = f"{value}::VARCHAR"
    if kind.startswith(("INTERVAL", "TIMESTAMP WITH")):
        return f"epoch({value})"
    if kind.startswith("DATE"):
        return _epoch(value, settings)
    if kind.startswith("TIMESTAMP"):
        seconds = _epoch(value, settings)
    elif (is_text(rows, columns.time) or kind.startswith("TIME")) and is_written(sample, columns):
        text = _with_offsets(rows, sample, text, settings, source)
        seconds = _written(rows, sample, text, columns, settings, source)
        is_local = f"NOT regexp_full_match({text}, '{_NAMES_ZONE}')"
    elif _mostly(sample, text, r"20\d\d(0\d|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d"):
        seconds = _epoch(f"try_strptime({text}, '%Y%m%d%H%M%S')", settings)
    else:
        return _counted(sample, columns, settings, source)
    if not aggregate_row(sample, f"bool_or({is_local})")[0]:
        return seconds

    east, north = (
        "NULL::DOUBLE" if columns.by_zone else number_sql(sample, it, source, comma_is_decimal=True)
        for it in (columns.east, columns.north)
    )
    owners = [quote_name(it) for it in (columns.track, columns.person, *columns.recordings) if it]
    times = LocalTimes(rows, seconds, is_local, ", ".join(owners) or "0", east, north)
    if settings.time_zone:
        return seconds_in_zone(times, zone_named(settings.time_zone), source)
    check_no_change(times, source)
    return seconds


def is_written(sample: Relation, columns: Columns) -> bool:
    """Whether the times are dates or times of day, as opposed to plain numbers."""
    number = r"[-+]?(\d+|[\d, '']*(\.\d+)?|[\d. '']*,\d+)([eE][-+]?\d+)?"
    return not _mostly(sample, f"{quote_name(columns.time)}::VARCHAR", number)


def _epoch(moment: str, settings: ReadOptions) -> str:
    """The database's clock is that of `time_zone`. The cast that applies it is slow."""
    return f"epoch({moment}::TIMESTAMPTZ)" if settings.time_zone else f"epoch({moment})"


def _counted(sample: Relation, columns: Columns, settings: ReadOptions, source: str) -> str:
    number = number_sql(sample, columns.time, source)
    stated = settings.time_unit or unit_in(columns.time)
    if columns.counts_frames or (settings.frame_rate and settings.time_column and not stated):
        if settings.frame_rate is None:
            raise WayfoldError(f"{source} counts frames and gives no rate. Add `frame_rate=`.")
        return f"{number} / {settings.frame_rate!r}"
    if stated not in SECONDS:
        typical, spacing = aggregate_row(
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
        stated = next((unit for least, unit in _EPOCH_UNITS if typical >= least), "s")
    return f"{number} * {SECONDS[stated]!r}::DOUBLE"


def _with_offsets(
    rows: Relation, sample: Relation, text: str, settings: ReadOptions, source: str
) -> str:
    """The text with offsets in place of abbreviations, of which DuckDB takes BST for Dhaka's."""
    if not aggregate_row(
        sample, f"bool_or(regexp_matches({text}, '{_CLOCK}.*([A-Za-z]{{3}}|[A-Z]T)'))"
    )[0]:
        return text
    for pattern, replacement in (
        (r"(\S+:\d\d [A-Z]{2,5}) (\d{4})$", r"\2 \1"),  # Mon Jul 01 12:00:00 BST 2024
        (r"(?:GMT|UTC)([-+])(\d(:\d\d)?)$", r"\10\2"),
        (r"(?:GMT|UTC)([-+]\d)", r"\1"),
        (r"([-+]\d\d:?\d\d) ?([A-Z]{2,5}|\(.*\)|\[.*\])$", r"\1"),  # the offset is enough
    ):
        text = f"regexp_replace({text}, '{pattern}', '{replacement}')"
    name = f"upper(regexp_extract({text}, '{_ZONE_NAME}', 2))"
    year = f"try_cast(regexp_extract({text}, '\\b(19|20)\\d\\d\\b') AS INTEGER)"
    named = rows.project(f"{name} AS name, {year} AS year").filter("name != ''")
    found = named.aggregate("name, coalesce(max(year), year(today()))").order("name").fetchall()
    cases = " ".join(f"WHEN '{it}' THEN '{_offset(it, on, settings, source)}'" for it, on in found)
    offset = f"CASE {name} {cases} ELSE '' END" if cases else "''"
    return f"(regexp_replace({text}, '{_ZONE_NAME}', '\\1') || {offset})"


def _offset(name: str, year: int, settings: ReadOptions, source: str) -> str:
    """As in ISO text. It is empty for an unknown name, which then stands for `time_zone=`."""
    zone = settings.time_zone and zone_named(settings.time_zone)
    offsets = [
        f"{'-' if seconds < 0 else '+'}{abs(seconds) // 3600:02}:{abs(seconds) // 60 % 60:02}"
        for seconds in sorted(offsets_of(name, year, zone))
    ]
    if len(offsets) > 1 or not (offsets or zone):
        meaning = f"could be UTC{' or UTC'.join(offsets)}" if offsets else "is not known"
        raise WayfoldError(
            f"In {source}, the time zone {name} {meaning}. Give `time_zone=` the place where "
            "the times were written, such as Europe/London, America/Chicago or Asia/Kolkata."
        )
    return offsets[0] if offsets else ""


def _written(
    rows: Relation,
    sample: Relation,
    text: str,
    columns: Columns,
    settings: ReadOptions,
    source: str,
) -> str:
    if _mostly(sample, text, r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?(Z|[-+]\d\d:?\d*)?"):
        if columns.date:
            day = f"regexp_replace({quote_name(columns.date)}::VARCHAR, '[ T]00:00:00.*', '')"
            text = f"({day} || ' ' || {text})"
        else:
            text = f"('1970-01-01 ' || {text})"
    # DuckDB would read 01/02/24 as a day in the year 1, and guess at a zone such as CST.
    is_iso = f"substr({text}, 5, 1) IN ('-', '/') AND NOT suffix({text}, 'ST')"
    iso = f"if({is_iso}, epoch(try_cast({text} AS TIMESTAMPTZ)), NULL)"
    if aggregate_row(sample, f"count({iso}) = count({text})")[0]:
        return iso

    tidy = text
    for pattern, replacement in (
        (r"(:\d\d),(\d)", r"\1.\2"),
        (r"^(\w+)[-/.] ?(\w+)[-/.] ?(\d+)T?", r"\1 \2 \3 "),
        (r"(Z| UTC| GMT)$", " +00:00"),
        (r"[\s,\x{a0}\x{202f}]+", " "),
    ):
        tidy = f"regexp_replace({tidy}, '{pattern}', '{replacement}', 'g')"
    readings = {}
    for order in [settings.date_order] if settings.date_order else _DATES:
        formats = [" ".join(parts) for parts in product(_DATES[order] + _UNAMBIGUOUS, _CLOCKS)]
        listed = ", ".join(map(quote_text, formats + _WHOLE))
        readings[order] = f"coalesce({iso}, epoch(try_strptime({tidy}, [{listed}])))"
    if len(readings) == 1:
        return readings.popitem()[1]
    dmy, mdy = readings.values()
    as_dmy, as_mdy, doubtful = aggregate_row(
        rows, f"count({dmy}), count({mdy}), min({text}) FILTER ({dmy} != {mdy})"
    )
    if doubtful and as_dmy == as_mdy:
        raise WayfoldError(
            f"In {source}, the day and the month of {doubtful} cannot be told apart. "
            "Add `date_order='dmy'` or `date_order='mdy'`."
        )
    return dmy if as_dmy >= as_mdy else mdy


def _mostly(rows: Relation, text: str, pattern: str) -> bool:
    matches = f"count(*) FILTER (regexp_full_match({text}, '{pattern}'))"
    return aggregate_row(rows, f"2 * {matches} > count({text})")[0]
