"""Exports of real devices. They are not in the repository, so these tests may be skipped."""

from pathlib import Path

import numpy as np
import pytest

import wayfold

FORMATS = Path(__file__).parents[4] / "shared" / "data" / "formats"
pytestmark = pytest.mark.skipif(not FORMATS.is_dir(), reason="the real files are not here")


@pytest.mark.parametrize(
    ("name", "cell", "tracks", "seconds"),
    [
        ("ais_nyharbor_first1000.csv", 200, 230, 63_120),
        ("movebank_o_assen_first500.csv", 100, 1, 148_676),
        ("semicolon_google_trajectory.csv", 100, 1, 34_625),
        ("kobe_logger_user10.csv", 100, 1, 436_778),
        ("petrack_040_c_56_h-.txt", 1, 75, 2_521),
        ("kobe_logger_user10.gpx", 100, 7, 238_354),
        ("geotracker_android_Subject_3.gpx", 100, 1, 836),
        ("gpxpy_around-visnjan-with-car.gpx", 100, 1, 514),
    ],
)
def test_visits_cover_the_files_tracks_and_time(name, cell, tracks, seconds):
    """The expected figures were counted with pandas and gpxpy, from first and last times."""
    visits = wayfold.summarise(FORMATS / name, cell=cell, features="paper", max_gap=1e7)
    assert len(visits["track_id"].unique()) == tracks
    assert np.exp(visits["log_dwell"].to_numpy()).sum() == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize(
    ("name", "message"),
    [("gpxpy_Mojstrovka.gpx", "same time"), ("gpxpy_cerknicko-without-times.gpx", "5 of 296")],
)
def test_files_without_usable_times_say_so(name, message):
    with pytest.raises(wayfold.WayfoldError, match=message):
        wayfold.summarise(FORMATS / name, cell=100)
