"""CSV and Parquet files as DuckDB relations. A CSV's values stay text, so that 007 stays 007."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from duckdb import CSVLineTerminator

from ..errors import WayfoldError
from .csv_rows import LONGEST_ROW, Header, check_rows, find_header
from .csv_text import SCALED_UNITS, UNITS, text_sql, unescaped_name
from .database import Connection, Relation, identifier, literal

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
        f"{literal(unescaped_name(header.names[at]))} THEN true"
        for at, field in fields.items()
    )
    rows = rows.filter(f"CASE {differences} ELSE false END")
    if short:
        # Any field may be the missing one. The row stays, nearly empty, so that it is counted.
        lacks = " OR ".join(f"field{at} IS NULL AND field{at - 1} IS NOT NULL" for at in short)
        values = {at: f"if({lacks}, NULL, {it})" if at else it for at, it in values.items()}
    return rows.project(
        ", ".join(f"{value} AS {identifier(names[at])}" for at, value in values.items())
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
