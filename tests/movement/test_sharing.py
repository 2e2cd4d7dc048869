"""What is for sharing shows nobody: every file of a run, and the tables of totals."""

import json
import re
import stat

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.movement.sharing import shared_spec
from wayfold.tracks.visit_files import read_visits

pytestmark = pytest.mark.usefixtures("local_ray")

FIT = {"chains": 1, "sweeps": 20}
EMBED = {"config": {"learner": {"blocks": 1, "updates": 16}}}
STATION, OFFICE, GYM = (1050, 1050), (2050, 1050), (2050, 1850)


def home_of(person):
    return 50 + 300 * (person % 4), 3550 + 400 * (person // 4)


def commutes(people=12, days=6):
    """Each goes by the station to the office or the gym, and on every other day goes home."""
    parts = []
    for person in range(people):
        for day in range(days):
            way = [home_of(person), STATION, GYM if day % 3 == 2 else OFFICE][:: (-1) ** day]
            seconds, time = [0, 300, 400, 700], np.arange(0, 701, 5)
            x, y = (np.interp(time, seconds[:1] + seconds[2:], it) for it in zip(*way, strict=True))
            columns = {"user_id": f"user{person}", "trip_id": f"{person}-{day}", "x": x, "y": y}
            parts.append(pd.DataFrame(columns | {"time": 86400 * day + time}))
    return pd.concat(parts, ignore_index=True)


def visits_of(routes, **columns):
    rows = [(at, *visit) for at, route in enumerate(routes) for visit in enumerate(route)]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell"]).assign(**columns)


def everything_in(run):
    """Every byte, and what Parquet has compressed."""
    texts = [file.read_bytes().decode("latin-1") for file in run.path.iterdir()]
    return " ".join(
        texts + [str(pq.read_table(it).to_pylist()) for it in run.path.glob("*.parquet")]
    )


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


TRACKS = commutes()


@pytest.fixture(scope="module")
def people_by_cell():
    visits = wayfold.summarise(TRACKS, cell=100, keep_people=True).to_pandas()
    assert visits.groupby("person").track_id.nunique().tolist() == [6] * 12
    return visits.groupby("cell").person.nunique()


def check_hides(run, people_by_cell):
    named = set(re.findall(r"x-?\d+y-?\d+", everything_in(run))) & set(people_by_cell.index)
    assert "x20y10" in named
    assert named <= set(people_by_cell.index[people_by_cell >= 5])
    assert (run["people"], run["personal"]) == (12, False)


@pytest.mark.parametrize(
    "way",
    [
        "raw",
        "parquet",
        "pandas",
        *(pytest.param(way, marks=pytest.mark.slow) for way in ("csv", "days")),
    ],
)
def test_a_fit_counts_people_however_the_visits_reach_it(way, people_by_cell, tmp_path):
    inputs, options = [TRACKS], {"cell": 100}
    if way == "days":
        days = TRACKS.groupby(TRACKS.time // 86400)
        inputs, options = [wayfold.summarise(day, cell=100) for _, day in days], {}
    elif way != "raw":
        path = tmp_path / f"visits.{'csv' if way == 'csv' else 'parquet'}"
        assert "person" not in wayfold.summarise(TRACKS, cell=100, out=path).column_names
        assert modes(path) == {0o600}
        inputs, options = (
            [pd.read_parquet(path).query("step >= 0") if way == "pandas" else path],
            {},
        )
    run = wayfold.fit(inputs, out=tmp_path / "run", **FIT, **options)
    check_hides(run, people_by_cell)
    assert set(wayfold.load(run).cells) == set(people_by_cell.index[people_by_cell >= 5])
    assert run["features"] == ["log_dwell", "pauses", "heading_x", "heading_y"]
    new = wayfold.summarise(TRACKS[:300], cell=100)
    chances = wayfold.predict(run, new, horizon=2, out=tmp_path / "next.csv")["probability"]
    assert 0 < chances.to_numpy().min() <= chances.to_numpy().max() <= 1
    assert modes(tmp_path / "next.csv") == {0o600}


def test_diff_and_embed_name_no_cell_of_few_people(people_by_cell, tmp_path):
    early, late = (wayfold.summarise(it, cell=100) for _, it in TRACKS.groupby(TRACKS.time > 25e4))
    check_hides(wayfold.diff(early, late, out=tmp_path / "diff"), people_by_cell)
    visits = wayfold.summarise(TRACKS, cell=100)
    check_hides(wayfold.embed(visits, out=tmp_path / "embed", **EMBED), people_by_cell)


def test_embed_on_raw_tracks_holds_no_home(tmp_path):
    run = wayfold.embed(TRACKS, out=tmp_path, **EMBED)
    stops, groups = (
        [it["geometry"]["coordinates"] for it in json.loads(file.read_text())["features"]]
        for file in (tmp_path / "stops.geojson", tmp_path / "groups.geojson")
    )
    site = wayfold.load(run)._ensemble.site
    held = [
        stops,
        *(np.reshape(it, (-1, 2)) for it in groups),
        site.to_metres(site.candidates)[:, :2],
    ]
    homes = np.array([home_of(person) for person in range(12)])
    assert np.linalg.norm(np.vstack(held)[:, None] - homes, axis=2).min() > 100
    for shared in (OFFICE, GYM):
        assert np.linalg.norm(np.subtract(stops, shared), axis=1).min() < 10


def test_the_model_backs_off_from_a_route_of_one_person(tmp_path):
    """Many go from a to b and from b to d, but only one, again and again, from a by b to d."""
    routes = ["abc"] * 20 + ["ebd"] * 20 + ["abd"] * 60
    visits = visits_of(routes, person=lambda it: it.track_id.clip(upper=40), log_dwell=1.0)
    found = {}
    for min_tracks in (1, 5):
        run = wayfold.fit(visits, min_tracks=min_tracks, out=tmp_path / str(min_tracks), **FIT)
        track = wayfold.load(run).filter()
        for cell in "ab":
            track.update({"cell": cell, "log_dwell": 1.0})
        found[min_tracks] = track.forecast()
        assert sum(track.forecast(3).values()) == pytest.approx(1)
    assert found[1]["d"] == pytest.approx(0.75, abs=0.03)
    assert next(iter(found[5])) == "c"
    assert track.arrival("c", 1) > track.arrival("d", 1)


def test_one_persons_long_stays_in_a_busy_cell_leave_no_trace(tmp_path):
    visits = visits_of(["abc"] * 40, person=lambda it: it.track_id.clip(upper=20), log_dwell=2.0)
    sleeps = visits.assign(log_dwell=np.where((visits.person == 20) & (visits.cell == "b"), 10, 2))
    runs = [
        wayfold.fit(it, out=tmp_path / str(at), **FIT) for at, it in enumerate([visits, sleeps])
    ]
    for name in ("model.safetensors", "patterns.parquet", "report.html"):
        assert len({(run.path / name).read_bytes() for run in runs}) == 1


def test_on_a_grid_forecasts_go_on_through_hidden_cells(tmp_path):
    """Everybody walks east, and then three at a time north, from cells of their own."""
    routes = [[*(f"x{x}y0" for x in range(5 + at // 3)), f"x{4 + at // 3}y1"] for at in range(60)]
    visits = visits_of(routes)
    visits["north"] = 1.0 * visits.cell.shift(-1).str.endswith("y1").fillna(False)
    run = wayfold.fit(visits, out=tmp_path, **FIT)
    assert "y1" not in " ".join(wayfold.load(run).cells)
    forecasts = wayfold.predict(run, visits.query("track_id == 0"))["next_cell"].to_pylist()
    assert forecasts[:4] == routes[0][1:5]
    into_hidden = []
    for north in 0, 1:
        track = wayfold.load(run).filter()
        for cell in routes[0][:5]:
            track.update({"cell": cell, "north": north * (cell == "x4y0")})
        into_hidden.append(track.forecast()["x4y1"])
    assert into_hidden[0] < 0.02 < 0.15 < into_hidden[1]


def test_with_nothing_hidden_forecasts_go_on_through_cells_that_nobody_visited(tmp_path):
    routes = [[f"x{x}y0" for x in range(5 + at // 58 * 4)] for at in range(60)]
    track = wayfold.load(wayfold.fit(visits_of(routes), min_tracks=1, out=tmp_path, **FIT)).filter()
    for cell in "x1y1", "x2y1":
        track.update({"cell": cell})
    assert track.likeliest()[0] == "x3y1"


def test_flows_leave_out_rows_of_few_people(tmp_path):
    routes = [["door", "till"]] * 10 + [["door", "clinic"]] * 6
    visits = visits_of(routes, person=lambda it: it.track_id.clip(upper=10))
    table = wayfold.flows(visits, after="door", out=tmp_path / "flows.csv")
    assert table.to_pylist() == [{"next_cell": "till", "count": 10, "share": 10 / 16, "tracks": 10}]
    assert modes(tmp_path / "flows.csv") != {0o600}
    assert len(wayfold.flows(visits, after="door", min_tracks=1)) == 2
    assert len(wayfold.flows(visits[4:], after="door", out=tmp_path / "few.csv")) == 2
    assert modes(tmp_path / "few.csv") == {0o600}


def test_the_pieces_of_one_id_are_one_person():
    """Tag 0 is silent five times, and comes back to a corner that nobody else uses."""
    time = np.arange(20)
    rows = [(tag, 0, 25) for tag in range(1, 12)] + [(0, 1000 * at, 55) for at in range(6)]
    tracks = pd.concat(
        pd.DataFrame({"id": tag, "time": start + time, "x": 5 + time, "y": y})
        for tag, start, y in rows
    )
    for keep_ids in (False, True):
        visits = wayfold.summarise(tracks, cell=10, keep_ids=keep_ids)
        assert len(wayfold.flows(visits, after="x0y2")) == 1
        assert len(wayfold.flows(visits, after="x0y5")) == 0
        assert wayfold.flows(visits, after="x0y5", min_tracks=1)["tracks"].to_pylist() == [6]


def test_diff_gives_no_level_that_stands_for_few_people(tmp_path):
    before, after = (
        visits_of([["door", "display", "till"]] * many + [["door", "till"]] * (100 - many))
        for many in (2, 60)
    )
    run = wayfold.diff(before, after, out=tmp_path)
    assert "<td>display</td><td>under 5 people</td><td>60.0%</td>" in run.report.read_text()
    table = pd.read_parquet(tmp_path / "changes.parquet")
    (reach,) = table.query("measure == 'reach' and cell == 'display'").to_dict("records")
    assert (reach["before"], reach["after"], reach["tracks"]) == (0, 0.6, 60)
    assert 0 < reach["low"] < 0.58 < reach["high"]
    assert 0.02 not in set(table.before)


def test_a_run_on_few_people_is_personal_and_hides_nothing(tmp_path):
    tracks = commutes(people=9, days=2)
    run = wayfold.fit(tracks, cell=100, out=tmp_path / "run", **FIT)
    assert "x0y35" in wayfold.load(run).cells
    assert (modes(*run.path.iterdir()), modes(run.path)) == ({0o600}, {0o700})
    assert re.search(r'<body>\s*<p class="warning"><b>This run is personal', run.report.read_text())


def test_a_run_with_nothing_to_share_is_refused(tmp_path):
    visits = visits_of([[f"home {at}", f"work {at}"] for at in range(12)])
    with pytest.raises(WayfoldError, match=r"No cell is used by 5 people.*`min_tracks=1`"):
        wayfold.fit(visits, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_tracks_of_one_gpx_file_are_one_person(tmp_path):
    point = '<trkpt lat="48.00{0}" lon="11"><time>2024-05-{1}T09:0{0}:00Z</time></trkpt>'
    days = ("".join(point.format(at, day) for at in range(9)) for day in range(10, 22))
    tracks = "".join(f"<trk><trkseg>{points}</trkseg></trk>" for points in days)
    (tmp_path / "log.gpx").write_text(f"<gpx>{tracks}</gpx>")
    visits = wayfold.summarise(tmp_path / "log.gpx", cell=200, keep_people=True).to_pandas()
    assert (visits.track_id.nunique(), visits.person.nunique()) == (12, 1)


def test_a_measured_window_is_rounded_and_a_given_one_is_kept():
    measured, given = (
        read_visits(wayfold.summarise(TRACKS, cell=100, window=window)).spec
        for window in (None, (0, 0, 2500, 4700))
    )
    assert measured.window == (-900, 100, 3000, 5300)
    assert shared_spec(measured, hides_cells=True).window == (-2048, 0, 4096, 6144)
    assert shared_spec(given, hides_cells=True) == given
