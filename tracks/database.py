"""SQL that turns a column into numbers, whichever marks it uses for decimals and thousands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from ..core.errors import WayfoldError

# DuckDB, which reads tables, and the messages for what goes wrong in it.

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation

SAMPLE = 30_000  # rows
POSITION = "row_number() OVER ()"  # SQL for a row's place in a relation, from 1
THREADS = 4  # each needs buffers of its own


@contextmanager
def scratch_database() -> Iterator[Connection]:
    """A database that writes no file, since one with a name could outlive a killed process."""
    config: dict = {
        "threads": THREADS,
        "temp_directory": "",
        "enable_external_file_cache": False,  # /dev/fd paths are reused for other files
        "autoinstall_known_extensions": False,
    }
    with duckdb.connect(config=config) as database:
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        yield database


@contextmanager
def explain_scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WayfoldError(
            f"Cannot write to the temporary folder: {error.strerror or error}. "
            "Set TMPDIR to one with 30 bytes free for each fix."
        ) from None


def batches_of(rows: Relation, size: int) -> Iterator[pa.RecordBatch]:
    try:
        yield from rows.to_arrow_reader(size)
    except OSError as error:  # as Arrow passes on whatever went wrong
        raise duckdb.Error(str(error)) from None


@contextmanager
def explain_read_errors(name: str | Path) -> Iterator[None]:
    """DuckDB reads lazily, so a damaged file can fail in any query."""
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise WayfoldError(
            f"{name} is too large for this command. Give it in parts, or as Parquet."
        ) from None
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("Possible")[0].split())[:300].rstrip(". ")
        raise WayfoldError(
            f"Cannot read {name}: {cause}. Give one table, as Parquet or as CSV in UTF-8."
        ) from None


def read_sample(database: Connection, rows: Relation) -> Relation:
    """The first rows, read once. They decide how a column spells its values."""
    return database.from_arrow(rows.limit(SAMPLE).to_arrow_table())


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def aggregate_row(rows: Relation, aggregates: str) -> tuple:
    if POSITION in aggregates:  # SQL allows no window function within an aggregate
        rows = rows.project(f"*, {POSITION} AS _position")
    return rows.aggregate(aggregates.replace(POSITION, "_position")).fetchall()[0]


_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"


def is_text(rows: Relation, column: str) -> bool:
    return str(rows.types[rows.columns.index(column)]).startswith(("VARCHAR", "ENUM"))


def number_sql(
    sample: Relation, column: str, source: str, *, comma_is_decimal: bool = False
) -> str:
    """An expression that is NULL where the value is no number."""
    value = quote_name(column)
    if not is_text(sample, column):
        return f"try_cast({value} AS DOUBLE)"
    text = f"{value}::VARCHAR"
    as_it_is = f"try_cast({text} AS DOUBLE)"
    # Spaces and apostrophes only ever group digits. U+2212 is the typographer's minus.
    text = f"translate({text}, chr(8722) || ' ''' || chr(160) || chr(8239) || chr(8217), '-')"
    commas, points = _GROUPED.format(mark=","), _GROUPED.format(mark=".")
    is_plain, decimal_commas, decimal_points, doubtful = aggregate_row(
        sample,
        f"""count({value}) = count({as_it_is}),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d.]*,\\d+([eE][-+]?\\d+)?')
                AND NOT regexp_full_match({text}, '{commas}')),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d,]*\\.\\d+')),
            min({text}) FILTER (regexp_full_match({text}, '[-+]?[1-9]\\d{{0,2}},\\d{{3}}'))""",
    )
    if doubtful and not (decimal_commas or decimal_points or comma_is_decimal):
        raise WayfoldError(
            f"In {source}, {column} has values such as {doubtful}, whose comma could mark "
            "decimals or thousands. Save the file with decimal points and no thousands marks."
        )
    if decimal_commas > decimal_points or (doubtful and not decimal_points):
        grouped, plain = f"{points}(,\\d+)?", f"replace(replace({text}, '.', ''), ',', '.')"
    else:
        grouped, plain = f"{commas}(\\.\\d+)?", f"replace({text}, ',', '')"
    tidy = f"if(regexp_full_match({text}, '{grouped}'), {plain}, replace({text}, ',', '.'))"
    return f"coalesce({as_it_is if is_plain else 'NULL'}, try_cast({tidy} AS DOUBLE))"
