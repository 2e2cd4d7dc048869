"""What `summarise` reports. The tests in `tests/tracks` cover the visits that it makes."""

import logging

import pyarrow as pa
import pytest

import wayfold
from wayfold.movement.summarise import summarise_inputs, summarise_to_file
from wayfold.tracks.options import SummaryOptions

TRACK = pa.table({"time": range(30), "x": [t + 0.5 for t in range(30)], "y": [5] * 30})
MADE = "30 fixes gave 3 visits to 3 cells, in 1 track."


def result_lines(caplog):
    return [record.getMessage() for record in caplog.records if hasattr(record, "is_result")]


@pytest.mark.parametrize("summarise", [wayfold.summarise, summarise_to_file])
def test_the_result_is_what_was_read_made_and_written(summarise, tmp_path, caplog):
    caplog.set_level(logging.INFO, "wayfold")
    summarise(TRACK, cell=10, out=(out := tmp_path / "visits.csv"))
    assert result_lines(caplog) == [MADE, f"Wrote {out}."]
    assert "CSV cannot hold the grid" in caplog.text


def test_summarising_for_another_command_only_gives_notes(caplog):
    caplog.set_level(logging.INFO, "wayfold")
    summarise_inputs([TRACK], SummaryOptions(cell=10))
    assert MADE in caplog.text
    assert not result_lines(caplog)
