"""Cleaning and features, on tracks whose right visits are known by construction."""

import json

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.envs.store import simulate_store
from wayfold.tracks.ingest import fixes


def walk(*knots, rate=1.0, name="a", noise=0.0, seed=0):
    """A track through knots of (seconds, x, y)."""
    seconds, x, y = np.transpose(knots)
    time = np.arange(seconds[0] * rate, seconds[-1] * rate + 1) / rate
    errors = np.random.default_rng(seed).normal(0, noise, (2, len(time)))
    x, y = np.interp(time, seconds, x) + errors[0], np.interp(time, seconds, y) + errors[1]
    return pd.DataFrame({"track_id": name, "time": time, "x": x, "y": y})


def summarise(*tracks, **options):
    options = {"features": "paper", "keep_ids": True} | options
    table = wayfold.summarise(*tracks, **options if "zones" in options else {"cell": 10} | options)
    visits = table.to_pandas().assign(seconds=lambda it: np.exp(it.log_dwell))
    return visits, json.loads(table.schema.metadata[b"wayfold"])["fixes"]["dropped"]


EAST = walk((0, 0.5, 5), (39, 39.5, 5))
TURN = walk((0, 2.5, 5), (12, 14.5, 5), (22, 14.5, 5), (24, 12.5, 5), (32, 12.5, 13))


def test_the_papers_features_worked_by_hand():
    visits, _ = summarise(TURN)
    assert list(visits.cell) == ["x0y0", "x1y0", "x1y1"]
    expected = {
        "seconds": [7.5, 21.5, 3],
        "right": [7.5, 4.5, 0],
        "left": [0, 2, 0],
        "up": [0, 5, 3],
        "down": [0, 0, 0],
        "mean_x": [6.25, (4.5 * 2.25 + 10 * 4.5 + 2 * 3.5 + 5 * 2.5) / 21.5, 2.5],
        "mean_y": [5, (16.5 * 5 + 5 * 7.5) / 21.5, 1.5],
        "pauses": [0, 1, 0],
    }
    np.testing.assert_allclose(visits[list(expected)], pd.DataFrame(expected), atol=2e-3)


def test_coarse_features_describe_the_same_visits():
    visits, _ = summarise(TURN, features="coarse")
    assert list(visits.cell) == ["x0y0", "x1y0", "x1y1"]
    found = visits[["seconds", "pauses", "heading_x", "heading_y"]]
    np.testing.assert_allclose(found, [[8, 0, 1, 0], [16, 1, 1, 1], [4, 0, 0, 1]])


def test_the_default_features_are_rougher_still():
    visits, _ = summarise(TURN, features=None)
    found = visits[["seconds", "pauses", "heading_x", "heading_y"]]
    np.testing.assert_allclose(found, [[4, 0, 1, 0], [16, 1, 0, 1], [4, 0, 0, 1]])
    assert wayfold.summarise(TURN, cell=10, features="none").num_columns == 3


def test_bad_rows_are_dropped_and_counted():
    twin = EAST.iloc[[5, 5]].assign(y=[4.5, 5.5])
    blank = pd.DataFrame(
        {"track_id": "a", "time": [6.5, 7.5, None], "x": [None, np.inf, 1], "y": 5}
    )
    lone = pd.DataFrame({"track_id": ["b"], "time": 0, "x": 5, "y": 5})
    visits, dropped = summarise(pd.concat([EAST, twin, blank, lone]))
    assert visits.equals(summarise(EAST)[0])
    assert dropped == {"no_position": 2, "no_time": 1, "same_time": 2, "lone_fix": 1}


def test_a_receiver_without_a_lock():
    track = EAST.assign(lon=8 + EAST.x / 1e5, lat=47.0).drop(columns=["x", "y"])
    track.loc[:2, ["lat", "lon"]] = 0
    visits, dropped = summarise(track)
    assert visits.equals(summarise(track[3:])[0])
    assert dropped == {"no_lock": 3}


@pytest.mark.parametrize(("y", "cause"), [(50_000, "outside_window"), (28, "impossible_speed")])
def test_a_jump_changes_no_visit(y, cause):
    track = EAST.copy()
    track.loc[14:16, "y"] = y
    visits, dropped = summarise(track)
    assert visits.equals(summarise(EAST)[0])
    assert dropped == {cause: 3}


def test_time_spent_outside_the_window_is_no_stay():
    away = walk((0, 5, 5), (20, 25, 5), (120, 125, 5), (220, 25, 5), (240, 5, 5))
    visits, _ = summarise(away, window=(0, 0, 29.5, 10))
    assert list(visits.track_id) == ["a"] * 3 + ["a#2"] * 3
    assert visits.seconds.max() < 11


def test_a_long_stay_does_not_shrink_the_window():
    visits, dropped = summarise(walk((0, 5, 5), (20_000, 5, 5), (20_500, 505, 5)))
    assert (len(visits), dropped) == (51, {})


def test_a_gap_is_a_stay_only_if_the_track_resumes_where_it_paused():
    paused = EAST.assign(time=EAST.time + 600 * (EAST.time >= 15))
    visits, _ = summarise(paused)
    np.testing.assert_allclose(visits.seconds, [9.5, 610, 10, 9.5], rtol=1e-3)
    assert list(visits.pauses) == [0, 1, 0, 0]
    visits, _ = summarise(paused.drop(range(15, 30)))
    assert list(visits.track_id) == ["a", "a", "a#2"]
    assert list(visits.step) == [0, 1, 0]


@pytest.mark.parametrize("rate", [0.2, 1, 10])
@pytest.mark.parametrize("others", [None, 0.0, 0.3])
def test_standing_on_a_corner_is_one_visit_and_no_walk(rate, others):
    still = walk((0, 10, 10), (600, 10, 10), rate=rate, noise=0.3)
    crowd = [
        walk((0, 0, 5 + at), (500, 500, 5 + at), rate=rate, name=str(at), noise=others, seed=at + 1)
        for at in range(0 if others is None else 6)
    ]
    visits, _ = summarise(pd.concat([still, *crowd]))
    (visit,) = visits[visits.track_id == "a"].itertuples()
    assert visit.seconds == pytest.approx(600, rel=1e-3)
    assert visit.right + visit.left + visit.up + visit.down < 3  # raw fixes add up to 80 m or more


def test_walking_along_a_border_does_not_flicker():
    visits, _ = summarise(walk((0, 1, 10), (98, 99, 10), rate=10, noise=0.3))
    assert len(visits) == 10


def test_noise_hardly_changes_the_stores_visits():
    true, noisy = (summarise(simulate_store(30, noise=noise), cell=5)[0] for noise in (0, 0.3))
    for total in (len, lambda it: it.pauses.sum(), lambda it: (it.right + it.down).sum()):
        assert total(noisy) == pytest.approx(total(true), rel=0.1)


def test_floors_never_merge():
    visits, _ = summarise(EAST.assign(Floor=np.where(EAST.time < 15, 0, 1)))
    assert list(visits.cell) == ["x0y0@0", "x1y0@0", "x1y0@1", "x2y0@1", "x3y0@1"]


def test_the_smallest_zone_wins_and_no_zone_is_elsewhere(tmp_path):
    def zone(name, west, east):
        ring = [[west, 0], [east, 0], [east, 10], [west, 10], [west, 0]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "properties": {"name": name}, "geometry": geometry}

    path = tmp_path / "zones.geojson"
    path.write_text(
        json.dumps({"features": [zone("007", 0, 20), zone("<b>", 5, 9), zone("=1+1", 30, 50)]})
    )
    visits, _ = summarise(EAST, zones=path)
    assert list(visits.cell) == ["007", "<b>", "007", "elsewhere", "=1+1"]
    np.testing.assert_allclose(visits.seconds, [4.5, 4, 11, 10, 9.5], rtol=1e-3)
    with pytest.raises(WayfoldError, match="No zone meets"):
        summarise(EAST.assign(y=500), zones=path)


def test_zones_in_degrees_skip_what_has_no_area(tmp_path):
    ring = [[8, 46.9], [8.0002, 46.9], [8.0002, 47.1], [8, 47.1], [8, 46.9]]
    shapes = [
        {"type": "Polygon", "coordinates": [ring]},
        {"type": "Point", "coordinates": [8, 47]},
        None,
    ]
    path = tmp_path / "zones.geojson"
    path.write_text(json.dumps({"features": [{"geometry": shape} for shape in shapes]}))
    track = EAST.assign(lon=8 + EAST.x / 1e5, lat=47.0).drop(columns=["x", "y"])
    visits, _ = summarise(track, zones=path)
    assert list(visits.cell) == ["zone 1", "elsewhere"]
    np.testing.assert_allclose(visits.seconds, [19.5, 19.5], rtol=0.01)


@pytest.mark.parametrize(("cell", "gives"), [(1000, "one cell"), (0.001, r"[\d,]{9,} cells")])
def test_a_useless_cell_size_gets_one_that_works(cell, gives):
    with pytest.raises(WayfoldError, match=gives) as caught:
        summarise(TURN, cell=cell)
    suggested = float(str(caught.value).rpartition("`cell=")[2].rstrip("`."))
    assert summarise(TURN, cell=suggested)[0].cell.nunique() > 5


def test_a_saved_grid_treats_new_tracks_alike(tmp_path):
    store, saved = simulate_store(8).to_pandas(), tmp_path / "visits.parquet"
    every = wayfold.summarise(store, cell=5, features="paper", keep_ids=True, out=saved).to_pandas()
    one = wayfold.summarise(store[store.track_id == 3], grid=saved, keep_ids=True).to_pandas()
    assert one.equals(every[every.track_id == "3"].reset_index(drop=True))


def test_replaced_ids_and_row_order_tell_neither_tag_nor_time():
    store = simulate_store(12).to_pandas()
    others = store.assign(
        track_id=(store.track_id * 5 + 3) % 12, time=store.time - 120 * store.track_id
    )
    visits = wayfold.summarise(store, cell=5)
    assert visits.equals(wayfold.summarise(others, cell=5))
    assert visits["track_id"].unique().to_pylist() == list(range(12))


def test_the_size_of_a_batch_changes_nothing(monkeypatch):
    store = simulate_store(8)
    saved = wayfold.summarise(store, cell=5, features="paper")
    monkeypatch.setattr(fixes, "BATCH_FIXES", 1000)
    assert saved.equals(wayfold.summarise(store, cell=5, features="paper"), check_metadata=True)


@pytest.mark.parametrize("seed", range(4))
def test_any_messy_tracks_give_sound_visits(seed):
    rng = np.random.default_rng(seed)
    steps = rng.standard_t(1.5, (2, 600)) * (rng.random(600) < 0.7)
    tracks = {
        "track_id": rng.integers(12, size=600),
        "time": rng.integers(0, 400, 600) * rng.choice([0.1, 1, 30]),
        "x": steps[0].cumsum(),
        "y": np.where(rng.random(600) < 0.05, np.nan, steps[1].cumsum()),
    }
    visits, _ = summarise(pd.DataFrame(tracks), cell=4)
    assert np.isfinite(visits.select_dtypes("number")).all(axis=None)
    assert (visits.step == visits.groupby("track_id").cumcount()).all()
    assert (visits.cell != visits.groupby("track_id").cell.shift()).all()
