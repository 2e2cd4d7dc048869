"""Opening a finished run for use, without Ray or torch."""

from os import PathLike
from typing import Any

from .core.errors import WayfoldError
from .storage.agents import read_agent, stopped_encoder
from .storage.run_contents import read_result


def load(run: str | PathLike[str]) -> Any:
    """A run's model: an `Agent`, a fit's `MovementModel`, or `embed`'s `DestinationModel`.

    A run that stopped after its encoder was finished gives an `Agent` with no policy.
    """
    if stopped_encoder(run):
        return read_agent(run)
    command = read_result(run).get("command")
    if command in ("train", "compare", "sweep", "export"):
        return read_agent(run)
    if command == "fit":
        from .movement.model import MovementModel  # An agent does without numba and DuckDB.

        return MovementModel.load(run)
    if command == "embed":
        from .movement.destination_model import read_destinations

        return read_destinations(run)
    raise WayfoldError(f"{run} is a `{command}` run, which holds no model to load.")
