"""`Visits`: a table of visits in memory, with what is known about how it was made.

The table has the columns `track_id`, `step` and `cell`, then any features, and perhaps `person`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..algorithms.cells import Cell
from ..algorithms.privacy.gate import Gate, PeopleCounts, VisitSource
from .stages.tally import Tally
from .support import CellSequences, Support
from .visit_spec import VisitSpec

KEYS = ("track_id", "step", "cell")
PERSON = "person"


@dataclass(frozen=True)
class Visits:
    """A table of visits, in which each track's rows are together and in order of step."""

    table: pa.Table
    spec: VisitSpec | None = None
    """How the visits were made. It and `tally` are None for a CSV file or a user's own table."""
    tally: Tally | None = None
    paths: NDArray[np.float32] | None = field(default=None, repr=False)
    """(visits, points, 2) metres from the cell's corner. Made on request, and never saved."""
    support: Support | None = None
    """How many people took each route, if a person may have several tracks."""
    files: tuple[VisitSource, ...] = field(default=(), repr=False)
    """Whose the rows of each file are, if several files or several rows were joined."""
    noise: float = 0
    """For a private release's synthetic tracks, which have no `tally`: a count's deviation."""
    track_order: pa.Array | None = field(default=None, repr=False)
    """The tracks' ids with each person's in order of time, if the table has another order."""

    @classmethod
    def joined(cls, parts: Sequence["Visits"]) -> "Visits":
        """Concatenate several files' visits, and number their tracks afresh."""
        lengths = np.concatenate([part.lengths for part in parts])
        # The user's own labels name one person in every file, unlike the numbers of `summarise`.
        is_linked = all(PERSON in part.table.column_names and not part.support for part in parts)
        labels = ["cell", PERSON] if is_linked else ["cell"]
        tables = [part.table.select(["step", *labels, *part.features]) for part in parts]
        for i, name in enumerate(labels, start=1):
            if len({table[name].type for table in tables}) > 1:
                tables = [table.set_column(i, name, table[name].cast("string")) for table in tables]
        files = () if is_linked else tuple(it for part in parts for it in part.gate(1).sources)
        table = pa.concat_tables(tables, promote_options="permissive")
        table = table.add_column(0, "track_id", [np.repeat(np.arange(len(lengths)), lengths)])
        order = None
        if is_linked:  # The files are taken to be in order of time.
            offsets = np.cumsum([0, *(len(part.lengths) for part in parts[:-1])])
            ids = [part.tracks[part.by_person()[1]] for part in parts]
            order = pa.array(np.concatenate([*map(np.add, ids, offsets)])).unique()
        tallies = [part.tally for part in parts if part.tally]
        spec = parts[0].spec if all(part.spec for part in parts) else None
        tally = Tally.total(tallies) if len(tallies) == len(parts) else None
        noise = math.hypot(*(part.noise for part in parts))
        return cls(table, spec, tally, files=files, noise=noise, track_order=order)

    @classmethod
    def of_files(cls, parts: Sequence["Visits"]) -> "Visits":
        """Join the visits of several files. Those of one file keep their own track ids."""
        return parts[0] if len(parts) == 1 else cls.joined(parts)

    @property
    def features(self) -> list[str]:
        """The names of the feature columns."""
        return [name for name in self.table.column_names if name not in (*KEYS, PERSON)]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """(tracks,) each track's number of visits."""
        return np.bincount(number_labels(self.table["track_id"]))

    @property
    def tracks(self) -> NDArray[np.int64]:
        """(visits,) the number of each visit's track, from 0."""
        return number_labels(self.table["track_id"]).astype(np.int64)

    def feature_matrix(self, names: Sequence[str]) -> NDArray[np.float64]:
        """Return the (visits, features) values of the named columns."""
        columns = [self.table[name].to_numpy() for name in names]
        return np.array(columns, dtype=np.float64).reshape(len(names), len(self.table)).T

    def numbered_cells(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """Return the distinct cells in ascending order, and each visit's index among them."""
        cells = self.table["cell"].unique().sort()
        return cells, pc.index_in(self.table["cell"], cells).to_numpy()

    def cells_and_tracks(self) -> tuple[list[Cell], CellSequences]:
        """Return the distinct cells, and the tracks as sequences of indices among them."""
        names, numbers = self.numbered_cells()
        return names.to_pylist(), CellSequences(numbers, self.lengths)

    def by_person(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each visit's person, and the rows in order of person and then of time.

        Without a `person` column, each track is a person of its own.
        """
        tracks = ranks = self.tracks
        if PERSON not in self.table.column_names:
            return tracks, np.arange(len(tracks))
        people = number_labels(self.table[PERSON])[np.searchsorted(tracks, tracks)]
        if self.track_order is not None:
            ranks = pc.index_in(self.table["track_id"], self.track_order).to_numpy()
        return people.astype(np.int64), np.lexsort((ranks, people))

    def gate(self, min_tracks: int) -> Gate:
        """Return the gate that hides whatever fewer than `min_tracks` people support."""
        return Gate.of(self.files or (self._source(),), min_tracks)

    def _source(self) -> VisitSource:
        """Say whose the rows are: by the person column, the support record, or else the ids."""
        table, support = self.table, self.support
        if PERSON in table.column_names:
            people = PeopleCounts(number_labels(table[PERSON]))
            return VisitSource(len(table), people, not support or support.names_people)
        if support:
            people = PeopleCounts(self.tracks, support.bounds(*self.cells_and_tracks()))
            return VisitSource(len(table), people, support.names_people)
        ids = table["track_id"]
        is_text = ids.type in (pa.string(), pa.large_string())
        if is_text and self.spec and not self.spec.trips:
            ids = pc.replace_substring_regex(ids, r"#\d+$", "")  # `a` and `a#2` are one person.
        return VisitSource(len(table), PeopleCounts(number_labels(ids)))


def number_labels(labels: pa.ChunkedArray) -> NDArray[np.int32]:
    """Number the labels from 0, in order of first appearance."""
    return labels.combine_chunks().dictionary_encode().indices.to_numpy()
