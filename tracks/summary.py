"""Raw tracks to a table of visits. They wait in a scratch file until their order is known."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..core.progress import report_progress
from .database import explain_scratch_errors, scratch_database
from .ingest.checks import check_times_advance
from .ingest.columns import PositionKind
from .ingest.load import load_fixes
from .options import SummaryOptions
from .pipeline import MeasuredVisits, VisitPipeline, name_cells
from .readers.base import Source
from .stages.segmentation import chosen_features, coarse_features
from .support import CellSequences, Support, count_support
from .visit_spec import VisitSpec, adapt_visit_spec, new_visit_spec
from .visits import PERSON, Visits

# The ids that tracks carry in a visits file.


def kept_ids(names: Sequence[str], tracks: NDArray) -> list[str]:
    """The owner's id for each piece of track. Pieces after the first are `id#2`, `id#3`."""
    ids, taken, number = [], set(names), 1
    for at, track in enumerate(tracks):
        name = names[track]
        if at == 0 or track != tracks[at - 1]:
            number = 1
        while at and track == tracks[at - 1] and name in taken:
            number += 1
            name = f"{names[track]}#{number}"
        ids.append(name)
    return ids


def fingerprints(first: NDArray, columns: Sequence[NDArray]) -> NDArray[np.uint64]:
    """A hash for each track, of `columns` of its own visits. `first` marks where tracks begin.

    Their order is repeatable, yet it tells no tag and no clock time.
    """
    starts = np.flatnonzero(first)
    digest = (np.arange(len(first)) - starts[np.cumsum(first) - 1]).astype(np.uint64)
    for column in columns:
        whole = column if column.dtype.kind == "i" else (1000 * column).round()
        digest = _mix(digest + whole.astype(np.int64).view(np.uint64))
    return np.add.reduceat(digest, starts)


def _mix(bits: NDArray) -> NDArray:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


AT_ONCE = 500_000  # visits


class Summary:
    """Every visit, measured. `parts` gives them as tables, whole tracks at a time."""

    def __init__(
        self, measuring: VisitPipeline, scratch: IO[bytes], settings: SummaryOptions
    ) -> None:
        self.recipe, self._store, self._scratch = measuring.recipe, measuring.store, scratch
        lengths, digests, self._cells = [], [], set[str]()
        for visits in measuring:
            fields = [(name, it.dtype, it.shape[1:]) for name, it in visits._asdict().items()]
            records = np.rec.fromarrays(visits, dtype=fields)
            with explain_scratch_errors():
                scratch.write(records.data)
                scratch.flush()
            lengths.append(np.diff(np.flatnonzero(visits.first), append=len(records)))
            shown = coarse_features(visits.measures, self._sizes(visits)).values()
            digests.append(fingerprints(visits.first, [visits.code, visits.floor, *shown]))
        self.tally, self._record, self._measuring = measuring.tally(), records.dtype, measuring
        self._lengths, (tracks, seconds) = np.concatenate(lengths), measuring.trips()
        if settings.keep_ids:
            self._order = np.arange(len(tracks))
            self._ids = pa.array(kept_ids(self._store.tracks, tracks))
        else:
            self._order = np.lexsort((seconds, np.concatenate(digests)))
            self._ids = pa.array(np.arange(len(tracks)))
        # Numbered as they first appear in the visits, so that a number tells nothing of a name.
        _, first, people = np.unique(
            measuring.people()[self._order], return_index=True, return_inverse=True
        )
        self._people, self._keep_people = (
            np.argsort(np.argsort(first))[people],
            settings.keep_people,
        )
        self._support = self._count_support()

    def parts(self) -> Iterator[Visits]:
        for numbers, visits, lengths in self._read(np.arange(len(self._order))):
            report_progress("Ordering", int(numbers[0]), len(self._order), "tracks")
            yield self._tabulate(visits, numbers, lengths)

    def whole(self) -> Visits:
        parts = [(part.table, part.paths) for part in self.parts()]
        tables, paths = zip(*parts, strict=True)
        shown = None if paths[0] is None else np.concatenate(paths)
        return Visits(pa.concat_tables(tables), self.recipe, self.tally, shown, self._support)

    def tell(self) -> None:
        """Once the parts have been read."""
        self.tally.tell(int(self._lengths.sum()), len(self._cells), len(self._lengths))
        self._measuring.warn()

    def _count_support(self) -> Support | None:
        """None if every track is another person's, who is in no other file."""
        names_people = self._store.people is not None
        if self._people.max() + 1 == len(self._people):
            return Support(names_people) if names_people or self._keep_people else None
        number_of: dict[str, int] = {}

        def by_person() -> Iterator[tuple[CellSequences, NDArray]]:
            order = np.argsort(self._people, kind="stable")
            for numbers, visits, lengths in self._read(order, together=self._people[order]):
                names, cell_of = name_cells(visits, self._store, self.recipe)
                cells = np.array([number_of.setdefault(name, len(number_of)) for name in names])
                yield CellSequences(cells[cell_of], lengths), self._people[numbers]

        counts = count_support(by_person())
        return Support(names_people, list(number_of), counts)

    def _read(
        self, numbers: NDArray, together: NDArray | None = None
    ) -> Iterator[tuple[NDArray, MeasuredVisits, NDArray]]:
        """The tracks with these numbers in the table, their visits and their lengths, in parts.

        Tracks with the same value in `together`, which is sorted, stay in one part.
        """
        size, ends = self._record.itemsize, np.cumsum(self._lengths)
        groups = np.cumsum(self._lengths[self._order[numbers]]) // AT_ONCE
        if together is not None:
            groups = groups[np.searchsorted(together, together)]
        for part in np.split(numbers, np.flatnonzero(np.diff(groups)) + 1):
            lengths, last = self._lengths[self._order[part]], ends[self._order[part]]
            spans = zip((size * lengths).tolist(), (size * (last - lengths)).tolist(), strict=True)
            stored = b"".join([os.pread(self._scratch.fileno(), *span) for span in spans])
            records = np.frombuffer(stored, self._record)
            yield (
                part,
                MeasuredVisits._make(records[name] for name in MeasuredVisits._fields),
                lengths,
            )

    def _tabulate(self, visits: MeasuredVisits, numbers: NDArray, lengths: NDArray) -> Visits:
        names, cell_of = name_cells(visits, self._store, self.recipe)
        self._cells.update(names)
        features = chosen_features(self.recipe.features, visits.measures, self._sizes(visits))
        if self._store.by_zone:
            features = {name: it for name, it in features.items() if name == "log_dwell"}
        keys = {
            "track_id": self._ids.take(numbers.repeat(lengths)),
            "step": np.arange(len(cell_of)) - (np.cumsum(lengths) - lengths).repeat(lengths),
            "cell": pa.array(names).take(cell_of),
        }
        person = {PERSON: self._people[numbers].repeat(lengths)} if self._keep_people else {}
        paths = visits.paths.copy() if visits.paths.size else None
        return Visits(
            pa.table(keys | features | person), self.recipe, self.tally, paths, self._support
        )

    def _sizes(self, visits: MeasuredVisits) -> NDArray:
        return self.recipe.places.corners_and_sizes(visits.code)[:, 2]


@contextmanager
def summarising(
    sources: Sequence[Source],
    settings: SummaryOptions,
    recipe: VisitSpec | None = None,
    *,
    with_paths: bool = False,
) -> Iterator[Summary]:
    """Follow `recipe`, or make one that suits the tracks. Afterwards, log what became of them."""
    wanted: PositionKind = "either" if recipe or settings.zones else "zones"
    with scratch_database() as database:
        store = load_fixes(database, sources, settings, "coordinates" if settings.cell else wanted)
        check_times_advance(store)
        recipe = (
            adapt_visit_spec(recipe, store, settings) if recipe else new_visit_spec(store, settings)
        )
        with TemporaryFile() as scratch:  # it has no name, so it cannot outlive the process
            measuring = VisitPipeline(store, recipe, with_paths)
            yield (summary := Summary(measuring, scratch, settings))
    summary.tell()


def summarise_tracks(
    sources: Sequence[Source],
    settings: SummaryOptions,
    recipe: VisitSpec | None = None,
    *,
    with_paths: bool = False,
) -> Visits:
    with summarising(sources, settings, recipe, with_paths=with_paths) as summary:
        return summary.whole()
