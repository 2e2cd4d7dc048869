"""`embed` and its predictions, end to end on real Ray."""

import json
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError

pytestmark = pytest.mark.usefixtures("local_ray")

QUICK = {"learner": {"blocks": 1, "updates": 120}}
BRIEF = {"learner": {"blocks": 1, "updates": 40}}


def crossing(tracks, seed):
    """Each stays north or south of a corridor's start, and leaves its end on the same side."""
    rng, parts = np.random.default_rng(seed), []
    for track in range(tracks):
        side = 20 * (-1) ** track
        knots = [(0, 0, 0), (20, 0, side), (160, 0, side), (180, 0, 0), (260, 80, 0)]
        seconds, x, y = np.transpose([*knots, (280, 80, side)])
        time = np.arange(0, 281, 2.0)
        x, y = (np.interp(time, seconds, it) + rng.normal(5, 0.1, len(time)) for it in (x, y))
        parts.append(pd.DataFrame({"track_id": track, "time": time + 0.1 * track, "x": x, "y": y}))
    return pd.concat(parts, ignore_index=True)


NEW = crossing(6, seed=1)
IN_CORRIDOR = NEW.x.between(15, 75)
ENDS = np.column_stack([np.full(len(NEW), 85), 5 + 20 * (-1) ** NEW.track_id])


@pytest.fixture(scope="module")
def run(local_ray, tmp_path_factory):
    return wayfold.embed(crossing(40, seed=0), out=tmp_path_factory.mktemp("run"), config=QUICK)


def test_the_destination_follows_from_an_earlier_stop(run):
    """In the corridor, position and heading cannot do better than 20 m."""
    found = wayfold.predict(run, NEW).to_pandas()
    assert list(found) == ["track_id", "time", "to_x", "to_y"]
    assert found[["track_id", "time"]].equals(NEW[["track_id", "time"]])
    assert np.linalg.norm(found[["to_x", "to_y"]] - ENDS, axis=1)[IN_CORRIDOR].mean() < 2
    assert run["errors"]["model"]["mean"] < 0.5 * run["errors"]["usual"]["mean"]


def test_the_run_folder(run):
    assert (run["stops"], run["trips"], run["experts"]) == (40, 80, 2)
    stops, groups = (
        json.loads((run.path / f"{name}.geojson").read_text())["features"]
        for name in ("stops", "groups")
    )
    stays = [it["geometry"]["coordinates"] for it in stops if it["properties"]["kind"] == "stay"]
    assert {tuple(spot) for spot in np.round(stays).tolist()} == {(5, 25), (5, -15)}
    for group in groups:  # whoever embeds alike goes to one place
        assert np.ptp([line[-1] for line in group["geometry"]["coordinates"]], axis=0).max() < 2
    page = run.report.read_text()
    assert page.count('<img src="data:') == page.count("src=") == 4
    assert "href=" not in page


@pytest.mark.parametrize("seed", range(4))
def test_a_prediction_uses_its_own_tracks_past_alone(run, seed):
    rng = np.random.default_rng(seed)
    messy = NEW.copy()
    messy.loc[rng.choice(len(NEW), 25), "x"] += rng.choice([15, 1e5], 25)
    messy["time"] += 500 * (rng.random(len(NEW)) < 0.01).cumsum()
    whole = wayfold.predict(run, messy).to_pandas()
    kept = messy.groupby("track_id").cumcount() < rng.integers(141, size=6)[messy.track_id]
    early = wayfold.predict(run, messy[kept].sample(frac=1, random_state=seed)).to_pandas()
    assert np.isfinite(whole.to_x).all()
    assert early.equals(whole[kept].reset_index(drop=True))


def test_embeddings_likeliest_destinations_and_similar_tracks(run):
    model, so_far = wayfold.load(run), NEW.query("time < 230")
    assert model.embed(so_far).shape == (len(so_far), 32)
    chances = model.likeliest(so_far, count=9).to_pandas()
    np.testing.assert_allclose(chances.groupby(["track_id", "time"]).probability.sum(), 1, atol=0.1)
    best = chances.query("rank == 1").groupby("track_id").last()
    np.testing.assert_allclose(best[["to_x", "to_y"]], [[85, 25], [85, -15]] * 3, atol=1)
    assert best.probability.min() > 0.8
    alike = model.similar(so_far, count=2).to_pandas()
    assert (alike.track_id - alike.similar_track_id).abs().isin([2, 4]).sum() == 12
    itself = model.similar(so_far, NEW, count=1).to_pandas()
    assert itself.similar_track_id.tolist() == list(range(6))
    assert itself.distance.max() < 1e-5


@pytest.mark.slow
def test_files_in_degrees_on_floors_give_one_result_for_one_seed(on_a_full_disk, tmp_path):
    tracks = crossing(30, seed=0).eval("lat = 47.8 + y / 111_000\nlon = 13 + x / 75_000")
    tracks = tracks.drop(columns=["x", "y"]).assign(
        floor=np.where(tracks.x > 50, "<b>", "007"),
        time=pd.to_datetime(tracks.time.round(), unit="s", utc=True).dt.as_unit("us"),
    )
    files = [tmp_path / f"{part}.parquet" for part in range(3)]
    for part, file in enumerate(files):
        tracks[tracks.track_id % 3 == part].to_parquet(file)
    first = wayfold.embed(files, out=tmp_path / "first", config=BRIEF)
    repeat = partial(wayfold.embed, config=first.path / "config.toml", out=tmp_path / "again")
    again = on_a_full_disk(repeat, full_at=[3])
    found, repeated = (wayfold.predict(it, tracks).to_pandas() for it in (first, again))
    assert first["experts"] == 3
    assert found.equals(repeated)
    assert found.time.equals(tracks.time)
    np.testing.assert_allclose(found[["to_lat", "to_lon"]] - [47.8, 13], 0, atol=0.002)
    assert set(found.to_floor) <= {"<b>", "007"}
    with pytest.raises(WayfoldError, match="in metres, and the run in degrees"):
        wayfold.predict(first, NEW)


@pytest.mark.slow
def test_visits_alone_teach_destinations(tmp_path):
    visits = wayfold.summarise(crossing(40, seed=0), cell=10)
    run = wayfold.embed(visits, out=tmp_path / "run", config=QUICK)
    new = wayfold.summarise(NEW, grid=run, keep_ids=True)
    found = wayfold.predict(run, new)
    assert found.column_names == ["track_id", "step", "to_cell"]
    assert found.equals(wayfold.predict(run, NEW))
    halfway = found.to_pandas()[new.to_pandas().cell == "x4y0"]
    assert halfway.to_cell.tolist() == ["x8y2", "x8y-2"] * 3


@pytest.mark.slow
def test_a_run_that_hides_nothing_draws_every_stop(tmp_path):
    run = wayfold.embed(crossing(12, seed=0), out=tmp_path, min_tracks=1, config=BRIEF)
    assert (
        len(json.loads((run.path / "stops.geojson").read_text())["features"]) == run["trips"] == 24
    )
    assert "before and after cleaning" in run.report.read_text()


@pytest.mark.slow
def test_own_visits_keep_their_cells_and_rare_ones_are_hidden(tmp_path):
    routes = [[1, 5, 6, 11], [2, 5, 6, 12]] * 15 + [[1, 5, 6, 987_654]]
    visits = pd.DataFrame(
        [(f"={at}", *visit) for at, route in enumerate(routes) for visit in enumerate(route)],
        columns=["track_id", "step", "cell"],
    )
    run = wayfold.embed(
        visits, out=tmp_path / "run", config={"learner": {"blocks": 1, "updates": 60}}
    )
    new = visits[:8].assign(cell=[1, 5, 404, 11, 2, 5, 6, 12])
    assert wayfold.predict(run, new)["to_cell"].to_pylist()[1::4] == [11, 12]
    shown = run.report.read_text() + (run.path / "stops.geojson").read_text()
    assert ("<td>11</td>" in shown, "987654" in shown) == (True, False)


@pytest.mark.parametrize(
    ("tracks", "options", "message"),
    [
        (NEW.query("track_id < 2"), {}, "too few stops.*lower `stay=`"),
        (crossing(24, 0).query("track_id % 2 == 0"), {"stay": 500}, "one place.*`stay=`"),
        (NEW.assign(track_id=NEW.index // 2), {}, "too short.*`id_column=`"),
        (NEW.assign(track_id=NEW.index), {}, "too short.*`id_column=`"),
        (NEW.assign(step=NEW.index, cell=1), {"noise": 1}, "`noise=` is for raw tracks"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(tmp_path, tracks, options, message):
    with pytest.raises(WayfoldError, match=message):
        wayfold.embed(tracks, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_predict_refuses_what_the_run_cannot_read(run):
    for tracks, options, message in [
        (NEW, {"horizon": 2}, "Drop `horizon=`"),
        (NEW.assign(step=NEW.index, cell=1), {}, "holds visits"),
        (NEW.assign(x=NEW.x + 1e4), {}, "run's window"),
    ]:
        with pytest.raises(WayfoldError, match=message):
            wayfold.predict(run, tracks, **options)


def test_the_commands(run, run_wayfold, tmp_path):
    NEW.to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    code = "import sys; from wayfold.cli.commands import app\n"
    code += "app(standalone_mode=False); print(*sys.modules)"
    command = [sys.executable, "-c", code, "predict", run.path, "new.csv", "--out", "to.parquet"]
    loaded = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert {"numba", "ray", "torch"}.intersection(loaded.split()) == {"numba"}
    assert pd.read_parquet(tmp_path / "to.parquet").equals(wayfold.predict(run, NEW).to_pandas())
    done = run_wayfold("embed", "new.csv", "--stay", 0, "--out", "run")
    assert (done.returncode, "stay cannot be 0" in done.stderr) == (2, True)
