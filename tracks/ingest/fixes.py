"""All the sources' fixes, gathered once and then streamed in order, some whole tracks at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ..database import SAMPLE, Connection, explain_read_errors
from ..options import ReadOptions, SummaryOptions
from .columns import Columns, PositionKind, is_named_after
from .people import Ownership, people_of_tracks
from .rows import ParsedSource, check_count, count_parquet_rows, tell_unmatched
from .sources import Source, is_path, open_source, source_name
from .spool import Spool, load, with_true_clocks

BATCH_FIXES = 1_000_000  # fixes. A longer track is a batch of its own.
CHUNK_FIXES = 2_000_000  # fixes of one track that are summarised at a time
GLIMPSES = 32  # that sample long tracks
_GOLDEN = (5**0.5 - 1) / 2


class Fixes(NamedTuple):
    """Whole tracks, one after another, each in order of time."""

    track: NDArray[np.int32]
    time: NDArray[np.float64]  # seconds since the track began
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    floor: NDArray[np.int32]
    person: NDArray[np.int64] = np.zeros(0, np.int64)  # or -1. Empty unless tags change hands.
    end: NDArray[np.float64] = np.zeros(0)  # on the clock of `time`. Empty unless rows are stays.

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
    sources: list[ParsedSource]  # each source
    _samples: dict[int, Fixes] = field(default_factory=dict)

    @property
    def has_stays(self) -> bool:
        """Whether each row has an end."""
        return "end" in self.spool.extras

    @cached_property
    def floor_seconds(self) -> NDArray[np.float64]:
        """The total length of the stays on each floor, or in each zone."""
        totals = self.database.sql(
            f"""SELECT sum("end" - time) / 1000 AS seconds
                FROM (SELECT DISTINCT * FROM read_parquet('{self.spool.path}'))
                GROUP BY floor ORDER BY floor"""
        ).fetchnumpy()["seconds"]
        return np.asarray(totals)[np.argsort(self.spool.floors.ranks())]

    def sample(self, size: int) -> Fixes:
        """Evenly spaced tracks, or stretches of long ones, up to `size` fixes in all."""
        if size not in self._samples:
            self._samples[size] = self._sample(size)
        return Fixes._make(it.copy() for it in self._samples[size])  # cleaning works in place

    def first_fixes(self, wanted: NDArray[np.bool_], size: int) -> Fixes:
        """Up to `size` fixes of the `wanted` tracks."""
        return next(self._cut(self.spool.read(wanted=wanted), [size]))

    def _sample(self, size: int) -> Fixes:
        total = int(self.sizes.sum())
        if total > size and self.sizes.max() > size / 8 and not self.has_stays:
            return concatenate_fixes(
                [self._glimpse(at, size // GLIMPSES) for at in range(GLIMPSES)]
            )
        stride = max(1, min(total // size, len(self.sizes)))
        return self.first_fixes(np.arange(len(self.sizes)) % stride == 0, size)

    def batches(self) -> Iterator[Fixes]:
        return self._cut(self.spool.read(), np.diff(self._edges(), prepend=0))

    def chunks(self) -> Iterator[tuple[Fixes, bool]]:
        """The batches, with long tracks in parts, and whether each one's last track goes on."""
        ends, edges = np.cumsum(self.sizes), self._edges()
        inner = [
            edge
            for track in np.flatnonzero((self.sizes > CHUNK_FIXES) & (not self.has_stays))
            for edge in range(ends[track] - self.sizes[track], ends[track], CHUNK_FIXES)[1:]
        ]
        edges = np.union1d(edges, np.array(inner, dtype=np.int64))
        parts = self._cut(self.spool.read(), np.diff(edges, prepend=0))
        return zip(parts, np.isin(edges, inner).tolist(), strict=True)

    def _edges(self) -> NDArray[np.int64]:
        """Where batches end."""
        ends, is_long = np.cumsum(self.sizes), self.sizes > BATCH_FIXES
        is_last = np.diff((ends - 1) // BATCH_FIXES, append=-1) != 0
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

    def _cut(self, rows: Iterator[list[NDArray]], lengths: Iterable[int]) -> Iterator[Fixes]:
        held: list[Fixes] = []
        for length in lengths:
            while sum(len(part.time) for part in held) < length and (more := next(rows, None)):
                track, time, x, y, floor, *rest = more
                extras = dict(zip(self.spool.extras, rest, strict=True))
                if self.has_stays:
                    extras["end"] = (extras["end"] - self.began[track]) / 1000
                held.append(Fixes(track, (time - self.began[track]) / 1000, x, y, floor, **extras))
            last = held.pop()
            needed = length - sum(len(part.time) for part in held)
            held.append(last.select(slice(needed)))
            yield concatenate_fixes(held)
            held.append(last.select(slice(needed, None)))


def load_fixes(
    database: Connection,
    sources: Sequence[Source],
    settings: ReadOptions,
    wanted: PositionKind = "coordinates",
) -> FixStore:
    check_count(count_parquet_rows(sources))
    names, every = _names(sources), _open_all(database, sources, settings, wanted)
    loaded = load(every)
    if mended := with_true_clocks(database, loaded.spool, every):
        every, loaded = mended, load(mended)
    ownership = Ownership(database, loaded.parts, every, settings)
    every, changes_hands = ownership.told_apart(names, reuses_tags=_reuses_tags(every[0], settings))
    is_renamed = any(
        new.prefix or new.roles != old.roles
        for new, old in zip(every, ownership.every, strict=True)
    )
    if changes_hands or is_renamed:
        holders = loaded.parts["person"].unique().drop_null().sort() if changes_hands else None
        loaded = load(every, holders)
    tell_unmatched(settings.exclude, loaded.excluded)
    spool, columns = loaded.spool, every[0].columns
    database.execute(f"CREATE VIEW fixes AS SELECT east, north FROM read_parquet('{spool.path}')")
    tracks, (sizes, began, ended) = sorted(spool.tracks.names), spool.spans()
    people = people_of_tracks(loaded.parts, tracks)
    firsts = loaded.parts.group_by("track").aggregate([("source", "min")]).sort_by("track")
    return FixStore(
        database=database,
        spool=spool,
        geographic=columns.geographic,
        by_zone=columns.by_zone,
        tracks=tracks,
        sizes=sizes,
        began=began,
        ended=ended,
        source_of=firsts["source_min"].to_numpy().astype(np.int32),
        people=people.of_track if people.names else None,
        person_names=people.names,
        floors=sorted(spool.floors.names),
        rows_read=loaded.rows_read,
        dropped=loaded.dropped,
        sources=every,
    )


def _reuses_tags(opened: ParsedSource, settings: ReadOptions) -> bool:
    """Whether a summary is to cut each tag into trips, which may have different people."""
    is_cart = is_named_after(opened.columns.track or "", "cart")
    return isinstance(settings, SummaryOptions) and bool(
        is_cart or settings.split_idle or settings.end_zone
    )


def _open_all(
    database: Connection, sources: Sequence[Source], settings: ReadOptions, wanted: PositionKind
) -> list[ParsedSource]:
    every, alike, first = list[ParsedSource](), dict[tuple[str, ...], Columns](), None
    for number, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
        report_progress("Opening", number, len(sources), source_name(source))
        with explain_read_errors(source_name(source)):
            opened = open_source(
                database,
                source,
                settings,
                name,
                alone=len(sources) == 1,
                wanted=wanted,
                alike=alike,
            )
            has_rows = bool(opened.sample.limit(1).fetchall())
        if has_rows:
            alike.setdefault(opened.header, opened.columns)
            _check_same_kind(first := first or opened, opened)
        # A month's samples would add up, and only a lone source's is used much again.
        every.append(replace(opened, sample=opened.raw.limit(SAMPLE)) if number else opened)
    return every


def _check_same_kind(one: ParsedSource, other: ParsedSource) -> None:
    def kind(opened: ParsedSource) -> str:
        columns = opened.columns
        unit = "by zone" if columns.by_zone else "in degrees" if columns.geographic else "in metres"
        return f"{unit} with a row for each stay" if "held" in opened.roles else unit

    if kind(one) != kind(other):
        raise WayfoldError(
            f"{one.name} is {kind(one)} and {other.name} {kind(other)}. Summarise them apart."
        )


def _names(sources: Sequence[Source]) -> list[str]:
    stems = [Path(source).stem if is_path(source) else "table" for source in sources]
    uses = Counter(stems)
    return [stem if uses[stem] == 1 else f"{stem}-{at}" for at, stem in enumerate(stems, start=1)]


def concatenate_fixes(parts: list[Fixes]) -> Fixes:
    """Empties `parts`, so that a long track is not held twice."""
    joined = Fixes(*map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    return joined


def check_times_advance(store: FixStore) -> None:
    if (store.began == store.ended).all() and store.sizes.max() > 1:
        raise WayfoldError(
            "All the fixes of each track have the same time, so no visit has a duration. "
            "Export the tracks with their real times, or check `time_column=` and `id_column=`."
        )
