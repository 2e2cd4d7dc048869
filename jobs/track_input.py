"""The steps that every job on raw tracks shares."""

from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypedDict

from ..errors import WayfoldError
from ..progress import log
from ..storage.movement_files import read_fit
from ..storage.visit_files import read_visits
from ..tracks.recipe import Recipe, given_window
from ..tracks.settings import SummarySettings
from ..tracks.sources import Source
from ..tracks.summary import summarise_tracks
from ..tracks.visits import CAUSES, Visits

WORRYING = 0.2  # the share of fixes lost to one cause


class ReadOptions(TypedDict, total=False):
    """Explained in `ReadSettings`."""

    id_column: str | None
    time_column: str | None
    x_column: str | None
    y_column: str | None
    lat_column: str | None
    lon_column: str | None
    floor_column: str | None
    date_order: str | None
    time_unit: str | None
    frame_rate: float | None
    unit: str | None


class SummaryOptions(ReadOptions, total=False):
    """Explained in `SummarySettings`."""

    cell: float | None
    zones: str | PathLike[str] | None
    grid: str | PathLike[str] | None
    features: str | None
    keep_ids: bool | None
    window: tuple[float, float, float, float] | None
    noise: float | None
    max_speed: float | None
    max_gap: float | None


def as_arguments(options: SummaryOptions) -> dict[str, Any]:
    return {name: fspath(it) if isinstance(it, PathLike) else it for name, it in options.items()}


def flatten(sources: Sequence[Source]) -> list[Source]:
    """Sources may be given one by one, or in lists."""
    return [one for it in sources for one in (it if isinstance(it, list | tuple) else [it])]


def visits_of_tracks(
    sources: Sequence[Source],
    settings: SummarySettings,
    recipe: Recipe | None = None,
    *,
    with_paths: bool = False,
) -> Visits:
    if not sources:
        raise WayfoldError("There are no tracks to read. Name at least one file.")
    if not recipe and [settings.cell, settings.zones, settings.grid].count(None) != 2:
        raise WayfoldError("Give one of --cell METRES, --zones GEOJSON and --grid VISITS.")
    if settings.grid:
        recipe = _saved_recipe(Path(settings.grid), settings)
    visits = summarise_tracks(sources, settings, recipe, with_paths=with_paths)
    _tell(visits)
    return visits


def _saved_recipe(path: Path, settings: SummarySettings) -> Recipe:
    recipe = (read_fit(path) if path.is_dir() else read_visits(path)).recipe
    if recipe is None:
        raise WayfoldError(f"{path} holds no grid. Name a Parquet file that `summarise` wrote.")
    for name in ("noise", "max_speed", "max_gap"):
        if getattr(settings, name) is not None:
            raise WayfoldError(f"--grid brings its own cleaning. Drop --{name.replace('_', '-')}.")
    window = given_window(settings.window, recipe.crs) if settings.window else recipe.window
    features = settings.features or recipe.features
    return recipe.model_copy(update={"features": features, "window": window})


def _tell(visits: Visits) -> None:
    assert visits.tally
    assert visits.recipe
    fixes, cells = visits.tally.fixes, len(visits.table["cell"].unique())
    log.info(
        f"{fixes:,} fixes gave {len(visits.table):,} visits to {cells:,} cells, "
        f"in {len(visits.lengths):,} tracks."
    )
    for cause, count in visits.tally.dropped.items():
        say = log.warning if count > WORRYING * fixes else log.info
        say(f"Left out {count:,} of the fixes: {CAUSES[cause]}.")
    if visits.tally.splits:
        log.info(f"Splits at a gap, a jump or an excursion: {visits.tally.splits:,}.")
