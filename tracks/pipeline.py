"""Gathered fixes to measured visits, a batch at a time, in memory that no track's length moves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.cells import match_cells
from ..core.errors import WayfoldError
from ..core.progress import log, report_progress
from .ingest.fixes import Fixes, FixStore, concatenate_fixes
from .stages.cleaning import (
    GAP,
    PARKED,
    Pieces,
    check_discarding,
    is_inside,
    keep_inside,
    split_tracks,
)
from .stages.lost_time import LostTime
from .stages.parking import cut_at_end_zone, find_parked
from .stages.segmentation import PAUSES, SECONDS, cut_into_visits, give_least_dwell, measure
from .stages.sightings import runs, split_sightings
from .stages.smoothing import denoise
from .stages.stays import split_stays, without_time_between
from .stages.tally import Tally, list_causes
from .visit_spec import VisitSpec, in_metres

PATH_POINTS = 16
LONGEST_TRIP = 8_000_000  # fixes. One that is still going on after so many is split.


class MeasuredVisits(NamedTuple):
    """One entry per visit."""

    track: NDArray
    first: NDArray  # of a piece of track
    code: NDArray
    floor: NDArray
    measures: NDArray
    paths: NDArray
    person: NDArray  # as the visit's own fixes name it, or -1

    def select(self, index: NDArray) -> "MeasuredVisits":
        return MeasuredVisits._make(column[index] for column in self)


@dataclass
class VisitPipeline:
    """Iterate over it once, for batches of whole trips. It then has their `tally`."""

    store: FixStore
    recipe: VisitSpec
    with_paths: bool = False
    _dropped: Counter[str] = field(default_factory=Counter)
    _ends_reached: int = 0
    _trips: list[tuple[NDArray, NDArray]] = field(default_factory=list)  # tracks and seconds
    _holders: list[NDArray] = field(default_factory=list)  # the person whom each trip's fixes name

    def __post_init__(self) -> None:
        has_open_end = self.store.by_zone and not self.store.has_stays
        self._lost = LostTime(self.store, self.recipe.cleaning.interval * has_open_end)

    def __iter__(self) -> Iterator[MeasuredVisits]:
        held, done = list[Fixes](), 0
        for batch, goes_on in self.store.chunks():
            done += len(batch.time)
            batch = in_metres(batch, self.recipe.crs)
            pieces = self._clean(concatenate_fixes([*held, batch]) if held else batch)
            parked = self._find_parked(pieces)
            _cut_at_handovers(pieces, parked)
            end = _settled(pieces, parked) if goes_on else len(parked)
            held = [pieces.fixes.select(end + np.flatnonzero(pieces.rows[end:]))] if goes_on else []
            self._count_lost(pieces, parked, end)
            if visits := self._visits(pieces, parked, end):
                starts = np.flatnonzero(visits.first)
                seconds = np.add.reduceat(visits.measures[:, SECONDS], starts)
                self._trips.append((visits.track[starts], seconds))
                self._holders.append(np.maximum.reduceat(visits.person, starts))
                yield visits
            report_progress("Summarising", done, int(self.store.sizes.sum()), "fixes")
        check_discarding(self.store, self._dropped)
        if not self._trips:
            raise WayfoldError(
                f"No visit is left of {self.store.rows_read:,} fixes "
                f"({list_causes(self.store.dropped + self._dropped)}). Check `id_column=`, "
                "`window=`, `max_gap=` and `split_idle=`, or that the grid is of this place."
            )

    def trips(self) -> tuple[NDArray, NDArray]:
        """Each one's track, and its seconds."""
        tracks, seconds = map(np.concatenate, zip(*self._trips, strict=True))
        return tracks, seconds

    def people(self) -> NDArray[np.int64]:
        """Each trip's person, from 0. Pieces of one id are one person, unless tags are reused."""
        return np.unique(self.person_numbers(), return_inverse=True)[1]

    def person_numbers(self) -> NDArray[np.int64]:
        """Each trip's place in the store's `person_names`, or a higher number if it names none."""
        (tracks, _), store = self.trips(), self.store
        people = tracks.astype(np.int64) if store.people is None else store.people[tracks]
        if "person" in store.spool.extras:
            people = np.concatenate(self._holders)
        is_own = people < 0
        if self.recipe.trips:
            is_own |= people >= len(store.person_names)
            is_own |= any(opened.columns.person_is_tag for opened in store.sources)
        people[is_own] = len(store.person_names) + np.arange(np.count_nonzero(is_own))
        return people

    def tally(self) -> Tally:
        (tracks, _), lost = self.trips(), self._lost.seconds_dropped()
        return Tally(
            fixes=self.store.rows_read,
            dropped=dict(self.store.dropped + self._dropped),
            splits=len(tracks) - len(np.unique(tracks)),
            parked_seconds=round(lost.get("parked", 0), 1),
            seconds=self._lost.seconds_read(),
            dropped_seconds=lost,
        )

    def warn(self) -> None:
        rule = self.recipe.trips
        if rule and rule.end_zone and not self._ends_reached:
            log.warning(f"No track gets to `end_zone={', '.join(rule.end_zone)}`. Check its name.")

    def _clean(self, fixes: Fixes) -> Pieces:
        store, recipe, dropped = self.store, self.recipe, self._dropped
        if store.has_stays:
            inside = is_inside(fixes, recipe.window) | store.by_zone
            absence = recipe.cleaning.max_gap
            pieces, _ = split_stays(fixes, inside, absence, store.floor_seconds, dropped)
            self._lost.note_inside(pieces.fixes)
            return pieces
        if store.by_zone:
            parks = bool(recipe.trips and recipe.trips.idle)
            return split_sightings(fixes, recipe.cleaning, dropped, parks=parks)
        fixes, away = keep_inside(fixes, recipe.window, dropped)
        self._lost.note_inside(fixes)
        return split_tracks(fixes, away, recipe.cleaning, dropped)

    def _find_parked(self, pieces: Pieces) -> NDArray[np.bool_]:
        """Which fixes are parked. A silence that is as long as parking becomes a split."""
        (fixes, begins, lost, _), rule, store = pieces, self.recipe.trips, self.store
        if not (rule and rule.idle and len(begins)):
            return np.zeros_like(begins)
        is_silent = np.diff(fixes.time, prepend=np.inf) > rule.idle
        if store.by_zone or store.has_stays:
            begins |= is_silent & (lost > 0)
            starts, seconds = runs(pieces)
            return (seconds >= rule.idle).repeat(np.diff(starts, append=len(begins)))
        parked = find_parked(fixes, begins, rule.idle, rule.radius, self.recipe.cleaning)
        lost[is_silent & ~begins] = PARKED
        begins |= is_silent
        return parked

    def _count_lost(self, pieces: Pieces, parked: NDArray, end: int) -> None:
        """Of the fixes before `end`, and of the steps that leave them."""
        lost = pieces.lost.copy()
        if not self.store.by_zone:  # whereas a row of zones lasts until the next
            lost[pieces.begins & (lost == 0)] = GAP
            lost[parked & (lost == 0)] = PARKED
        lost[1:][parked[:-1]] = PARKED
        self._lost.note_kept(pieces.fixes.select(slice(end + 1)), lost[: end + 1])
        self._dropped["parked"] += int(pieces.rows[:end][parked[:end]].sum())

    def _visits(self, pieces: Pieces, parked: NDArray, end: int) -> MeasuredVisits | None:
        """Of the fixes before `end`."""
        if parked[:end].all():
            return None
        of_kind = self._of_zones if self.store.by_zone else self._of_positions
        visits, sizes = of_kind(pieces, parked, end)
        if not visits:
            return None
        if self.recipe.trips and (end_zone := self.recipe.trips.end_zone):
            names, cells = name_cells(visits, self.store, self.recipe)
            is_end = np.any([match_cells(names, it) for it in end_zone], 0)[cells]
            first, kept = cut_at_end_zone(visits.first, is_end, visits.measures[:, SECONDS])
            self._ends_reached += int(is_end.sum())
            self._dropped["after_end_zone"] += int(sizes[~kept].sum())
            self._lost.add("after_end_zone", visits.measures[~kept, SECONDS])
            visits, sizes = visits._replace(first=first).select(kept), sizes[kept]
        trip = np.cumsum(visits.first) - 1
        if not (lasts := (np.bincount(trip, visits.measures[:, SECONDS]) > 0)[trip]).all():
            self._dropped["lone_fix"] += int(sizes[~lasts].sum())
            visits = visits.select(lasts)
        if not lasts.any():
            return None
        least = self.recipe.cleaning.interval / 10
        give_least_dwell(visits.measures[:, SECONDS], visits.first, least)
        return visits

    def _of_positions(
        self, pieces: Pieces, parked: NDArray, end: int
    ) -> tuple[MeasuredVisits | None, NDArray]:
        """The visits, and how many rows each has."""
        places, cleaning = self.recipe.places, self.recipe.cleaning
        fixes = without_time_between(pieces) if self.store.has_stays else pieces.fixes
        fixes, rows = fixes.select(slice(end)), pieces.rows[:end]
        begins = _trip_begins(pieces, parked)[:end]
        if self.recipe.trips or len(fixes.person):
            moving = ~parked[:end]
            is_lone = begins & np.append(begins[1:] | ~moving[1:], True)
            self._dropped["lone_fix"] += int(is_lone.sum())
            kept = moving & ~is_lone
            fixes, begins, rows = fixes.select(kept), begins[kept], rows[kept]
        if not len(begins):
            return None, begins
        margins = np.minimum(0.7 * denoise(fixes, begins, cleaning, places.scale), places.scale / 4)
        locate = partial(places.locate, floors=self.store.floors)
        cuts = cut_into_visits(fixes, begins, margins, locate)
        corners, n_points = (
            places.corners_and_sizes(cuts.code)[:, :2],
            PATH_POINTS * self.with_paths,
        )
        lasts = np.append(cuts.start[1:], len(begins)) - 1
        shown = np.linspace(cuts.start, lasts, n_points, axis=1).round().astype(int)
        paths = np.stack([fixes.x[shown], fixes.y[shown]], axis=-1) - corners[:, None]
        keys = fixes.track[cuts.start], begins[cuts.start], cuts.code, fixes.floor[cuts.start]
        measures = measure(fixes, begins, cuts, corners, cleaning)
        visits = MeasuredVisits(
            *keys, measures, paths.astype(np.float32), _named(fixes, cuts.start)
        )
        return visits, np.add.reduceat(rows, cuts.start, dtype=np.int64)

    def _of_zones(
        self, pieces: Pieces, parked: NDArray, end: int
    ) -> tuple[MeasuredVisits, NDArray]:
        fixes, (starts, seconds) = pieces.fixes, runs(pieces)
        measures = np.zeros((len(starts), PAUSES + 1))
        measures[:, SECONDS] = seconds
        codes, paths = np.full(len(starts), -1), np.zeros((len(starts), 0, 2), np.float32)
        keys = fixes.track[starts], _trip_begins(pieces, parked)[starts], codes, fixes.floor[starts]
        visits = MeasuredVisits(*keys, measures, paths, _named(fixes, starts))
        kept = (starts < end) & ~parked[starts]
        return visits.select(kept), np.add.reduceat(pieces.rows, starts, dtype=np.int64)[kept]


def name_cells(
    visits: MeasuredVisits, store: FixStore, recipe: VisitSpec
) -> tuple[list[str], NDArray]:
    """The distinct cells, and each visit's place among them."""
    floors = store.floors
    codes, code_of = np.unique(visits.code, return_inverse=True)
    cells, cell_of = np.unique(code_of * len(floors) + visits.floor, return_inverse=True)
    if store.by_zone:
        return [floors[cell] for cell in cells], cell_of
    names = [
        recipe.places.name(int(codes[code])) + (f"@{name}" if (name := floors[floor]) else "")
        for code, floor in zip(*np.divmod(cells, len(floors)), strict=True)
    ]
    return names, cell_of


def _named(fixes: Fixes, starts: NDArray) -> NDArray[np.int64]:
    """The person whom the fixes from each start on name, or -1."""
    if not len(fixes.person):
        return np.full(len(starts), -1)
    return np.maximum.reduceat(fixes.person, starts)


def _cut_at_handovers(pieces: Pieces, parked: NDArray) -> None:
    """A trip ends where its tag passes to another person."""
    if len(named := np.flatnonzero(pieces.fixes.person >= 0)):
        trips, people = np.cumsum(_trip_begins(pieces, parked))[named], pieces.fixes.person[named]
        pieces.begins[named[1:][(np.diff(trips) == 0) & (np.diff(people) != 0)]] = True


def _trip_begins(pieces: Pieces, parked: NDArray) -> NDArray[np.bool_]:
    return (pieces.begins | np.roll(parked, 1)) & ~parked


def _settled(pieces: Pieces, parked: NDArray) -> int:
    """How many of an unfinished track's fixes no later one affects: to its last trip but one."""
    starts = np.flatnonzero(_trip_begins(pieces, parked))
    end = np.flatnonzero(~parked[: starts[-1]])[-1] + 1 if len(starts) > 1 else 0
    return int(end) if len(parked) - end < LONGEST_TRIP else len(parked)
