"""`VisitSpec`: everything that decides how tracks become visits, and how it is chosen from data.

It is saved with the visits and with each model, so that new tracks can be treated alike. Users know
it as the saved grid, which `grid=` names.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import isclose
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..algorithms.cells import select_cells
from ..core.errors import WayfoldError
from ..core.options import Options
from ..core.progress import log
from .geometry.cells import PRIVATE, FoundPlaces, Grid, Zones
from .geometry.window import (
    Box,
    choose_crs,
    data_extent,
    pad_window,
    rounded_outward,
    window_in_metres,
)
from .geometry.zone_files import read_zones
from .ingest.fixes import Fixes, FixStore
from .ingest.saved_reading import SavedReading
from .options import Features, SummaryOptions
from .stages.calibration import UNMEASURED, Cleaning, calibrate
from .stages.cleaning import check_merging, in_metres, keep_inside
from .stages.parking import idle_radius
from .stages.reused_tags import EXAMINED_FIXES, possibly_reused, suggest_idle
from .stages.segmentation import chosen_features
from .stages.sightings import calibrate_sightings
from .stages.stage import MeasuredVisits

SAMPLE_FIXES = 500_000  # on which the thresholds of cleaning are measured
PLACE_RADIUS, PLACE_STAY = 100.0, 300.0  # metres and seconds, as is usual for GPS


class TripRule(Options):
    """Where the trips of a reused tag end. The field names are part of the stored spec."""

    format: Literal[1] = 1
    idle: float | None
    """A tag that stands for this many seconds is parked."""
    radius: float
    """A tag stands while it keeps within this many metres of its mean position."""
    end_zone: tuple[str, ...]
    """A trip ends on leaving these cells."""


class VisitSpec(Options):
    """How tracks become visits. The field names are part of the visits and model files."""

    places: Grid | Zones | FoundPlaces = Field(discriminator="kind")
    """The cells, under the name that stored files give them."""
    crs: str | None
    """The projection of latitude and longitude. None if the tracks were in metres."""
    window: Box
    """Fixes outside these west, south, east and north edges, in metres, are dropped."""
    cleaning: Cleaning
    features: Features
    is_window_given: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the user gave the window, which then reveals nothing about the fixes."""
    trips: TripRule | None = Field(default=None, exclude_if=lambda rule: rule is None)
    by_zone: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the input named the zones. Of the cleaning, only the interval and gap then count."""
    has_stays: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the rows had ends. The cleaning's `max_gap` is then the absence that ends a trip."""
    keeps_stops: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether the user has said that long stops are not parking."""
    joins: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether tracks that the tracker has cut are joined."""
    daypart: int | None = Field(default=None, exclude_if=lambda hours: hours is None)
    """The hours in a block of the day, if visits have `daypart` and `weekend`."""
    time_zone: str | None = Field(default=None, exclude_if=lambda zone: zone is None)
    """The clock of those two features, for later times that are in UTC."""
    in_pixels: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether every length is in an image's pixels, with y downward, and not in metres."""
    reading: SavedReading | None = Field(default=None, exclude_if=lambda saved: saved is None)
    """The columns and units that the user named."""

    @property
    def has_map(self) -> bool:
        """Whether the cells have shapes to draw."""
        return isinstance(self.places, Grid) or bool(self.places.zones)

    def matches(self, other: "VisitSpec", *, any_zones: bool = False) -> bool:
        """Return whether cells and features mean the same in both, or have `any_zones`."""
        fields = {"places", "crs", "features", "daypart", "in_pixels"}
        if any_zones and self.places.kind == other.places.kind == "zones":
            fields -= {"places", "crs"}
        own, others = (spec.with_found_places_among(()) for spec in (self, other))
        return own.model_dump(include=fields) == others.model_dump(include=fields)

    def with_found_places_among(self, cells: Iterable[object] | None = None) -> "VisitSpec":
        """Forget where found places are, but for the public ones among `cells`, or all of those.

        A grid, and the user's own zones, stay whole.
        """
        if not isinstance(places := self.places, FoundPlaces):
            return self
        zones = [zone for zone in places.zones if not zone.name.startswith(PRIVATE)]
        if cells is not None:
            names = {str(cell).partition("@")[0] for cell in cells}
            zones = [zone for zone in zones if zone.name in names]
        return self.model_copy(update={"places": places.with_zones(zones)})

    def cuts_trips_like(self, other: "VisitSpec") -> bool:
        """Return whether trips end alike in both. Radii that were measured may differ a little."""
        own, others = self.trips, other.trips
        if not (own and others):
            return own == others
        is_same_rule = (own.idle, set(own.end_zone)) == (others.idle, set(others.end_zone))
        return is_same_rule and isclose(own.radius, others.radius, rel_tol=0.25)

    def name_cells(
        self, visits: MeasuredVisits, floors: Sequence[str]
    ) -> tuple[list[str], NDArray]:
        """Return the names of the distinct cells, and each visit's index among them."""
        codes, code_of = np.unique(visits.code, return_inverse=True)
        cells, cell_of = np.unique(code_of * len(floors) + visits.floor, return_inverse=True)
        names = [
            self.cell_name(int(codes[code]), floors[floor])
            for code, floor in zip(*np.divmod(cells, len(floors)), strict=True)
        ]
        return names, cell_of

    def features_of(self, visits: MeasuredVisits) -> dict[str, NDArray]:
        """Return the feature columns, without `daypart` and `weekend`, which need a clock."""
        sizes = self.places.corners_and_sizes(visits.code)[:, 2]
        features = chosen_features(self.features, visits.measures, sizes)
        if self.by_zone or isinstance(self.places, FoundPlaces):  # Such visits have no path.
            return {name: column for name, column in features.items() if name == "log_dwell"}
        return features

    def cell_name(self, code: int, floor: str) -> str:
        """Return the name of one cell. If the input names its zones, `floor` is that already."""
        return floor if self.by_zone else self.places.name(code) + (floor and f"@{floor}")


def new_visit_spec(store: FixStore, options: SummaryOptions) -> VisitSpec:
    """Make a spec from the options, and measure on the fixes whatever they leave unset."""
    cells: Grid | Zones
    if store.by_zone:
        cells = read_zones(options.zones, None) if options.zones else Zones(zones=())
        crs, window = None, cells.bounds
        cleaning = calibrate_sightings(store.sample(SAMPLE_FIXES), options)
    else:
        crs = choose_crs(store, options.window)
        if options.cell:
            cells = Grid(side=options.cell)
        elif options.places:
            radius, stay = options.place_radius or PLACE_RADIUS, options.place_stay or PLACE_STAY
            cells = FoundPlaces(zones=(), radius=radius, stay=stay)
        else:
            cells = read_zones(options.zones or "", crs, store.floors)
        if options.window:
            extent = window = window_in_metres(options.window, crs)
        else:
            extent = covered = data_extent(store, crs, cells.scale)
            if isinstance(cells, Zones) and cells.zones:
                west, south, east, north = zip(extent, cells.bounds, strict=True)
                covered = min(west), min(south), max(east), max(north)
            window = pad_window(covered, cells.scale)
            if options.places:  # The outermost stay may be a home.
                window = rounded_outward(window)
        cleaning = _calibrate(store, crs, window, cells.scale, options)
        cells.check_extent(extent, cleaning.noise)
    spec = VisitSpec(
        places=cells,
        crs=crs,
        window=window,
        is_window_given=bool(options.window),
        cleaning=cleaning,
        features=options.features or "rough",
        by_zone=store.by_zone,
        has_stays=store.has_stays,
        in_pixels=_is_in_pixels(store, options),
        reading=SavedReading.of(store.sources[0], options),
    )
    return adapt_visit_spec(spec, store, options, is_new=True)


def adapt_visit_spec(
    spec: VisitSpec, store: FixStore, options: SummaryOptions, *, is_new: bool = False
) -> VisitSpec:
    """Check that the fixes suit `spec`, and return it with what `options` say about trips."""
    _check_same_kind(spec, store)
    if spec.in_pixels != _is_in_pixels(store, options):
        saved = "pixels. Add `unit='px'`" if spec.in_pixels else "metres. Add `homography=FILE`"
        raise WayfoldError(f"The saved grid is for {saved}.")
    if (options.place_radius or options.place_stay) and not options.places:
        raise WayfoldError("`place_radius=` and `place_stay=` are for `places=True`. Add that.")
    # Fixes and stays can share cells, but no thresholds.
    if spec.has_stays != store.has_stays or spec.cleaning == UNMEASURED:
        cleaning = _calibrate(store, spec.crs, spec.window, spec.places.scale, options)
        spec = spec.model_copy(update={"cleaning": cleaning, "has_stays": store.has_stays})
    sample = in_metres(store.sample(SAMPLE_FIXES), spec.crs)
    check_merging(store, sample, spec.window, spec.cleaning, spec.places.scale)
    if options.keep_stops and options.split_idle:
        raise WayfoldError("Give one of `keep_stops=True` and `split_idle=`.")
    overrides = {
        "keeps_stops": options.keep_stops or spec.keeps_stops,
        "daypart": options.daypart or spec.daypart,
        "joins": options.join or spec.joins,
    }
    spec = _with_trip_rule(spec.model_copy(update=overrides), store, options)
    # A prediction reads new tracks exactly as its run did.
    is_prediction = not (is_new or options.grid)
    return spec if is_prediction else _with_detected_parking(spec, store, options)


def _calibrate(
    store: FixStore, crs: str | None, window: Box, cell: float, options: SummaryOptions
) -> Cleaning:
    if store.by_zone:
        return calibrate_sightings(store.sample(SAMPLE_FIXES), options)
    return calibrate(_sample_inside(store, crs, window), options, cell, geographic=store.geographic)


def _sample_inside(store: FixStore, crs: str | None, window: Box) -> Fixes:
    return keep_inside(in_metres(store.sample(SAMPLE_FIXES), crs), window, Counter())[0]


def _is_in_pixels(store: FixStore, options: SummaryOptions) -> bool:
    return options.unit == "px" and not (options.homography or store.geographic or store.by_zone)


def _check_same_kind(spec: VisitSpec, store: FixStore) -> None:
    if store.by_zone and not spec.by_zone:
        raise WayfoldError("The tracks only name zones, and the saved grid needs coordinates.")
    if spec.by_zone and not store.by_zone:
        raise WayfoldError("The saved grid is for exports that name zones. Add `zone_column=`.")
    if store.geographic != (spec.crs is not None):
        given, saved = ("degrees", "metres") if store.geographic else ("metres", "degrees")
        raise WayfoldError(f"The tracks are in {given}, and the saved grid is for {saved}.")


def _with_trip_rule(spec: VisitSpec, store: FixStore, options: SummaryOptions) -> VisitSpec:
    """Override the spec's trip rule with the options, and measure its radius if it has none."""
    if not (options.split_idle or options.idle_radius or options.end_zone):
        return spec
    saved = spec.trips or TripRule(idle=None, radius=0, end_zone=())
    idle, radius = options.split_idle or saved.idle, options.idle_radius or saved.radius
    if options.idle_radius and not idle:
        raise WayfoldError("`idle_radius=` is for `split_idle=`. Add that, or drop this.")
    if idle and not radius and not (store.by_zone or store.has_stays):
        sample = _sample_inside(store, spec.crs, spec.window)
        radius = idle_radius(sample, idle, spec.cleaning, spec.places.scale)
    # Refuse an end zone that does not exist. A grid has no list of names to check.
    if options.end_zone and store.by_zone:
        select_cells(store.floors, options.end_zone, "`end_zone=`")
    elif options.end_zone and isinstance(spec.places, Zones) and spec.places.zones:
        suffixes = [floor and f"@{floor}" for floor in store.floors]
        names = [zone.name + suffix for zone in spec.places.zones for suffix in suffixes]
        select_cells(names, options.end_zone, "`end_zone=`")
    rule = TripRule(idle=idle, radius=radius, end_zone=options.end_zone or saved.end_zone)
    return spec.model_copy(update={"trips": rule})


def _with_detected_parking(spec: VisitSpec, store: FixStore, options: SummaryOptions) -> VisitSpec:
    """Keep parked time from counting as dwell, if the tags look parked and no option covers it.

    An end zone shows that the tags are reused, so the idle time is then chosen from the data.
    Otherwise the user has to decide.
    """
    if spec.keeps_stops or (spec.trips and spec.trips.idle) or isinstance(spec.places, FoundPlaces):
        return spec
    if not (candidates := possibly_reused(store)).any():
        return spec
    fixes = in_metres(store.first_fixes(candidates, EXAMINED_FIXES), spec.crs)
    if not (idle := suggest_idle(store, fixes, spec.window, spec.cleaning)):
        return spec
    if spec.trips:
        log.info(f"Tags are parked between their trips, so `split_idle=` is {idle:g}.")
        return _with_trip_rule(spec, store, options.model_copy(update={"split_idle": idle}))
    raise WayfoldError(
        f"Tags such as {store.tracks[fixes.track[0]]} stand still for much of the time. They could "
        f"be parked between trips, as carts are: add `split_idle={idle:g}` to cut the trips and "
        "drop the parked time. If those stops are dwell, add `keep_stops=True`."
    )
