"""Checking a table of visits that anyone may have made, and putting it in order."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import WayfoldError
from .database import Relation, identifier, one_row
from .numbers import number_sql
from .support import SUPPORT
from .visits import KEYS, PERSON

_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
_LABEL_TYPES = (pa.types.is_integer, pa.types.is_floating, pa.types.is_string)
_PEOPLE = ("person", "person_id", "user_id", "user")  # in order of preference
_LABELS = ("track_id", "cell", SUPPORT, *_PEOPLE)
_MEASURES = ("log_dwell", "pauses", "heading_x", "heading_y", "mean_x", "mean_y")
_KNOWN = (*KEYS, *_PEOPLE, *_MEASURES, "right", "left", "up", "down")


def has_keys(names: Sequence[str]) -> bool:
    return set(KEYS) <= set(map(_canonical, names))


def typed_visits(rows: Relation, sample: Relation, source: str) -> pa.Table:
    """Give a CSV's text its types. Ids and cells are numbers only if that loses nothing."""
    chosen = []
    for name in rows.columns:
        text = identifier(name)
        if _canonical(name) in _LABELS:
            whole = f"try_cast({text} AS BIGINT)"
            exact = f"bool_and({whole}::VARCHAR IS NOT DISTINCT FROM {text})"
            chosen.append(f"{whole if one_row(rows, exact)[0] else text} AS {text}")
            continue
        truth = f"CASE lower({text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
        number = f"coalesce({number_sql(sample, name, source)}, {truth})"
        if _canonical(name) == "step" or one_row(rows, f"2 * count({number}) > count({text})")[0]:
            chosen.append(f"{number} AS {text}")
    return rows.project(", ".join(chosen)).to_arrow_table()


def tidy_visits(table: pa.Table, source: str) -> pa.Table:
    """The keys, the numeric columns and any `person`, sorted by track and step."""
    if not len(table):
        raise WayfoldError(f"{source} has no visits. Summarise some tracks into it.")
    columns = {}
    for name, column in zip(map(_canonical, table.column_names), table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if name in columns:
            raise WayfoldError(f"{source} has two columns named {name}. Rename one.")
        if name in _LABELS:
            is_label = any(test(column.type) for test in (*_LABEL_TYPES, pa.types.is_large_string))
            columns[name] = column if is_label else column.cast(pa.string())
        elif any(test(column.type) for test in _NUMERIC) and not name.startswith("__index_level_"):
            columns[name] = column.cast(pa.float64(), safe=False)
    if people := [columns.pop(name) for name in _PEOPLE if name in columns]:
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
    table = table.sort_by([("track_id", "ascending"), ("step", "ascending")])
    same = [pc.equal(table[name][1:], table[name][:-1]) for name in ("track_id", "step")]
    if (at := pc.index(pc.and_(*same), True).as_py()) >= 0:
        raise WayfoldError(
            f"In {source}, track {table['track_id'][at]} has step {table['step'][at]} twice. "
            "Give each track an id of its own, and each visit one row."
        )
    return table


def column_for(feature: str) -> str:
    """The column of a tidy table that holds what a stored model calls this feature."""
    return PERSON if (name := _canonical(feature)) in _PEOPLE else name


def _with_unnamed_people(people: pa.ChunkedArray, tracks: pa.ChunkedArray) -> pa.ChunkedArray:
    """A track that names nobody is a person of its own."""
    unnamed = people.is_null(nan_is_null=True)
    if not pc.any(unnamed).as_py():
        return people
    own = pc.binary_join_element_wise("track", tracks.cast(pa.string()), " ")
    return pc.if_else(unnamed, own, people.cast(pa.string()))


def _canonical(name: str) -> str:
    """The usual spelling of a known column's name, whatever its letter case and punctuation."""
    plain = re.sub(r"[\W_]", "", name).lower()
    return next((key for key in _KNOWN if key.replace("_", "") == plain), name)
