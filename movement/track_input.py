"""The steps that every job on raw tracks shares."""

from collections.abc import Sequence
from pathlib import Path

from ..core.errors import WayfoldError
from ..core.progress import log, report_result
from ..storage.run import RunResult
from ..storage.run_contents import read_result
from ..tracks.geometry.window import window_in_metres
from ..tracks.ingest.columns import NO_CELLS_MESSAGE
from ..tracks.ingest.sources import Source
from ..tracks.options import SummaryOptions
from ..tracks.summary import summarise_tracks
from ..tracks.visit_files import read_visits
from ..tracks.visit_spec import VisitSpec
from ..tracks.visits import Visits
from .destination_model import read_destinations
from .model_file import read_fit


def tell_end(run: RunResult) -> None:
    for warning in run["warnings"]:
        log.warning(warning)
    report_result(f"Report: {run.report}")


def visits_of_tracks(
    sources: Sequence[Source], settings: SummaryOptions, *, with_paths: bool = False
) -> Visits:
    recipe = given_recipe(sources, settings)
    return summarise_tracks(sources, settings, recipe, with_paths=with_paths)


def given_recipe(sources: Sequence[Source], settings: SummaryOptions) -> VisitSpec | None:
    """That of `grid=`, once the request is known to make sense."""
    if not sources:
        raise WayfoldError("There are no tracks to read. Name at least one file.")
    if [settings.cell, settings.zones, settings.grid].count(None) < 2:
        raise WayfoldError(NO_CELLS_MESSAGE)
    return saved_recipe(Path(settings.grid), settings) if settings.grid else None


def saved_recipe(path: Path, settings: SummaryOptions) -> VisitSpec:
    if path.is_dir() and read_result(path).get("command") == "embed":
        recipe = read_destinations(path).visit_spec
    else:
        recipe = (read_fit(path) if path.is_dir() else read_visits(path)).recipe
    if recipe is None:
        raise WayfoldError(f"{path} holds no grid. Name a Parquet file that `summarise` wrote.")
    for name in ("noise", "max_speed", "max_gap"):
        if getattr(settings, name) is not None:
            raise WayfoldError(f"`grid=` brings its own cleaning. Drop --{name.replace('_', '-')}.")
    window = window_in_metres(settings.window, recipe.crs) if settings.window else recipe.window
    features = settings.features or recipe.features
    is_given = recipe.is_window_given or bool(settings.window)
    changes = {"features": features, "window": window, "is_window_given": is_given}
    return recipe.model_copy(update=changes)
