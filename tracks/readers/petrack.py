"""The reader of PeTrack's text files: rows of `id frame x y z`, separated by white space.

Comment lines at the top, which begin with #, may give the frame rate, the unit and the columns.
Other trackers write `frame id x y` in the same way, so that order is read too.
"""

import re
from itertools import islice, takewhile
from pathlib import Path

from ...core.errors import WayfoldError
from ..database import read_sample
from ..options import ReadOptions
from .base import ReadRequest, TrackReader, TrackTable
from .text_table import is_id_first, read_lines

_ID, _FRAME = r"(\w*id|ped|person|agent)", r"(fr|frame\w*)"
_WHOLE = r"(\d+(\.0*)?|\d\.\d+[eE]\+\d+)"  # ETH and UCY write 780.0 or 7.8000000e+02
_DATA_ROW = re.compile(rf"\s*{_WHOLE}\s+-?{_WHOLE}(\s+[-+.\deE]+){{2}}(\s.*)?\s*")


class PetrackReader(TrackReader):
    format_name = "PeTrack"

    def recognises(self, source: Path) -> bool:
        """Such a file has no header: its first line that is not a comment is already data."""
        comments, first_row = _read_top(source)
        is_likely = comments or source.suffix.lower() == ".txt"
        return bool(is_likely and _DATA_ROW.fullmatch(first_row))

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        comments, _ = _read_top(source)
        options = _rate_and_unit(source, comments, request.options)
        lines = read_lines(request.database, [source], comment="#")
        fields = lines.project(r"regexp_extract_all(line, '\S+') AS field")
        rows = fields.filter("field[1] IS NOT NULL").project(
            "field[1] AS first, field[2] AS second, field[3] AS x, field[4] AS y"
        )
        is_first = _is_id_stated_first(comments, request.options)
        if is_first is None:
            is_first = is_id_first(read_sample(request.database, rows), source)
        ids, frames = ("first", "second") if is_first else ("second", "first")
        rows = rows.project(f"{request.id_prefix_sql} || {ids} AS id, {frames} AS frame, x, y")
        options = options.model_copy(update={"ids": request.options.ids or "restart"})
        return TrackTable(rows, options)


def _read_top(path: Path) -> tuple[str, str]:
    """Return the comment lines at the top of the file, and the first line after them."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(filter(str.strip, islice(iter(lambda: file.readline(4096), ""), 200)))
    comments = list(takewhile(lambda line: line.lstrip().startswith("#"), lines))
    return "".join(comments), [*lines, ""][len(comments)]


def _rate_and_unit(path: Path, comments: str, options: ReadOptions) -> ReadOptions:
    """Return options with only the frame rate and the unit. The user's win over the comments'."""
    rate = re.search(r"frame ?rate\W*(\d+(?:[.,]\d+)?)", comments, re.IGNORECASE)
    unit = re.search(r"\bx ?[/\[(] ?(?:in )?([cm]?m)\b|\bin ([cm]?m)\b", comments, re.IGNORECASE)
    if not (options.unit or options.homography or unit):
        raise WayfoldError(
            f"{path} does not give the unit of x and y. Add `unit='m'` or `unit='cm'`."
        )
    stated_rate = rate and float(rate[1].replace(",", "."))
    stated = {"frame_rate": stated_rate, "unit": unit and (unit[1] or unit[2]).lower()}
    given = options.model_dump(include={"frame_rate", "unit", "homography"})
    return ReadOptions.resolve(stated, given)


def _is_id_stated_first(comments: str, options: ReadOptions) -> bool | None:
    """Return whether the id is before the frame, or None if neither options nor comments say."""
    if options.id_column in ("1", "2"):
        return options.id_column == "1"
    if options.time_column in ("1", "2"):
        return options.time_column == "2"
    for is_first, names in ((True, (_ID, _FRAME)), (False, (_FRAME, _ID))):
        if re.search(r"\b{}\W+{}\W+(pos_?)?x".format(*names), comments, re.IGNORECASE):
            return is_first
    return None
