"""Abbreviations of time zones, and local times over a change of the clocks."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import ReadOptions

AUTUMN = datetime(2024, 10, 27, 1, tzinfo=UTC)  # when London's clocks went back
SPRING = datetime(2024, 3, 31, 1, tzinfo=UTC)
LONDON = {"time_zone": "Europe/London"}
ORDERS = {
    "as recorded": lambda rows: rows,
    "backwards": lambda rows: rows[::-1],
    "as a log": lambda rows: rows.sort_values("true", kind="stable"),
    "by local time": lambda rows: rows.sort_values("time"),
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0),
}


def first_time(tmp_path, text, **options):
    (path := tmp_path / "fix.csv").write_text(f"time,x,y\n{text},1,1\n")
    with scratch_database() as database:
        began = load_fixes(database, [path], ReadOptions(**options)).began[0]
    return datetime.fromtimestamp(began / 1000, UTC)


def night(change, zone="Europe/London", step=60, spans=((-150, 150), (-100, 30), (-20, 100))):
    """Straight walks at 0.1 m/s, over spans of minutes from the change."""
    rows = [
        (name, change + timedelta(seconds=at), (at - 60 * start) / 10, 50.0 * name)
        for name, (start, end) in enumerate(spans)
        for at in range(60 * start, 60 * end, step)
    ]
    rows = pd.DataFrame(rows, columns=["id", "true", "x", "y"])
    return rows.assign(time=rows["true"].dt.tz_convert(ZoneInfo(zone)).dt.tz_localize(None))


def visits(rows, **options):
    return wayfold.summarise(rows, cell=100, features="paper", keep_ids=True, **options)


@pytest.mark.parametrize(
    ("text", "zone", "hours"),
    [
        ("2024-07-01 12:00:00 BST", "Europe/London", 1),
        ("2024-07-01 12:00:00 BST", "Asia/Dhaka", 6),
        ("2024-07-01 12:00:00 CEST", None, 2),
        ("2024-07-01 12:00:00 CET", "America/Chicago", 1),
        ("2024-07-01 12:00:00 EDT", None, -4),
        ("2024-07-01 12:00 EST", None, -5),
        ("2024-07-01 12:00:00 IST", "Europe/Dublin", 1),
        ("2024-07-01 12:00:00.000 IST", "asia/kolkata", 5.5),
        ("2024-07-01 12:00:00 CST", "Asia/Shanghai", 8),
        ("2024-07-01 12:00:00 ET", "America/New_York", -4),
        ("2024-07-01 12:00:00 UTC", "Europe/London", 0),
        ("2024-07-01 12:00:00 GMT+2", None, 2),
        ("2024-07-01 12:00:00 +0100 BST", None, 1),
        ("2024-07-01 12:00:00 Europe/Paris", None, 2),
        ("1 Jul 2024 12:00:00 PM PDT", None, -7),
        ("1 Jul 2024 12:00 MESZ", None, 2),
        ("Mon Jul 01 12:00:00 AEST 2024", None, 10),
        ("Mon Jul 01 2024 12:00:00 GMT+0100 (British Summer Time)", None, 1),
    ],
)
def test_an_abbreviation_gives_its_offset(tmp_path, text, zone, hours):
    noon = datetime(2024, 7, 1, 12, tzinfo=UTC)
    assert first_time(tmp_path, text, time_zone=zone) == noon - timedelta(hours=hours)


@pytest.mark.parametrize(
    ("name", "zone"), [("BST", None), ("IST", None), ("CST", "Europe/Paris"), ("XYZT", None)]
)
def test_an_abbreviation_of_several_zones_or_none_is_a_question(tmp_path, name, zone):
    with pytest.raises(WayfoldError, match=f"{name} .*`time_zone=`"):
        first_time(tmp_path, f"2024-07-01 12:00:00 {name}", time_zone=zone)


def test_abbreviations_tell_the_passes_of_a_repeated_hour_apart():
    rows = night(AUTUMN)
    text = rows["true"].dt.tz_convert("Europe/Paris").dt.strftime("%Y-%m-%d %H:%M:%S %Z")
    assert visits(rows.assign(time=text)).equals(visits(rows.assign(time=rows["true"])))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("change", "step"), [(AUTUMN, 60), (AUTUMN, 47), (SPRING, 47)])
def test_a_change_of_the_clocks_is_a_question_that_the_zone_settles(order, change, step):
    rows = ORDERS[order](night(change, step=step))
    with pytest.raises(WayfoldError, match=f"hour from {change:%Y-%m-%d} 01:00.*`time_zone=`"):
        visits(rows)
    assert visits(rows, **LONDON).equals(visits(rows.assign(time=rows["true"])))


@pytest.mark.parametrize("spelling", ["%Y-%m-%d %H:%M:%S", "%d %b %Y %I:%M %p", "%Y%m%d%H%M%S"])
def test_a_repeated_hour_of_identical_rows_in_a_file(tmp_path, spelling):
    rows = night(datetime(2024, 11, 3, 6, tzinfo=UTC), "America/New_York")
    rows["x"] = np.abs(rows["x"] % 360 - 180)  # there and back in an hour
    rows.drop(columns="true").to_csv(path := tmp_path / "night.csv", date_format=spelling)
    with pytest.raises(WayfoldError, match="repeat the hour from 2024-11-03 01:00"):
        visits(path)
    assert visits(path, time_zone="America/New_York").equals(visits(rows.assign(time=rows["true"])))


@pytest.mark.parametrize("change", [AUTUMN, SPRING])
def test_stays_over_a_change_of_the_clocks(change):
    edges = pd.date_range(change - timedelta(hours=3), periods=29, freq="13min")
    local = edges.tz_convert("Europe/London").tz_localize(None)
    rows = pd.DataFrame({"id": 1, "start": local[:-1], "end": local[1:], "zone": list("ab" * 14)})
    found = wayfold.summarise(rows, features="paper", **LONDON)
    assert np.exp(found["log_dwell"]).tolist() == pytest.approx([780] * 28, rel=1e-3)
    with pytest.raises(WayfoldError, match="`time_zone=`"):
        wayfold.summarise(rows)


def test_rows_whose_pass_cannot_be_told_are_dropped_and_counted():
    rows = night(AUTUMN, spans=[(-150, 150)]).assign(zone=lambda it: it.x // 50)
    rows = rows.sort_values("time")[["id", "time", "zone"]]
    about = json.loads(wayfold.summarise(rows, **LONDON).schema.metadata[b"wayfold"])
    assert about["fixes"]["dropped"]["no_time"] == 120


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("change", [AUTUMN, SPRING])
def test_a_clock_that_does_not_change_needs_no_flag(order, change):
    rows = night(change, "UTC", step=5)
    noise = np.random.default_rng(0).normal(size=(len(rows), 2))
    rows[["x", "y"]] = (rows[["x", "y"]] + noise).round(1)
    rows = ORDERS[order](pd.concat([rows, rows[::7]]).sort_index(kind="stable"))
    assert visits(rows).equals(visits(rows.assign(time=rows["true"])))


def test_times_that_the_zone_skipped_are_on_another_clock():
    with pytest.raises(WayfoldError, match="2024-03-31 01:00, which the clocks of Europe/London"):
        visits(night(SPRING, "UTC"), **LONDON)
