"""The live stages that smooth clean trips and cut them into visits.

A visit is passed on as soon as the next has begun for certain. The one that is going on is kept as
its running measures, so a long visit needs no more memory than a short one.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...algorithms.cells import match_cells
from ..ingest.fixes import Fixes
from ..stages.calibration import SMOOTHING_SECONDS
from ..stages.lost_time import GAP
from ..stages.segmentation import N_MEASURES, SECONDS, CutIntoVisits, zone_visits
from ..stages.sightings import constant_runs
from ..stages.smoothing import (
    APPROACH,
    MIN_FIXES,
    NO_CLUSTER,
    Smooth,
    average_pieces,
    redraw_pieces,
)
from ..stages.stage import MeasuredVisits, Pieces, piece_edges
from ..stages.trip_ends import DETOUR_SECONDS, DETOUR_VISITS
from .state import HeldRows, LiveState, is_first, is_last, last_of, where

MAX_UNDECIDED = 1000  # fixes within the margin of a border, after which they begin no visit
LONGEST_RETURN = 300.0  # seconds after the end zone, beyond which they are taken for a new trip


class MeasureNoise:
    """Gives a much noisier device a smoothing radius of its own, once its first fixes show that."""

    def __init__(self, state: LiveState, smooth: Smooth) -> None:
        self._smooth, self._count = smooth, state.per_track(0)
        self._sample = state.per_track(np.zeros((3, 2 * MIN_FIXES)))  # time, x and y

    def step(self, state: LiveState, pieces: Pieces) -> Pieces:
        track, size = pieces.fixes.track, 2 * MIN_FIXES
        position = self._count[track] + np.arange(len(track)) - np.searchsorted(track, track)
        np.add.at(self._count.values, track, 1)
        early = pieces.fixes.select(rows := np.flatnonzero(position < size))
        self._sample[early.track, :, position[rows]] = np.transpose([early.time, early.x, early.y])
        for slot in track[position == size - 1]:
            zeros = np.zeros(size, np.int32)
            sample = Fixes(zeros, *self._sample[slot], zeros)  # type: ignore[call-arg]
            # So small a sample can mislead, so each half must show the noise too.
            spans = slice(MIN_FIXES), slice(MIN_FIXES, None), slice(None)
            radii = (self._smooth.radius_for(sample.select(span)) for span in spans)
            if all(radius > state.radius.initial for radius in radii):
                state.radius[slot] = self._smooth.radius_for(sample)
            self._sample[slot] = 0
        return pieces


class LiveAverage:
    """Applies smoothing's moving average to each fix, once the fixes after it have come."""

    def __init__(self, state: LiveState) -> None:
        self._held = HeldRows(state)

    def step(self, state: LiveState, new: Pieces) -> Pieces:
        rows = self._held.resume(new, state.ending)
        track, time = rows.fixes.track, rows.fixes.time
        begins = rows.begins | is_first(track)
        last = last_of(begins)
        is_open = is_last(track)[last] & ~state.ending[track] & (state.radius[track] > 0)
        age = time[last] - time + 1e-5
        is_ready = ~is_open | (age > SMOOTHING_SECONDS)
        context = rows._replace(rows=rows.rows * ~is_ready)
        self._held.hold(where(context, is_open & (age < 2 * SMOOTHING_SECONDS + 1e-4)))
        path = time, rows.fixes.x, rows.fixes.y
        average_pieces(path, piece_edges(begins), state.radius[track[begins]])
        return where(rows, is_ready & (rows.rows > 0))


class LiveRedraw:
    """Applies `redraw_pieces`, which moves a fix once its cluster has ended."""

    def __init__(self, state: LiveState, speed: float) -> None:
        self._speed, self._held, self._cluster = speed, HeldRows(state), state.per_track(NO_CLUSTER)

    def step(self, state: LiveState, new: Pieces) -> Pieces:
        n_held = self._held.count.values.copy()
        rows = self._held.resume(new, state.ending)
        track, time, first = rows.fixes.track, rows.fixes.time, is_first(rows.fixes.track)
        edges = piece_edges(rows.begins | first)
        slots, sizes = track[edges[:-1]], np.diff(edges)
        seen, is_open = n_held[slots] * first[edges[:-1]], is_last(slots) & ~state.ending[slots]
        clusters = np.where(seen[:, None] > 0, self._cluster[slots], NO_CLUSTER)
        path, radii = (time, rows.fixes.x, rows.fixes.y), state.radius[slots]
        ends = redraw_pieces(path, edges, radii, self._speed, clusters, seen, is_open)
        self._cluster[slots[is_open]] = clusters[is_open]

        # The fixes in the middle of a long cluster all go to its mean, so only two are needed.
        index, approach = np.arange(len(track)), APPROACH * radii / self._speed
        first_held, floor = ends.repeat(sizes), rows.fixes.floor
        before, after = np.maximum(index - 1, first_held), np.minimum(index + 1, len(track) - 1)
        is_redundant = time[np.minimum(before, index)] >= (clusters[:, 0] + approach).repeat(sizes)
        is_redundant &= time[after] <= (time[edges[1:] - 1] - approach).repeat(sizes)
        is_redundant &= (floor[index - 1] == floor) & (floor[after] == floor) & ~is_last(track)
        self._held.hold(where(rows, (index >= first_held) & ~is_redundant))
        return where(rows, index < first_held)


class LiveCut:
    """Applies `CutIntoVisits`, going on from each track's unfinished visit.

    It holds that visit's last fix, and after it any that are in another cell but within the margin.
    """

    def __init__(self, state: LiveState, cutter: CutIntoVisits) -> None:
        self._cutter, self._held = cutter, HeldRows(state)
        self._code, self._is_first = state.per_track(0), state.per_track(False)
        self._began = state.per_track(0.0)
        self._measures, self._paused = state.per_track(np.zeros(N_MEASURES)), state.per_track(0.0)

    def step(self, state: LiveState, new: Pieces) -> MeasuredVisits | None:
        rows = self._held.resume(new, state.ending)
        if not len(rows.begins):
            return None
        track, first = rows.fixes.track, is_first(rows.fixes.track)
        is_resumed, pieces = first & ~rows.begins, rows._replace(begins=rows.begins | first)
        codes = self._cutter.codes_of(rows.fixes)
        codes[is_resumed] = self._code[track[is_resumed]]
        cuts = self._cutter.cut(pieces, codes, state.radius[track[pieces.begins]])

        # A track's last run of fixes in one cell is undecided if that is not its visit's cell.
        index, last, is_open = np.arange(len(track)), last_of(first), ~state.ending[track]
        run_start = last_of(first, first | (codes != np.roll(codes, 1)))
        visit_code = cuts.code[np.searchsorted(cuts.start, last, "right") - 1]
        is_undecided = is_open & (codes[last] != visit_code) & (last - run_start < MAX_UNDECIDED)
        decided = np.where(is_undecided, run_start - 1, last)
        going_on = rows._replace(begins=np.zeros_like(first), rows=rows.rows * (index > decided))
        self._held.hold(where(going_on, is_open & (index >= decided)))

        slots, is_resumed = track[cuts.start], is_resumed[cuts.start]
        earlier = np.where(is_resumed[:, None], self._measures[slots], 0.0)
        paused = np.where(is_resumed, self._paused[slots], 0.0)
        cuts = cuts._replace(start=np.cumsum(index <= decided)[cuts.start] - 1)
        visits = self._cutter.measure(where(pieces, index <= decided), cuts, earlier, paused)
        shift = np.where(is_resumed, self._began[slots] - visits.span[:, 0], 0)
        visits.span[:] += shift[visits.first][np.cumsum(visits.first) - 1, None]
        visits.first[is_resumed] = self._is_first[slots[is_resumed]]

        goes_on = is_last(slots) & ~state.ending[slots]
        slots, unfinished = slots[goes_on], visits.select(goes_on)
        self._code[slots], self._is_first[slots] = unfinished.code, unfinished.first
        self._measures[slots], self._paused[slots] = unfinished.measures, paused[goes_on]
        self._began[slots] = unfinished.span[:, 0]
        # A trip of a single fix takes no time, and is no trip.
        is_lone = visits.first & (is_last(visits.track) | np.roll(visits.first, -1))
        is_lone &= ~goes_on & (visits.measures[:, SECONDS] == 0)
        state.dropped["lone_fix"] += int(is_lone.sum())
        return visits.select(~goes_on & ~is_lone)


class LiveZoneCut:
    """Makes a visit of each run of rows that name one zone, unless it lasts for `idle` seconds.

    It holds the first row of each track's unfinished run.
    """

    def __init__(self, state: LiveState, idle: float | None) -> None:
        self._idle, self._held = idle or np.inf, HeldRows(state)

    def step(self, state: LiveState, new: Pieces) -> MeasuredVisits | None:
        rows = self._held.resume(new, state.ending)
        if not len(rows.begins):
            return None
        first = is_first(rows.fixes.track)
        rows.lost[first] = GAP
        starts, seconds = constant_runs(rows._replace(begins=rows.begins | first))
        slots, is_parked = rows.fixes.track[starts], seconds >= self._idle
        rows.begins[starts] |= np.roll(is_parked, 1) & ~first[starts]
        goes_on = is_last(slots) & ~state.ending[slots]
        self._held.hold(rows.select(starts[goes_on]))
        state.parked[slots[goes_on]] = is_parked[goes_on]
        state.ending.values |= state.parked.values  # The trip is over, though the tag goes on.
        return zone_visits(starts, rows, seconds).select(~goes_on & ~is_parked)


class CutVisit(NamedTuple):
    """A finished visit whose trip has no name yet."""

    slot: int
    is_first: bool
    cell: str
    features: dict[str, float]
    began: float
    seconds: float


class LiveEndZone:
    """The rule of `SplitAtEndZone`. Visits after the end zone wait until their trip is known."""

    def __init__(self, end_zone: Sequence[str]) -> None:
        self._end_zone = tuple(end_zone)
        self._since_zone: dict[int, list[CutVisit]] = {}

    def pass_on(self, visits: Iterable[CutVisit], state: LiveState) -> Iterator[CutVisit]:
        """Yield the visits that belong to a trip."""
        for visit in visits:
            waiting = self._since_zone.pop(visit.slot, None)
            waiting = None if visit.is_first else waiting
            if _is_among(visit.cell, self._end_zone):
                yield from _with_trip_marked(waiting or [])
                yield visit
                self._since_zone[visit.slot] = []
            elif waiting is None:
                yield visit
            elif sum(each.seconds for each in waiting) + visit.seconds > LONGEST_RETURN:
                yield from _with_trip_marked([*waiting, visit])
            else:
                self._since_zone[visit.slot] = [*waiting, visit]
        for slot in [slot for slot in self._since_zone if state.ending[slot]]:
            del self._since_zone[slot]


def _with_trip_marked(visits: list[CutVisit]) -> list[CutVisit]:
    """Return the visits that follow the end zone, which begin a trip unless they are a detour."""
    if len(visits) <= DETOUR_VISITS and sum(visit.seconds for visit in visits) < DETOUR_SECONDS:
        return visits
    return [visits[0]._replace(is_first=True), *visits[1:]]


@lru_cache(maxsize=10_000)
def _is_among(cell: str, names: tuple[str, ...]) -> bool:
    return any(match_cells([cell], name)[0] for name in names)
