"""The table that an owner hands over, with what is known about its making."""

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
    """Each track's rows are together and in order of step."""

    table: pa.Table
    spec: VisitSpec | None = None
    tally: Tally | None = None
    paths: NDArray[np.float32] | None = field(default=None, repr=False)
    """(visits, points, 2) metres from the cell's corner. Only on request, and never saved."""
    support: Support | None = None
    files: tuple[VisitSource, ...] = field(default=(), repr=False)
    """Whose the rows of each file are, if several were joined."""

    @classmethod
    def joined(cls, parts: Sequence["Visits"]) -> "Visits":
        lengths = np.concatenate([part.lengths for part in parts])
        # The user's own labels name one person in every file, unlike the numbers of `summarise`.
        is_linked = all(PERSON in it.table.column_names and not it.support for it in parts)
        labels = ["cell", PERSON] if is_linked else ["cell"]
        tables = [part.table.select(["step", *labels, *part.features]) for part in parts]
        for at, name in enumerate(labels, start=1):
            if len({table[name].type for table in tables}) > 1:
                tables = [it.set_column(at, name, it[name].cast("string")) for it in tables]
        files = () if is_linked else tuple(part._source() for part in parts)
        table = pa.concat_tables(tables, promote_options="permissive")
        table = table.add_column(0, "track_id", [np.repeat(np.arange(len(lengths)), lengths)])
        tallies = [part.tally for part in parts if part.tally]
        if len(tallies) < len(parts):
            return cls(table, files=files)
        return cls(table, parts[0].spec, Tally.total(tallies), files=files)

    @property
    def features(self) -> list[str]:
        return [name for name in self.table.column_names if name not in (*KEYS, PERSON)]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of visits of each track."""
        return np.bincount(_numbered(self.table["track_id"]))

    @property
    def tracks(self) -> NDArray[np.int64]:
        """Each visit's track, from 0."""
        lengths = self.lengths
        return np.repeat(np.arange(len(lengths)), lengths)

    def numbered_cells(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """The distinct cells in ascending order, and each visit's place among them."""
        cells = self.table["cell"].unique().sort()
        return cells, pc.index_in(self.table["cell"], cells).to_numpy()

    def cells_and_tracks(self) -> tuple[list[Cell], CellSequences]:
        names, numbers = self.numbered_cells()
        return names.to_pylist(), CellSequences(numbers, self.lengths)

    def gate(self, fewest: int) -> Gate:
        """What may be shown of these visits, if anything shown needs `fewest` people."""
        return Gate.of(self.files or (self._source(),), fewest)

    def _source(self) -> VisitSource:
        table, support = self.table, self.support
        if PERSON in table.column_names:
            people = PeopleCounts(_numbered(table[PERSON]))
            return VisitSource(len(table), people, not support or support.names_people)
        if support:
            people = PeopleCounts(self.tracks, support.bounds(*self.cells_and_tracks()))
            return VisitSource(len(table), people, support.names_people)
        ids = table["track_id"]
        is_text = ids.type in (pa.string(), pa.large_string())
        if is_text and self.spec and not self.spec.trips:
            ids = pc.replace_substring_regex(ids, r"#\d+$", "")  # the pieces of one kept id
        return VisitSource(len(table), PeopleCounts(_numbered(ids)))

    def feature_matrix(self, names: Sequence[str]) -> NDArray[np.float64]:
        columns = [self.table[name].to_numpy() for name in names]
        return np.array(columns, dtype=np.float64).reshape(len(names), len(self.table)).T


def _numbered(labels: pa.ChunkedArray) -> NDArray[np.int32]:
    """In order of first appearance."""
    return labels.combine_chunks().dictionary_encode().indices.to_numpy()
