"""Zones as a table of rectangles, and exports that name a zone in place of coordinates."""

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError

EAST = pd.DataFrame({"time": np.arange(40), "x": np.arange(40) + 0.5, "y": 5})


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "saved.csv").write_text(text, encoding="utf-8")
        return tmp_path / "saved.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        "name,x_min,y_min,x_max,y_max\n007,0,0,12.5,10\n=1+1,20,0,50,10\n",
        "Zone,MinX,MaxX,MinY,MaxY\n=1+1,20,30,0,10\n007,0,12.5,0,10\n=1+1,30,50,0,10\n",
        "\ufeffMy shop\n\nName;x1;y1;x2;y2\n007;12,5;10;0;0\n;;;;\n=1+1;20;0;50;10\n",
        "label,x,y,width,height\n007,0,0,12.5,10\n=1+1,20,0,30,10\n",
        "name,x min [cm],y min [cm],x max [cm],y max [cm]\n007,0,0,1250,999\n=1+1,2000,0,5000,999",
    ],
)
def test_rectangles_however_they_are_typed(exact_visits, saved, text):
    visits, _ = exact_visits(EAST, zones=saved(text))
    assert list(visits.cell) == ["007", "elsewhere", "=1+1"]
    np.testing.assert_allclose(visits.seconds, [12, 7.5, 19.5], rtol=1e-3)


@pytest.mark.parametrize("point", ["", ".0"])
def test_a_rectangle_may_lie_on_one_floor(exact_visits, saved, caplog, point):
    rows = f"food,0,0,50,9,0{point}\ntoys,0,0,50,9,1{point}\nlift,18,0,22,9,\nroof,0,0,9,9,R\n"
    zones = saved("name,x0,y0,x1,y1,floor\n" + rows)
    visits, _ = exact_visits(EAST.assign(floor=EAST.time // 20), zones=zones)
    assert list(visits.cell) == ["food@0", "lift@0", "lift@1", "toys@1"]
    assert "zones on floor R, where no track is" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,x,y\ntills,1,2\n", "no table of zones.*Its columns are: name, x, y"),
        ("name,x0,y0,x1,y1\na,0,0,9,9\ntills,0,0,,9\n", r"zone 2 \(tills\) lacks"),
        ("name,x0,y0,x1,y1\ntills,0,0,0,9\n", "tills needs an area"),
        ("name,x0,y0,x1,y1\n", "has no"),
    ],
)
def test_a_faulty_table_of_zones_is_explained(saved, text, cause):
    with pytest.raises(WayfoldError, match=cause):
        wayfold.summarise(EAST, zones=saved(text))


def test_a_misspelt_end_zone_gets_the_nearest_name(saved):
    with pytest.raises(WayfoldError, match=r"named tils.*such as: tills"):
        wayfold.summarise(EAST, zones=saved("name,x0,y0,x1,y1\ntills,0,0,9,9\n"), end_zone="tils")


def sightings(*stays):
    """A row a second, from pairs of a zone and its seconds."""
    zones = [zone for zone, seconds in stays for _ in range(seconds)]
    return pd.DataFrame({"cart": "a", "time": np.arange(len(zones)), "zone": zones})


def test_an_export_of_zones_needs_no_cells(exact_visits):
    given = sightings(("007", 9), ("b", 1), ("007", 10), (None, 5), ("b", 30))
    visits, _ = exact_visits(given.sample(frac=1, random_state=0))
    assert list(visits.columns) == ["track_id", "step", "cell", "log_dwell", "seconds"]
    assert list(visits.cell) == ["007", "elsewhere", "b"]
    np.testing.assert_allclose(visits.seconds, [20, 5, 30], rtol=1e-3)


def test_an_accent_is_one_letter_however_it_was_typed():
    visits = wayfold.summarise(sightings(("café", 9), ("cafe\u0301", 9), ("door", 9)))
    assert wayfold.flows(visits, after="CAFE\u0301")["next_cell"].to_pylist() == ["door"]


def test_an_export_with_a_row_for_each_entry(exact_visits, saved):
    path = saved(
        "Tag;Entered at;Area\n"
        "7;2024-03-04 09:00:00;door\n7;2024-03-04 09:00:02;fruit\n7;2024-03-04 09:04:02;door\n"
        "7;2024-03-04 09:04:04;tills\n7;2024-03-04 09:04:06;door\n"
    )
    visits, _ = exact_visits(path)
    assert list(visits.cell) == ["door", "fruit", "door", "tills", "door"]
    np.testing.assert_allclose(visits.seconds[:4], [2, 240, 2, 2], rtol=1e-3)


def test_an_export_of_zones_is_cut_into_trips(exact_visits):
    trip = ("fruit", 20), ("tills", 10), ("outside", 5), ("park", 400)
    visits, tally = exact_visits(sightings(*trip, *trip), split_idle=300, end_zone="tills")
    assert list(visits.track_id) == ["a", "a", "a#2", "a#2"]
    assert list(visits.cell) == ["fruit", "tills"] * 2
    assert tally["dropped"] == {"parked": 800, "after_end_zone": 10}


def test_zones_beside_coordinates_are_read_only_on_request(exact_visits):
    both = EAST.assign(zone=np.where(EAST.x < 15, "west", "east"))
    assert list(exact_visits(both, zone_column="zone")[0].cell) == ["west", "east"]
    assert list(exact_visits(both, cell=20)[0].cell) == ["x0y0", "x1y0"]
    with pytest.raises(WayfoldError, match="Give one of `cell=METRES`"):
        wayfold.summarise(both)
    with pytest.raises(WayfoldError, match="give `zone_column=` and no `cell=`"):
        wayfold.summarise(both.drop(columns=["x", "y"]), cell=5)
