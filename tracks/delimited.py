"""CSV and Parquet files as DuckDB relations. A CSV's values stay text, so that 007 stays 007."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import WayfoldError
from .database import Connection, Relation, identifier, literal

HEADER_WITHIN = 50  # rows
_SCALED = ("cm", "mm", "km", "ft", "px", "ms", "us", "ns", "min", "h")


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
        pattern,
        header=False,
        all_varchar=True,
        quotechar='"',  # the first rows may have none
        comment="",  # an id may begin with #
        null_padding=True,  # for titles
        parallel=False,  # which padding needs, where a quoted value has a line break
        strict_mode=False,  # for mixed line ends
        hive_partitioning=False,
    )
    top = [[(value or "").strip() for value in row] for row in rows.limit(HEADER_WITHIN).fetchall()]
    filled = [index for index, row in enumerate(top) if any(row)]
    if not filled:
        raise WayfoldError(f"{path} is empty. Export it again.")
    at = next((index for index in filled if is_header(top[index])), filled[0])
    names, skip = top[at], at + 1
    if skip < len(top) and _are_units(top[skip]):
        units = (unit.strip("[]()") for unit in top[skip])
        names = [
            f"{it} [{u}]" if it and u in _SCALED else it for it, u in zip(names, units, strict=True)
        ]
        skip += 1
    folded = [name.casefold() for name in names]
    if repeated := [name for name in names if name and folded.count(name.casefold()) > 1]:
        raise WayfoldError(
            f"{path} has two columns named {repeated[0]}. Give it a header with distinct names."
        )
    values = [f"nullif(trim(replace({column}, chr(160), ' ')), '')" for column in rows.columns]
    named = {name: value for name, value in zip(names, values, strict=True) if name}
    # Empty rows, and the header where it is repeated, are no data.
    again = " AND ".join(f"{it} IS NOT DISTINCT FROM {literal(name)}" for name, it in named.items())
    return (
        rows.limit(2**60, offset=skip)
        .filter(f"coalesce({', '.join(named.values())}) IS NOT NULL AND NOT ({again})")
        .project(", ".join(f"{value} AS {identifier(name)}" for name, value in named.items()))
    )


def _are_units(row: Sequence[str]) -> bool:
    units = {value.strip("[]()") for value in row}
    return bool(units & {"m", "s", *_SCALED}) and not re.search(r"\d", "".join(row))
