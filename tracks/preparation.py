"""The scales that turn raw tracks into trips. They follow the data, from a hall to a city."""

from collections import Counter

import numpy as np
from pydantic import Field

from ..errors import WayfoldError
from ..settings import Settings
from .calibration import Cleaning, calibrate
from .cleaning import keep_inside
from .fixes import Fixes, FixStore
from .kalman import Motion, estimate_motion
from .misreading import check_discarding, check_merging
from .projection import choose_crs
from .recipe import SAMPLE, in_metres
from .settings import TripSettings
from .window import Box, data_extent, given_window, widen


class Preparation(Settings):
    crs: str | None
    window: Box
    floors: tuple[str, ...]
    cleaning: Cleaning
    motion: Motion
    extent: float
    """The longer side of the box that holds most fixes, in metres."""
    stay: float
    stay_radius: float
    stride: float
    """The encoder takes a step when the track has moved this far."""
    has_stays: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the rows had ends. They are then not filtered."""


def new_preparation(store: FixStore, settings: TripSettings) -> Preparation:
    crs = choose_crs(store, settings.window)
    sample = in_metres(store.sample(SAMPLE), crs)
    if settings.window:
        window = given_window(settings.window, crs)
    else:
        cell = extent_of(sample) / 50
        window = widen(data_extent(store, crs, cell, one_site=True), cell)
    sample, _ = keep_inside(sample, window, Counter())
    extent = extent_of(sample)
    cleaning = calibrate(sample, settings, extent / 50, geographic=store.geographic)
    check_merging(store, in_metres(store.sample(SAMPLE), crs), window, cleaning, extent / 20)
    check_discarding(store, {})
    if store.has_stays:
        motion = Motion(noise=0, agility=0, speed=cleaning.speed)
    else:
        motion = estimate_motion(sample, cleaning.interval, cleaning.speed, settings.noise)
    # Wide enough for noise and for shuffling about, yet soon crossed by someone who moves on.
    room = min(max(extent / 200, min(extent / 20, 1)), cleaning.speed * settings.stay / 4)
    radius = settings.stay_radius or max(3.5 * cleaning.noise, motion.noise, room)
    return Preparation(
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


def extent_of(sample: Fixes) -> float:
    points = np.column_stack([sample.x, sample.y])
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise WayfoldError("No fix is inside the window. Check --window.")
    # The floor keeps one long stay from shrinking the site to a spot.
    most, nearly_all = (np.ptp(np.quantile(points, [q, 1 - q], 0), 0).max() for q in (0.05, 0.01))
    if not (extent := max(most, nearly_all / 20) or np.ptp(points, axis=0).max()):
        raise WayfoldError("Every fix is at the same spot. Check the position's columns.")
    return float(extent)
