"""The interface of a track stage, `step(state, fixes)`, and the data that stages pass on.

Fixes arrive in batches, sorted by track and time. Each batch goes through a list of stages, and
what one stage returns is the input of the next: `Fixes` become `Pieces`, and those become
`MeasuredVisits`. No stage reads a file or needs to know the length of a track, so the batches may
come from a stream.

To add a stage, write a class with a `step` method and list it in `pipeline.visit_stages`.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..ingest.fixes import Fixes
from .lost_time import LostTime

InputT = TypeVar("InputT", contravariant=True)
OutputT = TypeVar("OutputT", covariant=True)


@dataclass
class StreamState:
    """What the stages of one stream keep from one batch to the next."""

    lost_time: LostTime
    """The seconds so far that are in no visit."""
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of fixes dropped so far, by cause. `tally.CAUSES` lists the causes."""
    track_continues: bool = False
    """Whether the current batch's last track goes on in the next batch. The caller sets it."""
    held_back: list[Fixes] = field(default_factory=list)
    """The end of that track, which is processed again together with the next batch."""
    has_reached_end_zone: bool = False


class Stage(Protocol[InputT, OutputT]):
    """One step on the way from fixes to visits.

    Each stream has its own stage objects, so one may keep in itself what no other stage needs.
    """

    def step(self, state: StreamState, fixes: InputT, /) -> OutputT | None:
        """Process one batch, and return the next stage's input, or None if nothing is left.

        A stage may overwrite the arrays that it is given. It counts in `state` what it drops.
        """


class Pieces(NamedTuple):
    """Cleaned fixes, divided into pieces: the unbroken parts of a track. Each array is (fixes,)."""

    fixes: Fixes
    begins: NDArray[np.bool_]
    """Whether the fix is the first of a piece."""
    lost: NDArray[np.int8]
    """Why the time since the previous fix is in no visit, such as `lost_time.GAP`, or else 0."""
    rows: NDArray[np.int8]
    """1 for a row of the input, and 0 for a fix that was added to mark where a row ends."""
    parked: NDArray[np.bool_]
    """Whether the tag is parked, so that the fix belongs to no trip."""

    def select(self, index: NDArray | slice) -> "Pieces":
        return Pieces._make([self.fixes.select(index), *(column[index] for column in self[1:])])

    def trip_begins(self) -> NDArray[np.bool_]:
        """Return whether each fix starts a trip: it starts a piece, or follows parking."""
        return (self.begins | np.roll(self.parked, 1)) & ~self.parked


def piece_edges(begins: NDArray) -> NDArray[np.int64]:
    """Return (pieces + 1,) the index of each piece's first fix, and then the number of fixes."""
    return np.append(np.flatnonzero(begins), len(begins))


class MeasuredVisits(NamedTuple):
    """The visits of whole trips, with exact measurements. Each array has a row per visit."""

    track: NDArray
    first: NDArray
    """Whether the visit is the first of a trip."""
    code: NDArray
    """The cell's code in the grid or the zones, or -1 if the input names its zones."""
    floor: NDArray
    """The number of the floor, or of the zone if the input names its zones."""
    measures: NDArray
    """(visits, 8), with the columns that `segmentation.py` names."""
    paths: NDArray
    """(visits, points, 2) metres from the cell's corner. There are points only on request."""
    person: NDArray
    """The person whom the visit's own fixes name, or -1."""
    rows: NDArray
    """The number of input rows in the visit."""
    span: NDArray
    """(visits, 2) when it began and ended, in seconds since its track began."""

    def select(self, index: NDArray) -> "MeasuredVisits":
        return MeasuredVisits._make(column[index] for column in self)
