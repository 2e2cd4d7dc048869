"""Writing and reading visits files, including users' own tables and stored formats."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.envs.store import simulate_store
from wayfold.movement.model_input import read_visits_for_model
from wayfold.tracks.options import ReadOptions
from wayfold.tracks.visit_files import is_visits, read_all_visits, read_visits

TRACKS = simulate_store(3)


def test_csv_and_parquet_hold_the_same_visits(tmp_path):
    for name in ("visits.csv", "visits.parquet"):
        wayfold.summarise(TRACKS, cell=5, out=tmp_path / name)
    text, binary = (read_visits(tmp_path / name) for name in ("visits.csv", "visits.parquet"))
    assert text.table.equals(binary.table)
    assert (text.spec, binary.spec.places.side) == (None, 5)


def test_a_spreadsheets_visits_keep_their_text(tmp_path):
    path = tmp_path / "visits.csv"
    path.write_text(
        "My visits\nTrack ID;Step;Cell;wait\n007;1;=1+1;2,5\n007;0;01;1\n\n7;0;1;0,25\n"
    )
    assert read_visits(path).table.to_pydict() == {
        "track_id": ["007", "007", "7"],
        "step": [0, 1, 0],
        "cell": ["01", "=1+1", "1"],
        "wait": [1, 2.5, 0.25],
    }


@pytest.mark.parametrize("header", ["person", "Person", "PERSON_ID", "user_id", "User"])
@pytest.mark.parametrize(
    ("written", "read"),
    [(("ann", "007"), ["ann", "007"]), (("4", "2"), [4, 2]), (("4", ""), ["4", "track b"])],
)
def test_a_person_column_is_a_label(tmp_path, header, written, read):
    path = tmp_path / "visits.csv"
    path.write_text(f"track_id,step,cell,{header}\na,0,door,{written[0]}\nb,0,door,{written[1]}\n")
    assert read_visits(path).table["person"].to_pylist() == read


def test_feature_names_in_any_letter_case(tmp_path):
    path = tmp_path / "visits.csv"
    path.write_text("TRACK_ID,STEP,CELL,LOG_DWELL,Heading X,Wait\n1,0,door,5,1,2\n")
    assert read_visits(path).features == ["log_dwell", "heading_x", "Wait"]


def test_several_files_keep_their_ids_apart_and_must_share_a_grid():
    visits = wayfold.summarise(TRACKS, cell=5)
    both = read_all_visits([visits, visits])
    assert list(both.lengths) == 2 * list(read_visits(visits).lengths)
    assert both.tally.fixes == 2 * len(TRACKS)
    with pytest.raises(WayfoldError, match="differ in their grid"):
        read_all_visits([visits, wayfold.summarise(TRACKS, cell=10)])


def test_a_newer_format_is_refused():
    visits = wayfold.summarise(TRACKS, cell=5)
    with pytest.raises(WayfoldError, match="has format 2"):
        read_visits(visits.replace_schema_metadata({"wayfold": json.dumps({"format": 2})}))


def test_out_replaces_old_visits_but_never_tracks(tmp_path):
    raw, out = tmp_path / "raw.parquet", tmp_path / "visits.parquet"
    pq.write_table(TRACKS, raw)
    with pytest.raises(WayfoldError, match="also an input"):
        wayfold.summarise(raw, cell=5, out=raw, overwrite=True)
    with pytest.raises(WayfoldError, match="`overwrite=True`"):
        wayfold.summarise(TRACKS, cell=5, out=raw)
    assert pq.read_table(raw).num_rows == len(TRACKS)
    for cell in (5, 10):
        wayfold.summarise(raw, cell=cell, out=out)
    assert read_visits(out).spec.places.side == 10


def test_visits_and_a_fit_stored_in_format_1_still_forecast(repository):
    """Never regenerate these files: they stand for those that users keep."""
    run = repository / "tests" / "storage" / "fit_format_1"
    first = wayfold.predict(run, run / "visits.parquet")[:3].to_pydict()
    assert first["next_cell"] == ["x0y1", "x1y1", "x1y0"]
    assert first["probability"] == pytest.approx([0.637434, 0.438542, 0.400522], abs=1e-6)
    assert wayfold.summarise(TRACKS, grid=run / "visits.parquet")["cell"][0].as_py() == "x0y0"


def test_a_stored_fit_summarises_raw_tracks_with_the_features_of_its_day(repository):
    run = repository / "tests" / "storage" / "fit_format_1"
    coarse = wayfold.summarise(TRACKS, grid=run, features="coarse", keep_ids=True)
    assert wayfold.predict(run, TRACKS).equals(wayfold.predict(run, coarse))


@pytest.mark.parametrize("features", ["rough", "paper"])
def test_a_stored_fit_refuses_other_features_and_its_advice_works(repository, features):
    run = repository / "tests" / "storage" / "fit_format_1"
    with pytest.raises(wayfold.WayfoldError, match=r"other features.*`grid=RUN`"):
        wayfold.predict(run, wayfold.summarise(TRACKS, grid=run, features=features))
    visits = wayfold.summarise(TRACKS, grid=run)
    assert len(wayfold.predict(run, visits)) == len(visits)


def test_a_stored_model_finds_its_features_under_their_old_names():
    visits = pa.table(
        {"track_id": [0], "step": [0], "cell": ["a"], "LOG_DWELL": [2], "user_id": [7]}
    )
    read = read_visits_for_model(visits, None, ["LOG_DWELL", "user_id"], ReadOptions())
    assert read.feature_matrix(["LOG_DWELL", "user_id"]).tolist() == [[2, 7]]


def test_raw_tracks_with_an_unnamed_index_are_no_visits(tmp_path):
    TRACKS.to_pandas().to_csv(tmp_path / "raw.csv")
    assert not is_visits(tmp_path / "raw.csv")
