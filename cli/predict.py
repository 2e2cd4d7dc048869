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
    overwrite: TableOverwrite = False,
    **options: Any,
) -> None:
    """Forecast next cells or destinations, using the past alone."""
    from ..jobs.predict import predict

    predict(run, file, horizon=horizon, out=out, overwrite=overwrite, **options)
