from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .track_options import MinTracks, TableOverwrite


def flows(
    files: Annotated[
        list[Path], Argument(metavar="VISITS...", help="From summarise, or your own.")
    ],
    after: Annotated[
        list[str], Option(metavar="CELL", help="The place. Repeat it, or give 'till*'.")
    ],
    out: Annotated[Path, Option(metavar="TABLE", help="Parquet, or CSV if it ends in .csv.")],
    min_stay: Annotated[
        float | None, Option(metavar="SECONDS", help="Count only longer stays, there and after.")
    ] = None,
    min_next_stay: Annotated[
        float | None, Option(metavar="SECONDS", help="Another limit for the stays after it.")
    ] = None,
    min_tracks: MinTracks = None,
    overwrite: TableOverwrite = False,
) -> None:
    """Count where people go after a place."""
    from ..movement.flows import flows

    flows(
        *files,
        after=after,
        min_stay=min_stay,
        min_next_stay=min_next_stay,
        min_tracks=min_tracks,
        out=out,
        overwrite=overwrite,
    )
