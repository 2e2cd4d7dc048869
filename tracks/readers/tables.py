"""CSV and Parquet files as DuckDB relations. A CSV's values stay text, so that 007 stays 007."""

import csv
import glob
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import median_low
from typing import NamedTuple, TextIO

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import CSVLineTerminator

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import Connection, Relation, quote_name, quote_text

# Text in a CSV: what is tidied on reading, and the apostrophe that keeps it as it is.
#
# Spreadsheets take a value that begins with an apostrophe for text, so it is never a formula. Only
# an apostrophe that `escaped` could have added is removed: 's-Hertogenbosch keeps its own.

SCALED_UNITS = ("cm", "mm", "km", "ft", "px", "ms", "us", "ns", "min", "h")
UNITS = ("m", "s", *SCALED_UNITS)

# The patterns are RE2's, which both Arrow and DuckDB use.
_SPACE = r"[\s\x0b\x1c-\x1f\x{85}\pZ]"
_FORMULA = r"[-+=@].*"
_TIDIED = rf"|{_SPACE}.*|.*{_SPACE}|.*\x{{a0}}.*"  # empty text, and spaces that reading changes
_LINES = r".*[\r\n].*"
_NEGATIVE_NUMBER = r"-\d+(\.\d+)?"


def escaped(table: pa.Table) -> pa.Table:
    """The table as it is written to CSV."""
    columns = [it.cast(pa.string()) if _is_text(it.type) else it for it in table.columns]
    texts = [at for at, column in enumerate(columns) if column.type == pa.string()]
    has_commas = any(pc.any(pc.match_substring(columns[at], ",")).as_py() for at in texts)
    for at in texts:
        heading = _heading(table.column_names[at])
        # Lines with commas could pass for the rows between two stray quotes, and a row without
        # numbers for a repeated header or a row of units.
        risks = [_LINES] * has_commas + [heading] * (len(texts) == len(columns))
        columns[at] = _escaped(columns[at], [_escape(heading), *risks])
    return pa.table(columns, _escaped(pa.array(table.column_names), [_escape("")]).to_pylist())


def unescaped_name(name: str) -> str:
    is_escaped = _matches(pa.scalar(name), _escape("")).as_py()
    return name[1:] if is_escaped else name.replace("\xa0", " ").strip()


def text_sql(column: str, name: str) -> str:
    """The text that was escaped, or else the value without surrounding spaces, NULL if empty."""
    # The first case is only there for speed: ASCII that begins with no space or apostrophe.
    return f"""CASE
        WHEN {column} >= '(' AND NOT suffix({column}, ' ') AND strlen({column}) = length({column})
            THEN {column}
        WHEN regexp_full_match({column}, {quote_text(_escape(_heading(name)))}) THEN {column}[2:]
        ELSE nullif(trim(replace({column}, chr(160), ' ')), '') END"""


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _escaped(texts: pa.Array, risks: list[str]) -> pa.Array:
    is_formula = pc.and_not(_matches(texts, _FORMULA), _matches(texts, _NEGATIVE_NUMBER))
    needs_it = pc.or_(is_formula, _matches(texts, "|".join([_TIDIED, *risks])))
    return pc.if_else(needs_it, pc.binary_join_element_wise("'", texts, ""), texts)


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?s:{pattern})$")


def _escape(heading: str) -> str:
    """A pattern for the values whose first apostrophe is removed on reading."""
    return f"(?s:'+(?:{_FORMULA}|{_TIDIED}|{_LINES}|{heading}))"


def _heading(name: str) -> str:
    """A pattern for the column's own name, and for a unit."""
    spelt = re.sub(r"[^A-Za-z0-9]", lambda found: rf"\x{{{ord(found[0]):x}}}", name)
    return rf"{spelt}|[][()]*(?:{'|'.join(UNITS)})[][()]*"


# Where a CSV's table begins, and a check that none of its rows is broken.
#
# The standard library does the check, because DuckDB's strict mode refuses mixed line ends, and in
# either mode DuckDB can lose the rows after an unclosed quote without an error.

SEPARATORS = ",;\t|"
HEADER_WITHIN = 50  # rows
LONGEST_ROW = 2_000_000  # characters
BLOCK = 100_000  # characters
USUAL_SHARE = 0.1  # of the rows. If so many end early, the export omits empty fields at the end.


class Header(NamedTuple):
    separator: str
    position: int  # the number of rows above it, without empty lines
    names: tuple[str, ...]
    next_row: tuple[str, ...]


def find_header(path: Path, is_header: Callable[[Sequence[str]], bool]) -> Header:
    """The first row that `is_header`, or else the first that is too full to be a title."""
    with _opened(path) as file:
        lines = list(islice(iter(lambda: file.readline(LONGEST_ROW), ""), 2 * HEADER_WITHIN))
        candidates = [_header_with(separator, lines, is_header) for separator in SEPARATORS]
    best = max(candidates, key=lambda it: (is_header(it.names), _filled(it.names)))
    if not any(best.names):
        raise WayfoldError(f"{path} is empty. Export it again.")
    return best


def check_rows(path: Path, header: Header) -> frozenset[int]:
    """Stop at a stray quote or an extra field. Return the lengths of the rows that lack a field."""
    status = path.stat()
    return _check_rows(path.resolve(), header, (status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=16)  # a command opens a file several times
def _check_rows(path: Path, header: Header, version: tuple[int, int]) -> frozenset[int]:
    width, counts, first_lines = len(header.names), Counter[int](), dict[int, int]()
    with _opened(path) as file:
        top = csv.reader(_unpadded(file, header.separator), delimiter=header.separator)
        list(islice(filter(None, top), header.position + 1))
        line = top.line_num
        while block := file.readlines(BLOCK):
            separators = set(map(str.count, block, repeat(header.separator)))
            if separators == {width - 1} and '"' not in "".join(block):  # as most blocks are
                line += len(block)
                continue
            # The block's last row may go on in the lines after it.
            lines, above = _unpadded(chain(block, file), header.separator), line
            reader = csv.reader(lines, delimiter=header.separator, strict=True)
            while reader.line_num < len(block):
                try:
                    row = next(reader)
                except csv.Error:
                    raise _broken(path, line + 1, "an unmatched quote") from None
                start, line = line + 1, above + reader.line_num
                if line > start and _holds_rows(row, header):
                    raise _broken(path, start, f"a quote that is only closed on line {line}")
                if len(row) > width and "".join(row[width:]).strip():
                    raise _broken(path, start, f"{len(row)} fields, and the header has {width}")
                if len(row) < width and "".join(row).strip():
                    counts[len(row)] += 1
                    first_lines.setdefault(len(row), start)
    named = max(at for at, name in enumerate(header.names, start=1) if name)
    usual = max(2, USUAL_SHARE * (line - top.line_num))
    short = [length for length, count in counts.items() if length < named and count < usual]
    if short:
        log.info(
            f"Rows of {path.name} that lack a field are not read: "
            f"{sum(counts[length] for length in short):,}, from line {first_lines[short[0]]}."
        )
    return frozenset(short)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    limit = csv.field_size_limit(LONGEST_ROW)
    try:
        # Arrow's stream unpacks .gz and .zst, as DuckDB does.
        with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as file:
            yield file
    except (OSError, UnicodeError, csv.Error) as error:
        raise WayfoldError(
            f"Cannot read {path}: {error}. Give one table, as Parquet or as CSV in UTF-8."
        ) from None
    finally:
        csv.field_size_limit(limit)


def _header_with(
    separator: str, lines: list[str], is_header: Callable[[Sequence[str]], bool]
) -> Header:
    reader = filter(None, csv.reader(lines, delimiter=separator, skipinitialspace=True))
    rows = [tuple(map(_trimmed, row)) for row in islice(reader, HEADER_WITHIN)] + [()]
    usual = median_low([count for count in map(_filled, rows) if count] or [0])
    known = (at for at, row in enumerate(rows) if is_header(row))
    at = next(chain(known, (at for at, row in enumerate(rows) if 2 * _filled(row) > usual)))
    return Header(separator, at, rows[at], rows[min(at + 1, len(rows) - 1)])


def _trimmed(value: str) -> str:
    return value if value.startswith("'") else value.strip()  # see csv_text.py


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _unpadded(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Without the spaces that DuckDB allows around a quoted field: one before, and any after."""
    padding = re.compile(f'(?<![^{separator}]) (?=")|(?<=") +(?![^{separator}\r\n])')
    return (padding.sub("", line) if ' "' in line or '" ' in line else line for line in lines)


def _holds_rows(row: Sequence[str], header: Header) -> bool:
    """Whether the lines of a row are whole rows themselves, as between two stray quotes."""
    if len(header.names) == 1:
        return False
    if any(value.startswith("'") and re.search("[\r\n]", value) for value in row):
        return False  # see csv_text.py
    lines = [line for line in re.split("[\r\n]", header.separator.join(row)) if line.strip()]
    widths = len(header.names), len(header.next_row)  # either may end in a separator
    whole = sum(
        line.count(header.separator) + 1 in widths and bool(re.search(r"\d", line))
        for line in lines
    )
    # Among many rows, a few may be broken in other ways.
    return whole > max(1, 0.75 * len(lines))


def _broken(path: Path, line: int, fault: str) -> WayfoldError:
    return WayfoldError(
        f"Line {line} of {path} has {fault}. Correct or delete that line. A value with a "
        'separator or a quote in it goes in quotes, with its own quotes doubled: "a ""b"", c".'
    )


MOST_HELD = 1_200_000_000  # bytes


def check_file(path: Path) -> None:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise WayfoldError(f"{path} {problem}. Name a file.")
    if not path.stat().st_size:
        raise WayfoldError(f"{path} is empty. Export it again.")


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def open_table(
    database: Connection, path: Path, is_header: Callable[[Sequence[str]], bool]
) -> Relation:
    """A CSV begins at the first row that `is_header`, or else below its titles."""
    check_file(path)
    pattern = glob.escape(str(path.resolve()))
    if is_parquet(path):
        return database.read_parquet(pattern, hive_partitioning=False)
    header = find_header(path, is_header)
    short = check_rows(path, header)
    has_units = _are_units(header.next_row)
    names = _column_names(header, has_units, path)
    # DuckDB keeps what it has read of a CSV, up to its limit. It cannot let go of unpacked text.
    if path.stat().st_size > MOST_HELD and path.suffix.lower() not in (".gz", ".zst"):
        database.execute(f"SET memory_limit = '{MOST_HELD}B'")
    rows = database.read_csv(
        pattern,
        auto_detect=False,
        header=False,
        columns={f"field{at}": "VARCHAR" for at in range(len(names))},
        sep=header.separator,
        quotechar='"',
        lineterminator=CSVLineTerminator.LINE_FEED,  # the one that reads all three, mixed
        escapechar='"',
        na_values="\n",  # which no unquoted field is, so only a missing field is NULL
        allow_quoted_nulls=False,
        null_padding=True,
        parallel=False,  # which padding needs, where a quoted value has a line break
        strict_mode=False,  # for mixed line ends
        max_line_size=LONGEST_ROW,
        hive_partitioning=False,
    ).limit(2**60, offset=header.position + 1 + has_units)
    fields = {at: f"field{at}" for at, name in enumerate(names) if name}
    values = {at: text_sql(field, names[at]) for at, field in fields.items()}
    # Empty rows, and the header where it is repeated, are no data.
    differences = " ".join(
        f"WHEN starts_with({field}, '''') OR {values[at]} != "
        f"{quote_text(unescaped_name(header.names[at]))} THEN true"
        for at, field in fields.items()
    )
    rows = rows.filter(f"CASE {differences} ELSE false END")
    if short:
        # Any field may be the missing one. The row stays, nearly empty, so that it is counted.
        lacks = " OR ".join(f"field{at} IS NULL AND field{at - 1} IS NOT NULL" for at in short)
        values = {at: f"if({lacks}, NULL, {it})" if at else it for at, it in values.items()}
    return rows.project(
        ", ".join(f"{value} AS {quote_name(names[at])}" for at, value in values.items())
    )


def _column_names(header: Header, has_units: bool, path: Path) -> list[str]:
    names = list(map(unescaped_name, header.names))
    for at, unit in enumerate(header.next_row[: len(names)] if has_units else ()):
        if names[at] and (unit := unit.strip().strip("[]()")) in SCALED_UNITS:
            names[at] += f" [{unit}]"
    folded = [name.casefold() for name in names]
    if repeated := [name for name in names if name and folded.count(name.casefold()) > 1]:
        raise WayfoldError(
            f"{path} has two columns named {repeated[0]}. Give it a header with distinct names."
        )
    return names


def _are_units(row: Sequence[str]) -> bool:
    units = {value.strip().strip("[]()") for value in row}
    return bool(units.intersection(UNITS)) and not re.search(r"\d", "".join(row))
