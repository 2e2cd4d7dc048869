import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.stats import ttest_ind

import wayfold
from wayfold import WayfoldError
from wayfold.algorithms.changes import shift_between
from wayfold.cli.commands import app
from wayfold.envs.carts import DISPLAY, simulate_carts
from wayfold.envs.clinic import simulate_clinic
from wayfold.envs.store import simulate_store
from wayfold.movement.options import DrawingOptions
from wayfold.movement.reports.maps import read_floor_plans
from wayfold.tracks.visit_files import read_visits


def period(to_display, seconds_at_tills):
    """Of 100 tracks from the door to the tills, so many go by the display."""
    rows = [
        (track, step, cell, np.log(seconds_at_tills * 2 ** (-1) ** track if cell == "tills" else 4))
        for track in range(100)
        for step, cell in enumerate(["door", *["<b>"] * (track < to_display), "tills"])
    ]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell", "log_dwell"])


def carts(display, seed, **options):
    days = simulate_carts(carts=12, display=display, sleep_after=60, seed=seed)
    return wayfold.summarise(*days, **{"cell": 5, "split_idle": 400} | options)


@pytest.fixture(scope="module")
def store():
    return carts(DISPLAY, 0)


def test_changes_worked_by_hand(tmp_path):
    run = wayfold.diff(period(20, 30), period(60, 60), out=tmp_path)
    found = {
        (it["measure"], it["cell"], it["next_cell"]): (it["before"], it["after"], it["change"])
        for it in run["changes"]
    }
    assert found == {
        ("reach", "<b>", None): pytest.approx((0.2, 0.6, 0.4)),
        ("flow", "door", "<b>"): pytest.approx((0.2, 0.6, 0.4)),
        ("flow", "door", "tills"): pytest.approx((0.8, 0.4, -0.4)),
        ("dwell", "tills", None): pytest.approx((30, 60, 1)),
    }
    assert all(it["low"] < it["change"] < it["high"] for it in run["changes"])
    assert len(pd.read_parquet(tmp_path / "changes.parquet")) == run["compared"] == 10
    assert "<td>door → &lt;b&gt;</td>" in run.report.read_text()


def test_the_command_says_that_a_small_change_is_ordinary(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "wayfold")
    period(20, 30).to_csv(tmp_path / "before.csv", index=False)
    period(25, 32).to_parquet(tmp_path / "after.parquet")
    monkeypatch.chdir(tmp_path)
    app(["diff", "before.csv", "after.parquet", "--out", "run"], standalone_mode=False)
    assert "All are within ordinary variation." in caplog.text
    result = json.loads((tmp_path / "run" / "result.json").read_text())
    assert (result["format"], result["changed"], result["changes"]) == (1, False, [])
    again = wayfold.diff(config="run/config.toml", out="again")
    assert again["compared"] == result["compared"]


def test_a_shorter_journey_between_two_layouts(tmp_path):
    before, after = simulate_clinic(100), simulate_clinic(100, layout=2, scale=0.85, seed=1)
    run = wayfold.diff(before, after, group="HFA*", out=tmp_path)
    medians = [
        (rows.end - rows.start).dt.total_seconds().groupby(rows.patient_id).sum().median()
        for rows in (before.to_pandas(), after.to_pandas())
    ]
    journey = run.journey_seconds
    assert [journey.before, journey.after] == pytest.approx(medians)
    assert journey.low < -0.15 < journey.high < 0
    assert run.verdict.startswith(f"The median journey fell from {medians[0] / 60:.0f} min to ")
    assert (run.added, run.removed) == (["triage"], ["acuity"])
    flows = pd.read_parquet(tmp_path / "changes.parquet").query("measure == 'flow'")
    assert "HFA*" in set(flows.cell)
    assert "corridor" not in {*flows.cell, *flows.next_cell}


def test_a_renamed_zone_is_listed_and_is_no_change_in_behaviour(tmp_path):
    for name, last in ("old", "east"), ("new", "exit"):
        zones = f"name,x0,y0,x1,y1\nwest,0,0,15,40\nmid,20,0,35,40\n{last},40,0,60,40"
        (tmp_path / f"{name}.csv").write_text(zones)
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    tracks = [simulate_store(30, rate=0.5, seed=seed) for seed in (0, 1)]
    visits = wayfold.summarise(tracks[0], zones=old), wayfold.summarise(tracks[1], zones=new)
    for run in (
        wayfold.diff(*tracks, zones=old, zones_after=new, out=tmp_path / "raw"),
        wayfold.diff(*visits, out=tmp_path / "visits"),
    ):
        assert (run.added, run.removed, run.changed) == (["exit"], ["east"], False)
        assert set(pd.read_parquet(run.path / "changes.parquet").cell) == {"west", "mid"}
    with pytest.raises(WayfoldError, match="Give one kind"):
        wayfold.diff(tracks[0], visits[1], out=tmp_path / "mixed")


@pytest.mark.parametrize("seed", range(3))
def test_the_shift_agrees_with_scipy(seed):
    before, after = np.split(np.random.default_rng(seed).standard_t(2, 90), [15 + 20 * seed])
    shift, margin = shift_between(before, after, 0.95)
    interval = ttest_ind(after, before, equal_var=False, trim=0.05).confidence_interval(0.95)
    assert (shift - margin, shift + margin) == pytest.approx(tuple(interval))


def test_a_moved_display_is_found_and_an_unmoved_one_is_not(store, tmp_path):
    moved = wayfold.diff(store, carts((47.5, 27), 1), out=tmp_path / "moved")
    reach = {it["cell"]: it["change"] for it in moved["changes"] if it["measure"] == "reach"}
    assert reach["x7y2"] < -0.1 < 0.1 < reach["x9y5"]
    same = wayfold.diff(store, carts(DISPLAY, 1), out=tmp_path / "same")
    assert (same["changes"], same["warnings"]) == ([], [])


def test_periods_that_were_made_differently(store, tmp_path):
    with pytest.raises(WayfoldError, match="differ in their grid"):
        wayfold.diff(store, carts(DISPLAY, 0, cell=10), out=tmp_path / "grid")
    with pytest.raises(WayfoldError, match="needs 5 tracks"):
        wayfold.diff(store, store[:40], out=tmp_path / "few")
    with pytest.raises(WayfoldError, match="differ in their grid or features"):
        wayfold.diff(store, carts(DISPLAY, 0, features="coarse"), out=tmp_path / "features")
    assert not list(tmp_path.iterdir())
    periods = (carts(DISPLAY, 0, split_idle=idle, features="none") for idle in (400, 450))
    trips, dwell = wayfold.diff(*periods, out=tmp_path / "rules")["warnings"]
    assert "different rules" in trips
    assert "not compared" in dwell


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"plan_bounds": None}, r"together with `plan_bounds=\(W, S, E, N\)`"),
        ({"plan_bounds": (900, 900, 960, 940)}, "far from the tracks"),
        ({"floor_plan": "2=plan.png"}, "The floors are: 0, 1"),
        ({"floor_plan": "plan.pdf"}, "Save it as a PNG"),
    ],
)
def test_a_floor_plan_that_cannot_be_drawn(store, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("plan.png", "plan.pdf"):
        Image.new("RGB", (6, 4)).save(name)
    settings = DrawingOptions(**{"floor_plan": "plan.png", "plan_bounds": (0, 0, 60, 40)} | options)
    with pytest.raises(WayfoldError, match=cause):
        read_floor_plans(settings, read_visits(store).spec, ["x0y0@0", "x0y0@1"])
