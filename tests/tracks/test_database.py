import tempfile
from contextlib import suppress

import duckdb

from wayfold.tracks.database import scratch_database


def test_the_database_puts_nothing_on_disk_even_when_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with scratch_database() as database:
        database.execute("SET memory_limit = '20MB'")
        with suppress(duckdb.OutOfMemoryException):
            database.execute("CREATE TABLE fixes AS SELECT random() FROM range(5000000)")
        assert list(tmp_path.iterdir()) == []
