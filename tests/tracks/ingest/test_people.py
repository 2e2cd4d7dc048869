"""Which rows make one track, and whose each trip is."""

import tempfile

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.ingest.sources import original_keys
from wayfold.tracks.options import SummaryOptions
from wayfold.tracks.pipeline import VisitPipeline
from wayfold.tracks.visit_spec import new_visit_spec


def walk(lane, start=0, **labels):
    """40 s eastward, along the middle of a row of cells."""
    time = np.arange(41)
    return pd.DataFrame(labels | {"time": start + time, "x": time + 0.5, "y": 10 * lane + 5})


def round_trips(tag, people):
    """A trip of 40 s for each person, with 400 s of parking before and after it."""
    time = np.arange(440 * len(people) + 400)
    x = 25 - np.abs(np.maximum(time % 440, 400) - 420)
    named = np.where(x > 5, np.array([*people, None])[time // 440], None)
    return pd.DataFrame({"cart_id": tag, "customer": named, "time": time, "x": x, "y": 5})


def people(*sources, **options):
    """For each trip, its person's name, or else a number."""
    settings = SummaryOptions(cell=10, **options)
    with scratch_database() as database:
        store = load_fixes(database, sources, settings)
        list(measuring := VisitPipeline(store, new_visit_spec(store, settings)))
    names = dict(enumerate(store.person_names))
    pairs = zip(measuring.person_numbers(), measuring.people().tolist(), strict=True)
    return [names.get(number, own) for number, own in pairs]


@pytest.mark.parametrize(
    "column", ["person_id", "User", "userId", "visitor", "Patient ID", "device_id", "taxi_id"]
)
def test_a_person_column_is_recognised_across_files(column):
    trips = [walk(at, 100 * at, trip_id=at, **{column: name}) for at, name in enumerate("abab")]
    assert people(pd.concat(trips[:3]), trips[3]) == list("abab")


def test_a_cart_is_no_person():
    assert people(pd.concat(walk(at, trip=at, cart_id=1) for at in range(3))) == [0, 1, 2]


def test_the_pieces_of_one_id_are_one_person():
    assert people(walk(0, id="a"), walk(1, 900, id="a"), walk(2, id="b")) == [0, 0, 1]


def test_a_missing_name_splits_no_track():
    named = walk(0, trip=1, user="a").assign(user=lambda it: it.user.where(it.time % 7 > 0))
    assert people(pd.concat([named, walk(1, trip=2, user=None)])) == ["a", 1]


def test_each_trip_of_a_reused_tag_is_another_person_unless_the_id_is_a_persons():
    given = round_trips("a", "abc").drop(columns="customer")
    assert people(given, split_idle=300) == [0, 1, 2]
    assert people(given.rename(columns={"cart_id": "user_id"}), split_idle=300) == ["a"] * 3


@pytest.mark.parametrize("only_at_the_till", [False, True])
def test_a_person_column_says_whose_each_trip_of_a_reused_tag_is(only_at_the_till):
    given = pd.concat([round_trips(1, "aba"), round_trips(2, ["c", None, "a"])])
    if only_at_the_till:
        given["customer"] = given.customer.where(given.x == 25)
    assert people(given, split_idle=300) == ["a", "b", "a", "c", 3, "a"]


def test_fixes_are_in_no_file_with_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_database() as database:
        store = load_fixes(database, [walk(0)], SummaryOptions())
        assert len(next(store.batches()).x) == 41
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def lanes(visits):
    """The rows of cells that each track visits."""
    rows = visits.cell.str.partition("y")[2].astype(int).groupby(visits.track_id)
    return rows.agg(lambda it: sorted(set(it))).to_dict()


@pytest.mark.parametrize("delay", [0, 0.5, 1000])
def test_trip_numbers_start_again_for_each_user(exact_visits, delay):
    trips = [
        walk(2 * user + trip, 100 * trip + delay * user, user_id=f"u{user}", trip_id=trip)
        for user in range(2)
        for trip in range(2)
    ]
    expected = {"u0:0": [0], "u0:1": [1], "u1:0": [2], "u1:1": [3]}
    assert lanes(exact_visits(pd.concat(trips), cell=10)[0]) == expected
    assert people(*trips) == ["u0", "u0", "u1", "u1"]
    if not delay:
        assert lanes(exact_visits(pd.concat(trips), cell=10, split_idle=300)[0]) == expected


def test_forecasts_for_each_fix_name_the_whole_track():
    given = pd.concat(walk(at, user=name, trip=1) for at, name in enumerate("ab"))
    with scratch_database() as database:
        keys = original_keys(load_fixes(database, [given], SummaryOptions()).sources[0])
    assert keys["track_id"].to_pylist() == ["a:1"] * 41 + ["b:1"] * 41


def videos(start=0.0):
    return [pd.concat(walk(2 * at + n, start * at, id=n) for n in range(2)) for at in range(2)]


@pytest.mark.parametrize("start", [0, 0.3, 25])
@pytest.mark.parametrize("clock", [0, 1.7e9])
def test_ids_start_again_in_each_file(exact_visits, tmp_path, start, clock):
    for name, video in zip("ab", videos(start), strict=True):
        video.assign(time=video.time + clock).to_csv(tmp_path / f"{name}.csv", index=False)
    visits, _ = exact_visits(sorted(tmp_path.iterdir()), cell=10)
    assert lanes(visits) == {"a:0": [0], "a:1": [1], "b:0": [2], "b:1": [3]}


def test_the_people_of_videos_differ_and_those_of_days_do_not():
    in_frames = [video.rename(columns={"time": "frame"}) for video in videos()]
    assert people(*in_frames, frame_rate=1) == [0, 1, 2, 3]
    days = pd.concat(video.assign(day=day) for day, video in enumerate(videos()))
    assert people(days) == ["0", "1", "0", "1"]


@pytest.mark.parametrize("column", ["video", "Scene ID", "day", "camera", "trial_no"])
def test_ids_start_again_in_each_recording(exact_visits, column):
    given = pd.concat(video.assign(**{column: at}) for at, video in enumerate(videos()))
    expected = {"0:0": [0], "0:1": [1], "1:0": [2], "1:1": [3]}
    assert lanes(exact_visits(given, cell=10)[0]) == expected


@pytest.mark.parametrize(
    "names", [("video", "camera", "id"), ("cart_id", "day", "trip"), ("user", "device_id", "trip")]
)
def test_several_columns_together_may_tell_a_track(exact_visits, names):
    walks = [walk(at, **dict(zip(names, (at // 2, at % 2, 1), strict=True))) for at in range(4)]
    assert sorted(lanes(exact_visits(pd.concat(walks), cell=10)[0]).values()) == [
        [0],
        [1],
        [2],
        [3],
    ]


def test_the_device_that_saw_a_track_is_no_person():
    given = pd.concat(walk(at, track_id=at) for at in range(2))
    for receiver in given.time // 15, given.time % 3:
        assert people(given.assign(device_id=receiver)) == [0, 1]


@pytest.mark.parametrize("noise", [0, 0.3])
def test_one_track_may_be_dealt_over_files_or_repeated_in_them(exact_visits, noise):
    given = videos()[0].reset_index(drop=True)
    given[["x", "y"]] += np.random.default_rng(0).normal(0, noise, (len(given), 2))
    whole, _ = exact_visits(given, cell=10)
    for files in (
        [given[at::3] for at in range(3)],
        [given[:60], given[60:]],
        [given[given.time < 30], given[given.time > 10]],
        [given, given],
        [given.assign(camera=given.time // 7 % 2)],
    ):
        assert exact_visits(files, cell=10)[0].equals(whole)


def test_files_that_could_be_read_both_ways_are_a_question(exact_visits):
    files = [pd.concat([walk(0, 200 * at, id=1), walk(2, 200 - 200 * at, id=2)]) for at in range(2)]
    with pytest.raises(WayfoldError, match="`ids='shared'` or `ids='restart'`"):
        wayfold.summarise(files, cell=10)
    assert len(set(people(*files, ids="shared"))) == 2
    names = exact_visits(files, cell=10, ids="restart")[0].track_id
    assert set(names) == {"table-1:1", "table-1:2", "table-2:1", "table-2:2"}


@pytest.mark.parametrize("start", [0, 0.5])
def test_an_unknown_column_that_tells_tracks_apart_is_named(exact_visits, start):
    given = pd.concat(video.assign(Versuch=at) for at, video in enumerate(videos(start)))
    with pytest.raises(WayfoldError, match="`recording_column='Versuch'`"):
        wayfold.summarise(given, cell=10)
    assert len(lanes(exact_visits(given, cell=10, recording_column="Versuch")[0])) == 4


WALKS = pd.concat(videos(), ignore_index=True)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (WALKS, "two places at once.*`id_column=`"),
        (WALKS.assign(zone=WALKS.y).drop(columns=["x", "y"]), "two places at once"),
        (WALKS.assign(id=WALKS.y, time=WALKS.time // 39), "export finer times"),
        (
            pd.DataFrame({"start": range(20), "end": range(5, 25), "zone": [*"ab"] * 10}),
            "two places",
        ),
        (WALKS.assign(id=WALKS.index), "names tracks and not rows"),
        (
            walk(0).assign(x=lambda it: [f"{x} m" if x > 9 else str(x) for x in it.x]),
            "readable positions on only 9 of 41",
        ),
    ],
)
def test_a_file_that_cleaning_would_ruin_is_refused(given, cause):
    with pytest.raises(WayfoldError, match=cause):
        wayfold.summarise(given, **{"cell": 5} if "x" in given else {})


def test_duplicates_rounded_times_and_a_phones_gaps_are_ordinary(exact_visits):
    assert exact_visits(pd.concat([walk(0)] * 4), cell=10)[1]["dropped"] == {"same_time": 123}
    tenths = np.arange(400) / 10
    rounded = pd.DataFrame({"time": tenths // 1, "x": 1.4 * tenths, "y": 5})
    assert len(exact_visits(rounded, cell=2)[0]) == 28
    steps = np.tile([10, 10, 10, 10, 900, 900, 900], 30)
    phone = pd.DataFrame({"time": steps.cumsum(), "lat": 47, "lon": 8 + steps.cumsum() / 1e5})
    assert exact_visits(phone, cell=500)[1]["dropped"] == {"lone_fix": 61}


def test_the_choices_are_printed_once_for_alike_files(tmp_path, caplog):
    caplog.set_level("INFO", "wayfold")
    for at in range(3):
        given = walk(at, 1.7e9, trip=at, user="a")
        given = given.assign(time=(1000 * given.time).astype(int)).rename(columns={"x": "x_ft"})
        given.rename(columns={"y": "y_ft"}).to_csv(tmp_path / f"{at}.csv", index=False)
    wayfold.summarise(sorted(tmp_path.iterdir()), cell=3)
    assert caplog.text.count(" as CSV") == 1
    assert (
        "ids in trip; people in user; times in time (1700000000000 is 2023-11-14T22:13:20 UTC); "
        "positions in x_ft and y_ft (ft)."
    ) in caplog.text


def test_a_data_frame_may_have_columns_of_any_objects(exact_visits):
    odd = [1, "a", None, {"b": 2}, [3], object(), 2**70]
    given = walk(0).assign(note=(odd * 6)[:41], z=1j, span=pd.period_range("2024", periods=41))
    given = given.assign(half=np.float16(1), band=pd.cut(given.x, 3), id=[7, "7"] * 20 + [7])
    assert exact_visits(given, cell=10)[0].equals(exact_visits(walk(0, id=7), cell=10)[0])
