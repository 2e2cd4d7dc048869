"""A live stream gives the visits that `summarise` makes of the same fixes, in any batches."""

import pickle

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold.envs.carts import simulate_carts, store_zones
from wayfold.envs.store import simulate_store
from wayfold.tracks.live import stream
from wayfold.tracks.live.stream import TripNames
from wayfold.tracks.visit_files import read_visits

KEYS = ["track_id", "step"]


@pytest.fixture
def grid(tmp_path):
    return tmp_path / "grid.parquet"


def disordered(tracks, seed=0):
    """The rows as they would arrive: 5% up to 2 s late, and 1% twice."""
    rng = np.random.default_rng(seed)
    rows = pd.concat([tracks, tracks.sample(frac=0.01, random_state=seed)])
    delays = rng.uniform(0, 2, len(rows)) * (rng.random(len(rows)) < 0.05)
    return rows.iloc[np.argsort(rows.time.to_numpy() + delays, kind="stable")].to_dict("records")


def replay(watcher, messages, size):
    rng, events, start = np.random.default_rng(0), [], 0
    while start < len(messages):
        events += watcher.update(messages[start : (start := start + rng.integers(1, 2 * size))])
    return visits_among(events + watcher.close())


def visits_among(events):
    visits = pd.DataFrame([event for event in events if event["event"] == "visit"])
    return visits.drop(columns="event").sort_values(KEYS, ignore_index=True)


def summarised(tracks, grid, **options):
    visits = wayfold.summarise(tracks, keep_ids=True, out=grid, **options)
    return visits.to_pandas().sort_values(KEYS, ignore_index=True)


def assert_same(live, batch):
    # A visit that is too short takes its time from the trip's longest, which a stream cannot know.
    pd.testing.assert_frame_equal(live, batch, check_dtype=False, atol=0.011)


@pytest.mark.parametrize("size", [12, 100_000])
@pytest.mark.parametrize(("noise", "rate"), [(0.3, 5), (0, 2), (0.8, 1)])
def test_the_store_late_and_repeated(grid, noise, rate, size):
    tracks = simulate_store(3, noise=noise, rate=rate).to_pandas()
    batch = summarised(tracks, grid, cell=5, features="paper")
    assert_same(replay(wayfold.Watcher(grid), disordered(tracks), size * rate), batch)


def faulty_tracks(seed):
    """Walks with spikes, gaps, jumps, excursions, lone fixes and changes of floor."""
    rng, size, parts = np.random.default_rng(seed), 500, []
    for track in range(4):
        now_and_then = lambda share: rng.random(size) < share  # noqa: E731
        time = np.cumsum(1 + 40 * now_and_then(0.02) + 40 * (np.arange(size) // 2 == 100))
        is_walking = np.cumsum(now_and_then(0.05)) % 2
        path = np.cumsum(is_walking * np.exp(1j * np.cumsum(rng.normal(0, 0.3, size))))
        path += 200 * (np.cumsum(now_and_then(0.004)) % 2)
        path += 30j * np.convolve(now_and_then(0.02), [1, 1, 1][: track + 1], "same")
        path += 9000 * (np.convolve(now_and_then(0.003), np.ones(45), "same") > 0)
        path[200] += 20  # between two gaps
        x, y = rng.normal([path.real, path.imag], 0.2)
        floor = np.cumsum(now_and_then(0.01)) % 2
        parts.append(
            pd.DataFrame({"track_id": track, "time": time, "x": x, "y": y, "floor": floor})
        )
    return pd.concat(parts).sort_values("time")


@pytest.mark.parametrize("seed", range(3))
def test_faulty_tracks_are_cleaned_and_counted_alike(grid, seed):
    tracks = faulty_tracks(seed)
    batch = summarised(tracks, grid, cell=6, features="paper", window=(-500, -500, 500, 500))
    watcher = wayfold.Watcher(grid, silence=1e4, every=1e3)
    assert_same(replay(watcher, tracks.to_dict("records"), 10), batch)
    tally = read_visits(grid).tally
    assert {"impossible_speed", "lone_fix", "outside_window"} <= tally.dropped.keys()
    assert (watcher.tally.dropped, watcher.tally.splits) == (tally.dropped, tally.splits)


@pytest.mark.parametrize("options", [{}, {"split_idle": 60}, {"end_zone": "c"}])
def test_sightings_with_flicker_and_gaps(grid, options):
    rng, size = np.random.default_rng(0), 1500
    zones = np.cumsum(rng.random(size) < 0.03) + (rng.random(size) < 0.03)
    times = np.cumsum(1 + 50 * (rng.random(size) < 0.01))
    rows = pd.DataFrame(
        {"id": np.arange(size) // 500, "time": times % times[500], "zone": zones % 3}
    )
    rows = rows.assign(zone=rows.zone.map(dict(enumerate("abc")))).drop_duplicates(["id", "time"])
    batch = summarised(rows, grid, features="paper", **options)
    assert_same(replay(wayfold.Watcher(grid, silence=1e4), disordered(rows), 10), batch)


def test_carts_are_cut_into_the_same_trips(grid):
    (day,) = simulate_carts(carts=2)
    tracks = day.to_pandas()
    tracks["time"] = (tracks.time - tracks.time.min()).dt.total_seconds()
    tracks = tracks[tracks.time.between(7.5 * 3600, 12 * 3600)]
    zones = grid.with_name("zones.csv")
    store_zones().to_pandas().to_csv(zones, index=False)
    batch = summarised(tracks, grid, zones=zones, split_idle=400, end_zone="tills")
    live = replay(wayfold.Watcher(grid, every=600), disordered(tracks), 400)
    assert batch.track_id.nunique() > 10
    assert len(live) == len(batch)
    assert len(live.merge(batch)) >= 0.99 * len(batch)


def test_the_part_of_the_day_is_that_in_which_a_visit_began(grid):
    tracks = simulate_store(3, rate=1).to_pandas()
    tracks["time"] += pd.Timestamp("2024-03-08 23:57", tz="Europe/Helsinki").timestamp()
    batch = summarised(tracks, grid, cell=5, daypart=6, time_zone="Europe/Helsinki")
    assert {*zip(batch.daypart, batch.weekend, strict=True)} == {(18, 0), (0, 1)}
    assert_same(replay(wayfold.Watcher(grid), disordered(tracks), 20), batch)


def test_a_noisy_device_gets_its_own_smoothing(grid):
    summarised(simulate_store(3, noise=0.05).to_pandas(), grid, cell=5)
    x, y = np.random.default_rng(0).normal([[10], [12]], 0.8, (2, 2000))  # on a border
    standing = pd.DataFrame({"time": np.arange(2000) / 5, "x": x, "y": y})
    live = replay(wayfold.Watcher(grid), standing.to_dict("records"), 50)
    assert live.log_dwell.iloc[-1] >= np.log(256)


def walk(name, start=0, seconds=30):
    return [
        {"id": name, "time": start + t, "x": min(t, 29) + 0.5, "y": 5.0} for t in range(seconds)
    ]


@pytest.fixture
def corridor(grid):
    summarised(pd.DataFrame(walk("a")), grid, cell=10)
    return grid


def cells_of(events, name="a"):
    return [event["cell"] for event in events if event.get("track_id") == name]


def test_a_visit_comes_with_the_fix_that_settles_it(corridor):
    watcher = wayfold.Watcher(corridor, lag=2)
    emitted_at = [fix["time"] for fix in walk("a") if cells_of(watcher.update(fix))]
    assert emitted_at == [12, 22]  # The borders are crossed by 10 s and 20 s.


def test_a_silent_track_ends_and_its_tag_makes_another(corridor):
    watcher = wayfold.Watcher(corridor)
    assert cells_of(watcher.update(walk("a"))) == ["x0y0", "x1y0"]
    assert not cells_of(watcher.update(walk("b", start=30)))
    assert cells_of(watcher.update(walk("c", start=60))) == ["x2y0"]
    assert cells_of(watcher.update(walk("a", start=90)), "a#2") == ["x0y0", "x1y0"]
    assert cells_of(watcher.wait(60), "a#2") == ["x2y0"]


def test_one_wrong_clock_harms_no_track(corridor):
    fixes, watcher = walk("a"), wayfold.Watcher(corridor)
    wrong = [fixes[3] | {"time": 4e9}, fixes[3] | {"id": "b", "time": 4e9}, fixes[3]]
    events = watcher.update(fixes[:15] + wrong + fixes[15:]) + watcher.close()
    assert cells_of(events) == ["x0y0", "x1y0", "x2y0"]
    assert watcher.tally.dropped == {"clock_ahead": 2, "same_time": 1}


def test_a_first_fix_from_the_future_does_not_stop_the_clock(corridor):
    events = wayfold.Watcher(corridor).update(walk("b", start=4e9, seconds=1) + walk("a"))
    assert [event["time"] for event in events if "counts" in event] == [5, 10, 15, 20, 25]


def test_fixes_past_the_lag_are_counted(corridor):
    fixes, watcher = walk("a"), wayfold.Watcher(corridor)
    watcher.update(fixes[:5] + fixes[6:])
    watcher.update(fixes[4:6])
    assert watcher.tally.dropped == {"late": 2}


def test_the_occupancy_is_that_of_the_true_positions(grid):
    tracks = simulate_store(6, noise=0, rate=1).to_pandas()
    summarised(tracks, grid, cell=20)
    tracks["cell"] = [
        f"x{x // 20:.0f}y{y // 20:.0f}" for x, y in zip(tracks.x, tracks.y, strict=True)
    ]
    events = wayfold.Watcher(grid).update(tracks.sort_values("time"))
    counts = {event["time"]: event["counts"] for event in events if "counts" in event}
    assert list(counts) == [*np.arange(0, tracks.time.max(), 5)]
    for time, found in counts.items():
        latest = tracks[tracks.time.between(time - 3, time)].groupby("track_id").last()
        assert found == latest.cell.value_counts().to_dict()


def test_memory_follows_the_live_tracks_and_not_their_age(grid):
    summarised(simulate_store(2).to_pandas(), grid, cell=5)
    watcher, rng, sizes = wayfold.Watcher(grid, every=1e4), np.random.default_rng(0), []
    for minute in range(40):
        times = 60 * minute + np.arange(300) / 5
        x, y = rng.normal(12, 0.3, (2, 600))
        ids = ["standing", f"passing {minute}"] * 300
        watcher.update(pd.DataFrame({"id": ids, "time": times.repeat(2), "x": x, "y": y}))
        sizes.append(len(pickle.dumps(watcher._tracks._pipeline)))
    assert max(sizes[20:]) < 1.1 * max(sizes[:10])


def test_too_many_tracks_end_the_oldest(corridor, monkeypatch):
    monkeypatch.setattr(stream, "MAX_TRACKS", 2)
    watcher = wayfold.Watcher(corridor)
    events = [event for name in "abc" for event in watcher.update(walk(name))]
    assert [len(cells_of(events, name)) for name in "abc"] == [3, 2, 2]


def test_no_two_trips_have_one_name():
    names = TripNames()
    given = [names.next_for(name) for name in ("a", "a", "a#2", "a#3", "a", "a#2")]
    assert given == ["a", "a#2", "a#2#2", "a#3", "a#4", "a#2#3"]
