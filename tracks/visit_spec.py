"""Everything that turned tracks into visits, so that new tracks can be treated alike."""

from collections import Counter
from math import isclose
from pathlib import Path
from typing import Literal

from pydantic import Field

from ..algorithms.cells import select_cells
from ..core.errors import WayfoldError
from ..core.options import Options
from ..core.progress import log
from .geometry.cells import Grid, Zones
from .geometry.projection import Box, choose_crs, project
from .geometry.window import data_extent, pad_window, window_in_metres
from .geometry.zone_files import read_zones
from .ingest.fixes import Fixes, FixStore
from .options import Features, SummaryOptions
from .stages.calibration import Cleaning, calibrate
from .stages.cleaning import check_merging, keep_inside
from .stages.parking import idle_radius
from .stages.reused_tags import EXAMINED, parking_seconds, possibly_reused
from .stages.sightings import sighting_scales

SAMPLE_FIXES = 500_000  # fixes that set the scales of cleaning


class TripRule(Options):
    """Where a reused tag's trips end."""

    format: Literal[1] = 1
    idle: float | None
    """Standing for these seconds is parking."""
    radius: float
    """Of standing, in metres."""
    end_zone: tuple[str, ...]


class VisitSpec(Options):
    places: Grid | Zones = Field(discriminator="kind")
    crs: str | None
    """The projection of latitude and longitude. None if the tracks were in metres."""
    window: Box
    cleaning: Cleaning
    features: Features
    is_window_given: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the window is the owner's own, and so tells nothing of the fixes."""
    trips: TripRule | None = Field(default=None, exclude_if=lambda rule: rule is None)
    by_zone: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the export named the zones. Of the cleaning, only the interval and gap then count."""
    has_stays: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the rows had ends. The cleaning's `max_gap` is then the absence that ends a trip."""
    keeps_stops: bool = Field(default=False, exclude_if=lambda it: not it)
    """Whether the owner has said that long stops are not parking."""

    @property
    def has_map(self) -> bool:
        return isinstance(self.places, Grid) or bool(self.places.zones)

    def cuts_trips_like(self, other: "VisitSpec") -> bool:
        """A radius that was measured on each period's own fixes differs a little."""
        one, two = self.trips, other.trips
        if not (one and two):
            return one == two
        is_asked_alike = (one.idle, set(one.end_zone)) == (two.idle, set(two.end_zone))
        return is_asked_alike and isclose(one.radius, two.radius, rel_tol=0.25)

    def matches(self, other: "VisitSpec") -> bool:
        """Whether cells and features mean the same in both.

        `rough` and `coarse` only round differently. They pass with a warning, so that default
        visits still serve a run whose default was `coarse`.
        """
        fields = {"places", "crs"}
        if self.model_dump(include=fields) != other.model_dump(include=fields):
            return False
        is_rounded_apart = {self.features, other.features} == {"rough", "coarse"}
        if is_rounded_apart:
            log.warning(
                f"Visits with {other.features} features are taken for {self.features} ones, which "
                f"may cost accuracy. Summarise them with `features={self.features}`."
            )
        return is_rounded_apart or self.features == other.features


def new_visit_spec(store: FixStore, settings: SummaryOptions) -> VisitSpec:
    features = settings.features or "rough"
    if store.by_zone:
        zones = read_zones(Path(settings.zones), None) if settings.zones else Zones(zones=())
        scales = sighting_scales(store.sample(SAMPLE_FIXES), settings)
        named = VisitSpec(
            places=zones,
            crs=None,
            window=zones.bounds,
            cleaning=scales,
            features=features,
            by_zone=True,
            has_stays=store.has_stays,
        )
        return adapt_visit_spec(named, store, settings, is_new=True)
    crs = choose_crs(store, settings.window)
    if settings.cell:
        places: Grid | Zones = Grid(side=settings.cell)
    else:
        places = read_zones(Path(str(settings.zones)), crs, store.floors)
    if settings.window:
        extent = window = window_in_metres(settings.window, crs)
    else:
        extent = covered = data_extent(store, crs, places.scale)
        if isinstance(places, Zones):
            west, south, east, north = zip(extent, places.bounds, strict=True)
            covered = min(west), min(south), max(east), max(north)
        window = pad_window(covered, places.scale)
    cleaning = _calibrated(store, crs, window, places.scale, settings)
    places.check_extent(extent, cleaning.noise)
    recipe = VisitSpec(
        places=places,
        crs=crs,
        window=window,
        is_window_given=bool(settings.window),
        cleaning=cleaning,
        features=features,
        has_stays=store.has_stays,
    )
    return adapt_visit_spec(recipe, store, settings, is_new=True)


def _calibrated(
    store: FixStore, crs: str | None, window: Box, cell: float, settings: SummaryOptions
) -> Cleaning:
    if store.by_zone:
        return sighting_scales(store.sample(SAMPLE_FIXES), settings)
    sample, _ = keep_inside(in_metres(store.sample(SAMPLE_FIXES), crs), window, Counter())
    return calibrate(sample, settings, cell, geographic=store.geographic)


def adapt_visit_spec(
    recipe: VisitSpec, store: FixStore, settings: SummaryOptions, *, is_new: bool = False
) -> VisitSpec:
    """The recipe for these tracks, once they are known to suit it.

    What the settings say of trips goes over what the recipe said.
    """
    _check_kind(recipe, store)
    if recipe.has_stays != store.has_stays:  # fixes and stays have the same cells, but no scale
        cleaning = _calibrated(store, recipe.crs, recipe.window, recipe.places.scale, settings)
        recipe = recipe.model_copy(update={"cleaning": cleaning, "has_stays": store.has_stays})
    sample = in_metres(store.sample(SAMPLE_FIXES), recipe.crs)
    check_merging(store, sample, recipe.window, recipe.cleaning, recipe.places.scale)
    if settings.keep_stops and settings.split_idle:
        raise WayfoldError("Give one of `keep_stops=True` and `split_idle=`.")
    if settings.keep_stops:
        recipe = recipe.model_copy(update={"keeps_stops": True})
    recipe = _with_rule(recipe, store, settings)
    # A prediction reads new tracks exactly as its run did.
    is_prediction = not (is_new or settings.grid)
    return recipe if is_prediction else _with_parking(recipe, store, settings)


def _check_kind(recipe: VisitSpec, store: FixStore) -> None:
    if store.by_zone and not recipe.by_zone:
        raise WayfoldError("The tracks only name zones, and the saved grid needs coordinates.")
    if recipe.by_zone and not store.by_zone:
        raise WayfoldError("The saved grid is for exports that name zones. Add `zone_column=`.")
    if store.geographic != (recipe.crs is not None):
        now, then = ("degrees", "metres") if store.geographic else ("metres", "degrees")
        raise WayfoldError(f"The tracks are in {now}, and the saved grid is for {then}.")


def _with_parking(recipe: VisitSpec, store: FixStore, settings: SummaryOptions) -> VisitSpec:
    """Parked time must not pass for dwell. An end zone shows that tags are reused; else ask."""
    if recipe.keeps_stops or (recipe.trips and recipe.trips.idle):
        return recipe
    if not (wanted := possibly_reused(store)).any():
        return recipe
    fixes = in_metres(store.first_fixes(wanted, EXAMINED), recipe.crs)
    if not (idle := parking_seconds(store, fixes, recipe.window, recipe.cleaning)):
        return recipe
    if recipe.trips:
        log.info(f"Tags are parked between their trips, so `split_idle=` is {idle:g}.")
        return _with_rule(recipe, store, settings.model_copy(update={"split_idle": idle}))
    raise WayfoldError(
        f"Tags such as {store.tracks[fixes.track[0]]} stand still for much of the time. They could "
        f"be parked between trips, as carts are: add `split_idle={idle:g}` to cut the trips and "
        "drop the parked time. If those stops are dwell, add `keep_stops=True`."
    )


def _with_rule(recipe: VisitSpec, store: FixStore, settings: SummaryOptions) -> VisitSpec:
    if not (settings.split_idle or settings.idle_radius or settings.end_zone):
        return recipe
    saved = recipe.trips or TripRule(idle=None, radius=0, end_zone=())
    idle, radius = settings.split_idle or saved.idle, settings.idle_radius or saved.radius
    if settings.idle_radius and not idle:
        raise WayfoldError("`idle_radius=` is for `split_idle=`. Add that, or drop this.")
    if idle and not radius and not (store.by_zone or store.has_stays):
        sample = in_metres(store.sample(SAMPLE_FIXES), recipe.crs)
        sample, _ = keep_inside(sample, recipe.window, Counter())
        radius = idle_radius(sample, idle, recipe.cleaning, recipe.places.scale)
    if settings.end_zone and store.by_zone:
        select_cells(store.floors, settings.end_zone, "`end_zone=`")
    elif settings.end_zone and isinstance(recipe.places, Zones):
        zones = recipe.places.zones
        names = [f"{it.name}@{on}" if on else it.name for it in zones for on in store.floors]
        select_cells(names, settings.end_zone, "`end_zone=`")
    rule = TripRule(idle=idle, radius=radius, end_zone=settings.end_zone or saved.end_zone)
    return recipe.model_copy(update={"trips": rule})


def in_metres(fixes: Fixes, crs: str | None) -> Fixes:
    x, y = project(crs, fixes.x, fixes.y)
    return fixes._replace(x=x, y=y)
