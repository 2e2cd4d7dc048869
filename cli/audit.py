from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import ConfigFile, Out, Overwrite, Seed
from .track_options import SUMMARISING, with_flags


@with_flags(SUMMARISING)
def audit(
    out: Out,
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help="Raw tracks.")] = None,
    min_tracks: Annotated[
        int | None, Option(metavar="K", help="A cell that fewer use is rare. Default: 5.")
    ] = None,
    seed: Seed = None,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Attack the visits that summarise would make, and recommend cells and features."""
    from ..movement.audit import audit

    options |= {"min_tracks": min_tracks}
    audit(*files or (), out=out, seed=seed, config=config, overwrite=overwrite, **options)
