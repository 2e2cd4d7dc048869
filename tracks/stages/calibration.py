"""The scales of cleaning, measured on the data: a 10 Hz tag and a taxi differ in every one."""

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
STILL_DEVIATIONS = 4.5  # noise goes this far once in 25,000 fixes
FEWEST_FIXES = 30  # to tell noise from movement
INDOORS = 500.0  # metres: the longest side of a site that is taken for a building
SILENCE_INDOORS, SILENCE_OUTDOORS = 12 * 3600.0, 14 * 86_400.0  # seconds: the longest silent stay
NEVER = 1e9  # seconds
ABSENCE = 3600.0  # seconds between two rows that are stays, beyond which a new trip begins
PAUSE_OF_STAY = 10.0  # seconds: a shorter row is a step on the way


class Cleaning(Options):
    interval: float
    """The usual seconds between fixes."""
    noise: float
    """The sensor's standard deviation on each axis, in metres."""
    still_radius: float
    """Smoothed fixes this close to their mean are one spot. 0 turns smoothing off."""
    per_track: bool
    """Whether a much noisier track gets a radius of its own."""
    speed: float
    """A brisk speed for these tracks, in metres a second."""
    spike_speed: float
    """Going out and coming back faster than this is a fault."""
    max_speed: float
    """A jump faster than this splits the track."""
    max_gap: float
    resume_radius: float
    """A track that resumes this close after a gap has stayed."""
    longest_silence: float = Field(default=NEVER, exclude_if=lambda it: it == NEVER)
    """A longer gap is no stay, wherever the track resumes."""
    pause_speed: float
    pause_seconds: float


def calibrate(
    sample: Fixes, settings: CleaningOptions, cell: float, *, geographic: bool
) -> Cleaning:
    """`sample` is in metres, with one fix for each track and time."""
    if len(sample.end):
        return _for_stays(sample, settings, cell)
    is_indoors = not geographic and (
        not len(sample.x) or max(np.ptp(sample.x), np.ptp(sample.y)) < INDOORS
    )
    seconds, metres = _steps(sample, 1)
    interval = float(np.median(seconds)) if len(seconds) else 1.0
    white, noise = measure_noise(sample, interval)
    if settings.noise is not None:
        white = noise = settings.noise
    usual_step = float(np.median(metres)) if len(metres) else 0.0
    # Over a couple of seconds, walking stands out from noise.
    seconds, metres = _steps(sample, max(1, round(2 / interval)))
    speeds = (metres / seconds)[metres > 6 * noise]
    speed = float(np.quantile(speeds, 0.75)) if len(speeds) > 0.02 * len(metres) else 1.0
    return Cleaning(
        interval=interval,
        noise=noise,
        still_radius=still_radius(white, noise, interval, cell),
        per_track=settings.noise is None,
        speed=speed,
        spike_speed=settings.max_speed or max(5 * speed, 5),
        max_speed=settings.max_speed or max(10 * speed, 70),  # a walker may board a train
        max_gap=settings.max_gap or max(10 * interval, 30),
        resume_radius=max(cell / 2, 6 * noise, usual_step),
        longest_silence=SILENCE_INDOORS if is_indoors else SILENCE_OUTDOORS,
        pause_speed=speed / 5,
        pause_seconds=max(2, interval),
    )


def _for_stays(sample: Fixes, settings: CleaningOptions, cell: float) -> Cleaning:
    """Stays are neither smoothed nor checked for jumps, and `max_gap` ends their trips."""
    for name in ("noise", "max_speed"):
        if getattr(settings, name) is not None:
            raise WayfoldError(
                f"--{name.replace('_', '-')} is not for rows that are stays. Drop it."
            )
    exact = settings.model_copy(update={"noise": 0.0, "max_gap": settings.max_gap or ABSENCE})
    cleaning = calibrate(sample._replace(end=np.zeros(0)), exact, cell, geographic=False)
    own = {"interval": 1.0, "resume_radius": cell / 2, "pause_seconds": PAUSE_OF_STAY}
    return cleaning.model_copy(update=own | {"longest_silence": NEVER})


def still_radius(white: float, noise: float, interval: float, cell: float) -> float:
    averaged = 2 * int(SMOOTHING_SECONDS / interval + 1e-6) + 1
    left = np.sqrt(noise**2 - white**2 + white**2 / averaged)
    return float(min(STILL_DEVIATIONS * left, cell))


def measure_noise(fixes: Fixes, interval: float) -> tuple[float, float]:
    """The part of the noise that is new at every fix, and all of it.

    A fix misses the line between its neighbours by noise and by real turns. Noise misses by the
    same however far apart the neighbours are, whereas a path's bends grow with the lag.
    """
    lags = [lag for lag in (1, 2, 4, 8, 16, 32) if lag == 1 or lag * interval <= 2]
    bends = [_bend(fixes, lag) for lag in (*lags, 2 * lags[-1])]
    levels = [
        np.sqrt(2 * near - far if far > 1.15 * near else near)
        if 0.5 * near < far < 1.6 * near
        else 0.0
        for near, far in pairwise(bends)
    ]
    white, most = float(levels[0]), float(max(levels))
    return white, most if most > 1.3 * white else white


def _bend(fixes: Fixes, lag: int) -> float:
    """The variance of the noise that would explain the straightest quarter of the fixes."""
    misses = _squared_misses(fixes, lag)
    if len(misses) < FEWEST_FIXES * lag**0.5:
        return 0.0
    # Every track comes here several times, and np.quantile's checks cost more than its work.
    rank, rest = divmod(len(misses) - 1, 4)
    misses.partition(rank)
    quartile = misses[rank] + rest / 4 * (misses[rank + 1 :].min() - misses[rank])
    variance = quartile / (-2 * np.log(0.75))
    return float(variance) if variance > 1e-10 else 0.0  # below that it is rounding


@kernel
def _squared_misses(fixes: Fixes, lag: int) -> NDArray:
    """Of the line between a fix's neighbours, scaled to the noise of one fix."""
    time, x, y = fixes.time, fixes.x, fixes.y
    misses, count = np.empty(len(time)), 0
    for at in range(lag, len(time) - lag):
        before, after = at - lag, at + lag
        if fixes.track[before] == fixes.track[after]:
            share = (time[at] - time[before]) / (time[after] - time[before])
            off_x = x[at] - (1 - share) * x[before] - share * x[after]
            off_y = y[at] - (1 - share) * y[before] - share * y[after]
            misses[count] = (off_x**2 + off_y**2) / (1 + share**2 + (1 - share) ** 2)
            count += 1
    return misses[:count]


def _steps(fixes: Fixes, lag: int) -> tuple[NDArray, NDArray]:
    same = fixes.track[lag:] == fixes.track[:-lag]
    seconds, x, y = ((axis[lag:] - axis[:-lag])[same] for axis in (fixes.time, fixes.x, fixes.y))
    return seconds, np.hypot(x, y)
