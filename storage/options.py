"""The options of every command that writes a run folder or a table."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field

from ..core.options import ClusterOptions, ConfigOptions, Flag, Options, PathName
from .run_contents import stored_config


class RunOptions(Options):
    out: Annotated[PathName, Flag("RUN")] = Field(exclude=True)
    """The folder for the model, the result and the report."""
    overwrite: Annotated[bool, Flag()] = Field(False, exclude=True)
    """Replace the run in that folder, once the new one is complete."""


class JobOptions(ConfigOptions, RunOptions):
    """Those of a long job, which runs on Ray and can be resumed."""

    address: Annotated[str | None, Flag("ADDRESS")] = Field(None, exclude=True)
    """A Ray cluster. Default: RAY_ADDRESS if it is set, and else a local Ray."""
    resume: Annotated[bool, Flag()] = Field(False, exclude=True)
    """Go on from the last checkpoint of the unfinished job in that folder."""
    cluster: ClusterOptions = ClusterOptions()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """A resumed job with no `config` takes the settings that its run folder holds."""
        config = arguments.get("config")
        if config is None and arguments.get("resume") and arguments.get("out"):
            config = stored_config(arguments["out"])
        return cls.resolve(config, arguments)


class TableOptions(Options):
    out: Annotated[PathName | None, Flag("TABLE")] = Field(None, exclude=True)
    """The file to write: Parquet, or CSV if its name ends in .csv."""
    overwrite: Annotated[bool, Flag()] = Field(False, exclude=True)
    """Replace that file even if it holds another kind of table."""
