from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import Address, ConfigFile, Out, Overwrite, Resume, Seed
from .track_options import CLEANING, READING, MinTracks, with_flags


@with_flags(CLEANING | READING)
def embed(
    out: Out,
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE...", help="Raw tracks, or visits.")
    ] = None,
    stay: Annotated[
        float | None,
        Option(metavar="SECONDS", help="A longer halt is a destination. Default: 120."),
    ] = None,
    stay_radius: Annotated[
        float | None, Option(metavar="METRES", help="Of a halt. Default: from the site's size.")
    ] = None,
    min_tracks: MinTracks = None,
    seed: Seed = None,
    config: ConfigFile = None,
    address: Address = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    **options: Any,
) -> None:
    """Learn where trips are heading, from raw tracks or from visits alone."""
    from ..movement.embed import embed

    options |= {"stay": stay, "stay_radius": stay_radius, "min_tracks": min_tracks, "seed": seed}
    options |= {"address": address, "overwrite": overwrite, "resume": resume}
    embed(*files or (), out=out, config=config, **options)
