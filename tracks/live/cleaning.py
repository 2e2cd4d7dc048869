"""The live stages that put fixes in order, clean them, and drop those of parked tags.

Each runs the batch code on the rows that it held back and the new ones, and passes on what no
later fix can change. Rows that are held only as context have 0 in `Pieces.rows`.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ..geometry.window import Box
from ..ingest.fixes import Fixes, concatenate_fixes
from ..stages.calibration import Cleaning
from ..stages.cleaning import LONGEST_SPIKE, is_inside, keep_inside, split_tracks
from ..stages.lost_time import OUTSIDE
from ..stages.parking import NUDGE, MarkParking
from ..stages.sightings import FLICKER, one_per_time, split_sightings
from ..stages.stage import Pieces
from .state import HeldRows, LiveState, as_pieces, is_first, is_last, last_of, no_fixes, where

MAX_UNSETTLED = 100  # fixes of a track that never stops jumping or flickering
PARKING_DELAY, PARKING_CONTEXT = 1.25, 1.5  # times `idle`: how long a fix waits, and is kept


class Reorder:
    """Holds each fix until its track's watermark passes it, and then passes it on in order."""

    def __init__(self, state: LiveState) -> None:
        self._waiting, self._passed_until = no_fixes(), state.per_track(-np.inf)

    def step(self, state: LiveState, fixes: Fixes) -> Fixes:
        is_late = fixes.time <= self._passed_until[fixes.track]
        state.dropped["late"] += int(is_late.sum())
        fixes = concatenate_fixes([self._waiting, fixes.select(~is_late)])
        is_due = (fixes.time <= state.watermark[fixes.track]) | state.ending[fixes.track]
        self._waiting, due = fixes.select(np.flatnonzero(~is_due)), fixes.select(is_due)
        due = due.select(np.lexsort((due.time, due.track)))
        lasts = is_last(due.track)
        self._passed_until[due.track[lasts]] = due.time[lasts]
        return due

    def move(self, slot: int, target: int) -> None:
        """Let the track in `slot` go on in the slot `target`."""
        self._waiting.track[self._waiting.track == slot] = target
        self._passed_until[target] = self._passed_until[slot]


class SinceStart:
    """Counts time from each track's first fix, as the stages of a file do."""

    def step(self, state: LiveState, fixes: Fixes) -> Pieces:
        milliseconds = np.round(1000 * fixes.time)
        np.minimum.at(state.began.values, fixes.track, milliseconds)
        return as_pieces(fixes._replace(time=(milliseconds - state.began[fixes.track]) / 1000))


class LiveWindow:
    """Applies `keep_inside`, and marks as `OUTSIDE` each fix that ends a long excursion."""

    def __init__(self, state: LiveState, window: Box, max_gap: float) -> None:
        self._window, self._max_gap, self._held = window, max_gap, HeldRows(state)

    def step(self, state: LiveState, new: Pieces) -> Pieces:
        rows = self._held.resume(new, state.ending)
        track, inside = rows.fixes.track, is_inside(rows.fixes, self._window)
        state.dropped["outside_window"] -= len(track) - len(new.begins)  # They were counted.
        # Of an excursion that goes on, only the first fix and the last matter.
        is_away = np.arange(len(track)) > last_of(first := is_first(track), inside)
        is_edge = first | np.roll(inside, 1) | is_last(track)
        self._held.hold(where(rows, is_away & is_edge & ~state.ending[track]))
        fixes, away = keep_inside(rows.fixes, self._window, state.dropped)
        return as_pieces(fixes)._replace(lost=(OUTSIDE * (away > self._max_gap)).astype(np.int8))


class LiveSplit:
    """Applies `split_tracks` or `split_sightings`, up to each track's last settled fix.

    A fix is settled unless a jump or a change of zone shortly before it may yet prove to be a spike
    or flicker. The last two settled fixes are held as well, since the next ones go on from them.
    """

    def __init__(
        self, state: LiveState, cleaning: Cleaning, *, by_zone: bool, may_be_parked: bool
    ) -> None:
        self._cleaning, self._by_zone, self._may_be_parked = cleaning, by_zone, may_be_parked
        self._held, self._done_until = HeldRows(state), state.per_track(-np.inf)

    def step(self, state: LiveState, new: Pieces) -> Pieces:
        rows = self._held.resume(new, state.ending)
        if not len(rows.begins):
            return rows
        if self._by_zone:
            rows = where(rows, is_kept := one_per_time(rows.fixes))
            state.dropped["same_time"] += int(np.count_nonzero(~is_kept))
        track, index = rows.fixes.track, np.arange(len(rows.begins))
        is_open, first = ~state.ending[track], is_first(track)
        settled = last_of(first, ~is_open | ~self._is_unsettled(rows.fixes, first))
        settled = np.maximum(settled, last_of(first) - MAX_UNSETTLED)
        self._held.hold(where(rows, is_open & (index >= settled - 1)))
        anchors = rows.fixes.select(np.flatnonzero(is_open & (index == settled)))

        rows = where(rows, index <= settled)
        n_unused = np.count_nonzero(rows.fixes.time > self._done_until[rows.fixes.track])
        pieces, n_spikes = self._split(rows)
        track, time, is_row = pieces.fixes.track, pieces.fixes.time, pieces.rows > 0
        is_new = time > self._done_until[track]
        n_unused -= np.count_nonzero(is_new & is_row) + n_spikes
        # The last settled fix is missing if it begins a piece, since it is lone so far.
        is_passed = self._last_times(state, pieces)[anchors.track] == anchors.time
        just_before = np.nextafter(anchors.time, -np.inf)
        done = np.where(is_passed, anchors.time, just_before)
        done = np.maximum(done, self._done_until[anchors.track])
        self._done_until[anchors.track] = done
        state.dropped["impossible_speed"] += n_spikes
        state.dropped["lone_fix"] += int(n_unused - np.count_nonzero(done < anchors.time))
        # A row of zones has no end yet if it is the last so far.
        follows_anchor = ~state.ending[track] & (np.roll(time, 1) == self._done_until[track])
        return where(pieces, is_new & (is_row | ~follows_anchor))

    def _is_unsettled(self, fixes: Fixes, first: NDArray) -> NDArray[np.bool_]:
        cleaning, index = self._cleaning, np.arange(len(first))
        if self._by_zone:
            is_suspect = np.diff(fixes.floor, prepend=0) != 0
            is_suspect &= cleaning.interval < FLICKER
        else:
            seconds, dx, dy = (np.diff(axis, prepend=0) for axis in (fixes.time, fixes.x, fixes.y))
            is_suspect = np.hypot(dx, dy) > cleaning.noise_margin + cleaning.spike_speed * seconds
        latest = np.maximum.accumulate(np.where(is_suspect | first, index, 0))
        if self._by_zone:
            return ~first[latest] & (fixes.time - fixes.time[latest] <= FLICKER)
        return ~first[latest] & (index - latest < LONGEST_SPIKE)

    def _split(self, rows: Pieces) -> tuple[Pieces, int]:
        """Return the pieces as if each track ended here, and the number of spikes dropped."""
        dropped = Counter[str]()
        if self._by_zone:
            return split_sightings(rows.fixes, self._cleaning, dropped, self._may_be_parked), 0
        away = np.where(rows.lost == OUTSIDE, np.inf, 0).astype(np.float32)
        pieces = split_tracks(rows.fixes, away, self._cleaning, dropped)
        return pieces, dropped["impossible_speed"]

    def _last_times(self, state: LiveState, pieces: Pieces) -> NDArray:
        """Return (slots,) the time of each track's last row."""
        times, fixes = np.full(state.n_slots, -np.inf), pieces.fixes.select(pieces.rows > 0)
        np.maximum.at(times, fixes.track, fixes.time)
        return times


class LiveParking:
    """Applies `MarkParking` to each tag's latest minutes, and drops the parked fixes.

    Fixes wait for as long as the tag stays near them, until that has lasted long enough to tell.
    """

    def __init__(self, state: LiveState, idle: float, radius: float, cleaning: Cleaning) -> None:
        self._mark = MarkParking(idle, radius, cleaning, is_exact=False, is_excerpt=True)
        self._held = HeldRows(state)

    def step(self, state: LiveState, new: Pieces) -> Pieces:
        rows = self._held.resume(new, state.ending)
        if not len(rows.begins):
            return rows
        fixes, idle = rows.fixes, self._mark.idle
        first, is_open = is_first(fixes.track), ~state.ending[fixes.track]
        newest = last_of(first)
        age = fixes.time[newest] - fixes.time
        metres = np.hypot(fixes.x - fixes.x[newest], fixes.y - fixes.y[newest])
        is_behind = (metres > (NUDGE + 1) * self._mark.radius) | (age > PARKING_DELAY * idle)
        is_behind |= np.roll(rows.begins, -1) & ~is_last(fixes.track)
        is_ready = ~is_open | (np.arange(len(age)) <= last_of(first, is_behind))
        context = rows._replace(rows=rows.rows * ~is_ready)
        self._held.hold(where(context, is_open & (age <= PARKING_CONTEXT * idle)))

        marked = self._mark.step(state, rows._replace(begins=rows.begins | first))
        marked.begins[first] = rows.begins[first]
        rows = where(marked, is_ready & (rows.rows > 0))
        track, lasts = rows.fixes.track, is_last(rows.fixes.track)
        follows_parking = np.where(is_first(track), state.parked[track], np.roll(rows.parked, 1))
        state.parked[track[lasts]] = rows.parked[lasts]
        state.ending.values |= state.parked.values  # The trip is over, though the tag goes on.
        state.dropped["parked"] += int(rows.parked.sum())
        return where(rows._replace(begins=rows.begins | follows_parking), ~rows.parked)
