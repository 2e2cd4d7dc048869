"""All the sources' fixes, gathered once and then streamed in order, some whole tracks at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import WayfoldError
from ..progress import report_progress
from .columns import Wanted
from .database import Connection, batches_of, reading
from .ownership import parts_of, people_of_tracks, shared_ids, take_turns
from .selection import tell_unmatched
from .settings import ReadSettings, SummarySettings
from .sources import FAULTS, Opened, Source, describe, is_path, open_source
from .spool import Columns, Spool
from .usable import check_count, check_usable, stated_rows

BATCH = 1_000_000  # fixes. A longer track is a batch of its own.
STRETCH = 2_000_000  # fixes of one track that are summarised at a time
GLIMPSES = 32  # that sample long tracks
EXCLUDED = FAULTS.index("excluded") + 1
_GOLDEN = (5**0.5 - 1) / 2


class Fixes(NamedTuple):
    """Whole tracks, one after another, each in order of time."""

    track: NDArray[np.int32]
    time: NDArray[np.float64]  # seconds since the track began
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    floor: NDArray[np.int32]
    person: NDArray[np.int64] = np.zeros(0, np.int64)  # or -1. Empty unless tags change hands.

    def select(self, index: NDArray | slice) -> "Fixes":
        return Fixes._make(column[index] if len(column) else column for column in self)


@dataclass(frozen=True)
class FixStore:
    """Tracks and floors are numbered in the order of their names. `fixes` is a view of them."""

    database: Connection
    spool: Spool
    geographic: bool
    by_zone: bool  # the fixes have no coordinates, and their floors are whole cells
    tracks: list[str]
    sizes: NDArray[np.int64]  # of each track
    began: NDArray[np.int64]  # in milliseconds
    ended: NDArray[np.int64]
    source_of: NDArray[np.int32]
    people: NDArray[np.int64] | None  # each track's person, from 0, if the sources name them
    person_names: list[str]  # in order. Higher numbers are the people of tracks that name nobody.
    floors: list[str]
    rows_read: int
    dropped: Counter[str]
    opened: list[Opened]  # each source

    def sources(self) -> NDArray[np.int32]:
        """For each track, the first source that holds some of it."""
        return self.source_of

    def sample(self, size: int) -> Fixes:
        """Evenly spaced tracks, or stretches of long ones, up to `size` fixes in all."""
        total = int(self.sizes.sum())
        if total > size and self.sizes.max() > size / 8:
            return join([self._glimpse(at, size // GLIMPSES) for at in range(GLIMPSES)])
        stride = max(1, min(total // size, len(self.sizes)))
        wanted = np.arange(len(self.sizes)) % stride == 0
        return next(self._cut(self.spool.read(wanted=wanted), [size]))

    def batches(self) -> Iterator[Fixes]:
        return self._cut(self.spool.read(), np.diff(self._edges(), prepend=0))

    def stretches(self) -> Iterator[tuple[Fixes, bool]]:
        """The batches, with long tracks in parts, and whether each one's last track goes on."""
        ends, edges = np.cumsum(self.sizes), self._edges()
        inner = [
            edge
            for track in np.flatnonzero(self.sizes > STRETCH)
            for edge in range(ends[track] - self.sizes[track], ends[track], STRETCH)[1:]
        ]
        edges = np.union1d(edges, np.array(inner, dtype=np.int64))
        parts = self._cut(self.spool.read(), np.diff(edges, prepend=0))
        return zip(parts, np.isin(edges, inner).tolist(), strict=True)

    def _edges(self) -> NDArray[np.int64]:
        """Where batches end."""
        ends, is_long = np.cumsum(self.sizes), self.sizes > BATCH
        is_last = np.diff((ends - 1) // BATCH, append=-1) != 0
        return ends[is_last | is_long | np.roll(is_long, -1)]

    def _glimpse(self, number: int, size: int) -> Fixes:
        """Golden steps fall in step neither with the tags nor with the days."""
        ends = np.cumsum(self.sizes)
        position = (number + 1) * _GOLDEN % 1 * ends[-1]
        track = int(np.searchsorted(ends, position))
        share = 1 - (ends[track] - position) / self.sizes[track]
        start = track, self.began[track] + int(share * (self.ended[track] - self.began[track]))
        fixes = next(self._cut(self.spool.read(start=start), [size]))
        return fixes._replace(track=np.full_like(fixes.track, number))

    def _cut(self, rows: Iterator[Columns], lengths: Iterable[int]) -> Iterator[Fixes]:
        held: list[Fixes] = []
        for length in lengths:
            while sum(len(part.time) for part in held) < length and (more := next(rows, None)):
                track, time, x, y, floor, *rest = more
                extras = dict(zip(self.spool.extras, rest, strict=True))
                held.append(Fixes(track, (time - self.began[track]) / 1000, x, y, floor, **extras))
            last = held.pop()
            needed = length - sum(len(part.time) for part in held)
            held.append(last.select(slice(needed)))
            yield join(held)
            held.append(last.select(slice(needed, None)))


def gather(
    database: Connection,
    sources: Sequence[Source],
    settings: ReadSettings,
    wanted: Wanted = "coordinates",
) -> FixStore:
    check_count(stated_rows(sources))
    every = _open_all(database, sources, settings, wanted)
    loaded = _load(every)
    dropped = +Counter({cause: loaded.faults[code] for code, cause in enumerate(FAULTS, start=1)})
    if not loaded.faults[0] and (dropped["excluded"] or dropped["outside_period"]):
        raise WayfoldError("No fix is left. Check --exclude, --since, --before and --time-zone.")
    if not loaded.faults[0]:
        raise WayfoldError(f"There are no fixes in {describe(sources[0])}. Export it again.")
    if shared_ids(database, loaded.parts, every[0]):
        if _reuses_tags(settings) and take_turns(database, loaded.parts, every):
            loaded = _load(every, loaded.parts["person"].unique().drop_null().sort())
        else:
            every = [replace(it, prefix=("person",)) if it.columns.person else it for it in every]
            loaded = _load(every)
    tell_unmatched(settings.exclude, loaded.excluded)
    spool, columns = loaded.spool, every[0].columns
    database.execute(f"CREATE VIEW fixes AS SELECT east, north FROM read_parquet('{spool.path}')")
    tracks, (sizes, began, ended) = sorted(spool.tracks.names), spool.spans()
    people = people_of_tracks(loaded.parts, tracks)
    source_of = np.searchsorted(loaded.known, np.argsort(spool.tracks.ranks()), "right")
    return FixStore(
        database=database,
        spool=spool,
        geographic=columns.geographic,
        by_zone=columns.by_zone,
        tracks=tracks,
        sizes=sizes,
        began=began,
        ended=ended,
        source_of=source_of.astype(np.int32),
        people=people.of_track if people.names else None,
        person_names=people.names,
        floors=sorted(spool.floors.names),
        rows_read=loaded.faults.total(),
        dropped=dropped,
        opened=every,
    )


def _reuses_tags(settings: ReadSettings) -> bool:
    return isinstance(settings, SummarySettings) and bool(settings.split_idle or settings.end_zone)


def _open_all(
    database: Connection, sources: Sequence[Source], settings: ReadSettings, wanted: Wanted
) -> list[Opened]:
    kinds, every = dict[str, str](), list[Opened]()
    for source, name in zip(sources, _names(sources), strict=True):
        with reading(describe(source)):
            opened = open_source(
                database, source, settings, name, alone=len(sources) == 1, wanted=wanted
            )
        _check_same_kind(kinds, opened, describe(source))
        # A month's samples would add up, and only a lone source's is used much again.
        every.append(replace(opened, sample=opened.raw) if every else opened)
    return every


class _Loaded(NamedTuple):
    spool: Spool
    faults: Counter[int]  # the number of rows with each
    excluded: set[str]  # ids
    parts: pa.Table  # as `parts_of` gives them
    known: list[int]  # the number of tracks after each source


def _load(every: Sequence[Opened], people: pa.Array | None = None) -> _Loaded:
    """Read all the rows. Given the names of the `people`, each fix keeps its person's number."""
    faults, excluded, parts, known = Counter[int](), set[str](), [], []
    with Spool(["person"] if people else []) as spool:
        for number, opened in enumerate(every):
            report_progress("Reading", number, len(every), opened.name)
            found = Counter[int]()
            with reading(opened.name):
                for rows in batches_of(opened.rows(), BATCH // 4):
                    counts = np.bincount(rows["fault"], minlength=len(FAULTS) + 1)
                    found.update(dict(enumerate(counts.tolist())))
                    check_count(faults.total() + found.total())
                    if counts[EXCLUDED]:
                        tags = rows["track"].filter(pc.equal(rows["fault"], EXCLUDED))
                        excluded |= set(tags.unique().tolist())
                    if counts[0] < len(rows):
                        rows = rows.filter(pc.equal(rows["fault"], 0))
                    parts.append(parts_of(rows, number))
                    if counts[0]:
                        spool.add(_with_person_numbers(rows, people) if people else rows)
                check_usable(opened, found, opened.name)
            faults += found
            known.append(len(spool.tracks.names))
    return _Loaded(spool, faults, excluded, pa.concat_tables(parts or [pa.table({})]), known)


def _with_person_numbers(rows: pa.RecordBatch, people: pa.Array) -> pa.RecordBatch:
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    named = columns.get("person", pa.nulls(len(rows), pa.string()))
    return pa.record_batch(columns | {"person": pc.index_in(named, people).fill_null(-1)})


def _check_same_kind(kinds: dict[str, str], opened: Opened, source: str) -> None:
    columns = opened.columns
    kind = "by zone" if columns.by_zone else "in degrees" if columns.geographic else "in metres"
    kinds[kind] = source
    if len(kinds) > 1:
        (first, one), (second, other) = sorted(kinds.items())
        raise WayfoldError(f"{one} is {first} and {other} {second}. Summarise them apart.")


def _names(sources: Sequence[Source]) -> list[str]:
    stems = [Path(source).stem if is_path(source) else "table" for source in sources]
    uses = Counter(stems)
    return [stem if uses[stem] == 1 else f"{stem}-{at}" for at, stem in enumerate(stems, start=1)]


def join(parts: list[Fixes]) -> Fixes:
    """Empties `parts`, so that a long track is not held twice."""
    joined = Fixes(*map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    return joined


def check_times_advance(store: FixStore) -> None:
    if (store.began == store.ended).all() and store.sizes.max() > 1:
        raise WayfoldError(
            "All the fixes of each track have the same time, so no visit has a duration. "
            "Export the tracks with their real times, or check --time-column and --id-column."
        )
