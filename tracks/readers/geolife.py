"""The reader of GeoLife's .plt files, and of folders of them such as Data/000/Trajectory.

Each file is a track, and the folder above `Trajectory` is its person. After six lines of heading,
a row has a latitude, a longitude, a flag, an altitude, days since 1899, a date and a time in UTC.
"""

from collections.abc import Iterator
from pathlib import Path

from ..options import ReadOptions, SummaryOptions
from .base import ReadRequest, TrackReader, TrackTable
from .text_table import read_lines

SUFFIX = ".plt"
UNIX_EPOCH_DAYS = 25_569  # since 30 December 1899


class GeoLifeReader(TrackReader):
    format_name = "GeoLife"
    has_unix_times = True

    def recognises(self, source: Path) -> bool:
        return any(_files(source))

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        """The format fixes every column. `id_column='person'` makes one track of a person's."""
        given = request.options
        lines = read_lines(request.database, sorted(_files(source)))
        # Beside semicolons or tabs, a comma marks decimals.
        text = r"""if(regexp_matches(line, '[;\t|]'), replace(line, ',', '.'), line)"""
        fields = lines.project(
            rf"""regexp_split_to_array(replace({text}, '"', ''), '\s*[,;\t|]\s*') AS field,
                 regexp_extract(filename, '(?i)([^/]*?)(/trajectory)?/([^/]*)\.plt$',
                                ['person', 'folder', 'file']) AS path"""
        ).filter(r"regexp_matches(field[1], '^\s*[-+]?\d+\.') OR regexp_matches(field[7], ':')")
        dated = "try_cast(field[6] || ' ' || field[7] AS TIMESTAMP)"
        days = f"round((try_cast(field[5] AS DOUBLE) - {UNIX_EPOCH_DAYS}) * 86400)"
        time = f"coalesce(if(field[6][5] = '-', epoch({dated}), NULL), {days})"
        # People stay between their files, so places need each person's files as one track.
        by_person = given.id_column == "person" or (
            isinstance(given, SummaryOptions) and given.places
        )
        track = "path.person" if by_person else "path.person || ':' || path.file"
        rows = fields.project(
            f"{track} AS track_id, path.person AS person, {time} AS time, "
            "field[1] AS lat, field[2] AS lon"
        )
        return TrackTable(rows, ReadOptions(time_unit="s"))


def _files(source: Path) -> Iterator[Path]:
    """Yield the file itself, or those in the folder down to the depth of GeoLife's own archive."""
    depths = (
        (source.glob("*/" * depth + "*") for depth in range(4)) if source.is_dir() else [[source]]
    )
    return (path for paths in depths for path in paths if _is_track_file(path))


def _is_track_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and not path.name.startswith("._") and path.is_file()
