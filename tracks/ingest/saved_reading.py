"""The columns and units that a saved grid remembers, so that later files need no options."""

from contextlib import suppress
from itertools import chain
from typing import Any, Self, TypeVar

from ...core.errors import WayfoldError
from ...core.options import Options
from ...core.progress import log
from ..database import Connection, explain_read_errors
from ..options import ReadOptions
from ..readers.base import Source, source_name
from .pixels import homography_matrix
from .rows import ParsedSource
from .sources import open_rows

_POSITION = ("x_column", "y_column", "lat_column", "lon_column", "zone_column", "position_column")
_OPTION_GROUPS = (
    (*_POSITION, "box", "axes"),
    ("unit", "homography"),
    ("end_column", "duration_column"),
    ("time_unit", "frame_rate"),
    *((f"{role}_column",) for role in ("id", "person", "recording", "time", "day", "floor")),
    ("duration_unit",),
    ("date_order",),
)
"""The options that are remembered. Giving one overrides all the saved ones of its group."""

ReadOptionsT = TypeVar("ReadOptionsT", bound=ReadOptions)


class SavedReading(Options):
    """How the first file was read. The field names are part of the stored spec."""

    columns: tuple[str, ...]
    """Those that it was read from. The options are only for a file that has them all."""
    options: dict[str, Any]

    @classmethod
    def of(cls, source: ParsedSource, options: ReadOptions) -> Self | None:
        """Return None if the file needed no option."""
        given = {
            name: value for name in chain(*_OPTION_GROUPS) if (value := getattr(options, name))
        }
        columns = source.columns
        if options.homography:
            given["homography"] = homography_matrix(options.homography).tolist()
        if columns.geographic and columns.axes:
            given["axes"] = columns.axes
        named = [value for name, value in given.items() if name.endswith("_column")]
        used = columns.time, columns.east, columns.north
        names = [
            name
            for name in source.header
            if name in used or name.casefold() in map(str.casefold, named)
        ]
        return cls(columns=tuple(names), options=given) if given else None

    def applied_to(
        self, options: ReadOptionsT, database: Connection, source: Source
    ) -> ReadOptionsT:
        """Fill in the options that are unset, if the source has the columns that they are for."""
        unset = [group for group in _OPTION_GROUPS if not any(getattr(options, n) for n in group)]
        saved = {name: self.options[name] for name in chain(*unset) if name in self.options}
        filled = options.model_copy(update=saved)
        with suppress(WayfoldError), explain_read_errors(source_name(source)):
            _, table = open_rows(
                database, source, filled, "", is_only_source=True, position_kind="either"
            )
            header = table.rows.columns
            if saved and set(map(str.casefold, self.columns)) <= set(map(str.casefold, header)):
                shown = (
                    f"`{name}={'' if name == 'homography' else saved[name]}`" for name in saved
                )
                log.info(f"The saved grid brings {' '.join(shown)}.")
                return filled
        return options
