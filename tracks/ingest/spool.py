"""An external merge sort of fixes by track and time, for more fixes than fit in memory.

Fixes are sorted one *run* at a time, and each run is written to a scratch Parquet file in small
*blocks*. Reading the blocks in the order of their first keys gives every fix below the next
block's first key, so the time taken is about proportional to the number of fixes. The file has no
name, so the system removes it however the process ends.
"""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..database import explain_scratch_errors

RUN_ROWS = 3_000_000
BLOCK_ROWS = 16_384
BLOCKS_PER_READ = 64

SCHEMA = pa.schema(  # Times are in milliseconds.
    {"track": "int32", "time": "int64", "east": "float64", "north": "float64", "floor": "int32"}
)
TRACK, TIME, EAST, NORTH, FLOOR = range(5)
ColumnArrays = list[NDArray]
"""Rows, as an array for each column of `SCHEMA` and then for each extra column."""


class Spool:
    """Sorts fixes on disk. Add them within a `with` block, and read them after it.

    `extras` names further columns, of whole numbers. In the file at `path`, tracks and floors
    have the codes of the encoders `tracks` and `floors`. `read` gives their ranks instead.
    """

    def __init__(self, extras: Sequence[str] = ()) -> None:
        with explain_scratch_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.path = f"/dev/fd/{self._file.fileno()}"
        self.tracks, self.floors, self.extras = LabelEncoder(), LabelEncoder(), tuple(extras)
        self._schema = pa.schema([*SCHEMA, *((name, pa.int64()) for name in extras)])
        self._pending: list[ColumnArrays] = []
        self._first_keys: list[NDArray] = []  # for each run, (2, n_blocks): track and time
        self._last_keys: list[NDArray] = []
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
        """Add rows with the columns of `SCHEMA` and the extras. Track and floor are text."""
        values = [rows[name].to_numpy() for name in SCHEMA.names[TIME:FLOOR]]
        extras = [rows[name].to_numpy() for name in self.extras]
        tracks, floors = self.tracks.encode(rows["track"]), self.floors.encode(rows["floor"])
        self._pending.append([tracks, *values, floors, *extras])
        if sum(len(part[TIME]) for part in self._pending) >= RUN_ROWS:
            self._write_run()

    def track_spans(self) -> NDArray[np.int64]:
        """Return (3, n_tracks): each track's number of fixes, first time, and last time or end."""
        return self._spans[:, np.argsort(self.tracks.ranks())]

    def read(
        self, *, wanted: NDArray[np.bool_] | None = None, start: tuple[int, int] | None = None
    ) -> Iterator[ColumnArrays]:
        """Yield the fixes, sorted by every column in turn.

        With `wanted`, of shape (n_tracks,), yield only those tracks. With `start`, which is a track
        and a time, yield only that track from that time on.
        """
        track_rank, floor_rank = self.tracks.ranks(), self.floors.ranks()
        first_track, first_time = np.hstack(self._first_keys)
        last_track, last_time = np.hstack(self._last_keys)
        first_track, last_track = track_rank[first_track], track_rank[last_track]
        blocks = np.lexsort((first_time, first_track))
        if start:
            wanted = np.arange(len(track_rank)) == start[0]
            blocks = blocks[((last_track != start[0]) | (last_time >= start[1]))[blocks]]
        if wanted is not None:
            wanted_before = np.append(0, np.cumsum(wanted))
            blocks = blocks[(wanted_before[last_track + 1] > wanted_before[first_track])[blocks]]

        carried: list[ColumnArrays] = []  # rows that a later block may precede
        done = 0
        with pq.ParquetFile(self.path) as file:
            while done < len(blocks):
                # Read at least as much as is carried, or that would be sorted again and again.
                n_carried = sum(len(part[TIME]) for part in carried)
                count = max(2 if start else BLOCKS_PER_READ, n_carried // BLOCK_ROWS)
                table = file.read_row_groups(blocks[done : done + count], use_threads=False)
                rows, done = [column.to_numpy() for column in table.columns], done + count
                rows[TRACK], rows[FLOOR] = track_rank[rows[TRACK]], floor_rank[rows[FLOOR]]
                if wanted is not None:
                    keep = wanted[rows[TRACK]] & (rows[TIME] >= start[1] if start else True)
                    rows = [column[keep] for column in rows]
                rows = _sort(concatenate_columns([*carried, rows]))
                n_ready = len(rows[TIME])
                if done < len(blocks):
                    next_track, next_time = first_track[blocks[done]], first_time[blocks[done]]
                    low, high = np.searchsorted(rows[TRACK], next_track + np.arange(2))
                    n_ready = low + np.searchsorted(rows[TIME][low:high], next_time)
                carried = [[column[n_ready:] for column in rows]]
                if n_ready:
                    yield [column[:n_ready] for column in rows]

    def _write_run(self) -> None:
        rows = concatenate_columns(self._pending)
        present = np.flatnonzero(np.bincount(rows[TRACK]))
        rank = np.zeros(len(self.tracks.names), dtype=np.int32)
        rank[present] = self.tracks.ranks(present)
        order = np.lexsort((rows[TIME], rank[rows[TRACK]]))
        rows = [column[order] for column in rows]
        with explain_scratch_errors():
            self._writer.write_table(pa.table(rows, schema=self._schema), row_group_size=BLOCK_ROWS)
        tracks, times, firsts = rows[TRACK], rows[TIME], np.arange(0, len(order), BLOCK_ROWS)
        lasts = np.append(firsts[1:], len(order)) - 1
        self._first_keys.append(np.array([tracks[firsts], times[firsts]]))
        self._last_keys.append(np.array([tracks[lasts], times[lasts]]))
        end_times = rows[self._schema.names.index("end")] if "end" in self.extras else times
        self._update_spans(tracks, times, end_times)

    def _update_spans(self, tracks: NDArray, times: NDArray, end_times: NDArray) -> None:
        starts = np.flatnonzero(np.diff(tracks, prepend=-1))
        present, n_new = tracks[starts], len(self.tracks.names) - self._spans.shape[1]
        empty = np.array([[0], [np.iinfo(np.int64).max], [np.iinfo(np.int64).min]])
        sizes, began, ended = self._spans = np.hstack([self._spans, empty.repeat(n_new, axis=1)])
        sizes[present] += np.diff(starts, append=len(tracks))
        began[present] = np.minimum(began[present], times[starts])
        ended[present] = np.maximum(ended[present], np.maximum.reduceat(end_times, starts))


class LabelEncoder:
    """Gives each distinct text an integer code, in order of arrival."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._code_of: dict[str, int] = {}

    def encode(self, labels: pa.Array) -> NDArray[np.int32]:
        encoded = labels.dictionary_encode()
        distinct = encoded.dictionary.to_pylist()
        for name in distinct:
            if self._code_of.setdefault(name, len(self.names)) == len(self.names):
                self.names.append(name)
        codes = np.array([self._code_of[name] for name in distinct], dtype=np.int32)
        return codes[encoded.indices.to_numpy()]

    def ranks(self, codes: NDArray | None = None) -> NDArray[np.int32]:
        """Return each label's position in sorted order, among all labels or among these codes."""
        names = self.names if codes is None else [self.names[code] for code in codes]
        return np.argsort(pc.sort_indices(pa.array(names, pa.string()))).astype(np.int32)


def concatenate_columns(parts: list) -> ColumnArrays:
    """Join the parts and empty the list, so that the rows are not in memory twice."""
    joined = list(map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    return joined


def _sort(rows: ColumnArrays) -> ColumnArrays:
    order = np.lexsort((rows[TIME], rows[TRACK]))
    # The few ties are broken by the other columns, so that the order of the files has no effect.
    same = (np.diff(rows[TRACK][order]) == 0) & (np.diff(rows[TIME][order]) == 0)
    if same.any():
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        order[tied] = order[tied][np.lexsort([column[order[tied]] for column in rows[::-1]])]
    return [column[order] for column in rows]
