import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.cli.commands import app
from wayfold.tracks import visit_files

# Each visit's cell and seconds.
TRIPS = {
    "a": [("door", 3), ("bread", 40), ("aisle", 2), ("milk", 30), ("till 1", 50)],
    "b": [("bread", 5), ("milk", 20), ("bread", 60), ("milk", 4)],
    "c": [("door", 3), ("bread", 10), ("till 1", 8), ("till 2", 8), ("door", 11)],
    "d": [("milk", 15), ("bread", 25)],
}


def visits_of(trips):
    rows = [
        (name, step, cell, round(np.log(seconds), 4))
        for name, trip in trips.items()
        for step, (cell, seconds) in enumerate(trip)
    ]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell", "log_dwell"])


VISITS = visits_of(TRIPS)


def counts(*visits, **options):
    table = wayfold.flows(*visits, **options).to_pydict()
    return dict(zip(table["next_cell"], table["count"], strict=True))


def test_the_command_equals_a_count_made_by_hand(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "wayfold")
    VISITS.sample(frac=1, random_state=0).to_csv(tmp_path / "visits.csv", index=False)
    app(["flows", "visits.csv", "--after", "bread", "--out", "flows.csv"], standalone_mode=False)
    assert "40.0%         2  milk" in caplog.text
    assert (tmp_path / "flows.csv").read_text().splitlines() == [
        '"next_cell","count","share","tracks"',
        '"milk",2,0.4,1',
        '"aisle",1,0.2,1',
        '"till 1",1,0.2,1',
        ",1,0.2,1",
    ]


def test_only_stays_over_a_length_count():
    # Trip c stands at the bread for just 10 s, and b leaves without another stay.
    assert counts(VISITS, after="bread", min_stay=10) == {"milk": 1, None: 2}
    found = counts(VISITS, after="bread", min_stay=10, min_next_stay=0)
    assert found == {"aisle": 1, "milk": 1, None: 1}


def test_a_place_of_several_cells_is_one_stay():
    for tills in ("TILL*", ["till 1", "till 2"]):
        assert counts(VISITS, after=tills, min_stay=10) == {"door": 1, None: 1}


def test_one_id_in_two_files_is_two_tracks():
    assert counts(VISITS[-2:], VISITS[-2:], after="bread") == {None: 2}


@pytest.mark.parametrize("seed", range(5))
def test_any_visits_agree_with_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    trips = {
        name: rng.integers((0, 1), (4, 9), (rng.integers(1, 9), 2)).tolist() for name in range(30)
    }
    expected = {}
    for trip in trips.values():
        stays = [cell for cell, seconds in trip if seconds > seed]
        for cell, following in zip(stays, [*stays[1:], None], strict=False):
            if cell == 2:
                expected[following] = expected.get(following, 0) + 1
    assert counts(visits_of(trips), after="2", min_stay=seed, min_tracks=1) == expected


def test_rounded_dwell_says_what_the_limit_comes_to(caplog):
    track = pd.DataFrame({"time": np.arange(60), "x": np.arange(60) / 2 + 0.25, "y": 5})
    assert counts(wayfold.summarise(track, cell=10), after="x0y0", min_stay=10) == {"x1y0": 1}
    assert "10 s acts as 8 s" in caplog.text


def test_mistakes_are_explained():
    with pytest.raises(WayfoldError, match=r"No cell is named bred.*such as: bread"):
        wayfold.flows(VISITS, after="bred")
    with pytest.raises(WayfoldError, match="no log_dwell"):
        wayfold.flows(VISITS.drop(columns="log_dwell"), after="bread", min_stay=5)


def test_too_many_visits_are_refused_before_they_are_read(tmp_path):
    VISITS.assign(step=0).to_parquet(faulty := tmp_path / "visits.parquet")
    with pytest.raises(WayfoldError, match="32 visits or more, and this command takes 20"):
        visit_files.read_all_visits([faulty, faulty], max_visits=20)
