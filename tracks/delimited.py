"""CSV and Parquet files as DuckDB relations. A CSV's values stay text, so that 007 stays 007."""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import WayfoldError
from .database import Connection, Relation, identifier, literal

HEADER_WITHIN = 50  # rows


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
    """A CSV begins at the first row that `is_header`, else at its first."""
    check_file(path)
    pattern = glob.escape(str(path.resolve()))
    if is_parquet(path):
        return database.read_parquet(pattern, hive_partitioning=False)
    rows = database.read_csv(
        pattern, header=False, all_varchar=True, null_padding=True, hive_partitioning=False
    )
    top = [[(value or "").strip() for value in row] for row in rows.limit(HEADER_WITHIN).fetchall()]
    if not top:
        raise WayfoldError(f"{path} is empty. Export it again.")
    at = next((index for index, row in enumerate(top) if is_header(row)), 0)
    named = {column: name for column, name in zip(rows.columns, top[at], strict=True) if name}
    names = [name.casefold() for name in named.values()]
    if repeated := [name for name in named.values() if names.count(name.casefold()) > 1]:
        if is_header(top[at]):
            raise WayfoldError(f"{path} has two columns named {repeated[0]}. Rename one.")
        named = {}
    named = named or {column: column for column in rows.columns}
    values = [f"nullif(trim({column}), '')" for column in named]
    # Empty rows, and the header where it is repeated, are no data.
    again = " AND ".join(
        f"{value} IS NOT DISTINCT FROM {literal(name)}"
        for value, name in zip(values, named.values(), strict=True)
    )
    body = rows.limit(2**60, offset=at + 1)
    body = body.filter(f"coalesce({', '.join(values)}) IS NOT NULL AND NOT ({again})")
    return body.project(
        ", ".join(
            f"{value} AS {identifier(name)}"
            for value, name in zip(values, named.values(), strict=True)
        )
    )
