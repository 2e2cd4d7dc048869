"""The steps that every job on raw tracks shares."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import pyarrow as pa

from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log
from ..storage.run_contents import read_result
from ..tracks.geometry.window import window_in_metres
from ..tracks.ingest.columns import NO_CELLS_MESSAGE
from ..tracks.options import SummaryOptions
from ..tracks.readers.base import Source
from ..tracks.summary import summarise_tracks, summarising
from ..tracks.table_files import check_table_path, is_csv
from ..tracks.visit_files import read_visits, to_table, write_visits
from ..tracks.visit_spec import VisitSpec
from ..tracks.visits import KEYS, Visits
from .destination_model import read_destinations
from .model_file import read_fit
from .options import SummariseOptions

# `wayfold summarise`: raw tracks to visits, on the owner's own machine.


@command(SummariseOptions)
def summarise(options: SummariseOptions) -> pa.Table:
    """Turn tracks into visits, which keep no coordinate and no clock time.

    Each of `tracks` is a file, an Arrow table or a data frame. Give `cell`, `zones` or `grid`,
    unless they name their zones. Returns the visits, with the grid in their metadata, and writes
    them to `out` if it is given.
    """
    settings, sources, out = options, options.inputs, options.out
    path = None if out is None else _claim(out, sources, settings, options.overwrite)
    visits = summarise_inputs(sources, settings)
    if path:
        write_visits(path, [visits])
        _tell(path)
    return to_table(visits)


@command(SummariseOptions)
def summarise_to_file(options: SummariseOptions) -> None:
    """`summarise`, without ever holding all the visits."""
    settings, sources, out = options, options.inputs, options.out
    assert out is not None
    path = _claim(out, sources, settings, options.overwrite)
    with summarising(sources, settings, _given_spec(sources, settings)) as summary:
        write_visits(path, summary.parts())
    _tell(path)


def _claim(
    out: str | PathLike[str], sources: list[Source], settings: SummaryOptions, overwrite: bool
) -> Path:
    return check_table_path(
        out, KEYS, [*sources, settings.zones, settings.grid], overwrite=overwrite
    )


def _tell(path: Path) -> None:
    log.info("Wrote %s.%s", path, " CSV cannot hold the grid: no maps." if is_csv(path) else "")


def summarise_inputs(
    sources: Sequence[Source], settings: SummaryOptions, *, with_paths: bool = False
) -> Visits:
    recipe = _given_spec(sources, settings)
    return summarise_tracks(sources, settings, recipe, with_paths=with_paths)


def _given_spec(sources: Sequence[Source], settings: SummaryOptions) -> VisitSpec | None:
    """That of `grid=`, once the request is known to make sense."""
    if not sources:
        raise WayfoldError("There are no tracks to read. Name at least one file.")
    if [settings.cell, settings.zones, settings.grid].count(None) < 2:
        raise WayfoldError(NO_CELLS_MESSAGE)
    return read_saved_spec(Path(settings.grid), settings) if settings.grid else None


def read_saved_spec(path: Path, settings: SummaryOptions) -> VisitSpec:
    if path.is_dir() and read_result(path).get("command") == "embed":
        recipe = read_destinations(path).visit_spec
    else:
        recipe = read_fit(path).spec if path.is_dir() else read_visits(path).spec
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
