"""Another format needs only a reader and its place in the registry."""

import pandas as pd
import pyarrow.json

import wayfold
from wayfold.tracks.readers import registry
from wayfold.tracks.readers.base import TrackReader, TrackTable


class JsonLinesReader(TrackReader):
    format_name = "JSON lines"

    def recognises(self, source):
        return source.suffix == ".jsonl"

    def open(self, source, request):
        rows = request.database.from_arrow(pyarrow.json.read_json(source))
        return TrackTable(rows, request.options.model_copy(update={"unit": "cm"}))


def test_a_registered_reader_opens_its_format_with_the_unit_that_it_states(tmp_path, monkeypatch):
    first, *others = registry.READERS
    monkeypatch.setattr(registry, "READERS", (first, JsonLinesReader(), *others))
    metres = pd.DataFrame({"id": "a", "time": range(40), "x": range(40), "y": 1})
    path = tmp_path / "walk.jsonl"
    metres.assign(x=100 * metres.x, y=100).to_json(path, orient="records", lines=True)
    assert registry.is_track_format(path)
    assert wayfold.summarise(path, cell=10).equals(wayfold.summarise(metres, cell=10))
