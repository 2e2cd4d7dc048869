"""The table that an owner hands over, with what is known about its making."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .recipe import Recipe
from .tally import Tally

KEYS = ("track_id", "step", "cell")


@dataclass(frozen=True)
class Visits:
    """Each track's rows are together and in order of step."""

    table: pa.Table
    recipe: Recipe | None = None
    tally: Tally | None = None
    paths: NDArray[np.float32] | None = field(default=None, repr=False)
    """(visits, points, 2) metres from the cell's corner. Only on request, and never saved."""

    @classmethod
    def joined(cls, parts: Sequence["Visits"]) -> "Visits":
        lengths = np.concatenate([part.lengths for part in parts])
        tables = [part.table.drop_columns("track_id") for part in parts]
        if len({table["cell"].type for table in tables}) > 1:
            tables = [table.set_column(1, "cell", table["cell"].cast("string")) for table in tables]
        table = pa.concat_tables(tables, promote_options="permissive")
        table = table.add_column(0, "track_id", [np.repeat(np.arange(len(lengths)), lengths)])
        tallies = [part.tally for part in parts if part.tally]
        if len(tallies) < len(parts):
            return cls(table)
        return cls(table, parts[0].recipe, Tally.total(tallies))

    @property
    def features(self) -> list[str]:
        return [name for name in self.table.column_names if name not in KEYS]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of visits of each track."""
        ids = self.table["track_id"].combine_chunks().dictionary_encode()
        return np.bincount(ids.indices.to_numpy())

    @property
    def tracks(self) -> NDArray[np.int64]:
        """Each visit's track, from 0."""
        lengths = self.lengths
        return np.repeat(np.arange(len(lengths)), lengths)

    def numbered_cells(self) -> tuple[pa.Array, NDArray[np.int32]]:
        """The distinct cells in ascending order, and each visit's place among them."""
        cells = self.table["cell"].unique().sort()
        return cells, pc.index_in(self.table["cell"], cells).to_numpy()

    def feature_matrix(self, names: Sequence[str]) -> NDArray[np.float64]:
        columns = [self.table[name].to_numpy() for name in names]
        return np.array(columns, dtype=np.float64).reshape(len(names), len(self.table)).T
