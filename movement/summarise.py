"""`wayfold summarise`: raw tracks to visits, on the owner's own machine."""

from os import PathLike
from pathlib import Path

import pyarrow as pa

from ..core.options import command
from ..core.progress import log
from ..tracks.ingest.sources import Source
from ..tracks.options import SummaryOptions
from ..tracks.summary import summarising
from ..tracks.table_files import check_table_path, is_csv
from ..tracks.visit_files import to_table, write_visits
from ..tracks.visits import KEYS
from .options import SummariseOptions
from .track_input import given_recipe, visits_of_tracks


@command(SummariseOptions)
def summarise(options: SummariseOptions) -> pa.Table:
    """Turn tracks into visits, which keep no coordinate and no clock time.

    Each of `tracks` is a file, an Arrow table or a data frame. Give `cell`, `zones` or `grid`,
    unless they name their zones. Returns the visits, with the grid in their metadata, and writes
    them to `out` if it is given.
    """
    settings, sources, out = options, options.inputs, options.out
    path = None if out is None else _claim(out, sources, settings, options.overwrite)
    visits = visits_of_tracks(sources, settings)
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
    with summarising(sources, settings, given_recipe(sources, settings)) as summary:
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
