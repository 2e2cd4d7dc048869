from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import Address, ConfigFile, Out, Overwrite, Resume, Seed
from .track_options import DRAWING, SUMMARISING, MinTracks, with_flags


@with_flags(DRAWING | SUMMARISING)
def fit(
    out: Out,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="FILE...", help="Visits or, with --cell, --zones or --grid, raw tracks."),
    ] = None,
    order: Annotated[int | None, Option(help="Cells of history. Default: 2.")] = None,
    chains: Annotated[int | None, Option(help="Independent chains. Default: 4.")] = None,
    sweeps: Annotated[int | None, Option(help="Of each chain. Default: 500.")] = None,
    examples: Annotated[
        bool | None, Option("--examples", help="Draw real paths. The run is then personal.")
    ] = None,
    min_tracks: MinTracks = None,
    seed: Seed = None,
    config: ConfigFile = None,
    address: Address = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    **options: Any,
) -> None:
    """Find movement patterns, and learn to forecast the next cell."""
    from ..movement.fit import fit

    fit(
        *files or (),
        out=out,
        order=order,
        chains=chains,
        sweeps=sweeps,
        examples=examples,
        min_tracks=min_tracks,
        seed=seed,
        config=config,
        address=address,
        overwrite=overwrite,
        resume=resume,
        **options,
    )
