"""Text in a CSV: what is tidied on reading, and the apostrophe that keeps it as it is.

Spreadsheets take a value that begins with an apostrophe for text, so it is never a formula. Only
an apostrophe that `escaped` could have added is removed: 's-Hertogenbosch keeps its own.
"""

import re

import pyarrow as pa
import pyarrow.compute as pc

from .database import literal

SCALED_UNITS = ("cm", "mm", "km", "ft", "px", "ms", "us", "ns", "min", "h")
UNITS = ("m", "s", *SCALED_UNITS)

# The patterns are RE2's, which both Arrow and DuckDB use.
_SPACE = r"[\s\x0b\x1c-\x1f\x{85}\pZ]"
_FORMULA = r"[-+=@].*"
_TIDIED = rf"|{_SPACE}.*|.*{_SPACE}|.*\x{{a0}}.*"  # empty text, and spaces that reading changes
_LINES = r".*[\r\n].*"
_NEGATIVE_NUMBER = r"-\d+(\.\d+)?"


def escaped(table: pa.Table) -> pa.Table:
    """The table as it is written to CSV."""
    columns = [it.cast(pa.string()) if _is_text(it.type) else it for it in table.columns]
    texts = [at for at, column in enumerate(columns) if column.type == pa.string()]
    has_commas = any(pc.any(pc.match_substring(columns[at], ",")).as_py() for at in texts)
    for at in texts:
        heading = _heading(table.column_names[at])
        # Lines with commas could pass for the rows between two stray quotes, and a row without
        # numbers for a repeated header or a row of units.
        risks = [_LINES] * has_commas + [heading] * (len(texts) == len(columns))
        columns[at] = _escaped(columns[at], [_escape(heading), *risks])
    return pa.table(columns, _escaped(pa.array(table.column_names), [_escape("")]).to_pylist())


def unescaped_name(name: str) -> str:
    is_escaped = _matches(pa.scalar(name), _escape("")).as_py()
    return name[1:] if is_escaped else name.replace("\xa0", " ").strip()


def text_sql(column: str, name: str) -> str:
    """The text that was escaped, or else the value without surrounding spaces, NULL if empty."""
    # The first case is only there for speed: ASCII that begins with no space or apostrophe.
    return f"""CASE
        WHEN {column} >= '(' AND NOT suffix({column}, ' ') AND strlen({column}) = length({column})
            THEN {column}
        WHEN regexp_full_match({column}, {literal(_escape(_heading(name)))}) THEN {column}[2:]
        ELSE nullif(trim(replace({column}, chr(160), ' ')), '') END"""


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _escaped(texts: pa.Array, risks: list[str]) -> pa.Array:
    is_formula = pc.and_not(_matches(texts, _FORMULA), _matches(texts, _NEGATIVE_NUMBER))
    needs_it = pc.or_(is_formula, _matches(texts, "|".join([_TIDIED, *risks])))
    return pc.if_else(needs_it, pc.binary_join_element_wise("'", texts, ""), texts)


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?s:{pattern})$")


def _escape(heading: str) -> str:
    """A pattern for the values whose first apostrophe is removed on reading."""
    return f"(?s:'+(?:{_FORMULA}|{_TIDIED}|{_LINES}|{heading}))"


def _heading(name: str) -> str:
    """A pattern for the column's own name, and for a unit."""
    spelt = re.sub(r"[^A-Za-z0-9]", lambda found: rf"\x{{{ord(found[0]):x}}}", name)
    return rf"{spelt}|[][()]*(?:{'|'.join(UNITS)})[][()]*"
