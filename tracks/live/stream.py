"""`LiveTracks`: follows the tracks of a stream, and passes their fixes through the live stages.

A fix waits for `lag` seconds of the stream's time, in case an earlier one is late. A track ends
when nothing has been heard of it for `silence` seconds.
"""

import re
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ..geometry.cells import FoundPlaces
from ..ingest.fixes import Fixes, concatenate_fixes
from ..ingest.rows import FIRST_DATE_MS
from ..ingest.site_clock import SiteClock
from ..pipeline import run_stages
from ..stages.cleaning import in_metres, is_inside
from ..stages.joining import LONGEST_GAP, check_joinable
from ..stages.segmentation import SECONDS, CutIntoVisits
from ..stages.smoothing import Smooth
from ..stages.stage import MeasuredVisits
from ..visit_spec import VisitSpec
from .cleaning import LiveParking, LiveSplit, LiveWindow, Reorder, SinceStart
from .cutting import (
    CutVisit,
    LiveAverage,
    LiveCut,
    LiveEndZone,
    LiveRedraw,
    LiveZoneCut,
    MeasureNoise,
)
from .joining import WAIT, LiveJoin
from .messages import Fix, TrackKey
from .state import LiveState, no_fixes

MAX_TRACKS = 50_000  # that are live at once. Beyond it, those that were heard longest ago end.
MAX_NAMES = 250_000  # ids whose number of trips is remembered
MAX_FLOORS = 10_000  # or zones, if the messages name those
SILENCE_OF_GPS = 12 * 3600.0  # seconds: a phone sends nothing while it stays
MIN_PRESENCE = 3.0  # seconds


class LiveVisit(NamedTuple):
    """A visit of a live track. Times are in seconds, on the stream's clock."""

    slot: int
    trip_began: float
    step: int
    cell: str
    features: dict[str, float]
    began: float
    track_id: str = ""
    person: str = ""


class LivePipeline:
    """The stages of a live stream, with all that they hold."""

    def __init__(self, spec: VisitSpec, floors: Sequence[str], silence: float) -> None:
        self._spec, self._floors, rule = spec, floors, spec.trips
        # A track that resumes after `silence` is split, whether or not it had been ended by then.
        longest = min(spec.cleaning.longest_silence, silence)
        limits = {"longest_silence": longest, "max_gap": min(spec.cleaning.max_gap, silence)}
        cleaning, idle = spec.cleaning.model_copy(update=limits), rule.idle if rule else None
        self.state = state = LiveState(cleaning.still_radius)
        self.reorder = Reorder(state)

        stages: list[Any] = [self.reorder]
        stages += [LiveJoin(state, cleaning)] if spec.joins else []
        stages += [SinceStart()]
        stages += [] if spec.by_zone else [LiveWindow(state, spec.window, cleaning.max_gap)]
        stages += [LiveSplit(state, cleaning, by_zone=spec.by_zone, may_be_parked=bool(idle))]
        if spec.by_zone:
            stages += [LiveZoneCut(state, idle)]
        else:
            if rule and rule.idle:
                stages += [LiveParking(state, rule.idle, rule.radius, cleaning)]
            if cleaning.per_track:
                stages += [MeasureNoise(state, Smooth(cleaning, spec.places.scale))]
            stages += [LiveAverage(state), LiveRedraw(state, cleaning.speed)]
            stages += [LiveCut(state, CutIntoVisits(spec.places, floors, cleaning, 0))]
        self._stages, self._end_zone = stages, LiveEndZone(rule.end_zone if rule else ())
        self._step, self._trip_began = state.per_track(0), state.per_track(0.0)

    def step(self, fixes: Fixes) -> list[LiveVisit]:
        """Pass on fixes in metres, in any order, and return the visits that are now finished."""
        self.state.joins = []
        measured, visits = run_stages(self._stages, self.state, fixes), []
        cut = self._with_cells_and_features(measured) if measured and len(measured.track) else []
        for visit in self._end_zone.pass_on(cut, self.state):
            slot = visit.slot
            if visit.is_first:
                self._step[slot], self._trip_began[slot] = 0, visit.began
            trip_began, step = float(self._trip_began[slot]), int(self._step[slot])
            visits += [LiveVisit(slot, trip_began, step, visit.cell, visit.features, visit.began)]
            self._step[slot] += 1
        return visits

    def _with_cells_and_features(self, visits: MeasuredVisits) -> list[CutVisit]:
        spec, seconds = self._spec, visits.measures[:, SECONDS]
        seconds[:] = seconds.clip(min=spec.cleaning.interval / 10)  # as `EnsureDwell` does
        features = spec.features_of(visits)
        began = self.state.began[visits.track] + 1000 * visits.span[:, 0]
        if spec.daypart:
            is_dated = bool(began.max() >= FIRST_DATE_MS)
            clock = SiteClock(spec.time_zone if is_dated else None, is_dated)
            features |= clock.dayparts(began, spec.daypart)
        names, cell_of = spec.name_cells(visits, self._floors)
        values = {name: column.tolist() for name, column in features.items()}
        rows = ({name: values[name][i] for name in values} for i in range(len(began)))
        keys = visits.track.tolist(), visits.first.tolist(), [names[i] for i in cell_of]
        return list(map(CutVisit, *keys, rows, (began / 1000).tolist(), seconds.tolist()))


class LiveTracks:
    """The tracks that are live. `add` takes in fixes, and `process` gives the finished visits."""

    def __init__(self, spec: VisitSpec, lag: float, silence: float | None) -> None:
        _check_live(spec)
        self._spec, self._lag, self._floors, self._floor_of = spec, lag, [""], {"": 0}
        self.silence, self._presence = _silence_and_presence(spec, lag, silence)
        self._pipeline = LivePipeline(spec, self._floors, self.silence)
        self._state = state = self._pipeline.state
        self.dropped, self.n_joins, self.n_splits = state.dropped, 0, 0
        self._slot_of: dict[TrackKey, int] = {}
        self._keys: dict[int, tuple[TrackKey, TrackKey]] = {}
        """For each slot in use, the key of its latest fixes and that of its first."""
        self._free, self._added, self._n_batches = list[int](), [no_fixes()], 0
        self._names, self._name_of = TripNames(), dict[int, str]()
        self._newest, self._heard_at = state.per_track(-np.inf), state.per_track(-np.inf)
        self._last_batch, self._position = state.per_track(-1), state.per_track(np.zeros(3))

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, fixes: Sequence[Fix], since: float, now: float) -> None:
        """Take in fixes that arrived while the stream's time went from `since` to `now`."""
        if not fixes:
            return
        keys, time, east, north, floor_names = zip(*fixes, strict=True)
        slot_of, floor_of = self._slot_of, self._floor_of
        slots = [slot_of[key] if key in slot_of else self._assign_slot(key) for key in keys]
        floors = [floor_of[it] if it in floor_of else self._add_floor(it) for it in floor_names]
        columns = np.array(slots, np.int32), *map(np.array, (time, east, north))
        new = in_metres(Fixes(*columns, np.array(floors, np.int32)), self._spec.crs)  # type: ignore[call-arg]
        self._last_batch[new.track] = self._n_batches
        if (is_excess := new.floor < 0).any():
            self.dropped["malformed"] += int(is_excess.sum())
            new = new.select(~is_excess)
        self._added.append(new)

        # A repeated or late fix does not keep its track from ending.
        earlier = self._newest[new.track]
        np.maximum.at(self._newest.values, new.track, new.time)
        latest = new.select((new.time > earlier) & (new.time == self._newest[new.track]))
        self._heard_at[latest.track] = latest.time.clip(min(since, now), now)
        self._position[latest.track] = np.column_stack([latest.x, latest.y, latest.floor])

    def process(self, now: float, *, is_last: bool = False) -> list[LiveVisit]:
        """Run the stages on the fixes that were added, and end the tracks that are silent."""
        state, is_live = self._state, self._last_batch.values >= 0
        self._heard_at.values = np.minimum(self._heard_at.values, now)  # if the clock was set back
        is_heard = np.isfinite(self._heard_at.values)
        silent_for = now - np.where(is_heard, self._heard_at.values, now)
        state.watermark.values = self._newest.values + silent_for - self._lag
        is_silent = (silent_for > self.silence + self._lag) | ~is_heard
        state.ending.values = is_live & (is_silent | is_last)
        if (excess := len(self) - MAX_TRACKS) > 0:
            live = np.flatnonzero(is_live)
            state.ending[live[np.argsort(self._last_batch[live], kind="stable")[:excess]]] = True
        ended = set(np.flatnonzero(state.ending.values).tolist())

        visits = self._pipeline.step(concatenate_fixes(self._added))
        self._added, self._n_batches = [no_fixes()], self._n_batches + 1
        for slot, earlier in state.joins:
            ended = ended | {earlier} if slot in ended else ended - {earlier}
            ended.add(slot)
            self._continue_in(slot, earlier)
        visits = [self._named(visit) for visit in visits]
        for slot in ended:
            del self._slot_of[self._keys.pop(slot)[0]]
            self._name_of.pop(slot, None)
        self._free += ended
        state.reset(np.array(list(ended), int))
        return visits

    def occupancy(self, now: float) -> Counter[str]:
        """Return how many tracks are in each cell, by their newest fixes."""
        spec, (x, y, floor) = self._spec, self._position[self._present(now)].T
        floors = floor.astype(np.int32)
        codes = floors * 0 if spec.by_zone else spec.places.locate(x, y, floors, self._floors)
        counts = Counter(zip(codes.tolist(), floors.tolist(), strict=True))
        return Counter({spec.cell_name(c, self._floors[f]): n for (c, f), n in counts.items()})

    def unfinished_visits(self, now: float) -> list[LiveVisit]:
        """Return the further visits that the tracks which are present would have if they ended now.

        Call `process` first. Nothing is changed.
        """
        shared = self._spec, self._spec.places, self._floors
        pipeline = deepcopy(self._pipeline, {id(each): each for each in shared})
        pipeline.state.ending.values = self._last_batch.values >= 0
        visits, is_present = pipeline.step(no_fixes()), self._present(now)
        for slot, earlier in pipeline.state.joins:
            is_present[earlier] = is_present[slot]
        return [visit for visit in visits if is_present[visit.slot]]

    def _present(self, now: float) -> NDArray[np.bool_]:
        """Return (slots,) whether each track was heard lately, in the window and not parked."""
        x, y, _ = self._position.values.T
        is_present = (now - self._heard_at.values <= self._presence) & ~self._state.parked.values
        is_in_window = is_inside(no_fixes()._replace(x=x, y=y), self._spec.window)
        return is_present & (is_in_window | self._spec.by_zone)

    def _assign_slot(self, key: TrackKey) -> int:
        if not self._free:
            n_slots = self._state.n_slots
            self._state.grow(more := n_slots // 4 + 16)
            self._free += range(n_slots + more - 1, n_slots - 1, -1)
        self._slot_of[key] = slot = self._free.pop()
        self._keys[slot], self._state.scope[slot] = (key, key), hash(key[1:])
        return slot

    def _add_floor(self, floor: str) -> int:
        if len(self._floors) >= MAX_FLOORS:
            return -1
        self._floors.append(floor)
        return self._floor_of.setdefault(floor, len(self._floors) - 1)

    def _continue_in(self, slot: int, earlier: int) -> None:
        """Let the id in `slot` go on in the slot `earlier`. Their keys change places."""
        (key, _), (earlier_key, first_key) = self._keys[slot], self._keys[earlier]
        self._keys[earlier], self._keys[slot] = (key, first_key), (earlier_key, earlier_key)
        self._slot_of[key], self._slot_of[earlier_key] = earlier, slot
        for array in self._newest, self._heard_at, self._last_batch, self._position:
            array[earlier] = array[slot]
        self._pipeline.reorder.move(slot, earlier)
        self.n_joins += 1

    def _named(self, visit: LiveVisit) -> LiveVisit:
        own, person, _ = self._keys[visit.slot][1]
        if visit.step == 0:
            self._name_of[visit.slot] = self._names.next_for(own)
            self.n_splits += self._name_of[visit.slot] != own
        name = self._name_of[visit.slot]
        # One id is one person, unless tags are reused.
        person = person or (name if self._spec.trips else own)
        return visit._replace(track_id=name, person=person)


class TripNames:
    """Names the trips of an id `id`, `id#2`, `id#3` and so on, as `keep_ids=True` does."""

    def __init__(self) -> None:
        self._trips: dict[str, int] = {}
        self._older: dict[str, int] = {}

    def next_for(self, name: str) -> str:
        number = self._count(name) + 1
        if (own := re.fullmatch(r"(.*)#(\d{1,9})", name, re.DOTALL)) and number == 1:
            number += self._count(own[1]) >= int(own[2]) > 1  # A trip of another id has this name.
        while number > 1 and self._count(f"{name}#{number}"):
            number += 1
        if len(self._trips) >= MAX_NAMES:
            self._trips, self._older = {}, self._trips
        self._trips[name] = number
        return name if number == 1 else f"{name}#{number}"

    def _count(self, name: str) -> int:
        return self._trips.get(name) or self._older.get(name, 0)


def _check_live(spec: VisitSpec) -> None:
    if spec.has_stays:
        raise WayfoldError(
            "The saved grid is for rows that are stays, and a live stream has fixes. Summarise "
            "some fixes with `grid=` and this grid, and watch with that file or a fit of it."
        )
    if isinstance(spec.places, FoundPlaces):
        raise WayfoldError(
            "The saved grid has the places that `places=True` found, and finding those takes whole "
            "tracks. To watch, summarise with `cell=METRES` or `zones=GEOJSON`."
        )
    if spec.joins:
        check_joinable(by_zone=spec.by_zone, has_stays=False)


def _silence_and_presence(spec: VisitSpec, lag: float, given: float | None) -> tuple[float, float]:
    """Return the seconds without a fix that end a track, and those for which it still counts."""
    cleaning, shortest = spec.cleaning, (LONGEST_GAP + WAIT + lag) * spec.joins
    if given or spec.crs:
        silence = max(given or max(cleaning.max_gap, SILENCE_OF_GPS), shortest)
        return silence, silence
    silence = max(cleaning.max_gap, (spec.trips and spec.trips.idle) or 0, shortest)
    is_steady = cleaning.max_gap <= max(10 * cleaning.interval, 30)
    return silence, min(max(3 * cleaning.interval, MIN_PRESENCE), silence) if is_steady else silence
