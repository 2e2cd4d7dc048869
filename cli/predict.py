from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .track_options import READING, TableOverwrite, with_flags


@with_flags(READING)
def predict(
    run: Annotated[Path, Argument(metavar="RUN", help="The --out folder of fit or embed.")],
    file: Annotated[Path, Argument(metavar="FILE", help="Visits, or raw tracks.")],
    out: Annotated[Path, Option(metavar="TABLE", help="Parquet, or CSV if it ends in .csv.")],
    horizon: Annotated[int, Option(help="Forecast up to this many visits ahead.")] = 1,
    reach: Annotated[
        list[str] | None,
        Option(metavar="CELL", help="Forecast arrivals here. Repeat it, or give 'till*'."),
    ] = None,
    within: Annotated[
        float | None, Option(metavar="SECONDS", help="Of each visit's end, for --reach.")
    ] = None,
    overwrite: TableOverwrite = False,
    **options: Any,
) -> None:
    """Forecast next cells, arrivals or destinations, using the past alone."""
    from ..movement.predict import predict

    options |= {"horizon": horizon, "reach": reach or None, "within": within}
    predict(run, file, out=out, overwrite=overwrite, **options)
