"""The interface of a track reader, which opens one format of raw tracks as a table.

To add a format, write a subclass of `TrackReader` in a new file of this folder, and list it in
`registry.READERS`. `parquet.py` is the shortest example, and `gpx.py` one that parses a file.

A reader does not interpret its table. Choosing columns, parsing times and telling tracks apart
are the same for every format, and are done in `tracks.ingest`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from ...core.errors import WayfoldError
from ..database import Connection, Relation, quote_text
from ..options import ReadOptions

Source: TypeAlias = str | PathLike[str] | pa.Table | Any
"""A file, an Arrow table, or a pandas or Polars data frame."""
HeaderTest: TypeAlias = Callable[[Sequence[str]], bool]
"""A function that says whether a row of text holds the names of the wanted columns."""


class ReadRequest(NamedTuple):
    """What a reader is given beside the source."""

    database: Connection
    options: ReadOptions  # the user's
    name: str  # unique among the command's sources, for a format that has to make up track ids
    is_only_source: bool
    is_header: HeaderTest  # for a format that allows titles above the header

    @property
    def id_prefix_sql(self) -> str:
        """What goes before each id, in a format whose files each number their tracks from 1."""
        return quote_text("" if self.is_only_source else f"{self.name}:")


class TrackTable(NamedTuple):
    """An opened source: a row for each fix or stay, and the options to interpret the rows with.

    Columns are found by name, so a reader that names them should use `track_id`, `time` or
    `frame`, and `x` and `y` or `lat` and `lon`. Values may be text. What the format itself
    states, such as its units or frame rate, goes in `options`.
    """

    rows: Relation
    options: ReadOptions


class TrackReader(ABC):
    """Recognises and opens one format.

    Attributes
    ----------
    format_name
        Completes the message "Reading tracks.gpx as ...".
    has_typed_ids
        Whether the format tells the id 7 from the id "7". If not, `predict` returns ids as
        numbers where that loses nothing.
    has_unix_times
        Whether the reader converts the format's dates to seconds since 1970. If so, `predict`
        returns them as timestamps.
    """

    format_name: str
    has_typed_ids = False
    has_unix_times = False

    @abstractmethod
    def recognises(self, source: Any) -> bool:
        """Return whether the source is in this format, from its name or its first bytes.

        A file is given as a `Path` that exists and is not empty.
        """

    @abstractmethod
    def open(self, source: Any, request: ReadRequest) -> TrackTable:
        """Open a recognised source. If it is damaged, raise a `WayfoldError` with the remedy."""


def is_path(source: Source) -> bool:
    return isinstance(source, str | PathLike)


def source_name(source: Source) -> str:
    """Return what messages call the source."""
    return str(Path(source)) if is_path(source) else "the table"


def check_file(path: Path) -> None:
    """Raise an error unless the path is a file with something in it."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise WayfoldError(f"{path} {problem}. Name a file.")
    if not path.stat().st_size:
        raise WayfoldError(f"{path} is empty. Export it again.")
