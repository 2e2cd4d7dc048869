"""Helpers for DuckDB, which reads every table: a connection, SQL fragments and error messages.

Tables are *relations*, which DuckDB evaluates lazily. Functions named `..._sql` return an SQL
expression. Where one depends on how a column spells its values, they look at a *sample*: the first
rows of the table, held in memory.
"""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from ..core.errors import WayfoldError

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation

SAMPLE_ROWS = 30_000
ROW_NUMBER = "row_number() OVER ()"  # from 1
THREADS = 4  # each needs buffers of its own

_GROUPED_DIGITS = r"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"


@contextmanager
def scratch_database() -> Iterator[Connection]:
    """Open a database that writes no file, since a named file could outlive a killed process."""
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
def explain_read_errors(name: str | Path) -> Iterator[None]:
    """Turn DuckDB's errors into messages. It reads lazily, so a damaged file can fail any query."""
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


@contextmanager
def explain_scratch_errors() -> Iterator[None]:
    """Turn a failure to write a scratch file, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise WayfoldError(
            f"Cannot write to the temporary folder: {error.strerror or error}. "
            "Set TMPDIR to one with 30 bytes free for each fix."
        ) from None


def read_batches(rows: Relation, size: int) -> Iterator[pa.RecordBatch]:
    try:
        yield from rows.to_arrow_reader(size)
    except OSError as error:  # Arrow reports all of DuckDB's errors as this type
        raise duckdb.Error(str(error)) from None


def read_sample(database: Connection, rows: Relation) -> Relation:
    """Read the first rows into memory, so that they can be queried many times."""
    return database.from_arrow(rows.limit(SAMPLE_ROWS).to_arrow_table())


def aggregate_row(rows: Relation, aggregates: str) -> tuple:
    """Return the values of comma-separated aggregates, such as `min(x), count(*)`."""
    if ROW_NUMBER in aggregates:  # SQL allows no window function within an aggregate
        rows = rows.project(f"*, {ROW_NUMBER} AS _position")
    return rows.aggregate(aggregates.replace(ROW_NUMBER, "_position")).fetchall()[0]


def mostly_matches(rows: Relation, text: str, pattern: str) -> bool:
    """Return whether over half the values of the SQL `text` match the pattern, ignoring NULLs."""
    matches = f"count(*) FILTER (regexp_full_match({text}, '{pattern}'))"
    return aggregate_row(rows, f"2 * {matches} > count({text})")[0]


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literal_glob(path: Path) -> str:
    """Return a glob that matches only this file. DuckDB takes every path for a glob."""
    return glob.escape(str(path.resolve()))


def column_type(rows: Relation, column: str) -> str:
    return str(rows.types[rows.columns.index(column)])


def is_text_column(rows: Relation, column: str) -> bool:
    return column_type(rows, column).startswith(("VARCHAR", "ENUM"))


def text_sql(column: str) -> str:
    return f"{quote_name(column)}::VARCHAR"


def label_sql(rows: Relation, column: str) -> str:
    """Return SQL for an id or a name as text, in which 7.0 is 7 and NaN is NULL.

    A data frame turns a column of whole numbers into floats as soon as one is missing.
    """
    if column_type(rows, column) in ("DOUBLE", "FLOAT"):
        return f"nullif(regexp_replace({text_sql(column)}, '\\.0$', ''), 'nan')"
    return text_sql(column)


def number_sql(
    sample: Relation, column: str, source: str, *, comma_is_decimal: bool = False
) -> str:
    """Return SQL for the column as a double, which is NULL where the value is not a number.

    The sample shows which marks the text uses for decimals and for thousands. If it has only
    values such as 1,250, that is an error, unless `comma_is_decimal`.
    """
    if not is_text_column(sample, column):
        return f"try_cast({quote_name(column)} AS DOUBLE)"
    cast = f"try_cast({text_sql(column)} AS DOUBLE)"
    # Spaces and apostrophes only ever group digits. U+2212 is the typographer's minus.
    marks = "chr(8722) || ' ''' || chr(160) || chr(8239) || chr(8217)"
    text = f"translate({text_sql(column)}, {marks}, '-')"
    commas, points = _GROUPED_DIGITS.format(mark=","), _GROUPED_DIGITS.format(mark=".")
    all_cast, decimal_commas, decimal_points, ambiguous = aggregate_row(
        sample,
        f"""count({quote_name(column)}) = count({cast}),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d.]*,\\d+([eE][-+]?\\d+)?')
                AND NOT regexp_full_match({text}, '{commas}')),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d,]*\\.\\d+')),
            min({text}) FILTER (regexp_full_match({text}, '[-+]?[1-9]\\d{{0,2}},\\d{{3}}'))""",
    )
    if ambiguous and not (decimal_commas or decimal_points or comma_is_decimal):
        raise WayfoldError(
            f"In {source}, {column} has values such as {ambiguous}, whose comma could mark "
            "decimals or thousands. Save the file with decimal points and no thousands marks."
        )
    if decimal_commas > decimal_points or (ambiguous and not decimal_points):
        grouped, ungrouped = f"{points}(,\\d+)?", f"replace(replace({text}, '.', ''), ',', '.')"
    else:
        grouped, ungrouped = f"{commas}(\\.\\d+)?", f"replace({text}, ',', '')"
    standard = f"if(regexp_full_match({text}, '{grouped}'), {ungrouped}, replace({text}, ',', '.'))"
    parsed = f"try_cast({standard} AS DOUBLE)"
    # With `coalesce` in place of `if`, DuckDB would run the slow `translate` on every row.
    return f"if({cast} IS NULL, {parsed}, {cast})" if all_cast else parsed
