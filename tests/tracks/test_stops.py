import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.options import StopOptions
from wayfold.tracks.stops import StopRule, choose_stop_rule, find_stops
from wayfold.tracks.visit_files import read_visits


def visits_of(*trips, **columns):
    """Each trip is text such as "door 3 bread 40": cells and their seconds."""
    rows = [
        (track, step, cell, np.log(float(seconds)))
        for track, words in enumerate(map(str.split, trips))
        for step, (cell, seconds) in enumerate(zip(words[::2], words[1::2], strict=True))
    ]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell", "log_dwell"]).assign(**columns)


def stops_of(visits, **options):
    visits = read_visits(visits)
    table = find_stops(visits, choose_stop_rule(visits, StopOptions(**options))).visits.table
    return [
        " ".join(f"{row.cell} {np.exp(row.log_dwell):.0f}" for row in trip.itertuples())
        for _, trip in table.to_pandas().groupby("track_id")
    ]


def test_flicker_is_one_stay_and_a_real_absence_is_not():
    flicker = "wait 100 elsewhere 4 wait 2 elsewhere 20 wait 300 elsewhere 9 scan 60"
    others = "wait 9 elsewhere 31 wait 90", "wait 2 elsewhere 9 wait 2", "wait 50 scan 1 wait 50"
    visits = visits_of(flicker, *others, "scan 9 elsewhere 1", "scan 9")
    expected = ["wait 426 elsewhere 9 scan 60", *others, "scan 9 elsewhere 1", "scan 9"]
    assert stops_of(visits) == expected
    assert stops_of(visits, flicker=0)[0] == flicker


def test_flicker_counts_toward_a_stay_before_short_ones_are_passed_over():
    visits = visits_of("door 3 wait 20 elsewhere 2 wait 20 elsewhere 90 scan 31", "door 30")
    assert stops_of(visits, min_stay=30, skip="elsewhere") == ["wait 42 scan 31"]


def test_a_zone_that_holds_another_is_its_surroundings(tmp_path):
    (tmp_path / "zones.csv").write_text("name,x0,y0,x1,y1\nhall,0,0,20,9\ndesk,8,3,12,6")
    rows = pd.DataFrame({"start": [0, 50, 52, 90, 150, 153], "x": [10, 14, 10, 2, 10, 2], "y": 4})
    rows["end"] = [*rows.start[1:], 200]
    visits = wayfold.summarise(rows, zones=tmp_path / "zones.csv", features="paper")
    assert stops_of(visits) == ["desk 90 hall 60 desk 3 hall 47"]


def test_groups():
    visits = visits_of("door 3 HFA1 10 HFA2 20 elsewhere 2 HFA1 5 OCT 7", "HFA2 4 door 1")
    assert stops_of(visits, group="hfa*") == ["door 3 hfa* 37 OCT 7", "hfa* 4 door 1"]
    assert stops_of(visits, group=["tests=HFA*", "tests=OCT"], skip="door") == [
        "tests 44",
        "tests 4",
    ]
    with pytest.raises(WayfoldError, match="No cell is named HFB"):
        stops_of(visits, group="x=HFB*")


def test_stops_know_their_visits_and_their_people():
    trips = ["door 1 home 99 elsewhere 2 home 99"] * 6 + ["door 1 shop 50"] * 12
    frame = visits_of(*trips)
    visits = read_visits(frame.assign(person=frame.track_id.clip(lower=5)))
    stops, of_visit = find_stops(visits, StopRule(flicker=5, min_stay=10))
    assert of_visit[:8].tolist() == [-1, 0, 0, 0, -1, 1, 1, 1]
    assert stops.table["step"].to_pylist() == [0] * 18
    assert stops.gate(5).count(stops.numbered_cells()[1], 2).tolist() == [1, 12]


@pytest.mark.parametrize(
    ("trip", "passed_over"),
    [
        ("door 4 display 4 till 60", ""),
        ("door 9 elsewhere 50 scan 600 elsewhere 50 desk 90", "elsewhere"),
        ("door 99 hall 20 scan 600 hall 20 desk 200", "hall"),
        ("a 3 b 3 c 300 d 3 e 3 f 60 g 3", "visits of up to 32 s"),
        ("x0y0 4 x1y0 4 x2y0 64 x3y0 4 x4y0 4 x5y0 16 x6y0 4", "visits of up to 8 s"),
        ("home 40000 work 30000 shop 900 home 40000 work 30000 gym 3000 home 40000", ""),
    ],
)
def test_a_report_passes_over_only_what_would_swamp_it(trip, passed_over):
    visits = read_visits(visits_of(trip, trip))
    assert choose_stop_rule(visits, StopOptions(), for_report=True).in_words() == passed_over
    unchosen = StopOptions(skip="none", min_stay=0)
    assert choose_stop_rule(visits, unchosen, for_report=True).in_words() == ""


def test_flows_between_stops():
    visits = visits_of("wait 60 elsewhere 2 wait 60 elsewhere 50 HFA1 9", "wait 5 HFA2 9")
    table = wayfold.flows(visits, after="wait", skip="elsewhere", group="HFA*")
    assert table.select(["next_cell", "count"]).to_pylist() == [{"next_cell": "HFA*", "count": 2}]
