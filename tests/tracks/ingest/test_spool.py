import numpy as np
import pyarrow as pa
import pytest

from wayfold.tracks.ingest import spool


@pytest.mark.parametrize("seed", range(6))
def test_any_fixes_come_back_as_python_sorts_them(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    for name, most in ("RUN_ROWS", 300), ("BLOCK_ROWS", 40), ("BLOCKS_PER_READ", 5):
        monkeypatch.setattr(spool, name, int(rng.integers(1, most)))
    columns = {
        "track": rng.choice(["b", "a", "10", "9", "é", "Z"][: seed + 1], 600),
        "time": rng.integers(-50, 100, 600),
        "east": rng.integers(3, size=600) / 2,
        "north": rng.random(600),
        "floor": rng.choice(["1", "0", ""], 600),
    }
    with spool.Spool() as fixes:
        for batch in pa.table(columns).to_batches(50):
            fixes.add(batch)
    tracks, floors = sorted(set(columns["track"])), sorted(set(columns["floor"]))
    expected = sorted(zip(*columns.values(), strict=True))

    def read(**which):
        rows = (row for part in fixes.read(**which) for row in zip(*part, strict=True))
        return [(tracks[track], *rest, floors[floor]) for track, *rest, floor in rows]

    assert read() == expected
    wanted = np.arange(len(tracks)) % 2 == 0
    assert read(wanted=wanted) == [row for row in expected if row[0] in tracks[::2]]
    assert read(start=(seed, 7)) == [it for it in expected if it[0] == tracks[-1] and it[1] >= 7]
    times = [[row[1] for row in expected if row[0] == track] for track in tracks]
    assert fixes.track_spans().T.tolist() == [[len(own), own[0], own[-1]] for own in times]
