"""`fit`, `predict` and the filter, end to end on real Ray."""

import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.algorithms.phmm import chains
from wayfold.envs.store import simulate_store

pytestmark = pytest.mark.usefixtures("local_ray")

NAMES = np.array(["<b>", "=1+1", "007", "$x^$"])


def own_visits(seed, tracks=40, length=15):
    """A pattern shows in `speed`, and says whether the next cell is this one or the one after."""
    rng = np.random.default_rng(seed)
    moves = rng.integers(2, size=(tracks, length))
    visits = {
        "track_id": np.arange(tracks).repeat(length),
        "step": np.tile(np.arange(length), tracks),
        "cell": NAMES[(moves.cumsum(axis=1) - moves).ravel() % 4],
        "speed": rng.normal(10 * moves.ravel()),
        "constant": 3.0,
        "rare": (rng.random(moves.size) < 0.004) * 50.0,
        "note": "no feature",
    }
    return pd.DataFrame(visits)


@pytest.fixture(scope="module")
def own_run(local_ray, tmp_path_factory):
    return wayfold.fit(own_visits(0), out=tmp_path_factory.mktemp("own"), chains=2, sweeps=60)


@pytest.fixture(scope="module")
def store_run(local_ray, tmp_path_factory):
    out = tmp_path_factory.mktemp("store")
    return wayfold.fit(simulate_store(50), cell=10, examples=True, chains=1, sweeps=40, out=out)


def test_own_visits_give_their_two_patterns(own_run):
    assert own_run["features"] == ["speed", "constant", "rare"]
    assert own_run["states"] == 2
    speeds = sorted(pattern["means"]["speed"] for pattern in own_run["patterns"])
    assert speeds == pytest.approx([0, 10], abs=0.3)
    # Only the end of a track, one visit in 15, cannot be foreseen.
    assert own_run["scores"]["PHMM-2"]["top1"][0] == pytest.approx(14 / 15, abs=0.01)
    assert own_run["scores"]["MM-2"]["top1"][0] < 0.6


def test_a_resumed_fit_is_the_one_left_alone(own_run, on_a_full_disk, tmp_path):
    fit = partial(wayfold.fit, own_visits(0), out=tmp_path, chains=2, sweeps=60)
    run = on_a_full_disk(fit, full_at=[2, 6, 12, 30, 45, 60])
    assert run.to_dict() == own_run.to_dict()
    assert len({(it.path / "model.safetensors").read_bytes() for it in (run, own_run)}) == 1
    with pytest.raises(WayfoldError, match="sweeps was 60 and is now 61"):
        fit(sweeps=61, resume=True)
    with pytest.raises(WayfoldError, match="the data has changed"):
        wayfold.fit(own_visits(1), out=tmp_path, resume=True)


def test_the_run_folder(own_run):
    assert {file.name for file in own_run.path.iterdir()} == {
        *("config.toml", "events.out.tfevents.wayfold", "metrics.jsonl", "model.safetensors"),
        *("patterns.parquet", "report.html", "result.json"),
    }
    metrics = pd.read_json(own_run.path / "metrics.jsonl", lines=True)
    assert metrics.groupby("chain").sweep.max().to_dict() == {0: 60, 1: 60}
    shares = pd.read_parquet(own_run.path / "patterns.parquet").groupby("cell").share.sum()
    assert shares.to_dict() == pytest.approx(dict.fromkeys(NAMES, 1))
    page = own_run.report.read_text()
    assert "<td>&lt;b&gt;</td>" in page
    assert "no maps" in page


@pytest.mark.slow
def test_one_seed_gives_one_result_however_the_chains_are_run(own_run, tmp_path, monkeypatch):
    monkeypatch.setattr(chains, "TASK_SECONDS", 0.01)
    own_visits(0).sample(frac=1, random_state=0).to_csv(tmp_path / "visits.csv")
    settings = {"chains": 2, "sweeps": 60, "at_once": 1}
    again = wayfold.fit(tmp_path / "visits.csv", out=tmp_path / "again", config=settings)
    other = wayfold.fit(config=again.path / "config.toml", seed=1, out=tmp_path / "other")
    visits, runs = own_visits(1, tracks=2), (own_run, again, other)
    chances = [wayfold.predict(run, visits, horizon=3)["probability"] for run in runs]
    assert again.to_dict() == own_run.to_dict()
    assert chances[0] == chances[1] != chances[2]


def test_a_forecast_uses_the_past_alone(own_run):
    visits = own_visits(1, tracks=6)
    whole = wayfold.predict(own_run, visits, horizon=4).to_pandas()
    early = wayfold.predict(own_run, visits.query("step < 7 and track_id > 1"), horizon=3)
    kept = whole.query("step < 7 and track_id > 1 and horizon < 4").reset_index(drop=True)
    assert len(whole) == 4 * len(visits)
    assert early.to_pandas().equals(kept)


def test_the_filter_agrees_with_predict_and_backs_off(own_run):
    visits = own_visits(2, tracks=1)
    visits.loc[5, "cell"] = "never seen"
    table = wayfold.predict(own_run, visits, horizon=2).to_pylist()
    track = wayfold.load(own_run).filter()
    for step, visit in enumerate(visits.to_dict("records")):
        track.update(visit)
        for row in table[2 * step : 2 * step + 2]:
            chances = track.forecast(row["horizon"])
            assert next(iter(chances.items())) == (row["next_cell"], row["probability"])
            assert chances.keys() == {*NAMES, None}
            assert sum(chances.values()) == pytest.approx(1)
    with pytest.raises(WayfoldError, match="numbers for speed"):
        track.update({"cell": "007"})


def test_one_track_with_no_features_keeps_its_type_of_cell(tmp_path):
    cells = pa.array([5, 5, 9] * 30, pa.int16())
    visits = pa.table({"track_id": ["007"] * 90, "step": range(1, 91), "cell": cells})
    run = wayfold.fit(visits, out=tmp_path / "run", chains=1, sweeps=10)
    assert (run["states"], run["scored_visits"]) == (1, 18)
    forecasts = wayfold.predict(run, visits, out=tmp_path / "next.csv")
    assert forecasts["next_cell"].combine_chunks()[:-1] == cells[1:]
    assert (tmp_path / "next.csv").read_text().splitlines()[1].startswith('"007",1,1,5,0.')


def test_raw_tracks_go_to_a_report_and_forecasts(store_run):
    scores = store_run["scores"]
    assert scores["PHMM-2"]["top1"][0] > scores["MM-2"]["top1"][0] + 0.05
    page = store_run.report.read_text()
    assert (
        page.count('alt="Example paths')
        == page.count('alt="Where pattern')
        == len(store_run.patterns)
    )
    assert page.count('alt="The route of journey type') == len(store_run.journeys)
    assert "long stay" in page
    tracks = simulate_store(3, seed=1)
    visits = wayfold.summarise(tracks, grid=store_run, keep_ids=True)
    assert wayfold.predict(store_run, tracks).equals(wayfold.predict(store_run, visits))
    with pytest.raises(WayfoldError, match="another grid"):
        wayfold.predict(store_run, wayfold.summarise(tracks, cell=5))


def test_the_report_hides_cells_and_flows_that_few_tracks_use(tmp_path):
    routes = [["door", "hall", "till"]] * 6 + [["door", "till", *["clinic"] * 9]] * 4
    visits = pd.DataFrame(
        [(at, *visit) for at, route in enumerate(routes) for visit in enumerate(route)],
        columns=["track_id", "step", "cell"],
    )
    shortcut = '<td>door</td><td class="text">till</td>'
    for fewest, rare in ((None, False), (4, True)):
        run = wayfold.fit(visits, min_tracks=fewest, chains=1, sweeps=4, out=tmp_path / f"{fewest}")
        page = run.report.read_text()
        assert ("<td>hall" in page, "clinic" in page, shortcut in page) == (True, rare, rare)


@pytest.mark.slow
def test_zones_on_two_floors_are_drawn_with_their_names_as_text(tmp_path):
    rings = [[[x, 0], [x + 15, 0], [x + 15, 30], [x, 30], [x, 0]] for x in (0, 15, 30, 45)]
    features = [
        {"id": name, "geometry": {"type": "Polygon", "coordinates": [ring]}}
        for name, ring in zip(NAMES, rings, strict=True)
    ]
    (tmp_path / "zones.json").write_text(json.dumps({"features": features}))
    tracks = simulate_store(12).to_pandas().assign(floor=lambda it: it.track_id % 2)
    run = wayfold.fit(tracks, zones=tmp_path / "zones.json", chains=1, sweeps=4, out=tmp_path / "r")
    page = run.report.read_text()
    assert "<td>&lt;b&gt;@1</td>" in page
    assert "arrows between cells" in page
    assert "Example paths" not in page


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda it: it.drop(columns="step"), {}, "no table of visits.*`cell=METRES`"),
        (lambda it: it.assign(speed=it.speed.mask(it.index == 3)), {}, "speed is empty.*row 4"),
        (lambda it: it.assign(step=it.step // 2), {}, "track 0 has step 0 twice"),
        (lambda it: it[:5], {}, "at least 10 visits"),
        (lambda it: it.assign(**{f"f{at}": 1 for at in range(40)}), {}, "takes 32"),
        (lambda it: it, {"order": 0}, "order cannot be 0"),
        (lambda it: it, {"examples": True}, "`examples=True` is for raw tracks"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(tmp_path, change, options, message):
    with pytest.raises(WayfoldError, match=message):
        wayfold.fit(change(own_visits(0)), out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_damaged_model_gets_a_message(own_run, tmp_path):
    model = shutil.copytree(own_run, tmp_path / "run") / "model.safetensors"
    model.write_bytes(model.read_bytes()[:-100])
    with pytest.raises(WayfoldError, match="damaged"):
        wayfold.load(model.parent)


def test_the_commands(store_run, run_wayfold, tmp_path):
    simulate_store(2).to_pandas().rename(columns={"time": "when"}).to_csv(tmp_path / "raw.csv")
    flags = ["raw.csv", "--time-column", "when"]
    done = run_wayfold("summarise", *flags, "--grid", store_run.path, "--out", "visits.csv")
    assert (done.returncode, "in 2 tracks" in done.stdout) == (0, True)
    done = run_wayfold("predict", store_run.path, *flags, "--horizon", 2, "--out", "next.parquet")
    assert done.returncode == 0
    visits, forecasts = (
        pd.read_csv(tmp_path / "visits.csv"),
        pd.read_parquet(tmp_path / "next.parquet"),
    )
    assert list(forecasts) == ["track_id", "step", "horizon", "next_cell", "probability"]
    assert len(forecasts) == 2 * len(visits)
    done = run_wayfold("fit", "raw.csv", "--out", "run")
    assert (done.returncode, "--cell" in done.stderr, "Traceback" in done.stderr) == (
        2,
        True,
        False,
    )


def test_summarise_and_predict_load_neither_ray_nor_torch():
    code = "from wayfold import summarise, predict; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert {"numba", "ray", "torch"}.intersection(loaded.split()) == {"numba"}
