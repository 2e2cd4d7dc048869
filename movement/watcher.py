"""`Watcher`: live fixes in, and visits, forecasts and occupancy out, in the user's own loop.

`wayfold watch` is this class between a source and a sink. The stages are in `tracks/live/`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain, groupby
from math import ceil, inf
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.cells import CellSelection, cell_key
from ..algorithms.phmm.arrival_counts import ArrivalCounter
from ..core.errors import WayfoldError
from ..core.options import numpydoc_entries
from ..storage.run_contents import read_result
from ..tracks.geometry.window import unproject
from ..tracks.ingest.time_zones import resolve_time_zone
from ..tracks.live.clock import StreamClock
from ..tracks.live.messages import Fix, MessageReader
from ..tracks.live.stream import LiveTracks, LiveVisit
from ..tracks.options import SummaryOptions
from ..tracks.readers.data_frame import as_arrow
from ..tracks.stages.tally import Tally
from ..tracks.visit_spec import VisitSpec
from .forecaster import Forecaster, TrackFilter
from .model_file import read_fit
from .options import WatcherOptions
from .summarise import read_saved_spec

BATCH_FIXES = 10_000  # the most that go through the stages at once
# Fixes that are given singly are buffered for up to this much of the stream's time, or this many.
MAX_BUFFER_SECONDS, MAX_BUFFERED_FIXES = 0.05, 1000
PARKING_SECONDS = 30.0  # of the stream's time, within which occupancy sees a tag leave its parking
MIN_QUIET_SECONDS = 1.0  # real seconds without a fix, after which a jump in time is accepted

Event = dict[str, Any]


class Watcher:
    """Turns fixes into visits and forecasts as they arrive, and keeps no coordinate for long.

    The visits are those of `wayfold.summarise` with the run's grid, and their forecasts those of
    `wayfold.predict`. Time is read from the fixes, so a replay may run at any speed.

    Parameters
    ----------
    run
        The folder of a `fit` run, or what `wayfold.fit` returned. With a visits file in its place,
        there are no forecasts.
    {options}

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> visits = wayfold.summarise(simulate_store(12), cell=20)
    >>> run = wayfold.MovementModel(chains=1, sweeps=4).fit(visits).save("runs/store")
    >>> watcher = wayfold.Watcher(run)
    >>> walk = [dict(track_id="ann", time=t, x=1.0 + t, y=2.0) for t in range(30)]
    >>> [event["cell"] for event in watcher.update(walk) if event["event"] == "visit"]
    ['x0y0']
    >>> [(event["track_id"], event["step"], event["cell"]) for event in watcher.close()]
    [('ann', 1, 'x1y0')]
    """

    def __init__(self, run: str | PathLike[str], **options: Any) -> None:
        self.options = chosen = WatcherOptions.resolve(None, options)
        self._forecaster, self.spec = _open(run, chosen)
        self._tracks = LiveTracks(self.spec, chosen.lag, chosen.silence)
        self._reader = MessageReader(chosen, self.spec, self._tracks.dropped)
        self._clock = StreamClock(self.spec.cleaning.max_gap + chosen.lag, self._tracks.dropped)
        self._filters: dict[int, TrackFilter] = {}  # by slot
        self.on_visits: list[Callable[[list[LiveVisit]], None]] = []
        self._arrivals = None
        if (chosen.reach is None) != (chosen.within is None):
            raise WayfoldError("Give `reach=CELL` and `within=SECONDS` together.")
        if chosen.reach is not None and chosen.within is not None:
            if self._forecaster is None:
                raise WayfoldError(f"{run} has no model. `reach=` needs a run of `wayfold fit`.")
            self._arrivals = LiveArrivals(self._forecaster, chosen.reach, chosen.within)
            self.on_visits.append(self._arrivals.observe)
        self._next_report, self._processed_at = inf, -inf
        self._batch, self._n_unprocessed = list[Fix](), 0
        self._batch_since = self._batch_until = -inf  # the stream's time while they arrived

    def update(self, fixes: Any) -> list[Event]:
        """Take in some fixes, and return the events that they complete.

        Parameters
        ----------
        fixes
            A mapping with the columns of a tracks file, a JSON text of one, an MQTT message, a list
            of those, or a data frame. Whatever is unusable is counted in `tally`, and skipped.

        Returns
        -------
        list of dict
            The lines that `wayfold watch` would write: finished visits, and the occupancy.
        """
        clock, n_before = self._clock, self._reader.n_messages
        parsed = self._reader.read(_as_messages(fixes))
        events = self._buffer(clock.admit(parsed, len(self._tracks)))
        # A call of the stages has a fixed cost, so fixes that come singly wait for others.
        is_single = self._reader.n_messages == n_before + 1
        is_recent = 0 <= clock.now - self._processed_at < MAX_BUFFER_SECONDS
        if is_single and is_recent and self._n_unprocessed < MAX_BUFFERED_FIXES:
            return events
        return events + self._process(clock.now)

    def wait(self, seconds: float) -> list[Event]:
        """Let time pass in which no fix has come, so that silent tracks end, and return the events.

        Parameters
        ----------
        seconds
            The real time since the last call.
        """
        clock, events = self._clock, []
        clock.quiet += seconds
        if clock.quiet > MIN_QUIET_SECONDS + 2 * self.spec.cleaning.interval:
            events = self._buffer(clock.accept_ahead())
        if clock.now > self._next_report:
            events += self._report_occupancy(clock.now)
        return events + self._process(clock.now)

    def close(self) -> list[Event]:
        """End every track, and return their last visits."""
        events = self._buffer(self._clock.accept_ahead())
        return events + self._process(self._clock.now, is_last=True)

    def warm_up(self) -> None:
        """Load the compiled code now, so that the first visits do not have to wait for it."""
        spec, interval = self.spec, self.spec.cleaning.interval
        tracks, (west, south, *_) = LiveTracks(spec, 0, None), spec.window
        east, north = unproject(spec.crs, np.array([west + 1e-3]), np.array([south + 1e-3]))
        times = interval * np.arange(300)
        tracks.add([Fix(("", "", ""), time, east[0], north[0], "") for time in times], 0, times[-1])
        tracks.process(times[-1], is_last=True)
        if self._forecaster:
            track, model = TrackFilter(self._forecaster), self._forecaster.model
            track.update({"cell": model.cells[0], **dict.fromkeys(model.features, 0.0)})
            track.likeliest()

    @property
    def problem(self) -> str:
        """Why the first message whose keys were not understood was skipped, or else nothing."""
        return self._reader.problem

    @property
    def tally(self) -> Tally:
        """The numbers so far: of `fixes`, of those `dropped` by cause, of `splits` and `joins`."""
        tracks, fixes = self._tracks, self._reader.n_messages
        dropped = dict(+tracks.dropped)
        return Tally(fixes=fixes, dropped=dropped, splits=tracks.n_splits, joins=tracks.n_joins)

    def _buffer(self, fixes: Iterator[Fix]) -> list[Event]:
        """Collect the fixes for their tracks, and report the occupancy whenever that is due."""
        clock, events = self._clock, list[Event]()
        furthest_back = self.options.every + self.spec.cleaning.max_gap
        for fix in fixes:
            now = clock.newest
            if not self._next_report - furthest_back <= now <= self._next_report:
                events += self._report_occupancy(now)
            self._batch.append(fix)
            self._batch_until = now
            self._n_unprocessed += 1
            if self._n_unprocessed == BATCH_FIXES:
                events += self._process(now)
        return events

    def _flush(self) -> None:
        self._tracks.add(self._batch, self._batch_since, self._batch_until)
        self._batch, self._batch_since = [], self._batch_until

    def _report_occupancy(self, now: float) -> list[Event]:
        """Return the occupancy at the last round time before `now`, and any visits before it."""
        self._flush()
        every, rule = self.options.every, self.spec.trips
        time = round((ceil(now / every - 1e-9) - 1) * every, 3)
        is_due, self._next_report = now > self._next_report, time + every + 1e-6
        if not is_due:  # This is the first fix, or the clock was set back.
            return []
        events: list[Event] = []
        may_have_left_parking = rule and rule.idle and time > self._processed_at + PARKING_SECONDS
        if self._arrivals or self.spec.joins or may_have_left_parking:
            events = self._process(time)
        counts = dict(sorted(self._tracks.occupancy(time).items()))
        event = {"event": "occupancy", "time": time, "counts": counts}
        if self._arrivals:
            unfinished = self._tracks.unfinished_visits(time)
            event |= self._arrivals.forecast(time, unfinished, self._filters)
        return [*events, event]

    def _process(self, now: float, *, is_last: bool = False) -> list[Event]:
        self._flush()
        self._processed_at, self._n_unprocessed = now, 0
        visits = self._tracks.process(now, is_last=is_last) if len(self._tracks) else []
        for listener in self.on_visits:
            listener(visits)
        return list(map(self._visit_event, visits))

    def _visit_event(self, visit: LiveVisit) -> Event:
        keys = {"track_id": visit.track_id, "step": visit.step, "cell": visit.cell}
        event = {"event": "visit", **keys, **visit.features}
        if self._forecaster:
            if visit.step == 0:
                self._filters[visit.slot] = TrackFilter(self._forecaster)
            track = self._filters[visit.slot]
            track.update(event)
            event["next_cell"], event["probability"] = track.likeliest()
        return event


class LiveArrivals:
    """Asks each track's filter whether it will arrive, and reports what happens to the counter."""

    def __init__(self, forecaster: Forecaster, reach: CellSelection, within: float) -> None:
        self._forecaster, self._reach, self._within = forecaster, reach, within
        goal = forecaster.arrival_cache(reach, within).query.goal
        self._goal = {cell_key(forecaster.model.cells[i]) for i in np.flatnonzero(goal)}
        self._counter = ArrivalCounter(within)

    def observe(self, visits: Iterable[LiveVisit]) -> None:
        for visit in visits:
            trip = visit.slot, round(visit.trip_began, 3)
            self._counter.entered(trip, visit.trip_began)
            if visit.cell in self._goal:
                self._counter.arrived(trip, visit.step, visit.began)

    def forecast(
        self, now: float, unfinished: list[LiveVisit], filters: Mapping[int, TrackFilter]
    ) -> Event:
        """Return `expected`, `low` and `high`. Each track's last visit is still going on."""
        self.observe(unfinished)
        probabilities = []
        for slot, visits in groupby(unfinished, attrgetter("slot")):
            *earlier, current = visits
            earlier = earlier[len(earlier) - min(current.step, len(earlier)) :]  # of this trip
            is_new = current.step == len(earlier)
            track = TrackFilter(self._forecaster) if is_new else filters[slot]
            if earlier and not is_new:
                track = deepcopy(track, {id(self._forecaster): self._forecaster})
            for visit in earlier:
                track.update({"cell": visit.cell, **visit.features})
            elapsed = max(now - current.began, 0)
            probabilities.append(
                track.arrival(self._reach, self._within, now_in=current.cell, elapsed=elapsed)
            )
        expected, low, high = self._counter.forecast(now, np.array(probabilities))
        expected = round(expected, 3)
        return {"expected": expected, "low": min(low, expected), "high": max(high, expected)}


def _open(run: str | PathLike[str], options: WatcherOptions) -> tuple[Forecaster | None, VisitSpec]:
    """Return the run's forecaster, if it has one, and its spec with what `options` change."""
    if not isinstance(run, str | PathLike):
        raise WayfoldError("Give the folder of a run, or a visits file. Save a model to get one.")
    path, forecaster = Path(run), None
    if path.is_dir() and read_result(path).get("command") == "fit":
        forecaster = Forecaster(read_fit(path))
    if forecaster and forecaster.model.spec is None:
        raise WayfoldError(
            f"{path} has no grid to cut visits with. Fit a Parquet file that `summarise` wrote."
        )
    spec = (forecaster and forecaster.model.spec) or read_saved_spec(path, SummaryOptions())
    if spec.reading and "homography" in spec.reading.options and options.unit in (None, "px"):
        raise WayfoldError(
            f"The grid of {path} is in metres, from pixels by a homography, which live fixes do "
            "not get. Send metres, and add `unit='m'`."
        )
    zone = options.time_zone and resolve_time_zone(options.time_zone)
    changes: dict[str, Any] = {"joins": options.join or spec.joins}
    changes |= {"time_zone": zone} if zone and spec.daypart else {}
    return forecaster, spec.model_copy(update=changes)


def _as_messages(fixes: Any) -> Iterable[Any]:
    if isinstance(fixes, Mapping | str | bytes) or hasattr(fixes, "payload"):
        return [fixes]
    if hasattr(fixes, "columns") or hasattr(fixes, "__arrow_c_stream__"):
        batches = as_arrow(fixes).to_batches(BATCH_FIXES)
        return chain.from_iterable(batch.to_pylist() for batch in batches)
    if not isinstance(fixes, Iterable):
        raise WayfoldError(f"A {type(fixes).__name__} is no fix. Give dicts, or a data frame.")
    return fixes


# The options are explained where they are declared.
_OPTIONS_HELP = numpydoc_entries(WatcherOptions.model_fields)
Watcher.__doc__ = (inspect.getdoc(Watcher) or "").format(options=_OPTIONS_HELP)
