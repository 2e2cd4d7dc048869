"""Measures the thresholds of cleaning on a sample of the fixes.

No fixed values would do: a 10 Hz indoor tag and a taxi's GPS differ in every one of them.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ...algorithms.kernels import kernel
from ...core.errors import WayfoldError
from ...core.options import Options
from ..ingest.fixes import Fixes
from ..options import CleaningOptions

SMOOTHING_SECONDS = 0.5  # on each side of a fix
STILL_DEVIATIONS = 4.5  # Noise exceeds this many standard deviations once in 25,000 fixes.
MIN_NOISE_FIXES = 30  # needed to tell noise from movement
INDOORS = 500.0  # metres: the longest side of a site that is taken for a building
SILENCE_INDOORS, SILENCE_OUTDOORS = 12 * 3600.0, 14 * 86_400.0  # seconds: see `longest_silence`
NEVER = 1e9  # seconds
ABSENCE = 3600.0  # seconds between two rows that are stays, beyond which a new trip begins
PAUSE_OF_STAY = 10.0  # seconds: a row that is a shorter stay counts as moving


class Cleaning(Options):
    """The thresholds of cleaning. The field names are part of the visits and model files."""

    interval: float
    """The median seconds between fixes."""
    noise: float
    """The sensor's standard deviation on each axis, in metres."""
    still_radius: float
    """Smoothed fixes this close to their mean are standing still. 0 turns smoothing off."""
    per_track: bool
    """Whether a much noisier track gets a `still_radius` of its own."""
    speed: float
    """The brisk speed: the upper quartile of the speeds while moving, in metres a second."""
    spike_speed: float
    """Going out and coming back faster than this is a fault of the sensor."""
    max_speed: float
    """A jump faster than this splits the track."""
    max_gap: float
    """More seconds than this between two fixes are a gap."""
    resume_radius: float
    """A track that resumes within this many metres after a gap has stayed where it was."""
    longest_silence: float = Field(default=NEVER, exclude_if=lambda seconds: seconds == NEVER)
    """A longer gap splits the track, wherever it resumes."""
    pause_speed: float
    """A track that is slower than this for `pause_seconds` has paused."""
    pause_seconds: float

    @property
    def noise_margin(self) -> float:
        """The metres between two fixes that noise alone can explain."""
        return 8 * self.noise


UNMEASURED = Cleaning(
    interval=1,
    noise=0,
    still_radius=0,
    per_track=False,
    speed=1,
    spike_speed=70,
    max_speed=70,
    max_gap=300,
    resume_radius=0,
    pause_speed=0.2,
    pause_seconds=2,
)
"""What a private release stores in place of measured thresholds. New tracks are measured anew."""


def calibrate(
    sample: Fixes, options: CleaningOptions, cell: float, *, geographic: bool
) -> Cleaning:
    """Measure the thresholds that `options` leaves unset, for cells of `cell` metres.

    `sample` is in metres, with one fix for each track and time. `geographic` says whether it was
    in degrees before.
    """
    if len(sample.end):
        return _calibrate_stays(sample, options, cell)
    is_small = not len(sample.x) or max(np.ptp(sample.x), np.ptp(sample.y)) < INDOORS
    seconds, metres = _displacements(sample, 1)
    interval = float(np.median(seconds)) if len(seconds) else 1.0
    white_noise, noise = measure_noise(sample, interval)
    if options.noise is not None:
        white_noise = noise = options.noise
    median_step = float(np.median(metres)) if len(metres) else 0.0
    # Over a couple of seconds, walking stands out from noise.
    seconds, metres = _displacements(sample, max(1, round(2 / interval)))
    speeds = (metres / seconds)[metres > 6 * noise]
    speed = float(np.quantile(speeds, 0.75)) if len(speeds) > 0.02 * len(metres) else 1.0
    return Cleaning(
        interval=interval,
        noise=noise,
        still_radius=still_radius(white_noise, noise, interval, cell),
        per_track=options.noise is None,
        speed=speed,
        spike_speed=options.max_speed or max(5 * speed, 5),
        max_speed=options.max_speed or max(10 * speed, 70),  # A walker may board a train.
        max_gap=options.max_gap or max(10 * interval, 30),
        resume_radius=max(cell / 2, 6 * noise, median_step),
        longest_silence=SILENCE_INDOORS if is_small and not geographic else SILENCE_OUTDOORS,
        pause_speed=speed / 5,
        pause_seconds=max(2, interval),
    )


def _calibrate_stays(sample: Fixes, options: CleaningOptions, cell: float) -> Cleaning:
    """Return the thresholds for rows that are stays.

    Stays are neither smoothed nor checked for jumps, and `max_gap` ends their trips.
    """
    for name in ("noise", "max_speed"):
        if getattr(options, name) is not None:
            raise WayfoldError(f"`{name}=` is not for rows that are stays. Drop it.")
    noiseless = options.model_copy(update={"noise": 0.0, "max_gap": options.max_gap or ABSENCE})
    cleaning = calibrate(sample._replace(end=np.zeros(0)), noiseless, cell, geographic=False)
    changes = {"interval": 1.0, "resume_radius": cell / 2, "pause_seconds": PAUSE_OF_STAY}
    return cleaning.model_copy(update=changes | {"longest_silence": NEVER})


def still_radius(white_noise: float, noise: float, interval: float, cell: float) -> float:
    """Return how far a standing tag's fixes scatter after smoothing, but at most one cell."""
    n_averaged = 2 * int(SMOOTHING_SECONDS / interval + 1e-6) + 1
    remaining = np.sqrt(noise**2 - white_noise**2 + white_noise**2 / n_averaged)
    return float(min(STILL_DEVIATIONS * remaining, cell))


def measure_noise(fixes: Fixes, interval: float) -> tuple[float, float]:
    """Return the standard deviations of the white noise, and of all noise including slow drift.

    A fix is off the line between its neighbours because of noise and because of real turns. The
    residual from noise is the same at any lag, whereas that from turns grows with the lag.
    """
    lags = [lag for lag in (1, 2, 4, 8, 16, 32) if lag == 1 or lag * interval <= 2]
    variances = [_noise_variance(fixes, lag) for lag in (*lags, 2 * lags[-1])]
    deviations = [
        np.sqrt(2 * near - far if far > 1.15 * near else near)
        if 0.5 * near < far < 1.6 * near
        else 0.0
        for near, far in pairwise(variances)
    ]
    white_noise, largest = float(deviations[0]), float(max(deviations))
    return white_noise, largest if largest > 1.3 * white_noise else white_noise


def _noise_variance(fixes: Fixes, lag: int) -> float:
    """Return the variance of the noise that would explain the smallest quarter of the residuals."""
    squares = _squared_residuals(fixes, lag)
    if len(squares) < MIN_NOISE_FIXES * lag**0.5:
        return 0.0
    # This runs several times for each track, and np.quantile's checks cost more than its work.
    rank, rest = divmod(len(squares) - 1, 4)
    squares.partition(rank)
    quartile = squares[rank] + rest / 4 * (squares[rank + 1 :].min() - squares[rank])
    variance = quartile / (-2 * np.log(0.75))  # the lower quartile of chi-squared with 2 degrees
    return float(variance) if variance > 1e-10 else 0.0  # Anything smaller is rounding error.


@kernel
def _squared_residuals(fixes: Fixes, lag: int) -> NDArray:
    """Return each fix's squared error when it is interpolated from the fixes `lag` steps away.

    The errors are scaled to the noise of a single fix.
    """
    time, x, y = fixes.time, fixes.x, fixes.y
    squares, count = np.empty(len(time)), 0
    for i in range(lag, len(time) - lag):
        before, after = i - lag, i + lag
        if fixes.track[before] == fixes.track[after]:
            weight = (time[i] - time[before]) / (time[after] - time[before])
            dx = x[i] - (1 - weight) * x[before] - weight * x[after]
            dy = y[i] - (1 - weight) * y[before] - weight * y[after]
            squares[count] = (dx**2 + dy**2) / (1 + weight**2 + (1 - weight) ** 2)
            count += 1
    return squares[:count]


def _displacements(fixes: Fixes, lag: int) -> tuple[NDArray, NDArray]:
    """Return the seconds and the metres between fixes of one track that are `lag` steps apart."""
    same = fixes.track[lag:] == fixes.track[:-lag]
    seconds, x, y = ((axis[lag:] - axis[:-lag])[same] for axis in (fixes.time, fixes.x, fixes.y))
    return seconds, np.hypot(x, y)
