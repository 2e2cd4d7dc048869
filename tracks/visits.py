"""The table that an owner hands over, with what is known about its making."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from ..progress import log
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
    "excluded": "a tag that --exclude names",
    "outside_period": "outside the period",
    "parked": "parked",
    "after_end_zone": "on the way back from an end zone",
}
ASKED_FOR = ("excluded", "outside_period", "parked", "after_end_zone")
WORRYING = 0.2  # the share of fixes lost to one cause


def list_causes(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} {CAUSES[cause]}" for cause, count in dropped.items() if count)


def log_tally(fixes: int, dropped: Mapping[str, int], splits: int = 0) -> None:
    for cause, count in dropped.items():
        say = log.warning if count > WORRYING * fixes and cause not in ASKED_FOR else log.info
        say(f"Left out {count:,} of the fixes: {CAUSES[cause]}.")
    if splits:
        log.info(f"Splits at a gap, a jump, an excursion or a trip's end: {splits:,}.")


class Tally(Settings):
    """Every fix that was read is used, or dropped for one cause."""

    fixes: int
    dropped: dict[str, int]
    splits: int
    """How often a track was cut, at a gap, a jump, an excursion or a trip's end."""
    parked_seconds: float = Field(default=0, exclude_if=lambda seconds: not seconds)

    def tell(self, visits: int, cells: int, tracks: int) -> None:
        """Log what summarising made of the fixes."""
        log.info(
            f"{self.fixes:,} fixes gave {visits:,} visits to {cells:,} cells, in {tracks:,} tracks."
        )
        log_tally(self.fixes, self.dropped, self.splits)
        if self.parked_seconds:
            log.info(f"Tags were parked for {self.parked_seconds / 3600:,.1f} hours in all.")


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
        tally = Tally(
            fixes=sum(tally.fixes for tally in tallies),
            dropped=sum((Counter(tally.dropped) for tally in tallies), Counter[str]()),
            splits=sum(tally.splits for tally in tallies),
            parked_seconds=sum(tally.parked_seconds for tally in tallies),
        )
        return cls(table, parts[0].recipe, tally)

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
