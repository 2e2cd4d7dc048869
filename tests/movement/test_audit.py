import json

import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.envs.carts import simulate_carts
from wayfold.envs.store import simulate_store

TRACKS = simulate_store(60, rate=2).to_pandas().assign(card=lambda it: it.track_id % 12)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return wayfold.audit(TRACKS, cell=10, person_column="card", out=tmp_path_factory.mktemp("run"))


def test_the_papers_features_leak_and_the_default_ones_still_forecast(run):
    options = {it["features"]: it for it in run["options"] if it["cell"] == 10}
    assert options["paper"]["leaks"]
    assert options["paper"]["errors"]["summing"] < 0.1 * options["none"]["errors"]["summing"]
    assert run["asked"]["features"] == "rough"
    assert run["asked"]["error_share"] > 0.6
    assert run["asked"]["lead"] > 0.05
    assert run["recommended"]["flags"] == "--cell 10 --features rough"


def test_people_are_counted_and_routes_are_called_personal(run):
    assert (run["counted"], run["people"], run["tracks"]) == ("people", 12, 60)
    assert [it["cell"] for it in run["cell_sizes"]] == [5, 10, 20]
    visits = wayfold.summarise(TRACKS, cell=10, keep_ids=True).to_pandas()
    routes = visits.groupby("track_id").cell.agg(tuple)
    cards = pd.Series(routes.index.astype(int) % 12).groupby(routes.values).transform("nunique")
    assert run["cell_sizes"][1]["routes"] == pytest.approx((cards == 1).mean())
    page = run.report.read_text()
    assert "still personal data" in page
    assert "x0y0" not in page + json.dumps(run.to_dict())


@pytest.mark.slow
def test_the_command_audits_zones_without_ray(run_wayfold, tmp_path):
    rings = [[[x, -1], [x + 10, -1], [x + 10, 30], [x, 30], [x, -1]] for x in range(0, 60, 10)]
    features = [{"geometry": {"type": "Polygon", "coordinates": [ring]}} for ring in rings]
    (tmp_path / "zones.json").write_text(json.dumps({"features": features}))
    TRACKS.query("track_id < 12").to_csv(tmp_path / "raw.csv")
    done = run_wayfold("audit", "raw.csv", "--zones", "zones.json", "--keep-ids", "--out", "run")
    assert done.returncode == 0, done.stderr
    assert "Recommended: --features" in done.stdout
    assert "Your own ids" in (tmp_path / "run" / "report.html").read_text()


def test_each_trip_of_a_cart_is_another_persons(tmp_path):
    (tmp_path / "zones.csv").write_text("name,x0,y0,x1,y1\nwest,0,0,30,40\neast,30,0,60,40\n")
    (cart,) = simulate_carts(carts=1, rate=0.5)
    options = {"zones": tmp_path / "zones.csv", "split_idle": 500}
    routes = wayfold.summarise(cart, **options).to_pandas().groupby("track_id").cell.agg(tuple)
    run = wayfold.audit(cart, out=tmp_path / "run", **options)
    assert run["tracks"] == len(routes) > 10
    assert run["cell_sizes"][0]["routes"] == pytest.approx(1 - routes.duplicated(False).mean())


@pytest.mark.parametrize(
    ("tracks", "options", "message"),
    [
        (TRACKS, {"person_column": "who"}, "no column who"),
        (TRACKS, {"person_column": "x"}, "belongs to both"),
        (TRACKS.query("track_id == 0"), {}, "needs 40 visits.*smaller `cell=`"),
        (TRACKS, {"zones": "zones.json"}, "only one of"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(tmp_path, tracks, options, message):
    with pytest.raises(WayfoldError, match=message):
        wayfold.audit(tracks, cell=20, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_membership_is_attacked_in_a_fit_and_in_a_release(tmp_path):
    (tmp_path / "zones.csv").write_text("name,x0,y0,x1,y1\nwest,0,0,30,40\neast,30,0,60,40\n")
    tracks = simulate_store(150, rate=0.3)
    run = wayfold.audit(tracks, zones=tmp_path / "zones.csv", epsilon=20, out=tmp_path / "run")
    assert {target: it.members for target, it in run.membership.items()} == {
        "fit": 50,
        "release": 50,
    }
    assert f"{run.membership['release'].auc:.1%}" in run.report.read_text()
