"""The table that an owner hands over, with what is known about its making."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..settings import Settings
from .recipe import Recipe

KEYS = ("track_id", "step", "cell")

CAUSES = {
    "no_position": "empty or unreadable position",
    "no_time": "empty or unreadable time",
    "no_id": "empty id",
    "no_lock": "at (0, 0): the receiver had no lock",
    "not_on_earth": "impossible latitude or longitude",
    "outside_window": "outside the window",
    "same_time": "merged with a fix of the same time",
    "impossible_speed": "a jump at impossible speed",
    "lone_fix": "a track, or a piece of one, of a single fix",
}


class Tally(Settings):
    """Every fix that was read is used, or dropped for one cause."""

    fixes: int
    dropped: dict[str, int]
    splits: int
    """How often a track was cut, at a gap, a jump or an excursion."""


@dataclass(frozen=True)
class Visits:
    """Each track's rows are together and in order of step."""

    table: pa.Table
    recipe: Recipe | None = None
    tally: Tally | None = None
    paths: NDArray[np.float32] | None = field(default=None, repr=False)
    """(visits, points, 2) metres from the cell's corner. Only on request, and never saved."""

    @property
    def features(self) -> list[str]:
        return [name for name in self.table.column_names if name not in KEYS]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of visits of each track."""
        ids = self.table["track_id"].combine_chunks().dictionary_encode()
        return np.bincount(ids.indices.to_numpy())

    def feature_matrix(self, names: list[str]) -> NDArray[np.float64]:
        columns = [self.table[name].to_numpy() for name in names]
        return np.array(columns, dtype=np.float64).reshape(len(names), len(self.table)).T
