"""The pipeline from fixes to measured visits: which stages run, and in what order.

`visit_stages` lists the stages, and `run_stages` passes one batch through them. `VisitPipeline`
does that for all the fixes of a `FixStore`, in memory that does not grow with a track's length.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.errors import WayfoldError
from ..core.progress import log, report_progress
from .geometry.cells import FoundPlaces
from .ingest.fixes import Fixes, FixStore
from .stages.cleaning import KeepInWindow, SplitTracks, ToMetres, check_discarding
from .stages.joining import join_tracks
from .stages.lost_time import LostTime, milliseconds
from .stages.parking import DropParked, MarkParking
from .stages.places import CutIntoStays
from .stages.segmentation import SECONDS, CutIntoVisits, CutZonesIntoVisits
from .stages.sightings import SplitSightings
from .stages.smoothing import Smooth
from .stages.stage import MeasuredVisits, Stage, StreamState
from .stages.stays import SkipTimeBetweenStays, SplitStays
from .stages.tally import Tally, list_causes
from .stages.trip_ends import EnsureDwell, HoldBack, Resume, SplitAtEndZone, SplitAtHandovers
from .visit_spec import VisitSpec

PATH_POINTS = 16  # of each visit, if paths are kept


def visit_stages(
    spec: VisitSpec,
    floors: Sequence[str],
    floor_seconds: NDArray | None = None,
    with_paths: bool = False,
) -> list[Stage[Any, Any]]:
    """Return the stages that make the visits which `spec` describes, in order.

    `floors` names the numbers in `Fixes.floor`, and `floor_seconds` is for `split_stays`.
    """
    cleaning, rule, cells = spec.cleaning, spec.trips, spec.places
    stages: list[Stage[Any, Any]] = [ToMetres(spec.crs), Resume()]

    # Clean the fixes, and split the tracks into pieces.
    if spec.has_stays:
        window = None if spec.by_zone else spec.window
        stages += [SplitStays(window, cleaning.max_gap, floor_seconds)]
    elif spec.by_zone:
        stages += [SplitSightings(cleaning, may_be_parked=bool(rule and rule.idle))]
    else:
        stages += [KeepInWindow(spec.window), SplitTracks(cleaning)]

    # Find the trips, and pass on those that are finished.
    if rule and rule.idle:
        stages += [MarkParking(rule.idle, rule.radius, cleaning, spec.by_zone or spec.has_stays)]
    stages += [SplitAtHandovers(), HoldBack(spec.by_zone)]

    # Cut the trips into visits.
    if spec.by_zone:
        stages += [CutZonesIntoVisits()]
    elif isinstance(cells, FoundPlaces):
        stages += [DropParked(), CutIntoStays(cells, spec.has_stays)]
    else:
        stages += [SkipTimeBetweenStays()] if spec.has_stays else []
        stages += [DropParked(), Smooth(cleaning, cells.scale)]
        stages += [CutIntoVisits(cells, floors, cleaning, PATH_POINTS * with_paths)]

    if rule and rule.end_zone:
        stages += [SplitAtEndZone(rule.end_zone, partial(spec.name_cells, floors=floors))]
    return [*stages, EnsureDwell(cleaning.interval / 10)]


def run_stages(
    stages: Sequence[Stage[Any, Any]], state: StreamState, fixes: Fixes
) -> MeasuredVisits | None:
    """Pass one batch through the stages, and return the visits of the trips that it finishes."""
    data: Any = fixes
    for stage in stages:
        if (data := stage.step(state, data)) is None:
            break
    return data


class VisitPipeline:
    """Turns all the fixes of a store into visits.

    Iterate over it once, for batches of whole trips. Its other methods then describe those trips.
    """

    def __init__(self, store: FixStore, spec: VisitSpec, with_paths: bool = False) -> None:
        self._n_joins = 0
        if spec.joins:
            store, self._n_joins = join_tracks(store, spec.crs, spec.cleaning)
        self.store, self.spec = store, spec
        floor_seconds = store.floor_seconds if store.has_stays else None
        self._stages = visit_stages(spec, store.floors, floor_seconds, with_paths)
        self._state = StreamState(LostTime(len(store.tracks), has_window=not store.by_zone))
        self._trips: list[tuple[NDArray, NDArray, NDArray]] = []

    def __iter__(self) -> Iterator[MeasuredVisits]:
        store, state, done = self.store, self._state, 0
        for fixes, track_continues in store.chunks():
            state.track_continues = track_continues
            done += len(fixes.time)
            if visits := run_stages(self._stages, state, fixes):
                starts = np.flatnonzero(visits.first)
                seconds = np.add.reduceat(visits.measures[:, SECONDS], starts)
                people = np.maximum.reduceat(visits.person, starts)
                self._trips.append((visits.track[starts], seconds, people))
                yield visits
            report_progress("Summarising", done, int(store.sizes.sum()), "fixes")
        check_discarding(store, state.dropped)
        if not self._trips and state.dropped["between_places"]:
            raise WayfoldError(
                "No track stays anywhere for long enough. Lower `place_stay=`. If each track is "
                "one trip, and people stay between them, give `id_column=` the column of people."
            )
        if not self._trips:
            raise WayfoldError(
                f"No visit is left of {store.rows_read:,} fixes "
                f"({list_causes(store.dropped + state.dropped)}). Check `id_column=`, "
                "`window=`, `max_gap=` and `split_idle=`, or that the grid is of this place."
            )

    def trips(self) -> tuple[NDArray, ...]:
        """Return each trip's track, its seconds, and the person whom its fixes name or -1."""
        return tuple(map(np.concatenate, zip(*self._trips, strict=True)))

    def people(self) -> NDArray[np.int64]:
        """Return each trip's person, from 0. One id is one person, unless tags are reused."""
        return np.unique(self.person_numbers(), return_inverse=True)[1]

    def person_numbers(self) -> NDArray[np.int64]:
        """Return each trip's index in the store's `person_names`, or higher if it has no name."""
        (tracks, _, people), store = self.trips(), self.store
        if "person" not in store.spool.extras:
            people = tracks.astype(np.int64) if store.people is None else store.people[tracks]
        is_unnamed = people < 0  # Each such trip counts as a person of its own.
        if self.spec.trips:
            is_unnamed |= people >= len(store.person_names)
            is_unnamed |= any(source.columns.person_is_tag for source in store.sources)
        people[is_unnamed] = len(store.person_names) + np.arange(np.count_nonzero(is_unnamed))
        return people

    def tally(self) -> Tally:
        """Return what became of the fixes and the seconds that were read."""
        store, tracks = self.store, self.trips()[0]
        # A track's last sighting has no end, and lasts for one usual interval.
        last_row = self.spec.cleaning.interval * (store.by_zone and not store.has_stays)
        durations = (store.ended - store.began) / 1000 + last_row
        lost = self._state.lost_time.seconds_by_cause(durations)
        return Tally(
            fixes=store.rows_read,
            dropped=dict(store.dropped + self._state.dropped),
            splits=len(tracks) - len(np.unique(tracks)),
            joins=self._n_joins,
            parked_seconds=round(lost.get("parked", 0), 1),
            seconds=milliseconds(durations) / 1000,
            dropped_seconds=lost,
        )

    def warn_if_end_zone_unused(self) -> None:
        """Warn if no trip got to the end zone, which was then probably misspelt."""
        rule = self.spec.trips
        if rule and rule.end_zone and not self._state.has_reached_end_zone:
            log.warning(f"No track gets to `end_zone={', '.join(rule.end_zone)}`. Check its name.")
