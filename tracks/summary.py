"""Summarises raw tracks as a table of visits, in which each trip is a track with a new id.

Trips are ordered by a hash of their own visits, so that neither ids nor row order reveal a tag or a
clock time. That order is known only once all trips are measured. Until then the visits wait in a
scratch file, and only a few numbers for each trip stay in memory.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..core.errors import WayfoldError
from ..core.progress import counted, log, report_progress
from .database import Connection, explain_scratch_errors, scratch_database
from .geometry.cells import FoundPlaces
from .ingest.checks import check_times_advance
from .ingest.columns import PositionKind
from .ingest.load import load_fixes
from .ingest.site_clock import SiteClock
from .options import SharingOptions, SummaryOptions
from .pipeline import VisitPipeline
from .places import with_found_places
from .readers.base import Source
from .stages.segmentation import chosen_features
from .stages.stage import MeasuredVisits
from .support import CellSequences, Support, count_support
from .visit_spec import VisitSpec, adapt_visit_spec, new_visit_spec
from .visits import PERSON, Visits

PART_VISITS = 500_000  # that are read back from the scratch file at a time


@contextmanager
def summarising(
    sources: Sequence[Source],
    options: SummaryOptions,
    spec: VisitSpec | None = None,
    *,
    with_paths: bool = False,
    report: Callable[[str], None] = log.info,
) -> Iterator["Summary"]:
    """Measure the visits of `sources` by `spec`, or by a new spec that suits them.

    Read the summary inside the `with` block. Afterwards `report` gets a line on what was read and
    made, and what was left out is logged.
    """
    with scratch_database() as database:
        pipeline = open_pipeline(database, sources, options, spec, with_paths=with_paths)
        clock = None
        if pipeline.spec.daypart:
            clock = SiteClock.of(pipeline.store, sources, options, pipeline.spec.time_zone)
            if not clock.is_dated:
                log.warning("The times have no date: 0 is taken for midnight, and `weekend` is 0.")
        with TemporaryFile() as scratch:  # It has no name, so it cannot outlive the process.
            yield (summary := Summary(pipeline, scratch, options, clock))
    report(summary.describe())
    summary.tally.log_losses()
    pipeline.warn_if_end_zone_unused()


def open_pipeline(
    database: Connection,
    sources: Sequence[Source],
    options: SummaryOptions,
    spec: VisitSpec | None = None,
    *,
    with_paths: bool = False,
) -> VisitPipeline:
    """Read the sources, and return their pipeline with `spec`, or with a new spec."""
    wanted: PositionKind = "either" if spec or options.zones else "zones"
    if options.cell or options.places:
        wanted = "coordinates"
    if spec and spec.reading:
        options = spec.reading.applied_to(options, database, sources[0])
    has_places = spec and isinstance(spec.places, FoundPlaces)
    reading = options.model_copy(update={"places": True}) if has_places else options
    store = load_fixes(database, sources, reading, "coordinates" if has_places else wanted)
    check_times_advance(store)
    spec = adapt_visit_spec(spec, store, options) if spec else new_visit_spec(store, options)
    if isinstance(spec.places, FoundPlaces):
        if with_paths:
            raise WayfoldError("Visits to found places have no paths. Drop `examples=True`.")
        sharing = options if isinstance(options, SharingOptions) else SharingOptions()
        spec = with_found_places(spec, store, sharing.min_tracks)
    return VisitPipeline(store, spec, with_paths)


class Summary:
    """All the measured visits, from which `parts` or `whole` makes the table.

    A trip's *number* is its position in that table.
    """

    def __init__(
        self,
        pipeline: VisitPipeline,
        scratch: IO[bytes],
        options: SummaryOptions,
        clock: SiteClock | None,
    ):
        self.spec, self._store, self._scratch = pipeline.spec, pipeline.store, scratch
        self._clock, self._saved_spec = clock, self.spec.with_found_places_among()
        if clock and clock.zone:
            self._saved_spec = self._saved_spec.model_copy(update={"time_zone": clock.zone})
        self._keep_people, self._cells = options.keep_people, set[str]()
        self._lengths, hashes, starts = self._write_scratch(pipeline)
        self.tally, (tracks, seconds, _) = pipeline.tally(), pipeline.trips()
        # For each trip number, `_order` has the trip's index in the scratch file.
        self._order = np.arange(len(tracks)) if options.keep_ids else np.lexsort((seconds, hashes))
        people = pipeline.people()[self._order]
        if options.keep_people:  # Forecasts take a person's trips to be in order of time.
            by_time = np.lexsort((starts[self._order], people))
            self._order[np.argsort(people, kind="stable")] = self._order[by_time]
        self._ids = pa.array(np.arange(len(tracks)))
        if options.keep_ids:
            self._ids = pa.array(_original_ids(self._store.tracks, tracks)).take(self._order)
        # People are numbered as they first appear, so that a number reveals nothing of a name.
        _, first, people = np.unique(people, return_index=True, return_inverse=True)
        self._people = np.argsort(np.argsort(first))[people]
        self._support = self._count_support()

    def parts(self) -> Iterator[Visits]:
        """Yield the table in parts, each of whole tracks."""
        for numbers, visits, lengths in self._read_scratch(np.arange(len(self._order))):
            report_progress("Ordering", int(numbers[0]), len(self._order), "tracks")
            yield self._tabulate(numbers, visits, lengths)

    def whole(self) -> Visits:
        """Return the whole table."""
        tables, paths = zip(*((part.table, part.paths) for part in self.parts()), strict=True)
        all_paths = None if paths[0] is None else np.concatenate(paths)
        return Visits(
            pa.concat_tables(tables), self._saved_spec, self.tally, all_paths, self._support
        )

    def describe(self) -> str:
        """Return a line on what was read and made. Call it once the table has been read."""
        return (
            f"{self.tally.fixes:,} fixes gave {counted(self._lengths.sum(), 'visit')} to "
            f"{counted(len(self._cells), 'cell')}, in {counted(len(self._lengths), 'track')}."
        )

    def _write_scratch(self, pipeline: VisitPipeline) -> tuple[NDArray, NDArray, NDArray]:
        """Write a record for each visit, and return each trip's length, hash and starting time."""
        lengths, hashes, starts = [], [], []
        for visits in pipeline:
            columns = visits._asdict().items()
            self._record = np.dtype([(name, col.dtype, col.shape[1:]) for name, col in columns])
            with explain_scratch_errors():
                self._scratch.write(np.rec.fromarrays(visits, dtype=self._record).data)
                self._scratch.flush()
            lengths.append(np.diff(np.flatnonzero(visits.first), append=len(visits.first)))
            sizes = self.spec.places.corners_and_sizes(visits.code)[:, 2]
            rounded = chosen_features("coarse", visits.measures, sizes).values()
            hashes.append(_hash_trips(visits.first, [visits.code, visits.floor, *rounded]))
            starts.append(self._began(visits)[visits.first])
        return np.concatenate(lengths), np.concatenate(hashes), np.concatenate(starts)

    def _read_scratch(
        self, numbers: NDArray, groups: NDArray | None = None
    ) -> Iterator[tuple[NDArray, MeasuredVisits, NDArray]]:
        """Yield the trips with these numbers in parts: their numbers, visits and lengths.

        Trips with the same value in `groups`, which is sorted, stay in one part.
        """
        size, ends = self._record.itemsize, np.cumsum(self._lengths)
        part_of = np.cumsum(self._lengths[self._order[numbers]]) // PART_VISITS
        if groups is not None:
            part_of = part_of[np.searchsorted(groups, groups)]
        for part in np.split(numbers, np.flatnonzero(np.diff(part_of)) + 1):
            lengths, end = self._lengths[self._order[part]], ends[self._order[part]]
            spans = zip((size * lengths).tolist(), (size * (end - lengths)).tolist(), strict=True)
            stored = b"".join([os.pread(self._scratch.fileno(), *span) for span in spans])
            records = np.frombuffer(stored, self._record)
            visits = MeasuredVisits._make(records[name] for name in MeasuredVisits._fields)
            yield part, visits, lengths

    def _count_support(self) -> Support | None:
        """Return the support record, or None if each trip is a person who is in no other file."""
        names_people = self._store.people is not None
        if self._people.max() + 1 == len(self._people):
            return Support(names_people) if names_people or self._keep_people else None
        number_of: dict[str, int] = {}

        def by_person() -> Iterator[tuple[CellSequences, NDArray]]:
            order = np.argsort(self._people, kind="stable")
            for numbers, visits, lengths in self._read_scratch(order, groups=self._people[order]):
                names, cell_of = self.spec.name_cells(visits, self._store.floors)
                cells = np.array([number_of.setdefault(name, len(number_of)) for name in names])
                yield CellSequences(cells[cell_of], lengths), self._people[numbers]

        counts = count_support(by_person())
        return Support(names_people, list(number_of), counts)

    def _tabulate(self, numbers: NDArray, visits: MeasuredVisits, lengths: NDArray) -> Visits:
        """Make the table of one part."""
        names, cell_of = self.spec.name_cells(visits, self._store.floors)
        self._cells.update(names)
        features = self.spec.features_of(visits)
        if self._clock and self.spec.daypart:
            features |= self._clock.dayparts(self._began(visits), self.spec.daypart)
        ids, cells = self._ids.take(numbers.repeat(lengths)), pa.array(names).take(cell_of)
        steps = np.arange(len(cell_of)) - (np.cumsum(lengths) - lengths).repeat(lengths)
        keys = {"track_id": ids, "step": steps, "cell": cells}
        person = {PERSON: self._people[numbers].repeat(lengths)} if self._keep_people else {}
        table = pa.table(keys | features | person)
        paths = visits.paths.copy() if visits.paths.size else None
        return Visits(table, self._saved_spec, self.tally, paths, self._support)

    def _began(self, visits: MeasuredVisits) -> NDArray:
        """Return the millisecond at which each visit began."""
        return self._store.began[visits.track] + 1000 * visits.span[:, 0]


def _original_ids(names: Sequence[str], tracks: NDArray) -> list[str]:
    """Return each trip's id in the input. A track's later trips are `id#2`, `id#3` and so on."""
    ids, taken, number = [], set(names), 1
    for i, track in enumerate(tracks):
        name, is_later = names[track], i > 0 and track == tracks[i - 1]
        number = number if is_later else 1
        while is_later and name in taken:
            number += 1
            name = f"{names[track]}#{number}"
        ids.append(name)
    return ids


def _hash_trips(first: NDArray, columns: Sequence[NDArray]) -> NDArray[np.uint64]:
    """Return a repeatable hash of each trip's `columns`. `first` marks where the trips begin."""
    starts = np.flatnonzero(first)
    hashes = (np.arange(len(first)) - starts[np.cumsum(first) - 1]).astype(np.uint64)
    for column in columns:
        integers = column if column.dtype.kind == "i" else (1000 * column).round()
        hashes = _splitmix64(hashes + integers.astype(np.int64).view(np.uint64))
    return np.add.reduceat(hashes, starts)


def _splitmix64(bits: NDArray) -> NDArray:
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
