"""What the live stages keep for each track, from one batch to the next.

A live track has a *slot*: a small number, which is its `Fixes.track` and indexes these arrays. The
slot of a track that has ended is given to a later one, so memory follows the tracks that are live.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..ingest.fixes import Fixes, concatenate_fixes
from ..stages.lost_time import LostTime
from ..stages.stage import Pieces, StreamState


class PerTrack:
    """An array with a row for each slot. A new track's row is `initial`."""

    def __init__(self, initial: ArrayLike) -> None:
        self.initial = np.asarray(initial)
        self.values = np.empty((0, *self.initial.shape), self.initial.dtype)

    def __getitem__(self, slots: Any) -> Any:
        return self.values[slots]

    def __setitem__(self, slots: Any, values: ArrayLike) -> None:
        self.values[slots] = values


class LiveState(StreamState):
    """What the stages of a live stream share. Before each batch, the stream sets the first two."""

    def __init__(self, still_radius: float) -> None:
        super().__init__(LostTime(0, has_window=False))
        self._arrays: list[PerTrack] = []
        self.ending = self.per_track(False)
        """Whether no fix follows this batch in the track's trip, so that nothing is held back."""
        self.watermark = self.per_track(-np.inf)
        """The time up to which all the track's fixes are taken to have arrived."""
        self.began = self.per_track(np.inf)
        """The time of the track's first fix, in milliseconds."""
        self.scope = self.per_track(0)
        """A number for the track's recording and person. Only those with the same are joined."""
        self.parked = self.per_track(False)
        self.radius = self.per_track(float(still_radius))
        """The radius of the track's clusters in smoothing."""
        self.joins: list[tuple[int, int]] = []
        """This batch's joins: the slot of a new track, and that of the track which it continues."""

    @property
    def n_slots(self) -> int:
        return len(self.ending.values)

    def per_track(self, initial: ArrayLike) -> PerTrack:
        """Make an array that `grow` and `reset` look after. Call it before there is any slot."""
        self._arrays.append(array := PerTrack(initial))
        return array

    def grow(self, more: int) -> None:
        """Add some slots."""
        for array in self._arrays:
            rows = np.broadcast_to(array.initial, (more, *array.initial.shape))
            array.values = np.concatenate([array.values, rows])

    def reset(self, slots: NDArray) -> None:
        """Forget the tracks in these slots."""
        for array in self._arrays:
            array[slots] = array.initial


class HeldRows:
    """The rows that a stage holds back for each track.

    Rows are appended to one buffer, which is compacted when it is full. So a batch costs time for
    the tracks in it, and none for the others.
    """

    def __init__(self, state: LiveState) -> None:
        self._buffer, self._used = as_pieces(no_fixes()), 0
        self._start, self.count = state.per_track(0), state.per_track(0)

    def resume(self, new: Pieces, ending: PerTrack) -> Pieces:
        """Return the `new` rows, each track's after those that were held, and those that end."""
        wanted = ending.values.copy()
        wanted[new.fixes.track] = True
        return _merged(self._take(np.flatnonzero(wanted)), new)

    def hold(self, rows: Pieces) -> None:
        """Keep rows, which are sorted by track, of tracks that `resume` has just returned."""
        if self._used + len(rows.begins) > len(self._buffer.begins):
            rows = _merged(self._take(np.flatnonzero(self.count.values)), rows)
            self._buffer, self._used = rows.select(np.zeros(4 * len(rows.begins), int)), 0
        span = slice(self._used, self._used + len(rows.begins))
        for stored, column in zip(_columns(self._buffer), _columns(rows), strict=True):
            stored[span] = column
        firsts = np.flatnonzero(is_first(track := rows.fixes.track))
        self._start[track[firsts]] = self._used + firsts
        self.count[track[firsts]] = np.diff(firsts, append=len(track))
        self._used = span.stop

    def _take(self, slots: NDArray) -> Pieces:
        counts = self.count[slots]
        offsets = np.repeat(self._start[slots] - (np.cumsum(counts) - counts), counts)
        self.count[slots] = 0
        return self._buffer.select(offsets + np.arange(len(offsets)))


def no_fixes() -> Fixes:
    return Fixes(
        np.zeros(0, np.int32), np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0, np.int32)
    )


def as_pieces(fixes: Fixes) -> Pieces:
    """Return the fixes as rows that begin no piece."""
    size = len(fixes.time)
    begins, parked = np.zeros(size, bool), np.zeros(size, bool)
    return Pieces(fixes, begins, np.zeros(size, np.int8), np.ones(size, np.int8), parked)


def _merged(earlier: Pieces, later: Pieces) -> Pieces:
    """Return the rows of both by track, with each track's `earlier` rows first."""
    fixes = concatenate_fixes([earlier.fixes, later.fixes])
    columns: list[NDArray] = [*map(np.concatenate, zip(earlier[1:], later[1:], strict=True))]
    both = Pieces(fixes, *columns)
    return both.select(np.argsort(fixes.track, kind="stable"))


def where(rows: Pieces, mask: NDArray[np.bool_]) -> Pieces:
    """Return a copy of the rows under the mask. With so many columns, indices are faster."""
    return rows.select(np.flatnonzero(mask))


def is_first(track: NDArray) -> NDArray[np.bool_]:
    """Return whether each row is the first of its track."""
    first = np.ones(len(track), bool)
    first[1:] = track[1:] != track[:-1]
    return first


def is_last(track: NDArray) -> NDArray[np.bool_]:
    """Return whether each row is the last of its track."""
    return is_first(track[::-1])[::-1]


def last_of(begins: NDArray[np.bool_], mask: NDArray[np.bool_] | None = None) -> NDArray:
    """Return for each row the last row of its group, or the last that is under `mask`.

    A group starts where `begins` is true. Where none is under the mask, the result is -1.
    """
    if not len(begins):
        return np.zeros(0, int)
    rows, firsts = np.arange(len(begins)), np.flatnonzero(begins)
    lasts = np.maximum.reduceat(rows if mask is None else np.where(mask, rows, -1), firsts)
    return lasts.repeat(np.diff(firsts, append=len(begins)))


def _columns(rows: Pieces) -> tuple[NDArray, ...]:
    return *rows.fixes[:5], *rows[1:]
