"""Writing a table as Parquet, or as CSV when the name ends in .csv."""

from collections.abc import Iterator, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from ..errors import WayfoldError
from ..progress import log
from ..tracks.sources import Source, is_path
from .files import whole_file


def is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def claim_table(
    out: str | PathLike[str], columns: Sequence[str], inputs: Sequence[Source], *, overwrite: bool
) -> Path:
    """Check before the work begins. Only a table that starts with `columns` is replaced unasked."""
    path = Path(out)
    if path.is_dir():
        raise WayfoldError(f"{path} is a folder. Give --out a file, such as out.parquet.")
    if not path.exists():
        return path
    if any(is_path(given) and Path(given).exists() and path.samefile(given) for given in inputs):
        raise WayfoldError(f"{path} is also an input. Choose another --out.")
    if not overwrite and path.stat().st_size and _names(path)[: len(columns)] != list(columns):
        raise WayfoldError(
            f"{path} holds something else. Choose another --out, or add --overwrite."
        )
    return path


def write_table(path: Path, table: pa.Table, *, personal: bool = False) -> None:
    write_tables(path, iter([table]), personal=personal)


def write_tables(path: Path, tables: Iterator[pa.Table], *, personal: bool = False) -> None:
    """As one, holding one at a time."""
    first, formulas = next(tables), set[str]()
    writer = pyarrow.csv.CSVWriter if is_csv(path) else pq.ParquetWriter
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path, personal=personal) as scratch, writer(scratch, first.schema) as file:
            for table in chain([first], tables):
                file.write_table(table)
                formulas |= _formula_columns(table) if is_csv(path) else set()
    except OSError as error:
        raise WayfoldError(f"Cannot write {path}: {error.strerror}. Change --out.") from None
    for name in sorted(formulas):
        log.warning(
            f"In {path}, {name} has text that a spreadsheet would run as a formula. "
            "Import that column as text."
        )


def _formula_columns(table: pa.Table) -> set[str]:
    return {
        name
        for name, column in zip(table.column_names, table.columns, strict=True)
        if column.type in (pa.string(), pa.large_string())
        and pc.any(pc.match_substring_regex(column, r"^[=@]|^[-+].*[^\d.]")).as_py()
    }


def _names(path: Path) -> list[str]:
    try:
        return (pyarrow.csv.open_csv(path).schema if is_csv(path) else pq.read_schema(path)).names
    except (OSError, ValueError):
        return []
