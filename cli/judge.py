"""The commands on an expert's side: `judge` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import ConfigFile, Out, Overwrite, Seed
from .problem import Env


def judge(
    expert: Annotated[str, Option("--expert", metavar="EXPERT", help="module:name.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="Where this expert's batches add up.")],
    env: Env = None,
    explore_from: Annotated[
        Path | None, Option(metavar="RUN", help="Let this run lead the walks to later tasks.")
    ] = None,
    steps: Annotated[int | None, Option(help="About how many to judge. Default: 60000.")] = None,
    seed: Seed = None,
    config: ConfigFile = None,
) -> None:
    """Add one expert's batch to a folder, without Ray. train takes the folder as an --expert."""
    from ..envs.deadline import exit_when_stuck
    from ..rewards.judge import judge

    exit_when_stuck()
    judge(env, expert, out=out, explore_from=explore_from, steps=steps, seed=seed, config=config)


def export(
    run: Annotated[Path, Argument(metavar="RUN", help="A train, compare or sweep run.")],
    expert: Annotated[
        str, Option("--expert", metavar="NAME", help="As the run's report names it.")
    ],
    out: Out,
    overwrite: Overwrite = False,
) -> None:
    """Copy one expert's block of an encoder into a run of its own."""
    from ..rewards.export import export

    print(f"Report: {export(run, expert, out=out, overwrite=overwrite).report.resolve()}")
