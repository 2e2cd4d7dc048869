"""Writes live visits to a folder, in a visits file for each hour.

A track is in the file of the hour in which it began, so no track is divided between files. Parquet
cannot be appended to, so every few seconds a thread writes the file again with the new visits, and
replaces it atomically. A file is therefore whole at every moment.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import WayfoldError
from ...storage import leftovers
from ...storage.files import OWNER_ONLY
from ..stages.tally import Tally
from ..table_files import write_tables
from ..visit_files import METADATA_KEY, to_table
from ..visit_spec import VisitSpec
from ..visits import KEYS, PERSON, Visits
from .stream import LiveVisit

SECONDS_BETWEEN_WRITES = 4.0
ROWS_PER_GROUP = 32_768


class HourlyFiles:
    """Use it in a `with` block, at whose end the last visits are written."""

    def __init__(self, folder: Path, spec: VisitSpec) -> None:
        self._folder, self._spec = folder, spec
        self._pending, self._lock = list[LiveVisit](), threading.Lock()
        self._tally = self._written_tally = Tally(fixes=0, dropped={}, splits=0)
        self._path_of: dict[int, Path] = {}
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._keep_writing)
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        try:
            self._folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            TemporaryFile(dir=self._folder).close()
        except OSError as error:
            reason = "it is a file" if self._folder.is_file() else error.strerror
            message = f"Cannot write in {self._folder}: {reason}. Change `out=`."
            raise WayfoldError(message) from None
        self._thread.start()
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if not self._failure:
            self._write()
        elif not failure:
            raise self._failure

    def add(self, visits: Sequence[LiveVisit], tally: Tally) -> None:
        """Take visits for the next write. `tally` is that of the whole stream so far."""
        if self._failure:
            raise self._failure
        with self._lock:
            self._pending += visits
            self._tally = tally

    def _keep_writing(self) -> None:
        try:
            while not self._stop.wait(SECONDS_BETWEEN_WRITES):
                self._write()
        except Exception as error:  # The main thread raises it.
            self._failure = error

    def _write(self) -> None:
        with self._lock:
            visits, tally, self._pending = self._pending, self._tally, []
        by_hour = defaultdict[int, list[LiveVisit]](list)
        for visit in visits:
            by_hour[int(visit.trip_began // 3600)].append(visit)
        for hour in sorted(by_hour, reverse=True):  # The latest gets the tally of these seconds.
            with leftovers.forgotten_after():
                self._append(self._path(hour), by_hour[hour], tally.since(self._written_tally))
            self._written_tally = tally

    def _path(self, hour: int) -> Path:
        """Return the hour's file. That of another `watch` may have the same ids, so it is kept."""
        if hour not in self._path_of:
            stem = str(np.datetime64(hour, "h"))
            names = (f"{stem}Z{f'-{number}' * (number > 1)}.parquet" for number in count(1))
            paths = (self._folder / name for name in names)
            self._path_of[hour] = next(path for path in paths if not path.exists())
        return self._path_of[hour]

    def _append(self, path: Path, visits: list[LiveVisit], tally: Tally) -> None:
        columns = {name: [getattr(visit, name) for visit in visits] for name in KEYS}
        columns |= {name: [visit.features[name] for visit in visits] for name in visits[0].features}
        # The gate needs this to count someone who is in several files as one person.
        new = pa.table(columns | {PERSON: [visit.person for visit in visits]})
        try:
            earlier = pq.ParquetFile(path) if path.exists() else None
            if earlier:
                stored = json.loads(earlier.schema_arrow.metadata[METADATA_KEY])["fixes"]
                tally = Tally.total([Tally.model_validate(stored), tally])
        except (OSError, ValueError, LookupError, TypeError):
            raise WayfoldError(f"Something else has changed {path}. Use another `out=`.") from None
        new = to_table(Visits(new, self._spec, tally))

        def tables() -> Iterator[pa.Table]:
            rest = new
            for batch in earlier.iter_batches(ROWS_PER_GROUP, use_threads=False) if earlier else ():
                table = pa.table(batch).replace_schema_metadata(new.schema.metadata)
                if len(table) == ROWS_PER_GROUP:
                    yield table
                else:
                    rest = pa.concat_tables([table, new])
            yield rest

        write_tables(path, tables(), personal=True)
