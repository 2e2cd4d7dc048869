"""Visits files: wayfold's own, whose metadata holds the grid, and those that users bring."""

import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import WayfoldError
from ..tracks.csv_rows import find_header
from ..tracks.database import reading, sample_of, scratch_database
from ..tracks.delimited import check_file, is_parquet, open_table
from ..tracks.recipe import Recipe
from ..tracks.sources import Source, as_arrow, describe, is_path, is_track_format
from ..tracks.support import SUPPORT, Support
from ..tracks.tally import Tally
from ..tracks.usable import stated_rows
from ..tracks.visit_tables import has_keys, tidy_visits, typed_visits
from ..tracks.visits import Visits
from .files import check_format
from .tables import is_csv, write_tables

FORMAT = 1
MOST_VISITS = 50_000_000  # that a command reads
_KEY, _PANDAS = b"wayfold", b"pandas"


def to_table(visits: Visits) -> pa.Table:
    """With the grid, the tally and the record of support in its metadata."""
    assert visits.recipe
    assert visits.tally
    about = {
        "format": FORMAT,
        "grid": visits.recipe.model_dump(),
        "fixes": visits.tally.model_dump(),
    }
    metadata = {_KEY: json.dumps(about)}
    if visits.support:
        # As a data frame's `attrs`, which outlast a table's way through pandas and back.
        attributes = {SUPPORT: json.dumps(visits.support.to_json())}
        pandas = {"index_columns": [], "columns": [], "attributes": attributes}
        metadata[_PANDAS] = json.dumps(pandas)
    return visits.table.replace_schema_metadata(metadata)


def write_visits(path: Path, parts: Iterable[Visits]) -> None:
    """Visits are personal data, so only the owner can read the file."""

    def table_of(visits: Visits) -> pa.Table:
        if not (is_csv(path) and visits.support):
            return to_table(visits)
        column = visits.support.to_column(*visits.cells_and_tracks())
        return visits.table.append_column(SUPPORT, column)

    write_tables(path, map(table_of, parts), personal=True)


def is_visits(source: Source) -> bool:
    """As opposed to raw tracks."""
    if not is_path(source):
        return has_keys(as_arrow(source).column_names)
    check_file(path := Path(source))
    if is_track_format(path):
        return False
    if not is_parquet(path):
        return has_keys(find_header(path, has_keys).names)
    with scratch_database() as database, reading(path):
        return has_keys(open_table(database, path, has_keys).columns)


def read_visits(source: Source) -> Visits:
    name = describe(source)
    if not is_visits(source):
        raise WayfoldError(
            f"{name} is no table of visits, which has the columns track_id, step and cell. "
            "If it holds raw tracks, summarise them with --cell METRES or --zones GEOJSON."
        )
    _check_count(stated_rows([source]), MOST_VISITS)
    table = _read_table(Path(source)) if is_path(source) else as_arrow(source)
    metadata, visits = table.schema.metadata or {}, Visits(tidy_visits(table, name))
    try:
        visits = _with_support(visits, json.loads(metadata.get(_PANDAS, "{}")))
        if _KEY not in metadata:
            return visits
        about = json.loads(metadata[_KEY])
        check_format(Path(name), about["format"], FORMAT)
        recipe, tally = Recipe.model_validate(about["grid"]), Tally.model_validate(about["fixes"])
    except WayfoldError:
        raise
    except (ValueError, LookupError, TypeError, zlib.error):
        raise WayfoldError(
            f"The grid or the support in {name} is damaged. Summarise the tracks again."
        ) from None
    return replace(visits, recipe=recipe, tally=tally)


def read_all_visits(sources: Sequence[Source], most: int = MOST_VISITS) -> Visits:
    """Several files as one. The same id in two of them is two tracks."""
    parts = read_each_visits(sources, most)
    return parts[0] if len(parts) == 1 else Visits.joined(parts)


def read_each_visits(sources: Sequence[Source], most: int = MOST_VISITS) -> list[Visits]:
    """Their grids and features must agree."""
    parts: list[Visits] = []
    for source in sources:
        if not parts and is_visits(source):
            _check_count(stated_rows(sources), most)
        parts.append(part := read_visits(source))
        _check_count(sum(len(it.table) for it in parts), most)
        # Visits without a grid agree with any, so the first that has one sets it.
        at, first = next(((at, it) for at, it in enumerate(parts) if it.recipe), (0, parts[0]))
        same_grid = not (part.recipe and first.recipe) or first.recipe.matches(part.recipe)
        if not same_grid or set(part.features) != set(parts[0].features):
            other = sources[0 if same_grid else at]
            raise WayfoldError(
                f"{describe(source)} and {describe(other)} differ in their grid or features. "
                "Summarise one with --grid and the other's name."
            )
    return parts


def _with_support(visits: Visits, pandas: dict[str, Any]) -> Visits:
    table = visits.table
    if SUPPORT in table.column_names:
        support = Support.from_column(table[SUPPORT], *visits.cells_and_tracks())
        return Visits(table.drop_columns(SUPPORT), support=support)
    stored = pandas.get("attributes", {}).get(SUPPORT)
    return Visits(table, support=stored and Support.from_json(json.loads(stored)))


def _check_count(visits: int, most: int) -> None:
    if visits > most:
        raise WayfoldError(
            f"There are {visits:,} visits or more, and this command takes {most:,}. "
            "Give fewer days, or summarise with larger cells."
        )


def _read_table(path: Path) -> pa.Table:
    if is_parquet(path):
        try:
            return pq.ParquetFile(path).read()
        except (OSError, ValueError) as error:
            raise WayfoldError(f"Cannot read {path}: {error}. Export it again.") from None
    with scratch_database() as database, reading(path):
        rows = open_table(database, path, has_keys)
        return typed_visits(rows, sample_of(database, rows), str(path))
