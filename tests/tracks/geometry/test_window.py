"""Several sites in one file, and tracks that are far apart on the globe."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from pyproj import Geod

import wayfold
from wayfold import WayfoldError
from wayfold.tracks.options import TripOptions
from wayfold.tracks.trips import read_trips

LONDON, NEW_YORK, SYDNEY = (-0.1, 51.5), (-74.0, 40.7), (151.2, -33.9)


def walks(names, east=0.0, began=0):
    """Each goes 59 m east in 59 s."""
    rows = [
        (name, began + at, east + at, 3.0 * row)
        for row, name in enumerate(names)
        for at in range(60)
    ]
    return pd.DataFrame(rows, columns=["id", "time", "x", "y"])


def on_earth(rows, place):
    geod, ones = Geod(ellps="WGS84"), np.ones(len(rows))
    lon, lat, _ = geod.fwd(place[0] * ones, place[1] * ones, 0 * ones, rows["y"].to_numpy())
    lon, lat, _ = geod.fwd(lon, lat, 90 * ones, rows["x"].to_numpy())
    return rows.drop(columns=["x", "y"]).assign(lon=lon, lat=lat)


def summarise(*parts, cell=10, **options):
    table = wayfold.summarise(pd.concat(parts), cell=cell, features="paper", **options)
    return table.to_pandas(), json.loads(table.schema.metadata[b"wayfold"])["fixes"]["dropped"]


def windows_in(error):
    found = re.findall(r"`window=\(((?:[-\d.]+, ){3}[-\d.]+)\)`", str(error.value))
    return [tuple(map(float, numbers.split(","))) for numbers in found]


@pytest.mark.parametrize(
    "others",
    [
        [walks("vw", 5000)],
        [walks("w", 5000)],
        [walks("vw", 5000), walks("yz", -9000)],
        [walks("abc", 5000, began=86_400)],
    ],
)
def test_every_site_is_kept(others):
    visits, dropped = summarise(walks("abcdefghijklmnop"), *others)
    assert dropped == {}
    assert visits["right"].sum() == pytest.approx(59 * (16 + sum(map(len, others)) / 60))


def test_excursions_and_faulty_receivers_are_no_site():
    away = walks("a", 5000, began=1000)
    stuck = walks("s").assign(x=9999.0, y=9999.0)
    wild = walks("w").assign(x=np.random.default_rng(0).uniform(1e4, 1e6, 60))
    _, dropped = summarise(walks("abcdefghijklmnop"), away, walks("a", began=2000), stuck, wild)
    assert dropped == {"outside_window": 180}


def test_sites_with_millions_of_cells_between_them_are_a_question():
    with pytest.raises(WayfoldError, match="one site at a time with `window=`"):
        summarise(walks("abcdefgh"), walks("yz", 5e5).assign(y=5e5))


@pytest.mark.parametrize("place", [NEW_YORK, SYDNEY, (87.0, 0.5)])
def test_sites_on_two_continents_are_a_question_that_names_their_windows(place):
    parts = on_earth(walks("abcdefghijklmnopqrstuvwxy"), LONDON), on_earth(walks("z"), place)
    with pytest.raises(WayfoldError, match="2 sites") as error:
        summarise(*parts)
    first, second = windows_in(error)
    assert summarise(*parts, window=first)[1] == {"outside_window": 60}
    visits, dropped = summarise(*parts, window=second)
    assert dropped == {"outside_window": 25 * 60}
    assert visits["right"].sum() == pytest.approx(59, rel=0.005)


def test_destinations_are_learnt_for_one_site_at_a_time():
    rows = pd.concat([walks("abcdefghijklmnop"), walks("vw", 5000)])
    with pytest.raises(WayfoldError, match=r"2 sites.*`window=\("):
        read_trips([rows], TripOptions())


def test_lengths_across_a_continent_are_near_the_truth():
    lon = np.append(np.full(300, -74.0), np.linspace(-74, -118, 700))
    rows = pd.DataFrame({"time": 600 * np.arange(1000), "lon": lon, "lat": 38.0})
    visits, _ = summarise(rows, cell=100_000, noise=0)
    metres = np.hypot(visits["left"] + visits["right"], visits["up"] + visits["down"]).sum()
    assert metres == pytest.approx(Geod(ellps="WGS84").line_length(lon, rows["lat"]), rel=0.02)


def test_tracks_around_the_globe_are_a_question():
    rows = pd.DataFrame({"time": 3600 * np.arange(300), "lon": np.arange(-150, 150), "lat": 30})
    with pytest.raises(WayfoldError, match=r"`window=\("):
        summarise(rows, cell=500_000)


@pytest.mark.parametrize("window", [None, (179.9, -17, -179.9, -16), (179.9, -17, 180.1, -16)])
@pytest.mark.parametrize("to_360", [False, True])
def test_tracks_across_the_antimeridian(window, to_360):
    rows = on_earth(walks("abc"), (179.9997, -16.5))
    assert rows["lon"].min() < 0
    rows = rows.assign(lon=rows["lon"] % 360) if to_360 else rows
    visits, dropped = summarise(rows, cell=50, window=window)
    assert dropped == {}
    assert visits["right"].sum() == pytest.approx(3 * 59, rel=0.005)
