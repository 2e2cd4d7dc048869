"""One pass over the sources, which spools their fixes and counts the other rows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import WayfoldError
from ..progress import report_progress
from .database import batches_of, reading
from .opened import EXCLUDED, FAULTS, KEYS, Opened
from .spool import Spool
from .usable import check_count, check_usable

AT_ONCE = 250_000  # rows


class Loaded(NamedTuple):
    spool: Spool
    rows_read: int
    dropped: Counter[str]
    excluded: set[str]  # the ids that --exclude matched
    parts: pa.Table
    """The `first` and `last` time and the number of `rows`, by `source` and by the `KEYS`."""


def load(every: Sequence[Opened], people: pa.Array | None = None) -> Loaded:
    """Given the names of the `people`, each fix keeps the number of its own."""
    faults, excluded, parts = Counter[int](), set[str](), []
    has_ends = any("held" in opened.roles for opened in every)
    with Spool(["end"] * has_ends + ["person"] * bool(people)) as spool:
        for number, opened in enumerate(every):
            report_progress("Reading", number, len(every), opened.name)
            found = Counter[int]()
            with reading(opened.name):
                for rows in batches_of(opened.rows(), AT_ONCE):
                    counts = np.bincount(rows["fault"], minlength=len(FAULTS) + 1)
                    found.update(dict(enumerate(counts.tolist())))
                    check_count(faults.total() + found.total())
                    if counts[EXCLUDED]:
                        tags = rows["track"].filter(pc.equal(rows["fault"], EXCLUDED))
                        excluded |= set(tags.unique().tolist())
                    if counts[0] < len(rows):
                        rows = rows.filter(pc.equal(rows["fault"], 0))
                    if counts[0]:
                        parts.append(_parts(rows, number))
                        spool.add(_with_extras(rows, people))
                check_usable(opened, found)
            faults += found
    dropped = +Counter({cause: faults[code] for code, cause in enumerate(FAULTS, start=1)})
    if not faults[0] and (dropped["excluded"] or dropped["outside_period"]):
        raise WayfoldError("No fix is left. Check --exclude, --since, --before and --time-zone.")
    if not faults[0]:
        raise WayfoldError(f"There are no fixes in {every[0].name}. Export it again.")
    return Loaded(spool, faults.total(), dropped, excluded, pa.concat_tables(parts))


def _parts(rows: pa.RecordBatch, source: int) -> pa.Table:
    keys = [name for name in KEYS if name in rows.schema.names]
    totals = [("time", "min"), ("time", "max"), ("time", "count")]
    found = pa.table(rows).group_by(keys, use_threads=False).aggregate(totals)
    absent = pa.nulls(len(found), pa.string())
    return pa.table(
        {name: found[name] if name in keys else absent for name in KEYS}
        | {"source": np.full(len(found), source), "rows": found["time_count"]}
        | {"first": found["time_min"], "last": found["time_max"]}
    )


def _with_extras(rows: pa.RecordBatch, people: pa.Array | None) -> pa.RecordBatch:
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    if "held" in columns:
        columns["end"] = pc.add(rows["time"], rows["held"])
    if people:
        named = columns.get("person", pa.nulls(len(rows), pa.string()))
        columns["person"] = pc.index_in(named, people).fill_null(-1)
    return pa.record_batch(columns)
