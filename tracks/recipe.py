"""Everything that turned tracks into visits, so that new tracks can be treated alike."""

from collections import Counter
from pathlib import Path

from pydantic import Field

from ..errors import WayfoldError
from ..progress import log
from ..settings import Settings
from .calibration import Cleaning, calibrate
from .cleaning import keep_inside
from .fixes import Fixes, FixStore
from .grid import Grid
from .projection import choose_crs, project
from .settings import Features, SummarySettings
from .window import Box, data_extent, projected_box, widen
from .zones import Zones, read_zones

SAMPLE = 500_000  # fixes that set the scales of cleaning


class Recipe(Settings):
    places: Grid | Zones = Field(discriminator="kind")
    crs: str | None
    """The projection of latitude and longitude. None if the tracks were in metres."""
    window: Box
    cleaning: Cleaning
    features: Features

    def matches(self, other: "Recipe") -> bool:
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
                f"may cost accuracy. Summarise them with --features {self.features}."
            )
        return is_rounded_apart or self.features == other.features


def new_recipe(store: FixStore, settings: SummarySettings) -> Recipe:
    crs = choose_crs(store)
    places = (
        Grid(side=settings.cell) if settings.cell else read_zones(Path(str(settings.zones)), crs)
    )
    if settings.window:
        extent = window = given_window(settings.window, crs)
    else:
        extent = covered = data_extent(store, crs, places.scale)
        if isinstance(places, Zones):
            west, south, east, north = zip(extent, places.bounds, strict=True)
            covered = min(west), min(south), max(east), max(north)
        window = widen(covered, places.scale)
    sample, _ = keep_inside(in_metres(store.sample(SAMPLE), crs), window, Counter())
    cleaning = calibrate(sample, settings, places.scale)
    places.check_suits(extent, cleaning.noise)
    features = settings.features or "rough"
    return Recipe(places=places, crs=crs, window=window, cleaning=cleaning, features=features)


def given_window(box: Box, crs: str | None) -> Box:
    if box[0] >= box[2] or box[1] >= box[3] or (crs and max(map(abs, box[1::2])) > 90):
        units = "degrees" if crs else "metres"
        raise WayfoldError(f"--window {box} is no area. Give west south east north, in {units}.")
    return projected_box(box, crs)


def in_metres(fixes: Fixes, crs: str | None) -> Fixes:
    x, y = project(crs, fixes.x, fixes.y)
    return fixes._replace(x=x, y=y)
