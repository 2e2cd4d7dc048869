from itertools import product

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold.envs.store import simulate_store
from wayfold.tracks.stages.joining import _marginals
from wayfold.tracks.visit_files import read_visits

COLUMNS = ["track_id", "step", "cell", "log_dwell"]


def in_file_and_live(tracks, tmp_path, **options):
    """Return the visits and the number of joins, having checked that a watcher gives the same."""
    grid = tmp_path / "grid.parquet"
    table = wayfold.summarise(tracks, cell=5, join=True, keep_ids=True, out=grid, **options)
    visits, n_joins = table.to_pandas()[COLUMNS], read_visits(grid).tally.joins
    watcher = wayfold.Watcher(grid, **options)
    events = watcher.update(tracks.sort_values("time")) + watcher.close()
    live = pd.DataFrame(event for event in events if event["event"] == "visit")[COLUMNS]
    assert (live.sort_values(COLUMNS).to_numpy() == visits.to_numpy()).all()
    assert watcher.tally.joins == n_joins
    return visits, n_joins


def walk(name, start, end, x, speed, y=2.0):
    time = np.arange(start, end, 0.25)
    return pd.DataFrame({"track_id": name, "time": time, "x": x + speed * time, "y": y + 0 * time})


def test_two_who_pass_behind_a_shelf_keep_their_directions(tmp_path):
    east = [walk("a", 0, 9, 0.1, 1), walk("d", 12, 24, 0.1, 1)]
    west = [walk("b", 0, 9, 21.1, -1), walk("c", 12, 20, 21.1, -1)]
    visits, n_joins = in_file_and_live(pd.concat(east + west), tmp_path)
    routes = visits.groupby("track_id").cell.agg(lambda cells: "".join(cells.str[1]))
    assert (routes.to_dict(), n_joins) == ({"a": "01234", "b": "43210"}, 2)


@pytest.mark.parametrize(
    "other",
    [
        walk("b", 22, 40, 42, -1),  # comes in by the door that the first left by
        walk("b", 30, 50, 0.1, 1),  # too long after
        walk("b", 22, 40, 0.1, 1, y=12.0),  # in another aisle
        walk("b", 22, 40, 0.1, 1).assign(floor=1),
    ],
)
def test_what_is_in_doubt_is_not_joined(tmp_path, other):
    tracks = pd.concat([walk("a", 0, 20, 0.1, 1), other]).fillna(0)
    assert in_file_and_live(tracks, tmp_path)[1] == 0


@pytest.mark.parametrize(("others", "expected"), [(0, 1), (200, 0)])
def test_a_loose_match_is_not_joined_where_the_tracker_seldom_loses_anyone(
    tmp_path, others, expected
):
    pair = [walk("a", 0, 20, 0.1, 1), walk("b", 23, 40, 0.1, 1, y=4.8)]
    whole = [walk(f"w{n}", 0, 12, 0.1, 1, y=30.0 + n) for n in range(others)]
    out = tmp_path / "visits.parquet"
    wayfold.summarise(pd.concat(pair + whole), cell=5, join=True, out=out)
    assert read_visits(out).tally.joins == expected


def test_recordings_are_not_joined(tmp_path):
    parts = [walk(1, 0, 20, 0.1, 1).assign(video="a"), walk(2, 22, 40, 0.1, 1).assign(video="b")]
    assert in_file_and_live(pd.concat(parts), tmp_path, recording_column="video")[1] == 0


@pytest.mark.parametrize("row", ["{0},1,{1},100,20,40,1,-1,-1,-1", "1 {0} {1} 100 170"])
def test_each_file_of_a_tracker_is_a_recording(tmp_path, row):
    """In MOT's and PeTrack's layouts, one walk ends two seconds before the other begins."""
    paths = tmp_path / "a.txt", tmp_path / "b.txt"
    for path, frames in zip(paths, (range(1, 81), range(88, 160)), strict=True):
        path.write_text("".join(row.format(frame, 10 * frame) + "\n" for frame in frames))
    options = {"unit": "px", "frame_rate": 4, "cell": 200, "join": True, "keep_ids": True}
    assert set(wayfold.summarise(*paths, **options)["track_id"].to_pylist()) == {"a:1", "b:1"}
    continued = wayfold.summarise(*paths, ids="shared", **options)
    assert set(continued["track_id"].to_pylist()) == {"a:1"}


def test_shoppers_who_are_lost_every_half_minute(tmp_path):
    whole = simulate_store(4, rate=2).to_pandas()
    assert in_file_and_live(whole, tmp_path)[0].equals(
        wayfold.summarise(whole, cell=5, keep_ids=True).to_pandas()[COLUMNS]
    )
    seen = whole[whole.time % 30 < 27]
    cut = seen.assign(track_id=[f"{i} at {t // 30:02.0f}" for i, t in seen.iloc[:, :2].to_numpy()])
    visits, n_joins = in_file_and_live(cut, tmp_path)
    assert (visits.track_id.nunique(), n_joins) == (4, cut.track_id.nunique() - 4)


def test_the_probabilities_are_those_of_enumeration_where_pairs_make_no_loop():
    earlier, later, odds = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 2]), np.array([3, 9, 5, 0.5])
    sets = [np.array(chosen) for chosen in product([False, True], repeat=4)]
    sets = [it for it in sets if len({*earlier[it]}) == len({*later[it]}) == it.sum()]
    exact = np.average(sets, axis=0, weights=[odds[it].prod() for it in sets])
    np.testing.assert_allclose(_marginals(earlier, later, odds), exact)


def test_zones_cannot_be_joined():
    rows = pd.DataFrame({"id": 1, "time": range(20), "zone": ["a", "b"] * 10})
    with pytest.raises(wayfold.WayfoldError, match="Drop `join=True`"):
        wayfold.summarise(rows, join=True)
