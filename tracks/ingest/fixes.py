"""Fixes in memory (`Fixes`), and the store that streams them from disk in order (`FixStore`).

A *fix* is one measured position of one track at one time.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..database import Connection
from .rows import ParsedSource
from .spool import Spool, concatenate_columns

BATCH_FIXES = 1_000_000  # A longer track is a batch of its own.
CHUNK_FIXES = 2_000_000  # the most of one track in a chunk
SAMPLE_EXCERPTS = 32  # in a sample of long tracks
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Fixes(NamedTuple):
    """Tracks one after another, each in order of time. Every array has shape (n_fixes,)."""

    track: NDArray[np.int32]
    time: NDArray[np.float64]  # seconds since the track began
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    floor: NDArray[np.int32]
    person: NDArray[np.int64] = np.zeros(0, np.int64)  # or -1. Empty unless people share tags.
    end: NDArray[np.float64] = np.zeros(0)  # on the clock of `time`. Empty unless rows are stays.

    def select(self, index: NDArray | slice) -> "Fixes":
        """Return the fixes at these indices, in this slice or under this mask."""
        return Fixes._make(column[index] if len(column) else column for column in self)


def concatenate_fixes(parts: list[Fixes]) -> Fixes:
    """Join the parts and empty the list, so that a long track is not in memory twice."""
    return Fixes(*concatenate_columns(parts))


@dataclass(frozen=True)
class FixStore:
    """All the fixes of a command's sources, on disk, with a summary of each track.

    Tracks and floors are numbered in the order of their names. Every array has shape (n_tracks,).
    Positions are as the sources give them, in metres or degrees, and the database has a view of
    them that is called `fixes`.
    """

    database: Connection
    spool: Spool
    sources: list[ParsedSource]
    geographic: bool  # whether x and y are longitude and latitude
    by_zone: bool  # whether the fixes have no coordinates, and `floors` names their zones
    tracks: list[str]
    sizes: NDArray[np.int64]  # numbers of fixes
    began: NDArray[np.int64]  # milliseconds
    ended: NDArray[np.int64]
    source_of: NDArray[np.int32]  # the first source that holds some of the track
    people: NDArray[np.int64] | None  # each track's person, from 0, if the sources name people
    person_names: list[str]  # sorted. Higher numbers are the people of tracks that name nobody.
    floors: list[str]
    rows_read: int
    dropped: Counter[str]  # the rows that are not fixes, by fault
    _samples: dict[int, Fixes] = field(default_factory=dict)

    @property
    def has_stays(self) -> bool:
        """Whether each row is a stay, with an end."""
        return "end" in self.spool.extras

    @cached_property
    def floor_seconds(self) -> NDArray[np.float64]:
        """The total duration of the stays on each floor or in each zone, of shape (n_floors,)."""
        totals = self.database.sql(
            f"""SELECT sum("end" - time) / 1000 AS seconds
                FROM (SELECT DISTINCT * FROM read_parquet('{self.spool.path}'))
                GROUP BY floor ORDER BY floor"""
        ).fetchnumpy()["seconds"]
        return np.asarray(totals)[np.argsort(self.spool.floors.ranks())]

    def batches(self) -> Iterator[Fixes]:
        """Yield all the fixes in order, in batches of whole tracks."""
        return self._rebatch(self.spool.read(), np.diff(self._batch_ends(), prepend=0))

    def chunks(self) -> Iterator[tuple[Fixes, bool]]:
        """Yield the batches with long tracks split, and whether each one's last track continues."""
        ends = np.cumsum(self.sizes)
        splits: list[int] = []
        for track in np.flatnonzero((self.sizes > CHUNK_FIXES) & (not self.has_stays)):
            splits += range(ends[track] - self.sizes[track], ends[track], CHUNK_FIXES)[1:]
        chunk_ends = np.union1d(self._batch_ends(), np.array(splits, dtype=np.int64))
        chunks = self._rebatch(self.spool.read(), np.diff(chunk_ends, prepend=0))
        return zip(chunks, np.isin(chunk_ends, splits).tolist(), strict=True)

    def first_fixes(self, wanted: NDArray[np.bool_], size: int) -> Fixes:
        """Return up to `size` fixes of the tracks for which `wanted` is true."""
        return next(self._rebatch(self.spool.read(wanted=wanted), [size]))

    def sample(self, size: int) -> Fixes:
        """Return evenly spaced tracks, or excerpts of long ones, with up to `size` fixes in all."""
        if size not in self._samples:
            self._samples[size] = self._read_sample(size)
        # Cleaning works in place.
        return Fixes._make(column.copy() for column in self._samples[size])

    def _read_sample(self, size: int) -> Fixes:
        total = int(self.sizes.sum())
        if total > size and self.sizes.max() > size / 8 and not self.has_stays:
            length = size // SAMPLE_EXCERPTS
            return concatenate_fixes([self._excerpt(n, length) for n in range(SAMPLE_EXCERPTS)])
        stride = max(1, min(total // size, len(self.sizes)))
        return self.first_fixes(np.arange(len(self.sizes)) % stride == 0, size)

    def _excerpt(self, number: int, size: int) -> Fixes:
        """Return up to `size` consecutive fixes of one track, as the track `number`.

        Excerpts start at golden-ratio offsets, so that the sample does not alias with the order
        of the tags or with daily cycles.
        """
        ends = np.cumsum(self.sizes)
        position = (number + 1) * _GOLDEN_RATIO % 1 * ends[-1]
        track = int(np.searchsorted(ends, position))
        share = 1 - (ends[track] - position) / self.sizes[track]
        start = track, self.began[track] + int(share * (self.ended[track] - self.began[track]))
        fixes = next(self._rebatch(self.spool.read(start=start), [size]))
        return fixes._replace(track=np.full_like(fixes.track, number))

    def _batch_ends(self) -> NDArray[np.int64]:
        """Return the number of fixes up to the end of each batch."""
        ends, is_long = np.cumsum(self.sizes), self.sizes > BATCH_FIXES
        is_last = np.diff((ends - 1) // BATCH_FIXES, append=-1) != 0
        return ends[is_last | is_long | np.roll(is_long, -1)]

    def _rebatch(self, rows: Iterator[list[NDArray]], lengths: Iterable[int]) -> Iterator[Fixes]:
        """Convert the spool's rows to `Fixes` of these lengths, or shorter if the rows run out."""
        pending: list[Fixes] = []
        for length in lengths:
            while sum(len(part.time) for part in pending) < length and (more := next(rows, None)):
                track, time, x, y, floor, *rest = more
                extras = dict(zip(self.spool.extras, rest, strict=True))
                if self.has_stays:
                    extras["end"] = (extras["end"] - self.began[track]) / 1000
                time = (time - self.began[track]) / 1000
                pending.append(Fixes(track, time, x, y, floor, **extras))
            last = pending.pop()
            needed = length - sum(len(part.time) for part in pending)
            pending.append(last.select(slice(needed)))
            yield concatenate_fixes(pending)
            pending.append(last.select(slice(needed, None)))
