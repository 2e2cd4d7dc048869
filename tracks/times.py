"""SQL that turns a time column into seconds: timestamps, text, epoch numbers or frames."""

from itertools import product

from ..errors import WayfoldError
from .columns import SECONDS, Columns, unit_in
from .database import Relation, identifier, literal, one_row
from .numbers import is_text, number_sql
from .settings import ReadSettings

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


def seconds_sql(
    rows: Relation, sample: Relation, columns: Columns, settings: ReadSettings, source: str
) -> str:
    """An expression that is NULL where the time cannot be read."""
    value = identifier(columns.time)
    kind = str(rows.types[rows.columns.index(columns.time)])
    if kind.startswith(("TIMESTAMP", "DATE", "INTERVAL")):
        return _epoch(value, settings) if kind != "INTERVAL" else f"epoch({value})"
    text = f"{value}::VARCHAR"
    if (is_text(rows, columns.time) or kind.startswith("TIME")) and is_written(sample, columns):
        return _written(rows, sample, text, columns, settings, source)
    if _mostly(sample, text, r"20\d\d(0\d|1[0-2])[0-3]\d[0-2]\d[0-5]\d[0-5]\d"):
        return _epoch(f"try_strptime({text}, '%Y%m%d%H%M%S')", settings)
    return _counted(sample, columns, settings, source)


def is_written(sample: Relation, columns: Columns) -> bool:
    """Whether the times are dates or times of day, as opposed to plain numbers."""
    number = r"[-+]?(\d+|[\d, '']*(\.\d+)?|[\d. '']*,\d+)([eE][-+]?\d+)?"
    return not _mostly(sample, f"{identifier(columns.time)}::VARCHAR", number)


def _epoch(moment: str, settings: ReadSettings) -> str:
    """The database's clock is that of `time_zone`. The cast that applies it is slow."""
    return f"epoch({moment}::TIMESTAMPTZ)" if settings.time_zone else f"epoch({moment})"


def _counted(sample: Relation, columns: Columns, settings: ReadSettings, source: str) -> str:
    number = number_sql(sample, columns.time, source)
    stated = settings.time_unit or unit_in(columns.time)
    if columns.counts_frames or (settings.frame_rate and settings.time_column and not stated):
        if settings.frame_rate is None:
            raise WayfoldError(f"{source} counts frames and gives no rate. Add --frame-rate.")
        return f"{number} / {settings.frame_rate!r}"
    if stated not in SECONDS:
        typical, spacing = one_row(
            sample,
            f"coalesce(median(abs({number})), 0), "
            f"(max({number}) - min({number})) / count(DISTINCT {number})",
        )
        # Days since 1900, as spreadsheets count them, look like seconds that pass too slowly.
        if 30_000 < typical < 60_000 and 0 < spacing < 0.002:
            raise WayfoldError(
                f"In {source}, times such as {typical:.5f} could be a spreadsheet's days. "
                "Add --time-unit days, or --time-unit s."
            )
        stated = next((unit for least, unit in _EPOCH_UNITS if typical >= least), "s")
    return f"{number} * {SECONDS[stated]!r}::DOUBLE"


def _written(
    rows: Relation,
    sample: Relation,
    text: str,
    columns: Columns,
    settings: ReadSettings,
    source: str,
) -> str:
    if _mostly(sample, text, r"\d+:\d\d(:\d\d)?([.,]\d+)?( ?[AaPp][Mm])?(Z|[-+]\d\d:?\d*)?"):
        if columns.date:
            day = f"regexp_replace({identifier(columns.date)}::VARCHAR, '[ T]00:00:00.*', '')"
            text = f"({day} || ' ' || {text})"
        else:
            text = f"('1970-01-01 ' || {text})"
    # DuckDB would read 01/02/24 as a day in the year 1.
    iso = f"if(substr({text}, 5, 1) IN ('-', '/'), epoch(try_cast({text} AS TIMESTAMPTZ)), NULL)"
    if one_row(sample, f"count({iso}) = count({text})")[0]:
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
        listed = ", ".join(map(literal, formats + _WHOLE))
        readings[order] = f"coalesce({iso}, epoch(try_strptime({tidy}, [{listed}])))"
    if len(readings) == 1:
        return readings.popitem()[1]
    dmy, mdy = readings.values()
    as_dmy, as_mdy, doubtful = one_row(
        rows, f"count({dmy}), count({mdy}), min({text}) FILTER ({dmy} != {mdy})"
    )
    if doubtful and as_dmy == as_mdy:
        raise WayfoldError(
            f"In {source}, the day and the month of {doubtful} cannot be told apart. "
            "Add --date-order dmy or --date-order mdy."
        )
    return dmy if as_dmy >= as_mdy else mdy


def _mostly(rows: Relation, text: str, pattern: str) -> bool:
    matches = f"count(*) FILTER (regexp_full_match({text}, '{pattern}'))"
    return one_row(rows, f"2 * {matches} > count({text})")[0]
