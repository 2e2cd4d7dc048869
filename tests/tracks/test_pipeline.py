"""The stages on a stream of small batches, with no file or store behind them."""

import numpy as np
import pyarrow as pa
import pytest

import wayfold
from wayfold.tracks.ingest.fixes import Fixes
from wayfold.tracks.pipeline import run_stages, visit_stages
from wayfold.tracks.stages.lost_time import LostTime
from wayfold.tracks.stages.segmentation import SECONDS
from wayfold.tracks.stages.stage import StreamState
from wayfold.tracks.visit_files import read_visits

# A cart makes four trips of 40 s along a corridor, and is parked for 560 s before each.
TIME = np.arange(2400.0)
X = np.interp(TIME % 600, [560, 580, 600], [5, 25, 5])


@pytest.fixture(scope="module")
def summarised():
    tracks = pa.table({"time": TIME, "x": X, "y": np.full(len(X), 5.0)})
    options = {"cell": 10, "split_idle": 300, "features": "paper", "keep_ids": True}
    return read_visits(wayfold.summarise(tracks, **options))


def stream(stages, size):
    """Yield what each batch of `size` fixes gives."""
    state = StreamState(LostTime(1, has_window=True))
    for start in range(0, len(TIME), size):
        time, x = TIME[start : start + size].copy(), X[start : start + size].copy()
        zeros = np.zeros(len(time), np.int32)
        state.track_continues = start + size < len(TIME)
        yield run_stages(stages, state, Fixes(zeros, time, x, np.full(len(x), 5.0), zeros.copy()))


@pytest.mark.parametrize("size", [7, 100])
def test_a_stream_gives_the_visits_of_the_whole_track_as_its_trips_end(summarised, size):
    batches = [visits for visits in stream(visit_stages(summarised.spec, [""]), size) if visits]
    assert len(batches) > 2
    log_dwell = np.log(np.concatenate([visits.measures[:, SECONDS] for visits in batches]))
    np.testing.assert_array_equal(log_dwell.round(4), summarised.table["log_dwell"])


def test_another_stage_needs_only_a_step_method(summarised):
    class Shift:
        def step(self, state, fixes):
            return fixes._replace(y=fixes.y + 10)

    spec = summarised.spec.model_copy(update={"window": (0, 0, 50, 50)})
    (visits,) = stream([Shift(), *visit_stages(spec, [""])], len(TIME))
    assert spec.name_cells(visits, [""])[0] == ["x0y1", "x1y1", "x2y1"]
