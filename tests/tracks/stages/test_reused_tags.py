"""Trips from tags that are used again and again, and a month that comes in many files."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.envs.carts import PARKED, simulate_carts
from wayfold.movement.summarise import summarise_to_file
from wayfold.tracks import summary
from wayfold.tracks.ingest import checks, fixes, spool


def corridor(*knots, name="a"):
    """A fix a second, through knots of (seconds, x)."""
    seconds, x = np.transpose(knots)
    time = np.arange(seconds[0], seconds[-1] + 1)
    return pd.DataFrame({"track_id": name, "time": time, "x": np.interp(time, seconds, x), "y": 5})


def routes(visits):
    return visits.groupby("track_id", sort=False).cell.agg(" ".join).to_dict()


def carts(days=1, **options):
    return pa.concat_tables(simulate_carts(days, **{"carts": 2} | options))


# Parked, out with a halt of 100 s and back, parked, out and back, and parked.
TWO_TRIPS = corridor(
    *((0, 5), (600, 5), (620, 25), (720, 25), (740, 5)),
    *((1340, 5), (1350, 15), (1360, 5), (2000, 5)),
)
TWO_ROUTES = {"a": "x0y0 x1y0 x2y0 x1y0 x0y0", "a#2": "x0y0 x1y0 x0y0"}


def test_parking_ends_a_trip_and_is_counted(exact_visits):
    visits, tally = exact_visits(TWO_TRIPS, cell=10, split_idle=300)
    assert routes(visits) == TWO_ROUTES
    np.testing.assert_allclose(visits.seconds, [5, 10, 110, 10, 5, 5, 10, 5], atol=2.1)
    assert tally["parked_seconds"] == pytest.approx(1840, abs=8)
    assert tally["dropped"] == {"parked": pytest.approx(1840, abs=8)}


def test_a_tag_that_never_parks_is_left_as_it_is(exact_visits):
    trip = corridor((0, 5), (100, 5), (120, 25), (400, 25))
    assert exact_visits(trip, cell=10, split_idle=300)[0].equals(exact_visits(trip, cell=10)[0])


@pytest.mark.parametrize("wakes", [1339, 1346])
def test_a_parked_tag_may_fall_silent_and_wake_late(exact_visits, wakes):
    heard = TWO_TRIPS[TWO_TRIPS.time.between(590, 800) | TWO_TRIPS.time.between(wakes, 1420)]
    visits, _ = exact_visits(heard, cell=10, split_idle=300)
    assert visits.track_id.nunique() == 2
    assert visits.groupby("track_id").seconds.last().max() < 6


def test_a_nudge_in_the_cart_park_is_no_trip(exact_visits):
    nudged = TWO_TRIPS.assign(y=5 + np.interp(TWO_TRIPS.time, [1040, 1043], [0, 2.5]))
    assert routes(exact_visits(nudged, cell=10, split_idle=200)[0]) == TWO_ROUTES


@pytest.mark.parametrize("sensor", [{}, {"noise": 1.0}, {"rate": 0.2}, {"sleep_after": 60}])
def test_noisy_carts_give_their_trips_without_parked_time(exact_visits, sensor):
    """Passed off as the floor, the true trip comes back in each cell's name."""
    given = carts(**sensor).to_pandas()
    visits, _ = exact_visits(given, cell=5, split_idle=500, floor_column="true_trip")
    trip = visits.cell.str.partition("@")[2].astype(int)
    found = visits.groupby(["track_id", trip]).seconds.sum()
    true = given[given.true_trip != PARKED].groupby("true_trip").time.agg(np.ptp)
    assert len(found) == visits.track_id.nunique() == len(true) > 30
    np.testing.assert_allclose(found.droplevel(0)[true.index], true.dt.total_seconds(), atol=25)


def test_a_trip_ends_on_leaving_the_end_zone(exact_visits):
    # At the till it steps back once. After its second trip it only returns to the park.
    track = corridor((0, 5), (40, 45), (50, 35), (60, 45), (100, 5), (140, 45), (180, 5))
    visits, tally = exact_visits(track, cell=10, end_zone="x4y0")
    assert routes(visits) == {
        "a": "x0y0 x1y0 x2y0 x3y0 x4y0 x3y0 x4y0",
        "a#2": "x3y0 x2y0 x1y0 x0y0 x1y0 x2y0 x3y0 x4y0",
    }
    assert tally["dropped"] == {"after_end_zone": 35}


def test_an_end_zone_that_nobody_reaches_is_named(caplog):
    wayfold.summarise(TWO_TRIPS, cell=10, end_zone="x7y0")
    assert "No track gets to `end_zone=x7y0`" in caplog.text


SLOW_CARTS = carts(rate=0.1).to_pandas().drop(columns="true_trip")
UNNAMED = SLOW_CARTS.assign(tag=SLOW_CARTS.tag.cat.codes).rename(columns={"tag": "id"})


@pytest.mark.parametrize(
    "given",
    [
        SLOW_CARTS,
        UNNAMED,
        UNNAMED[UNNAMED.time.dt.hour.between(7, 10)],
        carts(rate=0.2, sleep_after=60),
        TWO_TRIPS.rename(columns={"track_id": "trolley_id"}),
        SLOW_CARTS[["tag", "time"]].assign(
            zone=np.where(SLOW_CARTS.y < -2, "A", SLOW_CARTS.x // 20)
        ),
    ],
)
def test_parked_carts_are_a_question_whose_answer_works(given):
    cells = {} if "zone" in pa.table(given).column_names else {"cell": 5}
    with pytest.raises(WayfoldError, match=r"`split_idle=\d+` .* `keep_stops=True`") as caught:
        wayfold.summarise(given, **cells)
    idle = int(re.findall(r"`split_idle=(\d+)`", str(caught.value))[0])
    assert 300 <= idle <= 900
    trips = wayfold.summarise(given, split_idle=idle, **cells)
    whole = wayfold.summarise(given, keep_stops=True, **cells)
    assert len(trips["track_id"].unique()) > len(whole["track_id"].unique())


def test_an_end_zone_alone_drops_the_parked_time_too(exact_visits):
    tills = [f"x{column}y-1" for column in (8, 9, 10)]
    visits, tally = exact_visits(SLOW_CARTS, cell=5, end_zone=tills)
    assert visits.seconds.max() < 600
    assert tally["parked_seconds"] > 24 * 3600


def days_of(places, hours, name):
    """Three days with a fix a minute. Each place is kept for its hours, and left in 5 minutes."""
    leaves = 3600 * np.cumsum(np.tile(hours, 3))
    knots = np.column_stack([np.append(0, leaves[:-1] + 300), leaves]).ravel()
    time = np.arange(0, leaves[-1], 60)
    x = np.interp(time, knots, np.tile(places, 3).repeat(2))
    return pd.DataFrame({"id": name, "time": time, "x": x, "y": 5})


def test_people_who_stand_still_are_no_question():
    commuter = days_of([0, 3000, 0], [8, 9, 7], "a")
    near_home = commuter.assign(lon=8 + commuter.x / 1e6, lat=47).drop(columns=["x", "y"])
    desks = pd.concat(days_of([4 + 2 * at, 40], [1, 0.09], at) for at in range(4))
    clinic = pd.concat(days_of([4, 12, 4, 30], [0.5, 0.3, 0.4, 0.2], at) for at in range(4))
    named = days_of([0, 30, 0], [8, 9, 7], "a").rename(columns={"id": "patient_id"})
    for given in commuter, near_home, desks, clinic, named:
        visits = wayfold.summarise(given, cell=20)
        assert len(visits["track_id"].unique()) == given.iloc[:, 0].nunique()


def test_a_saved_grid_brings_its_rule_for_trips(exact_visits, tmp_path):
    wayfold.summarise(TWO_TRIPS, cell=10, split_idle=300, out=tmp_path / "saved.parquet")
    assert routes(exact_visits(TWO_TRIPS, grid=tmp_path / "saved.parquet")[0]) == TWO_ROUTES


def test_tags_are_left_out_by_name_or_pattern(exact_visits, caplog):
    names = ["Staff-1", "staff-2", "7", "007", "it's", "cart"]
    tracks = pd.concat([corridor((0, 5), (19, 24), name=name) for name in names])
    visits, tally = exact_visits(tracks, cell=10, exclude=["staff*", 7, "it's", "guard"])
    assert (set(visits.track_id), tally["dropped"]) == ({"007", "cart"}, {"excluded": 80})
    assert caplog.text.count("matches no id") == caplog.text.count("'guard'` matches no id") == 1


@pytest.mark.parametrize(
    "spell",
    [
        lambda time: time,
        lambda time: time.dt.tz_convert("Europe/Helsinki").dt.tz_localize(None),
        lambda time: time.dt.tz_convert("Europe/Helsinki").dt.strftime("%Y-%m-%d %H:%M:%S"),
        lambda time: time.dt.tz_convert("Europe/Helsinki").dt.strftime("%d.%m.%Y %H:%M:%S"),
        lambda time: time.dt.strftime("%d %b %Y %H:%M:%S UTC"),
        lambda time: time.dt.tz_convert("Asia/Tokyo").map(pd.Timestamp.isoformat),
        lambda time: time.map(pd.Timestamp.timestamp),
    ],
)
def test_a_period_is_on_the_clock_of_its_time_zone(exact_visits, spell):
    """The clocks went forward on that day, which so had 23 hours."""
    time = pd.Series(pd.date_range("2024-03-30", "2024-04-02", freq="h", tz="UTC"))
    track = pd.DataFrame({"time": spell(time), "x": 10.0 * time.index + 5, "y": 5})
    period = {"since": "2024-03-31", "before": "2024-04-01", "time_zone": "europe/helsinki"}
    visits, tally = exact_visits(track, cell=10, **period)
    assert list(visits.cell) == [f"x{hour}y0" for hour in range(22, 45)]
    assert (visits.seconds.sum(), tally["dropped"]) == (
        pytest.approx(22 * 3600, rel=1e-3),
        {"outside_period": 50},
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"since": "2024-03-04"}, "Add `time_zone=`"),
        ({"since": "04/03/2024", "time_zone": "UTC"}, "such as 2024-03-04"),
        ({"time_zone": "Helsinki"}, "such as Europe/Helsinki"),
        ({"since": "2024-03-04", "before": "2024-03-04", "time_zone": "UTC"}, "the day after"),
        ({"since": "2024-03-04T00:00Z"}, "No fix is left"),
        ({"idle_radius": 2}, "is for `split_idle=`"),
        ({"split_idle": 0}, "cannot be 0"),
    ],
)
def test_mistakes_are_explained(options, cause):
    with pytest.raises(WayfoldError, match=cause):
        wayfold.summarise(TWO_TRIPS, cell=10, **options)


def test_files_that_change_in_the_middle_of_trips_give_the_visits_of_one(tmp_path, monkeypatch):
    given, options = carts(2, rate=0.5).drop_columns("true_trip"), {"cell": 5, "split_idle": 400}
    whole = wayfold.summarise(given, features="paper", **options)
    given = given.sort_by("time")
    paths = [tmp_path / f"{number}.parquet" for number in range(9)]
    for path, rows in zip(paths, np.array_split(np.arange(len(given)), 9), strict=True):
        pq.write_table(given.take(rows), path)
    # Every stage now works in parts, as it does on a month.
    for module, name in (fixes, "BATCH_FIXES"), (fixes, "CHUNK_FIXES"), (spool, "RUN_ROWS"):
        monkeypatch.setattr(module, name, 15_000)
    monkeypatch.setattr(summary, "PART_VISITS", 500)
    summarise_to_file(paths[::-1], features="paper", out=tmp_path / "visits", **options)
    assert pq.read_table(tmp_path / "visits").equals(whole, check_metadata=True)


def test_too_many_fixes_are_refused_before_any_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "MAX_FIXES", 3000)
    TWO_TRIPS.to_parquet(day := tmp_path / "day.parquet")
    with pytest.raises(WayfoldError, match="over 3,000 fixes"):
        wayfold.summarise(tmp_path / "missing.csv", day, day, cell=10)
    with pytest.raises(WayfoldError, match="over 3,000 fixes"):
        wayfold.summarise(TWO_TRIPS, TWO_TRIPS, cell=10)
