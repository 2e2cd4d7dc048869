"""Reads and writes visits files: wayfold's own, and the tables of visits that users bring.

A Parquet file from `summarise` has JSON under the metadata key `wayfold`, with the keys `format`,
`grid` (a `VisitSpec`) and `fixes` (a `Tally`). That of a private release has `noise` in place
of `fixes`, and its `grid` may be null. Any other table needs only the columns `track_id`, `step`
and `cell`. Every table is checked and sorted as it is read.
"""

import json
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..core.errors import WayfoldError
from ..storage.files import check_format
from ..storage.run_contents import RELEASED_VISITS, command_of
from . import database as db
from .database import Relation
from .readers.base import Source, is_path, source_name
from .readers.csv import find_header
from .readers.data_frame import as_arrow
from .readers.parquet import count_parquet_rows, is_parquet
from .readers.registry import is_track_format, open_table
from .stages.tally import Tally
from .support import SUPPORT, Support
from .table_files import is_csv, write_tables
from .visit_spec import VisitSpec
from .visits import KEYS, PERSON, Visits

FORMAT = 1
MAX_VISITS = 50_000_000  # that a command reads
METADATA_KEY, _PANDAS_KEY = b"wayfold", b"pandas"

_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
_LABEL = (pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_large_string)
_PERSON_COLUMNS = ("person", "person_id", "user_id", "user")  # in order of preference
_LABEL_COLUMNS = ("track_id", "cell", SUPPORT, *_PERSON_COLUMNS)
_FEATURE_COLUMNS = (
    "log_dwell",
    "pauses",
    "heading_x",
    "heading_y",
    "mean_x",
    "mean_y",
    "daypart",
    "weekend",
)
_KNOWN_COLUMNS = (*KEYS, *_PERSON_COLUMNS, *_FEATURE_COLUMNS, "right", "left", "up", "down")


def to_table(visits: Visits) -> pa.Table:
    """Return the table with the spec, the tally and the support record in its metadata."""
    about: dict[str, Any] = {"format": FORMAT, "grid": visits.spec and visits.spec.model_dump()}
    if visits.noise:
        about["noise"] = visits.noise
    else:
        assert visits.tally
        about["fixes"] = visits.tally.model_dump()
    metadata = {METADATA_KEY: json.dumps(about)}
    if visits.support:
        # It is stored as a data frame's `attrs`, which survive a round trip through pandas.
        attributes = {SUPPORT: json.dumps(visits.support.to_json())}
        pandas = {"index_columns": [], "columns": [], "attributes": attributes}
        metadata[_PANDAS_KEY] = json.dumps(pandas)
    return visits.table.replace_schema_metadata(metadata)


def write_visits(path: Path, parts: Iterable[Visits]) -> None:
    """Write the parts to one file. Visits are personal data, so only its owner can read it."""

    def table_of(visits: Visits) -> pa.Table:
        if not (is_csv(path) and visits.support):
            return to_table(visits)
        column = visits.support.to_column(*visits.cells_and_tracks())
        return visits.table.append_column(SUPPORT, column)

    write_tables(path, map(table_of, parts), personal=True)


def visits_file(source: str | PathLike[str]) -> Path:
    """Return the path of a source. The folder of a release stands for its synthetic visits."""
    path = Path(source)
    return path / RELEASED_VISITS if path.is_dir() and command_of(path) == "release" else path


def is_visits(source: Source) -> bool:
    """Return whether the source holds visits, as opposed to raw tracks."""
    if not is_path(source):
        return has_keys(as_arrow(source).column_names)
    if _hourly_files(path := visits_file(source)):
        return True
    if is_track_format(path):
        return False
    if not is_parquet(path):
        return has_keys(find_header(path, has_keys).names)
    with db.scratch_database() as database, db.explain_read_errors(path):
        return has_keys(open_table(database, path, has_keys).columns)


def read_visits(source: Source) -> Visits:
    """Read and check the visits in a file, a table, a data frame or a folder of `watch`."""
    if is_path(source) and (paths := _hourly_files(Path(source))):
        return _read_hourly_files(paths)
    name = source_name(source)
    if not is_visits(source):
        raise WayfoldError(
            f"{name} is no table of visits, which has the columns track_id, step and cell. "
            "If it holds raw tracks, summarise them with `cell=METRES` or `zones=GEOJSON`."
        )
    _check_count(count_parquet_rows([source]), MAX_VISITS)
    table = _read_table(visits_file(source)) if is_path(source) else as_arrow(source)
    metadata, visits = table.schema.metadata or {}, _tidy_table(table, name)
    try:
        visits = _with_support(visits, json.loads(metadata.get(_PANDAS_KEY, "{}")))
        if METADATA_KEY not in metadata:
            return visits
        about = json.loads(metadata[METADATA_KEY])
        check_format(Path(name), about["format"], FORMAT)
        if "noise" in about:
            spec = about["grid"] and VisitSpec.model_validate(about["grid"])
            return replace(visits, spec=spec, noise=float(about["noise"]))
        spec, tally = VisitSpec.model_validate(about["grid"]), Tally.model_validate(about["fixes"])
    except WayfoldError:
        raise
    except (ValueError, LookupError, TypeError, zlib.error):
        raise WayfoldError(
            f"The grid or the support in {name} is damaged. Summarise the tracks again."
        ) from None
    return replace(visits, spec=spec, tally=tally)


def read_all_visits(sources: Sequence[Source], max_visits: int = MAX_VISITS) -> Visits:
    """Read several sources as one table. The same id in two of them is two tracks."""
    parts = read_each_visits(sources, max_visits)
    return Visits.of_files(parts)


def read_each_visits(
    sources: Sequence[Source], max_visits: int = MAX_VISITS, *, any_zones: bool = False
) -> list[Visits]:
    """Read each source, and check that they all have the same cells and features.

    With `any_zones`, each may have zones of its own.
    """
    parts: list[Visits] = []
    for source in sources:
        if not parts and is_visits(source):
            _check_count(count_parquet_rows(sources), max_visits)
        parts.append(latest := read_visits(source))
        _check_count(sum(len(part.table) for part in parts), max_visits)
        # Visits without a spec agree with any, so compare with the first that has one.
        first, spec = next(((i, part.spec) for i, part in enumerate(parts) if part.spec), (0, None))
        same_grid = not (spec and latest.spec) or spec.matches(latest.spec, any_zones=any_zones)
        if not same_grid or set(latest.features) != set(parts[0].features):
            other = sources[0 if same_grid else first]
            raise WayfoldError(
                f"{source_name(source)} and {source_name(other)} differ in their grid or features. "
                "Summarise one with `grid=` and the other's name."
            )
    return parts


def column_for(feature: str) -> str:
    """Return the column in which `read_visits` puts what a stored model calls `feature`."""
    return PERSON if (name := _canonical(feature)) in _PERSON_COLUMNS else name


def _hourly_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*-??-??T??Z*.parquet")) if folder.is_dir() else []


def _read_hourly_files(paths: Sequence[Path]) -> Visits:
    """Read the files as one. Ids get their file's name if any is in two, as after a restart."""
    parts = read_each_visits(paths)
    visits, ids = Visits.joined(parts), [part.table["track_id"].cast(pa.string()) for part in parts]

    def as_one(columns: Iterable[pa.ChunkedArray]) -> pa.ChunkedArray:
        return pa.chunked_array([chunk for column in columns for chunk in column.chunks])

    if len(as_one(ids).unique()) < len(visits.lengths):
        pairs = zip(paths, ids, strict=True)
        ids = [pc.binary_join_element_wise(path.stem, own, ":") for path, own in pairs]
    return replace(visits, table=visits.table.set_column(0, "track_id", as_one(ids)))


def _read_table(path: Path) -> pa.Table:
    if is_parquet(path):
        try:
            return pq.ParquetFile(path).read()
        except (OSError, ValueError) as error:
            raise WayfoldError(f"Cannot read {path}: {error}. Export it again.") from None
    with db.scratch_database() as database, db.explain_read_errors(path):
        rows = open_table(database, path, has_keys)
        return _typed_csv(rows, db.read_sample(database, rows), str(path))


def _typed_csv(rows: Relation, sample: Relation, source: str) -> pa.Table:
    """Convert a CSV file's text to numbers, and drop the columns that are mostly not numbers.

    Ids and cells become numbers only if that loses nothing, so `007` stays text.
    """
    selected = []
    for name in rows.columns:
        text = db.quote_name(name)
        if _canonical(name) in _LABEL_COLUMNS:
            integer = f"try_cast({text} AS BIGINT)"
            is_exact = f"bool_and({integer}::VARCHAR IS NOT DISTINCT FROM {text})"
            selected.append(f"{integer if db.aggregate_row(rows, is_exact)[0] else text} AS {text}")
            continue
        boolean = f"CASE lower({text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        number = f"coalesce({db.number_sql(sample, name, source)}, {boolean})"
        is_numeric = f"2 * count({number}) > count({text})"
        if _canonical(name) == "step" or db.aggregate_row(rows, is_numeric)[0]:
            selected.append(f"{number} AS {text}")
    return rows.project(", ".join(selected)).to_arrow_table()


def _tidy_table(table: pa.Table, source: str) -> Visits:
    """Check a table, and return its keys, numeric columns and `person`, by track and step."""
    if not len(table):
        raise WayfoldError(f"{source} has no visits. Summarise some tracks into it.")
    columns = {}
    for name, column in zip(map(_canonical, table.column_names), table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if name in columns:
            raise WayfoldError(f"{source} has two columns named {name}. Rename one.")
        if name in _LABEL_COLUMNS:
            is_label = any(test(column.type) for test in _LABEL)
            columns[name] = column if is_label else column.cast(pa.string())
        elif any(test(column.type) for test in _NUMERIC) and not name.startswith("__index_level_"):
            columns[name] = column.cast(pa.float64(), safe=False)
    if people := [columns.pop(name) for name in _PERSON_COLUMNS if name in columns]:
        columns[PERSON] = _with_unnamed_people(people[0], columns["track_id"])
    if "step" not in columns:
        raise WayfoldError(f"In {source}, step is not a number. Count each track's visits from 0.")
    for name, column in columns.items():
        is_float = pa.types.is_floating(column.type)
        bad = pc.invert(pc.is_finite(column)).fill_null(True) if is_float else column.is_null()
        if count := pc.sum(bad).as_py():
            raise WayfoldError(
                f"In {source}, {name} is empty or no number in {count:,} of the rows, first in "
                f"row {pc.index(bad, True).as_py() + 1}. Fill it in, or drop the rows or column."
            )
    steps = columns["step"].to_numpy()
    if (steps != steps.round()).any() or np.abs(steps).max() > 2**53:
        raise WayfoldError(f"In {source}, step is not whole. Count each track's visits from 0.")
    columns["step"] = pa.array(steps.astype(np.int64))
    table = pa.table({name: columns[name] for name in KEYS} | columns)
    order = pc.sort_indices(table, [("track_id", "ascending"), ("step", "ascending")])
    table = table.take(order)
    same = [pc.equal(table[name][1:], table[name][:-1]) for name in ("track_id", "step")]
    if (row := pc.index(pc.and_(*same), True).as_py()) >= 0:
        raise WayfoldError(
            f"In {source}, track {table['track_id'][row]} has step {table['step'][row]} twice. "
            "Give each track an id of its own, and each visit one row."
        )
    # Shuffled rows say nothing of which track came first, so the ids then have to.
    is_shuffled = (np.diff(order.to_numpy().astype(np.int64)) < 0) & same[0].to_numpy()
    is_ordered = PERSON in columns and not is_shuffled.any()
    return Visits(table, track_order=columns["track_id"].unique() if is_ordered else None)


def _with_unnamed_people(people: pa.ChunkedArray, tracks: pa.ChunkedArray) -> pa.ChunkedArray:
    """Fill in the missing people: a track that names nobody is a person of its own."""
    unnamed = people.is_null(nan_is_null=True)
    if not pc.any(unnamed).as_py():
        return people
    own = pc.binary_join_element_wise("track", tracks.cast(pa.string()), " ")
    return pc.if_else(unnamed, own, people.cast(pa.string()))


def _with_support(visits: Visits, pandas: dict[str, Any]) -> Visits:
    """Attach the support record, from its column or from the pandas metadata."""
    table = visits.table
    if SUPPORT in table.column_names:
        support = Support.from_column(table[SUPPORT], *visits.cells_and_tracks())
        return replace(visits, table=table.drop_columns(SUPPORT), support=support)
    stored = pandas.get("attributes", {}).get(SUPPORT)
    return replace(visits, support=stored and Support.from_json(json.loads(stored)))


def _check_count(visits: int, max_visits: int) -> None:
    if visits > max_visits:
        raise WayfoldError(
            f"There are {visits:,} visits or more, and this command takes {max_visits:,}. "
            "Give fewer days, or summarise with larger cells."
        )


def has_keys(names: Sequence[str]) -> bool:
    return set(KEYS) <= set(map(_canonical, names))


def _canonical(name: str) -> str:
    """Return the usual spelling of a known column's name, whatever its case and punctuation."""
    plain = re.sub(r"[\W_]", "", name).lower()
    return next((known for known in _KNOWN_COLUMNS if known.replace("_", "") == plain), name)
