import json
import re

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.cli.commands import app
from wayfold.envs.carts import simulate_carts
from wayfold.envs.clinic import simulate_clinic
from wayfold.envs.store import simulate_store

CLINIC = simulate_clinic(240).to_pandas()
CLINIC["seconds"] = (CLINIC.end - CLINIC.start).dt.total_seconds()
STAYS = CLINIC.drop(columns="seconds")
FIGURES = ["tracks", "total_seconds", "median_seconds", "p90_seconds"]


def table(run, name):
    return pd.read_parquet(run.path / f"{name}.parquet")


def by_pandas(rows, cell, track):
    seconds = rows.groupby([cell, track]).seconds.sum().groupby(cell)
    columns = seconds.size(), seconds.sum(), seconds.median(), seconds.quantile(0.9)
    return pd.concat(columns, axis=1, keys=FIGURES)


def check_cells(cells, expected, rel):
    found = cells.set_index("cell").loc[expected.index, FIGURES]
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), rel=rel)


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    return wayfold.describe(STAYS, out=tmp_path_factory.mktemp("clinic"))


def test_cells_and_journeys_agree_with_pandas(clinic):
    assert CLINIC.seconds.max() > 3600
    check_cells(table(clinic, "cells"), by_pandas(CLINIC, "zone", "patient_id"), 1e-9)
    journeys = CLINIC.groupby("patient_id").seconds.sum()
    expected = {"median": journeys.median(), "p90": journeys.quantile(0.9), "mean": journeys.mean()}
    assert clinic["journey_seconds"] == pytest.approx(expected)
    assert f"median journey takes {journeys.median() / 60:.0f} min" in clinic.findings[0]


@pytest.mark.parametrize(("zone", "hour"), [(None, "03:00 UTC,"), ("Asia/Tokyo", "12:00,")])
def test_the_report_says_when_its_hours_are_in_utc(zone, hour, tmp_path):
    track, second = np.divmod(np.arange(8 * 60), 60)
    began = pd.Timestamp("2024-03-04 03:10", tz="UTC").timestamp()
    fixes = pd.DataFrame({"id": track, "time": began + second, "x": second, "y": 1.0})
    run = wayfold.describe(fixes, cell=10, time_zone=zone, out=tmp_path)
    assert f"busiest hour begins at {hour}" in run.findings[-1]
    assert ("UTC" in re.sub(r"base64,[^\"]*", "", run.report.read_text())) == (zone is None)


def test_routes_and_flows_are_of_stops(clinic):
    stops = CLINIC[CLINIC.zone != "corridor"]
    stops = stops[stops.zone != stops.groupby("patient_id").zone.shift()]
    routes = stops.groupby("patient_id").zone.agg(tuple).value_counts()
    found = table(clinic, "routes")
    assert dict(zip(found.route.map(tuple), found.tracks, strict=True)) == routes.to_dict()
    moves = stops.assign(to=stops.groupby("patient_id").zone.shift(-1).fillna("-"))
    flows = table(clinic, "flows").fillna("-").set_index(["cell", "next_cell"])["count"]
    assert flows.to_dict() == moves.value_counts(["zone", "to"]).to_dict()
    assert table(clinic, "cells").stays[0] == sum(stops.zone == "waiting")
    assert table(clinic, "entries").to_numpy()[:, :3].tolist() == [["reception", "reception", 240]]


def test_occupancy_agrees_with_a_head_count(clinic):
    def present(rows, days, hour):
        moments = pd.date_range(f"2024-03-04 {hour}:00", periods=3600, freq="s").to_numpy()
        moments = np.concatenate([moments + np.timedelta64(day, "D") for day in days])
        began, ended = (np.sort(rows[end].to_numpy()) for end in ("start", "end"))
        return np.mean(began.searchsorted(moments, "right") - ended.searchsorted(moments, "right"))

    found = table(clinic, "occupancy").fillna("all").set_index(["cell", "weekday", "hour"]).present
    waiting = CLINIC[CLINIC.zone == "waiting"]
    assert found["all", "all", 10] == pytest.approx(present(CLINIC, [0, 1, 2, 3, 4, 7], 10))
    assert found["waiting", "Monday", 11] == pytest.approx(present(waiting, [0, 7], 11))


def test_time_between_rows_is_part_of_a_journey_and_of_no_cell(tmp_path):
    rows = pd.DataFrame({"start": [0, 100, 400, 700], "end": [60, 200, 500, 710]})
    for name, where in {
        "zones": {"zone": [*"aabc"]},
        "grid": {"x": [1, 2, 11, 21], "y": 1},
    }.items():
        cell = 10 if name == "grid" else None
        run = wayfold.describe(rows.assign(**where), cell=cell, out=tmp_path / name)
        assert run.journey_seconds.median == 710
        assert table(run, "cells").total_seconds.tolist() == pytest.approx([160, 100, 10])


def test_the_store_agrees_with_pandas_on_its_true_paths(tmp_path):
    tracks = simulate_store(40, noise=0, rate=10).to_pandas()
    run = wayfold.describe(tracks, cell=20, by="habit", min_tracks=1, out=tmp_path)
    tracks["cell"] = "x" + (tracks.x // 20).astype(int).astype(str)
    tracks["cell"] += "y" + (tracks.y // 20).astype(int).astype(str)
    tracks["seconds"] = -tracks.groupby("track_id").time.diff(-1)
    cells = table(run, "cells")
    assert [group.value for group in run.groups] == sorted(set(tracks.habit))
    for habit, rows in tracks.groupby("habit"):
        check_cells(cells[cells.habit == habit], by_pandas(rows, "cell", "track_id"), 0.01)


def test_each_trip_of_a_reused_tag_has_its_own_attribute(tmp_path):
    (day,) = simulate_carts(carts=2, rate=0.2)
    tracks = day.to_pandas().assign(kind=lambda it: it.true_trip % 2)
    run = wayfold.describe(tracks, cell=10, split_idle=400, by="Kind", out=tmp_path)
    trips = tracks[tracks.true_trip >= 0].groupby("kind").true_trip.nunique()
    assert [group.tracks for group in run.groups] == trips.tolist()


def test_the_command_on_visits_with_a_column_of_text(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "wayfold")
    monkeypatch.chdir(tmp_path)
    visits = wayfold.summarise(STAYS, keep_ids=True).to_pandas()
    visits.assign(ward=np.where(visits.track_id.astype(int) < 40, "<b>", "=1+1")).to_csv("v.csv")
    app(["describe", "v.csv", "--by", "ward", "--out", "run"], standalone_mode=False)
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert [(it["value"], it["tracks"]) for it in result["groups"]] == [("<b>", 40), ("=1+1", 200)]
    journeys = np.exp(visits.log_dwell).groupby(visits.track_id).sum()
    assert result["journey_seconds"]["median"] == pytest.approx(journeys.median())
    assert "power of 4, so lengths are rough" in caplog.text
    assert "All the figures for &lt;b&gt;" in (tmp_path / "run" / "report.html").read_text()


def test_visits_without_dwell(tmp_path):
    run = wayfold.describe(wayfold.summarise(STAYS, features="none"), skip="*", out=tmp_path)
    assert run.journey_seconds.median is None
    assert table(run, "cells").total_seconds.isna().all()
    assert table(run, "routes").empty


def test_nothing_of_one_person_is_shared(tmp_path):
    night = pd.Timestamp("2024-03-09 23:10") + pd.to_timedelta(np.arange(9), "W")
    secret = {"zone": "vault", "start": night, "end": night + pd.Timedelta(minutes=9)}
    rows = pd.concat([STAYS, pd.DataFrame(secret).assign(patient_id=999, pathway="secret")])
    run = wayfold.describe(rows, by="pathway", out=tmp_path)
    text = run.report.read_text() + json.dumps(run.to_dict())
    text += "".join(pd.read_parquet(file).to_csv() for file in tmp_path.glob("*.parquet"))
    assert not any(word in text for word in ("vault", "secret", "Saturday"))
    assert run.tracks == 249


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(WayfoldError, match=r"no column ward for `by=`.*pathway, weekday"):
        wayfold.describe(STAYS, by="ward", out=tmp_path)
    with pytest.raises(WayfoldError, match="No value of patient_id is shared by 5 people"):
        wayfold.describe(STAYS, by="patient_id", out=tmp_path)
    with pytest.raises(WayfoldError, match="`cell=` is for raw tracks"):
        wayfold.describe(wayfold.summarise(STAYS), cell=5, out=tmp_path)
    assert not list(tmp_path.iterdir())
