"""Where a CSV's table begins, and a check that none of its rows is broken.

The standard library does the check, because DuckDB's strict mode refuses mixed line ends, and in
either mode DuckDB can lose the rows after an unclosed quote without an error.
"""

import csv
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

from ..errors import WayfoldError
from ..progress import log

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
