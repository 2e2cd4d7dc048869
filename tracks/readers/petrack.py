"""PeTrack text: `id frame x y z` between blanks, under # lines that give the rate and unit.

Other trackers write `frame id x y` in the same way.
"""

import glob
import re
from itertools import islice, takewhile
from pathlib import Path

from ...core.errors import WayfoldError
from ..database import Connection, Relation, aggregate_row, quote_text, read_sample
from ..options import ReadOptions

CLOSER = 1.5  # times, for the data to show which column has the ids

_ID, _FRAME = r"(\w*id|ped|person|agent)", r"(fr|frame\w*)"
_ROW = re.compile(r"\s*\d+\s+-?\d+(\s+[-+.\deE]+){2}(\s.*)?\s*")


def petrack_comments(path: Path) -> str | None:
    """The # lines, if this is such a file: one whose first other line is already data."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [
            line for line in islice(iter(lambda: file.readline(4096), ""), 200) if line.strip()
        ]
    comments = list(takewhile(lambda line: line.lstrip().startswith("#"), lines))
    is_data = len(lines) > len(comments) and _ROW.fullmatch(lines[len(comments)])
    return "".join(comments) if is_data and (comments or path.suffix.lower() == ".txt") else None


def read_petrack(
    database: Connection, path: Path, comments: str, settings: ReadOptions, prefix: str
) -> tuple[Relation, ReadOptions]:
    """The rows, and the settings to read them with. Flags win over the # lines."""
    rate = re.search(r"frame ?rate\W*(\d+(?:[.,]\d+)?)", comments, re.IGNORECASE)
    unit = re.search(r"\bx ?[/\[(] ?(?:in )?([cm]?m)\b|\bin ([cm]?m)\b", comments, re.IGNORECASE)
    if not (settings.unit or unit):
        raise WayfoldError(
            f"{path} does not give the unit of x and y. Add `unit='m'` or `unit='cm'`."
        )
    stated = ReadOptions.resolve(
        {
            "frame_rate": rate and float(rate[1].replace(",", ".")),
            "unit": unit and (unit[1] or unit[2]).lower(),
        },
        {"frame_rate": settings.frame_rate, "unit": settings.unit},
    )
    rows = database.sql(
        f"""SELECT field[1] AS first, field[2] AS second, field[3] AS x, field[4] AS y
            FROM (SELECT regexp_extract_all(line, '\\S+') AS field
                  FROM read_csv({quote_text(glob.escape(str(path.resolve())))}, auto_detect = false,
                                delim = chr(31), quote = '', comment = '#', new_line = '\\n',
                                header = false, columns = {{'line': 'VARCHAR'}},
                                strict_mode = false, hive_partitioning = false))
            WHERE field[1] IS NOT NULL"""
    )
    is_id_first = _stated_order(comments, settings)
    if is_id_first is None:
        is_id_first = _shown_order(read_sample(database, rows), path)
    ids, frames = ("first", "second") if is_id_first else ("second", "first")
    return rows.project(f"{quote_text(prefix)} || {ids} AS id, {frames} AS frame, x, y"), stated


def _stated_order(comments: str, settings: ReadOptions) -> bool | None:
    """Whether the id is before the frame, if a flag or a # line says."""
    if settings.id_column in ("1", "2"):
        return settings.id_column == "1"
    if settings.time_column in ("1", "2"):
        return settings.time_column == "2"
    for is_id_first, names in ((True, (_ID, _FRAME)), (False, (_FRAME, _ID))):
        if re.search(r"\b{}\W+{}\W+(pos_?)?x".format(*names), comments, re.IGNORECASE):
            return is_id_first
    return None


def _shown_order(sample: Relation, path: Path) -> bool:
    """There are fewer ids than frames, and one id's positions are closer than one frame's."""
    (firsts, first_step), (seconds, second_step) = (
        _tracks_and_step(sample, *order) for order in (("first", "second"), ("second", "first"))
    )
    if first_step is None or second_step is None:
        return second_step is None
    if firsts <= seconds and CLOSER * first_step < second_step:
        return True
    if seconds <= firsts and CLOSER * second_step < first_step:
        return False
    raise WayfoldError(
        f"{path} has no header, and its columns could be id, frame, x, y or frame, id, x, y. "
        "Add `id_column=1` or `id_column=2`."
    )


def _tracks_and_step(sample: Relation, ids: str, frames: str) -> tuple[int, float | None]:
    """The number of tracks and the median length of their steps, if the columns are read so."""
    along = f"OVER (PARTITION BY {ids} ORDER BY try_cast({frames} AS DOUBLE))"
    x, y = (f"try_cast({it} AS DOUBLE) - lag(try_cast({it} AS DOUBLE)) {along}" for it in "xy")
    steps = sample.project(f"{ids} AS id, sqrt(({x}) ** 2 + ({y}) ** 2) AS step")
    return aggregate_row(steps, "count(DISTINCT id), median(step)")
