import numpy as np
import pandas as pd
import pytest

import wayfold

# The clocks of Helsinki go forward on Sunday 31 March 2024.
STARTS = pd.to_datetime(["2024-03-29 05:50", "2024-03-30 23:50", "2024-04-01 11:50"])
EXPECTED = [[0, 0], [6, 0], [18, 1], [0, 1], [6, 0], [12, 0]]


def stays(spell=lambda times: times, **position):
    """Three trips of two stays, with a quarter of an hour between them."""
    began = pd.Series(STARTS.repeat(2) + pd.to_timedelta([0, 16] * 3, "min"))
    times = {"start": spell(began), "end": spell(began + pd.Timedelta(minutes=1))}
    return pd.DataFrame({"id": np.repeat([*"abc"], 2), **times, **position})


def dayparts(tracks, **options):
    visits = wayfold.summarise(tracks, keep_ids=True, **options).to_pandas()
    return visits[["daypart", "weekend"]].to_numpy().tolist()


def zoned(times):
    return times.dt.tz_localize("Europe/Helsinki")


def in_utc(times):
    return zoned(times).dt.tz_convert("UTC")


@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (lambda times: times, {}),
        (lambda times: times.astype(str), {"time_zone": "Europe/Helsinki"}),
        (zoned, {}),
        (lambda times: zoned(times).map(pd.Timestamp.isoformat), {}),
        (lambda times: times.astype(str) + "-03:30", {}),
        (in_utc, {"time_zone": "Europe/Helsinki"}),
    ],
)
def test_dayparts_are_on_the_sites_clock(spell, options, caplog):
    assert dayparts(stays(spell, zone=["door", "desk"] * 3), daypart=6, **options) == EXPECTED
    assert "in UTC" not in caplog.text


def test_a_saved_grid_keeps_the_blocks_and_the_clock(tmp_path, caplog):
    tracks = stays(in_utc, x=[1, 11] * 3, y=1)
    wayfold.summarise(
        tracks, cell=5, daypart=6, time_zone="Europe/Helsinki", out=tmp_path / "v.parquet"
    )
    assert dayparts(tracks, grid=tmp_path / "v.parquet") == EXPECTED
    assert dayparts(tracks, cell=5, daypart=6)[:2] == [[0, 0], [0, 0]]
    assert "in UTC" in caplog.text


def test_a_visit_begins_where_the_path_crosses_the_border():
    times = pd.date_range("2024-03-04 08:59:00", periods=20, freq="7s")
    tracks = pd.DataFrame({"time": times, "x": 7.0 * np.arange(20), "y": 1})
    # The border at 59 m is crossed at 08:59:59, between the fixes at 08:59:56 and 09:00:03.
    assert [hour for hour, _ in dayparts(tracks, cell=59, daypart=1)] == [8, 8, 9]
