"""`MovementModel`: the fit in memory, against the command, and with each kind of data frame."""

import stat
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold import MovementModel, WayfoldError
from wayfold.envs.store import simulate_store

SHORT = {"chains": 1, "sweeps": 4}
LARGE_CELL = 2**60 + 1  # A float cannot hold it.


def corridor(tracks=200, length=10):
    """Every track walks the same numbered cells, and then leaves."""
    steps = np.tile(np.arange(length), tracks)
    visits = {
        "track_id": np.arange(tracks).repeat(length),
        "step": steps,
        "cell": LARGE_CELL + steps,
        "log_dwell": np.random.default_rng(0).normal(2, 0.1, len(steps)),
    }
    return pd.DataFrame(visits)


@pytest.fixture(scope="module")
def model():
    return MovementModel(**SHORT).fit(corridor(20))


def test_a_fit_needs_no_ray_and_no_folder(tmp_path):
    corridor().to_parquet(tmp_path / "visits.parquet")
    code = f"""
import os, sys, pandas, wayfold
visits = pandas.read_parquet("visits.parquet")
model = wayfold.MovementModel(**{SHORT}).fit(visits)
print(len(visits), len(model.predict(visits, horizon=3)), *os.listdir())
model.save("run")
print(*{{"ray", "torch"}} & sys.modules.keys())
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["2000", "6000", "visits.parquet"], done.stderr
    assert done.returncode == 0, done.stderr


def test_it_equals_the_command_for_one_seed(local_ray, tmp_path):
    visits = wayfold.summarise(simulate_store(30, rate=1), cell=5)
    options = {"order": 3, "chains": 2, "sweeps": 12, "seed": 3}
    run = wayfold.fit(visits, out=tmp_path / "command", config={"max_states": 8}, **options)
    model = MovementModel(max_states=8, **options).fit(visits)
    saved = model.save(tmp_path / "memory")
    assert run.hidden_cells > 0
    assert saved.to_dict() == run.to_dict()
    for name in ("model.safetensors", "patterns.parquet", "config.toml", "report.html"):
        assert (saved.path / name).read_bytes() == (run.path / name).read_bytes()
    for request in ({"horizon": 3}, {"reach": model.cells[0], "within": 60}):
        assert model.predict(visits, **request).equals(wayfold.predict(run, visits, **request))
    tracks = simulate_store(2, rate=1, seed=1).to_pandas().rename(columns={"time": "when"})
    expected = wayfold.predict(run, tracks, time_column="when").to_pandas()
    pd.testing.assert_frame_equal(model.predict(tracks, time_column="when"), expected)
    assert wayfold.load(run).options == model.options


@pytest.mark.parametrize(
    "dtype", ["int16", "Int64", "float64", "str", "category", "datetime64[s]", "int32[pyarrow]"]
)
def test_pandas_comes_back_with_the_type_of_its_ids(model, dtype):
    visits = corridor(3).astype({"track_id": dtype})
    shuffled = visits.sample(frac=1, random_state=0).rename(columns={"track_id": "Track ID"})
    forecasts = model.predict(shuffled)
    pd.testing.assert_series_equal(forecasts["track_id"], visits["track_id"])
    assert forecasts["next_cell"][:10].tolist() == [*range(LARGE_CELL + 1, LARGE_CELL + 10), pd.NA]


@pytest.mark.parametrize("dtype", [pl.UInt8, pl.String, pl.Categorical, pl.Enum(["0", "1", "2"])])
def test_polars_comes_back_with_the_type_of_its_ids(model, dtype):
    visits = pl.from_pandas(corridor(3)).with_columns(pl.col.track_id.cast(pl.String).cast(dtype))
    forecasts = model.predict(visits.reverse())
    assert forecasts["track_id"].equals(visits["track_id"], check_dtypes=True)
    assert forecasts["next_cell"][8:10].to_list() == [LARGE_CELL + 9, None]


def test_arrow_and_files_give_arrow(model, tmp_path):
    visits = pa.table(corridor(3).astype({"track_id": "int8"}))
    pq.write_table(visits, tmp_path / "visits.parquet")
    forecasts = model.predict(visits)
    assert forecasts["track_id"].equals(visits["track_id"])
    assert model.predict(tmp_path / "visits.parquet").equals(forecasts)


def test_polars_fits_the_same_model(model):
    visits = corridor(20)
    again = MovementModel(**SHORT).fit(pl.from_pandas(visits))
    assert again.predict(visits).equals(model.predict(visits))


def test_a_personal_model_replaces_a_run_only_on_request_and_is_private(model, tmp_path):
    assert not model.save(tmp_path / "run").personal
    personal = MovementModel(**SHORT).fit(corridor(3))
    with pytest.raises(WayfoldError, match=r"not empty.*`overwrite=True`"):
        personal.save(tmp_path / "run")
    for run in (personal.save(tmp_path / "run", overwrite=True), personal.save(tmp_path / "new")):
        assert (run.personal, run.tracks) == (True, 3)
        for path in (run.path, *run.path.iterdir()):
            assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def test_mistakes_are_explained(model, repository, tmp_path):
    unfitted, visits = MovementModel(), corridor(1)
    loaded = wayfold.load(repository / "tests" / "storage" / "fit_format_1")
    for call, message in [
        (lambda: unfitted.predict(visits), "not fitted"),
        (lambda: unfitted.save(tmp_path / "run"), "not fitted"),
        (unfitted.filter, "not fitted"),
        (lambda: unfitted.fit([]), "nothing to fit"),
        (lambda: MovementModel(order=9), "order cannot be 9"),
        (lambda: MovementModel(sweep=9), "Did you mean sweeps"),
        (lambda: model.predict(visits, horizon=0), "horizon cannot be 0"),
        (lambda: model.predict(visits, within=5), "together"),
        (lambda: loaded.save(tmp_path / "run"), "Copy that folder"),
    ]:
        with pytest.raises(WayfoldError, match=message):
            call()
    assert not (tmp_path / "run").exists()
