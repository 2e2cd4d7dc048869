"""The reader of PeTrack's text files: rows of `id frame x y z`, separated by white space.

Comment lines at the top, which begin with #, may give the frame rate, the unit and the columns.
Other trackers write `frame id x y` in the same way, so that order is read too.
"""

import re
from itertools import islice, takewhile
from pathlib import Path

from ...core.errors import WayfoldError
from ..database import Relation, aggregate_row, literal_glob, quote_text, read_sample
from ..options import ReadOptions
from .base import ReadRequest, TrackReader, TrackTable

MIN_STEP_RATIO = 1.5  # between the two column orders' median steps, for the data to decide

_ID, _FRAME = r"(\w*id|ped|person|agent)", r"(fr|frame\w*)"
_DATA_ROW = re.compile(r"\s*\d+\s+-?\d+(\s+[-+.\deE]+){2}(\s.*)?\s*")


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
        rows = request.database.sql(
            f"""SELECT field[1] AS first, field[2] AS second, field[3] AS x, field[4] AS y
                FROM (SELECT regexp_extract_all(line, '\\S+') AS field
                      FROM read_csv({quote_text(literal_glob(source))}, auto_detect = false,
                                    delim = chr(31), quote = '', comment = '#', new_line = '\\n',
                                    header = false, columns = {{'line': 'VARCHAR'}},
                                    strict_mode = false, hive_partitioning = false))
                WHERE field[1] IS NOT NULL"""
        )
        is_id_first = _is_id_stated_first(comments, request.options)
        if is_id_first is None:
            is_id_first = _infer_id_first(read_sample(request.database, rows), source)
        ids, frames = ("first", "second") if is_id_first else ("second", "first")
        # Each recording numbers its people from 1.
        prefix = quote_text("" if request.is_only_source else f"{request.name}:")
        rows = rows.project(f"{prefix} || {ids} AS id, {frames} AS frame, x, y")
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
    if not (options.unit or unit):
        raise WayfoldError(
            f"{path} does not give the unit of x and y. Add `unit='m'` or `unit='cm'`."
        )
    stated_rate = rate and float(rate[1].replace(",", "."))
    stated = {"frame_rate": stated_rate, "unit": unit and (unit[1] or unit[2]).lower()}
    return ReadOptions.resolve(stated, {"frame_rate": options.frame_rate, "unit": options.unit})


def _is_id_stated_first(comments: str, options: ReadOptions) -> bool | None:
    """Return whether the id is before the frame, or None if neither options nor comments say."""
    if options.id_column in ("1", "2"):
        return options.id_column == "1"
    if options.time_column in ("1", "2"):
        return options.time_column == "2"
    for is_id_first, names in ((True, (_ID, _FRAME)), (False, (_FRAME, _ID))):
        if re.search(r"\b{}\W+{}\W+(pos_?)?x".format(*names), comments, re.IGNORECASE):
            return is_id_first
    return None


def _infer_id_first(sample: Relation, path: Path) -> bool:
    """Return whether the id is before the frame, judging by the data.

    There are fewer ids than frames, and one id's positions are closer together than one frame's.
    """
    n_first, first_step = _count_and_median_step(sample, "first", "second")
    n_second, second_step = _count_and_median_step(sample, "second", "first")
    if first_step is None or second_step is None:
        return second_step is None
    if n_first <= n_second and MIN_STEP_RATIO * first_step < second_step:
        return True
    if n_second <= n_first and MIN_STEP_RATIO * second_step < first_step:
        return False
    raise WayfoldError(
        f"{path} has no header, and its columns could be id, frame, x, y or frame, id, x, y. "
        "Add `id_column='1'` or `id_column='2'`."
    )


def _count_and_median_step(sample: Relation, ids: str, frames: str) -> tuple[int, float | None]:
    """Return the number of tracks and their median step, with these columns as ids and frames."""
    over = f"OVER (PARTITION BY {ids} ORDER BY try_cast({frames} AS DOUBLE))"
    dx, dy = (f"try_cast({v} AS DOUBLE) - lag(try_cast({v} AS DOUBLE)) {over}" for v in "xy")
    steps = sample.project(f"{ids} AS id, sqrt(({dx}) ** 2 + ({dy}) ** 2) AS step")
    return aggregate_row(steps, "count(DISTINCT id), median(step)")
