"""All of an owner's tracks as trips, with what a report shows of their preparation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..algorithms.destinations.steps import Steps, Trips
from ..algorithms.kernels import kernel
from ..core.errors import WayfoldError
from ..core.options import Options
from ..core.progress import report_progress
from .database import scratch_database
from .geometry.window import Box, choose_crs, data_extent, pad_window, window_in_metres
from .ingest.fixes import Fixes, FixStore, check_times_advance, load_fixes
from .ingest.sources import Source
from .options import TripOptions
from .stages.calibration import Cleaning, calibrate
from .stages.cleaning import (
    LONGEST_SPIKE,
    check_discarding,
    check_merging,
    is_inside,
    keep_inside,
    split_tracks,
)
from .stages.smoothing import MotionModel, estimate_motion, kalman_filter
from .stages.stays import Stays, find_stays, split_stays, still_since, without_time_between
from .stages.tally import Tally, list_causes
from .visit_spec import SAMPLE_FIXES, in_metres

# The scales that turn raw tracks into trips. They follow the data, from a hall to a city.


class TripSpec(Options):
    crs: str | None
    window: Box
    floors: tuple[str, ...]
    cleaning: Cleaning
    motion: MotionModel
    extent: float
    """The longer side of the box that holds most fixes, in metres."""
    stay: float
    stay_radius: float
    stride: float
    """The encoder takes a step when the track has moved this far."""
    has_stays: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the rows had ends. They are then not filtered."""


def new_trip_spec(store: FixStore, settings: TripOptions) -> TripSpec:
    crs = choose_crs(store, settings.window)
    sample = in_metres(store.sample(SAMPLE_FIXES), crs)
    if settings.window:
        window = window_in_metres(settings.window, crs)
    else:
        cell = site_extent(sample) / 50
        window = pad_window(data_extent(store, crs, cell, one_site=True), cell)
    sample, _ = keep_inside(sample, window, Counter())
    extent = site_extent(sample)
    cleaning = calibrate(sample, settings, extent / 50, geographic=store.geographic)
    check_merging(store, in_metres(store.sample(SAMPLE_FIXES), crs), window, cleaning, extent / 20)
    check_discarding(store, {})
    if store.has_stays:
        motion = MotionModel(noise=0, agility=0, speed=cleaning.speed)
    else:
        motion = estimate_motion(sample, cleaning.interval, cleaning.speed, settings.noise)
    # Wide enough for noise and for shuffling about, yet soon crossed by someone who moves on.
    room = min(max(extent / 200, min(extent / 20, 1)), cleaning.speed * settings.stay / 4)
    radius = settings.stay_radius or max(3.5 * cleaning.noise, motion.noise, room)
    return TripSpec(
        crs=crs,
        window=window,
        floors=tuple(store.floors),
        cleaning=cleaning.model_copy(update={"resume_radius": 2 * radius}),
        motion=motion,
        extent=extent,
        stay=settings.stay,
        stay_radius=radius,
        stride=max(extent / 50, 3.5 * cleaning.noise),
        has_stays=store.has_stays,
    )


def site_extent(sample: Fixes) -> float:
    points = np.column_stack([sample.x, sample.y])
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise WayfoldError("No fix is inside the window. Check `window=`.")
    # The floor keeps one long stay from shrinking the site to a spot.
    most, nearly_all = (np.ptp(np.quantile(points, [q, 1 - q], 0), 0).max() for q in (0.05, 0.01))
    if not (extent := max(most, nearly_all / 20) or np.ptp(points, axis=0).max()):
        raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
    return float(extent)


# Raw tracks to the encoder's steps, each with the stay or the end that it leads to.


class Followed(NamedTuple):
    """What is known of clean tracks at each fix, from the past alone."""

    filtered: Fixes
    since: NDArray[np.int64]  # as `still_since` gives it
    taken: NDArray[np.int64]  # the fixes at which the encoder steps
    steps: Steps


@dataclass(frozen=True)
class LabelledTracks:
    """Clean tracks, and where hindsight says that they went."""

    filtered: Fixes
    begins: NDArray[np.bool_]
    stays: Stays
    stops: NDArray[np.float64]  # (stays, 3) spots
    goals: NDArray[np.float64]  # (fixes, 3)
    arrived: NDArray[np.bool_]  # (fixes,) within a stay
    trips: Trips


def label_trips(
    fixes: Fixes, preparation: TripSpec, dropped: Counter[str]
) -> LabelledTracks | None:
    """Clean, filter and label whole tracks. It overwrites `fixes`."""
    cleaning, window = preparation.cleaning, preparation.window
    if preparation.has_stays:
        pieces, _ = split_stays(fixes, is_inside(fixes, window), cleaning.max_gap, None, dropped)
        fixes, begins = without_time_between(pieces), pieces.begins
    else:
        fixes, begins, *_ = split_tracks(*keep_inside(fixes, window, dropped), cleaning, dropped)
        # A track that jumps is still on its way to the same place.
        begins &= _new_tracks(fixes) | (np.diff(fixes.time, prepend=0) > cleaning.max_gap)
    if not len(begins):
        return None
    filtered, since, taken, steps = follow(fixes, begins, preparation)
    stays = find_stays(fixes.time, since, preparation.stay)
    spots = np.column_stack([filtered.x, filtered.y, filtered.floor])
    stops = np.array([spots[a : b + 1].mean(axis=0) for a, b in zip(*stays[:2], strict=True)])
    stops = stops.reshape(-1, 3)
    stops[:, 2] = fixes.floor[stays.first]

    # Each fix belongs to the trip that ends with the next stay's last fix, or with its track's.
    ends = np.union1d(stays.last, np.flatnonzero(np.roll(begins, -1)))
    places, arrivals = spots[ends], ends + 1
    of_stay = np.searchsorted(ends, stays.last)
    places[of_stay], arrivals[of_stay] = stops, stays.first
    departures = np.append(0, ends[:-1] + 1)
    trip = np.repeat(np.arange(len(ends)), ends + 1 - departures)
    arrived = np.arange(len(trip)) >= arrivals[trip]
    left, due = fixes.time[departures], fixes.time[np.minimum(arrivals, ends)]
    progress = (fixes.time - left[trip]) / (due - left).clip(min=1e-3)[trip]
    covered = np.diff(taken, append=len(trip))
    trips = Trips(
        steps,
        places[trip[taken]],
        arrived[taken],
        progress[taken].clip(max=1),
        covered.astype(float),
    )
    return LabelledTracks(filtered, begins, stays, stops, places[trip], arrived, trips)


def follow(fixes: Fixes, begins: NDArray, preparation: TripSpec) -> Followed:
    cleaning, stay = preparation.cleaning, preparation.stay
    filter_of_kind = _states_of_stays if preparation.has_stays else kalman_filter
    x, east, y, north = np.ascontiguousarray(filter_of_kind(fixes, begins, preparation.motion).T)
    filtered = fixes._replace(x=x, y=y)
    since = still_since(filtered, begins, preparation.stay_radius, cleaning.resume_radius, stay)
    patience = 2 * preparation.stride / cleaning.speed
    taken = np.flatnonzero(_takes_step(filtered, begins, since, preparation.stride, patience, stay))
    time, starts = fixes.time[taken], begins[taken]
    still = time - fixes.time[since[taken]]
    set_out = time[np.maximum.accumulate(np.arange(len(time)) * (starts | (still > stay)))]
    velocity = np.column_stack([east[taken], north[taken]])
    speed = np.hypot(*velocity.T)
    motion = [
        *(velocity.T / (speed + cleaning.pause_speed)),
        speed,
        np.log1p(still / patience),
        np.log1p((time - set_out) / patience),
    ]
    spots = np.column_stack([x[taken], y[taken], fixes.floor[taken]])
    return Followed(
        filtered, since, taken, Steps(spots, np.column_stack(motion), still > stay, starts)
    )


def live_steps(fixes: Fixes, preparation: TripSpec) -> tuple[Steps, NDArray, NDArray]:
    """The steps, each fix's latest one, and the fixes in the window. It never looks ahead."""
    cleaning = preparation.cleaning
    west, south, east, north = preparation.window
    inside = is_inside(fixes, preparation.window)
    # A track that has not yet entered the window is taken to be at its edge.
    fixes = fixes._replace(x=fixes.x.clip(west, east), y=fixes.y.clip(south, north))
    if preparation.has_stays:
        return *_follow_stays(fixes, inside, preparation), inside
    limits = 8 * cleaning.noise, cleaning.spike_speed, cleaning.max_gap, cleaning.resume_radius
    trusted, begins = _screen(fixes, inside, *limits, cleaning.longest_silence)
    followed = follow(fixes.select(trusted), begins[trusted], preparation)
    at = np.flatnonzero(trusted)[followed.taken]
    return followed.steps, np.searchsorted(at, np.arange(len(trusted)), side="right") - 1, inside


def _follow_stays(stays: Fixes, inside: NDArray, preparation: TripSpec) -> tuple[Steps, NDArray]:
    """The steps, and for each row the latest one when its place is first left."""
    used = inside | _new_tracks(stays)
    pieces, rows = split_stays(stays, used, preparation.cleaning.max_gap, None, Counter())
    followed = follow(without_time_between(pieces), pieces.begins, preparation)
    firsts = np.flatnonzero(pieces.rows)
    # A row that holds no time takes the forecast before it, or else its track's first.
    fix_of = np.searchsorted(pieces.fixes.track, stays.track).clip(max=len(rows) - 1)
    fix_of[rows[firsts]] = firsts + 1
    is_own = _new_tracks(stays)
    is_own[rows] = True
    fix_of = fix_of[np.maximum.accumulate(np.arange(len(used)) * is_own)]
    return followed.steps, np.searchsorted(followed.taken, fix_of, side="right") - 1


def _states_of_stays(fixes: Fixes, begins: NDArray, motion: MotionModel) -> NDArray:
    """As the Kalman filter's. A stay is reached at the usual speed, from the one before it."""
    step = np.diff(fixes.x + 1j * fixes.y, prepend=0) * ~begins
    velocity = motion.speed * step / np.abs(step).clip(min=1e-9)
    return np.column_stack([fixes.x, velocity.real, fixes.y, velocity.imag])


def _new_tracks(fixes: Fixes) -> NDArray:
    return np.diff(fixes.track, prepend=-1) != 0


@kernel
def _screen(
    fixes: Fixes,
    inside: NDArray,
    slack: float,
    speed: float,
    max_gap: float,
    resume: float,
    longest_silence: float,
) -> tuple[NDArray, NDArray]:
    """Which fixes to believe, and which of those begin a piece of track."""
    trusted, begins = np.zeros(len(inside), np.bool_), np.zeros(len(inside), np.bool_)
    last = believed = doubted = 0
    for at in range(len(inside)):
        begin = at == 0 or fixes.track[at] != fixes.track[last] or not inside[last]
        if not begin:
            seconds = fixes.time[at] - fixes.time[last]
            if not inside[at] or seconds == 0:
                continue
            metres = np.hypot(fixes.x[at] - fixes.x[last], fixes.y[at] - fixes.y[last])
            if metres > slack + speed * seconds:
                # Whichever side has more fixes is right, so a wild first fix does not rule.
                if doubted < min(believed, LONGEST_SPIKE):
                    doubted += 1
                    continue
                begin = believed < LONGEST_SPIKE
            moved = metres > resume or fixes.floor[at] != fixes.floor[last]
            begin |= seconds > max_gap and (moved or seconds > longest_silence)
        trusted[at], begins[at] = True, begin
        last, believed, doubted = at, 1 if begin else believed + 1, 0
    return trusted, begins


@kernel
def _takes_step(
    fixes: Fixes, begins: NDArray, since: NDArray, stride: float, patience: float, stay: float
) -> NDArray:
    """A step for each stride, and ever fewer during a halt, so that no stay outlasts the memory."""
    takes, last = np.zeros(len(begins), np.bool_), 0
    for at in range(len(begins)):
        still, was_still = (
            fixes.time[at] - fixes.time[since[at]],
            fixes.time[last] - fixes.time[since[last]],
        )
        if (
            begins[at]
            or (fixes.x[at] - fixes.x[last]) ** 2 + (fixes.y[at] - fixes.y[last]) ** 2 >= stride**2
            or fixes.floor[at] != fixes.floor[last]
            or fixes.time[at] - fixes.time[last] >= max(patience, was_still)
            or (still > stay) != (was_still > stay)
        ):
            takes[at], last = True, at
    return takes


DRAWN = 150_000  # fixes


@dataclass(frozen=True)
class TripData:
    preparation: TripSpec
    tally: Tally
    trips: Trips
    sources: NDArray[np.int32]  # of each step
    people: NDArray[np.int64]  # of each step
    stops: NDArray[np.float64]  # (stays, 3) spots
    seconds: NDArray[np.float64]  # (stays,)
    silent: NDArray[np.bool_]  # (stays,) found as a gap in time
    raw: Fixes  # the first tracks, as read
    filtered: Fixes  # the same, once clean
    begins: NDArray[np.bool_]  # of each filtered fix


def read_trips(sources: Sequence[Source], settings: TripOptions) -> TripData:
    with scratch_database() as database:
        store = load_fixes(database, sources, settings)
        check_times_advance(store)
        preparation, source_of = new_trip_spec(store, settings), store.source_of
        dropped, done, tracks = store.dropped.copy(), 0, 0
        trips, found, drawn = [], [], None
        for batch in store.batches():
            done += len(batch.time)
            batch = in_metres(batch, preparation.crs)
            raw = batch.select(np.arange(min(DRAWN, len(batch.time))))
            if part := label_trips(batch, preparation, dropped):
                owners = part.filtered.track[part.begins]
                tracks += len(np.unique(owners))
                trips.append(part.trips)
                origins = source_of[owners][part.trips.steps.tracks]
                found.append(
                    (
                        origins,
                        _people(part, store),
                        part.stops,
                        part.stays.seconds,
                        part.stays.silent,
                    )
                )
                shown = np.flatnonzero(part.filtered.track <= raw.track[-1])[:DRAWN]
                drawn = drawn or (raw, part.filtered.select(shown), part.begins[shown])
            report_progress("Preparing", done, int(store.sizes.sum()), "fixes")
    if not drawn:
        raise WayfoldError(
            f"The tracks are too short: nothing is left of {store.rows_read:,} fixes "
            f"({list_causes(dropped)}). Check `id_column=` and `window=`, or raise `max_gap=`."
        )
    whole = Trips.joined(trips)
    splits = int(whole.steps.begins.sum()) - tracks
    tally = Tally(fixes=store.rows_read, dropped=dict(+dropped), splits=splits)
    origins, people, stops, seconds, silent = map(np.concatenate, zip(*found, strict=True))
    return TripData(preparation, tally, whole, origins, people, stops, seconds, silent, *drawn)


def _people(part: LabelledTracks, store: FixStore) -> NDArray[np.int64]:
    """Each step's person. The pieces of one id are one person."""
    covered = part.trips.weights.astype(np.int64)
    fixes, at = part.filtered, np.cumsum(covered) - covered
    people = fixes.track[at] if store.people is None else store.people[fixes.track[at]]
    named = fixes.person[at] if len(fixes.person) else -1
    return np.where(named >= 0, named, people).astype(np.int64)
