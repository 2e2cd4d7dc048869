"""The reader of Parquet files, which are recognised by their first bytes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from ..database import Connection, Relation, literal_glob
from .base import ReadRequest, Source, TrackReader, TrackTable, is_path


class ParquetReader(TrackReader):
    format_name = "Parquet"
    has_typed_ids = True

    def recognises(self, source: Path) -> bool:
        return is_parquet(source)

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        return TrackTable(open_parquet(request.database, source), request.options)


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def open_parquet(database: Connection, path: Path) -> Relation:
    return database.read_parquet(literal_glob(path), hive_partitioning=False)


def count_parquet_rows(sources: Sequence[Source]) -> int:
    """Count the rows of the Parquet files among the sources, from their metadata alone."""
    count = 0
    for source in filter(is_path, sources):
        with suppress(OSError, ValueError):  # reading the file will say what is wrong with it
            count += pq.read_metadata(Path(source)).num_rows
    return count
