"""Which rows make one track, and whose each track is.

An id alone does not always tell a track: trip numbers may start again for each user.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import WayfoldError
from .database import Connection, literal, one_row
from .sources import Opened

KEYS = ["track", "person"]
COMPARED_IDS, COMPARED_ROWS = 50, 200_000  # that are read again, to see if parts are one path


class People(NamedTuple):
    of_track: NDArray[np.int64]
    names: list[str]  # in order. Higher numbers are the people of tracks that name nobody.


def parts_of(rows: pa.RecordBatch, source: int) -> pa.Table:
    """The `first` and `last` time and the number of `rows`, for each id and person."""
    keys = [name for name in KEYS if name in rows.schema.names]
    totals = [("time", "min"), ("time", "max"), ("time", "count")]
    found = pa.table(rows).group_by(keys, use_threads=False).aggregate(totals)
    absent = pa.nulls(len(found), pa.string())
    return pa.table(
        {name: found[name] if name in keys else absent for name in KEYS}
        | {"source": np.full(len(found), source), "rows": found["time_count"]}
        | {"first": found["time_min"], "last": found["time_max"]}
    )


def shared_ids(database: Connection, parts: pa.Table, opened: Opened) -> bool:
    """Whether some id belongs to several people."""
    shared = database.from_arrow(parts).query(
        "parts",
        """SELECT track, min(person) AS one, max(person) AS other,
                  count(DISTINCT person) AS people, sum(rows) AS rows
           FROM parts GROUP BY track HAVING one != other""",
    )
    example, people, rows = one_row(shared, "min([track, one, other]), sum(people), sum(rows)")
    if example and 2 * people > rows:
        track, one, other = example
        raise WayfoldError(
            f"Track {track} belongs to both {one} and {other}, and {opened.columns.person} "
            "changes on most rows. Name the column of people with --person-column."
        )
    return bool(example)


def take_turns(database: Connection, parts: pa.Table, every: Sequence[Opened]) -> bool:
    """Whether the people who share an id have it one after another, as with a cart."""
    rows = _overlapping_rows(database, parts, every, "person")
    track, person = (_numbers(rows[name]) for name in ("track", "person"))
    returns = (track[2:] == track[:-2]) & (person[2:] == person[:-2]) & (person[2:] != person[1:-1])
    return not (returns & (person[2:] >= 0) & (person[1:-1] >= 0)).any()


def people_of_tracks(parts: pa.Table, tracks: Sequence[str]) -> People:
    """A track that names nobody is a person of its own. One that names several is the first's."""
    named = parts.filter(pc.is_valid(parts["person"]))
    names = named["person"].unique().sort()
    owners = named.group_by("track").aggregate([("person", "min")])
    owner = owners["person_min"].take(pc.index_in(pa.array(tracks), owners["track"]))
    people = pc.index_in(owner, names).fill_null(-1).to_numpy().astype(np.int64)
    people[people < 0] = len(names) + np.arange(np.count_nonzero(people < 0))
    return People(people, names.to_pylist())


def _overlapping_rows(
    database: Connection, parts: pa.Table, every: Sequence[Opened], key: str
) -> pa.Table:
    """Rows, in order, of some ids whose parts by `key` overlap in time."""
    ids = database.from_arrow(parts).query(
        "parts",
        f"""SELECT DISTINCT track FROM (
                SELECT track, min(first) AS began, max(last) AS ended FROM parts
                GROUP BY track, {key}
                QUALIFY began <= lag(ended) OVER (PARTITION BY track ORDER BY began, ended))
            ORDER BY hash(track) LIMIT {COMPARED_IDS}""",
    )
    wanted = ", ".join(["NULL", *(literal(track) for (track,) in ids.fetchall())])
    tables = [
        opened.rows(f"{number} AS source")
        .filter(f"fault = 0 AND track IN ({wanted})")
        .limit(max(1000, COMPARED_ROWS // len(every)))
        .to_arrow_table()
        for number, opened in enumerate(every)
    ]
    rows = pa.concat_tables(tables, promote_options="default")
    return rows.sort_by([(name, "ascending") for name in ("track", "time", key)])


def _numbers(labels: pa.ChunkedArray) -> NDArray[np.int32]:
    """A number for each distinct label, and -1 for none."""
    return pc.index_in(labels, labels.unique().drop_null()).fill_null(-1).to_numpy()
