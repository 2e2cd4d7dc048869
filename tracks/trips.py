"""Raw tracks as the steps that the destination encoder reads, each labelled with its destination.

Fixes are cleaned and Kalman-filtered, stays are found, and the fixes are thinned to steps.
`read_trips` does that for training, where a fix's destination is its next stay or its track's end.
`live_steps` does it for prediction, and never looks ahead.
"""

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
from .ingest.checks import check_times_advance
from .ingest.fixes import Fixes, FixStore
from .ingest.load import load_fixes
from .options import TripOptions
from .readers.base import Source
from .stages.calibration import Cleaning, calibrate
from .stages.cleaning import (
    LONGEST_SPIKE,
    check_discarding,
    check_merging,
    in_metres,
    is_inside,
    keep_inside,
    split_tracks,
)
from .stages.reused_tags import Stays, find_stays, still_since
from .stages.smoothing import MotionModel, estimate_motion, kalman_filter
from .stages.stays import split_stays, without_time_between
from .stages.tally import Tally, list_causes
from .visit_spec import SAMPLE_FIXES

PREVIEW_FIXES = 150_000  # that a report may draw


class TripSpec(Options):
    """The scales that turn raw tracks into steps. They follow the data, from a hall to a city.

    The names of its fields are keys in `destinations.safetensors`.
    """

    crs: str | None
    """The projection of latitude and longitude. None if the tracks were in metres."""
    window: Box
    floors: tuple[str, ...]
    """The name of each level."""
    cleaning: Cleaning
    motion: MotionModel
    extent: float
    """The site's size: the longer side of the box that holds most fixes, in metres."""
    stay: float
    """A halt of more seconds than this is a stay."""
    stay_radius: float
    """A halt lasts while the track keeps within these metres of its mean."""
    stride: float
    """The encoder takes a step when the track has moved this many metres."""
    has_stays: bool = Field(default=False, exclude_if=lambda has_stays: not has_stays)
    """Whether each row was a stay, with a start and an end. Such rows are not filtered."""


class TrackPreview(NamedTuple):
    """The first tracks, before and after cleaning."""

    raw: Fixes
    filtered: Fixes
    begins: NDArray[np.bool_]  # whether each filtered fix begins a track


@dataclass(frozen=True)
class TripData:
    """All the input as trips of N steps, with S stays, and what a report shows of it."""

    spec: TripSpec
    tally: Tally
    trips: Trips
    files: NDArray[np.int32]  # (N,) the input that each step came from
    people: NDArray[np.int64]  # (N,)
    stay_positions: NDArray[np.float64]  # (S, 3)
    stay_seconds: NDArray[np.float64]  # (S,)
    stay_is_gap: NDArray[np.bool_]  # (S,) whether it shows only as a gap in time
    preview: TrackPreview


def read_trips(sources: Sequence[Source], options: TripOptions) -> TripData:
    """Read raw tracks, choose their scales, and label them one batch of tracks at a time."""
    with scratch_database() as database:
        store = load_fixes(database, sources, options)
        check_times_advance(store)
        spec, dropped = new_trip_spec(store, options), store.dropped.copy()
        done, n_tracks, parts, columns, preview = 0, 0, [], [], None
        for batch in store.batches():
            done += len(batch.time)
            batch = in_metres(batch, spec.crs)
            raw = batch.select(np.arange(min(PREVIEW_FIXES, len(batch.time))))
            if part := label_trips(batch, spec, dropped):
                track_of_piece = part.filtered.track[part.begins]
                n_tracks += len(np.unique(track_of_piece))
                parts.append(part.trips)
                files = store.source_of[track_of_piece][part.trips.steps.tracks]
                stays = part.stay_positions, part.stays.seconds, part.stays.silent
                columns.append((files, _people(part, store), *stays))
                if preview is None:
                    rows = np.flatnonzero(part.filtered.track <= raw.track[-1])[:PREVIEW_FIXES]
                    preview = TrackPreview(raw, part.filtered.select(rows), part.begins[rows])
            report_progress("Preparing", done, int(store.sizes.sum()), "fixes")
    if preview is None:
        raise WayfoldError(
            f"The tracks are too short: nothing is left of {store.rows_read:,} fixes "
            f"({list_causes(dropped)}). Check `id_column=` and `window=`, or raise `max_gap=`."
        )
    trips = Trips.joined(parts)
    splits = int(trips.steps.begins.sum()) - n_tracks
    tally = Tally(fixes=store.rows_read, dropped=dict(+dropped), splits=splits)
    files, people, positions, seconds, is_gap = map(np.concatenate, zip(*columns, strict=True))
    return TripData(spec, tally, trips, files, people, positions, seconds, is_gap, preview)


def new_trip_spec(store: FixStore, options: TripOptions) -> TripSpec:
    """Estimate, from a sample of the fixes, each scale that the options leave unset."""
    crs = choose_crs(store, options.window)
    sample = in_metres(store.sample(SAMPLE_FIXES), crs)
    if options.window:
        window = window_in_metres(options.window, crs)
    else:
        cell = site_extent(sample) / 50
        window = pad_window(data_extent(store, crs, cell, one_site=True), cell)
    sample, _ = keep_inside(sample, window, Counter())
    extent = site_extent(sample)
    cleaning = calibrate(sample, options, extent / 50, geographic=store.geographic)
    check_merging(store, in_metres(store.sample(SAMPLE_FIXES), crs), window, cleaning, extent / 20)
    check_discarding(store, {})
    if store.has_stays:
        motion = MotionModel(noise=0, agility=0, speed=cleaning.speed)
    else:
        motion = estimate_motion(sample, cleaning.interval, cleaning.speed, options.noise)
    # Wide enough for noise and for shuffling about, yet soon crossed by someone who moves on.
    min_radius = min(max(extent / 200, min(extent / 20, 1)), cleaning.speed * options.stay / 4)
    radius = options.stay_radius or max(3.5 * cleaning.noise, motion.noise, min_radius)
    return TripSpec(
        crs=crs,
        window=window,
        floors=tuple(store.floors),
        cleaning=cleaning.model_copy(update={"resume_radius": 2 * radius}),
        motion=motion,
        extent=extent,
        stay=options.stay,
        stay_radius=radius,
        stride=max(extent / 50, 3.5 * cleaning.noise),
        has_stays=store.has_stays,
    )


def site_extent(sample: Fixes) -> float:
    """Return the longer side of the box that holds the middle 90% of the fixes on each axis."""
    points = np.column_stack([sample.x, sample.y])
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise WayfoldError("No fix is inside the window. Check `window=`.")
    # The lower bound keeps one long stay from shrinking the site to a point.
    most, nearly_all = (np.ptp(np.quantile(points, [q, 1 - q], 0), 0).max() for q in (0.05, 0.01))
    if not (extent := max(most, nearly_all / 20) or np.ptp(points, axis=0).max()):
        raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
    return float(extent)


@dataclass(frozen=True)
class LabelledTracks:
    """F clean fixes with their destinations, and the same as trips."""

    filtered: Fixes
    begins: NDArray[np.bool_]  # (F,) the first of a track, or of a piece of one
    stays: Stays
    stay_positions: NDArray[np.float64]  # (stays, 3)
    destinations: NDArray[np.float64]  # (F, 3)
    arrived: NDArray[np.bool_]  # (F,) within a stay
    trips: Trips


def label_trips(fixes: Fixes, spec: TripSpec, dropped: Counter[str]) -> LabelledTracks | None:
    """Clean, filter and label whole tracks, or return None if nothing is left of them.

    It overwrites `fixes`, and counts those that it leaves out in `dropped`.
    """
    cleaning, window = spec.cleaning, spec.window
    if spec.has_stays:
        pieces, _ = split_stays(fixes, is_inside(fixes, window), cleaning.max_gap, None, dropped)
        fixes, begins = without_time_between(pieces), pieces.begins
    else:
        fixes, begins, *_ = split_tracks(*keep_inside(fixes, window, dropped), cleaning, dropped)
        # A track that jumps is still on its way to the same place.
        begins &= _begins_track(fixes) | (np.diff(fixes.time, prepend=0) > cleaning.max_gap)
    if not len(begins):
        return None
    filtered, halt_start, step_fixes, steps = _filter_to_steps(fixes, begins, spec)
    stays = find_stays(fixes.time, halt_start, spec.stay)
    positions = np.column_stack([filtered.x, filtered.y, filtered.floor])
    means = [
        positions[a : b + 1].mean(axis=0) for a, b in zip(stays.first, stays.last, strict=True)
    ]
    stay_positions = np.reshape(means, (-1, 3))
    stay_positions[:, 2] = fixes.floor[stays.first]

    # Each fix belongs to the trip that ends with the next stay's last fix, or with its track's.
    ends = np.union1d(stays.last, np.flatnonzero(np.roll(begins, -1)))
    end_positions, arrivals = positions[ends], ends + 1
    trip_of_stay = np.searchsorted(ends, stays.last)
    end_positions[trip_of_stay], arrivals[trip_of_stay] = stay_positions, stays.first
    departures = np.append(0, ends[:-1] + 1)
    trip = np.repeat(np.arange(len(ends)), ends + 1 - departures)
    destinations, arrived = end_positions[trip], np.arange(len(trip)) >= arrivals[trip]
    start_time, end_time = fixes.time[departures], fixes.time[np.minimum(arrivals, ends)]
    progress = (fixes.time - start_time[trip]) / (end_time - start_time).clip(min=1e-3)[trip]
    labels = destinations[step_fixes], arrived[step_fixes], progress[step_fixes].clip(max=1)
    trips = Trips(steps, *labels, np.diff(step_fixes, append=len(trip)).astype(float))
    return LabelledTracks(filtered, begins, stays, stay_positions, destinations, arrived, trips)


def live_steps(fixes: Fixes, spec: TripSpec) -> tuple[Steps, NDArray, NDArray]:
    """Return the steps, the latest step at each fix, and whether each fix is in the window.

    Each depends on the earlier fixes of its track alone.
    """
    cleaning, (west, south, east, north) = spec.cleaning, spec.window
    inside = is_inside(fixes, spec.window)
    # A track that has not yet entered the window is taken to be at its edge.
    fixes = fixes._replace(x=fixes.x.clip(west, east), y=fixes.y.clip(south, north))
    if spec.has_stays:
        return *_live_steps_of_stays(fixes, inside, spec), inside
    gap_limits = cleaning.max_gap, cleaning.resume_radius, cleaning.longest_silence
    accepted, begins = _clean_causally(
        fixes, inside, cleaning.noise_margin, cleaning.spike_speed, *gap_limits
    )
    *_, step_fixes, steps = _filter_to_steps(fixes.select(accepted), begins[accepted], spec)
    step_rows = np.flatnonzero(accepted)[step_fixes]
    return steps, np.searchsorted(step_rows, np.arange(len(accepted)), side="right") - 1, inside


def _live_steps_of_stays(stays: Fixes, inside: NDArray, spec: TripSpec) -> tuple[Steps, NDArray]:
    """Return the steps, and for each row the latest step when its place is first left."""
    used = inside | _begins_track(stays)
    pieces, rows = split_stays(stays, used, spec.cleaning.max_gap, None, Counter())
    *_, step_fixes, steps = _filter_to_steps(without_time_between(pieces), pieces.begins, spec)
    firsts = np.flatnonzero(pieces.rows)
    # A row that holds no time takes the forecast before it, or else its track's first.
    fix_of_row = np.searchsorted(pieces.fixes.track, stays.track).clip(max=len(rows) - 1)
    fix_of_row[rows[firsts]] = firsts + 1
    has_fix = _begins_track(stays)
    has_fix[rows] = True
    fix_of_row = fix_of_row[np.maximum.accumulate(np.arange(len(used)) * has_fix)]
    return steps, np.searchsorted(step_fixes, fix_of_row, side="right") - 1


def _filter_to_steps(
    fixes: Fixes, begins: NDArray, spec: TripSpec
) -> tuple[Fixes, NDArray, NDArray, Steps]:
    """Filter clean tracks and thin them to steps, from the past alone.

    Returns the filtered fixes, the fix at which each one's halt began, the fix of each step, and
    the steps. Their motion is the heading, the speed, the time halted, and the time under way.
    """
    cleaning, stay = spec.cleaning, spec.stay
    estimate_states = _states_of_stays if spec.has_stays else kalman_filter
    x, v_x, y, v_y = np.ascontiguousarray(estimate_states(fixes, begins, spec.motion).T)
    filtered = fixes._replace(x=x, y=y)
    halt_start = still_since(filtered, begins, spec.stay_radius, cleaning.resume_radius, stay)
    interval = 2 * spec.stride / cleaning.speed
    rows = np.flatnonzero(_is_step(filtered, begins, halt_start, spec.stride, interval, stay))
    time, starts = fixes.time[rows], begins[rows]
    halted = time - fixes.time[halt_start[rows]]
    departure = time[np.maximum.accumulate(np.arange(len(time)) * (starts | (halted > stay)))]
    velocity = np.column_stack([v_x[rows], v_y[rows]])
    speed = np.hypot(*velocity.T)
    heading = velocity.T / (speed + cleaning.pause_speed)
    motion = [*heading, speed, np.log1p(halted / interval), np.log1p((time - departure) / interval)]
    positions = np.column_stack([x[rows], y[rows], fixes.floor[rows]])
    steps = Steps(positions, np.column_stack(motion), halted > stay, starts)
    return filtered, halt_start, rows, steps


def _states_of_stays(fixes: Fixes, begins: NDArray, motion: MotionModel) -> NDArray:
    """Return (F, 4) states like the Kalman filter's. Each stay is reached at the usual speed."""
    move = np.diff(fixes.x + 1j * fixes.y, prepend=0) * ~begins
    velocity = motion.speed * move / np.abs(move).clip(min=1e-9)
    return np.column_stack([fixes.x, velocity.real, fixes.y, velocity.imag])


def _begins_track(fixes: Fixes) -> NDArray:
    return np.diff(fixes.track, prepend=-1) != 0


def _people(part: LabelledTracks, store: FixStore) -> NDArray[np.int64]:
    """Return each step's person. The pieces of one id are one person."""
    fixes_per_step = part.trips.weights.astype(np.int64)
    fixes, rows = part.filtered, np.cumsum(fixes_per_step) - fixes_per_step
    people = fixes.track[rows] if store.people is None else store.people[fixes.track[rows]]
    named = fixes.person[rows] if len(fixes.person) else -1
    return np.where(named >= 0, named, people).astype(np.int64)


@kernel
def _is_step(
    fixes: Fixes, begins: NDArray, halt_start: NDArray, stride: float, interval: float, stay: float
) -> NDArray:
    """Return which fixes are steps: one after each `stride` metres, or else `interval` seconds.

    During a halt they come ever more rarely, so that no stay outlasts the encoder's memory.
    """
    is_step, last = np.zeros(len(begins), np.bool_), 0
    for i in range(len(begins)):
        halted = fixes.time[i] - fixes.time[halt_start[i]]
        halted_before = fixes.time[last] - fixes.time[halt_start[last]]
        if (
            begins[i]
            or (fixes.x[i] - fixes.x[last]) ** 2 + (fixes.y[i] - fixes.y[last]) ** 2 >= stride**2
            or fixes.floor[i] != fixes.floor[last]
            or fixes.time[i] - fixes.time[last] >= max(interval, halted_before)
            or (halted > stay) != (halted_before > stay)
        ):
            is_step[i], last = True, i
    return is_step


@kernel
def _clean_causally(
    fixes: Fixes,
    inside: NDArray,
    noise_margin: float,
    max_speed: float,
    max_gap: float,
    resume_radius: float,
    longest_silence: float,
) -> tuple[NDArray, NDArray]:
    """Return which fixes to accept, and which of those begin a piece of track."""
    accepted, begins = np.zeros(len(inside), np.bool_), np.zeros(len(inside), np.bool_)
    last = n_accepted = n_rejected = 0
    for i in range(len(inside)):
        begin = i == 0 or fixes.track[i] != fixes.track[last] or not inside[last]
        if not begin:
            seconds = fixes.time[i] - fixes.time[last]
            if not inside[i] or seconds == 0:
                continue
            metres = np.hypot(fixes.x[i] - fixes.x[last], fixes.y[i] - fixes.y[last])
            if metres > noise_margin + max_speed * seconds:
                # The side of a jump with more fixes wins, so a wrong first fix is soon dropped.
                if n_rejected < min(n_accepted, LONGEST_SPIKE):
                    n_rejected += 1
                    continue
                begin = n_accepted < LONGEST_SPIKE
            moved = metres > resume_radius or fixes.floor[i] != fixes.floor[last]
            begin |= seconds > max_gap and (moved or seconds > longest_silence)
        accepted[i], begins[i] = True, begin
        last, n_accepted, n_rejected = i, 1 if begin else n_accepted + 1, 0
    return accepted, begins
