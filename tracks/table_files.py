"""Writing a table as Parquet, or as CSV when the name ends in .csv."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ..core.errors import WayfoldError
from ..storage.files import whole_file
from .csv_escaping import escape_table
from .readers.base import Source, is_path


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def check_table_path(
    out: str | PathLike[str], columns: Sequence[str], inputs: Sequence[Source], *, overwrite: bool
) -> Path:
    """Check, before the work begins, that a table may be written to `out`, and return the path.

    An input is never replaced. Without `overwrite`, an existing file is replaced only if it is
    empty or its first columns are `columns`, as in an earlier output of the same command.
    """
    path = Path(out)
    if path.is_dir():
        raise WayfoldError(f"{path} is a folder. Give `out=` a file, such as out.parquet.")
    if not path.exists():
        return path
    if any(Path(other).exists() and path.samefile(other) for other in filter(is_path, inputs)):
        raise WayfoldError(f"{path} is also an input. Choose another `out=`.")
    if not overwrite and path.stat().st_size and _header(path)[: len(columns)] != list(columns):
        raise WayfoldError(
            f"{path} holds something else. Choose another `out=`, or add `overwrite=True`."
        )
    return path


def write_table(path: Path, table: pa.Table, *, personal: bool = False) -> None:
    """Write the table atomically. Only its owner can read a file that is `personal`."""
    write_tables(path, iter([table]), personal=personal)


def write_tables(path: Path, tables: Iterator[pa.Table], *, personal: bool = False) -> None:
    """Write tables of one schema as a single table, with only one of them in memory at a time."""
    tables = map(escape_table, tables) if is_csv(path) else tables
    first = next(tables)
    writer = pyarrow.csv.CSVWriter if is_csv(path) else pq.ParquetWriter
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path, personal=personal) as scratch, writer(scratch, first.schema) as file:
            for table in chain([first], tables):
                file.write_table(table)
    except OSError as error:
        raise WayfoldError(f"Cannot write {path}: {error.strerror}. Change `out=`.") from None


def _header(path: Path) -> list[str]:
    """Return the names of a table file's columns, or none if it is not a table."""
    try:
        if not is_csv(path):
            return pq.read_schema(path).names
        with path.open(encoding="utf-8-sig", newline="") as file:
            return next(csv.reader(file), [])
    except (OSError, ValueError, csv.Error):
        return []
