"""Opening a finished run for use, without Ray or torch."""

from os import PathLike
from typing import TYPE_CHECKING, overload

from .algorithms.control.agent import Agent
from .core.errors import WayfoldError
from .storage.agents import read_agent, stopped_encoder
from .storage.run_contents import read_result

if TYPE_CHECKING:
    from .movement.destination_model import DestinationModel
    from .movement.embed import EmbedResult
    from .movement.fit_result import FitResult
    from .movement.model import MovementModel
    from .rewards.results import AgentResult, ExportResult


@overload
def load(run: "AgentResult | ExportResult") -> Agent: ...
@overload
def load(run: "FitResult") -> "MovementModel": ...
@overload
def load(run: "EmbedResult") -> "DestinationModel": ...
@overload
def load(run: str | PathLike[str]) -> "Agent | MovementModel | DestinationModel": ...
def load(run: str | PathLike[str]) -> "Agent | MovementModel | DestinationModel":
    """Open the model of a run. That needs neither Ray nor torch.

    Parameters
    ----------
    run
        A run's folder, or the result that its command returned.

    Returns
    -------
    Agent, MovementModel or DestinationModel
        An `Agent` for train, compare, sweep and export, a `MovementModel` for fit, and a
        `DestinationModel` for embed. A train run that stopped after its encoder was finished gives
        an `Agent` with no policy.

    Examples
    --------
    >>> import pyarrow as pa
    >>> visits = pa.table({"track_id": [7] * 20, "step": range(20), "cell": ["a", "b"] * 10})
    >>> result = wayfold.MovementModel(chains=1, sweeps=4).fit(visits).save("runs/one")
    >>> wayfold.load("runs/one").cells
    ('a', 'b')
    """
    command = "train" if stopped_encoder(run) else read_result(run)["command"]
    if command in ("train", "compare", "sweep", "export"):
        return read_agent(run)
    if command == "fit":
        from .movement.model import MovementModel  # An agent does without numba and DuckDB.

        return MovementModel.load(run)
    if command == "embed":
        from .movement.destination_model import read_destinations

        return read_destinations(run)
    raise WayfoldError(f"{run} is a `{command}` run, which holds no model to load.")
