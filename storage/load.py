"""Opening a finished run for use, without Ray or torch."""

from os import PathLike
from typing import Any

from ..errors import WayfoldError
from .agent_files import read_agent
from .run_folder import read_result


def load(run: str | PathLike[str]) -> Any:
    """The model in a run's folder. For `train` and `compare`, that is an `Agent`."""
    command = read_result(run).get("command")
    if command in ("train", "compare"):
        return read_agent(run)
    raise WayfoldError(f"{run} is a `{command}` run, which holds no model to load.")
