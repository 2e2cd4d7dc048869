"""The list of track readers, and the choice of one for a source."""

from pathlib import Path

from ..database import Connection, Relation
from ..options import ReadOptions
from .base import HeaderTest, Source, TrackReader, check_file
from .csv import CsvReader, open_csv
from .data_frame import DataFrameReader
from .geolife import GeoLifeReader
from .gpx import GpxReader
from .parquet import ParquetReader, is_parquet, open_parquet
from .petrack import PetrackReader
from .text_table import TextTableReader, holds_boxes

READERS: tuple[TrackReader, ...] = (
    DataFrameReader(),  # first, so that the others are given only files
    GeoLifeReader(),
    GpxReader(),
    PetrackReader(),
    ParquetReader(),
    TextTableReader(),
    CsvReader(),  # last, because it accepts any file
)


def find_reader(source: Source, options: ReadOptions | None = None) -> TrackReader:
    """Return the first reader that recognises the source. Give a file as a `Path`."""
    if isinstance(source, Path) and not (source.is_dir() and GeoLifeReader().recognises(source)):
        check_file(source)
    reader = next(reader for reader in READERS if reader.recognises(source))
    if options and isinstance(reader, PetrackReader):  # Other tables of numbers look like its.
        is_in_pixels = options.unit == "px" or options.homography
        if options.x_column or options.lat_column or (is_in_pixels and holds_boxes(Path(source))):
            return TextTableReader()
    return reader


def is_track_format(path: Path) -> bool:
    """Return whether the file's format only ever holds raw tracks, unlike CSV and Parquet."""
    return not isinstance(find_reader(path), CsvReader | ParquetReader)


def open_table(database: Connection, path: Path, is_header: HeaderTest) -> Relation:
    """Open a Parquet or CSV file that holds some other table, such as visits or zones."""
    check_file(path)
    return open_parquet(database, path) if is_parquet(path) else open_csv(database, path, is_header)
