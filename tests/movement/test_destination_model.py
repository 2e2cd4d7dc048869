import shutil

import pyarrow as pa
import pytest

import wayfold
from wayfold import WayfoldError

TRACK = pa.table({"time": [0, 5, 10], "x": [2.5, 2.5, 2.6], "y": [0.5, 5, 10]})


@pytest.fixture
def frozen(repository):
    """Never regenerate these files: they stand for those that users keep."""
    return repository / "tests" / "storage" / "embed_format_1"


def test_runs_stored_in_format_1_still_forecast(frozen):
    found = wayfold.predict(frozen / "tracks", TRACK)
    assert found["to_x"].to_pylist() == pytest.approx([23.947, 20.549, 12.434], abs=2e-3)
    chances = wayfold.load(frozen / "visits").likeliest(TRACK, count=1).to_pydict()
    assert chances["to_cell"] == ["x4y0"]
    assert chances["probability"] == pytest.approx([0.182161], abs=1e-5)


def test_a_damaged_model_gets_a_message(frozen, tmp_path):
    model = shutil.copytree(frozen / "tracks", tmp_path / "run") / "destinations.safetensors"
    model.write_bytes(model.read_bytes()[:-100])
    with pytest.raises(WayfoldError, match="damaged"):
        wayfold.load(model.parent)
