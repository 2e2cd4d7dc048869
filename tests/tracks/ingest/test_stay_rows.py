"""Tables with a row for each stay, and columns that only look as if they made one."""

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import TripOptions
from wayfold.tracks.trips import live_steps, new_trip_spec, read_trips

# It passes midnight, and has a minute between the last two rows.
START = pd.Series(pd.Timestamp("2024-05-13 23:40") + pd.to_timedelta([0, 600, 1500, 1860], "s"))
SECONDS = pd.Series([600, 900, 300, 120])
END = START + pd.to_timedelta(SECONDS, "s")
PLACES = pd.DataFrame({"id": "a", "x": [5, 25, 45, 5], "y": 5})
ZONES = pd.DataFrame({"id": "a", "zone": ["x0y0", "x2y0", "x4y0", "x0y0"]})
MINUTE = 60 * START.dt.hour + START.dt.minute


def text(times, spelling):
    return times.dt.strftime(spelling)


@pytest.mark.parametrize(
    "columns",
    [
        {"time": START, "end_time": END},
        {"Entered at": text(START, "%d.%m.%Y %H:%M"), "Left at": text(END, "%d.%m.%Y %H:%M")},
        {
            "first_seen": START.map(pd.Timestamp.timestamp),
            "last_seen": END.map(pd.Timestamp.timestamp),
        },
        {"date": text(START, "%F"), "start_time": text(START, "%T"), "end_time": text(END, "%T")},
        {"start": START, "end": text(END, "%H:%M")},
        {
            "start_date": text(START, "%F"),
            "start_time": text(START, "%T"),
            "end_date": text(END, "%F"),
            "end_time": text(END, "%T"),
        },
        {"timestamp": END, "arrival": START, "departure": END},
        {"time": START, "dwell_time": SECONDS},
        {"time": START, "Duration (minutes)": SECONDS / 60},
        {"time": START, "durationInMs": 1000 * SECONDS},
        {"time": START, "duration": END - START},
        {"time": START, "duration": (END - START).astype(str)},
        {"time": START, "duration": [f"00:{it // 60:02}:00" for it in SECONDS]},
        {"time": START, "duration": [f"{it // 60}:00" for it in SECONDS]},
        {"time": START, "duration": [f"PT{it // 60}M" for it in SECONDS]},
        {"start_min": [0, 10, 25, 31], "duration": SECONDS / 60},
    ],
    ids=" ".join,
)
def test_usual_names_need_no_flag(exact_visits, columns):
    for given, cells in (PLACES, {"cell": 10}), (ZONES, {}):
        visits, tally = exact_visits(given.assign(**columns), **cells)
        assert list(visits.cell) == list(ZONES.zone)
        np.testing.assert_allclose(visits.seconds, SECONDS, rtol=1e-4)
        assert (tally["seconds"], tally["dropped_seconds"]) == (1980, {"between_stays": 60})


def test_flags_name_any_column(exact_visits):
    given = ZONES.assign(time=START, bis=END, Dauer=SECONDS / 60)
    for flags in {"end_column": "bis"}, {"duration_column": "dauer", "duration_unit": "min"}:
        np.testing.assert_allclose(exact_visits(given, **flags)[0].seconds, SECONDS, rtol=1e-4)


@pytest.mark.parametrize(
    ("columns", "question", "answer"),
    [
        (
            {"time": START, "duration": SECONDS / 60},
            "`duration_unit='min'`",
            {"duration_unit": "min"},
        ),
        (
            {"time": START, "duration": SECONDS * 1000},
            "`duration_unit='ms'`",
            {"duration_unit": "ms"},
        ),
        (
            {"time": START, "duration": [f"0:{it // 60:02}" for it in SECONDS]},
            "hours and minutes",
            {"duration_unit": "h"},
        ),
        (
            {"start_day": START.dt.day, "start_min": MINUTE, "duration_min": SECONDS / 60},
            "`day_column='start_day'`.*`time_column='start_min'`",
            {"day_column": "start_day"},
        ),
        (
            {
                "start_day": text(START, "%F"),
                "start_min": MINUTE,
                "end_min": (MINUTE + SECONDS / 60) % 1440,
            },
            "`day_column='start_day'`",
            {"day_column": "start_day"},
        ),
        ({"time": START, "end": END, "exit_time": END}, "end or exit_time", {"end_column": "end"}),
    ],
)
def test_two_readings_are_a_question(exact_visits, columns, question, answer):
    for given, cells in (PLACES, {"cell": 10}), (ZONES, {}):
        with pytest.raises(WayfoldError, match=question):
            wayfold.summarise(given.assign(**columns), **cells)
        visits, _ = exact_visits(given.assign(**columns), **cells, **answer)
        np.testing.assert_allclose(visits.seconds, SECONDS, rtol=1e-4)


@pytest.mark.parametrize("steps", [[1], [15], [5, 9, 14, 30, 7]])
def test_a_column_about_something_else_changes_nothing(exact_visits, steps):
    time = np.resize(steps, 60).cumsum()
    fixes = pd.DataFrame({"id": "a", "time": time, "x": time / 2, "y": 5})
    others = [
        {"duration": time[-1]},
        {"end_time": time[-1]},
        {"duration": time - time[0]},
        {"duration": np.random.default_rng(0).uniform(0.1, 0.9, 60)},
        {"end": "Central Station"},
        {"end": time == time[-1]},
        {"duration": None},
    ]
    if len(steps) > 1:
        others.append({"duration": np.diff(time, prepend=0)})
    zones = fixes[["id", "time"]].assign(zone=np.arange(60) // 10)
    for given, cells, columns in (fixes, {"cell": 10}, others), (zones, {}, others[:3]):
        expected, _ = exact_visits(given, **cells)
        for other in columns:
            assert exact_visits(given.assign(**other), **cells)[0].equals(expected), other


@pytest.mark.parametrize("long", ["1,500", "1.500"])
def test_a_duration_that_may_have_a_thousands_mark_is_refused(long):
    with pytest.raises(WayfoldError, match="decimals or thousands"):
        wayfold.summarise(ZONES.assign(time=START, duration=["600", "900", "300", long]))


def test_durations_are_not_in_a_spreadsheets_days(exact_visits):
    days = 25569 + START.map(pd.Timestamp.timestamp) / 86400
    visits, _ = exact_visits(ZONES.assign(time=days, duration=SECONDS), time_unit="days")
    np.testing.assert_allclose(visits.seconds, SECONDS, rtol=1e-4)


def sessions(*rows):
    return pd.DataFrame(rows, columns=["id", "zone", "start", "end"])


def stays(visits):
    return [(it.track_id, it.cell, round(it.seconds)) for it in visits.itertuples()]


def test_the_innermost_zone_wins_and_the_outer_resumes(exact_visits):
    given = sessions(
        *(("a", "shop", 0, 1000), ("a", "floor 1", 0, 700), ("a", "cafe", 100, 400)),
        *(("b", "shop", 0, 500), ("b", "floor 1", 0, 500), ("b", "floor 1", 0, 500)),
    )
    visits, tally = exact_visits(given)
    assert stays(visits) == [
        *(("a", "floor 1", 100), ("a", "cafe", 300), ("a", "floor 1", 300), ("a", "shop", 300)),
        ("b", "floor 1", 500),
    ]
    assert tally["dropped"] == {"overlapped": 2}


def test_an_absence_starts_a_trip_and_one_row_is_a_visit(exact_visits):
    month = 30 * 86_400
    given = sessions(
        *(("a", "door", 0, 20), ("a", "door", 50, 90), ("a", "door", month, month + 30)),
        *(("b", "cafe", 0, 1500), ("b", "cafe", 1600, None), ("b", "door", 1700, 1600)),
    )
    visits, tally = exact_visits(given)
    assert stays(visits) == [("a", "door", 60), ("a#2", "door", 30), ("b", "cafe", 1500)]
    assert tally["dropped"] == {"no_end": 2}
    assert exact_visits(given, max_gap=10)[0].track_id.nunique() == 4


def test_a_session_that_is_one_row_belongs_to_its_devices_track(exact_visits):
    given = ZONES.rename(columns={"id": "device_id"}).assign(
        session_id=range(4), start=START, end=END
    )
    assert set(exact_visits(given)[0].track_id) == {"a"}


def test_stays_may_be_dealt_over_files(exact_visits):
    given = PLACES.assign(start=[0, 600, 1500, 1860], duration=SECONDS)
    visits, _ = exact_visits(given[::2], given[1::2], cell=10)
    np.testing.assert_allclose(visits.seconds, SECONDS, rtol=1e-4)


def test_a_grid_serves_stays_and_fixes_alike(exact_visits, tmp_path):
    fixes = pd.DataFrame({"time": np.arange(50), "x": np.arange(50) + 0.5, "y": 5})
    given = PLACES.assign(time=START, end=END)
    for one, other in (fixes, given), (given, fixes):
        wayfold.summarise(one, cell=10, out=tmp_path / "grid.parquet")
        visits, _ = exact_visits(other, grid=tmp_path / "grid.parquet")
        assert visits.equals(exact_visits(other, cell=10)[0])


@pytest.mark.parametrize("last", ["cafe", "door"])
@pytest.mark.parametrize("rate", [None, 10])
def test_a_month_between_trips_is_no_dwell_without_ends_either(exact_visits, last, rate):
    times, zones = np.array([0, 20, 220]), np.array(["door", "shoes", last])
    if rate:
        times, zones = np.arange(0, 300, rate), zones.repeat([2, 20, 8])
    trips = [pd.DataFrame({"time": times + 30 * 86_400 * at, "zone": zones}) for at in range(3)]
    visits, _ = exact_visits(pd.concat(trips))
    assert visits.track_id.nunique() == 3
    assert visits.seconds.max() == pytest.approx(200, rel=1e-3)


def test_destinations_are_the_long_stays():
    given = PLACES.assign(time=START, end=END)
    given = pd.concat(
        [given, given.assign(time=START + (week := pd.Timedelta(days=7)), end=END + week)]
    )
    survey = read_trips([given], TripOptions(stay=200))
    assert survey.stay_seconds.tolist() == [600, 900, 300] * 2
    assert survey.stay_positions[:, 0].tolist() == [5, 25, 45] * 2
    assert survey.tally.splits == 1


def test_each_stay_has_a_forecast_from_its_own_place():
    given = pd.concat([PLACES.assign(time=START, end=END, id=name) for name in "abb"])
    with scratch_database() as database:
        store = load_fixes(database, [given], TripOptions())
        steps, latest, _ = live_steps(next(store.batches()), new_trip_spec(store, TripOptions()))
    assert steps.positions[latest, 0].tolist() == [*PLACES.x, *PLACES.x.repeat(2)]
