"""Options that every long job takes."""

from pathlib import Path
from typing import Annotated

from typer import Option

Out = Annotated[Path, Option(metavar="RUN", help="The folder for the model, result and report.")]
Seed = Annotated[int | None, Option(help="One seed gives one result. Default: 0.")]
ConfigFile = Annotated[
    Path | None, Option(metavar="FILE.toml", help="More settings. Flags win over the file.")
]
Address = Annotated[
    str | None, Option(help="A Ray cluster. Default: RAY_ADDRESS, else a local Ray.")
]
Resume = Annotated[
    bool, Option("--resume", help="Go on from the last checkpoint of the job in --out.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
