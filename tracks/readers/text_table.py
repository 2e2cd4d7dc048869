"""The reader of text tables that are no ordinary CSV: those with no header, or with only spaces.

Without a header, the options name columns by number, from 1. A camera tracker's file in the layout
of the MOT challenge needs no such options: its rows are frame, id, left, top, width and height.
"""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import (
    Connection,
    Relation,
    aggregate_row,
    literal_glob,
    quote_name,
    quote_text,
    read_sample,
)
from ..options import ReadOptions
from .base import ReadRequest, TrackReader, TrackTable
from .csv import CsvHeader, check_names, open_text, read_rows, top_lines

MIN_COLUMNS = 3
MIN_STEP_RATIO = 1.5  # between the two column orders' median steps, for the data to decide
SPACES = " "
MOT_COLUMNS = ("frame", "id", "bb_left", "bb_top", "bb_width", "bb_height")

_FIELD = r'"[^"]*"|\S+'
_DATED_FIELD = r"\d+[-/.]\w+[-/.]\d+ \d+:\S+(?: [AaPp][Mm]\b)?|" + _FIELD
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_COLUMN_OPTIONS = [name for name in ReadOptions.model_fields if name.endswith("_column")]


class TextLayout(NamedTuple):
    """What the top of a text file shows."""

    separator: str
    above: list[list[str]]
    """The rows above the data, such as titles and the header."""
    data: list[list[str]]
    """The first rows of data. Between spaces, a date and its time are one field."""

    @property
    def is_table(self) -> bool:
        return len(self.data[0]) >= MIN_COLUMNS and _count_numbers(self.data[0]) > 0

    def header(self) -> list[str] | None:
        """Return the last row above the data that could name its columns."""
        width, n_dated = len(self.data[0]), sum(" " in value for value in self.data[0])
        for row in reversed(self.above):
            if self.separator != SPACES and sum(map(bool, row)) >= min(MIN_COLUMNS, width):
                return row
            names = re.findall(r'"[^"]*"|\S+(?: [\[(]\w+[\])])?', " ".join(row).lstrip("#% "))
            if self.separator == SPACES and len(names) in (width, width + n_dated):
                return [name.strip('"') for name in names]
        return None


class TextTableReader(TrackReader):
    format_name = "a table of text"

    def recognises(self, source: Path) -> bool:
        layouts = _find_layouts(source)
        is_csv = any(layout.separator != SPACES and layout.header() for layout in layouts)
        return not is_csv and any(layout.is_table for layout in layouts)

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        if not (layout := next((it for it in _find_layouts(source) if it.is_table), None)):
            raise WayfoldError(f"{source} has under {MIN_COLUMNS} columns. Export it again.")
        options, database = request.options, request.database
        numbers = {n: getattr(options, n) for n in _COLUMN_OPTIONS if _is_number(options, n)}
        if (header := layout.header()) and not numbers:
            check_names(header, source)
            return TrackTable(_read(database, source, layout, header), options)

        width = len(layout.data[0])
        if beyond := [name for name, number in numbers.items() if not 1 <= int(number) <= width]:
            raise WayfoldError(
                f"{source} has columns 1 to {width}. Give `{beyond[0]}=` one of them."
            )
        rows = _read(database, source, layout, [_column_name(n) for n in range(1, width + 1)])
        numbers = {name: int(number) for name, number in numbers.items()}
        if not numbers.keys() & {"x_column", "lat_column", "zone_column", "position_column"}:
            return _as_boxes(rows, layout, source, request)
        if _is_mot(layout) and not options.box:
            log.info(f"If {source} holds boxes, `box='corner'` takes the foot of each.")
        for first, second in ("x_column", "y_column"), ("lat_column", "lon_column"):
            if first in numbers and numbers[first] < width:
                numbers.setdefault(second, numbers[first] + 1)
        names = {option: _column_name(number) for option, number in numbers.items()}
        options = options.model_copy(update=names)
        if numbers.get("x_column", numbers.get("lat_column")) == 3 and _id_and_time_come_first(
            numbers
        ):
            rows, options = _with_id_and_time(rows, layout, options, source, database)
        return TrackTable(rows, options)


def holds_boxes(path: Path) -> bool:
    """Return whether the file is laid out as MOT's are."""
    return any(_is_mot(layout) and not layout.header() for layout in _find_layouts(path))


def is_id_first(sample: Relation, path: Path) -> bool:
    """Return whether `first` or `second` is the id, and not the frame, judging by `x` and `y`.

    There are fewer ids than frames, and one id's positions are closer together than one frame's.
    """
    n_first, first_step = _count_and_median_step(sample, "first", "second")
    n_second, second_step = _count_and_median_step(sample, "second", "first")
    if first_step is None or second_step is None:
        return second_step is None
    if n_first <= n_second and MIN_STEP_RATIO * first_step < second_step:
        return True
    if n_second <= n_first and MIN_STEP_RATIO * second_step < first_step:
        return False
    raise WayfoldError(
        f"{path} has no header, and its columns could be id, frame, x, y or frame, id, x, y. "
        "Add `id_column='1'` or `id_column='2'`."
    )


def read_lines(database: Connection, paths: Sequence[Path], comment: str = "") -> Relation:
    """Return each `line` that is not empty, with its `filename`. A `comment` is not decoded."""
    files = ", ".join(quote_text(literal_glob(path)) for path in paths)
    return database.sql(
        f"""SELECT line, filename
            FROM read_csv([{files}], auto_detect = false, delim = chr(31), quote = '',
                          new_line = '\\n', header = false, columns = {{'line': 'VARCHAR'}},
                          comment = {quote_text(comment)}, strict_mode = false,
                          hive_partitioning = false, filename = true)
            WHERE regexp_matches(line, '\\S')"""
    )


def _column_name(number: int) -> str:
    return f"column {number}"


def _is_number(options: ReadOptions, name: str) -> bool:
    return bool(re.fullmatch(r"\s*[0-9]{1,6}\s*", getattr(options, name) or ""))


def _find_layouts(path: Path) -> list[TextLayout]:
    """Return a layout for each separator that splits most lines, the likeliest first."""
    with open_text(path) as file:
        top = top_lines(file)
        tables = {separator: _split(top, separator) for separator in (";", "\t", "|", ",", SPACES)}
    # In 0,5 1,5 2,5 the commas mark decimals.
    spaced = [value for row in tables[SPACES][-3:] for value in row]
    if len(spaced) >= 3 * MIN_COLUMNS and all(
        _NUMBER.fullmatch(it) and it[-1] != "," for it in spaced
    ):
        del tables[","]
    layouts = []
    for separator, rows in tables.items():
        filled = [row for row in rows if any(row) and not row[0].startswith("#")] or [[]]
        width, n_numbers = (median_high(map(count, filled)) for count in (len, _count_numbers))
        # The data begins at the first full row with the usual number of numbers.
        full = [i for i, row in enumerate(rows) if len(row) == width and width > 1]
        starts = [i for i in full if 0 < n_numbers <= _count_numbers(rows[i])]
        # A data frame that had no header is saved with 0, 1, 2 and so on as one.
        if separator == "," and starts and rows[starts[0]] == [str(n) for n in range(width)]:
            del starts[0]
        if starts or (full and separator != SPACES):
            first = starts[0] if starts else full[-1]
            data = [rows[i] for i in full if i >= first]
            layouts.append(TextLayout(separator, rows[:first], data))
    return layouts


def _split(lines: list[str], separator: str) -> list[list[str]]:
    """Return the fields of the lines that are not empty, without any empty last ones."""
    if separator == SPACES:
        return [re.findall(_DATED_FIELD, line) for line in lines if line.strip()]
    rows = filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))
    stripped = ([value.strip() for value in row] for row in rows)
    return [row[: max((i for i, it in enumerate(row, 1) if it), default=0)] for row in stripped]


def _count_numbers(row: Sequence[str]) -> int:
    """Return how many fields begin like a number or a date. Those of a comment do not count."""
    is_comment = row and row[0].startswith("#")
    return 0 if is_comment else sum(bool(re.match(r'"?[-+\u2212.]?\d', value)) for value in row)


def _read(database: Connection, path: Path, layout: TextLayout, names: list[str]) -> Relation:
    """Return the rows of data, as text. A row with too few or too many fields is left empty."""
    if layout.separator != SPACES:
        header = CsvHeader(layout.separator, len(layout.above) - 1, tuple(names), ())
        return read_rows(database, path, header)
    pattern = _DATED_FIELD if len(names) == len(layout.data[0]) else _FIELD
    lines = read_lines(database, [path]).limit(2**60, offset=len(layout.above))
    lines = lines.filter(r"regexp_matches(line, '^\s*[^#\s]') AND regexp_matches(line, '\d')")
    fields = lines.project(f"regexp_extract_all(line, {quote_text(pattern)}) AS field")
    values = (
        f"""if(len(field) = {len(names)}, trim(field[{n}], '"'), NULL)"""
        for n in range(1, len(names) + 1)
    )
    return fields.project(
        ", ".join(f"{sql} AS {quote_name(name)}" for sql, name in zip(values, names, strict=True))
    )


def _is_mot(layout: TextLayout) -> bool:
    """Return whether the rows are a whole frame and id, a box, and up to four more numbers."""
    for row in layout.data:
        if not (len(MOT_COLUMNS) <= len(row) <= 10 and all(map(_NUMBER.fullmatch, row))):
            return False
        frame, track, _, _, width, height = (float(it.replace(",", ".")) for it in row[:6])
        if not (
            frame.is_integer() and track.is_integer() and frame < 1e8 and min(width, height) > 0
        ):
            return False
    return True


def _as_boxes(rows: Relation, layout: TextLayout, path: Path, request: ReadRequest) -> TrackTable:
    """Name the columns of a MOT file. Any other file needs its columns named by number."""
    options = request.options
    if not (_is_mot(layout) and (options.unit == "px" or options.homography)):
        as_boxes = (
            " If its rows are a tracker's frame, id and box, only add `unit='px'` for cells in "
            "pixels, or `homography=FILE` for metres."
        )
        raise WayfoldError(
            f"{path} has no header, and begins with {', '.join(layout.data[0])[:200]}. Name its "
            "columns by number, as in `time_column='1'` `id_column='2'` `x_column='3'` "
            "`y_column='4'`." + as_boxes * _is_mot(layout)
        )
    frame, track, *box = (quote_name(name) for name in rows.columns[: len(MOT_COLUMNS)])
    prefix = request.id_prefix_sql
    values = frame, f"{prefix} || nullif({track}, '-1')", *box  # -1 is for a box in no track
    if options.id_column == "1" or options.time_column == "2":
        values = track, f"{prefix} || {frame}", *box
    rows = rows.project(", ".join(map("{} AS {}".format, values, MOT_COLUMNS)))
    stated = {"id_column": None, "time_column": None, "ids": options.ids or "restart"}
    return TrackTable(rows, options.model_copy(update=stated))


def _id_and_time_come_first(numbers: dict[str, int]) -> bool:
    """Return whether columns 1 and 2 are left for an id and a time, of which one is not named."""
    others = [n for name, n in numbers.items() if name not in ("id_column", "time_column")]
    keys = [numbers[name] for name in ("id_column", "time_column") if name in numbers]
    return min(others) > 2 and keys in ([], [1], [2])


def _with_id_and_time(
    rows: Relation, layout: TextLayout, options: ReadOptions, path: Path, database: Connection
) -> tuple[Relation, ReadOptions]:
    """Take the two columns before the position for the id and the time."""
    first, second, x, y = rows.columns[:4]
    has_colon = [":" in value for value in layout.data[0][:2]]
    if options.id_column or options.time_column:
        is_first = options.id_column == first or options.time_column == second
    elif any(has_colon):
        is_first = has_colon[1]
    else:
        numbers = (f"replace({quote_name(name)}, ',', '.')" for name in (first, second, x, y))
        named = rows.project(
            ", ".join(map("{} AS {}".format, numbers, ("first", "second", "x", "y")))
        )
        is_first = is_id_first(read_sample(database, named), path)
    track, time = (first, second) if is_first else (second, first)
    times = (row[1 if is_first else 0] for row in layout.data)
    are_counts = all(re.fullmatch(r"\d{1,8}([.,]0*)?", value) for value in times)
    if are_counts and not (options.time_column or options.time_unit or options.frame_rate):
        raise WayfoldError(
            f"In {path}, {time} could count frames or seconds. "
            "Add `frame_rate=` or `time_unit='s'`."
        )
    return rows, options.model_copy(update={"id_column": track, "time_column": time})


def _count_and_median_step(sample: Relation, ids: str, frames: str) -> tuple[int, float | None]:
    """Return the number of tracks and their median step, with these columns as ids and frames."""
    over = f"OVER (PARTITION BY {ids} ORDER BY try_cast({frames} AS DOUBLE))"
    dx, dy = (f"try_cast({v} AS DOUBLE) - lag(try_cast({v} AS DOUBLE)) {over}" for v in "xy")
    steps = sample.project(f"{ids} AS id, sqrt(({dx}) ** 2 + ({dy}) ** 2) AS step")
    return aggregate_row(steps, "count(DISTINCT id), median(step)")
