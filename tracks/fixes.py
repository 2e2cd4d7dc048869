"""All the sources' fixes, gathered once and then streamed in order, some whole tracks at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import WayfoldError
from ..progress import log, report_progress
from .database import Connection, identifier, reading
from .settings import ReadSettings
from .sources import FAULTS, Opened, Source, describe, is_path, open_source

BATCH = 1_000_000  # fixes. A longer track is a batch of its own.


class Fixes(NamedTuple):
    """Whole tracks, one after another, each in order of time."""

    track: NDArray[np.int32]
    time: NDArray[np.float64]  # seconds since the track began
    x: NDArray[np.float64]
    y: NDArray[np.float64]
    floor: NDArray[np.int32]

    def select(self, index: NDArray | slice) -> "Fixes":
        return Fixes._make(column[index] for column in self)


@dataclass(frozen=True)
class FixStore:
    """The table `fixes` in a database, with its track and floor numbers spelled out."""

    database: Connection
    geographic: bool
    tracks: list[str]
    sizes: NDArray[np.int64]  # of each track
    floors: list[str]
    rows_read: int
    dropped: Counter[str]
    opened: list[Opened]  # each source

    def sources(self) -> NDArray[np.int32]:
        """For each track, the first source that holds some of it."""
        query = "SELECT min(source) AS source FROM fixes GROUP BY track ORDER BY track"
        return np.asarray(self.database.sql(query).fetchnumpy()["source"])

    def sample(self, size: int) -> Fixes:
        """Evenly spaced tracks, up to `size` fixes in all."""
        stride = max(1, min(int(self.sizes.sum()) // size, len(self.sizes)))
        return _join(list(self.batches(stride=stride, limit=size)))

    def batches(self, *, stride: int = 1, limit: int | None = None) -> Iterator[Fixes]:
        reader = self.database.sql(
            f"""SELECT tracks.number AS track, (time - began) / 1000 AS time, east, north,
                       floors.number AS floor
                FROM fixes JOIN tracks USING (track) JOIN floors USING (floor)
                WHERE tracks.number % {stride} = 0
                ORDER BY ALL {f"LIMIT {limit}" if limit else ""}"""
        ).to_arrow_reader(BATCH // 4)
        held: list[Fixes] = []
        for batch in reader:
            part = Fixes(*(column.to_numpy() for column in batch.columns))
            last_began = np.searchsorted(part.track, part.track[-1])
            ends_a_track = last_began > 0 or (held and held[-1].track[-1] != part.track[0])
            if ends_a_track and sum(len(earlier.time) for earlier in held) + last_began >= BATCH:
                held.append(part.select(slice(last_began)))
                yield _join(held)
                part = part.select(slice(last_began, None))
            held.append(part)
        if held:
            yield _join(held)


def gather(database: Connection, sources: Sequence[Source], settings: ReadSettings) -> FixStore:
    database.execute(
        """CREATE TABLE loaded (track VARCHAR, time BIGINT, east DOUBLE, north DOUBLE,
                                floor VARCHAR, fault TINYINT, source INTEGER);
           CREATE VIEW fixes AS FROM loaded WHERE fault = 0"""
    )
    faults: Counter[int] = Counter()
    kinds, every = {}, []
    for number, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
        report_progress("Reading", number, len(sources), describe(source))
        with reading(describe(source)):
            opened = open_source(database, source, settings, name, alone=len(sources) == 1)
            opened.rows().project(f"*, {number}").insert_into("loaded")
            counts = f"SELECT fault, count(*) FROM loaded WHERE source = {number} GROUP BY fault"
            found = Counter(dict(database.sql(counts).fetchall()))
            _check_usable(opened, found, describe(source))
        faults += found
        every.append(opened)
        kinds[opened.columns.geographic] = describe(source)
    if len(kinds) > 1:
        raise WayfoldError(
            f"{kinds[True]} is in degrees and {kinds[False]} in metres. Summarise them apart."
        )
    if not faults[0]:
        raise WayfoldError(f"There are no fixes in {describe(sources[0])}. Export it again.")
    database.execute(
        """CREATE TABLE tracks AS
               SELECT track, (row_number() OVER (ORDER BY track) - 1)::INTEGER AS number,
                      min(time) AS began, count(*) AS size FROM fixes GROUP BY track;
           CREATE TABLE floors AS
               SELECT floor, (row_number() OVER (ORDER BY floor) - 1)::INTEGER AS number
               FROM fixes GROUP BY floor"""
    )
    tracks = database.sql("FROM tracks ORDER BY number").fetchnumpy()
    floors = [floor for floor, _ in database.sql("FROM floors ORDER BY number").fetchall()]
    dropped = Counter({cause: faults[code] for code, cause in enumerate(FAULTS, start=1)})
    sizes = np.asarray(tracks["size"])
    names = list(tracks["track"])
    return FixStore(database, True in kinds, names, sizes, floors, faults.total(), +dropped, every)


def _check_usable(opened: Opened, faults: Counter[int], source: str) -> None:
    """A few bad rows are dropped and counted. Mostly bad rows mean that a column was misread."""
    columns, rows = opened.columns, faults.total()
    no_position, no_time, no_id, _, not_on_earth = (faults[code + 1] for code in range(len(FAULTS)))

    def example(column: str) -> str:
        found = opened.sample.project(f"{identifier(column)}::VARCHAR").limit(1).fetchall()[0][0]
        return f" The first is {found[:60]!r}." if found else ""

    if not rows:
        log.warning("%s has no rows.", source)
    elif no_position == rows:
        raise WayfoldError(
            f"{source} has no readable position in {columns.east} and {columns.north}."
            f"{example(columns.east)} Give plain numbers: metres or decimal degrees."
        )
    elif 2 * no_time > rows - no_position:
        raise WayfoldError(
            f"{source} has readable times on only {rows - no_position - no_time:,} of {rows:,} "
            f"points, and a visit needs them.{example(columns.time)} Export it with times such "
            "as 2024-01-31 09:30:00, or check --time-column and --date-order."
        )
    elif 2 * no_id > rows:
        raise WayfoldError(f"In {source}, {columns.track} is mostly empty. Set --id-column.")
    elif 2 * not_on_earth > rows:
        raise WayfoldError(
            f"In {source}, {columns.north} and {columns.east} are no latitude and longitude in "
            "degrees. If they are swapped or in metres, set --lat-column or --x-column."
        )


def _names(sources: Sequence[Source]) -> list[str]:
    stems = [Path(source).stem if is_path(source) else "table" for source in sources]
    uses = Counter(stems)
    return [stem if uses[stem] == 1 else f"{stem}-{at}" for at, stem in enumerate(stems, start=1)]


def _join(parts: list[Fixes]) -> Fixes:
    """Empties `parts`, so that a long track is not held twice."""
    joined = Fixes(*map(np.concatenate, zip(*parts, strict=True)))
    parts.clear()
    return joined
