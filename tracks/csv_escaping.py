"""Escaping text in a CSV with a leading apostrophe, so that it reads back unchanged.

The reader trims spaces and drops rows that look like a header, and a spreadsheet runs text that
looks like a formula. A leading apostrophe prevents all three. Reading removes only an apostrophe
that `escape_table` could have added, so 's-Hertogenbosch keeps its own.

The patterns are in the syntax of RE2, which both Arrow and DuckDB use.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from .database import quote_text

SCALED_UNITS = ("cm", "mm", "km", "ft", "px", "ms", "us", "ns", "min", "h")
UNITS = ("m", "s", *SCALED_UNITS)

_SPACE = r"[\s\x0b\x1c-\x1f\x{85}\pZ]"
_FORMULA = r"[-+=@].*"
_TRIMMED = rf"|{_SPACE}.*|.*{_SPACE}|.*\x{{a0}}.*"  # empty text, and spaces that reading changes
_MULTILINE = r".*[\r\n].*"
_NEGATIVE_NUMBER = r"-\d+(\.\d+)?"


def escape_table(table: pa.Table) -> pa.Table:
    """Return the table as it is written to CSV, with its text and its column names escaped."""
    columns = [c.cast(pa.string()) if _is_string_type(c.type) else c for c in table.columns]
    text_columns = [i for i, column in enumerate(columns) if column.type == pa.string()]
    has_commas = any(pc.any(pc.match_substring(columns[i], ",")).as_py() for i in text_columns)
    for i in text_columns:
        heading = _heading_pattern(table.column_names[i])
        # Lines with commas could be taken for the rows between two stray quotes, and a row
        # without numbers for a repeated header or a row of units.
        risks = [_MULTILINE] * has_commas + [heading] * (len(text_columns) == len(columns))
        columns[i] = _escape(columns[i], [_escaped_pattern(heading), *risks])
    names = _escape(pa.array(table.column_names), [_escaped_pattern("")])
    return pa.table(columns, names.to_pylist())


def unescape_name(name: str) -> str:
    """Return a column's name as it was before escaping, or else trimmed."""
    is_escaped = _matches(pa.scalar(name), _escaped_pattern("")).as_py()
    return name[1:] if is_escaped else name.replace("\xa0", " ").strip()


def unescape_sql(field: str, name: str) -> str:
    """Return SQL for a value of the column `name`: unescaped, or else trimmed and NULL if empty."""
    escaped = quote_text(_escaped_pattern(_heading_pattern(name)))
    # The first case is only there for speed: ASCII that begins with no space or apostrophe.
    return f"""CASE
        WHEN {field} >= '(' AND NOT suffix({field}, ' ') AND strlen({field}) = length({field})
            THEN {field}
        WHEN regexp_full_match({field}, {escaped}) THEN {field}[2:]
        ELSE nullif(trim(replace({field}, chr(160), ' ')), '') END"""


def _is_string_type(dtype: pa.DataType) -> bool:
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def _escape(texts: pa.Array, patterns: list[str]) -> pa.Array:
    """Add an apostrophe to formulas, text that would be trimmed, and matches of `patterns`."""
    is_formula = pc.and_not(_matches(texts, _FORMULA), _matches(texts, _NEGATIVE_NUMBER))
    needs_escape = pc.or_(is_formula, _matches(texts, "|".join([_TRIMMED, *patterns])))
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", texts, ""), texts)


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?s:{pattern})$")


def _escaped_pattern(heading: str) -> str:
    """Return a pattern for the values whose first apostrophe is removed on reading."""
    return f"(?s:'+(?:{_FORMULA}|{_TRIMMED}|{_MULTILINE}|{heading}))"


def _heading_pattern(name: str) -> str:
    """Return a pattern that matches the column's own name, or a unit."""
    quoted = re.sub(r"[^A-Za-z0-9]", lambda match: rf"\x{{{ord(match[0]):x}}}", name)
    return rf"{quoted}|[][()]*(?:{'|'.join(UNITS)})[][()]*"
