from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import ConfigFile, Out, Overwrite, Seed
from .track_options import DRAWING, MinTracks, with_flags


@with_flags(DRAWING)
def diff(
    out: Out,
    before: Annotated[Path | None, Argument(metavar="BEFORE", help="One period's visits.")] = None,
    after: Annotated[Path | None, Argument(metavar="AFTER", help="A later period's.")] = None,
    confidence: Annotated[
        float | None, Option(help="That all the intervals hold at once. Default: 0.99.")
    ] = None,
    min_tracks: MinTracks = None,
    seed: Seed = None,
    config: ConfigFile = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Say what changed between two periods, in reach, dwell and flows."""
    from ..movement.diff import diff

    options |= {"confidence": confidence, "min_tracks": min_tracks, "seed": seed}
    diff(before, after, out=out, config=config, overwrite=overwrite, **options)
