"""Writing a table as Parquet, or as CSV when the name ends in .csv."""

from collections.abc import Sequence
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


def write_table(path: Path, table: pa.Table) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as scratch:
            (pyarrow.csv.write_csv if is_csv(path) else pq.write_table)(table, scratch)
    except OSError as error:
        raise WayfoldError(f"Cannot write {path}: {error.strerror}. Change --out.") from None
    for name in table.column_names if is_csv(path) else ():
        if table[name].type in (pa.string(), pa.large_string()):
            formulas = pc.match_substring_regex(table[name], r"^[=@]|^[-+].*[^\d.]")
            if pc.any(formulas).as_py():
                log.warning(
                    "In %s, %s has text that a spreadsheet would run as a formula. "
                    "Import that column as text.",
                    path,
                    name,
                )


def _names(path: Path) -> list[str]:
    try:
        return (pyarrow.csv.open_csv(path).schema if is_csv(path) else pq.read_schema(path)).names
    except (OSError, ValueError):
        return []
