"""`wayfold summarise`: raw tracks to visits, on the owner's own machine."""

from os import PathLike
from typing import Unpack

import pyarrow as pa

from ..progress import log
from ..settings import Config
from ..storage.tables import claim_table, is_csv, write_table
from ..storage.visit_files import to_table
from ..tracks.settings import SummarySettings
from ..tracks.sources import Source
from ..tracks.visits import KEYS
from .track_input import SummaryOptions, as_arguments, flatten, visits_of_tracks


def summarise(
    *tracks: Source,
    out: str | PathLike[str] | None = None,
    config: Config = None,
    overwrite: bool = False,
    **options: Unpack[SummaryOptions],
) -> pa.Table:
    """Turn tracks into visits, which keep no coordinate and no clock time.

    Each of `tracks` is a file, an Arrow table or a data frame. Give `cell`, `zones` or `grid`.
    Returns the visits, with the grid in their metadata, and writes them to `out` if it is given.
    """
    settings = SummarySettings.resolve(config, as_arguments(options))
    sources = flatten(tracks)
    inputs = [*sources, settings.zones, settings.grid]
    path = None if out is None else claim_table(out, KEYS, inputs, overwrite=overwrite)
    table = to_table(visits_of_tracks(sources, settings))
    if path:
        write_table(path, table)
        log.info("Wrote %s.%s", path, " CSV cannot hold the grid: no maps." if is_csv(path) else "")
    return table
