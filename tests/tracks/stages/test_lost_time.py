"""Every second that is read is in a visit or is counted as dropped, and clocks may be faulty."""

import numpy as np
import pandas as pd
import pytest

from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest import fixes
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import SummaryOptions
from wayfold.tracks.pipeline import VisitPipeline
from wayfold.tracks.stages.segmentation import SECONDS
from wayfold.tracks.stages.tally import Tally
from wayfold.tracks.visit_spec import new_visit_spec


def messy_track(rng, name):
    """It walks, stands, falls silent, jumps, and repeats some rows."""
    size = rng.choice([1, 2, 30, 400])
    steps = rng.choice([0, 1, 1.5, 45, 400, 2e5], size, p=[0.03, 0.8, 0.12, 0.03, 0.015, 0.005])
    walks = (rng.random(size) < 0.03).cumsum() % 2
    x = (rng.normal(0.8, 1, size) * walks + 300 * (rng.random(size) < 0.01)).cumsum()
    x = (
        np.abs(x % 400 - 200) * (steps > 0)
        + rng.normal(0, 0.05, size)
        + 90 * (rng.random(size) < 0.02)
    )
    track = pd.DataFrame({"id": name, "time": steps.cumsum(), "x": x, "y": rng.choice([5, 15])})
    lengths = rng.choice([0, 0.5, 1, 5, 90], size, p=[0.05, 0.2, 0.6, 0.1, 0.05])
    owners = np.array([None, "p", "q"])[(rng.random(size) < 0.01).cumsum() % 3]
    return track.assign(until=track.time + lengths, owner=owners)


@pytest.mark.parametrize("kind", ["fixes", "zones", "stays", "stays in zones"])
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(at, marks=pytest.mark.slow) for at in range(6, 12))]
)
def test_the_seconds_in_visits_and_those_dropped_are_the_seconds_read(kind, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    given = pd.concat([messy_track(rng, name) for name in range(12)], ignore_index=True)
    given["area"] = [f"x{column:.0f}y0" for column in given.x // 20]
    options = {"zone_column": "area"} if "zones" in kind else {"cell": 20}
    options |= {"end_column": "until" if "stays" in kind else "none", "ids": "shared"}
    if rng.random() < 0.5 and "zones" not in kind:
        options["window"] = 30, 0, 190, 20
    if rng.random() < 0.5:
        options["end_zone"] = given.area.mode()[0]
    options |= {"split_idle": 40} if rng.random() < 0.6 else {"keep_stops": True}
    if "split_idle" in options and rng.random() < 0.5:
        options["person_column"] = "owner"
    if rng.random() < 0.5:
        monkeypatch.setattr(fixes, "BATCH_FIXES", 150)
        monkeypatch.setattr(fixes, "CHUNK_FIXES", 150)

    shuffled = given.sample(frac=1, random_state=seed)
    with scratch_database() as database:
        summary_options = SummaryOptions(**options)
        store = load_fixes(database, [shuffled], summary_options, "either")
        spec = new_visit_spec(store, summary_options)
        pipeline = VisitPipeline(store, spec, with_paths=False)
        seconds = np.concatenate([visits.measures[:, SECONDS] for visits in pipeline])
        tally = pipeline.tally()

    tracks = given.groupby("id")
    read = (tracks["until" if "stays" in kind else "time"].max() - tracks.time.min()).sum()
    if kind == "zones":  # a track's last row lasts for one usual interval
        read += spec.cleaning.interval * len(tracks)
    assert tally.seconds == pytest.approx(read, abs=1e-6)
    assert seconds.min() > 0
    assert seconds.sum() + sum(tally.dropped_seconds.values()) == pytest.approx(read, abs=0.02)


def test_each_cause_has_its_own_seconds(exact_visits):
    time = np.r_[0:100, 400:500, 1000]
    x = np.r_[0:100, 150:200, 400:450, 20]
    given = pd.DataFrame({"time": time, "x": x + 0.5, "y": 5})
    visits, tally = exact_visits(given, cell=10, window=(10, 0, 500, 10))
    assert tally["dropped_seconds"] == {
        "outside_window": 10,
        "gap": 301,
        "impossible_speed": 1,
        "lone_fix": 501,
    }
    assert visits.seconds.sum() == pytest.approx(89 + 49 + 49, rel=1e-4)


def test_a_tally_without_seconds_is_still_read_and_added():
    old = Tally.model_validate(stored := {"fixes": 9, "dropped": {"lone_fix": 1}, "splits": 0})
    new = Tally(fixes=5, dropped={}, splits=0, seconds=4, dropped_seconds={"gap": 1})
    assert old.model_dump() == stored
    assert Tally.total([old, new]).seconds is None
    assert Tally.total([new, new]).dropped_seconds == {"gap": 2}


TIME = pd.Series(pd.date_range("2024-05-06 09:00", periods=40, freq="10s"))
NORTH = pd.DataFrame({"id": "a", "time": TIME, "lat": 48 + np.arange(40) / 5000, "lon": 11})


@pytest.mark.parametrize("wrong", [slice(20, 25), slice(0, 30), slice(39, 40)])
@pytest.mark.parametrize("weeks", [-1024, -2048, 3072])
def test_a_date_that_is_off_by_gps_weeks_is_put_right(exact_visits, wrong, weeks):
    time = TIME.copy()
    time[wrong] += pd.Timedelta(weeks=weeks)
    visits, tally = exact_visits(NORTH.assign(time=time), cell=100)
    assert visits.equals(exact_visits(NORTH, cell=100)[0])
    assert (tally["dropped"], tally["seconds"]) == ({}, 390)


@pytest.mark.parametrize("origin", ["1970-01-01", "1980-01-06", "2000-01-01", "1899-12-30"])
def test_fixes_from_a_clock_that_was_reset_are_dropped(exact_visits, origin):
    time = TIME.copy()
    time[20:25] = pd.date_range(origin, periods=5, freq="10s")
    visits, tally = exact_visits(NORTH.assign(time=time), cell=100)
    assert (visits.track_id.nunique(), tally["dropped"]) == (1, {"clock_reset": 5})


def test_a_return_after_years_is_another_trip(exact_visits):
    back = NORTH.assign(time=TIME + pd.Timedelta(days=2000), lat=NORTH.lat[::-1].to_numpy())
    visits, tally = exact_visits(pd.concat([NORTH, back]), cell=100)
    assert (visits.track_id.nunique(), tally["dropped"]) == (2, {})
    assert visits.seconds.sum() == pytest.approx(780, rel=1e-3)
