"""Receivers whose date is wrong by years for some of a track's fixes.

GPS counts weeks in ten bits, so a date may be off by 1,024 weeks, which can be put right. A clock
that has lost its setting starts again from a day such as 1 January 1970, which cannot.
"""

import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import combinations, groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import log, report_progress
from ..database import Connection, batches_of, explain_read_errors, explain_scratch_errors
from .rows import DAY, EXCLUDED, FAULTS, KEYS, ParsedSource, check_count, check_usable

# Sorting more fixes than fit in memory, in time that follows their number.
#
# Fixes are sorted a *run* at a time, and written to one scratch file in small *blocks*. Read in the
# order of their first keys, the blocks give every fix below the next block's first key. The file has
# no name, so the system removes it however the process ends.

RUN = 3_000_000  # rows
BLOCK = 16_384
AT_ONCE = 64  # blocks

SCHEMA = pa.schema(
    [
        ("track", pa.int32()),
        ("time", pa.int64()),  # milliseconds
        ("east", pa.float64()),
        ("north", pa.float64()),
        ("floor", pa.int32()),
    ]
)
TRACK, TIME, EAST, NORTH, FLOOR = range(5)
Columns = list[NDArray]


class Labels:
    """Numbers for text, in order of arrival. The final ones are in the text's own order."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._number_of: dict[str, int] = {}

    def number(self, labels: pa.Array) -> NDArray[np.int32]:
        encoded = labels.dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        for name in distinct:
            if self._number_of.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        numbers = np.array([self._number_of[name] for name in distinct], dtype=np.int32)
        return numbers[encoded.indices.to_numpy()]

    def ranks(self, numbers: NDArray | None = None) -> NDArray[np.int32]:
        """Each label's place in order, among all or among those with these numbers."""
        names = self.names if numbers is None else [self.names[number] for number in numbers]
        return np.argsort(pc.sort_indices(pa.array(names, pa.string()))).astype(np.int32)


class Spool:
    """Add fixes within a `with` block, and read them after it."""

    def __init__(self, extras: Sequence[str] = ()) -> None:
        """`extras` are further columns, of whole numbers."""
        with explain_scratch_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.path = f"/dev/fd/{self._file.fileno()}"
        self.tracks, self.floors, self.extras = Labels(), Labels(), tuple(extras)
        self._schema = pa.schema([*SCHEMA, *((name, pa.int64()) for name in extras)])
        self._pending: list[Columns] = []
        self._firsts: list[NDArray] = []  # each block's first track and time
        self._lasts: list[NDArray] = []
        self._spans = np.zeros((3, 0), dtype=np.int64)

    def __enter__(self) -> Self:
        self._writer = pq.ParquetWriter(
            self.path, self._schema, use_dictionary=["track", "floor"], write_statistics=False
        )
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with explain_scratch_errors(), self._writer:
            if not failure and self._pending:
                self._write_run()

    def add(self, rows: pa.RecordBatch) -> None:
        """With the columns of `SCHEMA`, but text for the track and the floor."""
        values = [rows[name].to_numpy() for name in SCHEMA.names[TIME:FLOOR]]
        extras = [rows[name].to_numpy() for name in self.extras]
        tracks, floors = self.tracks.number(rows["track"]), self.floors.number(rows["floor"])
        self._pending.append([tracks, *values, floors, *extras])
        if sum(len(part[TIME]) for part in self._pending) >= RUN:
            self._write_run()

    def spans(self) -> NDArray[np.int64]:
        """(3, tracks): each one's number of fixes, and its first and last time or end."""
        return self._spans[:, np.argsort(self.tracks.ranks())]

    def read(
        self, *, wanted: NDArray[np.bool_] | None = None, start: tuple[int, int] | None = None
    ) -> Iterator[Columns]:
        """The fixes in order of every column, with the final numbers of tracks and floors.

        Only those of the `wanted` tracks, or those of one track from a time on.
        """
        track_of, floor_of = self.tracks.ranks(), self.floors.ranks()
        (first, first_time), (last, last_time) = np.hstack(self._firsts), np.hstack(self._lasts)
        first, last = track_of[first], track_of[last]
        blocks = np.lexsort((first_time, first))
        if start:
            wanted = np.arange(len(track_of)) == start[0]
            blocks = blocks[((last != start[0]) | (last_time >= start[1]))[blocks]]
        if wanted is not None:
            so_far = np.append(0, np.cumsum(wanted))
            blocks = blocks[(so_far[last + 1] > so_far[first])[blocks]]

        held: list[Columns] = []
        done = 0
        with pq.ParquetFile(self.path) as file:
            while done < len(blocks):
                # At least as much as is held, or the held rows would be sorted again and again.
                count = max(2 if start else AT_ONCE, sum(len(it[TIME]) for it in held) // BLOCK)
                table = file.read_row_groups(blocks[done : done + count], use_threads=False)
                rows, done = [column.to_numpy() for column in table.columns], done + count
                rows[TRACK], rows[FLOOR] = track_of[rows[TRACK]], floor_of[rows[FLOOR]]
                if wanted is not None:
                    keep = wanted[rows[TRACK]] & (rows[TIME] >= start[1] if start else True)
                    rows = [column[keep] for column in rows]
                rows = _in_order(_joined([*held, rows]))
                whole = len(rows[TIME])
                if done < len(blocks):
                    low, high = np.searchsorted(rows[TRACK], first[blocks[done]] + np.arange(2))
                    whole = low + np.searchsorted(rows[TIME][low:high], first_time[blocks[done]])
                held = [[column[whole:] for column in rows]]
                if whole:
                    yield [column[:whole] for column in rows]

    def _write_run(self) -> None:
        rows = _joined(self._pending)
        present = np.flatnonzero(np.bincount(rows[TRACK]))
        rank = np.zeros(len(self.tracks.names), dtype=np.int32)
        rank[present] = self.tracks.ranks(present)
        order = np.lexsort((rows[TIME], rank[rows[TRACK]]))
        rows = [column[order] for column in rows]
        with explain_scratch_errors():
            self._writer.write_table(pa.table(rows, schema=self._schema), row_group_size=BLOCK)
        tracks, times, firsts = rows[TRACK], rows[TIME], np.arange(0, len(order), BLOCK)
        for keys, at in (
            (self._firsts, firsts),
            (self._lasts, np.append(firsts[1:], len(order)) - 1),
        ):
            keys.append(np.array([tracks[at], times[at]]))
        has_ends = "end" in self.extras
        self._note_spans(
            tracks, times, rows[self._schema.names.index("end" if has_ends else "time")]
        )

    def _note_spans(self, tracks: NDArray, times: NDArray, lasts: NDArray) -> None:
        starts = np.flatnonzero(np.diff(tracks, prepend=-1))
        ends, here = np.append(starts[1:], len(tracks)), tracks[starts]
        new = len(self.tracks.names) - self._spans.shape[1]
        nothing = np.array([[0], [np.iinfo(np.int64).max], [np.iinfo(np.int64).min]])
        sizes, began, ended = self._spans = np.hstack([self._spans, nothing.repeat(new, axis=1)])
        sizes[here] += ends - starts
        began[here] = np.minimum(began[here], times[starts])
        ended[here] = np.maximum(ended[here], np.maximum.reduceat(lasts, starts))


def _joined(parts: list[Columns]) -> Columns:
    """Empties `parts`, so that the rows are not held twice."""
    joined = list(map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    return joined


def _in_order(rows: Columns) -> Columns:
    order = np.lexsort((rows[TIME], rows[TRACK]))
    # Fixes of one time are few, and go by their position, so that their files' order cannot show.
    same = (np.diff(rows[TRACK][order]) == 0) & (np.diff(rows[TIME][order]) == 0)
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        order[tied] = order[tied][np.lexsort([column[order[tied]] for column in rows[::-1]])]
    return [column[order] for column in rows]


# One pass over the sources, which spools their fixes and counts the other rows.

ROWS_PER_READ = 250_000  # rows


class Loaded(NamedTuple):
    spool: Spool
    rows_read: int
    dropped: Counter[str]
    excluded: set[str]  # the ids that `exclude=` matched
    parts: pa.Table
    """The `first` and `last` time and the number of `rows`, by `source` and by the `KEYS`."""


def load(every: Sequence[ParsedSource], people: pa.Array | None = None) -> Loaded:
    """Given the names of the `people`, each fix keeps the number of its own."""
    faults, excluded, parts = Counter[int](), set[str](), []
    has_ends = any("held" in opened.roles for opened in every)
    with Spool(["end"] * has_ends + ["person"] * bool(people)) as spool:
        for number, opened in enumerate(every):
            report_progress("Reading", number, len(every), opened.name)
            found = Counter[int]()
            with explain_read_errors(opened.name):
                for rows in batches_of(opened.rows(), ROWS_PER_READ):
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
        raise WayfoldError(
            "No fix is left. Check `exclude=`, `since=`, `before=` and `time_zone=`."
        )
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


ROLLOVER = 1024 * 7  # days
NEAR = 31  # days
APART = 366  # days without a fix, between two periods of a track


def _day(year: int, month: int, day: int) -> int:
    return (date(year, month, day) - date(1970, 1, 1)).days


# Where clocks start: Unix, DOS and GPS, GPS's second count of weeks, and most clock chips.
ORIGINS = 0, _day(1980, 1, 1), _day(1999, 8, 22), _day(2000, 1, 1)
Period = tuple[int, int]
"""The first and the last day, from 1970."""


def with_true_clocks(
    database: Connection, spool: Spool, every: Sequence[ParsedSource]
) -> list[ParsedSource] | None:
    """The sources with their faulty dates moved or marked, or None if they have none."""
    _, began, ended = spool.spans()
    if (ended - began).max() < APART * DAY:
        return None
    periods = database.sql(
        f"""WITH days AS (SELECT DISTINCT track, floor(time / {DAY})::BIGINT AS day
                          FROM read_parquet('{spool.path}')),
            marked AS (SELECT *, day - lag(day, 1, day) OVER own > {APART} AS is_new FROM days
                       WINDOW own AS (PARTITION BY track ORDER BY day)),
            numbered AS (SELECT *, sum(is_new::INT) OVER (PARTITION BY track ORDER BY day) AS period
                         FROM marked)
            SELECT track, min(day), max(day) FROM numbered GROUP BY track, period ORDER BY ALL"""
    ).fetchall()
    moved, reset = dict[Period, int](), set[Period]()
    for _, own in groupby(periods, key=lambda row: row[0]):
        for early, late in combinations([row[1:] for row in own], 2):
            days = round((late[0] - early[0]) / ROLLOVER) * ROLLOVER
            if days and early[0] + days <= late[1] + NEAR and late[0] <= early[1] + days + NEAR:
                is_future = late[0] > _day(*date.today().timetuple()[:3]) + NEAR
                moved[late if is_future else early] = -days if is_future else days
            elif _is_at_origin(early) and late[0] > early[1] + 5 * APART:
                reset.add(early)
    if not (moved or reset):
        return None
    if moved:
        log.info("Some dates were off by 1,024 weeks, as a GPS receiver's can be, and were moved.")
    shifts = [f"WHEN {_within(period)} THEN {days * DAY}" for period, days in moved.items()]
    true_time = f"time + CASE {' '.join(shifts)} ELSE 0 END" if moved else "time"
    is_reset = " OR ".join(map(_within, sorted(reset))) or "false"
    return [replace(it, true_time=true_time, clock_reset=is_reset) for it in every]


def _is_at_origin(period: Period) -> bool:
    return period[0] < 0 or any(-1 <= period[0] - origin <= NEAR for origin in ORIGINS)


def _within(period: Period) -> str:
    return f"time BETWEEN {period[0] * DAY} AND {(period[1] + 1) * DAY - 1}"
