"""Gathered fixes to measured visits, a batch at a time, in memory that no track's length moves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..algorithms.cells import match_cells
from ..errors import WayfoldError
from ..progress import log, report_progress
from .cleaning import keep_inside, split_tracks
from .end_zones import cut_at_end_zone
from .features import PAUSES, SECONDS, measure
from .fixes import Fixes, FixStore, join
from .parking import find_parked
from .recipe import Recipe, in_metres
from .segmentation import cut_into_visits
from .sightings import split_sightings, stays
from .smoothing import denoise
from .tally import Tally, list_causes

PATH_POINTS = 16
LONGEST_TRIP = 8_000_000  # fixes. One that is still going on after so many is split.
SUSPECT_HOURS = 20  # of one trip


class Measured(NamedTuple):
    """One entry per visit."""

    track: NDArray
    first: NDArray  # of a piece of track
    code: NDArray
    floor: NDArray
    measures: NDArray
    paths: NDArray
    person: NDArray  # as the visit's own fixes name it, or -1


class Cleaned(NamedTuple):
    fixes: Fixes
    begins: NDArray[np.bool_]  # a piece of track
    parked: NDArray[np.bool_]


@dataclass
class Measuring:
    """Iterate over it once, for batches of whole trips. It then has their `tally`."""

    store: FixStore
    recipe: Recipe
    with_paths: bool = False
    _dropped: Counter[str] = field(default_factory=Counter)
    _parked_seconds: float = 0.0
    _ends_reached: int = 0
    _trips: list[tuple[NDArray, NDArray]] = field(default_factory=list)  # tracks and seconds
    _holders: list[NDArray] = field(default_factory=list)  # the person whom each trip's fixes name

    def __iter__(self) -> Iterator[Measured]:
        self._check_kind()
        held, done = list[Fixes](), 0
        for batch, goes_on in self.store.stretches():
            done += len(batch.time)
            batch = in_metres(batch, self.recipe.crs)
            cleaned = self._clean(join([*held, batch]) if held else batch)
            end = _settled(cleaned) if goes_on else len(cleaned.begins)
            held = [cleaned.fixes.select(np.arange(end, len(cleaned.begins)))] if goes_on else []
            if visits := self._visits(cleaned, end):
                starts = np.flatnonzero(visits.first)
                seconds = np.add.reduceat(visits.measures[:, SECONDS], starts)
                self._trips.append((visits.track[starts], seconds))
                self._holders.append(np.maximum.reduceat(visits.person, starts))
                yield visits
            report_progress("Summarising", done, int(self.store.sizes.sum()), "fixes")
        if not self._trips:
            raise WayfoldError(
                f"No visit is left of {self.store.rows_read:,} fixes "
                f"({list_causes(self.store.dropped + self._dropped)}). Check --id-column, "
                "--window, --max-gap and --split-idle, or that the grid is of this place."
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
        if store.spool.extras == ("person",):
            people = np.concatenate(self._holders)
        is_nameless = (people < 0) | (people >= len(store.person_names))
        if self.recipe.trips:
            is_own = is_nameless | any(it.columns.person_is_tag for it in store.opened)
            people[is_own] = len(store.person_names) + np.arange(np.count_nonzero(is_own))
        return people

    def tally(self) -> Tally:
        tracks, _ = self.trips()
        return Tally(
            fixes=self.store.rows_read,
            dropped=dict(self.store.dropped + self._dropped),
            splits=len(tracks) - len(np.unique(tracks)),
            parked_seconds=round(self._parked_seconds, 1),
        )

    def warn(self) -> None:
        (tracks, seconds), rule = self.trips(), self.recipe.trips
        if count := np.count_nonzero(seconds > 3600 * SUSPECT_HOURS):
            remedy = (
                "Lower --split-idle, raise --idle-radius, or --exclude such tags."
                if rule and rule.idle
                else "If tags are reused, as on carts, add --split-idle SECONDS, such as 300."
            )
            log.warning(
                f"{count:,} of the tracks last over {SUSPECT_HOURS} hours, and "
                f"{self.store.tracks[tracks[seconds.argmax()]]} for "
                f"{seconds.max() / 86400:,.1f} days. {remedy}"
            )
        if rule and rule.end_zone and not self._ends_reached:
            log.warning(f"No track gets to --end-zone {', '.join(rule.end_zone)}. Check its name.")

    def _check_kind(self) -> None:
        store, recipe = self.store, self.recipe
        if store.by_zone and not recipe.by_zone:
            raise WayfoldError("The tracks only name zones, and the saved grid needs coordinates.")
        if recipe.by_zone and not store.by_zone:
            raise WayfoldError("The saved grid is for exports that name zones. Add --zone-column.")
        if store.geographic != (recipe.crs is not None):
            now, then = ("degrees", "metres") if store.geographic else ("metres", "degrees")
            raise WayfoldError(f"The tracks are in {now}, and the saved grid is for {then}.")

    def _clean(self, fixes: Fixes) -> Cleaned:
        cleaning, rule, dropped = self.recipe.cleaning, self.recipe.trips, self._dropped
        if self.store.by_zone:
            fixes, begins = split_sightings(fixes, cleaning, dropped)
        else:
            inside = keep_inside(fixes, self.recipe.window, dropped)
            fixes, begins = split_tracks(*inside, cleaning, dropped)
        if not (rule and rule.idle and len(begins)):
            return _cut_at_handovers(Cleaned(fixes, begins, np.zeros_like(begins)))
        if self.store.by_zone:
            starts, seconds = stays(fixes, begins, cleaning.interval)
            parked = (seconds >= rule.idle).repeat(np.diff(starts, append=len(begins)))
        else:
            parked = find_parked(fixes, begins, rule.idle, rule.radius, cleaning)
            begins[1:] |= np.diff(fixes.time) > rule.idle
        return _cut_at_handovers(Cleaned(fixes, begins, parked))

    def _visits(self, cleaned: Cleaned, end: int) -> Measured | None:
        """Of the fixes before `end`."""
        fixes, _, parked = cleaned
        if (resting := np.flatnonzero(parked[:end])).size:
            self._dropped["parked"] += len(resting)
            resting = resting[resting + 1 < len(parked)]
            resting = resting[fixes.track[resting] == fixes.track[resting + 1]]
            self._parked_seconds += float((fixes.time[resting + 1] - fixes.time[resting]).sum())
        visits, sizes = (self._of_zones if self.store.by_zone else self._of_positions)(cleaned, end)
        if not visits or not self.recipe.trips or not self.recipe.trips.end_zone:
            return visits
        names, cells = name_cells(visits, self.store, self.recipe)
        is_end = np.any([match_cells(names, it) for it in self.recipe.trips.end_zone], 0)[cells]
        first, kept = cut_at_end_zone(visits.first, is_end, visits.measures[:, SECONDS])
        self._ends_reached += int(is_end.sum())
        self._dropped["after_end_zone"] += int(sizes[~kept].sum())
        return Measured._make(column[kept] for column in visits._replace(first=first))

    def _of_positions(self, cleaned: Cleaned, end: int) -> tuple[Measured | None, NDArray]:
        """The visits, and how many fixes each has."""
        places, cleaning = self.recipe.places, self.recipe.cleaning
        fixes, begins = cleaned.fixes.select(slice(end)), _trip_begins(cleaned)[:end]
        if self.recipe.trips:
            moving = ~cleaned.parked[:end]
            is_lone = begins & np.append(begins[1:] | ~moving[1:], True)[: len(begins)]
            self._dropped["lone_fix"] += int(is_lone.sum())
            fixes, begins = fixes.select(moving & ~is_lone), begins[moving & ~is_lone]
        if not len(begins):
            return None, begins
        margins = np.minimum(0.7 * denoise(fixes, begins, cleaning, places.scale), places.scale / 4)
        locate = partial(places.locate, floors=self.store.floors)
        cuts = cut_into_visits(fixes, begins, margins, locate)
        corners, sizes = places.frames(cuts.code)[:, :2], np.diff(cuts.start, append=len(begins))
        lasts, n_points = cuts.start + sizes - 1, PATH_POINTS * self.with_paths
        shown = np.linspace(cuts.start, lasts, n_points, axis=1).round().astype(int)
        paths = np.stack([fixes.x[shown], fixes.y[shown]], axis=-1) - corners[:, None]
        keys = fixes.track[cuts.start], begins[cuts.start], cuts.code, fixes.floor[cuts.start]
        measures = measure(fixes, begins, cuts, corners, cleaning)
        return Measured(*keys, measures, paths.astype(np.float32), _named(fixes, cuts.start)), sizes

    def _of_zones(self, cleaned: Cleaned, end: int) -> tuple[Measured | None, NDArray]:
        fixes, begins, parked = cleaned
        if parked[:end].all():
            return None, begins
        starts, seconds = stays(fixes, begins, self.recipe.cleaning.interval)
        kept, sizes = (starts < end) & ~parked[starts], np.diff(starts, append=len(begins))
        people = _named(fixes, starts)[kept]
        starts, measures = starts[kept], np.zeros((np.count_nonzero(kept), PAUSES + 1))
        measures[:, SECONDS] = seconds[kept]
        codes, paths = np.full(len(starts), -1), np.zeros((len(starts), 0, 2), np.float32)
        keys = fixes.track[starts], _trip_begins(cleaned)[starts], codes, fixes.floor[starts]
        return Measured(*keys, measures, paths, people), sizes[kept]


def name_cells(visits: Measured, store: FixStore, recipe: Recipe) -> tuple[list[str], NDArray]:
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


def _cut_at_handovers(cleaned: Cleaned) -> Cleaned:
    """A trip ends where its tag passes to another person."""
    named = np.flatnonzero(cleaned.fixes.person >= 0)
    if len(named):
        trips, people = np.cumsum(_trip_begins(cleaned))[named], cleaned.fixes.person[named]
        cleaned.begins[named[1:][(np.diff(trips) == 0) & (np.diff(people) != 0)]] = True
    return cleaned


def _trip_begins(cleaned: Cleaned) -> NDArray[np.bool_]:
    return (cleaned.begins | np.roll(cleaned.parked, 1)) & ~cleaned.parked


def _settled(cleaned: Cleaned) -> int:
    """How many of an unfinished track's fixes no later one affects: to its last trip but one."""
    starts = np.flatnonzero(_trip_begins(cleaned))
    end = np.flatnonzero(~cleaned.parked[: starts[-1]])[-1] + 1 if len(starts) > 1 else 0
    return int(end) if len(cleaned.begins) - end < LONGEST_TRIP else len(cleaned.begins)
