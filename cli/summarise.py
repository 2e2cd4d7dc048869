from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import ConfigFile
from .track_options import SUMMARISING, TableOverwrite, with_flags


@with_flags(SUMMARISING)
def summarise(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="CSV, Parquet, GPX or PeTrack.")],
    out: Annotated[Path, Option(metavar="VISITS", help="Parquet, or CSV if it ends in .csv.")],
    config: ConfigFile = None,
    overwrite: TableOverwrite = False,
    **options: Any,
) -> None:
    """Turn raw tracks into visits, which keep no coordinate and no clock time."""
    from ..movement.summarise import summarise_to_file

    summarise_to_file(*files, out=out, config=config, overwrite=overwrite, **options)
