"""The reader of CSV files as people export them: any separator, titles, a row of units.

Opening a file takes three steps: find the header, check that no row is broken, and let DuckDB
read the rows. Every value stays text, so that the id 007 stays 007.

The standard library does the check, because DuckDB's strict mode refuses mixed line ends, and in
either mode DuckDB can lose the rows after an unclosed quote without an error.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, TextIO

import pyarrow as pa
from duckdb import CSVLineTerminator

from ...core.errors import WayfoldError
from ...core.progress import log
from ..csv_escaping import SCALED_UNITS, UNITS, unescape_name, unescape_sql
from ..database import Connection, Relation, literal_glob, quote_name, quote_text
from .base import HeaderTest, ReadRequest, TrackReader, TrackTable

SEPARATORS = ",;\t|"
TOP_LINES, HEADER_SEARCH_ROWS = 100, 50
MAX_ROW_CHARACTERS = 2_000_000
BLOCK_CHARACTERS = 100_000
MAX_CACHED_BYTES = 1_200_000_000
MAX_SHORT_SHARE = 0.1  # If more rows than this end early, the export omits empty last fields.


class CsvReader(TrackReader):
    format_name = "CSV"

    def recognises(self, source: Path) -> bool:
        return True

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        return TrackTable(open_csv(request.database, source, request.is_header), request.options)


class CsvHeader(NamedTuple):
    separator: str
    position: int  # the number of rows above it, not counting empty lines
    names: tuple[str, ...]
    next_row: tuple[str, ...]


def open_csv(database: Connection, path: Path, is_header: HeaderTest) -> Relation:
    """Return the rows below the header, with a column of text for each name in it."""
    return read_rows(database, path, find_header(path, is_header))


def read_rows(database: Connection, path: Path, header: CsvHeader) -> Relation:
    """Return the rows below a header, which a file that lacks one is given at position -1."""
    status = path.stat()
    short_lengths = _check_rows(path.resolve(), header, (status.st_size, status.st_mtime_ns))
    units = [value.strip().strip("[]()") for value in header.next_row]
    has_units = not set(units).isdisjoint(UNITS) and not re.search(r"\d", "".join(units))
    names = _column_names(header, units if has_units else [], path)
    # DuckDB caches what it has read of a CSV, up to its limit. It cannot evict decompressed text.
    if status.st_size > MAX_CACHED_BYTES and path.suffix.lower() not in (".gz", ".zst"):
        database.execute(f"SET memory_limit = '{MAX_CACHED_BYTES}B'")
    rows = database.read_csv(
        literal_glob(path),
        auto_detect=False,
        header=False,
        columns={f"field{i}": "VARCHAR" for i in range(len(names))},
        sep=header.separator,
        quotechar='"',
        lineterminator=CSVLineTerminator.LINE_FEED,  # this one reads LF, CR and CRLF, even mixed
        escapechar='"',
        na_values="\n",  # no unquoted field can be this, so only a missing field is NULL
        allow_quoted_nulls=False,
        null_padding=True,
        parallel=False,  # padding needs this, where a quoted value has a line break
        strict_mode=False,  # for mixed line ends
        max_line_size=MAX_ROW_CHARACTERS,
        hive_partitioning=False,
    ).limit(2**60, offset=header.position + 1 + has_units)
    values = {i: unescape_sql(f"field{i}", name) for i, name in enumerate(names) if name}
    # Drop empty rows and repeats of the header.
    is_data = " ".join(
        f"WHEN starts_with(field{i}, '''') OR {value} != "
        f"{quote_text(unescape_name(header.names[i]))} THEN true"
        for i, value in values.items()
    )
    rows = rows.filter(f"CASE {is_data} ELSE false END")
    if short_lengths:
        # Any field may be the missing one. The row stays, nearly empty, so that it is counted.
        short = " OR ".join(f"field{n} IS NULL AND field{n - 1} IS NOT NULL" for n in short_lengths)
        values = {i: f"if({short}, NULL, {value})" if i else value for i, value in values.items()}
    return rows.project(", ".join(f"{sql} AS {quote_name(names[i])}" for i, sql in values.items()))


def find_header(path: Path, is_header: HeaderTest) -> CsvHeader:
    """Return the first row that passes `is_header`, or else the first too full to be a title."""
    with open_text(path) as file:
        top = top_lines(file)
        headers = [_header_with(separator, top, is_header) for separator in SEPARATORS]
    best = max(headers, key=lambda header: (is_header(header.names), _count_filled(header.names)))
    if not any(best.names):
        raise WayfoldError(f"{path} is empty. Export it again.")
    return best


def top_lines(file: TextIO) -> list[str]:
    """Return the first lines. A file with no line breaks is not read whole."""
    return list(islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), TOP_LINES))


def _header_with(separator: str, lines: list[str], is_header: HeaderTest) -> CsvHeader:
    """Return the best header that the lines have, if they are split at this separator."""
    reader = filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))
    rows = [tuple(map(_trim, row)) for row in islice(reader, HEADER_SEARCH_ROWS)] + [()]
    usual_count = median_low([count for count in map(_count_filled, rows) if count] or [0])
    recognised = (i for i, row in enumerate(rows) if is_header(row))
    full = (i for i, row in enumerate(rows) if 2 * _count_filled(row) > usual_count)
    position = next(chain(recognised, full))
    return CsvHeader(separator, position, rows[position], rows[min(position + 1, len(rows) - 1)])


def _trim(value: str) -> str:
    return value if value.startswith("'") else value.strip()  # escaped text keeps its spaces


def _count_filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _column_names(header: CsvHeader, units: list[str], path: Path) -> list[str]:
    """Return the header's names, with any unit from the row below, as in `x [cm]`."""
    names = list(map(unescape_name, header.names))
    for i, unit in enumerate(units[: len(names)]):
        if names[i] and unit in SCALED_UNITS:
            names[i] += f" [{unit}]"
    check_names(names, path)
    return names


def check_names(names: Sequence[str], path: Path) -> None:
    folded = [name.casefold() for name in names]
    if repeated := [name for name in names if name and folded.count(name.casefold()) > 1]:
        raise WayfoldError(
            f"{path} has two columns named {repeated[0]}. Give it a header with distinct names."
        )


@lru_cache(maxsize=16)
def _check_rows(path: Path, header: CsvHeader, version: tuple[int, int]) -> frozenset[int]:
    """Raise an error at a stray quote or an extra field. Return the lengths of rows that are short.

    The result is cached because a command opens a file several times. `version`, the file's size
    and time of change, is only there as a key of the cache.
    """
    width, counts, first_lines = len(header.names), Counter[int](), dict[int, int]()
    with open_text(path) as file:
        top = csv.reader(_without_padding(file, header.separator), delimiter=header.separator)
        list(islice(filter(None, top), header.position + 1))
        line = top.line_num
        while block := file.readlines(BLOCK_CHARACTERS):
            separators = set(map(str.count, block, repeat(header.separator)))
            if separators == {width - 1} and '"' not in "".join(block):  # most need no parsing
                line += len(block)
                continue
            # The block's last row may continue in the lines after it.
            lines, lines_above = _without_padding(chain(block, file), header.separator), line
            reader = csv.reader(lines, delimiter=header.separator, strict=True)
            while reader.line_num < len(block):
                try:
                    row = next(reader)
                except csv.Error:
                    raise _row_error(path, line + 1, "an unmatched quote") from None
                start, line = line + 1, lines_above + reader.line_num
                if line > start and _contains_whole_rows(row, header):
                    raise _row_error(path, start, f"a quote that is only closed on line {line}")
                if len(row) > width and "".join(row[width:]).strip():
                    raise _row_error(path, start, f"{len(row)} fields, and the header has {width}")
                if len(row) < width and "".join(row).strip():
                    counts[len(row)] += 1
                    first_lines.setdefault(len(row), start)
    last_named = max(i for i, name in enumerate(header.names, start=1) if name)
    limit = max(2, MAX_SHORT_SHARE * (line - top.line_num))
    short = [length for length, count in counts.items() if length < last_named and count < limit]
    if short:
        log.info(
            f"Rows of {path.name} that lack a field are not read: "
            f"{sum(counts[length] for length in short):,}, from line {first_lines[short[0]]}."
        )
    return frozenset(short)


def _without_padding(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Remove the spaces that DuckDB allows around a quoted field: one before, and any after."""
    padding = re.compile(f'(?<![^{separator}]) (?=")|(?<=") +(?![^{separator}\r\n])')
    return (padding.sub("", line) if ' "' in line or '" ' in line else line for line in lines)


def _contains_whole_rows(row: Sequence[str], header: CsvHeader) -> bool:
    """Return whether the lines of a row are rows themselves, as between two stray quotes."""
    if len(header.names) == 1:
        return False
    if any(value.startswith("'") and re.search("[\r\n]", value) for value in row):
        return False  # escaped text may hold any lines
    lines = [line for line in re.split("[\r\n]", header.separator.join(row)) if line.strip()]
    widths = len(header.names), len(header.next_row)  # either may end in a separator
    with_digits = [line for line in lines if re.search(r"\d", line)]
    n_whole = sum(line.count(header.separator) + 1 in widths for line in with_digits)
    return n_whole > max(1, 0.75 * len(lines))  # a few of many may be broken in other ways


def _row_error(path: Path, line: int, fault: str) -> WayfoldError:
    return WayfoldError(
        f"Line {line} of {path} has {fault}. Correct or delete that line. A value with a "
        'separator or a quote in it goes in quotes, with its own quotes doubled: "a ""b"", c".'
    )


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the file for the `csv` module. Arrow decompresses .gz and .zst, as DuckDB does."""
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as file:
            yield file
    except (OSError, UnicodeError, csv.Error) as error:
        raise WayfoldError(
            f"Cannot read {path}: {error}. Give one table, as Parquet or as CSV in UTF-8."
        ) from None
    finally:
        csv.field_size_limit(previous_limit)
