"""PeTrack text: `id frame x y z` between blanks, under # lines that give the rate and unit."""

import glob
import re
from itertools import islice, takewhile
from pathlib import Path

from ..errors import WayfoldError
from .database import Connection, Relation, literal
from .settings import ReadSettings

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
    database: Connection, path: Path, comments: str, settings: ReadSettings, prefix: str
) -> tuple[Relation, ReadSettings]:
    """The rows, and the settings to read them with. Flags win over the # lines."""
    rate = re.search(r"frame ?rate\W*(\d+(?:[.,]\d+)?)", comments, re.IGNORECASE)
    unit = re.search(r"\bx ?[/\[(] ?(?:in )?([cm]?m)\b|\bin ([cm]?m)\b", comments, re.IGNORECASE)
    if not (settings.unit or unit):
        raise WayfoldError(f"{path} does not give the unit of x and y. Add --unit m or --unit cm.")
    stated = ReadSettings.resolve(
        {
            "frame_rate": rate and float(rate[1].replace(",", ".")),
            "unit": unit and (unit[1] or unit[2]).lower(),
        },
        {"frame_rate": settings.frame_rate, "unit": settings.unit},
    )
    rows = database.sql(
        f"""SELECT {literal(prefix)} || field[1] AS id,
                   field[2] AS frame, field[3] AS x, field[4] AS y
            FROM (SELECT regexp_extract_all(line, '\\S+') AS field
                  FROM read_csv({literal(glob.escape(str(path.resolve())))}, delim = chr(31),
                                quote = '', header = false, columns = {{'line': 'VARCHAR'}},
                                strict_mode = false, hive_partitioning = false))
            WHERE field[1] NOT LIKE '#%'"""
    )
    return rows, stated
